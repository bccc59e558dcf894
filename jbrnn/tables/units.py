"""Numbers with a unit or a currency sign, such as 12 kg, 45% and $1,200.00."""

import collections
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jbrnn.tables import numerals
from jbrnn.tables.messages import setting
from jbrnn.tables.numerals import MINUS, SPACES, Numerals
from jbrnn.tables.table import LIMIT, Table

_SIGNS = "$¢£¥฿\N{EURO-CURRENCY SIGN}-\N{BITCOIN SIGN}"
_CODES = "USD|EUR|GBP|CHF|JPY|CNY|CAD|AUD|NZD|INR|BRL|MXN|ZAR|SEK|NOK|DKK|PLN|CZK|RUB|KRW|TRY"
_CURRENCY = rf"[A-Z]{{0,3}}[{_SIGNS}]|{_CODES}|kr\.?|Rs\.?|Fr\."
_QUANTITY = re.compile(
    rf"(?P<bracket>\()?(?P<sign>[-+{MINUS}]?)(?:(?P<before>{_CURRENCY})[{SPACES}]*)?"
    rf"(?P<number>[-+{MINUS}]?(?:\d+(?:[.,'{SPACES}]\d+)*|[.,]\d+)(?:[eE][-+]?\d+)?)"
    rf"(?P<space>[{SPACES}]?)(?P<after>(?:[^\W\d_]|[%‰°℃℉'\"/{_SIGNS}])[^\s,;:]{{0,11}}"
    r"(?: [^\W\d_]{1,5})?)?(?(bracket)\))"
)
# A spreadsheet's format for accounts has the currency in front of the brackets, and - for zero.
_IN_ACCOUNTS = re.compile(rf"(?P<currency>{_CURRENCY})[{SPACES}]*(?:\((?P<negative>.+)\)|-)")
_SYMBOLS = (
    r"[kcdmnµμMG]?(?:[gmlLsWVJN]|Wh|Hz|Pa|mol|cal|bar|B(?<=[kMG]B))|t|lbs?|oz|ft|in|yd|mi|ha|ac|"
    r"sqft|sqm|min|sec|h|hrs?|d|days?|weeks?|months?|y|yrs?|years?|mph|kph|rpm|bpm|psi|hp|cc|gal|"
    rf"dB|mmHg|pp[mb]|pcs|°?[CF](?<=°.)|K|°|%|‰|℃|℉|{_CURRENCY}"
)
SYMBOL = re.compile(rf"(?:{_SYMBOLS})\^?-?[123²³]?(?:[/ ·][^\s,]+)?")  # The common units.

# Text of this look is never taken for categories unasked.
_MEASURE = re.compile(r"[$€£] ?-?[\d.,]+|-?[\d.,]+ ?[%$€£]|-?\d+[.,]\d+ ?\D{0,4}|-?\d+ [a-z]{1,3}")


class Quantity(NamedTuple):
    number: str
    unit: str


def split(cell: str) -> Quantity | None:
    """Returns a cell's number and its unit, which is "" for a bare number.

    Accountants put a negative amount of money or a negative percentage in brackets.
    """
    entry = _IN_ACCOUNTS.fullmatch(cell)
    if entry:
        return Quantity(f"-{entry['negative']}" if entry["negative"] else "0", entry["currency"])
    match = _QUANTITY.fullmatch(cell)
    if not match:
        return None
    unit = " ".join(filter(None, [match["before"], match["after"]]))
    if not match["bracket"]:
        return Quantity(match["sign"] + match["number"], unit)
    is_an_amount = match["before"] or re.fullmatch(f"%|{_CURRENCY}", unit)
    return Quantity("-" + match["number"], unit) if is_an_amount else None


def of(table: Table, name: str) -> str | None:
    """Returns the unit of a column of quantities. Codes such as 2WD and 007x have none."""
    if not table.has_words(name):
        return None
    texts, codes = table.distinct(name)
    cells = [cell for cell in texts[:2000] if cell]
    quantities = {cell: split(cell) for cell in cells}
    units = {cell: each.unit for cell, each in quantities.items() if each and each.unit}
    if not units:
        return None
    common, count = collections.Counter(map(singular, units.values())).most_common(1)[0]
    unit = max(each for each in units.values() if singular(each) == common)
    if are_measures(texts[codes[:200]]):
        return unit
    count += sum(bool(LIMIT.match(cell)) for cell in cells)
    if count <= 0.9 * len(cells) or any(re.match(r"0\d", cell) for cell in units):
        return None
    are_glued = all(re.fullmatch(r"\d+[A-Za-z]\S*", cell) for cell in units)
    if are_glued and not SYMBOL.fullmatch(unit) and not 10 < count < len(table):
        return None
    return unit


def refuse_lost_currencies(table: Table, code_page: str) -> None:
    """Refuses cells like Ł12, which in Windows-1252 would be amounts such as £12."""
    letters = [sign.encode("cp1252").decode(code_page, "ignore") for sign in "£€¥"]
    look_alikes = tuple(letter for letter in letters if letter.isalpha())
    for name in filter(table.has_words, table.names[:200]) if look_alikes else ():
        cells = table.text(name)[:200]
        are_amounts = [
            cell.startswith(look_alikes) and numerals.is_number(cell[1:]) for cell in cells
        ]
        if 2 * sum(are_amounts) > np.sum(cells != ""):
            choices = f"{setting('encoding', 'cp1252')} or {setting('encoding', code_page)}"
            table.refuse(are_amounts.index(True), name, f"could be an amount. Pass {choices}.")


def are_measures(cells: np.ndarray) -> bool:
    """Returns whether most of these cells look like measurements."""
    some = [cell for cell in cells if cell]
    return sum(bool(_MEASURE.fullmatch(cell)) for cell in some) > len(some) / 2


def numbers(table: Table, name: str, unit: str) -> np.ndarray:
    """Returns a column without this unit, which all of its cells must have. A zero needs none."""
    texts, codes = table.distinct(name)
    quantities = [split(cell) or Quantity("", "") for cell in texts]
    bare = pa.array([each.number for each in quantities], pa.string())
    values = _numerals(table, name, bare, unit).parse(bare).values
    has_unit = np.array([singular(each.unit) == singular(unit) for each in quantities])
    is_good = (texts == "") | (values == 0) | (has_unit & ~np.isnan(values))
    if is_good[codes].all():
        return values[codes]
    row = int(is_good[codes].argmin())
    if has_unit[codes[row]]:
        for_file = f"Give its decimal mark with {setting('decimal')}."
        remedy = table.advice(for_file, "Convert the column.")
    else:
        for_file = f"For a gap, see {setting('missing')}, and for categories, "
        for_file += f"{setting('categorical')}."
        remedy = f"Give the whole column one unit. {table.advice(for_file)}"
    table.refuse(row, name, f"is not a number in {unit!r}. {remedy}")


def _numerals(table: Table, name: str, bare: pa.Array, unit: str) -> Numerals:
    """Returns the column's own decimal mark, or the file's. Dollars and pounds have a point."""
    mark = numerals.certain_mark(bare[:2000].to_pylist())
    if not mark and table.numerals.is_certain:
        return table.numerals
    if not mark and unit not in ("$", "US$", "£", "¥"):
        mark = numerals.late_mark([pa.chunked_array([bare])], f"{table.path}, {name!r}", None)
    return Numerals(mark or ".", is_certain=True)


def singular(unit: str) -> str:
    if len(unit) > 2 and unit[-2].isalpha():
        return unit.removesuffix("s")
    return unit
