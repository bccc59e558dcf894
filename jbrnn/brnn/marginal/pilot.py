"""A quick look at a few rows, for the lengths and the transform of y to start from."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn import ridge
from jbrnn.brnn.process import inputs
from jbrnn.core import device, linalg, rows, scaling, warping
from jbrnn.core.rows import Rows
from jbrnn.core.warping import Units
from jbrnn.kernels.stationary import Piecewise, Stationary
from jbrnn.kernels.terms import Terms

ROWS = 256
_STRETCHES = 1.0, 1 / 4, 1 / 16, 1 / 64  # Of the default length.
_NOISES = 0.003, 0.05, 0.5, 5.0  # As shares of the kernel's variance.
_DOUBT = 3.0  # The evidence that each unit of log stretch must bring.
# A fit to log y lowers relative errors, and users count errors in y. So the logarithm has to be
# better by this much log evidence for each row.
_MARGIN = 0.2


class Pilot(NamedTuple):
    """For each column of y."""

    stretch: Array
    log_evidence: Array


def without_length(terms: Terms) -> Stationary | None:
    """The first kernel whose length is ours to choose."""
    own = (k for k in terms.factors if isinstance(k, Stationary) and not isinstance(k, Piecewise))
    return next((kernel for kernel in own if kernel.length is None), None)


def fit(kernel: Stationary, units: Units, data: Rows) -> Pilot:
    """The best of a grid of lengths and noise levels, for each column of y, (n, c)."""
    x, y, weights, *_ = rows.sample(data, ROWS)
    kernel = kernel.replace(length=None, ard=False)._started(own := inputs(units, x), weights)
    features, weights = kernel._features(own), jnp.sign(weights)
    n, y = weights.sum(), weights[:, None] * (y - rows.mean(lambda a: a, y, weights, None)[None])
    pairs, grid = kernel._pairs(features), np.array(np.meshgrid(_STRETCHES, _NOISES), y.dtype)

    def log_evidence(stretch: Array, noise: Array) -> Array:
        matrix = kernel.replace(length=stretch * kernel.length)._matrix(features, features, pairs)
        matrix = weights[:, None] * matrix * weights[None] / noise
        squares, log_det = linalg.quadratic_form(matrix, jnp.ones_like(weights), y)
        return -(n * jnp.log(squares) + log_det) / 2 + _DOUBT * jnp.log(stretch)

    found = jnp.nan_to_num(device.batch(log_evidence, *grid.reshape(2, -1)), nan=-jnp.inf)
    return Pilot(jnp.asarray(grid[0]).ravel()[found.argmax(axis=0)], found.max(axis=0) / n)


def ceilings(kernel: Stationary, units: Units, data: Rows, lowest: Array, highest: Array) -> Array:
    """For each column of y in its own units, the ceiling of its logarithm, or 0 for none.

    Both a linear model and the kernel must prefer the logarithm.
    """
    ceiling, weights = jnp.where(lowest > 0, highest, 0), data.weights
    y = jnp.where(weights[:, None] > 0, data.y, highest[None])
    both = jnp.hstack([y, logs := warping.logarithm(y, ceiling)])
    spread = scaling.standard(both, weights).invertible()
    data = data._replace(y=rows.mask(spread.apply(both), weights))
    linear = ridge.fit(data._replace(x=inputs(units, data.x).affine)).log_evidence / weights.sum()
    gains = jnp.stack([linear, fit(kernel, units, data).log_evidence]) - jnp.log(spread.scale)[None]
    plain, logged = jnp.split(gains, 2, axis=1)
    slope = rows.mean(lambda part: warping.log_slope(part, ceiling), logs, weights, None)
    return jax.lax.select(jnp.min(logged - plain, axis=0) - slope > _MARGIN, ceiling, 0 * ceiling)
