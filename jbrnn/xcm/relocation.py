"""The search among local minima: a population of solutions, whose centres are moved about."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import device, rows, trees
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
) -> Search:
    """Each round, every member has a child, and the best distinct solutions stay.

    `solve` descends from given centres, and may give up if it cannot reach a given inertia.
    """
    size = len(starts.inertia)
    exact = jnp.finfo(points.x.dtype).eps ** 2

    def goes_on(now: Search) -> Array:
        wanted = (now.rounds < options.rounds) & (now.idle < options.patience)
        return wanted & (now.population.inertia[0] > exact)

    def breed(now: Search) -> Search:
        parents, inertias = now.population

        def child(key: Array, centers: Array) -> Solution:
            coin, choice, move = jax.random.split(key, 3)
            mate = parents[jax.random.randint(choice, (), 0, size)]
            crossed = jax.random.bernoulli(coin)
            centers = lax.cond(
                crossed, lambda: merging.cross(centers, mate, points), lambda: centers
            )
            return solve(relocate(move, centers, points), inertias.max())

        keys = jax.random.split(jax.random.fold_in(key, now.rounds), size)
        children = device.batch(child, keys, parents)
        population = _fittest(
            jax.tree.map(lambda *a: jnp.concatenate(a), now.population, children), size
        )
        improved = population.inertia[0] < (1 - _SAME) * inertias[0]
        return Search(population, now.rounds + 1, jnp.where(improved, 0, now.idle + 1))

    return trees.loop(goes_on, breed, Search(_fittest(starts, size), jnp.int32(0), jnp.int32(0)))


def relocate(key: Array, centers: Array, points: Points) -> Array:
    """Moves one to three of the least useful centres into the clusters with the most error.

    A centre's use is how far the inertia would rise without it. Both choices are random, with
    odds that are steep powers of use and of error, so that repeated tries differ.
    """
    (x, weights), k = points, len(centers)
    most = min(_MOST_MOVED, k - 1)

    labels, first, second = nearest_two(centers, x)
    error, use = rows.by_label(
        weights[:, None] * jnp.column_stack([first, second - first]), labels, k
    ).T

    count, luck, place = jax.random.split(key, 3)
    noise, tiny = jax.random.gumbel(luck, (k,), x.dtype), jnp.finfo(x.dtype).tiny
    moved = lax.top_k(noise - 8 * jnp.log(use + tiny), most)[1]
    chosen = jnp.arange(most) <= jax.random.randint(count, (), 0, most)
    odds = (error / error.max()) ** 5
    odds = odds.at[moved].multiply(jnp.where(chosen, 1e-3, 1).astype(x.dtype))
    targets = rows.quantiles(
        weights * first * odds[labels], jax.random.uniform(place, (most,), x.dtype)
    )
    return centers.at[moved].set(jnp.where(chosen[:, None], x[targets], centers[moved]))


def _fittest(solutions: Solution, size: int) -> Solution:
    """The best, in order, with repeats of a minimum last."""
    ranked = trees.take(solutions, jnp.argsort(solutions.inertia))
    repeats = jnp.diff(ranked.inertia, prepend=-jnp.inf) < _SAME * ranked.inertia
    return trees.take(ranked, jnp.argsort(repeats)[:size])
