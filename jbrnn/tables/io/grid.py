"""From lines of cells, as text files and spreadsheets have them, to a table."""

import abc
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from jbrnn.tables import numerals
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import columns, heading, summaries
from jbrnn.tables.io.heading import Record
from jbrnn.tables.messages import setting
from jbrnn.tables.numerals import Numerals
from jbrnn.tables.table import Table, numbered

_BATCH = 2**22  # Cells


class Source(abc.ABC):
    """Lines of cells. One that has a quicker way than a record at a time offers it."""

    @abc.abstractmethod
    def records(self) -> Iterator[Record]:
        """Yields the lines from the top, each time."""

    def columns(self, line: int, width: int) -> list[pa.ChunkedArray] | None:
        """Returns all cells from this line on, with null for gaps, or None."""
        return None

    def numbers(self, line: int, width: int) -> np.ndarray | None:
        """Returns those cells' values if all are plain numbers or gaps, or None."""
        return None


@dataclasses.dataclass(frozen=True)
class Rows(Source):
    rows: Sequence[Record]

    def records(self) -> Iterator[Record]:
        return iter(self.rows)


def table(
    path: str, source: Source, dialect: Dialect, expected: Collection[str], unit: str
) -> Table:
    """Returns the table under any titles and header. `unit` is what the source calls a line."""
    head = _head(source.records())
    if not head:
        raise ValueError(f"{path} has no rows of data.")
    header, start = heading.find(path, head, dialect.header, expected, dialect.gaps)
    head = head[start:]
    if not head:
        raise ValueError(f"{path} has a header and no rows of data.")
    first_line = head[0][0]
    width = heading.usual_width(head)

    def body() -> Iterator[Record]:
        records = _filled(source.records())
        records = itertools.dropwhile(lambda record: record[0] < first_line, records)
        return _of_width(path, records, width, unit)

    def parsed(cells: list[pa.ChunkedArray], values: np.ndarray | None = None) -> Table:
        style = _numerals(path, head, cells, dialect)
        if values is None or style.decimal != "." or dialect.missing:
            return columns.of_text(path, cells, style)
        return Table(path, numbered(width), values, np.zeros(width, int), cells, style)

    cells = source.columns(first_line, width)
    whole = parsed(cells, source.numbers(first_line, width)) if cells else None
    if whole is None or _has_empty_row(whole):  # Only records tell a blank row from a row of NA.
        whole = parsed(_columns(body(), width))
    names, kept = _names(path, header, _filled_columns(whole))
    result = dataclasses.replace(
        whole,
        names=tuple(name or "row" for name in names),
        values=whole.values if len(kept) == width else whole.values[:, kept],
        words=whole.words[kept],
        cells=[whole.cells[j] for j in kept],
        named=bool(header),
        row_names=names[:1] == ("",),
        line=lambda row: next(itertools.islice(body(), row, None))[0],
        unit=unit,
    )
    summaries.check(result)
    return result


def _filled(records: Iterable[Record]) -> Iterator[Record]:
    return (record for record in records if any(map(str.strip, record[1])))


def _head(records: Iterable[Record]) -> list[Record]:
    """Returns the first records that are not blank: enough to tell how a file is written."""
    head = []
    cells = 0
    for record in _filled(records):
        head.append(record)
        cells += len(record[1])
        if len(head) == 200 or (cells > 20_000 and len(head) >= 12):
            break
    return head


def _of_width(path: str, records: Iterable[Record], width: int, unit: str) -> Iterator[Record]:
    for line, cells in records:
        if len(cells) != width:
            if cells[0].startswith("#"):
                continue
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise ValueError(
                    f"{path}, {unit} {line}: most rows have {width:,} cells, and this one has "
                    f"{len(cells):,}. Correct it, or see {setting('sep')} and {setting('skip')}."
                )
        yield line, cells[:width]


def _columns(records: Iterator[Record], width: int) -> list[pa.ChunkedArray]:
    batches = []
    rows_at_once = max(1, _BATCH // width // 8)
    while True:
        rows = [cells for _, cells in itertools.islice(records, rows_at_once)]
        if not rows:
            break
        batches.append(pa.array(list(itertools.chain.from_iterable(rows)), pa.large_string()))
    flat = pa.chunked_array(batches, pa.large_string()).combine_chunks()
    return [pa.chunked_array([flat.take(np.arange(j, len(flat), width))]) for j in range(width)]


def _numerals(
    path: str, head: list[Record], cells: list[pa.ChunkedArray], dialect: Dialect
) -> Numerals:
    rows = [row[:500] for _, row in head[: max(12, 2000 // len(cells))]]
    sample = [cell.strip() for row in rows for cell in row if "." in cell or "," in cell]
    decimal = dialect.decimal or numerals.certain_mark(sample)
    if not decimal:
        marked = (column for column in cells if numerals.holds(column, ".", ","))
        decimal = numerals.late_mark(marked, path, dialect.sep)
    if decimal == "," and dialect.sep in (",", None) and not dialect.decimal:
        with_commas = (column.to_pylist() for column in cells if numerals.holds(column, ","))
        if numerals.could_be_lists(with_commas):  # As words, they are refused unless categories.
            decimal = None
    return Numerals(decimal or ".", decimal is not None, dialect.gaps)


def _filled_columns(table: Table) -> np.ndarray:
    is_filled = ~np.isnan(table.values[0]) | (table.words > 0)
    is_filled[~is_filled] = ~np.isnan(table.values[:, ~is_filled]).all(axis=0)
    return is_filled


def _has_empty_row(table: Table) -> bool:
    rows = np.flatnonzero(np.isnan(table.values[:, 0]))
    for j, cells in enumerate(table.cells):
        if not len(rows):
            break
        rows = rows[np.isnan(table.values[rows, j])]
        if table.words[j] and cells is not None:
            rows = rows[~numerals.are_filled(cells.combine_chunks())[rows]]
    return bool(len(rows))


def _names(
    path: str, header: list[str] | None, filled: np.ndarray
) -> tuple[tuple[str, ...], np.ndarray]:
    """Returns the columns' names and positions, without the empty ones of a sheet's margins."""
    width = len(filled)
    used = np.flatnonzero(filled)
    if header is None:
        kept = np.arange(used[0], used[-1] + 1) if len(used) else np.arange(width)
        return numbered(len(kept)), kept
    names = [" ".join(name.split()) for name in header]
    names[0] = re.sub(r"^#\s*(?=\S)", "", names[0])
    if len(names) == width - 1:
        names.insert(0 if filled[-1] else width, "")
    if len(names) < width or any(names[width:]):
        raise ValueError(f"{path}: the header has {len(names)} cells, and the rows have {width}.")
    kept = np.array([j for j in range(width) if names[j] or filled[j]], int)
    first, *others = kept  # Only the first may stay without a name, as that of row names does.
    return (names[first], *(names[j] or f"column{j + 1}" for j in others)), kept
