"""Covariances between q traits as B = L L' + diag(d^2), for L of shape (q, rank).

With the rank q there is no d, and B is any covariance. L is then square and not triangular, so that
no order of the traits makes a B of lower rank hard to reach.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import linalg, scaling


def of(roots: Array, rank: int) -> Array:
    """From (T, q, rank), with one more column for any d, to (T, q, q)."""
    common = roots[:, :, :rank]
    return common @ common.mT + linalg.diagonals(jnp.sum(roots[:, :, rank:] ** 2, axis=2))


def roots_near(correlations: Array, rank: int) -> Array:
    """By principal axes. No column is 0, since it would then have no slope."""

    def one(matrix: Array) -> Array:
        def common(specific: Array) -> Array:
            values, vectors = linalg.eigenpairs(matrix - jnp.diag(specific))
            return vectors[:, -rank:] * jnp.sqrt(jnp.maximum(values[None, -rank:], 1e-3))

        def specific(_: Array, old: Array) -> Array:
            return jnp.maximum(1 - jnp.sum(common(old) ** 2, axis=1), 1e-2)

        if rank == len(matrix):
            return common(0 * matrix[0])
        found = jax.lax.fori_loop(0, 8, specific, 0 * matrix[0] + 0.5)
        return jnp.column_stack([common(found), jnp.sqrt(found)])

    return jax.lax.map(one, correlations)


def split(matrices: Array) -> tuple[Array, Array]:
    """Into variances, (..., q), and correlations."""
    variances = jnp.diagonal(matrices, 0, -2, -1)
    std = jnp.sqrt(jnp.maximum(variances, jnp.finfo(variances.dtype).tiny ** 0.5))
    return variances, matrices / std[..., None] / std[..., None, :]


def joined(variances: Array, correlations: Array | None) -> Array:
    """Undoes `split`. Without correlations the matrices are diagonal."""
    if correlations is None:
        unit = np.eye(q := variances.shape[-1], dtype=variances.dtype)
        return variances[..., None] * unit.reshape(*[1] * (variances.ndim - 1), q, q)
    std = variances**0.5
    return std[..., None] * correlations * std[..., None, :]


def entries(count: int, q: int) -> np.ndarray:
    """The change of `count` symmetric matrices with each of their entries, (count, q, q, all)."""
    which, (a, b) = np.arange(count)[:, None], np.triu_indices(q)
    found, own = np.zeros((count, q, q, count, len(a))), np.arange(len(a))
    found[which, a, b, which, own] = found[which, b, a, which, own] = 1
    return found.reshape(count, q, q, -1)


def precision_roots(covariance: Array, observed: Array) -> Array:
    """For each row of `observed`, (n, q), a triangular root of the inverse on those cells alone."""
    kept = observed.astype(covariance.dtype)
    padded = kept[:, :, None] * covariance[None] * kept[:, None] + linalg.diagonals(1 - kept)
    return linalg.square_root(linalg.solve_each(padded, linalg.diagonals(kept))).mT


def noise_roots(correlation: Array, beta: Array, observed: Array, weights: Array) -> Array:
    """Those of noise with the variances 1 / (2 beta), for rows that count by their weights."""
    unit = scaling.root(2 * weights[:, None] * beta[None])
    return precision_roots(correlation, observed) * unit[:, None]
