"""The mini-batch search: splits and merges, where each step reads a fresh batch of the rows.

A step keeps moving averages of each cluster's weight and sum, at a rate that decays on a cosine,
and puts each centre at their ratio. That is after e-means (arXiv:2611.09501). It costs a small part
of a pass, and its noise carries the centres out of shallow minima. Unlike a sketch, the batches
cover the whole table in turn, so the centres do not overfit a sample.

A round adds k centres where the error is, lets all 2k settle, and merges them back to k.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core import axes, rows, trees
from jbrnn.xcm import merging, metrics, seeding, sketch, split_merge
from jbrnn.xcm.lloyd import Solution
from jbrnn.xcm.points import ClusterStats
from jbrnn.xcm.result import History
from jbrnn.xcm.scaled import ScaledPoints
from jbrnn.xcm.state import Problem, Rounds, Search

_MAX_BATCHES = 64
_MIN_BATCH_ROWS = 8192
_BATCH_MULTIPLE = 1024  # A GPU would pad other sizes at every step.
_GOLDEN_RATIO = 2654435769  # Its fraction, in units of 2^-32.
_INERT_ROWS = 2  # How many rows' weight holds a centre back in a step.


class Schedule(NamedTuple):
    """The rates of the moving averages, which fall from 1 to `last_rate` in so many steps."""

    steps: int
    last_rate: float

    def rates(self, dtype: np.dtype) -> Array:
        """Returns each step's rate, (steps,)."""
        decay = (1 + np.cos(np.pi * np.arange(self.steps) / self.steps)) / 2
        return jnp.asarray(self.last_rate + (1 - self.last_rate) * decay, dtype)


_ROUND = Schedule(steps=10, last_rate=0.2)


class Batches(NamedTuple):
    """Importance samples of the rows, each of which stands for the whole table.

    Both arrays are (batches, rows in each). A row of another shard has weight 0.
    """

    indices: Array
    weights: Array

    def take(self, points: ScaledPoints, number: Array | int) -> ScaledPoints:
        """Returns a batch of the points. After the last batch, the first comes again."""
        indices, weights = trees.take(self, number % len(self.indices))
        x = points.data.x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return points.replace(x=x, weights=weights).halved()


