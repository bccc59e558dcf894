"""A quick look at a few rows, for the lengths and the transform of y to start from."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn import ridge
from jbrnn.brnn.process import inputs
from jbrnn.core import device, linalg, rows, scaling, warping
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import PyTree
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
_TOLERATED = 1.05  # The ratio of two RMSEs that so few rows cannot tell from 1.


class Pilot(NamedTuple):
    """The best point of the grid for each column of y, (c,)."""

    stretch: Array
    noise: Array
    log_evidence: Array


class _Sample(NamedTuple):
    """A few rows with centred targets, (n, c), and a kernel on them."""

    kernel: Stationary
    features: Array
    pairs: PyTree
    y: Array
    center: Array
    counted: Array  # 1 for a row that counts, and else 0.

    @classmethod
    def of(cls, kernel: Stationary, units: Units, data: Rows) -> "_Sample":
        x, y, weights, *_ = rows.sample(data, ROWS)
        x = inputs(units, x)
        kernel = kernel.replace(length=None, ard=False)._started(x, weights)
        features = kernel._features(x)
        counted = jnp.sign(weights)
        center = rows.mean(lambda part: part, y, counted, None)
        y = counted[:, None] * (y - center[None])
        return cls(kernel, features, kernel._pairs(features), y, center, counted)

    def matrix(self, stretch: Array, noise: Array) -> Array:
        """Returns the kernel's matrix in units of the noise's variance."""
        kernel = self.kernel.replace(length=stretch * self.kernel.length)
        matrix = kernel._matrix(self.features, self.features, self.pairs)
        return self.counted[:, None] * matrix * self.counted[None] / noise


def without_length(terms: Terms) -> Stationary | None:
    """The first kernel whose length is ours to choose."""
    own = (k for k in terms.factors if isinstance(k, Stationary) and not isinstance(k, Piecewise))
    return next((kernel for kernel in own if kernel.length is None), None)


def fit(kernel: Stationary, units: Units, data: Rows) -> Pilot:
    """The best of a grid of lengths and noise levels, for each column of y, (n, c)."""
    return _best(_Sample.of(kernel, units, data))


def ceilings(kernel: Stationary, units: Units, data: Rows, lowest: Array, highest: Array) -> Array:
    """For each column of y in its own units, the ceiling of its logarithm, or 0 for none.

    Both a linear model and the kernel must prefer the logarithm. It must also predict y itself no
    worse, since a floor in place of zero raises the evidence of log y without limit.
    """
    ceiling, weights = jnp.where(lowest > 0, highest, 0), data.weights
    y = jnp.where(weights[:, None] > 0, data.y, highest[None])
    logs = warping.logarithm(y, ceiling)
    both = jnp.hstack([y, logs])
    spread = scaling.standard(both, weights).invertible()
    data = data._replace(y=rows.mask(spread.apply(both), weights))
    linear = ridge.fit(data._replace(x=inputs(units, data.x).affine)).log_evidence / weights.sum()
    sample = _Sample.of(kernel, units, data)
    best = _best(sample)
    gains = jnp.stack([linear, best.log_evidence]) - jnp.log(spread.scale)[None]
    plain, logged = jnp.split(gains, 2, axis=1)
    slope = rows.mean(lambda part: warping.log_slope(part, ceiling), logs, weights, None)
    is_likelier = jnp.min(logged - plain, axis=0) - slope > _MARGIN
    return jnp.where(is_likelier & _predicts_as_well(sample, best, spread, ceiling), ceiling, 0)


def _best(sample: _Sample) -> Pilot:
    n = sample.counted.sum()
    grid = np.array(np.meshgrid(_STRETCHES, _NOISES), sample.y.dtype).reshape(2, -1)

    def log_evidence(stretch: Array, noise: Array) -> Array:
        ones = jnp.ones_like(sample.counted)
        squares, log_det = linalg.quadratic_form(sample.matrix(stretch, noise), ones, sample.y)
        return -(n * jnp.log(squares) + log_det) / 2 + _DOUBT * jnp.log(stretch)

    evidences = jnp.nan_to_num(device.batch(log_evidence, *grid), nan=-jnp.inf)
    stretch, noise = jnp.asarray(grid)[:, evidences.argmax(axis=0)]
    return Pilot(stretch, noise, evidences.max(axis=0) / n)


def _predicts_as_well(sample: _Sample, best: Pilot, spread: Scaling, ceiling: Array) -> Array:
    """Returns whether the fit to log y predicts the rows left out about as well as the fit to y.

    The sample's columns are y and then log y, both scaled by `spread`. The errors are in y.
    """
    n = sample.counted.sum()

    def left_out(stretch: Array, noise: Array, y: Array) -> tuple[Array, Array]:
        root = linalg.inverse_root(sample.matrix(stretch, noise), jnp.ones_like(y))
        whitened = root @ y
        precisions = jnp.sum(root**2, axis=0)
        return y - whitened @ root / precisions, jnp.sqrt(whitened @ whitened / n / precisions)

    means, stds = device.batch(left_out, best.stretch, best.noise, sample.y.T)
    y, _ = jnp.split(spread.invert(sample.y + sample.center[None]), 2, axis=1)
    plain, logs = jnp.split(spread.invert(means.T + sample.center[None]), 2, axis=1)
    _, log_stds = jnp.split(stds.T * spread.scale[None], 2, axis=1)
    logged = warping.mean_of_exponential(logs, log_stds, ceiling)
    unit, _ = jnp.split(spread.scale[None], 2, axis=1)
    errors = [sample.counted @ ((y - mean) / unit) ** 2 for mean in (logged, plain)]
    return errors[0] < _TOLERATED**2 * errors[1]
