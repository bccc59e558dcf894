"""The variance of y within the fixed effects, which is all that the terms and the noise can share.

Their starting values and their bounds are fractions of a variance. If that were y's own, vast
fixed effects would put the right values out of bounds. A network's first weights, its alpha and the
least noise beside it are in y's scaled units, so there the scale itself is narrowed.
"""

import jax.numpy as jnp
from jax import Array, lax

from jbrnn import linalg
from jbrnn.core import cells, columns, numerics, rows
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling

_MARGIN = 1000  # So wide a start is harmless, and least squares leaves too little of a few rows.
_MARGIN_OF_NETWORK = 100  # A network finds a signal of a tenth of y's scale from its usual start.
_ROUNDINGS = 100


def capped(variance: Array, data: Rows, effects: tuple[int, ...], margin: int = _MARGIN) -> Array:
    """Returns each trait's variance, but at most a margin above what these columns of x leave."""
    left = cells.by_column(lambda trait: _left(trait, effects), lax.stop_gradient(data))
    rounding = (_ROUNDINGS * jnp.finfo(variance.dtype).eps) ** 2 * lax.stop_gradient(variance)
    return jnp.minimum(variance, margin * (left + rounding))


def narrowed(y_scaling: Scaling, sample: Rows, effects: tuple[int, ...]) -> Scaling:
    """Returns y's scaling for a network, given some rows that have been scaled by the usual one."""
    ones = jnp.ones_like(y_scaling.scale.ravel())
    fractions = capped(ones, sample, effects, _MARGIN_OF_NETWORK).reshape(y_scaling.scale.shape)
    return Scaling(y_scaling.center, y_scaling.scale * jnp.sqrt(fractions))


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
