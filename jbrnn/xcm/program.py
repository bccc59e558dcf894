"""A whole clustering: a search among minima, Lloyd's steps on all rows, and the exact labels.

`run` is one traced function. `driver.py` calls its parts in turn, to compile them side by side or
to report between them.
"""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import axes, trees
from jbrnn.runtime.progress import Report
from jbrnn.xcm import bounds, exact_steps, genetic, lloyd, mini_batch, split_merge
from jbrnn.xcm.lloyd import LloydState
from jbrnn.xcm.result import Clusters, History
from jbrnn.xcm.state import Problem, Rounds, Search, State


class Method(Protocol):
    """A way to search among local minima. Each is a module with these three functions."""

    def start(self, keys: Array, problem: Problem) -> Search[Any]:
        """Returns the points to search on and the first solutions, from four keys."""

    def step(self, key: Array, problem: Problem, search: Search[Any]) -> Rounds:
        """Returns the solutions after one more round. The caller counts the rounds."""

    def finish(self, problem: Problem, search: Search[Any]) -> tuple[Array, History]:
        """Returns the centres for Lloyd's steps on all rows, and the history of any smoothing."""


_METHODS: dict[str, Method] = {
    "genetic": genetic,
    "split-merge": split_merge,
    "mini-batch": mini_batch,
}


def run(key: Array, problem: Problem) -> Clusters:
    """Searches in standard units, and finishes in the data's own."""
    search = start(key, problem)
    search, _ = relocate(problem, search, problem.options.rounds)
    state = select(problem, search)
    state, _ = descend(problem, state, problem.options.iterations)
    return exact_steps.finish(problem, state)


def start(key: Array, problem: Problem) -> Search:
    """Starts the search. Every shard follows the first one's key."""
    keys = jax.random.split(axes.first(key, problem.data.axis), 4)
    return _METHODS[problem.options.search].start(keys, problem)


def relocate(problem: Problem, search: Search, until: Array | int) -> tuple[Search, Report]:
    """Runs rounds until the search has stalled, or has had `until` of them in all."""
    options = problem.options
    method = _METHODS[options.search]
    is_wanted = options.relocation and problem.k > 1

    def is_running(rounds: Rounds) -> Array:
        is_patient = rounds.stalled < jnp.asarray(options.patience)
        return is_patient & (rounds.population.inertia[0] > 0) & is_wanted

    def goes_on(rounds: Rounds) -> Array:
        return is_running(rounds) & (rounds.done < until)

    def step(rounds: Rounds) -> Rounds:
        key = jax.random.fold_in(search.key, rounds.done)
        stepped = method.step(key, problem, search._replace(rounds=rounds))
        return stepped._replace(done=rounds.done + 1)

    rounds = search.rounds
    if is_wanted:
        rounds = trees.loop(goes_on, step, rounds)
    inertia = problem.scaler.unscale_inertia(rounds.population.inertia[0])
    return search._replace(rounds=rounds), Report(is_running(rounds), rounds.done, inertia)


def select(problem: Problem, search: Search) -> State:
    """Ends the search, and returns the state from which Lloyd's steps on all rows begin."""
    centers, history = _METHODS[problem.options.search].finish(problem, search)
    return State(LloydState.at(centers), history, search.rounds.done, search.variance)


def descend(problem: Problem, state: State, until: Array | int) -> tuple[State, Report]:
    """Takes Lloyd's steps on all rows, up to `until` of them in all."""
    descent = state.descent
    if problem.options.lloyd:
        descent = _lloyds_steps(problem, state, until)
    inertia = problem.scaler.unscale_inertia(descent.best.inertia)
    report = Report(~descent.done & problem.options.lloyd, descent.steps, inertia)
    return state._replace(descent=descent), report


def _lloyds_steps(problem: Problem, state: State, until: Array | int) -> LloydState:
    """Takes the steps, of which the later ones skip rows where that pays."""
    sphere = problem.scaler.sphere
    tolerance = jnp.asarray(problem.options.tolerance)
    points = problem.all_rows(state.variance)
    if not bounds.pays(problem.data, problem.k):
        return lloyd.advance(state.descent, points, sphere, tolerance, until)
    first_steps = jnp.minimum(until, bounds.FIRST_STEP)
    descent = lloyd.advance(state.descent, points, sphere, tolerance, first_steps)
    scaled = problem.scaled(problem.needs_exact(state.variance))
    return lloyd.advance_within_bounds(descent, scaled, sphere, tolerance, until)
