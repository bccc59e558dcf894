"""From lines of cells, as text files and spreadsheets have them, to a table."""

import array
import itertools
import re
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa

from jbrnn.cli.tables import heading, numerals
from jbrnn.cli.tables.heading import Record
from jbrnn.cli.tables.numerals import Numerals
from jbrnn.cli.tables.table import Dialect, Table, numbered

_BATCH = 2**18  # Cells. They are parsed as one flat array, so a wide table costs no more.
_SUMMARY = re.compile(r"(grand )?(total|sum|mean|average)s?:?", re.IGNORECASE)


def head_of(records: Iterable[Record]) -> list[Record]:
    """The first records that are not blank: enough to tell how a file is written."""
    head, cells = [], 0
    for record in _filled(records):
        head.append(record)
        cells += len(record[1])
        if len(head) == 200 or (cells > 20_000 and len(head) >= 12):
            break
    return head


def table(
    path: str, records: Iterator[Record], dialect: Dialect, expected: Collection[str], unit: str
) -> Table:
    if not (head := head_of(records)):
        raise ValueError(f"{path} has no rows of data.")
    missing = (*numerals.MISSING, *(dialect.missing or ()))
    header, start = heading.find(path, head, dialect.header, expected, missing)
    if not (head := head[start:]):
        raise ValueError(f"{path} has a header and no rows of data.")
    sample = (cell for _, cells in head for cell in cells[:2000])
    decimal = dialect.decimal or numerals.decimal_mark(sample, path, dialect.sep)
    style = Numerals(decimal or ".", decimal is not None, missing)
    width = heading.usual_width(head)
    lines, texts, blocks, words = array.array("q"), [], [], np.zeros(width, int)
    for cells in _batches(path, itertools.chain(head, _filled(records)), width, lines, unit):
        text, values, wordy = style.parse(pa.array(cells, pa.string()))
        texts.append(text)
        blocks.append(values.reshape(-1, width))
        words += wordy.reshape(-1, width).sum(axis=0)
    values = np.empty((len(lines), width))
    end = len(values)
    while blocks:  # Each is freed as it is copied, so the numbers are never held twice.
        block = blocks.pop()
        values[end - len(block) : end], end = block, end - len(block)
        pa.default_memory_pool().release_unused()
    names, kept = _columns(path, header, ~np.isnan(np.fmax.reduce(values)) | (words > 0))

    def column(j: int) -> np.ndarray:
        parts = [text.take(np.arange(kept[j], len(text), width)) for text in texts]
        return pa.chunked_array(parts).fill_null("").to_numpy()

    first = texts[-1][len(texts[-1]) - width].as_py() or ""
    if _SUMMARY.fullmatch(first) and len(values) > 2 and np.sum(column(0) == first) == 1:
        raise ValueError(f"{path}, {unit} {lines[-1]}: {first!r} is not a row of data. Remove it.")
    whole = len(kept) and kept[-1] == len(kept) - 1
    values = values[:, : len(kept)] if whole else values[:, kept]
    return Table(path, names, bool(header), values, words[kept], column, np.array(lines), unit)


def _filled(records: Iterable[Record]) -> Iterator[Record]:
    return (record for record in records if any(map(str.strip, record[1])))


def _batches(
    path: str, records: Iterable[Record], width: int, lines: array.array, unit: str
) -> Iterator[list[str]]:
    """The cells of whole rows, one after another. Their lines are added to `lines`."""
    batch: list[str] = []
    for line, cells in records:
        if len(cells) != width:
            if cells[0].startswith("#"):
                continue
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise ValueError(
                    f"{path}, {unit} {line} has {len(cells):,} cells, and most rows have "
                    f"{width:,}. Correct it, or see --sep and --skip."
                )
            cells = cells[:width]
        lines.append(line)
        batch += cells
        if len(batch) >= _BATCH:
            yield batch
            batch = []
    if batch:
        yield batch


def _columns(
    path: str, header: list[str] | None, filled: np.ndarray
) -> tuple[tuple[str, ...], np.ndarray]:
    """The names and positions of the columns, without the empty ones of a sheet's margins."""
    width, used = len(filled), np.flatnonzero(filled)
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
    return tuple(names[j] or ("row" if j == kept[0] else f"column{j + 1}") for j in kept), kept
