"""The files that commands write."""

import csv
import io
import itertools
import pathlib
import re
import sys
from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np

from jbrnn.runtime import atomic

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")
_ROWS_AT_ONCE = 50_000


def table(path: pathlib.Path | None, *parts: Mapping[str, np.ndarray]) -> None:
    """Writes groups of columns side by side, as CSV or TSV. Without a path it prints them."""
    columns: dict[str, np.ndarray] = {}
    for part in reversed(parts):  # Where a user's column has the name of one of ours, it gives way.
        columns = {f"input_{n}" if n in columns else n: a for n, a in part.items()} | columns
    if path is None:
        _write(sys.stdout, columns, ",")
        return
    texts = [values for values in columns.values() if values.dtype == object]
    # Without a byte-order mark, Excel reads UTF-8 as Windows-1252.
    plain = all(str(cell).isascii() for cell in itertools.chain(columns, *texts))
    with atomic.writing(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8" if plain else "utf-8-sig", newline="")
        _write(text, columns, "\t" if path.suffix.lower() == ".tsv" else ",")
        text.detach()


def by_target(columns: Mapping[str, np.ndarray], targets: Sequence[str]) -> dict[str, np.ndarray]:
    """From arrays (n, targets). With several, each column has its target's name in front."""
    prefixes = [""] if len(targets) == 1 else [f"{name}_" for name in targets]
    return {p + name: a[:, j] for j, p in enumerate(prefixes) for name, a in columns.items()}


def as_text(cell: str) -> str:
    """With an apostrophe before what a spreadsheet would take for a formula."""
    if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def _write(stream: IO[str], columns: Mapping[str, np.ndarray], sep: str) -> None:
    def cells(values: np.ndarray) -> list[object]:
        if values.dtype == object:  # A lone CR would not be quoted, and would end the row.
            return [as_text(re.sub("\r\n?", "\n", str(cell))) for cell in values]
        return ["" if value != value else value for value in values.tolist()]

    writer = csv.writer(stream, delimiter=sep, lineterminator="\n")
    writer.writerow(cells(np.array(list(columns), object)))
    for start in range(0, len(next(iter(columns.values()))), _ROWS_AT_ONCE):
        parts = (cells(values[start : start + _ROWS_AT_ONCE]) for values in columns.values())
        writer.writerows(zip(*parts, strict=True))
