"""Text with a separator between its cells.

Arrow parses it. Python's `csv` reads the first lines, and any text that Arrow cannot: ragged,
aligned by spaces, or with line ends inside its cells.
"""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.csv

from jbrnn.tables import limits, numerals, units
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import grid, separators, text
from jbrnn.tables.io.heading import Record
from jbrnn.tables.messages import note, setting
from jbrnn.tables.table import Table, numbered

_ONE_OR_TWO_NUMBERS = re.compile(r"([-+]?\d+,\d+([eE][-+]?\d+)?)?\s*")
# Reading so few bytes and columns twice takes less time than importing pyarrow.compute.
_SMALL = 2**21
_NARROW = 500


def read(path: str, dialect: Dialect, expected: Collection[str]) -> Table:
    data, code_page = text.decoded(path, dialect)
    sample = _first_lines(path, data, dialect.skip)
    sep = dialect.separator or separators.of(path, "".join(sample), dialect.decimal)
    cells = sum(len(line.split()) if sep == " " else line.count(sep) + 1 for line in sample)
    limits.require_room(path, cells * len(data) / max(sum(map(len, sample)), 1), len(data))
    is_guessed = sep == "," and not (dialect.sep or dialect.decimal)
    if is_guessed and all(map(_ONE_OR_TWO_NUMBERS.fullmatch, sample)):
        remedy = setting("decimal", ",")
        note(f"{path} is read as two columns. If its commas are decimal marks, pass {remedy}")
    source = _Text(path, data, sep, dialect)
    table = grid.table(path, source, dataclasses.replace(dialect, sep=sep), expected, "line")
    if code_page and not dialect.encoding:
        units.refuse_lost_currencies(table, code_page)
    return dataclasses.replace(table, code_page=code_page)


@dataclasses.dataclass(frozen=True)
class _Text(grid.Source):
    path: str
    data: bytes
    sep: str
    dialect: Dialect

    def records(self) -> Iterator[Record]:
        skip = self.dialect.skip
        lines: Iterator[str] = itertools.islice(_lines(self.path, self.data), skip, None)
        if self.sep == " ":
            lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
        reader = csv.reader(lines, delimiter=self.sep, skipinitialspace=True, strict=True)
        line = skip + 1
        try:
            for cells in reader:
                yield line, cells
                line = skip + reader.line_num + 1
        except csv.Error:
            raise ValueError(
                f"{self.path}, line {line}: a quotation mark is not closed where its cell ends, "
                f"or a cell has over {csv.field_size_limit():,} characters."
            ) from None

    def columns(self, line: int, width: int) -> list[pa.ChunkedArray] | None:
        is_aligned = self.sep == " " and any(run in self.data for run in (b"  ", b"\t", b"\n "))
        if is_aligned or not self.sep.isascii():
            return None
        start = self._offset(line)
        columns = self._read(start, width, pa.string())
        if not columns or self.data.find(b'"', start) < 0:
            return columns
        # Arrow runs on past a quotation mark that is not closed, and sees none after a space.
        is_misread = any(numerals.holds(cells, "\n", "\r", ' "') for cells in columns)
        return None if is_misread else columns

    def numbers(self, line: int, width: int) -> np.ndarray | None:
        if len(self.data) > _SMALL or width > _NARROW:
            return None
        start = self._offset(line)
        # Arrow would trim a number's padding, and its text would keep it. Quotes can hide some.
        padding = " \t".replace(self.sep, '"').encode()
        if any(self.data.find(byte, start) >= 0 for byte in padding):
            return None
        columns = self._read(start, width, pa.float64())
        if not columns:
            return None
        flat = pa.concat_arrays([chunk for column in columns for chunk in column.chunks])
        values = numerals.floats(flat)
        if np.count_nonzero(np.isnan(values)) > flat.null_count:  # Words such as NAN.
            return None
        return values.reshape(width, -1).copy().T

    def _offset(self, line: int) -> int:
        before = itertools.islice(_lines(self.path, self.data), line - 1)
        return sum(len(each.encode()) for each in before)

    def _read(self, start: int, width: int, kind: pa.DataType) -> list[pa.ChunkedArray] | None:
        names = numbered(width)
        # Each block costs time for every column, so a wide table needs large ones.
        block_size = min(2**20 + 2**11 * width, 2**30)
        try:
            return pyarrow.csv.read_csv(
                pa.py_buffer(self.data)[start:],
                pyarrow.csv.ReadOptions(column_names=names, block_size=block_size),
                pyarrow.csv.ParseOptions(delimiter=self.sep),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, kind),
                    null_values=self.dialect.gaps,
                    strings_can_be_null=True,
                    check_utf8=False,
                ),
            ).columns
        except pa.ArrowInvalid:
            return None


def _first_lines(path: str, data: bytes, skip: int) -> list[str]:
    """Returns 100 lines, or as few as 12 if they are long."""
    sample = []
    size = 0
    for line in itertools.islice(_lines(path, data), skip, skip + 100):
        sample.append(line)
        size += len(line)
        if size > 2**18 and len(sample) >= 12:
            break
    return sample


def _lines(path: str, data: bytes) -> Iterator[str]:
    stream = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    for line in iter(lambda: stream.readline(limits.MOST_LINE + 1), ""):
        if len(line) > limits.MOST_LINE:
            raise text.too_long(path)
        yield line
