"""Lloyd's algorithm, whose steps move each centre to the mean of its rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn.core import trees
from jbrnn.xcm import bounds, metrics
from jbrnn.xcm.bounds import Bounds
from jbrnn.xcm.metrics import Sphere
from jbrnn.xcm.points import ClusterStats
from jbrnn.xcm.scaled import AnyPoints, ScaledPoints

SEARCH_TOLERANCE = 1e-5  # On a step's relative decrease in inertia, during a search.
_MOMENTUM = 0.9
_LOOKAHEAD = 10  # A descent stops early if this many steps at its rate would miss its target.


class Solution(NamedTuple):
    centers: Array
    inertia: Array


class LloydState(NamedTuple):
    best: Solution
    trial: Array  # The best centres plus the momentum term.
    decrease_rate: Array  # The recent decrease in inertia, per step.
    plain: Array  # Whether the trial has no momentum term.
    done: Array
    steps: Array

    @classmethod
    def at(cls, centers: Array) -> "LloydState":
        zero, no = jnp.zeros((), centers.dtype), jnp.bool_(False)
        return cls(Solution(centers, zero + jnp.inf), centers, zero, ~no, no, jnp.int32(0))


def descend(
    centers: Array,
    points: AnyPoints,
    sphere: Sphere | None,
    tolerance: Array | float,
    max_steps: Array | int,
    target: Array | float = jnp.inf,
) -> Solution:
    """Lloyd's steps with momentum, which is restarted whenever the inertia rises.

    It needs about half as many steps as Lloyd's algorithm, and escapes the shallowest minima.
    """
    return advance(
        LloydState.at(metrics.project(centers, sphere)),
        points,
        sphere,
        tolerance,
        max_steps,
        target,
    ).best


def advance(
    first: LloydState,
    points: AnyPoints,
    sphere: Sphere | None,
    tolerance: Array | float,
    max_steps: Array | int,
    target: Array | float = jnp.inf,
) -> LloydState:
    """Continues until the descent is done, or has taken `max_steps` steps in all."""

    def run(stats_of: Callable[[Array], ClusterStats]) -> LloydState:
        def step(state: LloydState) -> LloydState:
            return _step(state, stats_of(state.trial), sphere, tolerance, target)

        return trees.loop(lambda state: ~state.done & (state.steps < max_steps), step, first)

    return points.with_stats(run)


def advance_within_bounds(
    first: LloydState,
    points: ScaledPoints,
    sphere: Sphere | None,
    tolerance: Array,
    max_steps: Array | int,
) -> LloydState:
    """`advance`, which skips the rows whose label cannot have changed."""

    def step(carry: tuple[LloydState, Bounds]) -> tuple[LloydState, Bounds]:
        stats, kept = bounds.cluster_stats(points, carry[0].trial, carry[1])
        return _step(carry[0], stats, sphere, tolerance, jnp.inf), kept

    start = first, Bounds.none(first.trial, points.weights)
    return trees.loop(lambda now: ~now[0].done & (now[0].steps < max_steps), step, start)[0]


def _step(
    state: LloydState,
    stats: ClusterStats,
    sphere: Sphere | None,
    tolerance: Array | float,
    target: Array | float,
) -> LloydState:
    """From the statistics at the trial centres."""
    stats = stats.on(sphere, state.trial)
    moved = Solution(state.trial + stats.shifts, stats.inertia - stats.decrease)
    accepted = state.plain | (moved.inertia < state.best.inertia)
    best = trees.where(accepted, moved, state.best)
    momentum = jnp.where(state.steps < 2, 0, _MOMENTUM * (best.centers - state.best.centers))
    improvement = jnp.where(state.steps == 0, stats.decrease, state.best.inertia - best.inertia)
    rate = jnp.maximum(improvement, state.decrease_rate / 2)
    done = ~(stats.decrease > tolerance * stats.inertia) & accepted
    done |= (best.inertia - _LOOKAHEAD * rate > target) & (state.steps >= 2)
    trial, plain = metrics.project(best.centers + momentum, sphere), ~accepted | (state.steps < 2)
    return LloydState(best, trial, rate, plain, done, state.steps + 1)
