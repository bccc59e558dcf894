"""The split-merge search: one solution, in which many centres move each round.

A round splits every cluster in two, lets the halves settle, and merges neighbours back to k.
Centres leave the regions where merging is cheap for those where splitting gained most. Its time
grows as n k and its memory as k, where the genetic search's grow as k squared.

The population has two members: the best solution so far, and the one that the search is at.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees
from jbrnn.xcm import continuation, lloyd, merging, seeding
from jbrnn.xcm.lloyd import Solution
from jbrnn.xcm.metrics import Sphere
from jbrnn.xcm.options import Options
from jbrnn.xcm.points import sizes_and_means
from jbrnn.xcm.result import History
from jbrnn.xcm.scaled import ScaledPoints
from jbrnn.xcm.state import IMPROVEMENT, Problem, Rounds, Search

_CUTS = 2  # Steps of 2-means within each cluster.
_ROUND_GAIN = 50  # To count, a round must gain this many tolerances, and at least IMPROVEMENT.
_STEPS = 2  # Lloyd's steps with 2 k centres, and then with k.


def start(keys: Array, problem: Problem) -> Search[ScaledPoints]:
    """Seeds the centres by k-means++ on the coarse sketch, unless the caller gave them."""
    fine, coarse = problem.sketches(keys[:2])
    seeds, variance = seeding.in_batches(keys[2], coarse.halved(), problem.k)
    points = fine.replace(needs_exact=problem.needs_exact(variance, in_half=True)).halved()
    if problem.initial_centers is None:
        first = Solution(seeds, jnp.full((), jnp.inf, seeds.dtype))
    else:  # With their inertia, the search cannot end above them.
        first = Solution(problem.initial_centers, points.inertia(problem.initial_centers))
    return Search(keys[3], points, variance, None, first_rounds(first))


def step(key: Array, problem: Problem, search: Search[ScaledPoints]) -> Rounds:
    """Runs a round, which goes on from the last solution even if that was not the best."""
    points = search.points
    sphere = problem.scaler.sphere
    halves = split(key, search.rounds.population.centers[1], points)
    halves = lloyd.descend(halves, points, sphere, 0, _STEPS).centers
    solution = lloyd.descend(merge(halves, points, sphere), points, sphere, 0, _STEPS)
    return after_round(search.rounds, solution, problem.options)


def finish(problem: Problem, search: Search[ScaledPoints]) -> tuple[Array, History]:
    """Smooths the best solution, which lets rows change sides that Lloyd's steps hold back."""
    best = trees.take(search.rounds.population, 0)
    options = problem.options
    sphere = problem.scaler.sphere
    smoothed, history = continuation.solve(best.centers, search.points, options, sphere)
    if not options.stages:
        return best.centers, history
    settled = lloyd.descend(
        smoothed, search.points, sphere, lloyd.SEARCH_TOLERANCE, options.iterations
    )
    return jnp.where(settled.inertia < best.inertia, settled.centers, best.centers), history


def first_rounds(solution: Solution) -> Rounds:
    """Returns the state before any round, where this solution is both the best and the last."""
    return Rounds.first(_population(solution, solution))


def after_round(rounds: Rounds, solution: Solution, options: Options) -> Rounds:
    """Records a round's solution, and counts the round as stalled if it gained too little."""
    best = trees.take(rounds.population, 0)
    least_gain = jnp.maximum(IMPROVEMENT, _ROUND_GAIN * jnp.asarray(options.tolerance))
    has_stalled = ~(solution.inertia < (1 - least_gain) * best.inertia)
    best = trees.where(solution.inertia < best.inertia, solution, best)
    stalled = rounds.stalled + has_stalled.astype(jnp.int32)
    return rounds._replace(population=_population(best, solution), stalled=stalled)


def split(key: Array, centers: Array, points: ScaledPoints) -> Array:
    """Returns the means of each cluster's halves, (2 k, d). An empty half stays at the centre."""
    k = len(centers)
    weights = points.weights
    (labels,), (squares,) = points.nearest(centers, 1)
    # Weights with so heavy a tail pick out a row or two of each cluster, which a cut first faces.
    draws = jax.random.uniform(key, weights.shape, weights.dtype, 1e-6, 1)
    _, drawn = sizes_and_means(points.sums([weights * squares / draws**2], [labels], k))

    def cut(_: int, halves: Array) -> Array:
        one, other = jnp.split(halves, 2)
        middle = jnp.sum((other - one) * (other + one), axis=1) / 2
        sides = (points.dots(other - one, labels) > middle[labels]).astype(jnp.int32)
        sizes, means = sizes_and_means(points.sums([weights], [labels + k * sides], 2 * k))
        return jnp.where(sizes[:, None] > 0, means, jnp.concatenate([centers, centers]))

    return lax.fori_loop(0, _CUTS, cut, jnp.concatenate([drawn, 2 * centers - drawn]))


def merge(centers: Array, points: ScaledPoints, sphere: Sphere | None) -> Array:
    """Moves the centres to their rows' means, and merges them into half as many."""
    sizes, shifts, _ = points.stats(centers).on(sphere, centers)
    k = len(centers) // 2
    return merging.merge_neighbors(centers + shifts, sizes, k, points.data.needs_exact)


def _population(best: Solution, last: Solution) -> Solution:
    return jax.tree.map(lambda *both: jnp.stack(both), best, last)
