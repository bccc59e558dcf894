"""Weka's format, by liac-arff."""

import re
from collections.abc import Collection

import arff
import pyarrow as pa

from jbrnn.tables import limits
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import columns, text
from jbrnn.tables.messages import blaming
from jbrnn.tables.table import Table

_ATTRIBUTE = r"""(?im)^(\s*@attribute\s+(?:'[^']*'|"[^"]*"|\S+)\s+)"""


def read(path: str, dialect: Dialect, expected: Collection[str]) -> Table:
    """The library knows neither dates nor ranges, and would cut off an integer's fraction."""
    decoded = text.decoded(path, dialect)
    content = re.sub("\r\n?", "\n", decoded.utf8.decode())
    first_letters = {letter for _, letter in re.findall(_ATTRIBUTE + r"date\W+([dM])", content)}
    date_order = {"d": "dmy", "M": "mdy"}.get("".join(first_letters))
    content = re.sub(_ATTRIBUTE + r"(?:integer|real|numeric)\b.*", r"\1numeric", content)
    content = re.sub(_ATTRIBUTE + r"date\b.*", r"\1string", content)
    width = len(re.findall(r"(?im)^\s*@attribute", content))
    limits.require_room(path, width * content.count("\n"), len(content))
    with blaming(path, "an ARFF file"):
        relation = arff.loads(content)
    attributes = relation["attributes"]
    return columns.of_types(
        path,
        [name for name, _ in attributes],
        [pa.array(column) for column in zip(*relation["data"], strict=True)],
        dialect,
        factors={j for j, (_, kind) in enumerate(attributes) if isinstance(kind, list)},
        date_order=date_order,
        code_page=decoded.code_page,
    )
