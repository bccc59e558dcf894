"""Spreadsheets, by calamine."""

import dataclasses
import datetime
import functools
import io
import re
import warnings
import zipfile
from collections.abc import Collection
from typing import Any, NamedTuple

import python_calamine as calamine

from jbrnn.tables import limits, numerals
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import grid, text
from jbrnn.tables.messages import blaming, listed, note, setting
from jbrnn.tables.table import Table, written

_ERROR = re.compile(rb'<(?:\w+:)?c [^>]*\bt="e"|value-type="error"')
_LIBREOFFICE_ERROR = re.compile(r"Err:\d{3}")
_TEXT_DATE = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.]\d{2,4}\b")
_LITERAL = re.compile(r'"[^"]*"|\\.')  # In a cell's format.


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
        errors = _count_errors(zipped) if zipped else 0
    _fill_merged(rows, merged_ranges)
    _refuse_swapped_dates(path, rows[:2000])
    if errors:
        note(f"{path}: errors such as #DIV/0! are read as gaps. It has {errors:,}.")
    decimal = dialect.decimal or _decimal_mark(rows)
    records = [
        (number, [_written(cell, decimal or ".") for cell in row])
        for number, row in enumerate(rows, 1)
        if number > dialect.skip
    ]
    dialect = dataclasses.replace(dialect, decimal=decimal)
    table = grid.table(path, grid.Rows(records), dialect, expected, "row")
    if not zipped or "xl/workbook.xml" not in zipped.namelist():
        return table
    shows_percent = functools.partial(_shows_percent, path, sheet.name, table.line(0))
    return dataclasses.replace(table, shows_percent=shows_percent)


def _sheet(path: str, content: bytes, wanted: str | None, expected: Collection[str]) -> _Sheet:
    """Returns the one asked for, or the first visible one with an expected name, or with cells."""
    with blaming(path, "a workbook. If it is text, rename it to .csv"):
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
    if wanted not in (None, *book.sheet_names):
        raise ValueError(f"{setting('sheet')}: {path} has the sheets {listed(book.sheet_names)}.")
    visible = calamine.SheetVisibleEnum.Visible
    names = [each.name for each in book.sheets_metadata if each.visible == visible]
    with blaming(path, "a workbook"):
        sheets = [_loaded(book, name) for name in ([wanted] if wanted else names)]
    filled = [sheet for sheet in sheets if sheet.cells.height]
    if not filled:
        hidden = [] if wanted else [name for name in book.sheet_names if name not in names]
        advice = f" A hidden sheet is read with {setting('sheet')}: {listed(hidden)}."
        raise ValueError(f"{path} has no rows of data.{advice if hidden else ''}")

    def has_a_name(sheet: _Sheet) -> bool:
        return any(cell in expected for row in sheet.cells.to_python(nrows=20) for cell in row)

    sheet = next(filter(has_a_name, filled), filled[0])
    if len(filled) > 1:
        note(f"{path}: read the sheet {sheet.cells.name!r}. {setting('sheet')} picks another.")
    return sheet


def _loaded(book: Any, name: str) -> _Sheet:
    try:
        cells = book.get_sheet_by_name(name, load_merged_cells=True)
    except calamine.MergedCellsNotSupported:  # It cannot read those of an .ods file.
        return _Sheet(book.get_sheet_by_name(name, load_merged_cells=False), ())
    return _Sheet(cells, cells.merged_cell_ranges)


def _count_errors(zipped: zipfile.ZipFile) -> int:
    parts = (zipped.read(name) for name in zipped.namelist() if name.endswith(".xml"))
    return sum(len(_ERROR.findall(part)) for part in parts)


def _fill_merged(rows: list[list[Any]], ranges: Collection[Any]) -> None:
    """Gives a merged cell's value to all of its cells, unless it is a title over the numbers."""
    numeric = (i for i, row in enumerate(rows) if any(type(cell) in (int, float) for cell in row))
    first_of_data = next(numeric, 1)
    for (top, left), (bottom, right) in ranges:
        if top >= len(rows) or left >= len(rows[top]):
            continue
        value = rows[top][left]
        bottom = min(bottom, len(rows) - 1)
        is_alone = left == 0 and all(cell == "" for cell in rows[top][right + 1 :])
        if top < first_of_data:  # A name that spans the lines of a header belongs to the lowest.
            rows[top][left] = ""
            rows[min(bottom, first_of_data - 1)][left] = value
        elif not (is_alone and isinstance(value, str)):
            for row in rows[top : bottom + 1]:
                row[left : right + 1] = [value] * len(row[left : right + 1])


def _refuse_swapped_dates(path: str, rows: list[list[Any]]) -> None:
    """Refuses a column whose dates a spreadsheet has imported in the other order of day and month.

    It then types those with a day of up to 12, wrongly, and leaves the others as text.
    """
    for j, column in enumerate(zip(*rows, strict=True)):
        typed = [cell for cell in column if isinstance(cell, datetime.date)]
        if not typed or any(date.day > 12 for date in typed):
            continue
        texts = (_TEXT_DATE.match(cell.strip()) for cell in column if isinstance(cell, str))
        matches = list(filter(None, texts))
        if matches and all(max(map(int, match.groups())) > 12 for match in matches):
            raise ValueError(
                f"{path}, column {j + 1} has dates up to the 12th as dates, and later ones such as "
                f"{matches[0][0]!r} as text. The spreadsheet has probably swapped day and month "
                "in the first kind. Use the original file, or import it in the right order."
            )


def _decimal_mark(rows: list[list[Any]]) -> str | None:
    """Returns the mark of numbers that are stored as text. Typed ones are then written with it."""
    stored = [cell.strip() for row in rows[:200] for cell in row if isinstance(cell, str)]
    mark = numerals.certain_mark(stored)
    columns = ([_written(cell, ".") for cell in column] for column in zip(*rows, strict=True))
    if mark == "," and numerals.could_be_lists(columns):
        return "."
    has_fractions = any(isinstance(cell, float) and cell % 1 for row in rows for cell in row)
    return mark or ("." if has_fractions else None)


def _written(cell: Any, decimal: str) -> str:
    if isinstance(cell, datetime.timedelta):
        cell = cell / datetime.timedelta(days=1)
    if isinstance(cell, float):
        return written(cell).replace(".", decimal)
    if isinstance(cell, str) and _LIBREOFFICE_ERROR.fullmatch(cell):
        return ""
    return str(cell)


def _shows_percent(path: str, sheet: str, first_of_data: int, name: str) -> bool:
    """Returns whether the first numbers under this name are formatted as percentages.

    calamine reads no formats, so openpyxl reads the sheet's top again.
    """
    import openpyxl

    content = io.BytesIO(text.content(path, is_text=False))
    with blaming(path, "a workbook"), warnings.catch_warnings(action="ignore"):
        book = openpyxl.load_workbook(content, read_only=True, data_only=True)
        rows = list(book[sheet].iter_rows(max_row=first_of_data + 100))
    above = (pair for row in rows[: first_of_data - 1] for pair in enumerate(row))
    positions = {j for j, cell in above if " ".join(str(cell.value).split()) == name}
    cells = [row[j] for row in rows[first_of_data - 1 :] for j in positions if j < len(row)]
    formats = [cell.number_format for cell in cells if isinstance(cell.value, int | float)]
    return bool(formats) and all("%" in _LITERAL.sub("", each) for each in formats)
