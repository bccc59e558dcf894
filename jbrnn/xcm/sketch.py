"""Sketches (coresets): a few weighted points, so that the search's cost does not grow with n."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, numerics, rows
from jbrnn.xcm import metrics
from jbrnn.xcm.points import Points, means
from jbrnn.xcm.scaled import ScaledPoints
from jbrnn.xcm.scaling import Scaler

_MAX_TREE_DIMENSION = 3  # In more dimensions, a cell is about as wide as a cluster.
_MOST_DRAWS = 16  # Of one row.
_CUTS = 3  # Each lowers the total that the next one is measured against.


def fine(key: Array, points: ScaledPoints, k: int, per_center: int) -> ScaledPoints:
    """Returns a sketch that is large enough to tell close minima apart."""
    cells = max(4096, min(128, per_center) * k)
    return _sketch(key, points, cells, fine_draws(k, per_center))


def coarse(key: Array, points: ScaledPoints, k: int) -> ScaledPoints:
    """Returns a sketch that is large enough to place the centres roughly."""
    return _sketch(key, points, cells=max(256, 8 * k), draws=max(512, 32 * k))


def fine_draws(k: int, per_center: int) -> int:
    """Returns how many rows the fine sketch has where it is a sample."""
    return max(32768, per_center * k)


def is_sample(n: int, d: int, draws: int) -> bool:
    """Returns whether the sketch of n x d values is a sample, and neither cells nor all rows."""
    return d > _MAX_TREE_DIMENSION and n > draws


def kd_cells(points: Points, depth: int) -> Points:
    """Returns the means and weights of a k-d tree's 2^depth cells.

    Each cell is split at the mean of its widest axis. Centres have the same inertia on the cells
    as on the points, less a constant, except for the cells that a boundary cuts. Empty cells have
    weight 0.
    """
    x = points.x
    count = 2**depth
    columns = jnp.arange(x.shape[1], dtype=jnp.int32)

    def halve(_: Array, cells: Array) -> Array:
        _, moments = means(points._replace(x=jnp.hstack([x, x**2])), cells, count)
        mean, square = jnp.split(moments, 2, axis=1)
        widest = lax.argmax(square - mean**2, 1, jnp.int32)
        thresholds = jnp.where(columns[None] == widest[:, None], mean, jnp.inf)
        return 2 * cells + (x > thresholds[cells]).any(axis=1).astype(jnp.int32)

    cells = lax.fori_loop(0, depth, halve, jnp.zeros_like(points.weights, jnp.int32))
    sizes, centers = means(points, cells, count)
    return Points(centers, sizes)


def importance_scores(points: ScaledPoints, size: int) -> Array:
    """Returns what multiplies each row's weight in `size` draws, (n,).

    For an ordinary row it is 1 plus its squared distance from the origin over the mean of those.
    So rows come half by weight and half by distance, and the second half finds small, far clusters.
    A wild row, or one of vast weight, would take nearly all draws of a half. Its part in that half
    is therefore cut down to a few draws.
    """
    weights = points.weights[:, None]
    squares = points.each(lambda x: jnp.sum(x**2, axis=1))
    halves = jnp.stack([jnp.ones_like(squares), squares], axis=1)

    def totals(halves: Array) -> Array:
        return axes.add(jnp.sum(weights * halves, axis=0, keepdims=True), points.axis)

    for _ in range(_CUTS):
        most_mass = _MOST_DRAWS * totals(halves) / size
        halves = jnp.where(weights * halves > most_mass, most_mass / weights, halves)
    masses = totals(halves)
    return jnp.sum(halves * masses[:, :1] / numerics.positive_or_one(masses), axis=1)


def importance_sample(key: Array, points: ScaledPoints, size: int) -> ScaledPoints:
    """Draws `size` rows by their importance scores, and gives them inverse probability weights."""
    x, weights, _, axis = points.data
    scores = importance_scores(points, size)
    mass = weights * scores
    strata = jnp.arange(size, dtype=weights.dtype) + jax.random.uniform(key, (size,), weights.dtype)
    drawn = rows.at_quantiles(x, mass, strata / size, axis)
    drawn_scores = rows.at_quantiles(scores, mass, strata / size, axis)
    data = Points(drawn, rows.count(mass, axis) / (size * drawn_scores))
    return ScaledPoints(data=data, scaler=points.scaler)


def _sketch(key: Array, points: ScaledPoints, cells: int, draws: int) -> ScaledPoints:
    """Returns cells or a sample, or the points if they are few. Every shard gets all of it."""
    data = points.data
    d = data.x.shape[1]
    depth = (cells - 1).bit_length()
    if d <= _MAX_TREE_DIMENSION and data.length > 2**depth:
        leaves = kd_cells(points.whole(), depth)
        return ScaledPoints(data=leaves, scaler=Scaler.identity(leaves.x))
    if is_sample(data.length, d, draws):
        return importance_sample(key, points, draws)
    if data.axis is not None:  # One exchange has one dtype.
        data = rows.gather(data._replace(x=metrics.read(data.x, data.weights.dtype)))
    return ScaledPoints(data=data, scaler=points.scaler)
