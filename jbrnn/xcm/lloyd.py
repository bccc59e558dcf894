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
    """Centres (k, d), and their sum of squares."""

    centers: Array
    inertia: Array


class LloydState(NamedTuple):
    """A descent by Lloyd's steps with momentum.

    Attributes:
        best: The lowest solution so far.
        trial: Where the next step starts: the best centres plus the momentum term, (k, d).
        decrease_rate: The recent decrease in inertia for each step.
        plain: Whether the trial has no momentum term.
        done: Whether the descent has ended.
        steps: How many steps it has taken.
    """

    best: Solution
    trial: Array
    decrease_rate: Array
    plain: Array
    done: Array
    steps: Array

    @classmethod
    def at(cls, centers: Array) -> "LloydState":
        """Returns the state before the first step from these centres."""
        return cls(
            best=Solution(centers, jnp.full((), jnp.inf, centers.dtype)),
            trial=centers,
            decrease_rate=jnp.zeros((), centers.dtype),
            plain=jnp.bool_(True),
            done=jnp.bool_(False),
            steps=jnp.int32(0),
        )

    def goes_on(self, max_steps: Array | int) -> Array:
        """Returns whether there is another step to take."""
        return ~self.done & (self.steps < max_steps)


def descend(
    centers: Array,
    points: AnyPoints,
    sphere: Sphere | None,
    tolerance: Array | float,
    max_steps: Array | int,
    target: Array | float = jnp.inf,
) -> Solution:
    """Takes Lloyd's steps with momentum, which is restarted whenever the inertia rises.

    It needs about half as many steps as Lloyd's algorithm, and escapes the shallowest minima. It
    ends when a step gains less than `tolerance` of the inertia, or would not reach `target`.
    """
    first = LloydState.at(metrics.project(centers, sphere))
    return advance(first, points, sphere, tolerance, max_steps, target).best


def advance(
    first: LloydState,
    points: AnyPoints,
    sphere: Sphere | None,
    tolerance: Array | float,
    max_steps: Array | int,
    target: Array | float = jnp.inf,
) -> LloydState:
    """Continues a descent until it is done, or has taken `max_steps` steps in all."""

    def run(stats_of: Callable[[Array], ClusterStats]) -> LloydState:
        def step(state: LloydState) -> LloydState:
            return _step(state, stats_of(state.trial), sphere, tolerance, target)

        return trees.loop(lambda state: state.goes_on(max_steps), step, first)

    return points.with_stats(run)


def advance_within_bounds(
    first: LloydState,
    points: ScaledPoints,
    sphere: Sphere | None,
    tolerance: Array,
    max_steps: Array | int,
) -> LloydState:
    """Continues as `advance` does, but skips the rows whose label cannot have changed."""

    def step(carry: tuple[LloydState, Bounds]) -> tuple[LloydState, Bounds]:
        state, row_bounds = carry
        stats, row_bounds = bounds.cluster_stats(points, state.trial, row_bounds)
        return _step(state, stats, sphere, tolerance, jnp.inf), row_bounds

    start = first, Bounds.none(first.trial, points.weights)
    last, _ = trees.loop(lambda carry: carry[0].goes_on(max_steps), step, start)
    return last


def _step(
    state: LloydState,
    stats: ClusterStats,
    sphere: Sphere | None,
    tolerance: Array | float,
    target: Array | float,
) -> LloydState:
    """Takes one step, given the statistics at the trial centres."""
    stats = stats.on(sphere, state.trial)
    moved = Solution(state.trial + stats.shifts, stats.inertia - stats.decrease)
    accepted = state.plain | (moved.inertia < state.best.inertia)
    best = trees.where(accepted, moved, state.best)
    momentum = jnp.where(state.steps < 2, 0, _MOMENTUM * (best.centers - state.best.centers))
    improvement = jnp.where(state.steps == 0, stats.decrease, state.best.inertia - best.inertia)
    rate = jnp.maximum(improvement, state.decrease_rate / 2)
    has_converged = ~(stats.decrease > tolerance * stats.inertia) & accepted
    is_hopeless = (best.inertia - _LOOKAHEAD * rate > target) & (state.steps >= 2)
    return LloydState(
        best=best,
        trial=metrics.project(best.centers + momentum, sphere),
        decrease_rate=rate,
        plain=~accepted | (state.steps < 2),
        done=has_converged | is_hopeless,
        steps=state.steps + 1,
    )
