"""Users' files and data frames as tables, and tables as the numbers that a model takes."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jbrnn.runtime import extras
from jbrnn.tables.dialect import Dialect

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["read"]


def read(
    path: str | os.PathLike[str],
    *,
    sep: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip: int = 0,
    encoding: str | None = None,
    sheet: str | None = None,
    missing: str | Sequence[str] | None = None,
    dates: str | None = None,
    categorical: str | Sequence[str] = (),
) -> "pd.DataFrame":
    """Reads any table that the command reads. What is None is worked out from the file.

    Args:
        path: The file, whose ending says its kind.
        sep: The separator: a character, "tab", "space" or "none".
        decimal: The decimal mark, "." or ",".
        header: Whether a line names the columns.
        skip: How many lines to skip at the top.
        encoding: The text's, such as "cp1250".
        sheet: A workbook's sheet, or the objects to take from R's or MATLAB's file.
        missing: More marks for gaps, such as "-999".
        dates: "dmy", "mdy" or "ymd", for dates such as 01/02/2021.
        categorical: Columns that hold categories, whatever their cells look like.

    Returns:
        A frame of numbers without their units, dates, booleans and text, with NaN for gaps.
    """
    # The command checks its flags with this package, before it imports anything slow.
    with extras.needing("tables", "jbrnn.tables"):
        from jbrnn.tables.io import reading, to_pandas

    marks = [missing] if isinstance(missing, str | int | float) else missing or ()
    names = [categorical] if isinstance(categorical, str) else categorical
    dialect = Dialect(sep, decimal, header, skip, encoding, sheet, list(map(str, marks)), dates)
    table = reading.table(path, dialect, names)
    return to_pandas.frame_of(table, [table.find(name, "categorical") for name in names])
