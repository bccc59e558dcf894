"""Covariance matrices between q traits, in the factor-analytic form B = L L' + diag(d^2).

    L   The loadings, (q, rank).
    d   The specific deviations, (q,).

With the rank q there is no d, and B is unstructured. L is then square and not triangular, so that
no order of the traits makes a B of lower rank hard to reach. The `factors` of T matrices are
(T, q, rank), with one more column for any d.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn import linalg

_PRINCIPAL_AXIS_STEPS = 8
_LEAST_EIGENVALUE = 1e-3  # A column of zeros would have no gradient, and could never grow.
_LEAST_SPECIFIC_VARIANCE = 1e-2


def from_factors(factors: Array, rank: int) -> Array:
    """Returns the matrices B, (T, q, q)."""
    loadings = factors[:, :, :rank]
    specific_variances = jnp.sum(factors[:, :, rank:] ** 2, axis=2)
    return loadings @ loadings.mT + linalg.diagonal_matrices(specific_variances)


def nearest_factors(correlations: Array, rank: int) -> Array:
    """Returns the factors of some correlation matrices, by principal axis factoring."""

    def factorize(matrix: Array) -> Array:
        def loadings(specific_variances: Array) -> Array:
            values, vectors = linalg.eigenpairs(matrix - jnp.diag(specific_variances))
            deviations = jnp.sqrt(jnp.maximum(values[-rank:], _LEAST_EIGENVALUE))
            return vectors[:, -rank:] * deviations[None]

        def improve(_: Array, specific_variances: Array) -> Array:
            communalities = jnp.sum(loadings(specific_variances) ** 2, axis=1)
            return jnp.maximum(1 - communalities, _LEAST_SPECIFIC_VARIANCE)

        zeros = jnp.zeros_like(matrix[0])
        if rank == len(matrix):
            return loadings(zeros)
        specific_variances = lax.fori_loop(0, _PRINCIPAL_AXIS_STEPS, improve, zeros + 0.5)
        return jnp.column_stack([loadings(specific_variances), jnp.sqrt(specific_variances)])

    return lax.map(factorize, correlations)


def split(matrices: Array) -> tuple[Array, Array]:
    """Returns the matrices' variances, (..., q), and their correlations."""
    variances = jnp.diagonal(matrices, axis1=-2, axis2=-1)
    deviations = jnp.sqrt(jnp.maximum(variances, jnp.finfo(variances.dtype).tiny ** 0.5))
    return variances, matrices / deviations[..., None] / deviations[..., None, :]


def joined(variances: Array, correlations: Array | None) -> Array:
    """Undoes `split`. Without correlations the matrices are diagonal."""
    if correlations is None:
        q = variances.shape[-1]
        identity = np.eye(q, dtype=variances.dtype).reshape(*[1] * (variances.ndim - 1), q, q)
        return variances[..., None] * identity
    deviations = variances**0.5
    return deviations[..., None] * correlations * deviations[..., None, :]


def entry_derivatives(count: int, q: int) -> np.ndarray:
    """Returns the derivatives of symmetric matrices in all their entries, (count, q, q, all)."""
    first, second = np.triu_indices(q)
    matrix = np.arange(count)[:, None]
    entry = np.arange(len(first))
    derivatives = np.zeros((count, q, q, count, len(entry)))
    derivatives[matrix, first, second, matrix, entry] = 1
    derivatives[matrix, second, first, matrix, entry] = 1
    return derivatives.reshape(count, q, q, -1)
