"""The levels of a factor, and the cells of several.

Levels are whole numbers, other numbers or text. They match whatever type a column has, so that 7,
7.0, "7" and "7 " are one level.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

GAP = -1
NEW = -2  # The code of a level that is not among the known ones.

_EXACT = 2**53


def coded(values: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Returns each value's position among the levels that occur, or GAP, and those levels.

    They are sorted, or for a categorical column in the order of its categories.
    """
    is_plain = values.dtype != object
    codes, distinct = pd.factorize(values, sort=is_plain)
    _require_whole_names(np.asarray(distinct), values.name)
    levels = _canonical(np.asarray(distinct))
    if not levels.is_unique or not is_plain or "" in levels:
        is_sorted = not isinstance(values.dtype, pd.CategoricalDtype)
        merged, levels = pd.factorize(levels.where(levels != ""), sort=is_sorted)
        codes = np.append(merged, GAP)[codes]
    return codes, levels


def positions(levels: pd.Index, wanted: pd.Index) -> np.ndarray:
    """Returns those of some levels among others, or NEW."""
    if _is_text(levels) != _is_text(wanted):
        levels = as_text(levels)
        wanted = as_text(wanted)
    places = levels.get_indexer(wanted)
    return np.where(places < 0, NEW, places)


def codes_among(levels: pd.Index, values: pd.Series) -> np.ndarray:
    """Returns each value's position among these levels, or GAP or NEW."""
    codes, distinct = coded(values)
    return np.append(positions(levels, distinct), GAP)[codes]


def joined(first: pd.Index, second: pd.Index) -> pd.Index:
    """Returns some levels and then others, as text if either are."""
    if not len(second):
        return first
    if _is_text(first) != _is_text(second):
        return as_text(first).append(as_text(second))
    return first.append(second)


def as_text(levels: pd.Index) -> pd.Index:
    if _is_text(levels):
        return levels
    return pd.Index([_written(level) for level in levels.tolist()], object)


class Cells(NamedTuple):
    """The combinations of some factors' levels that occur, in rising order.

    Attributes:
        table: Each cell's position among each factor's levels, (cells, factors).
    """

    table: np.ndarray

    @classmethod
    def of(cls, codes: Sequence[np.ndarray], n: int) -> tuple["Cells", np.ndarray]:
        """Returns the cells of n rows without gaps, and each row's. No factors make one cell."""
        by_row = np.zeros(n, np.int64)
        for i, of_factor in enumerate(codes):
            by_row = by_row * (of_factor.max() + 1) + of_factor
            if i:
                by_row, _ = pd.factorize(by_row, sort=True)
        table = np.zeros((by_row.max() + 1, len(codes)), np.int64)
        for j, of_factor in enumerate(codes):
            table[by_row, j] = of_factor
        return cls(table), by_row

    def codes(self, codes: Sequence[np.ndarray], n: int) -> np.ndarray:
        """Returns the cells of n other rows, or GAP or NEW."""
        if not codes:
            return np.zeros(n, int)
        if len(codes) == 1:
            return codes[0]
        cells = pd.MultiIndex.from_arrays(self.table.T).get_indexer(
            pd.MultiIndex.from_arrays(codes)
        )
        return np.where(
            np.any(np.array(codes) == GAP, axis=0), GAP, np.where(cells < 0, NEW, cells)
        )

    def labels(self, levels: Sequence[pd.Index]) -> pd.Index:
        """Returns the cells' names, which for a single factor are its levels."""
        if len(levels) == 1:
            return levels[0]
        by_factor = [as_text(each)[codes] for each, codes in zip(levels, self.table.T, strict=True)]
        return pd.Index([":".join(names) for names in zip(*by_factor, strict=True)], object)


def _is_text(levels: pd.Index) -> bool:
    return not pd.api.types.is_numeric_dtype(levels.dtype)


def _require_whole_names(distinct: np.ndarray, column: Any) -> None:
    """Refuses long identifiers in floating point, where neighbours have become one."""
    if distinct.dtype == object:
        distinct = np.array([level for level in distinct if isinstance(level, float)])
    if distinct.dtype.kind != "f":
        return
    largest = 2.0 ** (np.finfo(distinct.dtype).nmant + 1)
    is_rounded = np.isfinite(distinct) & (abs(distinct) > largest)
    if is_rounded.any():
        raise ValueError(
            f"Column {column!r} has levels such as {distinct[is_rounded][0]:.4g}, whose last "
            "digits floating point has lost. Read the column as text."
        )


def _canonical(distinct: np.ndarray) -> pd.Index:
    if distinct.dtype == object:
        distinct = np.asarray(pd.Series(distinct, dtype=object).infer_objects())
    if distinct.dtype.kind == "i":
        return pd.Index(distinct.astype(np.int64))
    if distinct.dtype.kind in "uf" and np.all(abs(distinct) <= _EXACT):
        are_whole = np.all(distinct == np.rint(distinct))
        return pd.Index(distinct.astype(np.int64 if are_whole else float))
    if distinct.dtype.kind in "mM":
        return pd.Index(pd.Index(distinct).astype(str), object)
    return pd.Index([_written(level) for level in distinct.tolist()], object)


def _written(level: Any) -> str:
    if isinstance(level, str):
        return level.strip()
    if isinstance(level, float):
        return repr(float(level)).removesuffix(".0")
    return str(level)
