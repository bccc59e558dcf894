"""The joint normal distribution of the outputs at several rows, which rounding leaves indefinite.

Its standard deviations are known better than its matrix is, so that supplies only correlations.
"""

import chex
import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import numerics


def correlations(matrix: Array) -> Array:
    """Returns the correlations of a covariance matrix. A value without variance has none."""
    inverse_stds = numerics.safe_divide(1, numerics.safe_sqrt(jnp.maximum(jnp.diagonal(matrix), 0)))
    cosines = inverse_stds[:, None] * linalg.symmetrized(matrix) * inverse_stds[None]
    return jnp.where(jnp.eye(len(matrix), dtype=bool), 1, jnp.clip(cosines, -1, 1))


def factor(stds: Array, correlations: Array) -> Array:
    """Returns the Cholesky factor of the covariance, (n q, n q), for deviations of shape (n, q)."""
    chex.assert_shape(correlations, (stds.size, stds.size))
    # A row that is all but certain has correlations of mere rounding, so it must count little.
    largest = jnp.maximum(stds, jnp.finfo(stds.dtype).tiny ** 0.5).max(axis=0)
    relative = (stds / largest[None]).ravel()
    cholesky = linalg.semidefinite_cholesky(jnp.outer(relative, relative) * correlations)
    without_jitter = stds.ravel() / jnp.linalg.norm(cholesky, axis=1)
    return without_jitter[:, None] * cholesky
