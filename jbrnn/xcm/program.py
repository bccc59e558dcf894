"""A whole clustering: a search among minima on a sketch, Lloyd's steps on all rows, and the labels.

`run` is one traced function. A fit that is watched or keeps checkpoints calls its parts in turn.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import axes, trees
from jbrnn.runtime.progress import Report
from jbrnn.xcm import bounds, finishing, genetic, lloyd, sketch, split_merge
from jbrnn.xcm.lloyd import LloydState
from jbrnn.xcm.problem import Problem, Rounds, Search, State
from jbrnn.xcm.result import Clusters

_SEARCHES = {"genetic": genetic, "split-merge": split_merge}


def run(key: Array, problem: Problem) -> Clusters:
    """Searches in standard units, and finishes in the data's own."""
    search, _ = relocate(problem, start(key, problem), problem.options.rounds)
    state, _ = descend(problem, select(problem, search), problem.options.iterations)
    return finishing.finish(problem, state)


def start(key: Array, problem: Problem) -> Search:
    options, k = problem.options, problem.k
    fine = coarse = problem.scaled()
    keys = jax.random.split(axes.first(key, problem.data.axis), 4)
    if options.sketch:
        assert options.sample is not None
        fine = sketch.fine(keys[0], fine, k, options.sample)
        coarse = sketch.coarse(keys[1], fine, k)
    return _SEARCHES[options.search].start(keys[2:], problem, fine, coarse)


def relocate(problem: Problem, search: Search, until: Array | int) -> tuple[Search, Report]:
    """Runs rounds until the search has stalled, or has had `until` of them in all."""
    options, method = problem.options, _SEARCHES[problem.options.search]
    wanted = options.relocation and problem.k > 1

    def running(now: Rounds) -> Array:
        patient = now.stalled < jnp.asarray(options.patience)
        return patient & (now.population.inertia[0] > 0) & wanted

    def step(now: Rounds) -> Rounds:
        key = jax.random.fold_in(search.key, now.done)
        return method.step(key, problem, search.points, now)._replace(done=now.done + 1)

    rounds = search.rounds
    if wanted:
        rounds = trees.loop(lambda now: running(now) & (now.done < until), step, rounds)
    inertia = problem.scaler.unscale_inertia(rounds.population.inertia[0])
    return search._replace(rounds=rounds), Report(running(rounds), rounds.done, inertia)


def select(problem: Problem, search: Search) -> State:
    centers, history = _SEARCHES[problem.options.search].finish(problem, search)
    return State(LloydState.at(centers), history, search.rounds.done, search.variance)


def descend(problem: Problem, state: State, until: Array | int) -> tuple[State, Report]:
    """Takes Lloyd's steps on all rows, up to `until` of them in all."""
    options, descent, sphere = problem.options, state.descent, problem.scaler.sphere
    tolerance, bounded = jnp.asarray(options.tolerance), bounds.pays(problem.data, problem.k)
    if options.lloyd:
        steps = jnp.minimum(until, bounds.FIRST_STEP) if bounded else until
        descent = lloyd.advance(descent, problem.all_rows(state.variance), sphere, tolerance, steps)
    if options.lloyd and bounded:
        points = problem.scaled(problem.needs_exact(state.variance))
        descent = lloyd.advance_within_bounds(descent, points, sphere, tolerance, until)
    inertia = problem.scaler.unscale_inertia(descent.best.inertia)
    report = Report(~descent.done & options.lloyd, descent.steps, inertia)
    return state._replace(descent=descent), report
