"""From cells of text to numbers, for millions of cells at a time."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "?", ".", "NULL", "null", "#N/A", "<NA>")

_MINUS, _SPACES = "\N{MINUS SIGN}", " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_DOUBTFUL = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # Its mark could group thousands.


def _pattern(decimal: str, grouped: bool) -> str:
    mark, between = re.escape(decimal), _SPACES + ("," if decimal == "." else ".")
    whole = r"[0-9]+" + rf"|[1-9][0-9]{{0,2}}([{between}][0-9]{{3}})+" * grouped
    digits = rf"(({whole})({mark}[0-9]*)?|{mark}[0-9]+)([eE][-+]?[0-9]+)?"
    return rf"^[-+{_MINUS}]?({digits}|[iI]nf|INF|[iI]nfinity)$"


_BY_MARK = {mark: re.compile(_pattern(mark, grouped=True)) for mark in ".,"}


def is_number(cell: str) -> bool:
    """With either decimal mark."""
    return any(pattern.match(cell.strip()) for pattern in _BY_MARK.values())


@dataclasses.dataclass(frozen=True)
class Numerals:
    """How a file writes its numbers and its gaps."""

    decimal: str = "."
    grouped: bool = False  # Thousands are read only once the decimal mark is certain.
    missing: Sequence[str] = MISSING

    def parse(self, cells: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        """The cells trimmed and with gaps as null, their values, and which of them are words."""
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(pc.is_in(cells, pa.array(self.missing, cells.type)), None, cells)
        # A cast that fails is slow, so a few cells are tried first.
        if self.decimal == "." and _cast(cells[:2000]) is not None:
            values = _cast(cells)
            if values is not None:
                return cells, values, np.zeros(len(cells), bool)
        numeric = pc.match_substring_regex(cells, _pattern(self.decimal, self.grouped))
        plain = pc.if_else(numeric, cells, None)
        present = bytes(plain.buffers()[2] or b"")
        swaps = dict.fromkeys(_SPACES + ".,", "") | {_MINUS: "-"}
        del swaps[self.decimal]
        for old, new in (swaps | {",": "."} if self.decimal == "," else swaps).items():
            if old.encode() in present:
                plain = pc.replace_substring(plain, old, new)
        words = pc.invert(numeric).fill_null(False).to_numpy(zero_copy_only=False)
        return cells, pc.cast(plain, pa.float64()).to_numpy(zero_copy_only=False), words


def decimal_mark(cells: Iterable[str], path: str, sep: str | None) -> str | None:
    """The mark that these cells use, or None if they have no fractions."""
    sure, doubtful = {".": 0, ",": 0}, {}
    for cell in map(str.strip, cells):
        marks = [mark for mark, pattern in _BY_MARK.items() if pattern.match(cell)]
        if len(marks) == 1:
            sure[marks[0]] += 1
        elif marks and _DOUBTFUL.fullmatch(cell):
            doubtful[cell[-4]] = cell
    if any(sure.values()):
        return max(sure, key=sure.__getitem__)
    if cell := doubtful.get(",") or (doubtful.get(".", "") if sep == ";" else ""):
        raise ValueError(
            f"{path}: {cell!r} could be a fraction or be in thousands. Give the decimal mark with "
            "--decimal . or --decimal ,"
        )
    return "." if doubtful else None


def _cast(cells: pa.Array) -> np.ndarray | None:
    try:
        return pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
