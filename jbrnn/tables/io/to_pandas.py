"""From a table to a pandas frame, with each column in the type of what it means."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from jbrnn.tables import dates, meaning
from jbrnn.tables.table import Table

_EXACT = 2**53  # Floats hold every whole number up to here.


def frame_of(table: Table, categorical: Collection[str]) -> pd.DataFrame:
    """Plain numbers, which may be millions of columns, are converted in two blocks."""
    values = table.values
    positions = np.arange(len(table.names))
    is_whole = _are_whole(table)
    typed = {table.positions[name]: _text(table, name).astype("category") for name in categorical}
    for j in set(_may_be_typed(table, is_whole)).difference(typed):
        column = _typed(table, table.names[j])
        if column is not None:
            typed[j] = column
    is_plain = ~np.isin(positions, list(typed))
    parts = [pd.DataFrame(typed)] if typed else []
    for is_chosen, dtype in (is_plain & ~is_whole, float), (is_plain & is_whole, np.int64):
        if is_chosen.any():
            block = (values if is_chosen.all() else values[:, is_chosen]).astype(dtype, copy=False)
            parts.append(pd.DataFrame(block, columns=positions[is_chosen], copy=False))
    frame = pd.concat(parts, axis=1) if len(parts) > 1 else parts[0]
    if not frame.columns.is_monotonic_increasing:
        frame = frame.sort_index(axis=1)
    frame.columns = pd.Index(table.names)
    return frame


@np.errstate(invalid="ignore")  # R writes NA as a signalling NaN.
def _are_whole(table: Table) -> np.ndarray:
    """Returns which columns are whole numbers without a gap."""
    first = table.values[:20]  # These rule out nearly every column of fractions.
    is_whole = (first == np.rint(first)).all(axis=0) & (table.words == 0)
    if is_whole.any():
        values = table.values if is_whole.all() else table.values[:, is_whole]
        is_exact = (values.max(axis=0) < _EXACT) & (values.min(axis=0) > -_EXACT)
        is_whole[is_whole] = is_exact & (values == np.rint(values)).all(axis=0)
    return is_whole


def _may_be_typed(table: Table, is_whole: np.ndarray) -> list[int]:
    """Returns the columns with words, with categories, with codes like 007, or like 20210102."""
    positions = np.arange(len(table.names))
    first = table.values[np.isnan(table.values[:20]).argmin(axis=0), positions]
    is_special = (table.words > 0) | (abs(first) > 1e7) | np.isin(positions, [*table.factors])
    for j in np.flatnonzero(is_whole[:50]).tolist():
        is_special[j] |= bool(meaning.code_in(table, table.names[j]))
    return np.flatnonzero(is_special).tolist()


def _typed(table: Table, name: str) -> Any:
    """Returns a column that is not plain numbers, or None."""
    kind = meaning.of(table, name)
    if kind.is_date:
        return dates.times(table, name, dates.order_of(table, name))
    if kind.unit:
        values = meaning.numbers(table, name, kind.unit)
        are_whole = np.all(values == np.rint(values)) and abs(values).max() <= _EXACT
        return values.astype(np.int64) if are_whole else values
    if kind.is_boolean:
        values = meaning.numbers(table, name)
        if np.isnan(values).any():
            return pd.array(values, "boolean")
        return values.astype(bool)
    if table.positions[name] in table.factors:
        return _text(table, name).astype("category")
    if kind.is_category or any(map(_is_code, table.distinct(name)[0][:2000])):
        return _text(table, name)
    meaning.numbers(table, name, remedy=meaning.for_categories())  # It refuses a stray word.
    return None


def _is_code(cell: str) -> bool:
    """Returns whether these digits would not survive as a number."""
    return cell.isdecimal() and (cell[0] == "0" != cell or int(cell) > _EXACT)


def _text(table: Table, name: str) -> pd.Series:
    cells = table.text(name)
    return pd.Series(cells).mask(cells == "").infer_objects()
