"""Spreadsheets."""

import dataclasses
import datetime
import io
import re
import zipfile
from collections.abc import Collection
from typing import Any, NamedTuple

from jbrnn.tables import grid, limits, numerals, text
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.messages import blaming, listed, note
from jbrnn.tables.table import Table, written

_ERROR = re.compile(rb'<(?:\w+:)?c [^>]*\bt="e"|value-type="error"')
_ERROR_TEXT = re.compile(r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!)|Err:\d{3}")


class _Sheet(NamedTuple):
    cells: Any
    merged_ranges: Collection[Any]


def read(path: str, dialect: Dialect, expected: Collection[str]) -> Table:
    content = text.content(path, is_text=False)
    with blaming(path, "a workbook"):
        zipped = zipfile.ZipFile(io.BytesIO(content)) if content.startswith(b"PK") else None
    size = sum(entry.file_size for entry in zipped.infolist()) if zipped else len(content)
    if size > limits.MOST_WORKBOOK_BYTES:
        raise ValueError(f"{path} unpacks to {size / 1e9:.1f} GB, over the limit. Save as CSV.")
    sheet, merged_ranges = _sheet(path, content, dialect.sheet, expected)
    limits.require_room(path, sheet.height * sheet.width, size)
    with blaming(path, "a workbook"):
        rows = sheet.to_python(skip_empty_area=False)
        parts = (zipped.read(n) for n in zipped.namelist() if n.endswith(".xml")) if zipped else ()
        errors = sum(len(_ERROR.findall(part)) for part in parts)
    _fill_merged(rows, merged_ranges)
    if errors:
        note(f"{path}: errors such as #DIV/0! are read as gaps. It has {errors:,}.")
    # Numbers are written with the mark of those that are stored as text, so both keep their values.
    stored = [cell.strip() for row in rows[:200] for cell in row if isinstance(cell, str)]
    typed = any(isinstance(cell, float) and cell % 1 for row in rows for cell in row)
    decimal = dialect.decimal or numerals.certain_mark(stored) or ("." if typed else None)
    records = [
        (i, [_written(cell, decimal or ".") for cell in row])
        for i, row in enumerate(rows, 1)
        if i > dialect.skip
    ]
    dialect = dataclasses.replace(dialect, decimal=decimal)
    return grid.table(path, grid.Rows(records), dialect, expected, "row")


def _sheet(path: str, content: bytes, wanted: str | None, expected: Collection[str]) -> _Sheet:
    """The one asked for, or the first visible one with an expected name, or with any cells."""
    import python_calamine as calamine

    with blaming(path, "a workbook. If it is text, rename it to .csv"):
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
    if wanted not in (None, *book.sheet_names):
        raise ValueError(f"--sheet: {path} has the sheets {listed(book.sheet_names)}.")
    visible = calamine.SheetVisibleEnum.Visible
    names = [wanted] if wanted else [a.name for a in book.sheets_metadata if a.visible == visible]
    with blaming(path, "a workbook"):
        sheets = [_loaded(book, name) for name in names]
    filled = [sheet for sheet in sheets if sheet.cells.height]
    if not filled:
        hidden = listed(name for name in book.sheet_names if name not in names and not wanted)
        advice = f" A hidden sheet is read with --sheet: {hidden}." * bool(hidden)
        raise ValueError(f"{path} has no rows of data.{advice}")

    def has_a_name(sheet: _Sheet) -> bool:
        return any(cell in expected for row in sheet.cells.to_python(nrows=20) for cell in row)

    sheet = next(filter(has_a_name, filled), filled[0])
    if len(filled) > 1:
        note(f"{path}: read the sheet {sheet.cells.name!r}. --sheet picks another.")
    return sheet


def _loaded(book: Any, name: str) -> _Sheet:
    import python_calamine as calamine

    try:
        cells = book.get_sheet_by_name(name, load_merged_cells=True)
    except calamine.MergedCellsNotSupported:  # It cannot read those of an .ods file.
        return _Sheet(book.get_sheet_by_name(name, load_merged_cells=False), ())
    return _Sheet(cells, cells.merged_cell_ranges)


def _fill_merged(rows: list[list[Any]], ranges: Collection[Any]) -> None:
    """A merged cell's value holds for all of its cells, except for a title over the numbers."""
    numbers = (i for i, row in enumerate(rows) if any(type(cell) in (int, float) for cell in row))
    first = next(numbers, 1)
    for (top, left), (bottom, right) in ranges:
        if top >= len(rows) or left >= len(rows[top]):
            continue
        value, last = rows[top][left], min(bottom, len(rows) - 1)
        if top < first:  # A name that spans the lines of a header belongs to the lowest.
            rows[top][left], rows[min(last, first - 1)][left] = "", value
        elif type(value) is not str or any(cell != "" for cell in rows[top][right + 1 :]) or left:
            for row in rows[top : last + 1]:
                row[left : right + 1] = [value] * len(row[left : right + 1])


def _written(cell: Any, decimal: str) -> str:
    if isinstance(cell, datetime.timedelta):
        cell = cell / datetime.timedelta(days=1)
    if isinstance(cell, float):
        return written(cell).replace(".", decimal)
    return "" if isinstance(cell, str) and _ERROR_TEXT.fullmatch(cell) else str(cell)
