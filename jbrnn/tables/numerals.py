"""From cells of text to numbers, for millions of cells at a time.

pyarrow.compute is imported late, as it is slow to import and plain numbers can do without it.
Arrow's `to_numpy` and `array` are avoided, since they import pandas.
"""

import collections
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jbrnn.tables.dialect import MISSING
from jbrnn.tables.messages import setting

MINUS = "\N{MINUS SIGN}\N{EN DASH}"
SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"

_DOUBTFUL = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # Its mark could group thousands.
_LIST = re.compile(r"(0|[1-9]\d?)(,[1-9]\d?)+")  # Such as the boxes that were ticked in a form.


def _pattern(decimal: str, *, is_certain: bool) -> str:
    """Returns the pattern of a number. Accountants put a negative one in brackets.

    Spaces and apostrophes always group thousands. The other of point and comma does so only if
    the decimal mark `is_certain`.
    """
    mark = re.escape(decimal)
    between = SPACES + "'"
    if is_certain:
        between += "," if decimal == "." else "."
    plain = rf"([0-9]+({mark}[0-9]*)?|{mark}[0-9]+)([eE][-+]?[0-9]+)?"
    grouped = rf"[1-9][0-9]{{0,2}}([{between}][0-9]{{3}})+({mark}[0-9]*)?"
    return rf"^([-+{MINUS}]?({plain}|{grouped}|[iI]nf|INF|[iI]nfinity)|\(({plain}|{grouped})\))$"


_BY_MARK = {mark: re.compile(_pattern(mark, is_certain=True)) for mark in ".,"}


class Parsed(NamedTuple):
    """Cells that are trimmed and null for a gap, their values, and which of them are words."""

    cells: pa.Array
    values: np.ndarray
    are_words: np.ndarray


