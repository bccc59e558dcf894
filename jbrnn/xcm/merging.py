"""Merges centres down to k by Ward's method, many pairs at a time.

Merging clusters of sizes a and b raises the inertia by a b / (a + b) times their squared distance.
A round merges the cheapest pairs of mutual nearest neighbours, about half of the remaining merges,
so there are about log k rounds.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import rows, trees
from jbrnn.xcm.points import Points, chunk_size, packed_argmin, squared_distances

_NEIGHBORS = 8
_NEAR_TIE = 1.1


class _Graph(NamedTuple):
    """Centres with their sizes, the edges between those that may merge, and whether to go on."""

    centers: Array
    sizes: Array
    sources: Array
    targets: Array
    goes_on: Array


def crossover(first: Array, second: Array, points: Points) -> Array:
    """Returns centres that follow whichever of two solutions does better in each region."""
    pooled = jnp.concatenate([first, second])
    stats = points.stats(pooled)
    return merge(pooled + stats.shifts, stats.sizes, len(first), points.needs_exact)


def merge(centers: Array, sizes: Array, k: int, exact: Array | None = None) -> Array:
    """Merges centres (m, d) of these sizes into k. Any two may merge, which takes m^2 distances."""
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
        centers, sizes, _ = _absorb(centers, sizes, partner, absorbs)
        return centers, sizes

    def has_too_many(carry: tuple[Array, Array]) -> Array:
        centers, sizes = carry
        return (jnp.count_nonzero(sizes > 0) > k) & jnp.isfinite(centers).all()

    centers, sizes = trees.loop(has_too_many, merge_round, (centers, sizes))
    return centers[jnp.argsort(sizes == 0)[:k]]


def merge_neighbors(centers: Array, sizes: Array, k: int, exact: Array | None = None) -> Array:
    """Merges centres (m, d) of these sizes into k, without holding m^2 distances.

    Only near centres may merge, and what they become. If no such pair is left, the largest k
    centres are kept.
    """
    count = len(centers)
    index = jnp.arange(count, dtype=jnp.int32)

    def merge_round(graph: _Graph) -> _Graph:
        centers, sizes, sources, targets, _ = graph
        distances = jnp.sum((centers[sources] - centers[targets]) ** 2, axis=1)
        costs = distances / (1 / sizes[sources] + 1 / sizes[targets])
        allowed = (sources != targets) & (sizes[sources] > 0) & (sizes[targets] > 0)
        costs = jnp.where(allowed, costs, jnp.inf)

        # Each edge counts for both of its ends, and each centre's partner is its cheapest.
        ends = jnp.concatenate([sources, targets])
        others = jnp.concatenate([targets, sources])
        costs = jnp.concatenate([costs, costs])
        cost = jnp.full_like(sizes, jnp.inf).at[ends].min(costs)
        offers = jnp.where(costs == cost[ends], others, count - 1)
        partner = jnp.full_like(ends, count - 1, shape=count).at[ends].min(offers)
        mutual = (partner[partner] == index) & (index < partner) & jnp.isfinite(cost)

        # A pair waits while enough cheaper merges are only held up by their partners. Those take
        # between one and two centres each. Near ties need not wait, which saves the last rounds.
        excess = jnp.sum(sizes > 0, dtype=jnp.int32) - k
        ranked = jnp.sort(cost)
        absorbs = mutual & (cost <= jnp.minimum(_NEAR_TIE * ranked[excess], ranked[2 * excess - 1]))
        absorbs &= jnp.cumsum(absorbs, dtype=jnp.int32) <= excess
        centers, sizes, absorbed = _absorb(centers, sizes, partner, absorbs)
        successor = jnp.where(absorbed, partner, index)
        merges = absorbs.sum(dtype=jnp.int32)
        goes_on = (merges > 0) & (merges < excess)
        return _Graph(centers, sizes, successor[sources], successor[targets], goes_on)

    neighbors = _nearest_centers(centers, sizes, min(count, 1 + _NEIGHBORS), exact)
    sources = jnp.repeat(index, neighbors.shape[1])
    first = _Graph(centers, sizes, sources, neighbors.ravel(), jnp.bool_(True))
    merged = trees.loop(lambda graph: graph.goes_on, merge_round, first)
    return merged.centers[jnp.argsort(-merged.sizes)[:k]]


def _nearest_centers(centers: Array, sizes: Array, count: int, exact: Array | None) -> Array:
    """Returns each centre's `count` nearest among those that have rows, (m, count)."""

    def take_nearest(squares: Array, rank: None) -> tuple[Array, Array]:
        labels, _ = packed_argmin(squares)
        is_taken = lax.broadcasted_iota(jnp.int32, squares.shape, 0) == labels[None]
        return jnp.where(is_taken, jnp.inf, squares), labels

    def per_chunk(some: Array) -> Array:
        squares = squared_distances(centers, some, exact=exact)
        squares = jnp.where(sizes[:, None] > 0, squares, jnp.inf)
        # Unlike `packed_least`, a loop compiles one reduction for all of them.
        _, labels = lax.scan(take_nearest, squares, length=count)
        return labels.T

    return rows.each(per_chunk, centers, chunk=chunk_size(centers))


def _absorb(
    centers: Array, sizes: Array, partner: Array, absorbs: Array
) -> tuple[Array, Array, Array]:
    """Lets some centres absorb their partners. Returns the centres, sizes and who was absorbed."""
    added = jnp.where(absorbs, sizes[partner], 0)
    fraction = jnp.where(absorbs, added / (sizes + added), 0)
    absorbed = jnp.zeros_like(absorbs).at[partner].max(absorbs)
    centers += fraction[:, None] * (centers[partner] - centers)
    return centers, jnp.where(absorbed, 0, sizes + added), absorbed


def _ranks(values: Array) -> Array:
    """Returns each value's rank in a stable sort. For so few, counting is quicker than sorting."""
    others = values[:, None]
    is_earlier_tie = jnp.triu(others == values[None], 1)
    return jnp.sum((others < values[None]) | is_earlier_tie, axis=0, dtype=jnp.int32)
