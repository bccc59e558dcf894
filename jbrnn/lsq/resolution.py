"""Finds what rounding has hidden from an inverse of H = J'J, by a test against J itself.

What is inverted is H with its rounding and a jitter, which gives Z. A step of iterative refinement
multiplies a vector by R = I - Z J'J. That shrinks the directions that Z has right, and keeps whole
those that J leaves free, such as a gauge, whatever the rounding is. Also,

    H^-1 = Z + R Z + R R Z + ...

So a few random vectors of covariance Z show how far each of its variances falls short.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jbrnn.core import numerics

_PROBES = 8
_UNDETERMINED = 0.01  # The share of a variance that two steps keep.


class Resolution(NamedTuple):
    """How far Z is from H^-1.

    Attributes:
        inflation: Each variance over that in Z, (m,). It is 1 / eps^2 where it is undetermined.
        blur: About the sum of the squares of R's eigenvalues, without the free directions.
    """

    inflation: Array
    blur: Array


def white_noise(size: int, dtype: DTypeLike) -> Array:
    """Returns the same independent signs at every call, as columns."""
    return numerics.random_signs(jax.random.key(0), size, _PROBES, dtype)


def of_inverse(
    draws: Array, gram_times: Callable[[Array], Array], inverse_times: Callable[[Array], Array]
) -> Resolution:
    """Tests Z, from draws with that covariance and products with J'J and Z, all on columns."""

    def refine(vectors: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        products = gram_times(vectors)
        refined = vectors - inverse_times(products)
        return refined, (refined, jnp.vdot(vectors, products) / _PROBES)

    def share(first: Array, second: Array) -> Array:
        return numerics.safe_divide(jnp.sum(first * second, axis=1), jnp.sum(draws**2, axis=1))

    _, ((once, twice), (_, blur)) = lax.scan(refine, draws, length=2)
    is_determined = share(twice, twice) <= _UNDETERMINED
    series = 1 + share(draws, once) + share(once, once) + share(once, twice)
    return Resolution(jnp.where(is_determined, series, jnp.finfo(draws.dtype).eps ** -2), abs(blur))
