"""Products with triangular and symmetric matrices, which skip their zeros or their repeats.

XLA has no such products, so a matrix is cut into a few panels of rows.
"""

import itertools

import jax.numpy as jnp
from jax import Array

from jbrnn.runtime import device


def triangle_times(lower: Array, values: Array) -> Array:
    """Returns lower @ values for a lower triangular matrix."""
    products = [lower[start:end, :end] @ values[:end] for start, end in _panels(len(lower))]
    return jnp.concatenate(products)


def folded_gram(matrix: Array, *, triangular: bool = False) -> Array:
    """Returns matrix' matrix, with its blocks above the diagonal added to those below.

    `symmetrized` gives the Gram matrix itself, which a sum of its products with a symmetric matrix
    does not need. A lower `triangular` matrix saves more of the work.
    """
    n = matrix.shape[1]

    def panel(start: int, end: int) -> Array:
        nonzero = matrix[start * triangular :]
        block = nonzero[:, start:end].T @ nonzero[:, :end]
        doubled = jnp.hstack([2 * block[:, :start], block[:, start:]])
        return jnp.pad(doubled, ((0, 0), (0, n - end)))

    return jnp.concatenate([panel(start, end) for start, end in _panels(n)])


def wide_gram(matrix: Array) -> Array:
    """Returns matrix matrix'. For a wide matrix, it computes the blocks up to the diagonal."""
    if matrix.shape[1] < len(matrix):
        return matrix @ matrix.T
    panels = [matrix[start:end] for start, end in _panels(len(matrix))]
    lower = [[panel @ earlier.T for earlier in panels[: i + 1]] for i, panel in enumerate(panels)]
    upper = [[later[i].T for later in lower[i + 1 :]] for i in range(len(panels))]
    return jnp.block([left + right for left, right in zip(lower, upper, strict=True)])


def symmetrized(matrices: Array) -> Array:
    """Returns the mean of each matrix and its transpose."""
    return (matrices + matrices.mT) / 2


def _panels(n: int) -> list[tuple[int, int]]:
    """Returns the ends of stretches that are each large enough for a product at full speed."""
    least = 200 if device.on_cpu() else 1024
    count = min(4, -(-n // least))
    return list(itertools.pairwise(n * i // count for i in range(count + 1)))
