"""Many small matrices at once, (n, q, q): one for each row. They are factorized without LAPACK."""

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees

_MOST_UNROLLED = 6


def diagonal_matrices(values: Array) -> Array:
    """Returns a diagonal matrix for each row, so that (n, q) gives (n, q, q)."""
    return values[:, :, None] * jnp.eye(values.shape[1], dtype=values.dtype)[None]


def cholesky_each(matrices: Array) -> Array:
    """Returns lower Cholesky factors. A singular matrix gets columns of zeros."""
    rounding = jnp.finfo(matrices.dtype).eps * jnp.trace(matrices, axis1=1, axis2=2)

    def add_column(j: Array, factors: Array) -> Array:
        remainder = matrices[:, :, j] - jnp.sum(factors * factors[:, j][:, None], axis=2)
        pivot = remainder[:, j]
        is_singular = pivot <= rounding
        scale = jnp.where(is_singular, 0, lax.rsqrt(jnp.where(is_singular, 1, pivot)))
        return factors.at[:, :, j].set(remainder * scale[:, None])

    return lax.fori_loop(0, matrices.shape[1], add_column, jnp.zeros_like(matrices))


def solve_each(matrices: Array, rhs: Array) -> Array:
    """Solves positive definite systems for right-hand sides (n, q, k), by Gauss and Jordan."""
    q = matrices.shape[1]

    def eliminate(j: Array, augmented: Array) -> Array:
        pivot_row = augmented[:, j] / augmented[:, j, j][:, None]
        reduced = augmented - augmented[:, :, j][:, :, None] * pivot_row[:, None]
        return reduced.at[:, j].set(pivot_row)

    return lax.fori_loop(0, q, eliminate, jnp.concatenate([matrices, rhs], axis=2))[:, :, q:]


def restricted(matrices: Array, is_kept: Array) -> Array:
    """Returns the matrices with the identity's rows and columns in place of those not kept."""
    kept = is_kept.astype(matrices.dtype)
    return kept[:, :, None] * matrices * kept[:, None] + diagonal_matrices(1 - kept)


def product_each(first: Array, second: Array) -> Array:
    """Returns each matrix times its partner. Small ones are multiplied out, which fuses well."""
    inner = first.shape[2]
    if inner > _MOST_UNROLLED:
        return first @ second
    return trees.total(first[:, :, j, None] * second[:, None, j] for j in range(inner))


def inverse_each(matrices: Array) -> Array:
    """Inverts positive definite matrices."""
    if matrices.shape[1] == 1:
        return 1 / matrices
    return solve_each(matrices, diagonal_matrices(jnp.ones_like(matrices[:, 0])))


def inverse_factor_each(matrices: Array) -> Array:
    """Returns the inverses of the lower Cholesky factors, or NaN where there is no such factor."""
    q = matrices.shape[1]
    if q == 1:
        return lax.rsqrt(jnp.where(matrices > 0, matrices, jnp.nan))
    numbers = jnp.arange(q, dtype=jnp.int32)[None, :, None]

    def eliminate(j: Array, augmented: Array) -> Array:
        pivots = augmented[:, j, j]
        scale = lax.rsqrt(jnp.where(pivots > 0, pivots, jnp.nan))[:, None, None]
        pivot_row = scale * augmented[:, j][:, None]
        column = jnp.where(numbers > j, scale * augmented[:, :, j][:, :, None], 0)
        return jnp.where(numbers == j, pivot_row, augmented - column * pivot_row)

    identities = diagonal_matrices(jnp.ones_like(matrices[:, 0]))
    augmented = jnp.concatenate([matrices, identities], axis=2)
    return lax.fori_loop(0, q, eliminate, augmented, unroll=q <= _MOST_UNROLLED)[:, :, q:]


def log_det_each(matrices: Array) -> Array:
    """Returns the log-determinants of positive definite matrices, (n,)."""
    if matrices.shape[1] == 1:
        return jnp.log(matrices[:, 0, 0])
    deviations = jnp.sqrt(jnp.diagonal(matrices, axis1=1, axis2=2))
    factors = cholesky_each(matrices / (deviations[:, :, None] * deviations[:, None]))
    return 2 * jnp.log(deviations * jnp.diagonal(factors, axis1=1, axis2=2)).sum(axis=1)
