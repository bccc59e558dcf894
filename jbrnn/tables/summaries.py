"""Rows of totals or averages, which spreadsheets have under their data, or over it."""

import re

import numpy as np

from jbrnn.tables.messages import note
from jbrnn.tables.table import Table

_PLAIN = re.compile(r"(grand )?(total|sum|mean|average)s?:?", re.IGNORECASE)
_ANY = re.compile(
    r"(\w+ )?(total[e]?|sum|summe|gesamt|somme|mean|average|avg|median|mittel(wert)?|durchschnitt|"
    r"moyenne|m[eé]dia|promedio|overall|all)s?[.:]?( \S+)?",
    re.IGNORECASE,
)
_LOOKED_AT, _COMPARED = 6, 8  # Rows at the end, and columns.


@np.errstate(over="ignore", invalid="ignore")
def check(table: Table) -> None:
    """Refuses a row that is such by its title and its numbers, and notes one that is by either."""
    if (n := len(table)) < 3:
        return
    numeric = [j for j in range(len(table.names))[:200] if table.words[j] <= _LOOKED_AT]
    columns = [table.values[:, j] for j in numeric[-_COMPARED:]]
    last = range(max(n - _LOOKED_AT, 2), n)
    # The sums over the rows before the last few are shared.
    tops = [_sum_and_count(column[: last.start]) for column in columns]
    for row in (*last, 0):
        part = slice(last.start, row or n)
        others = [
            top + _sum_and_count(column[part]) - _sum_and_count(column[: int(row == 0)])
            for top, column in zip(tops, columns, strict=True)
        ]
        chance = _chance(columns, row, others)
        title, first = _title(table, row)
        if title and (chance < 0.2 or (first and row == n - 1 and _PLAIN.fullmatch(title))):
            raise ValueError(f"{_place(table, row)}: {title!r} is not a row of data. Remove it.")
        if chance < 1e-6 or (title and row == n - 1):
            note(
                f"{_place(table, row)} looks like the other rows' totals or averages. If it is, "
                "remove it."
            )
            return


def _place(table: Table, row: int) -> str:
    return f"{table.path}, {table.unit} {table.line(row)}"


def _sum_and_count(values: np.ndarray) -> np.ndarray:
    known = np.isfinite(values)
    return np.array([values.sum() if known.all() else values[known].sum(), known.sum()])


def _chance(columns: list[np.ndarray], row: int, others: list[np.ndarray]) -> float:
    """Roughly how likely a row of data is to lie this close to the others' sums or means."""
    chances, misses = [], 0
    for column, (total, count) in zip(columns, others, strict=True):
        if not abs(value := float(column[row])) < 1e15 or not count or not abs(total) < 1e100:
            continue
        digits = len(np.format_float_positional(value).partition(".")[2])
        rounding = max(0.5 * 10.0**-digits, 1e-9 * abs(value))
        if min(abs(value - total), abs(value - total / count)) > 1.001 * rounding:
            misses += 1
        else:
            spread = np.std(column[np.isfinite(column)][:1000])
            chances.append(rounding / max(spread, rounding))
    return float(np.prod(chances)) if len(chances) >= max(2 * misses, 1) else 1


def _title(table: Table, row: int) -> tuple[str, bool]:
    """A word such as Total that no other row has in its column, and whether that is the first."""
    for j in np.flatnonzero(table.words)[:20]:
        cells = table.cells[j]
        word = (cells is not None and cells[row].as_py()) or ""
        if _ANY.fullmatch(word) and np.sum(table.text(table.names[j]) == word) == 1:
            return word, j == 0
    return "", False
