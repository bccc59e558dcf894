"""The split-merge search: one solution, in which many centres move each round.

A round takes the centres that would be missed least, and uses each to split a cluster that gains
more than that. Its time and memory grow as n k, where the genetic search's grow as k squared.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, rows, trees
from jbrnn.xcm import continuation, lloyd, metrics, seeding, sums
from jbrnn.xcm.lloyd import Solution
from jbrnn.xcm.metrics import Sphere
from jbrnn.xcm.points import ClusterStats, Neighbors, needs_exact, sizes_and_means
from jbrnn.xcm.problem import IMPROVEMENT, Problem, Rounds, Search
from jbrnn.xcm.result import History
from jbrnn.xcm.scaled import ScaledPoints

_SPLIT_STEPS = 2  # Of 2-means within each cluster.
_LLOYD_STEPS = 2  # After each round's moves.
_FIRST_DISCOUNT = 0.6  # At first, a move is made if it gains this share of its cost.
_CAUTION = 1.0
_NEEDED = 0.3
_MOST_MOVED = 4  # One centre in so many.


def start(keys: Array, problem: Problem, fine: ScaledPoints, coarse: ScaledPoints) -> Search:
    """The population is the best solution so far, and then the one that the search is at."""
    seeds, variance = seeding.in_batches(keys[0], coarse.halved(), problem.k)
    seeds = seeds if problem.initial_centers is None else problem.initial_centers
    points = fine.replace(needs_exact=needs_exact(seeds.shape[1], variance, in_half=True)).halved()
    population = Solution(jnp.stack([seeds, seeds]), jnp.full(2, jnp.inf, seeds.dtype))
    return Search(keys[1], points, variance, None, Rounds.first(population))


def step(key: Array, problem: Problem, points: ScaledPoints, rounds: Rounds) -> Rounds:
    """A round. Bold moves get out of shallow minima, and each round that fails is more careful."""
    best, current = (trees.take(rounds.population, i) for i in (0, 1))
    sphere, dtype = problem.scaler.sphere, best.inertia.dtype
    caution = rounds.stalled.astype(dtype) / jnp.asarray(problem.options.patience).astype(dtype)
    discount = _FIRST_DISCOUNT + (1 - _FIRST_DISCOUNT) * jnp.minimum(_CAUTION * caution, 1)
    moved, inertia = relocate(key, current.centers, points, sphere, discount)
    found = lloyd.descend(moved, points, sphere, 0, _LLOYD_STEPS)
    improved = found.inertia < (1 - IMPROVEMENT) * best.inertia
    for each in (Solution(current.centers, inertia), found):
        best = trees.where(each.inertia < best.inertia, each, best)
    population = jax.tree.map(lambda *a: jnp.stack(a), best, found)
    return rounds._replace(
        population=population, stalled=rounds.stalled + (~improved).astype(jnp.int32)
    )


def finish(problem: Problem, search: Search) -> tuple[Array, History]:
    """Smooths the best solution, which lets rows change sides that Lloyd's steps hold back."""
    best, options, sphere = (
        trees.take(search.rounds.population, 0),
        problem.options,
        problem.scaler.sphere,
    )
    smoothed, history = continuation.solve(best.centers, search.points, options, sphere)
    if not options.stages:
        return best.centers, history
    found = lloyd.descend(
        smoothed, search.points, sphere, lloyd.SEARCH_TOLERANCE, options.iterations
    )
    return jnp.where(found.inertia < best.inertia, found.centers, best.centers), history


