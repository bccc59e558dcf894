"""Ridge regression with the penalty of the highest evidence, from one eigendecomposition."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import axes, device, linalg, rows, scaling
from jbrnn.core.rows import Rows


class Ridge(NamedTuple):
    """For each column of y, (c,)."""

    prior: Array  # The variance of a weight.
    noise: Array  # The variance of the noise.
    gamma: Array
    log_evidence: Array
    signal: Array  # How far that lies above the log evidence of a constant.


def fit(data: Rows) -> Ridge:
    """For y of shape (n, c), with a constant besides. Rows of weight 0 must be finite."""
    x, y, weights, axis = data
    n, p = rows.count(weights, axis), x.shape[1]
    center_x, center_y = (rows.mean(lambda part: part, a, weights, axis) for a in (x, y))

    def centred(part: Rows) -> Array:
        both = jnp.hstack([part.x - center_x[None], part.y - center_y[None]])
        return scaling.root(part.weights)[:, None] * both

    if p <= axes.length(x, axis):
        chunk = max(1024, device.chunk_rows(p * x.dtype.itemsize))
        gram = rows.total(lambda part: (a := centred(part)).T @ a, data, chunk=chunk)
        values, directions = linalg.eigenpairs(gram[:p, :p])
        squares, total = (directions.T @ gram[:p, p:]) ** 2, jnp.diagonal(gram)[p:]
    else:
        x, y = jnp.split(centred(rows.gather(data)), [p], axis=1)
        values, vectors = linalg.eigenpairs(x @ x.T)
        squares, total = values[:, None] * (vectors.T @ y) ** 2, jnp.sum(y**2, axis=0)
    eps = jnp.finfo(x.dtype).eps
    top = jnp.where(values[-1] > 0, values[-1], 1)
    penalties = top * jnp.asarray(np.geomspace(100 * eps, 1e3, 400), x.dtype)
    inverse = 1 / (values[None] + penalties[:, None])
    left = jnp.maximum(total[None] - inverse @ squares, 100 * eps * total[None] + eps**2)
    log_det = jnp.sum(jnp.log1p(values[None] / penalties[:, None]), axis=1, keepdims=True)
    evidences = -(n * (jnp.log(2 * jnp.pi * left / n) + 1) + log_det + jnp.log(n)) / 2
    best, own = jnp.argmax(evidences, axis=0), np.arange(y.shape[1])
    noise, highest = left[best, own] / n, evidences[best, own]
    gamma = inverse[best] @ values
    return Ridge(noise / penalties[best], noise, gamma, highest, highest - evidences[-1])
