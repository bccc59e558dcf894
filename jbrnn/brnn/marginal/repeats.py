"""Rows that no kernel can tell apart, such as an animal's records. They are one unit.

The kernel's matrix needs a row for each unit. Their number is a shape, so the host counts them.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import columns, rows
from jbrnn.core.rows import Rows

_FEWEST = 256  # Fewer rows are not worth a compilation for their count of units.


class Repeats(NamedTuple):
    labels: Array  # Each row's unit, (n,).
    firsts: Array  # A row of each unit, (U,).


def count(
    x: np.ndarray, own: tuple[int, ...], counted: np.ndarray, observed: np.ndarray | None
) -> tuple[int, int]:
    """Room for the units, and for their observed cells. Either is 0 where it would save little."""
    if len(x) <= _FEWEST:
        return 0, 0
    chosen = np.flatnonzero(counted)
    # A few columns nearly always show that all rows of a wide table differ.
    labels = _labels(x[np.ix_(chosen, np.array(own[:: -(-len(own) // 128)]))])
    if len(own) > 128 and labels.max() < 0.9 * len(chosen):
        labels = _labels(x[np.ix_(chosen, np.array(own))])
    units = _rounded(labels.max() + 1) if labels.max() < 0.8 * len(chosen) else 0
    if observed is None:
        return units, 0
    seen = np.zeros((len(chosen), observed.shape[1]), bool)
    np.logical_or.at(seen, labels if units else np.arange(len(chosen)), observed[chosen])
    return units, _rounded(seen.sum())


def find(raw: Rows, own: tuple[int, ...], size: int) -> Repeats:
    """By 64 bits of fingerprint. The rows of weight 0 join the first unit."""
    x, idle = columns.take(raw.x, own), raw.weights <= 0
    marks = [rows.fingerprints(x, seed) for seed in (0, 1)]
    order = jnp.lexsort((*marks, idle)).astype(jnp.int32)
    fresh = (jnp.diff(jnp.stack(marks)[:, order]) != 0).any(axis=0)
    ranks = jnp.pad(jnp.cumsum(fresh, dtype=jnp.int32), (1, 0))
    labels = jnp.zeros_like(order).at[order].set(jnp.where(idle[order], 0, ranks))
    starts = jnp.searchsorted(ranks, jnp.arange(size, dtype=jnp.int32))
    return Repeats(labels, order.at[starts].get(mode="clip"))


def _labels(x: np.ndarray) -> np.ndarray:
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(row.tobytes(), len(seen)) for row in x])


def _rounded(size: int) -> int:
    """Up, by at most a part in 32, so that like tables share a compilation."""
    step = max(8, 2 ** (int(size).bit_length() - 6))
    return int(-(-size // step) * step)
