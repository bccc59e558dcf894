"""Dates and times, as days since 1970. pandas is imported only for a table that has some."""

import re
from typing import TYPE_CHECKING

import numpy as np

from jbrnn.tables.dialect import DATE_ORDERS
from jbrnn.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_YEAR, _DAY = r"[12]\d{3}", r"\d\d?(?:st|nd|rd|th|\.)?"
_CLOCK, _ZONE = r"\d\d?:\d\d[\d:.]*(?: ?[ap]m)?", r" ?(?:Z|UTC|GMT|[-+]\d\d:?(?:\d\d)?)"
_TIME = rf"(?:[T ,:]+(?:at )?{_CLOCK}(?:{_ZONE})?)?"
_WITH_ZONE = re.compile(f"({_CLOCK}){_ZONE}$", re.IGNORECASE)
_OPEN = rf"(\d\d?)(?:[-/]|\. ?)(\d\d?)(?:[-/]|\. ?)({_YEAR}|\d\d){_TIME}"  # Its order is not plain.
_FULL = (
    rf"{_YEAR}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?{_YEAR}|{_YEAR}[- /]{_MONTH}[- /]\d\d?|"
    rf"(?:[a-z]{{3,9}},? )?(?:{_DAY}[- /]?{_MONTH},?[- /]?|{_MONTH}[- /]{_DAY},?[- /])"
    rf"(?:{_YEAR}|\d\d)"
)
_CERTAIN = re.compile(rf"(?:{_FULL}){_TIME}", re.IGNORECASE)
_SHORT = rf"{_YEAR}[-/]\d\d|\d\d?/{_YEAR}|{_MONTH}[- /]{_YEAR}|{_YEAR}\d{{4}}"
_POSSIBLE = re.compile(f"{_CERTAIN.pattern}|{_OPEN}|{_SHORT}", re.IGNORECASE)


def looks_like(cell: str) -> bool:
    return bool(_POSSIBLE.fullmatch(cell))


def found_in(table: Table, name: str) -> bool:
    """Whether most cells are full dates, or all are dates that could be codes, like 2010-11."""
    if not table.is_text(name):
        values = table.column(name)
        if not table.is_file or not 19000101 <= values[np.isnan(values[:50]).argmin()] <= 21001231:
            return False
    cells = np.array([cell for cell in table.distinct(name)[0][:2000] if cell], object)
    if 2 * sum(bool(_CERTAIN.fullmatch(cell)) for cell in cells) > len(cells):
        return True
    if not all(map(looks_like, cells)):
        return False
    orders = _orders(cells)
    return bool(orders) and bool(_parsed(cells, orders[0]).notna().all())


def order_of(table: Table, name: str, otherwise: str = "") -> str:
    """The order of day, month and year: the flag's, the cells', or else the one given.

    It is "" where the cells need none.
    """
    texts, codes = table.distinct(name)
    orders = _orders(texts)
    if table.date_order or len(orders) == 1:
        return table.date_order or orders[0]
    if otherwise in orders:
        return otherwise
    row = next(i for i, code in enumerate(codes) if re.fullmatch(_OPEN, texts[code], re.I))
    if not orders:
        table.refuse(row, name, "is among dates that fit no one order of day and month.")
    flags = " or ".join(f"--dates {order}" for order in orders)
    remedy = table.advice(f"Pass {flags}.", "Convert the column with pandas.to_datetime.")
    table.refuse(row, name, f"is a date whose day and month could be swapped. {remedy}")


def times(table: Table, name: str, order: str) -> np.ndarray:
    """A column as datetime64, in UTC where it names a zone."""
    texts, codes = table.distinct(name)
    found = _parsed(texts, order).to_numpy()
    if (bad := (np.isnat(found) & (texts != ""))[codes]).any():
        remedy = table.advice(" If it marks a gap, pass it to --missing. See also --dates.")
        table.refuse(int(bad.argmax()), name, f"is not a date. Correct it.{remedy}")
    return found[codes]


def days(table: Table, name: str, order: str) -> np.ndarray:
    found = times(table, name, order_of(table, name, order))
    return _since_1970(found)


def local_days(table: Table, name: str, order: str) -> np.ndarray:
    """Returns `days` by the clock of each cell's own zone, which weekdays and hours follow."""
    texts, codes = table.distinct(name)
    without_zones = np.array([_WITH_ZONE.sub(r"\1", text) for text in texts], object)
    return _since_1970(_parsed(without_zones, order_of(table, name, order)).to_numpy())[codes]


def _since_1970(moments: np.ndarray) -> np.ndarray:
    return (moments - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")


def _fields(texts: np.ndarray) -> "pd.DataFrame":
    """The three numbers of the dates that do not say their order."""
    import pandas as pd

    return pd.Series(texts, dtype=object).str.extract(f"(?i)^{_OPEN}$").dropna().astype(int)


def _orders(texts: np.ndarray) -> list[str]:
    """Those in which all the cells can be read, less those that change nothing."""
    if (fields := _fields(texts)).empty:
        return [""]
    first, second, last = (fields[i] for i in range(3))
    possible = {
        "dmy": first.between(1, 31).all() and second.between(1, 12).all(),
        "mdy": first.between(1, 12).all() and second.between(1, 31).all() and any(first != second),
        # A table has fewer years than days of the month.
        "ymd": last.between(1, 31).all()
        and second.between(1, 12).all()
        and (first.nunique() <= last.nunique() or first.max() > 31),
    }
    return [order for order in DATE_ORDERS if possible[order]]


def _parsed(texts: np.ndarray, order: str) -> "pd.Series":
    """NaT for what is no date. pandas would take "now", and bend a date to fit another order."""
    import pandas as pd

    cells, fields = pd.Series(texts, dtype=object), _fields(texts)
    cells = cells.where(cells.map(looks_like).astype(bool))
    fields = fields[fields[1 - (order == "mdy")] <= 12]
    is_open = cells.str.fullmatch(_OPEN, case=False, na=False)
    settings = {"format": "mixed", "errors": "coerce", "utc": True}
    plain = pd.to_datetime(cells.mask(is_open), **settings)
    ordered = pd.to_datetime(
        cells.where(cells.index.isin(fields.index)),
        dayfirst=order == "dmy",
        yearfirst=order == "ymd",
        **settings,
    )
    return plain.dt.as_unit("us").fillna(ordered.dt.as_unit("us")).dt.tz_localize(None)