def relocate(
    key: Array, centers: Array, points: ScaledPoints, sphere: Sphere | None, discount: Array
) -> tuple[Array, Array]:
    """The centres after a round's moves, and the inertia before them.

    The cheapest centre goes to the best split, the next to the next, and so on while the gain is
    more than `discount` times the cost. The other centres move to their means.
    """
    k, near = len(centers), points.nearest(centers, 2)
    sizes, means, halves, gains = _splits(key, centers, points, near, sphere)
    costs, most = _removal_costs(points, near, sizes), max(1, k // _MOST_MOVED)

    def matched(costs: Array, gains: Array) -> tuple[Array, Array, Array]:
        (least, removed), (largest, split) = lax.top_k(-costs, most), lax.top_k(gains, most)
        return removed, split, largest > -discount * least

    removed, _, moves = matched(costs, gains)
    ranks = (
        jnp.full_like(removed, k, shape=k)
        .at[removed]
        .set(jnp.where(moves, lax.iota(jnp.int32, most), k))
    )
    free = (ranks < k) & ~_needed(points, near, sizes, ranks)
    removed, split, moves = matched(jnp.where(free, costs, jnp.inf), jnp.where(free, 0, gains))
    for places, half in zip((removed, split), halves, strict=True):
        means = means.at[jnp.where(moves, places, k)].set(half[split], mode="drop")
    return means, rows.count(points.weights * near.squares[0], points.axis)


def _splits(
    key: Array, centers: Array, points: ScaledPoints, near: Neighbors, sphere: Sphere | None
) -> tuple[Array, Array, Array, Array]:
    """Each cluster's size and mean, the means of its two halves (2, k, d), and what that gains."""
    (k, d), weights, labels = centers.shape, points.weights, near.labels[0]
    # Weights with so heavy a tail pick out a row or two of each cluster, which a cut first faces.
    draws = jax.random.uniform(key, weights.shape, weights.dtype, 1e-6, 1)
    _, drawn = sizes_and_means(points.sums([weights * near.squares[0] / draws**2], [labels], k))

    def cut(_: int, halves: Array) -> Array:
        one, other = jnp.split(sizes_and_means(halves)[1], 2)
        middle = jnp.sum((other - one) * (other + one), axis=1) / 2
        sides = points.dots(other - one, labels) > middle[labels]
        return points.sums([weights], [labels + k * sides.astype(jnp.int32)], 2 * k)

    first = jnp.column_stack(
        [jnp.ones(2 * k, centers.dtype), jnp.vstack([drawn, 2 * centers - drawn])]
    )
    halves = lax.fori_loop(0, _SPLIT_STEPS, cut, first)
    whole = ClusterStats.of(centers, halves[:k] + halves[k:], jnp.zeros(()))
    means = metrics.project(centers + whole.shifts, sphere)
    twice = jnp.vstack([means, means])
    sizes, shifts, _ = ClusterStats.of(twice, halves, jnp.zeros(())).on(sphere, twice)
    gains = jnp.sum((sizes[:, None] * shifts**2).reshape(2, k, d), axis=(0, 2))
    return whole.sizes, means, (twice + shifts).reshape(2, k, d), gains


def _removal_costs(points: ScaledPoints, near: Neighbors, sizes: Array) -> Array:
    """How far the inertia would rise without each centre, whose rows go to their next nearest.

    Those centres then move to meet them. If all go to one, this is Ward's cost of that merger.
    """
    own, other = (sizes[labels] for labels in near.labels)
    rises = (near.squares[1] - near.squares[0]) * other / jnp.where(own > 0, own + other, 1)
    return _totals(points, rises, near.labels[0], len(sizes))


def _needed(points: ScaledPoints, near: Neighbors, sizes: Array, ranks: Array) -> Array:
    """Of two centres to be removed that each cost little only thanks to the other, the later."""
    (own, other), k = near.labels, len(sizes)
    both = (ranks[own] < k) & (ranks[other] < k) & (sizes[own] > 0)
    later = jnp.where(ranks[own] > ranks[other], own, other)
    return _totals(points, jnp.where(both, 1 / sizes[own], 0), later, k) > _NEEDED


def _totals(points: ScaledPoints, values: Array, labels: Array, k: int) -> Array:
    return axes.add(sums.by_label(values[:, None], points.weights, labels, k)[:, 1], points.axis)