def start(keys: Array, problem: Problem) -> Search[Batches]:
    """Draws the batches, and seeds the centres by k-means++ on the first of them."""
    points = problem.scaled()
    assert problem.options.sample is not None
    size = batch_size(points.data.length, problem.k * problem.options.sample)
    count = min(_MAX_BATCHES, -(-points.data.length // size))
    batches = draw_batches(keys[0], points, count, size)
    seeds, variance = seeding.in_batches(keys[2], batches.take(points, 0), problem.k)
    rounds = split_merge.first_rounds(Solution(seeds, jnp.full_like(variance, jnp.inf)))
    return Search(keys[3], batches, variance, None, rounds)


def step(key: Array, problem: Problem, search: Search[Batches]) -> Rounds:
    """Runs one round. Every round's result is judged on the first batch."""
    points = _points(problem, search)
    batches = search.points
    rounds = search.rounds
    first_batch = 1 + rounds.done * _ROUND.steps
    last_centers = rounds.population.centers[1]
    doubled = _doubled(key, last_centers, batches.take(points, first_batch), rounds.done == 0)
    doubled, sizes = descend(doubled, points, batches, first_batch, _ROUND)
    merged = merging.merge_neighbors(doubled, sizes, problem.k, points.data.needs_exact)
    centers = metrics.project(merged, problem.scaler.sphere)
    solution = Solution(centers, batches.take(points, 0).inertia(centers))
    return split_merge.after_round(rounds, solution, problem.options)


def finish(problem: Problem, search: Search[Batches]) -> tuple[Array, History]:
    """Returns the best round's centres after a longer descent, and an empty history."""
    best = search.rounds.population.centers[0]
    batches = search.points
    schedule = _last_descent(*batches.indices.shape)
    centers, _ = descend(best, _points(problem, search), batches, 0, schedule)
    return centers, History.empty(centers.dtype)


def batch_size(n: int, sketch_rows: int) -> int:
    """Returns the rows in a batch: a 64th of all n, within an eighth to a half of a sketch."""
    size = int(np.clip(n // _MAX_BATCHES, sketch_rows // 8, sketch_rows // 2))
    return max(size + -size % _BATCH_MULTIPLE, _MIN_BATCH_ROWS)


def draw_batches(key: Array, points: ScaledPoints, count: int, size: int) -> Batches:
    """Draws `count` batches of `size` rows, with the scores of `sketch.importance_scores`.

    The table is cut into `size` strata of equal mass, and every batch has one row of each, so the
    rows' order does no harm. The batches take a stratum's `count` parts in turn, so that together
    they repeat few rows.
    """
    weights = points.weights
    scores = sketch.importance_scores(points, size)
    mass = weights * scores

    strata = lax.broadcasted_iota(jnp.int32, (count, size), 1)
    numbers = lax.broadcasted_iota(jnp.int32, (count, size), 0)
    offsets = _golden_sequence(key, strata, weights.dtype)
    within = (offsets + numbers.astype(weights.dtype) / count) % 1
    levels = ((strata.astype(weights.dtype) + within) / size).ravel()

    local_indices = lax.iota(jnp.int32, len(weights))
    shard = jnp.int32(0)
    if points.axis is not None:
        shard = axes.position(points.axis)
    by_row = local_indices, jnp.broadcast_to(shard, weights.shape)
    indices, shards = rows.at_quantiles(by_row, mass, levels, points.axis)
    drawn_weights = rows.count(mass, points.axis) / (size * scores[indices])
    drawn_weights = jnp.where(shards == shard, drawn_weights, 0)
    return Batches(indices.reshape(count, size), drawn_weights.reshape(count, size))


def descend(
    centers: Array,
    points: ScaledPoints,
    batches: Batches,
    first_batch: Array | int,
    schedule: Schedule,
) -> tuple[Array, Array]:
    """Takes a schedule's steps, and returns the centres (m, d) and their average weights (m,).

    With a rate r, a cluster's average weight N becomes (1 - r) N + r n, where n is its weight in
    the batch. Its centre moves r n / (N + N0) of the way to the batch's mean. N0 is the weight of a
    row or two there. Without it, a small cluster's centre would jump to single rows, which in many
    dimensions are nearest to no others.
    """
    chex.assert_shape(centers, (None, points.data.x.shape[1]))
    sphere = points.scaler.sphere
    # In the search's units, a row's score is 1 plus its squared length, and their mean is 2.
    weight_at_origin = 2 * rows.count(points.weights, points.axis) / batches.indices.shape[1]

    def update(
        averages: tuple[Array, Array], turn: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], None]:
        centers, sizes = averages
        number, rate = turn
        batch = batches.take(points, number)
        sums = batch.rough_sums(batch.nearest(centers, 1).labels[0], len(centers))
        stats = ClusterStats.of(centers, sums, inertia=jnp.zeros_like(rate)).on(sphere, centers)
        sizes = (1 - rate) * sizes + rate * stats.sizes
        inert_sizes = _INERT_ROWS * weight_at_origin / (1 + jnp.sum(centers**2, axis=1))
        fractions = rate * stats.sizes / jnp.where(sizes > 0, sizes + inert_sizes, 1)
        centers = metrics.project(centers + fractions[:, None] * stats.shifts, sphere)
        return (centers, sizes), None

    numbers = first_batch + lax.iota(jnp.int32, schedule.steps)
    first = metrics.project(centers, sphere), jnp.zeros_like(centers[:, 0])
    averages, _ = lax.scan(update, first, (numbers, schedule.rates(centers.dtype)))
    return averages


def _last_descent(count: int, size: int) -> Schedule:
    """Returns the schedule after the rounds, for `count` batches of `size` rows.

    It reads every batch. Where rows form no groups the centres drift slowly and gain by more
    steps, so it also takes from 30 to 60, as far as a million rows allow.
    """
    steps = max(count, int(np.clip(10**6 // size, 30, 60)))
    return Schedule(steps, last_rate=0.1)


def _points(problem: Problem, search: Search[Batches]) -> ScaledPoints:
    """Returns all rows, with exact distances if the clusters need them."""
    return problem.scaled(problem.needs_exact(search.variance, in_half=True))


def _doubled(key: Array, centers: Array, batch: ScaledPoints, are_seeds: Array) -> Array:
    """Returns the centres and as many more, (2 k, d), towards rows drawn by their squared error.

    Seeds are rows, so the drawn rows join them as they are. Among means, a row in many dimensions
    would be nearest only to itself. The new centre then lies a short way from the row's centre
    towards it, so that the two split that cluster.
    """
    k, d = centers.shape
    (labels,), (squares,) = batch.nearest(centers, 1)
    levels = (jnp.arange(k, dtype=centers.dtype) + jax.random.uniform(key, (), centers.dtype)) / k
    mass = batch.weights * squares
    drawn = batch.scaler.transform(rows.at_quantiles(batch.data.x, mass, levels, batch.axis))
    parents = centers[rows.at_quantiles(labels, mass, levels, batch.axis)]
    added = jnp.where(are_seeds, drawn, parents + (drawn - parents) / d**0.5)
    # Where no error is left, the row that is drawn may have weight 0 and hold anything.
    added = jnp.where(rows.count(mass, batch.axis) > 0, added, centers)
    return jnp.concatenate([centers, added])


def _golden_sequence(key: Array, places: Array, dtype: np.dtype) -> Array:
    """Returns frac(u + place / golden ratio) for a random u, which is in step with no period."""
    first = jax.random.bits(key, (), jnp.uint32)
    fractions = first + places.astype(jnp.uint32) * np.uint32(_GOLDEN_RATIO)
    return fractions.astype(dtype) * 2.0**-32
