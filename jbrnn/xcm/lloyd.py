"""Lloyd's steps, which move each centre to the mean of its rows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn.core import trees
from jbrnn.xcm import seeding
from jbrnn.xcm.points import Points, Tally, exact_tally, nearest, with_tally

SETTLED = 1e-9  # A step's gain, as a share of the inertia. Small tables reach exactly 0 first.
_MOMENTUM = 0.9
_HOPE = 10  # A descent gives up when this many steps at its pace would not reach its goal.


class Solution(NamedTuple):
    centers: Array
    inertia: Array


class Descent(NamedTuple):
    best: Solution
    trial: Array  # The best centres, and some of their last move again.
    pace: Array  # The recent fall in inertia, per step.
    plain: Array  # Whether the trial is the best centres themselves.
    done: Array
    steps: Array

    @classmethod
    def at(cls, centers: Array) -> "Descent":
        zero, no = jnp.zeros((), centers.dtype), jnp.bool_(False)
        return cls(Solution(centers, zero + jnp.inf), centers, zero, ~no, no, jnp.int32(0))


def descend(
    centers: Array,
    points: Points,
    tolerance: float,
    limit: Array | int,
    goal: Array | float = jnp.inf,
) -> Solution:
    """Lloyd's steps with momentum, which is dropped for a step whenever the inertia rises.

    It needs about half as many steps as Lloyd's own, and rolls over the shallowest minima.
    """
    return advance(Descent.at(centers), points, tolerance, limit, goal).best


def advance(
    first: Descent,
    points: Points,
    tolerance: float,
    limit: Array | int,
    goal: Array | float = jnp.inf,
) -> Descent:
    """Goes on until the descent is done, or has taken `limit` steps in all."""

    def step(tally: Callable[[Array], Tally], now: Descent) -> Descent:
        found = tally(now.trial)
        moved = Solution(now.trial + found.shifts, found.inertia - found.gain)
        taken = now.plain | (moved.inertia < now.best.inertia)
        best = trees.where(taken, moved, now.best)
        push = jnp.where(now.steps < 2, 0, _MOMENTUM * (best.centers - now.best.centers))
        fall = jnp.where(now.steps == 0, found.gain, now.best.inertia - best.inertia)
        pace = jnp.maximum(fall, now.pace / 2)
        done = ~(found.gain > tolerance * found.inertia) & taken
        done |= (best.inertia - _HOPE * pace > goal) & (now.steps >= 2)
        return Descent(
            best, best.centers + push, pace, ~taken | (now.steps < 2), done, now.steps + 1
        )

    def run(tally: Callable[[Array], Tally]) -> Descent:
        turn = functools.partial(step, tally)
        return trees.loop(lambda now: ~now.done & (now.steps < limit), turn, first)

    return with_tally(run, points)


def settle(centers: Array, points: Points, limit: Array | int) -> tuple[Array, Array]:
    """Exact steps, which also find rows for empty centres. Says whether they came to rest."""

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centers, _, steps = carry
        labels = nearest(centers, points.x)
        found = exact_tally(centers, points, labels)
        means = centers + found.shifts
        # Far from the origin, rounding can swallow part of a shift, and that part gains nothing.
        gain = found.gain - found._replace(shifts=found.shifts - (means - centers)).gain
        filled = seeding.refill(means, found.sizes == 0, points, labels)
        moving = (gain > SETTLED * found.inertia) | ((filled != means).any() & (found.inertia > 0))
        return filled, moving, steps + 1

    first = centers, jnp.bool_(True), jnp.int32(0)
    centers, moving, _ = trees.loop(lambda carry: carry[1] & (carry[2] < limit), step, first)
    return centers, ~moving
