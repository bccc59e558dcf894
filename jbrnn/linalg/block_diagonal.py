"""Block diagonal matrices with a block for each row's outputs.

The blocks are (n, q, q). Blocks that are themselves diagonal are held as (n, q), which is the case
wherever the outputs are independent. The values that they multiply are (n, q, k).
"""

import jax.numpy as jnp
from jax import Array

from jbrnn.core import numerics
from jbrnn.linalg import batches


def times(blocks: Array, values: Array) -> Array:
    """Returns each block times its row's values."""
    if blocks.ndim == 2:
        return blocks[:, :, None] * values
    return blocks @ values


def transposed(blocks: Array) -> Array:
    """Returns the transpose of each block."""
    if blocks.ndim == 2:
        return blocks
    return blocks.mT


def product(first: Array, second: Array) -> Array:
    """Returns the product of two matrices whose blocks are held alike."""
    if first.ndim == 2:
        return first * second
    return first @ second


def gram(blocks: Array) -> Array:
    """Returns B'B for each block B."""
    return product(transposed(blocks), blocks)


def congruent(transform: Array, blocks: Array) -> Array:
    """Returns C B C' for each block C of the transform, and each block B."""
    return product(product(transform, blocks), transposed(transform))


def of_product(left: Array, right: Array, like: Array) -> Array:
    """Returns the blocks on the diagonal of left right', held as those of `like` are."""
    if like.ndim == 2:
        return jnp.sum(left * right, axis=2)
    return left @ right.mT


def full(blocks: Array) -> Array:
    """Returns the blocks as (n, q, q)."""
    if blocks.ndim == 2:
        return batches.diagonal_matrices(blocks)
    return blocks


def diagonal(blocks: Array) -> Array:
    """Returns the diagonal, (n, q)."""
    if blocks.ndim == 2:
        return blocks
    return jnp.diagonal(blocks, axis1=1, axis2=2)


def square_root(blocks: Array) -> Array:
    """Returns an upper triangular R with R'R = B for each positive semi-definite block B."""
    if blocks.ndim == 2:
        return numerics.safe_sqrt(blocks)
    return batches.cholesky_each(blocks).mT


def pseudo_inverse(blocks: Array) -> Array:
    """Inverts blocks that are singular only where a row and its column are both zeros."""
    if blocks.ndim == 2:
        return numerics.safe_divide(1, blocks)
    squares = gram(blocks)
    return batches.solve_each(batches.restricted(squares, diagonal(squares) != 0), blocks.mT)
