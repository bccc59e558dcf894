"""What a column holds: numbers, quantities, dates, truth values or categories."""

import re
from typing import NamedTuple

import numpy as np

from jbrnn.tables import dates, units
from jbrnn.tables.table import Table, codes_of, label

_TRUTHS = ("false", "true")


class Meaning(NamedTuple):
    """Plain numbers are none of these."""

    is_date: bool = False
    is_boolean: bool = False
    is_category: bool = False
    unit: str = ""


def of(table: Table, name: str) -> Meaning:
    declared = table.positions[name] in table.factors
    if (not declared or table.has_words(name)) and dates.found_in(table, name):
        return Meaning(is_date=True)
    if not declared and not table.has_words(name):
        return Meaning()
    if _are_truths(table, name):
        return Meaning(is_boolean=True)
    if not declared and (unit := units.of(table, name)):
        return Meaning(unit=unit)
    if not declared and table.is_text(name) and units.are_measures(cells := table.text(name)[:200]):
        remedy = table.advice(
            "See --decimal, or name the column in --categorical.",
            "Convert the column to numbers or to a category.",
        )
        table.refuse(int(np.argmax(cells != "")), name, f"is not a plain number. {remedy}")
    return Meaning(is_category=declared or table.is_text(name))


def numbers(table: Table, name: str, unit: str = "", remedy: str = "") -> np.ndarray:
    """A column that must hold numbers, all in this unit or all without one, or truth values."""
    values = table.column(name)
    if not table.has_words(name):
        return values
    if not unit and _are_truths(table, name):
        return codes_of(table.labels(name), _TRUTHS)
    if unit := unit or units.of(table, name) or "":
        return units.numbers(table, name, unit)
    cells = table.text(name)
    row = int(np.argmax((cells != "") & np.isnan(values)))
    if not table.is_file:
        remedy = "Correct it, or convert the column with pandas.to_numeric or to a category."
    elif re.fullmatch(r"[-+]?[\d.,]*\d[\d.,]*", cells[row]):
        remedy = "Write all numbers alike, and give their decimal mark with --decimal."
    elif row == 0 and not table.named:
        remedy = "If that line names the columns, pass --header."
    else:
        remedy = f"Correct it, or if it marks a gap, pass it to --missing. {remedy}"
    table.refuse(row, name, f"is not a number. {remedy}")


def finite_numbers(table: Table, name: str, unit: str = "", remedy: str = "") -> np.ndarray:
    if (infinite := np.isinf(values := numbers(table, name, unit, remedy))).any():
        place = table.place(int(infinite.argmax()), name)
        raise ValueError(f"{place} is infinite. Correct or empty it.")
    return values


def code_in(table: Table, name: str) -> str | None:
    """One of a column's first cells that is a number with zeros in front, such as 007."""
    cells = table.cells[table.positions[name]]
    first = [] if cells is None else map(str, cells[:200].to_pylist())
    return next((cell for cell in first if re.fullmatch(r"0\d+", cell)), None)


def _are_truths(table: Table, name: str) -> bool:
    texts = table.distinct(name)[0]
    return len(texts) < 8 and table.has_words(name) and set(map(label, texts)) <= {"", *_TRUTHS}
