"""Putting centres on rows, one after another, each far from those before it."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import rows, trees
from jbrnn.xcm.points import Points


def spread(key: Array, points: Points, k: int) -> tuple[Array, Array]:
    """k-means++: rows drawn in proportion to their error so far, and the mean error left."""
    x, weights, _ = points

    def place(errors: Array, level: Array) -> tuple[Array, Array]:
        center = x[rows.quantiles(weights * errors, level)[0]]
        return jnp.minimum(errors, _from(center, x)), center

    levels = jax.random.uniform(key, (k, 1), x.dtype)
    first = x[rows.quantiles(weights, levels[0])]
    errors, rest = lax.scan(place, _from(first[0], x), levels[1:])
    return jnp.concatenate([first, rest]), rows.count(weights * errors) / rows.count(weights)


def refill(centers: Array, empty: Array, points: Points, labels: Array) -> Array:
    """Moves each empty centre to the row with the largest error, while any row has one."""
    x, weights, _ = points

    def goes_on(carry: tuple[Array, Array, Array]) -> Array:
        _, empty, errors = carry
        return empty.any() & ~rows.every(errors == 0)

    def place(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centers, empty, errors = carry
        slot, center = jnp.argmax(empty), x[rows.largest(errors)]
        errors = jnp.minimum(errors, _from(center, x))
        return centers.at[slot].set(center), empty.at[slot].set(False), errors

    errors = rows.mask(jnp.sum((x - centers[labels]) ** 2, axis=1), weights)
    return trees.loop(goes_on, place, (centers, empty, errors))[0]


def _from(center: Array, x: Array) -> Array:
    return jnp.sum((x - center[None]) ** 2, axis=1)
