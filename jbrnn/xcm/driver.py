"""Runs a fit's program: whole, or in parts for a progress bar, a checkpoint or the cache."""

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
from jbrnn.xcm import finishing, program
from jbrnn.xcm.arguments import Arguments
from jbrnn.xcm.points import LOW_DIMENSION, least_variance
from jbrnn.xcm.problem import Problem, Search, State
from jbrnn.xcm.result import Clusters

_UNFINISHED = Status.CONVERGED, Status.ITERATION_LIMIT, Status.EMPTY_CLUSTER  # If it was stopped.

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
        small = tuning.BRIEF if part in (program.start, program.relocate) else tuning.ONCE
        return _compiled(part, small if self.is_small else tuning.CLUSTERS)

    def _prepare(self, key: Array, arguments: Arguments) -> None:
        """Compiles the parts side by side."""
        problem = self._program(Arguments.problem).prepare(arguments)
        if search := problem and self._program(program.start).prepare(key, problem):
            self._program(program.relocate).prepare(problem, search, np.int32(0))
            if state := self._program(program.select).prepare(problem, search):
                self._program(program.descend).prepare(problem, state, np.int32(0))
                self._program(finishing.finish).prepare(problem, state)


def whole(key: Array, arguments: Arguments) -> Clusters:
    """The fit as one traced function."""
    key = axes.varying_like(key, (key, arguments), arguments.axis)
    return program.run(key, arguments.problem(key))


def in_parts(key: Array, arguments: Arguments, progress: Progress) -> Clusters:
    """On one device. A small fit compiles the exact distances only if it turns out to need them."""
    is_small = cache.is_enabled() and arguments.x.size * arguments.k <= _SMALL
    has_products = arguments.x.size > LOW_DIMENSION * len(arguments.x)
    arguments = dataclasses.replace(arguments, fast_only=is_small and has_products)
    return in_slices(key, arguments, _Local(key, arguments, is_small), progress)


def in_slices(
    key: Array, arguments: Arguments, runner: Runner, progress: Progress, state: State | None = None
) -> Clusters:
    """Goes on from a state, if there is one. A fit that is stopped ends with what it has."""
    problem: Problem
    options = arguments.options
    rounds, steps = map(int, jax.device_get((options.rounds, options.iterations)))
    before, stopped, score, phase = 0, False, np.nan, f"round {{}} of at most {rounds}"

    def describe(done: int, inertia: float) -> tuple[int, str]:
        text = f"{phase.format(done - before)}, sum of squares {inertia:.7g}"
        return (done if state is None else rounds + 1), text

    def stops(report: Report) -> bool:
        nonlocal stopped, score
        stopped, score = listen(report._replace(done=before + report.done)), report.score
        return stopped

    def sliced(part: Callable[..., Any], first: Any, limit: int) -> Any:
        nonlocal stopped, problem

        def advance(state: Any, until: int) -> tuple[Any, Report]:
            return runner.call(_exact(part), problem, state, jax.device_put(np.int32(until)))

        last, _ = host.in_slices(advance, first, limit, runner, stops, bool(progress))
        if stopped := runner.anywhere(lambda: [stopped])[0]:  # Then no later loop goes on.
            hurried = dataclasses.replace(problem.options, iterations=jax.device_put(np.int32(0)))
            problem = dataclasses.replace(problem, options=hurried)
        return last

    with host.listening(progress, rounds + 1, describe) as listen:
        problem = runner.call(_exact(Arguments.problem), arguments)
        if state is None:
            problem, search = _started(key, problem, runner)
            search = sliced(program.relocate, search, rounds)
            before = int(jax.device_get(runner.fetch(search.rounds.done)))
            smooths = options.search == "split-merge" and options.stages and not stopped
            if smooths and not callable(progress):
                phase = "smoothing"
                listen(Report(True, before, score))
            state = runner.call(_exact(program.select), problem, search)
            del search
        phase = "step {} on all rows"
        state = state if stopped else sliced(program.descend, state, steps)
        found = runner.fetch(runner.call(_exact(finishing.finish), problem, state))
    if stopped and int(jax.device_get(found.status)) in _UNFINISHED:
        return dataclasses.replace(found, status=jax.device_put(np.int32(Status.INTERRUPTED)))
    return found


def _started(key: Array, problem: Problem, runner: Runner) -> tuple[Problem, Search]:
    search = runner.call(_exact(program.start), key, problem)
    least = least_variance(search.variance.dtype, in_half=True)
    if problem.fast_only and jax.device_get(search.variance) < least:
        return _started(key, dataclasses.replace(problem, fast_only=False), runner)
    return problem, search
