"""The log density of a normal distribution, with its derivatives in closed form.

For the covariance C, q columns of residuals R, and A = C^-1 R,

    log p = -(tr(R'A) + q log|C| + n q log(2 pi)) / 2,
    d log p = tr((A A' - q C^-1) dC) / 2 - tr(A' dR).

So a gradient takes one inverse, where that of the factorization takes several times the work.
The inverse has its own derivative, -C^-1 dC C^-1, which gives those of any order.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.linalg import cholesky, panels
from jbrnn.runtime.precision import full_precision


@jax.custom_jvp
@full_precision
def log_density(matrix: Array, diagonal: Array, residuals: Array) -> Array:
    """Returns log p for C = matrix + diag(diagonal), and residuals (n, q)."""
    squares, log_det = cholesky.quadratic_form(matrix, diagonal, residuals)
    return _from_parts(squares.sum(), log_det, residuals)


@log_density.defjvp
@full_precision
def _log_density_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple:
    value, solved, inverse = _with_inverse(*primals)
    return value, _change_of_density(solved, inverse, *tangents)


@jax.custom_jvp
@full_precision
def _with_inverse(matrix: Array, diagonal: Array, residuals: Array) -> tuple[Array, Array, Array]:
    """Returns log p, A and C^-1."""
    squares, log_det, solved, inverse = cholesky.whole_inverse(matrix, diagonal, residuals)
    return _from_parts(squares.sum(), log_det, residuals), solved, inverse


@_with_inverse.defjvp
@full_precision
def _with_inverse_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple:
    d_matrix, d_diagonal, d_residuals = tangents
    value, solved, inverse = _with_inverse(*primals)
    d_covariance = panels.symmetrized(d_matrix) + jnp.diag(d_diagonal)
    d_solved = inverse @ (d_residuals - d_covariance @ solved)
    d_inverse = -inverse @ d_covariance @ inverse
    d_value = _change_of_density(solved, inverse, *tangents)
    return (value, solved, inverse), (d_value, d_solved, d_inverse)


def _from_parts(squares: Array, log_det: Array, residuals: Array) -> Array:
    n, q = residuals.shape
    return -(squares + q * log_det + n * q * math.log(2 * math.pi)) / 2


def _change_of_density(
    solved: Array, inverse: Array, d_matrix: Array, d_diagonal: Array, d_residuals: Array
) -> Array:
    q = solved.shape[1]
    # A single column's outer product fuses with whatever the gradient goes on to.
    outer = solved * solved.T if q == 1 else solved @ solved.T
    gradient = (outer - q * inverse) / 2
    of_diagonal = (jnp.sum(solved**2, axis=1) - q * jnp.diagonal(inverse)) / 2
    return jnp.sum(gradient * d_matrix) + of_diagonal @ d_diagonal - jnp.sum(solved * d_residuals)
