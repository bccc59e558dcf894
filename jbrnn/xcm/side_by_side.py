"""Runs a fit as five programs, which its first call compiles side by side.

XLA compiles one program mostly on one core, and tracing and compiling it cannot overlap. A fit
that no transform encloses also lets the host see whether the clusters need exact distances, which
are a third of the program and seldom run. They are compiled only then.
"""

import dataclasses

import jax
from jax import Array

from jbrnn.runtime import compiling, tuning
from jbrnn.xcm import exact_steps, program
from jbrnn.xcm.arguments import Arguments
from jbrnn.xcm.points import least_variance
from jbrnn.xcm.result import Clusters
from jbrnn.xcm.state import Problem, Rounds, Search, State

_start = compiling.Program(program.start, tuning.CLUSTERS)
_finish = compiling.Program(exact_steps.finish, tuning.CLUSTERS)


def suits(key: Array, arguments: Arguments) -> bool:
    """Returns whether a fit can run in parts: it is not traced, and its rows are on one device.

    Without a sketch, the search's points would be a copy of all rows.
    """
    return arguments.options.sketch and compiling.is_on_one_device((key, arguments))


def fit(key: Array, arguments: Arguments) -> Clusters:
    """Returns what `program.run` does."""
    shapes = _set_up.prepare(key, arguments)
    if shapes is not None:
        key_shape, problem_shapes = shapes
        _prepare(key_shape, _with_rows(problem_shapes, arguments), fast_only=arguments.has_products)
    placed_key, problem = _set_up(key, arguments)
    problem = _with_rows(problem, arguments)
    state = _searched(placed_key, problem, fast_only=arguments.has_products)
    if state is None:
        _prepare(placed_key, problem, fast_only=False)
        state = _searched(placed_key, problem, fast_only=False)
    return _finish(problem, state)


def lacks_exact_distances(problem: Problem, search: Search) -> bool:
    """Returns whether the program has left out exact distances that these clusters need."""
    if not problem.fast_only:
        return False
    least = least_variance(search.variance.dtype, in_half=True)
    return bool(jax.device_get(search.variance) < least)


def _searched(key: Array, problem: Problem, *, fast_only: bool) -> State | None:
    """Searches and descends, or returns None if that needs the exact distances left out."""
    problem = dataclasses.replace(problem, fast_only=fast_only)
    search = _start(key, problem)
    with jax.transfer_guard_device_to_host("allow"):
        search.variance.copy_to_host_async()
    # Rounds on mini-batches are so short that waiting for the variance would cost more than they
    # can waste, so they run while it is on its way.
    if problem.options.search == "mini-batch" or not lacks_exact_distances(problem, search):
        search = search._replace(rounds=_relocate(problem, search))
    if lacks_exact_distances(problem, search):
        return None
    return _descend(problem, search)


def _prepare(key: Array, problem: Problem, *, fast_only: bool) -> None:
    """Starts to compile the programs after `_set_up`, until it comes to one that is not new."""
    searched = dataclasses.replace(problem, fast_only=fast_only)
    search = _start.prepare(key, searched)
    if search is None:
        return
    _relocate.prepare(searched, search)
    state = _descend.prepare(searched, search)
    if state is not None:
        _finish.prepare(problem, state)


@compiling.program(tuning=tuning.CLUSTERS)
def _set_up(key: Array, arguments: Arguments) -> tuple[Array, Problem]:
    """Returns the key on the rows' device, and the problem without x if that would be a copy."""
    problem = arguments.problem()
    x = problem.data.x
    if x.shape == arguments.x.shape and x.dtype == arguments.x.dtype:
        return key, problem.with_x(None)
    return key, problem


def _with_rows(problem: Problem, arguments: Arguments) -> Problem:
    """Puts back the x that `_set_up` left out."""
    if problem.data.x is None:
        return problem.with_x(arguments.x)
    return problem


@compiling.program(tuning=tuning.CLUSTERS)
def _relocate(problem: Problem, search: Search) -> Rounds:
    """Returns the rounds alone, since the search's points would be copied."""
    search, _ = program.relocate(problem, search, problem.options.rounds)
    return search.rounds


@compiling.program(tuning=tuning.CLUSTERS)
def _descend(problem: Problem, search: Search) -> State:
    state = program.select(problem, search)
    state, _ = program.descend(problem, state, problem.options.iterations)
    return state
