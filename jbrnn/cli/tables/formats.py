"""Spreadsheets, Parquet, NumPy's arrays and TSPLIB."""

import contextlib
import dataclasses
import itertools
import os
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import python_calamine

from jbrnn.cli.tables import grid, numerals
from jbrnn.cli.tables.heading import Record
from jbrnn.cli.tables.numerals import Numerals
from jbrnn.cli.tables.table import Dialect, Table, as_text, listed, numbered, require_room

MOST_WORKBOOK_BYTES = 2**30  # Unpacked


def workbook(path: str, dialect: Dialect, expected: Collection[str]) -> Table:
    with _blaming(path, "workbook", python_calamine.CalamineError, zipfile.BadZipFile):
        with zipfile.ZipFile(path) as zipped:
            size = sum(entry.file_size for entry in zipped.infolist())
        if size > MOST_WORKBOOK_BYTES:
            raise ValueError(f"{path} unpacks to {size / 1e9:.1f} GB, over the limit. Save as CSV.")
        book = python_calamine.CalamineWorkbook.from_path(path)
        if dialect.sheet not in (None, *book.sheet_names):
            raise ValueError(f"--sheet: {path} has the sheets {listed(book.sheet_names)}.")
        sheets = map(book.get_sheet_by_name, [dialect.sheet] if dialect.sheet else book.sheet_names)
        filled = [sheet for sheet in sheets if sheet.height]
    if not filled:
        raise ValueError(f"{path} has no rows of data.")
    for sheet in filled:
        require_room(path, sheet.height * sheet.width, size)

    def has_a_name(sheet: python_calamine.CalamineSheet) -> bool:
        return any(cell in expected for row in sheet.to_python(nrows=20) for cell in row)

    sheet = next(filter(has_a_name, filled), filled[0])
    if len(filled) > 1:
        warnings.warn(
            f"{path}: read the sheet {sheet.name!r}. --sheet picks another.", stacklevel=1
        )

    def written(cell: Any) -> str:
        return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)

    rows = enumerate(sheet.iter_rows(), 1)
    records = ((i, list(map(written, row))) for i, row in rows if i > dialect.skip)
    return grid.table(path, records, dialect, expected, "row")


def parquet(path: str, dialect: Dialect, expected: Collection[str]) -> Table:
    style = Numerals(dialect.decimal or ".", False, (*numerals.MISSING, *(dialect.missing or ())))
    with _blaming(path, "Parquet file", pa.ArrowException, OSError), pq.ParquetFile(path) as file:
        names, n = file.schema_arrow.names, file.metadata.num_rows
        require_room(path, n * len(names))
        source = file.read()
    values, words, texts = np.empty((n, len(names))), np.zeros(len(names), int), {}
    for j, column in enumerate(source.columns):
        if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
            values[:, j] = column.to_numpy()
            texts[j] = column if pa.types.is_integer(column.type) else None
            continue
        try:
            cells = column.cast(pa.large_string()).combine_chunks()
        except pa.ArrowException:
            raise ValueError(
                f"{path}: column {names[j]!r} holds {column.type}. Remove it."
            ) from None
        texts[j], values[:, j], wordy = style.parse(cells)
        words[j] = wordy.sum()
    _mark_gaps(values, dialect)

    def text(j: int) -> np.ndarray:
        if (cells := texts[j]) is None:
            return as_text(values[:, j])
        return cells.cast(pa.large_string()).fill_null("").to_numpy(zero_copy_only=False)

    return Table(path, tuple(names), True, values, words, text, np.arange(1, n + 1), "row")


def npy(path: str, dialect: Dialect, expected: Collection[str]) -> Table:
    with _blaming(path, ".npy file of numbers or text", ValueError, EOFError, OverflowError):
        source: np.ndarray = np.lib.format.open_memmap(path, "r")
    if source.ndim not in (1, 2) or source.dtype.kind not in "biufU":
        raise ValueError(
            f"{path} holds {source.dtype} of shape {source.shape}, not rows of numbers or text."
        )
    require_room(path, source.size, os.path.getsize(path))
    source = source[:, None] if source.ndim == 1 else source
    if source.dtype.kind == "U":
        records = ((i, row.tolist()) for i, row in enumerate(source, 1))
        return grid.table(path, records, dataclasses.replace(dialect, header=False), (), "row")
    (n, p), values = source.shape, np.array(source, float, order="C")
    _mark_gaps(values, dialect)
    rows, words = np.arange(1, n + 1), np.zeros(p, int)
    return Table(
        path, numbered(p), False, values, words, lambda j: as_text(values[:, j]), rows, "row"
    )


def tsplib(path: str, dialect: Dialect, expected: Collection[str]) -> Table:
    """The nodes' numbers and coordinates. Distances are Euclidean, whatever the file's type."""
    sections, declared = ("NODE_COORD_SECTION", "DISPLAY_DATA_SECTION"), None
    require_room(path, os.path.getsize(path) / 4)

    def records(lines: Iterator[tuple[int, str]]) -> Iterator[Record]:
        rows = ((i, line.split()) for i, line in lines if line.strip())
        nodes = itertools.takewhile(lambda row: not re.match(r"EOF|\w+_SECTION", row[1][0]), rows)
        for count, (i, cells) in enumerate(nodes):
            if count == 0:
                yield i, ["id", *"xyz"[: len(cells) - 1]]
            yield i, cells

    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for _, line in (lines := enumerate(file, 1)):
            if match := re.match(r"\s*DIMENSION\s*:?\s*(\d+)", line):
                declared = int(match[1])
            if line.strip(" :\t\n") in sections:
                break
        else:
            raise ValueError(f"{path} has no NODE_COORD_SECTION, so it holds no coordinates.")
        table = grid.table(path, records(lines), Dialect(decimal=".", header=True), ["id"], "line")
    if declared not in (None, len(table)):
        raise ValueError(f"{path} has {len(table):,} nodes, and its DIMENSION is {declared:,}.")
    return table


def _mark_gaps(values: np.ndarray, dialect: Dialect) -> None:
    for mark in dialect.missing or ():
        with contextlib.suppress(ValueError):
            values[values == float(mark)] = np.nan


@contextlib.contextmanager
def _blaming(path: str, kind: str, *errors: type[BaseException]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        cause = str(error).partition("\n")[0][:160]
        raise ValueError(f"{path} is damaged, or is not a {kind} ({cause}).") from None
