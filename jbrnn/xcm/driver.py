"""Runs a fit's program: whole, or in slices for a progress bar or a checkpoint."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jbrnn.core import axes, compiling
from jbrnn.core import progress as host
from jbrnn.core.linalg import full_precision
from jbrnn.core.progress import Progress, Report, Runner
from jbrnn.core.status import Status
from jbrnn.xcm import finishing, program
from jbrnn.xcm.arguments import Arguments
from jbrnn.xcm.problem import State
from jbrnn.xcm.result import Clusters

_compiled: Callable[[Any], Any] = functools.cache(compiling.program(compiling.CLUSTERS))
_exact: Callable[[Any], Any] = functools.cache(full_precision)


class Local(Runner):
    """Compiles each part whole. A stream's runner must see inside, to tell what needs the rows."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return _compiled(function)(*arguments)


def whole(key: Array, arguments: Arguments) -> Clusters:
    """The fit as one traced function."""
    return program.run(
        axes.varying_like(key, (key, arguments), arguments.axis), arguments.problem(key)
    )


def in_slices(
    key: Array, arguments: Arguments, runner: Runner, progress: Progress, state: State | None = None
) -> Clusters:
    """Goes on from a state, if there is one. A fit that is stopped ends with what it has."""
    rounds, steps = map(
        int, jax.device_get((arguments.options.rounds, arguments.options.iterations))
    )
    before, stopped = 0, False

    def describe(done: int, inertia: float) -> tuple[int, str]:
        place = (
            f"round {done} of at most {rounds}"
            if state is None
            else f"step {done - before} on all rows"
        )
        return (done if state is None else rounds), f"{place}, sum of squares {inertia:.7g}"

    with host.listening(progress, rounds + 1, describe) as listen:

        def stops(report: Report) -> bool:
            nonlocal stopped
            stopped = listen(report._replace(done=before + report.done))
            return stopped

        problem = runner.call(_exact(Arguments.problem), arguments)
        if state is None:
            search = runner.call(_exact(program.start), key, problem)
            search, _ = host.in_slices(
                _exact(program.relocate), problem, search, rounds, runner, stops
            )
            before = int(jax.device_get(runner.fetch(search.rounds.done)))
            state = runner.call(_exact(program.select), problem, search)
            del search
        if not runner.anywhere(lambda: [stopped])[0]:
            state, _ = host.in_slices(_exact(program.descend), problem, state, steps, runner, stops)
        if stopped := runner.anywhere(lambda: [stopped])[0]:
            options = dataclasses.replace(problem.options, iterations=jax.device_put(np.int32(0)))
            problem = dataclasses.replace(problem, options=options)
        found = runner.fetch(runner.call(_exact(finishing.finish), problem, state))
    if stopped and jax.device_get(found.status) in (
        Status.CONVERGED,
        Status.ITERATION_LIMIT,
        Status.EMPTY_CLUSTER,
    ):
        return dataclasses.replace(found, status=jax.device_put(np.int32(Status.INTERRUPTED)))
    return found
