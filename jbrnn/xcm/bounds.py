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
_FRESH = 8  # The distances of one centre in so many are taken afresh.


class Bounds(NamedTuple):
    """Centres (k, d), each row's label (n,), and its least distance from any other centre (n,)."""

    centers: Array
    labels: Array
    lower: Array

    @classmethod
    def none(cls, centers: Array, weights: Array) -> "Bounds":
        """Returns bounds of 0, with which every row is searched."""
        return cls(centers, jnp.zeros_like(weights, jnp.int32), jnp.zeros_like(weights))


def pays(data: Points, k: int) -> bool:
    """Returns whether the bounds save time.

    A GPU finds all distances about as fast as it reads the rows, and a stream must read them.
    """
    return device.on_cpu() and data.axis is None and k >= 256 and data.length * k >= 2**24


def cluster_stats(
    points: ScaledPoints, centers: Array, bounds: Bounds
) -> tuple[ClusterStats, Bounds]:
    """Returns the clusters' statistics and their bounds, given the bounds of earlier centres."""

    def search(indices: Array) -> tuple[Array, Array, Array]:
        some = points.replace(x=points.data.x[indices], weights=points.weights[indices])
        labels, _, second = some.nearest_two(centers)
        return labels, some.squares_to(centers, labels), jnp.sqrt(second)

    moves = jnp.linalg.norm(centers - bounds.centers, axis=1)
    largest_moves, movers = lax.top_k(moves, max(2, len(centers) // _FRESH))
    nearest, first, second = points.nearest_two(centers[movers])
    to_movers = jnp.sqrt(jnp.where(movers[nearest] == bounds.labels, second, first))
    lower = jnp.minimum(bounds.lower - largest_moves[-1], to_movers)
    squares = points.squares_to(centers, bounds.labels)
    doubtful = (jnp.sqrt(squares) >= lower) & (points.weights > 0)
    block = min(2048, chunk_size(centers))
    labels, squares, lower = rows.redone((bounds.labels, squares, lower), doubtful, search, block)
    by_label = points.sums([points.weights], [labels], len(centers))
    stats = ClusterStats.of(centers, by_label, jnp.sum(points.weights * squares))
    return stats, Bounds(centers, labels, lower)
