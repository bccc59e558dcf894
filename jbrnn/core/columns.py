"""Some of x's columns, as a user names them."""

import collections
import numbers
from typing import Any

import numpy as np
from jax import Array

from jbrnn.core.checks import Names


def positions(owner: str, given: Any, inputs: int, names: Names) -> tuple[int, ...]:
    """From positions, names, a slice or a mask. `owner` is what an error calls their user."""
    counts = collections.Counter(names or ())
    by_name = {name: i for i, name in enumerate(names or ()) if counts[name] == 1}

    def position(column: Any) -> int:
        if isinstance(column, str) and column in by_name:
            return by_name[column]
        whole = isinstance(column, numbers.Integral) and not isinstance(column, bool)
        if whole and -inputs <= column < inputs:
            return int(column) % inputs
        raise ValueError(
            f"{owner} has {column!r}, which is not the position or the name of one of "
            f"x's {inputs} columns."
        )

    given = range(inputs)[given] if isinstance(given, slice) else given
    if np.shape(given) == (inputs,) and np.asarray(given).dtype == bool:
        given = np.flatnonzero(given)
    if not (found := tuple(map(position, np.ravel(np.array(given, object))))):
        raise ValueError(f"{owner} has no columns.")
    return found


def take(x: Array, columns: tuple[int, ...] | None) -> Array:
    """These columns of the last axis, or all. Neighbours are sliced, which is the faster."""
    if columns is None:
        return x
    low, high = columns[0], columns[-1] + 1
    return x[..., low:high] if columns == tuple(range(low, high)) else x[..., np.array(columns)]
