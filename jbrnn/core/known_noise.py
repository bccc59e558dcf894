"""The `noise` argument: each cell's known variance."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks
from jbrnn.core.checks import Data, Values


def checked(noise: Data | None, y: Data, weights: Data | None, observed: Any) -> Values | None:
    """Checks the variances, and gives them y's shape and its order of columns."""
    if noise is None:
        return None
    if isinstance(noise, bool | np.bool_):
        raise ValueError(
            "noise holds the known variances of y. To have them learned, leave it out."
        )
    names = checks.column_names(y)
    if names and set(names) <= set(checks.column_names(noise) or ()):
        noise = checks.in_order("noise", noise, names, len(names))
    variances = checks.as_numbers("noise", noise)
    shape = np.shape(y)
    is_one_column = variances.size == math.prod(shape) == shape[0]
    if not variances.ndim:
        namespace = np if isinstance(variances, np.ndarray) else jnp
        variances = namespace.broadcast_to(variances, shape)
    elif variances.shape == shape or is_one_column:
        variances = variances.reshape(shape)
    else:
        raise ValueError(
            f"noise must be one number, or have y's shape {shape}, not {variances.shape}."
        )
    if not any(isinstance(given, Array) for given in (variances, weights, observed)):
        is_bad = ~(np.isfinite(variances) & (variances >= 0))
        if observed is not None:
            is_bad &= observed
        rule = "A variance is finite and not negative."
        checks.refuse_cells("noise", variances, is_bad, weights, rule)
    return variances
