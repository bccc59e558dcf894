"""The automatic model's last step: uncertainty that agrees with its errors on rows left out."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import stats

from jbrnn.brnn.marginal import sites
from jbrnn.brnn.marginal.sites import Belief
from jbrnn.core import cells, rows
from jbrnn.core.rows import Rows
from jbrnn.likelihoods import Gaussian, Likelihood, Noise
from jbrnn.likelihoods.classes import Classes

# A row that is left out has still helped to choose the kernel. Each effective parameter of that
# flatters the squared errors by about this much over n.
_OPTIMISM = 3.0
_LARGEST_SHARE = 0.02  # Of all weight, that one row has in a calibration.
_UNDETERMINED = 100.0  # A left-out variance of this many times y's shows nothing but a flat prior.


def from_rows_left_out(
    likelihood: Likelihood, without: Belief, data: Rows, noise: Noise, effective: Array
) -> tuple[Array, Array]:
    """Returns a `Process`'s calibration, and the beta to predict with.

    `effective` is the number of the kernel's effective parameters for each of the targets.
    """
    if isinstance(likelihood, Classes) and not likelihood.ordered:
        return _sharpness(likelihood, without, data, noise), noise.beta
    if likelihood != Gaussian():
        return jnp.ones_like(noise.beta), noise.beta
    variance, n = 1 / (2 * noise.beta.reshape(1, -1)), cells.counts(data)
    squares, optimism = cells.filled(data.y - without.mean) ** 2, _OPTIMISM * effective
    ratio = rows.sums(squares / (without.variance + variance), data.weights) / n
    factor = jnp.maximum(ratio, 1) * (1 + optimism)
    # An error in the lengths also reaches the rows that the kernel is sure of.
    variance = factor * variance[0] + optimism * rows.sums(squares, data.weights) / n
    return factor.reshape(noise.beta.shape), 1 / (2 * variance.reshape(noise.beta.shape))


def mean_ratio(after: tuple[Belief, Array], before: tuple[Belief, Array], data: Rows) -> Array:
    """Returns the mean factor on y's variance between two beliefs with their betas, (q,)."""

    def variance(belief: Belief, beta: Array) -> Array:
        return belief.variance + 1 / (2 * beta.reshape(1, -1))

    ratios = jnp.where(jnp.isnan(data.y), 0, variance(*after) / variance(*before))
    return rows.sums(ratios, data.weights) / cells.counts(data)


def without_undetermined_cells(without: Belief, data: Rows) -> Rows:
    """Returns the rows with those cells of y empty that no other row predicts.

    So it is for the only row in a level of a fixed effect. Left out, its error is arbitrary.
    """
    counts = cells.counts(data)
    mean = rows.sums(cells.filled(data.y), data.weights) / counts
    variance = rows.sums(cells.filled(data.y - mean[None]) ** 2, data.weights) / counts
    is_undetermined = without.variance > _UNDETERMINED * variance[None]
    determined = data._replace(y=jnp.where(is_undetermined, jnp.nan, data.y))
    has_any = cells.counts(determined) > 0
    return data._replace(y=jnp.where(has_any[None], determined.y, data.y))


def without_dominant_rows(data: Rows) -> Rows:
    """Returns the rows with their weights capped, so that no few rows decide a calibration."""
    weights = data.weights
    most = jnp.maximum(_LARGEST_SHARE, 3 / jnp.sign(weights).sum())
    for _ in range(4):  # Each cap lowers the total, and so the next cap.
        weights = jnp.minimum(weights, most * weights.sum())
    return data._replace(weights=weights * data.weights.sum() / weights.sum())


def score(
    likelihood: Likelihood, without: Belief, data: Rows, noise: Noise, otherwise: Array
) -> Array:
    """The log-likelihood of the rows, each left out in turn, for normal noise and for classes.

    It judges a network better than the evidence, which counts only one of the many equivalent
    orders of the neurons.
    """
    if isinstance(likelihood, Classes):
        return data.weights @ sites.log_mass(likelihood, without, data.y, noise)
    if likelihood != Gaussian():
        return otherwise
    variance = 1 / (2 * noise.beta.reshape(1, -1)) if data.noise is None else data.noise
    std = jnp.sqrt(without.variance + variance)
    logs = jnp.where(jnp.isnan(data.y), 0, stats.norm.logpdf(data.y, without.mean, std))
    return rows.sums(logs, data.weights).sum()


def _sharpness(likelihood: Classes, without: Belief, data: Rows, noise: Noise) -> Array:
    """The factor on the outputs' means that predicts best, drawn towards 1."""
    f = without.mean * lax.rsqrt(1 + np.pi / 8 * without.variance)
    factors = jnp.asarray(np.exp(np.linspace(-0.7, 1.4, 43)), f.dtype)
    losses = jax.vmap(lambda t: likelihood._loss(t * f, data.y, data.weights, noise)[0])(factors)
    return jax.nn.softmax(-losses - (factors - 1) ** 2) @ factors
