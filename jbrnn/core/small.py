"""Factors of matrices with few columns, written out column by column.

Under `vmap` these are elementwise work on the whole batch, where LAPACK takes its matrices in turn.
"""

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jbrnn.core import linalg, scaling

COLUMNS = 12  # The most that are written out. Compile time grows with them.


def triangle(matrix: Array) -> Array:
    """R, (m, m), of the QR factorization of (n, m): by modified Gram-Schmidt, or by LAPACK."""
    n, m = matrix.shape
    if m > COLUMNS:
        padded = jnp.pad(matrix, ((0, max(m - n, 0)), (0, 0)))
        return linalg.unbatched_on_cpu(lambda a: jnp.linalg.qr(a, mode="r"))(padded)
    left, found = matrix.T, []
    for j in range(m):
        products = jnp.sum(left * left[:1], axis=1)
        squares = jnp.where(products[0] == 0, 1, products[0])
        found.append(jnp.pad(products / scaling.root(squares), (j, 0)))
        left = left[1:] - (products[1:] / squares)[:, None] * left[:1]
    return jnp.stack(found)


def solve_triangle(upper: Array, sides: Array, *, transposed: bool = False) -> Array:
    """R^-1 or R'^-1 times each row of `sides`, (k, m)."""
    if (m := len(upper)) > COLUMNS:
        solve = linalg.unbatched_on_cpu(lambda a, b: solve_triangular(a, b, trans=int(transposed)))
        return solve(upper, sides.T).T
    matrix, found = upper.T if transposed else upper, dict[int, Array]()
    for i in range(m) if transposed else reversed(range(m)):
        found[i] = (sides[:, i] - sum(matrix[i, j] * x for j, x in found.items())) / matrix[i, i]
    return jnp.stack([found[i] for i in range(m)], axis=1)
