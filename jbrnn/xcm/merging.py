"""Crossover of two solutions: pool their centres, and merge them back to k by Ward's method."""

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees
from jbrnn.xcm.points import Points, packed_argmin, squared_distances


def crossover(first: Array, second: Array, points: Points) -> Array:
    """Centres that follow whichever solution does better in each region."""
    pooled = jnp.concatenate([first, second])
    stats = points.with_stats(lambda stats_of: stats_of(pooled))
    return merge(pooled + stats.shifts, stats.sizes, len(first), points.needs_exact)


def merge(centers: Array, sizes: Array, k: int, exact: Array | None = None) -> Array:
    """Ward's method down to k clusters, many pairs at a time.

    Merging clusters of sizes a and b raises the inertia by a b / (a + b) times their squared
    distance. A round merges the cheapest pairs of mutual nearest neighbours, up to half of the
    remaining merges, so there are about log k rounds.
    """
    index = jnp.arange(len(centers), dtype=jnp.int32)

    def merge_round(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        centers, sizes = carry
        active = sizes > 0
        distances = squared_distances(centers, centers, exact=exact)
        costs = distances / (1 / sizes[:, None] + 1 / sizes[None])
        allowed = active[:, None] & active[None] & (index[:, None] != index[None])
        partner, cost = packed_argmin(jnp.where(allowed, costs, jnp.inf))
        mutual = active & (partner[partner] == index) & (index < partner)
        # Rounding can leave no mutual pair. The cheapest pair is then merged.
        mutual = jnp.where(mutual.any(), mutual, index == lax.argmin(cost, 0, jnp.int32))
        ranks = _ranks(jnp.where(mutual, cost, jnp.inf))
        absorbs = mutual & (2 * ranks < active.sum(dtype=jnp.int32) - k)
        added = jnp.where(absorbs, sizes[partner], 0)
        fraction = jnp.where(absorbs, added / (sizes + added), 0)
        absorbed = jnp.zeros_like(absorbs).at[partner].max(absorbs)
        centers += fraction[:, None] * (centers[partner] - centers)
        return centers, jnp.where(absorbed, 0, sizes + added)

    def too_many(carry: tuple[Array, Array]) -> Array:
        return (jnp.count_nonzero(carry[1] > 0) > k) & jnp.isfinite(carry[0]).all()

    centers, sizes = trees.loop(too_many, merge_round, (centers, sizes))
    return centers[jnp.argsort(sizes == 0)[:k]]


def _ranks(values: Array) -> Array:
    """Each value's rank in a stable sort. For so few, counting is quicker than sorting."""
    others, own = values[:, None], values[None]
    earlier = jnp.triu(others == own, 1)
    return jnp.sum((others < own) | earlier, axis=0, dtype=jnp.int32)
