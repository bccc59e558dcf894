"""Lloyd's statistics without the distances of rows whose label cannot have changed (Hamerly, 2010).

Each row keeps a lower bound on its distance from every centre but its own, which falls by as much
as those centres move. A few move far more than the rest, so their distances are taken afresh. A row
whose own centre is nearer than the bound keeps its label.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import rows
from jbrnn.runtime import device
from jbrnn.xcm.points import ClusterStats, Points, chunk_size
from jbrnn.xcm.scaled import ScaledPoints

# In the first steps the centres move so far that most bounds fail, and keeping them is a loss.
FIRST_STEP = 6
_FRESH = 8  # One centre in so many.


class Bounds(NamedTuple):
    centers: Array  # Those that the bounds are for.
    labels: Array
    lower: Array

    @classmethod
    def none(cls, centers: Array, weights: Array) -> "Bounds":
        return cls(centers, jnp.zeros_like(weights, jnp.int32), jnp.zeros_like(weights))


def pays(data: Points, k: int) -> bool:
    """A GPU finds all distances about as fast as it reads the rows, and a stream must read them."""
    return device.on_cpu() and data.axis is None and k >= 256 and data.length * k >= 2**24


def cluster_stats(
    points: ScaledPoints, centers: Array, bounds: Bounds
) -> tuple[ClusterStats, Bounds]:
    def search(at: Array) -> tuple[Array, Array, Array]:
        some = points.replace(x=points.data.x[at], weights=points.weights[at])
        labels, _, second = some.nearest_two(centers)
        return labels, some.own_squares(centers, labels), jnp.sqrt(second)

    moves = jnp.linalg.norm(centers - bounds.centers, axis=1)
    largest, movers = lax.top_k(moves, max(2, len(centers) // _FRESH))
    nearest, first, second = points.nearest_two(centers[movers])
    fresh = jnp.sqrt(jnp.where(movers[nearest] == bounds.labels, second, first))
    lower = jnp.minimum(bounds.lower - largest[-1], fresh)
    squares = points.own_squares(centers, bounds.labels)
    doubtful = (jnp.sqrt(squares) >= lower) & (points.weights > 0)
    known, block = (bounds.labels, squares, lower), min(2048, chunk_size(centers))
    labels, squares, lower = rows.redone(known, doubtful, search, block)
    by_label = points.sums([points.weights], [labels], len(centers))
    stats = ClusterStats.of(centers, by_label, jnp.sum(points.weights * squares))
    return stats, Bounds(centers, labels, lower)
