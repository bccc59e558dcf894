"""What a column holds: numbers, quantities, dates, truth values or categories."""

import re
from typing import NamedTuple

import numpy as np

from jbrnn.tables import dates, units
from jbrnn.tables.messages import setting
from jbrnn.tables.table import Table, codes_of, label

_TRUTHS = ("false", "true")


class Meaning(NamedTuple):
    """Plain numbers are none of these."""

    is_date: bool = False
    is_boolean: bool = False
    is_category: bool = False
    unit: str = ""


def of(table: Table, name: str) -> Meaning:
    is_declared = table.positions[name] in table.factors
    has_words = table.has_words(name)
    if (has_words or not is_declared) and dates.are_in(table, name):
        return Meaning(is_date=True)
    if has_words and _are_truths(table, name):
        return Meaning(is_boolean=True)
    if is_declared or not has_words:
        return Meaning(is_category=is_declared)
    unit = units.of(table, name)
    if unit:
        return Meaning(unit=unit)
    if not table.is_text(name):
        return Meaning()
    cells = table.text(name)[:200]
    if units.are_measures(cells):
        remedy = table.advice(
            f"See {setting('decimal')}, or name the column in {setting('categorical')}.",
            "Convert the column to numbers or to a category.",
        )
        row = np.argmax((cells != "") & np.isnan(table.column(name)[:200]))
        table.refuse(int(row), name, f"is not a plain number. {remedy}")
    return Meaning(is_category=True)


def for_categories() -> str:
    """Returns the remedy for a column whose role is still open."""
    return f"For categories, name the column in {setting('categorical')}."


def numbers(table: Table, name: str, unit: str = "", remedy: str = "") -> np.ndarray:
    """Returns a column of numbers, all in this unit or all without one, or of truth values.

    Anything else is refused. `remedy` is added to the advice for a file.
    """
    values = table.column(name)
    if not table.has_words(name):
        return values
    if not unit and _are_truths(table, name):
        return codes_of(table.labels(name), _TRUTHS)
    unit = unit or units.of(table, name) or ""
    if unit:
        return units.numbers(table, name, unit)
    cells = table.text(name)
    row = int(np.argmax((cells != "") & np.isnan(values)))
    if not table.is_file:
        advice = "Correct it, or convert the column with pandas.to_numeric or to a category."
    elif re.fullmatch(r"[-+]?[\d.,]*\d[\d.,]*", cells[row]):
        advice = f"Write all numbers alike, and give their decimal mark with {setting('decimal')}."
        advice += f" {remedy}"
    elif row == 0 and not table.named:
        advice = f"If that line names the columns, pass {setting('header', True)}."
    else:
        advice = f"Correct it, or if it marks a gap, pass it to {setting('missing')}. {remedy}"
    table.refuse(row, name, f"is not a number. {advice}")


def finite_numbers(table: Table, name: str, unit: str = "", remedy: str = "") -> np.ndarray:
    """Returns `numbers`, and refuses an infinite one too."""
    values = numbers(table, name, unit, remedy)
    is_infinite = np.isinf(values)
    if is_infinite.any():
        place = table.place(int(is_infinite.argmax()), name)
        raise ValueError(f"{place} is infinite. Correct or empty it.")
    return values


def code_in(table: Table, name: str) -> str | None:
    """Returns one of a column's first cells that is a number with zeros in front, such as 007."""
    cells = table.cells[table.positions[name]]
    first = [] if cells is None else map(str, cells[:200].to_pylist())
    return next((cell for cell in first if re.fullmatch(r"0\d+", cell)), None)


def _are_truths(table: Table, name: str) -> bool:
    texts = table.distinct(name)[0]
    return len(texts) < 8 and set(map(label, texts)) <= {"", *_TRUTHS}
