"""Rows as a fit is handed them: distinct, and in one order."""

import numpy as np

_MOST_VALUES = 50  # Equal targets are no accident if y has more values than this.


def merged(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct rows' positions, in an order of their own, and their total weights.

    Rounding can lead a fit to another minimum. This way neither the rows' order, nor whether a
    row is repeated or weighted, changes the result at all.
    """
    order = np.argsort(_fingerprints(x, y))
    firsts = np.flatnonzero(np.r_[True, _changes(x[order]) | _changes(y[order])])
    return order[firsts], np.add.reduceat(weights[order], firsts)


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


def _changes(table: np.ndarray) -> np.ndarray:
    """Which rows differ from the one before. Two gaps are equal."""
    missing = np.isnan(table := table.reshape(len(table), -1))
    return ((table[1:] != table[:-1]) & ~(missing[1:] & missing[:-1])).any(axis=1)


def _fingerprints(*tables: np.ndarray) -> np.ndarray:
    """A number for each row that its values alone decide, and that equal rows share."""
    total, generator = np.zeros(len(tables[0]), np.uint64), np.random.default_rng(0)
    for table in tables:
        bits = np.add(table.reshape(len(total), -1), 0.0, order="C").view(
            np.uint64
        )  # -0 becomes 0.
        bits ^= bits >> np.uint64(32)
        total += bits @ (generator.integers(2**64, size=bits.shape[1], dtype=np.uint64) | 1)
    return total
