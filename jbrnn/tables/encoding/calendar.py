"""The cycles of the calendar that a date lies in, as features beside its count of days."""

from collections.abc import Sequence

import numpy as np

_WEEKDAYS = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"
_THURSDAY = 3  # The first of January 1970 was one.
_PERIODS = {"season": 365.2425, "hour": 1.0}  # In days.


def cycles_in(days: np.ndarray) -> list[str]:
    """Returns the cycles that these training dates go round, and so can be learned from."""
    days = np.unique(days[~np.isnan(days)])
    if len(days) < 2:
        return []
    span = days[-1] - days[0]
    cycles = []
    if span >= 7 and np.median(np.diff(days)) < 5 and _places(days, 7, 7) > 1:
        cycles.append("weekday")
    if span >= 0.9 * _PERIODS["season"] and _places(days, _PERIODS["season"], 12) > 2:
        cycles.append("season")
    if span >= 1 and _places(days, 1, 24) > 1:
        cycles.append("hour")
    return cycles


def names(cycles: Sequence[str]) -> list[str]:
    """Returns the names of the features of these cycles."""
    names: list[str] = []
    for cycle in cycles:
        if cycle == "weekday":
            names += _WEEKDAYS
        else:
            names += [f"{cycle} (sin)", f"{cycle} (cos)"]
    return names


def features(days: np.ndarray, cycles: Sequence[str]) -> np.ndarray:
    """Returns an indicator for each weekday, and a point on a circle for the other cycles.

    The result is (n, features), with NaN in the rows that have no date.
    """
    columns = []
    for cycle in cycles:
        if cycle == "weekday":
            weekday = (np.floor(days) + _THURSDAY) % 7
            columns += [weekday == number for number in range(7)]
        else:
            angle = 2 * np.pi * (days / _PERIODS[cycle] % 1)
            columns += [np.sin(angle), np.cos(angle)]
    return np.where(np.isnan(days)[:, None], np.nan, np.column_stack(columns))


def _places(days: np.ndarray, period: float, parts: int) -> int:
    """Returns in how many of a period's equal parts the dates fall."""
    return len(np.unique(np.floor(days % period / period * parts + 1e-6) % parts))
