"""Runs a fit's program: whole, or in slices for a progress bar, a checkpoint or the cache."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jbrnn.core import axes
from jbrnn.core.status import Status
from jbrnn.runtime import cache, tuning
from jbrnn.runtime import progress as host
from jbrnn.runtime.compiling import Program
from jbrnn.runtime.precision import full_precision
from jbrnn.runtime.progress import Progress, Report, Runner
from jbrnn.xcm import exact_steps, program, side_by_side
from jbrnn.xcm.arguments import Arguments
from jbrnn.xcm.result import Clusters
from jbrnn.xcm.state import Problem, Search, State

# A fit that was stopped reports INTERRUPTED in the place of these.
_UNFINISHED = Status.CONVERGED, Status.ITERATION_LIMIT, Status.EMPTY_CLUSTER

_SMALL = 2**19  # Multiplications in a pass, up to which a fit runs in a fraction of a second.

_compiled: Callable[..., Program] = functools.cache(Program)
_exact: Callable[[Any], Any] = functools.cache(full_precision)


class _Local(Runner):
    """Compiles each part whole. A stream's runner must see inside, to tell what needs the rows."""

    def __init__(self, key: Array, arguments: Arguments, is_small: bool) -> None:
        self.is_small = is_small
        if cache.is_enabled():
            self._prepare(key, arguments)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._program(inspect.unwrap(function))(*arguments)

    def _program(self, part: Callable[..., Any]) -> Program:
        """Returns a part with XLA's options. A small fit's are optimized less."""
        if not self.is_small:
            return _compiled(part, tuning.CLUSTERS)
        if part in (program.start, program.relocate):
            return _compiled(part, tuning.BRIEF)
        return _compiled(part, tuning.ONCE)

    def _prepare(self, key: Array, arguments: Arguments) -> None:
        """Compiles the parts side by side, until it comes to one that the cache holds."""
        problem = self._program(Arguments.problem).prepare(arguments)
        if problem is None:
            return
        search = self._program(program.start).prepare(key, problem)
        if search is None:
            return
        self._program(program.relocate).prepare(problem, search, np.int32(0))
        state = self._program(program.select).prepare(problem, search)
        if state is None:
            return
        self._program(program.descend).prepare(problem, state, np.int32(0))
        self._program(exact_steps.finish).prepare(problem, state)


def whole(key: Array, arguments: Arguments) -> Clusters:
    """Runs the fit as one traced function."""
    key = axes.varying_like(key, (key, arguments), arguments.axis)
    return program.run(key, arguments.problem(key))


def in_parts(key: Array, arguments: Arguments, progress: Progress) -> Clusters:
    """Runs the fit on one device. A small one compiles exact distances only if it needs them."""
    is_small = cache.is_enabled() and arguments.x.size * arguments.k <= _SMALL
    arguments = dataclasses.replace(arguments, fast_only=is_small and arguments.has_products)
    return in_slices(key, arguments, _Local(key, arguments, is_small), progress)


def in_slices(
    key: Array, arguments: Arguments, runner: Runner, progress: Progress, state: State | None = None
) -> Clusters:
    """Runs the fit's loops in slices, and goes on from a state if there is one.

    A fit that is stopped ends with what it has.
    """
    problem: Problem
    options = arguments.options
    max_rounds, max_steps = map(int, jax.device_get((options.rounds, options.iterations)))
    rounds_done = 0  # The steps on all rows are counted on from here.
    is_stopped = False
    inertia = np.nan
    phase = f"round {{}} of at most {max_rounds}"

    def describe(done: int, inertia: float) -> tuple[int, str]:
        """Returns the bar's position and text. The bar is full once the search is over."""
        text = f"{phase.format(done - rounds_done)}, sum of squares {inertia:.7g}"
        if state is None:
            return done, text
        return max_rounds + 1, text

    def stops(report: Report) -> bool:
        nonlocal is_stopped, inertia
        inertia = report.score
        is_stopped = listen(report._replace(done=rounds_done + report.done))
        return is_stopped

    def sliced(part: Callable[..., Any], first: Any, limit: int) -> Any:
        nonlocal is_stopped, problem

        def advance(state: Any, until: int) -> tuple[Any, Report]:
            return runner.call(_exact(part), problem, state, jax.device_put(np.int32(until)))

        last, _ = host.in_slices(advance, first, limit, runner, stops, bool(progress))
        (is_stopped,) = runner.anywhere(lambda: [is_stopped])
        if is_stopped:  # Then no later loop goes on.
            hurried = dataclasses.replace(problem.options, iterations=jax.device_put(np.int32(0)))
            problem = dataclasses.replace(problem, options=hurried)
        return last

    with host.listening(progress, max_rounds + 1, describe) as listen:
        problem = runner.call(_exact(Arguments.problem), arguments)
        if state is None:
            problem, search = _started(key, problem, runner)
            search = sliced(program.relocate, search, max_rounds)
            rounds_done = int(jax.device_get(runner.fetch(search.rounds.done)))
            will_smooth = options.search == "split-merge" and options.stages and not is_stopped
            if will_smooth and not callable(progress):
                phase = "smoothing"
                listen(Report(True, rounds_done, inertia))
            state = runner.call(_exact(program.select), problem, search)
            del search  # This frees the sketch.
        phase = "step {} on all rows"
        if not is_stopped:
            state = sliced(program.descend, state, max_steps)
        clusters = runner.fetch(runner.call(_exact(exact_steps.finish), problem, state))
    if is_stopped and int(jax.device_get(clusters.status)) in _UNFINISHED:
        return dataclasses.replace(clusters, status=jax.device_put(np.int32(Status.INTERRUPTED)))
    return clusters


def _started(key: Array, problem: Problem, runner: Runner) -> tuple[Problem, Search]:
    """Starts the search, and starts it again with exact distances if the clusters need them."""
    search = runner.call(_exact(program.start), key, problem)
    if side_by_side.lacks_exact_distances(problem, search):
        return _started(key, dataclasses.replace(problem, fast_only=False), runner)
    return problem, search