@dataclasses.dataclass(frozen=True)
class Numerals:
    """How a file writes its numbers and its gaps."""

    decimal: str = "."
    is_certain: bool = False  # Whether the decimal mark is, so that the other groups thousands.
    missing: Sequence[str] = MISSING

    def parse(self, cells: pa.Array) -> Parsed:
        import pyarrow.compute as pc

        parsed = self._parse(cells)
        marks = numbers_among(self.missing)
        if not marks:
            return parsed
        is_code = pc.match_substring_regex(parsed.cells, r"^0\d+$").fill_null(False)  # As 005 is.
        is_mark = np.isin(parsed.values, marks) & ~np.asarray(is_code)
        return parsed._replace(
            cells=pc.if_else(pa.array(is_mark), None, parsed.cells),
            values=np.where(is_mark, np.nan, parsed.values),
        )

    def _parse(self, cells: pa.Array) -> Parsed:
        import pyarrow.compute as pc

        values = self._plain(cells) if self.missing == MISSING else None
        if values is None:
            cells = pc.utf8_trim_whitespace(cells)
            is_gap = pc.match_substring_regex(cells, self._gap_pattern)
            cells = pc.if_else(is_gap, pa.NA, cells)
            values = self._plain(cells)
        if values is not None:
            return Parsed(cells, values, np.zeros(len(cells), bool))
        pattern = _pattern(self.decimal, is_certain=self.is_certain)
        numbers = pc.if_else(pc.match_substring_regex(cells, pattern), cells, pa.NA)
        for old, new in self._replacements.items():
            if holds(numbers, old):
                numbers = pc.replace_substring(numbers, old, new)
        values = floats(numbers.cast(pa.float64()))
        return Parsed(cells, values, np.isnan(values) & are_filled(cells))

    def _plain(self, cells: pa.Array) -> np.ndarray | None:
        """Returns the values if Arrow can cast every cell, which is by far the quickest way."""
        if self.decimal == ",":
            if holds(cells, "."):
                return None
            cells = _with_points(cells)
        try:
            # A cast that fails is slow, so a few cells from all over are tried first.
            starts = range(0, len(cells), max(1, len(cells) // 8))
            pa.chunked_array([cells[i : i + 64] for i in starts], cells.type).cast(pa.float64())
            values = floats(cells.cast(pa.float64()))
        except pa.ArrowInvalid:
            return None
        has_words_for_nan = np.count_nonzero(np.isnan(values)) > cells.null_count
        return None if has_words_for_nan else values

    @property
    def _gap_pattern(self) -> str:
        return "^(" + "|".join(rf"\Q{mark}\E" for mark in self.missing) + ")$"

    @property
    def _replacements(self) -> dict[str, str]:
        """What turns a number into one that Arrow can cast, in this order."""
        thousands = "," if self.decimal == "." else "."
        replacements = dict.fromkeys(SPACES + "')" + thousands, "")
        replacements |= dict.fromkeys(MINUS + "(", "-")
        return replacements if self.decimal == "." else replacements | {",": "."}


def floats(array: pa.Array) -> np.ndarray:
    """Returns Arrow's float64 values, with NaN for null."""
    if not array.null_count:
        return np.from_dlpack(array)
    return np.asarray(pa.RecordBatch.from_arrays([array], [""]).to_tensor(null_to_nan=True))[:, 0]


def are_filled(array: pa.Array) -> np.ndarray:
    """Returns which of Arrow's values are not null."""
    return np.from_dlpack(array.is_valid().cast(pa.uint8())) > 0


def is_number(cell: str) -> bool:
    """Returns whether a cell is a number with either decimal mark."""
    return any(pattern.match(cell.strip()) for pattern in _BY_MARK.values())


def numbers_among(marks: Iterable[str]) -> list[float]:
    """Returns the marks for gaps that are numbers, however they are written. 00 is a code."""
    number = re.compile(r"[-+]?(?!0\d)\d+([.,]\d*)?([eE][-+]?\d+)?|-?inf")
    return [float(mark.replace(",", ".")) for mark in marks if number.fullmatch(mark)]


def holds(cells: pa.Array | pa.ChunkedArray, *marks: str) -> bool:
    """Returns False only if no cell holds any of the marks. It is one search of their bytes."""
    chunks = cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]
    contents = (bytes(chunk.buffers()[2] or b"") for chunk in chunks)
    return any(mark.encode() in content for content in contents for mark in marks)


def certain_mark(cells: Iterable[str]) -> str | None:
    """Returns the decimal mark of most of the cells that can be read in only one way."""
    counts: collections.Counter[str] = collections.Counter(dict.fromkeys(".,", 0))
    for cell in cells:
        marks = [mark for mark, pattern in _BY_MARK.items() if pattern.match(cell)]
        if len(marks) == 1:
            counts[marks[0]] += 1
    mark, count = counts.most_common(1)[0]
    return mark if count else None


def late_mark(columns: Iterable[pa.ChunkedArray], path: str, sep: str | None) -> str | None:
    """Returns the decimal mark from whole columns, where the first rows leave it open."""
    mark = None
    ambiguous_cell = None
    for cells in columns:
        import pyarrow.compute as pc

        cells = pc.utf8_trim_whitespace(cells)
        marked = cells.filter(pc.match_substring_regex(cells, r"^[-+(]?[\d.,' ]*[.,][\deE)+-]+$"))
        is_doubtful = pc.match_substring_regex(marked, _DOUBTFUL)
        certain = certain_mark(marked.filter(pc.invert(is_doubtful))[:200].to_pylist())
        if certain:
            return certain
        doubtful = marked.filter(is_doubtful)
        if not len(doubtful):
            continue
        mark = "."
        cell = doubtful[0].as_py()
        # Among whole numbers of up to three digits, 1.234 is more likely 1234.
        small = pc.sum(pc.match_substring_regex(cells, r"^[-+]?[1-9]\d{1,2}$")).as_py()
        if "," in cell or sep == ";" or small > len(doubtful) / 4:
            ambiguous_cell = cell
    if ambiguous_cell:
        raise ValueError(
            f"{path}: {ambiguous_cell!r} could be a fraction or be in thousands. Give the decimal "
            f"mark with {setting('decimal', '.')} or {setting('decimal', ',')}"
        )
    return mark


def could_be_lists(columns: Iterable[Iterable[str | None]]) -> bool:
    """Returns whether all that looks like a decimal comma in these columns could separate a list.

    That holds for 2,5 among many whole numbers. It does not where fractions are the rule, or where
    any is like 0,05 or -1,5.
    """
    for column in columns:
        counts = collections.Counter(cell.strip() for cell in column if cell)
        fractions = [cell for cell in counts if "," in cell and _BY_MARK[","].match(cell)]
        if not all(map(_LIST.fullmatch, fractions)):
            return False
        choices = sum(count for cell, count in counts.items() if re.fullmatch(r"\d[\d,]*", cell))
        if sum(counts[cell] for cell in fractions) > 0.75 * choices:
            return False
    return True


def _with_points(cells: pa.Array) -> pa.Array:
    """Returns the cells with a point for each comma. Their lengths stay, and so their offsets."""
    *layout, content = cells.buffers()
    changed = pa.py_buffer(bytes(content or b"").replace(b",", b"."))
    return pa.Array.from_buffers(cells.type, len(cells), [*layout, changed], offset=cells.offset)
