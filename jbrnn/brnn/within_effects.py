"""The variance of y within the fixed effects, which is all that the terms and the noise can share.

Their starting values and their bounds are fractions of a variance. If that were y's own, vast
fixed effects would put the right values out of bounds.
"""

import jax.numpy as jnp
from jax import Array, lax

from jbrnn import linalg
from jbrnn.core import cells, columns, numerics, rows
from jbrnn.core.rows import Rows

_MARGIN = 1000  # So wide a start is harmless, and least squares leaves too little of a few rows.
_ROUNDINGS = 100


def capped(variance: Array, data: Rows, effects: tuple[int, ...]) -> Array:
    """Returns each trait's variance, but at most a margin above what these columns of x leave."""
    left = cells.by_column(lambda trait: _left(trait, effects), lax.stop_gradient(data))
    rounding = (_ROUNDINGS * jnp.finfo(variance.dtype).eps) ** 2 * lax.stop_gradient(variance)
    return jnp.minimum(variance, _MARGIN * (left + rounding))


def _left(trait: Rows, effects: tuple[int, ...]) -> Array:
    """Returns the mean square of one trait's least-squares residuals."""
    shares = trait.weights / trait.weights.sum()
    values = rows.mask(jnp.column_stack([trait.y, columns.take(trait.x, effects)]), shares)
    centred = jnp.sqrt(shares)[:, None] * (values - (shares @ values)[None])
    y = centred[:, 0]
    design = centred[:, 1:]
    gram = design.T @ design
    jitter = linalg.jitter(numerics.positive_or_one(jnp.diagonal(gram)))
    residuals = y - design @ linalg.solve(gram, jitter, y @ design)
    return residuals @ residuals
