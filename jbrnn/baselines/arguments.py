"""The argument checks that the baselines have in common."""

from collections.abc import Hashable

import numpy as np
from jax import Array

from jbrnn.core import checks
from jbrnn.core.checks import Data, Table


def table(x: Data, y: Data, weights: Data | None, axis_name: Hashable | None) -> Table:
    checks.as_numbers("y", y, for_text="give each class a column of 0s and 1s")
    return checks.table(x, y, weights, axis_name)


def positive(name: str, value: float | Array, dtype: np.dtype) -> Array:
    checks.within(name, value, 0, ends=False)
    return checks.place(value, dtype)


def epoch_limit(epochs: int) -> Array:
    """An epoch limit that is traced, not static."""
    return checks.place(checks.whole_number("epochs", epochs, least=0), np.dtype(np.int32))
