"""k-means++ seeding, and the reseeding of empty clusters."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, rows
from jbrnn.xcm.points import Points


def kmeans_plusplus(key: Array, points: Points, k: int) -> tuple[Array, Array]:
    """k rows drawn in proportion to their squared error so far, and the mean error left."""
    x, weights, _, axis = points

    def place(errors: Array, quantile: Array) -> tuple[Array, Array]:
        center = rows.at_quantiles(x, weights * errors, quantile, axis)[0]
        return jnp.minimum(errors, _squared_distances_to(center, x)), center

    quantiles = jax.random.uniform(key, (k, 1), x.dtype)
    first = rows.at_quantiles(x, weights, quantiles[0], axis)
    errors, rest = lax.scan(place, _squared_distances_to(first[0], x), quantiles[1:])
    variance = rows.count(weights * errors, axis) / rows.count(weights, axis)
    return jnp.concatenate([first, rest]), variance


def reseed_empty(centers: Array, empty: Array, points: Points, labels: Array) -> Array:
    """Moves each empty centre to the row with the largest error, while any row has one."""
    x, weights, _, axis = points

    def place(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centers, empty, errors = carry
        exhausted = rows.every(errors == 0, axis)
        slot, center = jnp.argmax(empty), rows.at_largest(x, errors, axis)
        centers = jnp.where(exhausted, centers, centers.at[slot].set(center))
        return (
            centers,
            empty.at[slot].set(False) & ~exhausted,
            jnp.minimum(errors, _squared_distances_to(center, x)),
        )

    errors = rows.mask(jnp.sum((x - centers[labels]) ** 2, axis=1), weights)
    first = *axes.varying_like((centers, empty), errors, axis), errors
    return lax.while_loop(lambda carry: carry[1].any(), place, first)[0]


def _squared_distances_to(center: Array, x: Array) -> Array:
    return jnp.sum((x - center[None]) ** 2, axis=1)
