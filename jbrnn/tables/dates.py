"""Which columns hold dates, and in which order of day and month. pandas parses them.

pandas would also take "now" or "10-15" for a date, and swap day and month to make one fit. So the
patterns here say what counts as a date, and it is imported only for a table that has some.
"""

import re
from collections.abc import Iterable

import numpy as np

from jbrnn.tables.dialect import DATE_ORDERS
from jbrnn.tables.messages import setting
from jbrnn.tables.table import Table

_YEAR = r"[12]\d{3}"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_CLOCK = r"\d\d?:\d\d[\d:.]*(?: ?[ap]m)?"
_ZONE = r" ?(?:Z|UTC|GMT|[-+]\d\d:?(?:\d\d)?)"
_TIME = rf"(?:[T ,:]+(?:at )?{_CLOCK}(?:{_ZONE})?)?"
_FULL_DATES = (
    rf"{_YEAR}[-/.]\d\d?[-/.]\d\d?",
    rf"\d\d?[-/.] ?\d\d?[-/.] ?{_YEAR}",
    rf"{_YEAR}[- /]{_MONTH}[- /]\d\d?",
    rf"(?:[a-z]{{3,9}},? )?{_DAY}[- /]?{_MONTH},?[- /]?(?:{_YEAR}|\d\d)",
    rf"(?:[a-z]{{3,9}},? )?{_MONTH}[- /]{_DAY},?[- /](?:{_YEAR}|\d\d)",
)
_SHORT_DATES = rf"{_YEAR}[-/]\d\d", rf"\d\d?/{_YEAR}", rf"{_MONTH}[- /]{_YEAR}", rf"{_YEAR}\d{{4}}"

_CERTAIN = re.compile(rf"(?:{'|'.join(_FULL_DATES)}){_TIME}", re.IGNORECASE)
_UNORDERED = re.compile(  # Three numbers that do not show which is the day.
    rf"(\d\d?)(?:[-/]|\. ?)(\d\d?)(?:[-/]|\. ?)({_YEAR}|\d\d)({_TIME})", re.IGNORECASE
)
_POSSIBLE = re.compile("|".join([_CERTAIN.pattern, _UNORDERED.pattern, *_SHORT_DATES]), re.I)
_WITH_ZONE = re.compile(f"({_CLOCK}){_ZONE}$", re.IGNORECASE)


def are_in(table: Table, name: str) -> bool:
    """Returns whether most cells are full dates, or all are dates that could be codes."""
    if not table.is_text(name):
        values = table.column(name)
        first = values[np.isnan(values[:50]).argmin()]
        if not table.is_file or not 19000101 <= first <= 21001231:
            return False
    cells = [cell for cell in table.distinct(name)[0][:2000] if cell]
    if 2 * sum(bool(_CERTAIN.fullmatch(cell)) for cell in cells) > len(cells):
        return True
    if not all(map(_POSSIBLE.fullmatch, cells)):
        return False
    orders = _possible_orders(cells)
    return bool(orders) and not np.isnat(_parsed(cells, orders[0])).any()


def order_of(table: Table, name: str, otherwise: str = "") -> str:
    """Returns the order of day, month and year: the user's, the cells', or else the one given.

    It is "" where the cells need none.
    """
    if table.date_order:
        return table.date_order
    texts, codes = table.distinct(name)
    orders = _possible_orders(texts)
    if len(orders) == 1:
        return orders[0]
    if otherwise in orders:
        return otherwise
    row = next(i for i, code in enumerate(codes) if _UNORDERED.fullmatch(texts[code]))
    if not orders:
        table.refuse(row, name, "is among dates that fit no one order of day and month.")
    choices = " or ".join(setting("dates", order) for order in orders)
    remedy = table.advice(f"Pass {choices}.", "Convert the column with pandas.to_datetime.")
    table.refuse(row, name, f"is a date whose day and month could be swapped. {remedy}")


def times(table: Table, name: str, order: str) -> np.ndarray:
    """Returns a column as datetime64, in UTC where it names a zone."""
    texts, codes = table.distinct(name)
    moments = _parsed(texts, order)
    is_bad = (np.isnat(moments) & (texts != ""))[codes]
    if is_bad.any():
        remedy = f"If it marks a gap, pass it to {setting('missing')}. See also {setting('dates')}."
        problem = f"is not a date. Correct it. {table.advice(remedy)}"
        table.refuse(int(is_bad.argmax()), name, problem)
    return moments[codes]


def days(table: Table, name: str, order: str) -> np.ndarray:
    """Returns a column as days since 1970. `order` holds where the cells leave theirs open."""
    return _since_1970(times(table, name, order_of(table, name, order)))


def local_days(table: Table, name: str, order: str) -> np.ndarray:
    """Returns `days` by the clock of each cell's own zone, which weekdays and hours follow."""
    texts, codes = table.distinct(name)
    without_zones = [_WITH_ZONE.sub(r"\1", text) for text in texts]
    return _since_1970(_parsed(without_zones, order_of(table, name, order)))[codes]


def _since_1970(moments: np.ndarray) -> np.ndarray:
    return (moments - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")


def _possible_orders(texts: Iterable[str]) -> list[str]:
    """Returns those in which all the cells can be read, less those that change nothing."""
    matches = filter(None, map(_UNORDERED.fullmatch, texts))
    fields = np.array([match.groups()[:3] for match in matches], int)
    if not len(fields):
        return [""]
    first, second, last = fields.T
    could_be_days = np.all((fields >= 1) & (fields <= 31), axis=0)
    could_be_months = np.all((fields >= 1) & (fields <= 12), axis=0)
    # A table has fewer years than days of the month.
    begins_with_years = len(set(first)) <= len(set(last)) or first.max() > 31
    is_possible = {
        "dmy": could_be_days[0] and could_be_months[1],
        "mdy": could_be_months[0] and could_be_days[1] and any(first != second),
        "ymd": could_be_days[2] and could_be_months[1] and begins_with_years,
    }
    return [order for order in DATE_ORDERS if is_possible[order]]


def _parsed(texts: Iterable[str], order: str) -> np.ndarray:
    """Returns datetime64 in UTC, with NaT for what is no date in this order."""
    import pandas as pd

    cells = [_month_first(text, order) for text in texts]
    moments = pd.to_datetime(cells, format="mixed", errors="coerce", utc=True)
    return moments.tz_localize(None).as_unit("us").to_numpy()


def _month_first(text: str, order: str) -> str | None:
    """Returns a date in the order that pandas assumes, or None for text that is no date."""
    match = _UNORDERED.fullmatch(text)
    if not match:
        return text if _POSSIBLE.fullmatch(text) else None
    *fields, time = match.groups()
    day, month, year = (fields[(order or "dmy").index(letter)] for letter in "dmy")
    if int(month) <= 12 and int(day) <= 31:
        return f"{month}/{day}/{year}{time}"
    return None
