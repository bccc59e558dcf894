"""k-means++ seeding, in k passes or in a few, and the reseeding of empty clusters."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, rows
from jbrnn.xcm.points import Points, pass_size
from jbrnn.xcm.scaled import ScaledPoints

_BATCHES = 8


def kmeans_plusplus(key: Array, points: Points, k: int) -> tuple[Array, Array]:
    """Draws k rows, each in proportion to its squared error so far (Arthur and Vassilvitskii).

    Returns:
        The centres (k, d), and the mean squared error that they leave.
    """
    x, weights, _, axis = points

    def place(errors: Array, quantile: Array) -> tuple[Array, Array]:
        center = rows.at_quantiles(x, weights * errors, quantile, axis)[0]
        return jnp.minimum(errors, _squared_distances_to(center, x)), center

    quantiles = jax.random.uniform(key, (k, 1), x.dtype)
    first = rows.at_quantiles(x, weights, quantiles[0], axis)
    errors, rest = lax.scan(place, _squared_distances_to(first[0], x), quantiles[1:])
    variance = rows.count(weights * errors, axis) / rows.count(weights, axis)
    return jnp.concatenate([first, rest]), variance


def in_batches(key: Array, points: ScaledPoints, k: int) -> tuple[Array, Array]:
    """Runs `kmeans_plusplus` in a few passes, each of which draws many rows by the same errors."""
    x, weights, _, axis = points.data
    size = -(-k // _BATCHES)
    batches = -(-k // size)

    def place(errors: Array, levels: Array) -> tuple[Array, Array]:
        mass = jnp.where(jnp.isinf(errors), weights, weights * errors)
        centers = points.scaler.transform(rows.at_quantiles(x, mass, levels, axis))
        # The errors are by differences, or rounding would draw rows that already have a centre.
        (labels,), _ = points.nearest(centers, 1)
        return jnp.minimum(errors, points.squares_to(centers, labels)), centers

    # With one draw from each stratum, no row is drawn twice unless it has that much of the error.
    strata = jnp.arange(size, dtype=weights.dtype)[None]
    levels = (strata + jax.random.uniform(key, (batches, 1), weights.dtype)) / size
    errors, centers = lax.scan(place, jnp.full_like(weights, jnp.inf), levels)
    variance = rows.count(weights * errors, axis) / rows.count(weights, axis)
    return centers.reshape(batches * size, -1)[:k], variance


def reseed_empty(
    centers: Array, empty: Array, points: Points, labels: Array, read: Callable[[Array], Array]
) -> Array:
    """Moves each empty centre to the row with the largest error, while any row has one.

    Args:
        centers: The centres, (k, d).
        empty: Which of them to move, (k,).
        points, labels: The rows, and each one's centre.
        read: Converts the rows to the centres' units.
    """
    x, weights, _, axis = points

    def squares_to(center_of: Callable[[Array], Array]) -> Array:
        """Returns each row's squared distance from `center_of(its label)`."""

        def per_chunk(part: tuple[Array, Array]) -> Array:
            values, part_labels = part
            return jnp.sum((read(values) - center_of(part_labels)) ** 2, axis=1)

        return rows.mask(rows.each(per_chunk, (x, labels), chunk=pass_size(x)), weights)

    def place(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centers, empty, errors = carry
        is_exhausted = rows.every(errors == 0, axis)
        slot = jnp.argmax(empty)
        center = read(rows.at_largest(x, errors, axis)[None])
        centers = jnp.where(is_exhausted, centers, centers.at[slot].set(center[0]))
        empty = empty.at[slot].set(False) & ~is_exhausted
        return centers, empty, jnp.minimum(errors, squares_to(lambda _: center))

    def reseeded() -> Array:
        errors = squares_to(lambda part_labels: centers[part_labels])
        return lax.while_loop(lambda carry: carry[1].any(), place, (centers, empty, errors))[0]

    centers, empty = axes.varying_like((centers, empty), (centers, points, labels), axis)
    return lax.cond(empty.any(), reseeded, lambda: centers)


def _squared_distances_to(center: Array, x: Array) -> Array:
    return jnp.sum((x - center[None]) ** 2, axis=1)
