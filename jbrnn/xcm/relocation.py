"""The search among local minima: a population of solutions, whose centres are moved about."""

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

_MOST_MOVED = 3
_SAME = 1e-4  # Inertias within this share of each other are taken for one minimum.


class Search(NamedTuple):
    population: Solution  # Best first.
    rounds: Array
    idle: Array  # Rounds since the best last improved.


def search(
    key: Array,
    starts: Solution,
    points: Points,
    solve: Callable[[Array, Array], Solution],
    options: Options,
    workers: str | None,
) -> Search:
    """Each round, every member has a child, and the best distinct solutions stay.

    `solve` descends from given centres, and may give up if it cannot reach a given inertia.
    """
    size = len(starts.inertia)

    def goes_on(now: Search) -> Array:
        wanted = (now.rounds < options.rounds) & (now.idle < jnp.asarray(options.patience))
        return wanted & (now.population.inertia[0] > 0)

    def breed(now: Search) -> Search:
        parents, inertias = now.population

        def child(key: Array, centers: Array, mate: Array) -> Solution:
            def crossed() -> Array:
                return merging.cross(centers, parents[mate], points)

            start = lax.cond(mate < size, crossed, lambda: centers)  # Half have no mate.
            return solve(relocate(key, start, points), inertias.max())

        keys = jax.random.split(jax.random.fold_in(key, now.rounds), size + 1)
        mates = jax.random.randint(keys[0], (size,), 0, 2 * size)
        children = axes.batch(child, keys[1:], parents, mates, over=workers)
        population = _fittest(
            jax.tree.map(lambda *a: jnp.concatenate(a), now.population, children), size
        )
        improved = population.inertia[0] < (1 - _SAME) * inertias[0]
        return Search(population, now.rounds + 1, jnp.where(improved, 0, now.idle + 1))

    return trees.loop(goes_on, breed, Search(_fittest(starts, size), jnp.int32(0), jnp.int32(0)))


def relocate(key: Array, centers: Array, points: Points) -> Array:
    """Moves up to three of the least useful centres into the clusters with the most error.

    A centre's use is how far the inertia would rise without it. Both choices are random, with
    odds that are steep powers of use and of error, so that repeated tries differ. Where the draw
    is to move none, all are shaken instead, which finds minima that differ by a few rows.
    """
    (x, weights, _, axis), (k, d) = points, centers.shape
    most, tiny = min(_MOST_MOVED, k - 1), jnp.finfo(x.dtype).tiny
    # One draw for everything, since each is slow to compile.
    draws = jax.random.uniform(key, (2 + most + k + k * d,), x.dtype, tiny, 1)
    count, strength, levels, luck, noise = jnp.split(draws, (1, 2, 2 + most, 2 + most + k))
    labels, first, second = nearest_two(centers, points)
    by_row = weights[:, None] * jnp.column_stack([jnp.ones_like(first), first, second - first])
    size, error, use = axes.add(rows.by_label(by_row, labels, k), axis).T + tiny

    leaving = lax.top_k(-jnp.log(-jnp.log(luck)) - 8 * jnp.log(use), most)[1]
    chosen = jnp.arange(1, most + 1, dtype=x.dtype) < count * (most + 1)
    odds = (error / error.max()) ** 5
    odds = odds.at[leaving].set(jnp.where(chosen, odds[leaving] / 1000, odds[leaving]))
    targets = rows.at_quantiles(x, weights * first * odds[labels], levels, axis)
    moved = centers.at[leaving].set(jnp.where(chosen[:, None], targets, centers[leaving]))

    reach = strength * jnp.sqrt(error / size / d)  # Up to about half of a cluster's radius.
    shaken = centers + reach[:, None] * (2 * noise.reshape(k, d) - 1)
    return jnp.where(chosen.any(), moved, shaken)


def _fittest(solutions: Solution, size: int) -> Solution:
    """The best, in order, with repeats of a minimum last."""
    ranked = trees.take(solutions, jnp.argsort(solutions.inertia))
    repeats = jnp.diff(ranked.inertia, prepend=-jnp.inf) < _SAME * ranked.inertia
    return trees.take(ranked, jnp.argsort(repeats)[:size])
