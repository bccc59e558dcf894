"""Generalized conjugate residuals (Eisenstat, Elman and Schultz, 1983), for A x = b with any A.

Each step adds the residual to the directions, and finds the least residual among them all, as GMRES
does. It takes one product with A, and none before the first step or after the last.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees


class _Search(NamedTuple):
    """The solution so far, and the directions, whose products with A are orthonormal."""

    solution: Array
    residual: Array
    directions: Array
    products: Array
    steps: Array


def solve(times: Callable[[Array], Array], rhs: Array, tolerance: Array, most_steps: int) -> Array:
    """Returns x for a relative residual within the tolerance, or NaN if the steps run out."""
    scale = jnp.maximum(abs(rhs).max(), jnp.finfo(rhs.dtype).tiny ** 0.5)
    rhs = rhs / scale
    enough = tolerance * jnp.linalg.norm(rhs)

    def goes_on(search: _Search) -> Array:
        return (jnp.linalg.norm(search.residual) > enough) & (search.steps < most_steps)

    def improve(search: _Search) -> _Search:
        direction = search.residual
        product = times(direction)
        for _ in range(2):  # The second pass restores what rounding has cost the first.
            overlaps = search.products @ product
            direction -= overlaps @ search.directions
            product -= overlaps @ search.products
        norm = jnp.linalg.norm(product)
        direction /= norm
        product /= norm
        length = product @ search.residual
        return _Search(
            solution=search.solution + length * direction,
            residual=search.residual - length * product,
            directions=search.directions.at[search.steps].set(direction),
            products=search.products.at[search.steps].set(product),
            steps=search.steps + 1,
        )

    none = jnp.zeros_like(rhs, shape=(most_steps, len(rhs)))
    first = _Search(jnp.zeros_like(rhs), rhs, none, none, jnp.zeros((), jnp.int32))
    last = lax.while_loop(goes_on, improve, trees.varying_like(first, rhs))
    return jnp.where(jnp.linalg.norm(last.residual) <= enough, scale * last.solution, jnp.nan)
