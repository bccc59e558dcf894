"""Some of x's columns, as a user names them."""

import collections
import numbers
from typing import Any

import numpy as np
from jax import Array

from jbrnn.core.checks import Names


def positions(owner: str, given: Any, inputs: int, names: Names) -> tuple[int, ...]:
    """Returns the positions for positions, names, a slice or a mask. An error names the `owner`."""
    counts = collections.Counter(names or ())
    by_name = {name: i for i, name in enumerate(names or ()) if counts[name] == 1}

    def position(column: Any) -> int:
        if isinstance(column, str) and column in by_name:
            return by_name[column]
        is_whole = isinstance(column, numbers.Integral) and not isinstance(column, bool)
        if is_whole and -inputs <= column < inputs:
            return int(column) % inputs
        raise ValueError(
            f"{owner} has {column!r}, which is not the position or the name of one of "
            f"x's {inputs} columns."
        )

    if isinstance(given, slice):
        given = range(inputs)[given]
    if np.shape(given) == (inputs,) and np.asarray(given).dtype == bool:
        given = np.flatnonzero(given)
    chosen = tuple(map(position, np.ravel(np.array(given, object))))
    if not chosen:
        raise ValueError(f"{owner} has no columns.")
    return chosen


def take(x: Array, columns: tuple[int, ...] | None) -> Array:
    """Returns these columns of the last axis, or all. Neighbours are sliced, which is faster."""
    if columns is None:
        return x
    neighbours = range(columns[0], columns[-1] + 1)
    if columns == tuple(neighbours):
        return x[..., neighbours.start : neighbours.stop]
    return x[..., np.array(columns)]
