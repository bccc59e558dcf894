"""A whole clustering: starts, smoothing, relocation and the last steps.

`run` is one traced function. A fit that keeps checkpoints calls its four parts in turn.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import axes, checks, status, trees
from jbrnn.core.status import Status
from jbrnn.xcm import continuation, lloyd, relocation, scaling, seeding, sketch
from jbrnn.xcm.lloyd import LloydState, Solution
from jbrnn.xcm.options import Options
from jbrnn.xcm.points import Points, exact_cluster_stats, flag_precision
from jbrnn.xcm.result import Clusters, History

_SEARCH_TOLERANCE = 1e-5  # On a step's relative decrease in inertia, during the search.
_RANKING_STEPS = 3  # Steps on all rows, by which the search's solutions are ranked.


class Problem(NamedTuple):
    """What stays fixed during a fit."""

    data: Points
    scaler: scaling.Scaler
    standardized: Points  # The data in the search's units.
    initial_centers: Array | None  # Likewise, the first start.
    options: Options
    input_status: Array  # RUNNING if the data can be fitted.


class State(NamedTuple):
    """What the search found, and how far Lloyd's steps on all rows have taken it."""

    descent: LloydState
    history: History  # The best start's.
    rounds: Array
    variance: Array  # Within the clusters, roughly.


def run(
    key: Array,
    data: Points,
    initial_centers: Array | None,
    options: Options,
    k: int,
    workers: str | None = None,
) -> Clusters:
    """Searches in standard units, and finishes in the data's own."""
    problem = make_problem(data, initial_centers, options)
    state = search(key, problem, k, workers)
    return finish(problem, advance(problem, state, problem.options.iterations))


def make_problem(data: Points, initial_centers: Array | None, options: Options) -> Problem:
    initial_centers, options = axes.first((initial_centers, options), data.axis)
    input_status = _input_status(data, initial_centers)
    # With all weights 0, every loop ends at once.
    data = data._replace(weights=jnp.where(input_status == Status.RUNNING, data.weights, 0))
    scaler = scaling.Scaler.fit(data)
    initial_centers = None if initial_centers is None else scaler.transform(initial_centers)
    return Problem(data, scaler, scaler.standardize(data), initial_centers, options, input_status)


def search(key: Array, problem: Problem, k: int, workers: str | None = None) -> State:
    """Finds the best minimum that it can. `workers` is an axis to shard the starts over."""
    points, options = problem.standardized, problem.options
    initial_centers = problem.initial_centers
    keys = jax.random.split(axes.first(key, points.axis), 4)
    fine = sketch.fine(keys[0], points, k) if options.sketch else points
    coarse = sketch.coarse(keys[1], fine, k) if options.sketch else points
    sketched, has_coarse = fine.length < points.length, coarse.length < fine.length

    seeds, variances = axes.batch(
        lambda key: seeding.kmeans_plusplus(key, coarse, k),
        jax.random.split(keys[2], options.starts),
        over=workers,
    )
    seeds = seeds if initial_centers is None else seeds.at[0].set(initial_centers)
    points, fine, coarse = (flag_precision(a, variances.min()) for a in (points, fine, coarse))

    def solve(centers: Array, target: Array | float = jnp.inf) -> Solution:
        if options.lloyd:
            return lloyd.descend(centers, fine, _SEARCH_TOLERANCE, options.iterations, target)
        centers, history = continuation.solve(centers, fine, options)
        return Solution(centers, history.inertia[-1])

    smoothed, histories = axes.batch(
        lambda seed: continuation.solve(seed, coarse, options), seeds, over=workers
    )
    if initial_centers is not None and options.relocation and options.lloyd:
        smoothed = smoothed.at[0].set(initial_centers)  # So that the search cannot end above them.
    if options.lloyd or has_coarse:
        solutions = axes.batch(solve, smoothed, over=workers)
    else:
        solutions = Solution(smoothed, histories.inertia[:, -1])
    history, rounds = trees.take(histories, jnp.argmin(solutions.inertia)), jnp.int32(0)
    if options.relocation and k > 1:
        solutions, rounds, _ = relocation.search(keys[3], solutions, fine, solve, options, workers)
    if options.lloyd and sketched:
        solutions = jax.lax.map(
            lambda centers: lloyd.descend(centers, points, 0, _RANKING_STEPS), solutions.centers
        )
    best = LloydState.at(solutions.centers[jnp.argmin(solutions.inertia)])
    return State(best, history, rounds, variances.min())


def advance(problem: Problem, state: State, max_steps: Array | int) -> State:
    """Takes Lloyd's steps on all rows, up to `max_steps` of them in all."""
    if not problem.options.lloyd:
        return state
    points = flag_precision(problem.standardized, state.variance)
    descent = lloyd.advance(state.descent, points, lloyd.FINAL_TOLERANCE, max_steps)
    return state._replace(descent=descent)


def finish(problem: Problem, state: State) -> Clusters:
    (data, scaler, _, _, options, input_status), (descent, history, rounds, _) = problem, state
    centers, points = scaler.inverse_transform(descent.best.centers), scaler.prescaled(data)
    k, valid = len(centers), input_status == Status.RUNNING
    if options.lloyd:
        centers, converged = lloyd.refine(centers, points, options.iterations)
    else:
        converged = history.evaluations[-1] < options.iterations
    labels = scaling.labels(centers / scaler.prescale, data.x)
    sizes, _, inertia = exact_cluster_stats(centers, points, jnp.minimum(labels, k - 1))
    unscaled_inertia = inertia / scaler.weight_scale / scaler.prescale / scaler.prescale

    cases: list[tuple[Array, Status | Array]] = [
        (~valid, input_status),
        (~jnp.isfinite(unscaled_inertia), Status.NUMERICAL_FAILURE),
        ((sizes == 0).any() & (inertia == 0), Status.FEW_DISTINCT_ROWS),
        ((sizes == 0).any(), Status.EMPTY_CLUSTER),
        (~converged, Status.ITERATION_LIMIT),
    ]
    return Clusters(
        centers=jnp.where(valid, centers / scaler.prescale, jnp.nan),
        labels=jnp.where(valid, labels, k),
        inertia=jnp.where(valid, unscaled_inertia, jnp.nan),
        sizes=sizes / scaler.weight_scale,
        status=status.first(cases, otherwise=Status.CONVERGED),
        history=scaler.unscale_history(history),
        rounds=rounds,
        _dtype=centers.dtype,
    )


def _input_status(data: Points, initial_centers: Array | None) -> Array:
    input_status = checks.status_of_points(data.x, data.weights, data.axis)
    if initial_centers is None:
        return input_status
    finite = jnp.isfinite(initial_centers).all()
    return status.first([(~finite, Status.NONFINITE_INPUT)], otherwise=input_status)
