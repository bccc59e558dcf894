"""Crossing two solutions: pool their centres, and merge back to k where it costs least."""

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees
from jbrnn.xcm.points import Points, lowest, squared_distances, tally


def cross(first: Array, second: Array, points: Points) -> Array:
    """Centres that take after whichever solution does better in each region."""
    pooled = jnp.concatenate([first, second])
    found = tally(pooled, points)
    return merge(pooled + found.shifts, found.sizes, len(first), points.delicate)


def merge(centers: Array, sizes: Array, k: int, exact: Array | None = None) -> Array:
    """Ward's method down to k clusters, many pairs at a time.

    Joining clusters of sizes a and b raises the inertia by a b / (a + b) times their squared
    distance. A round joins the cheapest pairs that choose each other, up to half of what is left
    to do, so there are about log k rounds.
    """
    index = jnp.arange(len(centers), dtype=jnp.int32)

    def join(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        centers, sizes = carry
        alive = sizes > 0
        distances = squared_distances(centers, centers, exact=exact)
        costs = distances / (1 / sizes[:, None] + 1 / sizes[None])
        allowed = alive[:, None] & alive[None] & (index[:, None] != index[None])
        partner, cost = lowest(jnp.where(allowed, costs, jnp.inf))
        mutual = alive & (partner[partner] == index) & (index < partner)
        # Rounding can leave no choice mutual, and then the cheapest will do.
        mutual = jnp.where(mutual.any(), mutual, index == lax.argmin(cost, 0, jnp.int32))
        ranks = _ranks(jnp.where(mutual, cost, jnp.inf))
        keeps = mutual & (2 * ranks < alive.sum(dtype=jnp.int32) - k)
        added = jnp.where(keeps, sizes[partner], 0)
        share = jnp.where(keeps, added / (sizes + added), 0)
        gone = jnp.zeros_like(keeps).at[partner].max(keeps)
        centers += share[:, None] * (centers[partner] - centers)
        return centers, jnp.where(gone, 0, sizes + added)

    def too_many(carry: tuple[Array, Array]) -> Array:
        return (jnp.count_nonzero(carry[1] > 0) > k) & jnp.isfinite(carry[0]).all()

    centers, sizes = trees.loop(too_many, join, (centers, sizes))
    return centers[jnp.argsort(sizes == 0)[:k]]


def _ranks(values: Array) -> Array:
    """Each value's place in a stable sort. For so few, counting is quicker than sorting."""
    others, own = values[:, None], values[None]
    earlier = jnp.triu(others == own, 1)
    return jnp.sum((others < own) | earlier, axis=0, dtype=jnp.int32)
