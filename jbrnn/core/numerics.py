"""Elementwise functions that stay finite at 0, and so do their derivatives.

Rows of weight 0 bring zeros into roots and denominators, and a NaN there would reach every sum.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def safe_sqrt(values: Array) -> Array:
    """Returns the square root, with a derivative of 0 rather than infinity at 0."""
    is_zero = values == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, values)))


def safe_divide(numerator: Array | float, denominator: Array) -> Array:
    """Returns the ratio, or 0 where the denominator is not positive."""
    is_positive = denominator > 0
    return jnp.where(is_positive, numerator / jnp.where(is_positive, denominator, 1), 0)


def positive_or_one(values: Array) -> Array:
    """Returns the values, with 1 in place of those that are not positive."""
    return jnp.where(values > 0, values, 1)


def least_noise(dtype: DTypeLike) -> float:
    """Returns the floor of a noise variance, as a fraction of y's variance."""
    return max(1e-8, 30 * float(jnp.finfo(dtype).eps))


def random_signs(key: Array, rows: int, columns: int, dtype: DTypeLike) -> Array:
    """Returns independent signs, (rows, columns). Each random word gives 32 of them."""
    words = jax.random.bits(key, (rows, -(-columns // 32)), jnp.uint32)
    bits = (words[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & jnp.uint32(1)
    return 2 * bits.reshape(rows, -1)[:, :columns].astype(dtype) - 1
