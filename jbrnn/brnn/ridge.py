"""Ridge regression with the penalty of the highest evidence, from one eigendecomposition."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import axes, device, linalg, rows, scaling
from jbrnn.core.rows import Rows

FEW_INPUTS = 256  # Up to here, a fit costs little beside any network's.


class Ridge(NamedTuple):
    """For each column of y, (c,)."""

    prior: Array  # The variance of a weight.
    noise: Array  # The variance of the noise.
    gamma: Array
    log_evidence: Array
    signal: Array  # How far that lies above the log evidence of a constant.
    weights: Array  # (p, c)
    constant: Array


def fit(data: Rows) -> Ridge:
    """For y of shape (n, c), with a constant besides. Rows of weight 0 must be finite."""
    x, y, weights, axis, _ = data
    n, p = rows.count(weights, axis), x.shape[1]
    center_x, center_y = (rows.mean(lambda part: part, a, weights, axis) for a in (x, y))

    def centred(part: Rows) -> Array:
        both = jnp.hstack([part.x - center_x[None], part.y - center_y[None]])
        return scaling.root(part.weights)[:, None] * both

    if is_tall := p <= axes.length(x, axis):
        chunk = max(1024, device.chunk_rows(p * x.dtype.itemsize))
        gram = rows.total(lambda part: (a := centred(part)).T @ a, data, chunk=chunk)
        values, vectors = linalg.eigenpairs(gram[:p, :p])
        scores, total = vectors.T @ gram[:p, p:], jnp.diagonal(gram)[p:]
        squares = scores**2
    else:
        x, y = jnp.split(centred(rows.gather(data)), [p], axis=1)
        values, vectors = linalg.eigenpairs(x @ x.T)
        scores, total = vectors.T @ y, jnp.sum(y**2, axis=0)
        squares = values[:, None] * scores**2
    eps = jnp.finfo(x.dtype).eps
    top = jnp.where(values[-1] > 0, values[-1], 1)
    penalties = top * jnp.asarray(np.geomspace(100 * eps, 1e3, 400), x.dtype)
    inverse = 1 / (values[None] + penalties[:, None])
    left = jnp.maximum(total[None] - inverse @ squares, 100 * eps * total[None] + eps**2)
    log_det = jnp.sum(jnp.log1p(values[None] / penalties[:, None]), axis=1, keepdims=True)
    evidences = -(n * jnp.log(2 * jnp.pi * left / (n - 1)) + n - 1 + log_det) / 2
    # Centring leaves y nothing along the constant, which a kernel through all rows would reward.
    best, own = jnp.argmax(evidences + jnp.log(left) / 2, axis=0), np.arange(y.shape[1])
    noise, highest = left[best, own] / (n - 1), evidences[best, own]
    solved = vectors @ (inverse[best].T * scores)
    solved = solved if is_tall else x.T @ solved
    prior, gamma, signal = noise / penalties[best], inverse[best] @ values, highest - evidences[-1]
    return Ridge(prior, noise, gamma, highest, signal, solved, center_y - center_x @ solved)


def rough_bound(data: Rows) -> Array:
    """About the most that `fit`'s log evidences can add up to, from least squares alone."""

    def term(part: Rows) -> Array:
        both = jnp.hstack([part.x, jnp.ones_like(part.y[:, :1]), part.y])
        return (part.weights[:, None] * both).T @ both

    p, itemsize = data.x.shape[1] + 1, data.x.dtype.itemsize
    gram = rows.total(term, data, chunk=max(1024, device.chunk_rows(p * itemsize)))
    least = linalg.jitter(jnp.diagonal(gram)[:p] + 1)
    left = jnp.diagonal(gram)[p:] - linalg.quadratic_form(gram[:p, :p], least, gram[:p, p:])[0]
    n, left = gram[p - 1, p - 1], jnp.maximum(left, jnp.finfo(left.dtype).tiny)
    return -jnp.sum(n * (jnp.log(2 * jnp.pi * left / n) + 1) + p) / 2


def outliers_follow_inputs(data: Rows) -> Array:
    """Whether x tells which rows lie far out in each column of y. Both are scaled, y robustly."""
    x, y, weights, *_ = rows.sample(data, 4096)
    sides = jnp.where(abs(y) > 4, jnp.sign(y), 0).reshape(len(y), -1)
    found = fit(Rows(jnp.clip(x, -3, 3), sides, weights))
    return ((found.signal > 5) & (weights @ abs(sides) >= 4)).reshape(y.shape[1:])
