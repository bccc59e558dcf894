"""Ridge regression with the penalty of the highest evidence, from one eigendecomposition.

For centred X and y, with the eigenvalues s of X'X and the squares c of X'y along its eigenvectors,
a penalty l leaves

    residual = y'y - sum c / (s + l),   log|I + X X' / l| = sum log(1 + s / l).

The noise's variance is residual / (n - 1), and the evidence follows for a whole grid of penalties.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import linalg
from jbrnn.core import axes, numerics, rows
from jbrnn.core.rows import Rows
from jbrnn.runtime import device

FEW_INPUTS = 256  # Up to here, a fit costs little beside any network's.
_PENALTIES = 400


class Ridge(NamedTuple):
    """The fit. All but the `weights`, (p, c), have one entry for each column of y.

    Attributes:
        prior_variance, noise_variance: That of a weight, and that of the noise.
        signal: How far the log evidence lies above that of a constant.
    """

    prior_variance: Array
    noise_variance: Array
    gamma: Array
    log_evidence: Array
    signal: Array
    weights: Array
    constant: Array


class _Spectrum(NamedTuple):
    """s, c and y'y, with the function from 1 / (s + l) for each column to the weights."""

    values: Array
    squares: Array
    total: Array
    weights: Callable[[Array], Array]


def fit(data: Rows) -> Ridge:
    """Fits y of shape (n, c), with a constant besides. Rows of weight 0 must be finite."""
    chex.assert_rank([data.x, data.y], 2)
    n = rows.count(data.weights, data.axis)
    x_mean = rows.mean(lambda part: part, data.x, data.weights, data.axis)
    y_mean = rows.mean(lambda part: part, data.y, data.weights, data.axis)
    values, squares, total, weights_for = _spectrum(data, x_mean, y_mean)

    eps = jnp.finfo(values.dtype).eps
    grid = jnp.asarray(np.geomspace(100 * eps, 1e3, _PENALTIES), values.dtype)
    penalties = numerics.positive_or_one(values[-1]) * grid
    inverses = 1 / (values[None] + penalties[:, None])
    residuals = jnp.maximum(total[None] - inverses @ squares, 100 * eps * total[None] + eps**2)
    log_dets = jnp.sum(jnp.log1p(values[None] / penalties[:, None]), axis=1, keepdims=True)
    evidences = -(n * jnp.log(2 * jnp.pi * residuals / (n - 1)) + n - 1 + log_dets) / 2
    # Centring leaves y nothing along the constant, which a kernel through all rows would reward.
    best = jnp.argmax(evidences + jnp.log(residuals) / 2, axis=0)

    each_column = np.arange(len(total))
    noise_variance = residuals[best, each_column] / (n - 1)
    log_evidence = evidences[best, each_column]
    weights = weights_for(inverses[best].T)
    return Ridge(
        prior_variance=noise_variance / penalties[best],
        noise_variance=noise_variance,
        gamma=inverses[best] @ values,
        log_evidence=log_evidence,
        signal=log_evidence - evidences[-1],
        weights=weights,
        constant=y_mean - x_mean @ weights,
    )


def rough_bound(data: Rows) -> Array:
    """Returns about the most that `fit`'s log evidences add up to, from least squares alone."""

    def term(part: Rows) -> Array:
        both = jnp.hstack([part.x, jnp.ones_like(part.y[:, :1]), part.y])
        return (part.weights[:, None] * both).T @ both

    p = data.x.shape[1] + 1
    gram = rows.total(term, data, chunk=_chunk_rows(data))
    jitter = linalg.jitter(jnp.diagonal(gram)[:p] + 1)
    explained, _ = linalg.quadratic_form(gram[:p, :p], jitter, gram[:p, p:])
    residuals = jnp.maximum(jnp.diagonal(gram)[p:] - explained, jnp.finfo(gram.dtype).tiny)
    n = gram[p - 1, p - 1]
    return -jnp.sum(n * (jnp.log(2 * jnp.pi * residuals / n) + 1) + p) / 2


def _spectrum(data: Rows, x_mean: Array, y_mean: Array) -> _Spectrum:
    """Decomposes the smaller of X'X and X X'."""
    p = len(x_mean)

    def centred(part: Rows) -> Array:
        both = jnp.hstack([part.x - x_mean[None], part.y - y_mean[None]])
        return numerics.safe_sqrt(part.weights)[:, None] * both

    def gram_of(part: Rows) -> Array:
        both = centred(part)
        return both.T @ both

    if p <= axes.length(data.x, data.axis):
        gram = rows.total(gram_of, data, chunk=_chunk_rows(data))
        values, vectors = linalg.eigenpairs(gram[:p, :p])
        scores = vectors.T @ gram[:p, p:]
        total = jnp.diagonal(gram)[p:]
        return _Spectrum(values, scores**2, total, lambda inverses: vectors @ (inverses * scores))
    x, y = jnp.split(centred(rows.gather(data)), [p], axis=1)
    values, vectors = linalg.eigenpairs(x @ x.T)
    scores = vectors.T @ y
    squares = values[:, None] * scores**2
    total = jnp.sum(y**2, axis=0)
    return _Spectrum(values, squares, total, lambda inverses: x.T @ (vectors @ (inverses * scores)))


def _chunk_rows(data: Rows) -> int:
    return max(1024, device.chunk_rows(data.x.shape[1] * data.x.dtype.itemsize))
