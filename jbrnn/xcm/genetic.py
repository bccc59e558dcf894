"""The genetic search: a population of local minima, whose mutation relocates centres."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, rows, trees
from jbrnn.xcm import continuation, lloyd, merging, seeding
from jbrnn.xcm.lloyd import Solution
from jbrnn.xcm.points import Points
from jbrnn.xcm.result import History
from jbrnn.xcm.state import IMPROVEMENT, Problem, Rounds, Search

_MAX_MOVED = 3
_RANKING_STEPS = 3  # Steps on all rows, by which the search's solutions are ranked.


def start(keys: Array, problem: Problem) -> Search[Points]:
    """Seeds and smooths each start on the coarse sketch, and solves it on the fine one."""
    options = problem.options
    given = problem.initial_centers
    fine, coarse = (each.whole() for each in problem.sketches(keys[:2]))

    def seed(key: Array) -> tuple[Array, Array]:
        return seeding.kmeans_plusplus(key, coarse, problem.k)

    def smooth(centers: Array) -> tuple[Array, History]:
        return continuation.solve(centers, coarse, options, problem.scaler.sphere)

    def solve(centers: Array) -> Solution:
        return _solve(problem, fine, centers)

    seed_keys = jax.random.split(keys[2], options.starts)
    seeds, variances = axes.batch(seed, seed_keys, over=problem.workers)
    if given is not None:
        seeds = seeds.at[0].set(given)
    variance = variances.min()
    needs_exact = problem.needs_exact(variance)
    coarse = coarse._replace(needs_exact=needs_exact)
    fine = fine._replace(needs_exact=needs_exact)

    smoothed, histories = axes.batch(smooth, seeds, over=problem.workers)
    if given is not None and options.relocation and options.lloyd:
        smoothed = smoothed.at[0].set(given)  # So that the search cannot end above them.
    if options.lloyd or coarse.length < fine.length:
        solutions = axes.batch(solve, smoothed, over=problem.workers)
    else:
        solutions = Solution(smoothed, histories.inertia[:, -1])
    history = trees.take(histories, jnp.argmin(solutions.inertia))
    population = _select_survivors(solutions, options.starts)
    return Search(keys[3], fine, variance, history, Rounds.first(population))


def step(key: Array, problem: Problem, search: Search[Points]) -> Rounds:
    """Runs a round in which every member has a child, and the best distinct solutions survive."""
    points = search.points
    rounds = search.rounds
    parents = rounds.population
    size = problem.options.starts

    def child(key: Array, centers: Array, mate: Array) -> Solution:
        def recombined() -> Array:
            return merging.crossover(centers, parents.centers[mate], points)

        inherited = lax.cond(mate < size, recombined, lambda: centers)  # Half have no mate.
        mutated = relocate(key, inherited, points)
        return _solve(problem, points, mutated, target=parents.inertia.max())

    keys = jax.random.split(key, size + 1)
    mates = jax.random.randint(keys[0], (size,), 0, 2 * size)
    children = axes.batch(child, keys[1:], parents.centers, mates, over=problem.workers)
    everyone = jax.tree.map(lambda *both: jnp.concatenate(both), parents, children)
    population = _select_survivors(everyone, size)
    has_improved = population.inertia[0] < (1 - IMPROVEMENT) * parents.inertia[0]
    stalled = jnp.where(has_improved, 0, rounds.stalled + 1)
    return rounds._replace(population=population, stalled=stalled)


def finish(problem: Problem, search: Search[Points]) -> tuple[Array, History]:
    """Returns the best centres, as ranked on all rows, and the history of the smoothing."""
    assert search.history is not None
    solutions = search.rounds.population
    is_sketched = problem.options.sketch and len(search.points.weights) < problem.data.length
    if problem.options.lloyd and is_sketched:
        points = problem.all_rows(search.variance)

        def ranked(centers: Array) -> Solution:
            return lloyd.descend(centers, points, problem.scaler.sphere, 0, _RANKING_STEPS)

        solutions = lax.map(ranked, solutions.centers)
    return solutions.centers[jnp.argmin(solutions.inertia)], search.history


def relocate(key: Array, centers: Array, points: Points) -> Array:
    """Moves up to three of the least useful centres into the clusters with the most error.

    A centre's utility is how far the inertia would rise without it. Both choices are random, with
    probabilities that are steep powers of utility and of error, so that repeated tries differ. If
    none is drawn to move, all are perturbed instead, which finds minima that differ by a few rows.
    """
    x, weights, _, axis = points
    k, d = centers.shape
    max_moved = min(_MAX_MOVED, k - 1)
    tiny = jnp.finfo(x.dtype).tiny
    # There is one draw for everything, since each is slow to compile.
    draws = jax.random.uniform(key, (2 + max_moved + k + k * d,), x.dtype, tiny, 1)
    count, strength, quantiles, uniform, noise = jnp.split(
        draws, (1, 2, 2 + max_moved, 2 + max_moved + k)
    )
    labels, first, second = points.nearest_two(centers)
    by_row = weights[:, None] * jnp.column_stack([jnp.ones_like(first), first, second - first])
    size, error, utility = axes.add(rows.by_label(by_row, labels, k), axis).T + tiny

    # The Gumbel top-k trick samples without replacement.
    _, removed = lax.top_k(-jnp.log(-jnp.log(uniform)) - 8 * jnp.log(utility), max_moved)
    chosen = jnp.arange(1, max_moved + 1, dtype=x.dtype) < count * (max_moved + 1)
    scores = (error / error.max()) ** 5
    scores = scores.at[removed].set(jnp.where(chosen, scores[removed] / 1000, scores[removed]))
    targets = rows.at_quantiles(x, weights * first * scores[labels], quantiles, axis)
    moved = centers.at[removed].set(jnp.where(chosen[:, None], targets, centers[removed]))

    amplitude = strength * jnp.sqrt(error / size / d)  # Up to about half of a cluster's radius.
    perturbed = centers + amplitude[:, None] * (2 * noise.reshape(k, d) - 1)
    return jnp.where(chosen.any(), moved, perturbed)


def _solve(
    problem: Problem, points: Points, centers: Array, target: Array | float = jnp.inf
) -> Solution:
    """Descends from the centres, and may stop early if it cannot reach the target inertia."""
    options = problem.options
    sphere = problem.scaler.sphere
    if options.lloyd:
        return lloyd.descend(
            centers, points, sphere, lloyd.SEARCH_TOLERANCE, options.iterations, target
        )
    centers, history = continuation.solve(centers, points, options, sphere)
    return Solution(centers, history.inertia[-1])


def _select_survivors(solutions: Solution, size: int) -> Solution:
    """Returns the `size` best solutions in order, with the duplicates of a minimum last."""
    ranked = trees.take(solutions, jnp.argsort(solutions.inertia))
    duplicates = jnp.diff(ranked.inertia, prepend=-jnp.inf) < IMPROVEMENT * ranked.inertia
    return trees.take(ranked, jnp.argsort(duplicates)[:size])
