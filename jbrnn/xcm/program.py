"""A whole clustering: starts, smoothing, relocation and the last steps.

`run` is one traced function. A fit that keeps checkpoints calls its four parts in turn.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import axes, checks, status, trees
from jbrnn.core.status import Status
from jbrnn.xcm import continuation, lloyd, relocation, seeding, sketch, units
from jbrnn.xcm.lloyd import Descent, Solution
from jbrnn.xcm.options import Options
from jbrnn.xcm.points import Points, exact_tally, marked
from jbrnn.xcm.result import Clusters, History

_ROUGH = 1e-5  # The gain, as a share of the inertia, at which the search takes a descent as done.
_AUDITION = 3  # Steps on all rows, by which the search's solutions are ranked.


class Problem(NamedTuple):
    """What stays fixed during a fit."""

    data: Points
    frame: units.Frame
    standard: Points  # The data in the search's units.
    given: Array | None  # Likewise, the first start.
    options: Options
    fault: Array


class Course(NamedTuple):
    """What the search found, and how far Lloyd's steps on all rows have taken it."""

    descent: Descent
    history: History  # The best start's.
    rounds: Array
    variance: Array  # Within the clusters, roughly.


def run(
    key: Array,
    data: Points,
    given: Array | None,
    options: Options,
    k: int,
    workers: str | None = None,
) -> Clusters:
    """Searches in standard units, and finishes in the data's own."""
    problem = pose(data, given, options)
    course = search(key, problem, k, workers)
    return finish(problem, advance(problem, course, problem.options.iterations))


def pose(data: Points, given: Array | None, options: Options) -> Problem:
    given, options = axes.first((given, options), data.axis)
    fault = _fault(data, given)
    # Without rows, no loop goes on.
    data = data._replace(weights=jnp.where(fault == Status.RUNNING, data.weights, 0))
    frame = units.Frame.of(data)
    given = None if given is None else frame.inward(given)
    return Problem(data, frame, frame.standard(data), given, options, fault)


def search(key: Array, problem: Problem, k: int, workers: str | None = None) -> Course:
    """Finds the best minimum that it can. `workers` is an axis to deal the starts out over."""
    points, given, options = problem.standard, problem.given, problem.options
    keys = jax.random.split(axes.first(key, points.axis), 4)
    fine = sketch.fine(keys[0], points, k) if options.sketch else points
    coarse = sketch.coarse(keys[1], fine, k) if options.sketch else points
    sketched, twice = fine.length < points.length, coarse.length < fine.length

    seeds, variances = axes.batch(
        lambda key: seeding.spread(key, coarse, k),
        jax.random.split(keys[2], options.starts),
        over=workers,
    )
    seeds = seeds if given is None else seeds.at[0].set(given)
    points, fine, coarse = (marked(each, variances.min()) for each in (points, fine, coarse))

    def solve(centers: Array, goal: Array | float = jnp.inf) -> Solution:
        if options.lloyd:
            return lloyd.descend(centers, fine, _ROUGH, options.iterations, goal)
        centers, history = continuation.solve(centers, fine, options)
        return Solution(centers, history.inertia[-1])

    smoothed, histories = axes.batch(
        lambda seed: continuation.solve(seed, coarse, options), seeds, over=workers
    )
    if given is not None and options.relocation and options.lloyd:
        smoothed = smoothed.at[0].set(given)  # So that the search cannot end above them.
    if options.lloyd or twice:
        found = axes.batch(solve, smoothed, over=workers)
    else:
        found = Solution(smoothed, histories.inertia[:, -1])
    history, rounds = trees.take(histories, jnp.argmin(found.inertia)), jnp.int32(0)
    if options.relocation and k > 1:
        found, rounds, _ = relocation.search(keys[3], found, fine, solve, options, workers)
    if options.lloyd and sketched:
        found = jax.lax.map(
            lambda centers: lloyd.descend(centers, points, 0, _AUDITION), found.centers
        )
    best = Descent.at(found.centers[jnp.argmin(found.inertia)])
    return Course(best, history, rounds, variances.min())


def advance(problem: Problem, course: Course, until: Array | int) -> Course:
    """Takes Lloyd's steps on all rows, up to `until` of them in all."""
    if not problem.options.lloyd:
        return course
    points = marked(problem.standard, course.variance)
    return course._replace(descent=lloyd.advance(course.descent, points, lloyd.SETTLED, until))


def finish(problem: Problem, course: Course) -> Clusters:
    (data, frame, _, _, options, fault), (descent, history, rounds, _) = problem, course
    centers, points = frame.outward(descent.best.centers), frame.exact(data)
    k, sound = len(centers), fault == Status.RUNNING
    if options.lloyd:
        centers, settled = lloyd.settle(centers, points, options.iterations)
    else:
        settled = history.evaluations[-1] < options.iterations
    labels = units.labels(centers / frame.power, data.x)
    sizes, _, inertia = exact_tally(centers, points, jnp.minimum(labels, k - 1))
    own_inertia = inertia / frame.share / frame.power / frame.power

    cases: list[tuple[Array, Status | Array]] = [
        (~sound, fault),
        (~jnp.isfinite(own_inertia), Status.NUMERICAL_FAILURE),
        ((sizes == 0).any() & (inertia == 0), Status.FEW_DISTINCT_ROWS),
        ((sizes == 0).any(), Status.EMPTY_CLUSTER),
        (~settled, Status.ITERATION_LIMIT),
    ]
    return Clusters(
        centers=jnp.where(sound, centers / frame.power, jnp.nan),
        labels=jnp.where(sound, labels, k),
        inertia=jnp.where(sound, own_inertia, jnp.nan),
        sizes=sizes / frame.share,
        status=status.first(cases, otherwise=Status.CONVERGED),
        history=frame.report(history),
        rounds=rounds,
        _dtype=centers.dtype,
    )


def _fault(data: Points, given: Array | None) -> Array:
    fault = checks.status_of_points(data.x, data.weights, data.axis)
    if given is None:
        return fault
    return status.first([(~jnp.isfinite(given).all(), Status.NONFINITE_INPUT)], otherwise=fault)
