"""A genetic search among local minima, whose mutation relocates centres."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, rows, trees
from jbrnn.xcm import merging
from jbrnn.xcm.lloyd import Solution
from jbrnn.xcm.options import Options
from jbrnn.xcm.points import Points, nearest_two

_MAX_MOVED = 3
_DUPLICATE_TOLERANCE = 1e-4  # Inertias this close, relatively, count as one minimum.


class SearchState(NamedTuple):
    population: Solution  # Best first.
    rounds: Array
    stalled: Array  # Rounds since the best last improved.


def search(
    key: Array,
    starts: Solution,
    points: Points,
    solve: Callable[[Array, Array], Solution],
    options: Options,
    workers: str | None,
) -> SearchState:
    """Each round, every member has a child, and the best distinct solutions survive.

    `solve` descends from given centres, and may stop early if it cannot reach a target inertia.
    """
    size = len(starts.inertia)

    def should_continue(state: SearchState) -> Array:
        wanted = (state.rounds < options.rounds) & (state.stalled < jnp.asarray(options.patience))
        return wanted & (state.population.inertia[0] > 0)

    def generation(state: SearchState) -> SearchState:
        parents, inertias = state.population

        def child(key: Array, centers: Array, mate: Array) -> Solution:
            def recombined() -> Array:
                return merging.crossover(centers, parents[mate], points)

            start = lax.cond(mate < size, recombined, lambda: centers)  # Half have no mate.
            return solve(relocate(key, start, points), inertias.max())

        keys = jax.random.split(jax.random.fold_in(key, state.rounds), size + 1)
        mates = jax.random.randint(keys[0], (size,), 0, 2 * size)
        children = axes.batch(child, keys[1:], parents, mates, over=workers)
        population = _select_survivors(
            jax.tree.map(lambda *a: jnp.concatenate(a), state.population, children), size
        )
        improved = population.inertia[0] < (1 - _DUPLICATE_TOLERANCE) * inertias[0]
        return SearchState(population, state.rounds + 1, jnp.where(improved, 0, state.stalled + 1))

    first = SearchState(_select_survivors(starts, size), jnp.int32(0), jnp.int32(0))
    return trees.loop(should_continue, generation, first)


def relocate(key: Array, centers: Array, points: Points) -> Array:
    """Moves up to three of the least useful centres into the clusters with the most error.

    A centre's utility is how far the inertia would rise without it. Both choices are random, with
    probabilities that are steep powers of utility and of error, so that repeated tries differ. If
    none is drawn to move, all are perturbed instead, which finds minima that differ by a few rows.
    """
    (x, weights, _, axis), (k, d) = points, centers.shape
    max_moved, tiny = min(_MAX_MOVED, k - 1), jnp.finfo(x.dtype).tiny
    # One draw for everything, since each is slow to compile.
    draws = jax.random.uniform(key, (2 + max_moved + k + k * d,), x.dtype, tiny, 1)
    count, strength, quantiles, uniform, noise = jnp.split(
        draws, (1, 2, 2 + max_moved, 2 + max_moved + k)
    )
    labels, first, second = nearest_two(centers, points)
    by_row = weights[:, None] * jnp.column_stack([jnp.ones_like(first), first, second - first])
    size, error, utility = axes.add(rows.by_label(by_row, labels, k), axis).T + tiny

    # The Gumbel top-k trick samples without replacement.
    removed = lax.top_k(-jnp.log(-jnp.log(uniform)) - 8 * jnp.log(utility), max_moved)[1]
    chosen = jnp.arange(1, max_moved + 1, dtype=x.dtype) < count * (max_moved + 1)
    scores = (error / error.max()) ** 5
    scores = scores.at[removed].set(jnp.where(chosen, scores[removed] / 1000, scores[removed]))
    targets = rows.at_quantiles(x, weights * first * scores[labels], quantiles, axis)
    moved = centers.at[removed].set(jnp.where(chosen[:, None], targets, centers[removed]))

    amplitude = strength * jnp.sqrt(error / size / d)  # Up to about half of a cluster's radius.
    perturbed = centers + amplitude[:, None] * (2 * noise.reshape(k, d) - 1)
    return jnp.where(chosen.any(), moved, perturbed)


def _select_survivors(solutions: Solution, size: int) -> Solution:
    """The best, in order, with duplicates of a minimum last."""
    ranked = trees.take(solutions, jnp.argsort(solutions.inertia))
    duplicates = jnp.diff(ranked.inertia, prepend=-jnp.inf) < _DUPLICATE_TOLERANCE * ranked.inertia
    return trees.take(ranked, jnp.argsort(duplicates)[:size])
