"""Merges centres down to k by Ward's method, many pairs at a time.

Merging clusters of sizes a and b raises the inertia by a b / (a + b) times their squared distance.
A round merges the cheapest pairs of mutual nearest neighbours, about half of the remaining merges,
so there are about log k rounds.
"""

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import rows, trees
from jbrnn.xcm.points import Points, chunk_size, packed_argmin, packed_least, squared_distances

_NEIGHBORS = 8
_NEAR_TIE = 1.1
_Graph = tuple[Array, Array, tuple[Array, Array], Array]  # With whether to go on.


def crossover(first: Array, second: Array, points: Points) -> Array:
    """Centres that follow whichever solution does better in each region."""
    pooled = jnp.concatenate([first, second])
    stats = points.with_stats(lambda stats_of: stats_of(pooled))
    return merge(pooled + stats.shifts, stats.sizes, len(first), points.needs_exact)


def merge(centers: Array, sizes: Array, k: int, exact: Array | None = None) -> Array:
    """Any two may merge, which takes k squared distances."""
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
        return _absorbed(centers, sizes, partner, absorbs)[:2]

    def too_many(carry: tuple[Array, Array]) -> Array:
        return (jnp.count_nonzero(carry[1] > 0) > k) & jnp.isfinite(carry[0]).all()

    centers, sizes = trees.loop(too_many, merge_round, (centers, sizes))
    return centers[jnp.argsort(sizes == 0)[:k]]


def merge_neighbors(centers: Array, sizes: Array, k: int, exact: Array | None = None) -> Array:
    """Only near centres may merge, and what they become. If none is left, the largest k are kept.

    Finding them is a pass over as many rows as there are centres, and no k x k array is held.
    """
    count, index = len(centers), jnp.arange(len(centers), dtype=jnp.int32)

    def merge_round(carry: _Graph) -> _Graph:
        centers, sizes, (a, b), _ = carry
        costs = jnp.sum((centers[a] - centers[b]) ** 2, axis=1) / (1 / sizes[a] + 1 / sizes[b])
        costs = jnp.where((a != b) & (sizes[a] > 0) & (sizes[b] > 0), costs, jnp.inf)
        ends, others, costs = (jnp.concatenate(both) for both in ((a, b), (b, a), (costs, costs)))
        cost = jnp.full_like(sizes, jnp.inf).at[ends].min(costs)
        offers = jnp.where(costs == cost[ends], others, count - 1)
        partner = jnp.full_like(ends, count - 1, shape=count).at[ends].min(offers)
        mutual = (partner[partner] == index) & (index < partner) & jnp.isfinite(cost)
        excess = jnp.sum(sizes > 0, dtype=jnp.int32) - k
        # A pair waits while enough cheaper merges are only held up by their partners. Those take
        # between one and two centres each. Near ties need not wait, which saves the last rounds.
        ranked = jnp.sort(cost)
        absorbs = mutual & (cost <= jnp.minimum(_NEAR_TIE * ranked[excess], ranked[2 * excess - 1]))
        absorbs &= jnp.cumsum(absorbs, dtype=jnp.int32) <= excess
        centers, sizes, absorbed = _absorbed(centers, sizes, partner, absorbs)
        into, merged = jnp.where(absorbed, partner, index), absorbs.sum(dtype=jnp.int32)
        return centers, sizes, (into[a], into[b]), (merged > 0) & (merged < excess)

    def nearest(some: Array) -> Array:
        squares = jnp.where(
            sizes[:, None] > 0, squared_distances(centers, some, exact=exact), jnp.inf
        )
        return jnp.column_stack(packed_least(squares, min(count, 1 + _NEIGHBORS)).labels)

    near = rows.each(nearest, centers, chunk=chunk_size(centers))
    pairs = jnp.repeat(index, near.shape[1]), near.ravel()
    first = centers, sizes, pairs, jnp.bool_(True)
    centers, sizes, *_ = trees.loop(lambda carry: carry[-1], merge_round, first)
    return centers[jnp.argsort(-sizes)[:k]]


def _absorbed(
    centers: Array, sizes: Array, partner: Array, absorbs: Array
) -> tuple[Array, Array, Array]:
    """The centres and sizes after some have absorbed their partners, and which were absorbed."""
    added = jnp.where(absorbs, sizes[partner], 0)
    fraction = jnp.where(absorbs, added / (sizes + added), 0)
    absorbed = jnp.zeros_like(absorbs).at[partner].max(absorbs)
    centers += fraction[:, None] * (centers[partner] - centers)
    return centers, jnp.where(absorbed, 0, sizes + added), absorbed


def _ranks(values: Array) -> Array:
    """Each value's rank in a stable sort. For so few, counting is quicker than sorting."""
    others, own = values[:, None], values[None]
    earlier = jnp.triu(others == own, 1)
    return jnp.sum((others < own) | earlier, axis=0, dtype=jnp.int32)
