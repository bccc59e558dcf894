"""Sketches (coresets): a few weighted points, so that the search's cost does not grow with n."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import rows
from jbrnn.xcm import metrics
from jbrnn.xcm.points import Points, means
from jbrnn.xcm.scaled import ScaledPoints
from jbrnn.xcm.scaling import Scaler

_MAX_TREE_DIMENSION = 3  # In more dimensions, a cell is about as wide as a cluster.


def fine(key: Array, points: ScaledPoints, k: int, per_center: int) -> ScaledPoints:
    """Enough to tell close minima apart."""
    return _sketch(
        key, points, cells=max(4096, min(128, per_center) * k), draws=max(32768, per_center * k)
    )


def coarse(key: Array, points: ScaledPoints, k: int) -> ScaledPoints:
    """Enough to place the centres roughly."""
    return _sketch(key, points, cells=max(256, 8 * k), draws=max(512, 32 * k))


def _sketch(key: Array, points: ScaledPoints, cells: int, draws: int) -> ScaledPoints:
    """Points that are few enough are kept as they are. Every shard gets the whole sketch."""
    n, d, depth = points.data.length, points.data.x.shape[1], (cells - 1).bit_length()
    if d <= _MAX_TREE_DIMENSION and n > 2**depth:
        found = kd_cells(points.whole(), depth)
        return ScaledPoints(data=found, scaler=Scaler.identity(found.x))
    if d > _MAX_TREE_DIMENSION and n > draws:
        return importance_sample(key, points, draws)
    data = points.data
    if data.axis is not None:  # One exchange has one dtype.
        data = rows.gather(data._replace(x=metrics.read(data.x, data.weights.dtype)))
    return ScaledPoints(data=data, scaler=points.scaler)


def kd_cells(points: Points, depth: int) -> Points:
    """The means and weights of a k-d tree's 2^depth cells, each split at its widest axis's mean.

    Centres have the same inertia on the cells as on the points, less a constant, except for the
    cells that a boundary cuts. Empty cells have weight 0.
    """
    (x, weights, _, _), count = points, 2**depth
    axes = jnp.arange(x.shape[1], dtype=jnp.int32)

    def halve(_: Array, cells: Array) -> Array:
        moments = means(points._replace(x=jnp.hstack([x, x**2])), cells, count)[1]
        mean, square = jnp.split(moments, 2, axis=1)
        widest = lax.argmax(square - mean**2, 1, jnp.int32)
        thresholds = jnp.where(axes[None] == widest[:, None], mean, jnp.inf)
        return 2 * cells + (x > thresholds[cells]).any(axis=1).astype(jnp.int32)

    cells = lax.fori_loop(0, depth, halve, jnp.zeros_like(weights, jnp.int32))
    sizes, centers = means(points, cells, count)
    return Points(centers, sizes)


def importance_sample(key: Array, points: ScaledPoints, size: int) -> ScaledPoints:
    """Draws rows, half by weight and half by squared distance from the origin.

    The second half finds small, far clusters. The new weights are inverse probability weights.
    """
    x, weights, _, axis = points.data
    squares = points.each(lambda x: jnp.sum(x**2, axis=1))
    mean_square = rows.count(weights * squares, axis) / rows.count(weights, axis)
    scores = 1 + squares / jnp.where(mean_square > 0, mean_square, 1)
    strata = jnp.arange(size, dtype=weights.dtype) + jax.random.uniform(key, (size,), weights.dtype)
    drawn, drawn_scores = (
        rows.at_quantiles(a, weights * scores, strata / size, axis) for a in (x, scores)
    )
    data = Points(drawn, rows.count(weights * scores, axis) / (size * drawn_scores))
    return ScaledPoints(data=data, scaler=points.scaler)
