"""The QR factorization's triangle R, and solves with it.

For few columns these are written out column by column. Under `vmap` they are then elementwise work
on the whole batch, where LAPACK takes its matrices in turn.
"""

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jbrnn.core import numerics
from jbrnn.linalg.lapack import unbatched_on_cpu

MOST_UNROLLED = 12  # The most columns that are written out. Compile time grows with them.


def upper_factor(matrix: Array) -> Array:
    """Returns R, (m, m), for a matrix (n, m): by modified Gram-Schmidt, or by LAPACK."""
    n, m = matrix.shape
    if m > MOST_UNROLLED:
        padded = jnp.pad(matrix, ((0, max(m - n, 0)), (0, 0)))
        return unbatched_on_cpu(lambda a: jnp.linalg.qr(a, mode="r"))(padded)
    remaining = matrix.T
    factor_rows = []
    for j in range(m):
        products = jnp.sum(remaining * remaining[:1], axis=1)
        squared_norm = jnp.where(products[0] == 0, 1, products[0])
        factor_rows.append(jnp.pad(products / numerics.safe_sqrt(squared_norm), (j, 0)))
        remaining = remaining[1:] - (products[1:] / squared_norm)[:, None] * remaining[:1]
    return jnp.stack(factor_rows)


def solve(upper: Array, rhs: Array, *, transposed: bool = False) -> Array:
    """Returns R^-1 or R^-T times each row of `rhs`, (k, m)."""
    m = len(upper)
    if m > MOST_UNROLLED:
        by_lapack = unbatched_on_cpu(lambda a, b: solve_triangular(a, b, trans=int(transposed)))
        return by_lapack(upper, rhs.T).T
    matrix = upper
    order = range(m)[::-1]
    if transposed:
        matrix = upper.T
        order = range(m)
    solution: dict[int, Array] = {}
    for i in order:
        known = sum(matrix[i, j] * value for j, value in solution.items())
        solution[i] = (rhs[:, i] - known) / matrix[i, i]
    return jnp.stack([solution[i] for i in range(m)], axis=1)
