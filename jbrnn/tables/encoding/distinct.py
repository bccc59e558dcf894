"""Rows as a fit is handed them: distinct, and in one order."""

from typing import NamedTuple

import numpy as np

_MOST_VALUES = 50  # Equal targets are no accident if y has more values than this.


class Merged(NamedTuple):
    """The distinct ones among n rows.

    Attributes:
        firsts: The position of one row of each.
        weights: Their total weights.
        by_row: Each row's position among them, (n,).
    """

    firsts: np.ndarray
    weights: np.ndarray
    by_row: np.ndarray

    @classmethod
    def as_they_are(cls, weights: np.ndarray) -> "Merged":
        return cls(np.arange(len(weights)), weights, np.arange(len(weights)))


def merged(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Merged:
    """Returns the distinct rows, in an order that their values alone decide.

    Rounding can lead a fit to another minimum. This way neither the rows' order, nor whether a
    row is repeated or weighted, changes the result at all.
    """
    fingerprints = _fingerprints(x, y)
    order = np.argsort(fingerprints)
    is_new = np.r_[True, np.diff(fingerprints[order]) != 0]
    alike = np.flatnonzero(~is_new)
    for table in x, y:  # Rows that differ can share a fingerprint.
        is_new[alike] |= _differ(table[order[alike]], table[order[alike - 1]])
    starts = np.flatnonzero(is_new)
    by_row = np.empty(len(order), int)
    by_row[order] = np.cumsum(is_new) - 1
    return Merged(order[starts], np.add.reduceat(weights[order], starts), by_row)


def originals(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns for each row the position of the first row that it is a copy of, or its own.

    Rows are equal by chance, and no copies, if y has few values and most inputs recur with several.
    """
    _, firsts, row_codes = np.unique(_fingerprints(x, y), return_index=True, return_inverse=True)
    input_codes = np.unique(_fingerprints(x), return_inverse=True)[1]
    is_contested = np.bincount(input_codes)[input_codes] > np.bincount(row_codes)[row_codes]
    if is_contested.mean() > 1 / 2 and len(np.unique(_fingerprints(y))) <= _MOST_VALUES:
        return np.arange(len(x))
    return firsts[row_codes]


def _differ(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns which rows differ from their partners, (n, k). Two gaps are equal."""
    return ((rows != others) & ~(np.isnan(rows) & np.isnan(others))).any(axis=1)


def _fingerprints(*tables: np.ndarray) -> np.ndarray:
    """Returns a number for each row of these tables, (n, k), that its values alone decide."""
    total = np.zeros(len(tables[0]), np.uint64)
    generator = np.random.default_rng(0)
    for table in tables:
        multipliers = generator.integers(2**64, size=table.shape[1], dtype=np.uint64) | 1
        step = 1 + 2**20 // max(1, table.shape[1])
        for start in range(0, len(table), step):
            block = table[start : start + step]
            # -0 and 0 have different bits, and so may two NaNs.
            values = np.where(np.isnan(block), np.nan, block + 0.0)
            bits = np.ascontiguousarray(values).view(np.uint64)
            total[start : start + step] += (bits ^ (bits >> np.uint64(32))) @ multipliers
    return total
