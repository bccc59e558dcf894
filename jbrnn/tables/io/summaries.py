"""Rows of totals or averages, which spreadsheets have under their data, or over it."""

import re
from typing import NamedTuple

import numpy as np

from jbrnn.tables.messages import note
from jbrnn.tables.table import Table

_PLAIN_TITLE = re.compile(r"(grand )?(total|sum|mean|average)s?:?", re.IGNORECASE)
_ANY_TITLE = re.compile(
    r"(\w+ )?(total[e]?|sum|summe|gesamt|somme|mean|average|avg|median|mittel(wert)?|durchschnitt|"
    r"moyenne|m[eé]dia|promedio|overall|all)s?[.:]?( \S+)?",
    re.IGNORECASE,
)
_LAST_ROWS = 6
_COMPARED_COLUMNS = 8
_TOWERING = 2.5  # Times a column's largest other value. A series that doubles stays under it.
_NEAR = 0.15  # In a column's deviations. About one row in eight lies this near to its mean.


class _Column(NamedTuple):
    """A column's values, with what its rows before the last few come to."""

    values: np.ndarray
    total: float
    size: int
    deviation: float
    median: float

    @classmethod
    def of(cls, values: np.ndarray, end: int) -> "_Column":
        body = values[:end]
        is_finite = np.isfinite(body)
        if not is_finite.all():
            body = body[is_finite]
        sample = body[1 :: 1 + len(body) // 1000] if len(body) > 1 else np.zeros(1)
        return cls(values, body.sum(), len(body), sample.std(), float(np.median(sample)))

    def without(self, row: int, end: int) -> tuple[float, int]:
        """Returns the sum and the count of the values that this row would sum up."""
        later = self.values[end : row or None]
        later = later[np.isfinite(later)]
        total = self.total + later.sum()
        count = self.size + len(later)
        if row == 0 and np.isfinite(self.values[0]):
            return total - self.values[0], count - 1
        return total, count


class _Resemblance(NamedTuple):
    """How a row's numbers compare with the other rows' sums and means.

    Attributes:
        chance: Roughly how likely a row of data is to agree with them to its last digit.
        is_near: Whether most of them lie near those or the medians, however they were rounded.
        sums: How many of them are exact sums that tower over the rest of their columns.
    """

    chance: float
    is_near: bool
    sums: int


@np.errstate(over="ignore", invalid="ignore")
def check(table: Table) -> None:
    """Refuses a row that is such beyond doubt, and notes one that could be."""
    n = len(table)
    if n < 3:
        return
    numeric = [j for j in range(len(table.names))[:200] if table.words[j] <= _LAST_ROWS]
    end = max(n - _LAST_ROWS, 2)
    columns = [_Column.of(table.values[:, j], end) for j in numeric[-_COMPARED_COLUMNS:]]
    for row in (*range(end, n), 0):
        chance, is_near, sums = _resemblance(columns, row, end)
        title, is_in_front = _title(table, row)
        is_last = row == n - 1
        is_plain = is_last and is_in_front and _PLAIN_TITLE.fullmatch(title)
        if title and (chance < 0.2 or is_near or is_plain):
            raise ValueError(f"{table.row_place(row)}: {title!r} is not a row of data. Remove it.")
        if sums > 1:
            raise ValueError(f"{table.row_place(row)} holds the other rows' totals. Remove it.")
        if chance < 1e-6 or sums or (title and is_last):
            place = table.row_place(row)
            note(f"{place} looks like the other rows' totals or averages. If it is, remove it.")
            return


def _resemblance(columns: list[_Column], row: int, end: int) -> _Resemblance:
    chances = []
    compared = near = sums = 0
    for column in columns:
        value = float(column.values[row])
        total, count = column.without(row, end)
        if not abs(value) < 1e15 or not count or not abs(total) < 1e100:
            continue
        compared += 1
        decimals = len(np.format_float_positional(value).partition(".")[2])
        rounding = max(0.5 * 10.0**-decimals, 1e-9 * abs(value))
        is_sum = abs(value - total) <= 1.001 * rounding
        is_mean = abs(value - total / count) <= 1.001 * rounding
        if is_sum or is_mean:
            chances.append(rounding / max(column.deviation, rounding))
        if is_sum and value:
            others = column.values[1:] if row == 0 else column.values[:row]
            sums += bool(abs(value) > _TOWERING * np.nanmax(abs(others)))
        from_center = min(abs(value - total / count), abs(value - column.median))
        is_central = from_center <= max(2 * rounding, _NEAR * column.deviation)
        near += is_central or abs(value - total) <= 0.05 * abs(total)
    agree = len(chances) >= max(2 * (compared - len(chances)), 1)
    chance = float(np.prod(chances)) if agree else 1
    return _Resemblance(chance, 2 * near > compared > 0, sums)


def _title(table: Table, row: int) -> tuple[str, bool]:
    """Returns a word like Total that no other row has in its column, and if that is the first."""
    for j in np.flatnonzero(table.words)[:20]:
        cells = table.cells[j]
        word = (cells is not None and cells[row].as_py()) or ""
        if _ANY_TITLE.fullmatch(word) and np.sum(table.text(table.names[j]) == word) == 1:
            return word, j == 0
    return "", False
