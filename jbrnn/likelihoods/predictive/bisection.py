"""Quantiles from a distribution function, by bisection and with implicit derivatives."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax


def central_quantiles(
    beyond: Callable[[Array, int], Array], tail: Array, mean: Array, scale: Array
) -> tuple[Array, Array]:
    """Returns the two y at which `beyond(y, side)` is the tail's probability.

    Args:
        beyond: The probability under y for the side -1, and over y for the side 1.
        mean, scale: The search is in asinh((y - mean) / scale), and so reaches long tails too.
    """

    def quantile(side: int) -> Array:
        def at(distance: Array) -> Array:
            return mean + side * scale * jnp.sinh(distance)

        def excess(distance: Array) -> Array:
            return beyond(at(distance), side) - tail

        return at(lax.custom_root(excess, jnp.zeros_like(scale), _bisect, _divide))

    return quantile(-1), quantile(1)


def _bisect(falling: Callable[[Array], Array], middle: Array) -> Array:
    """Returns the zero of a falling function within 32 of `middle`, elementwise."""

    def halve(i: Array, at: Array) -> Array:
        return at + jnp.sign(falling(at)) * jnp.exp2(4 - i.astype(at.dtype))

    return lax.fori_loop(0, jnp.finfo(middle.dtype).nmant, halve, middle)


def _divide(linear: Callable[[Array], Array], values: Array) -> Array:
    return values / linear(jnp.ones_like(values))
