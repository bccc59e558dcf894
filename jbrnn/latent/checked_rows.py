"""The sample of a large table's rows at which the exact variances are computed."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import rows
from jbrnn.core.rows import Rows

_MOST = 2048


def among(is_counted: Array, every: int = 1) -> Array:
    """Returns which rows are checked, (n,). They are spread evenly through those that count.

    Args:
        every: Of each so many checked rows, only one is marked. Its place among them varies, since
            a table's rows may repeat a pattern.
    """
    positions = jnp.arange(len(is_counted), dtype=jnp.int32)
    weights = is_counted.astype(jnp.float32)
    sample = rows.sample(Rows(positions, weights, weights), _MOST)
    ranks = jnp.cumsum(sample.weights > 0, dtype=jnp.int32)
    places = jnp.zeros_like(ranks)
    if len(is_counted) <= _MOST:  # A sample of more rows has varied them already.
        places = jnp.asarray(np.random.default_rng(0).integers(every, size=len(ranks), dtype="i4"))
        places = places[(ranks - 1) // every]
    is_marked = (sample.weights > 0) & (ranks % every == places)
    return jnp.zeros_like(is_counted).at[sample.x].max(is_marked)


def count(n: int) -> int:
    """Returns the most of n rows that are checked."""
    return min(n, _MOST)
