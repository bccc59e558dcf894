"""TSPLIB's files of points."""

import itertools
import re
from collections.abc import Collection

from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import grid, text
from jbrnn.tables.table import Table

_SECTIONS = "NODE_COORD_SECTION", "DISPLAY_DATA_SECTION"
_END = re.compile(r"EOF|\w+_SECTION")


def read(path: str, dialect: Dialect, expected: Collection[str]) -> Table:
    """Reads the nodes' numbers and coordinates, whatever distance the file names."""
    lines = enumerate(re.split("\r\n?|\n", text.decoded(path, dialect).utf8.decode()), 1)
    declared = None
    for _, line in lines:
        dimension = re.match(r"\s*DIMENSION\s*:?\s*(\d+)", line)
        if dimension:
            declared = int(dimension[1])
        if line.strip(" :\t") in _SECTIONS:
            break
    else:
        raise ValueError(f"{path} has no NODE_COORD_SECTION, so it holds no coordinates.")
    records = ((number, line.split()) for number, line in lines if line.strip())
    nodes = list(itertools.takewhile(lambda record: not _END.match(record[1][0]), records))
    header = [(0, ["id", *"xyz"[: len(cells) - 1]]) for _, cells in nodes[:1]]
    plain = Dialect(decimal=".", header=True)
    table = grid.table(path, grid.Rows(header + nodes), plain, ["id"], "line")
    if declared not in (None, len(table)):
        raise ValueError(f"{path} has {len(table):,} nodes, and its DIMENSION is {declared:,}.")
    return table
