"""The argument checks that the baselines have in common."""

from collections.abc import Hashable

import jax
import numpy as np
from jax import Array

from jbrnn.core import checks
from jbrnn.core.checks import Data, Table
from jbrnn.core.trees import PyTree


def table(x: Data, y: Data, weights: Data | None, axis_name: Hashable | None) -> Table:
    """Returns the checked training rows. The baselines take no class labels as text."""
    checks.as_numbers("y", y, for_text="give each class a column of 0s and 1s")
    return checks.table(x, y, weights, axis_name)


def positive(name: str, value: float | Array, dtype: np.dtype) -> Array:
    """Returns a positive scalar on the device, or raises an error that names the argument."""
    checks.within(name, value, 0, ends=False)
    return checks.place(value, dtype)


def placed(settings: PyTree, dtype: np.dtype) -> PyTree:
    """Returns the settings on the device. Those that are None stay None."""
    return jax.tree.map(lambda value: checks.place(value, dtype), settings)


def epoch_limit(epochs: int) -> Array:
    """Returns the limit as an array, so that another limit needs no new compilation."""
    limit = checks.whole_number("epochs", epochs, least=0)
    return checks.place(limit, np.dtype(np.int32))
