"""Runs a fit from the host: as one program, or with a program for each of its stages.

Stages compile side by side, and those that only pass over a few rows need little optimization. So a
fit that is slow to compile is run in stages too, and not only one that is watched or cached. Unless
it is watched, the host reads nothing between them.

A watched fit needs no callback, which would keep its programs out of any cache.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jbrnn.auto.second_member import First
from jbrnn.brnn import costs, differentiation, stages
from jbrnn.brnn.request import Arguments
from jbrnn.brnn.start import Fit, begin
from jbrnn.core.layout import Layout
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.inference.state import State
from jbrnn.posterior import members
from jbrnn.posterior.model import Model
from jbrnn.runtime import blas, cache, compiling, device, tuning
from jbrnn.runtime import progress as host
from jbrnn.runtime.compiling import Program
from jbrnn.runtime.progress import Progress, Report, Runner

T = TypeVar("T")

_LOCAL = Runner()


class _Programs(NamedTuple):
    """The program of each stage."""

    begin: Program
    advance: Program
    finish: Program
    begin_second: Program
    advance_second: Program
    finish_second: Program


class _Calls(NamedTuple):
    """Calls a fit's programs, and in this process with the threads that suit their matrices."""

    runner: Runner
    of_fit: Arguments

    def of_rounds(self, program: Program[T], *arguments: Any) -> T:
        return self._call(program, arguments, costs.width_of_rounds)

    def of_ending(self, program: Program[T], *arguments: Any) -> T:
        return self._call(program, arguments, costs.width)

    def _call(
        self, program: Program[T], arguments: tuple[Any, ...], width: Callable[[Arguments], int]
    ) -> T:
        if self.runner is not _LOCAL:
            return self.runner.call(program, *arguments)
        return blas.run(lambda: self.runner.call(program, *arguments), width(self.of_fit))


def compiled(part: Callable[..., T], tuned: tuning.Tuning = tuning.NETWORKS) -> Program[T]:
    """Returns a part of a fit as a program, of which there is one for each process."""
    return _program(part, tuned)


def tuning_of_rounds(arguments: Arguments) -> tuning.Tuning:
    """Returns XLA's options for a program that holds this fit's loop."""
    if costs.is_small(arguments):
        return tuning.BRIEF
    return tuning.NETWORKS


def run(arguments: Arguments, layout: Layout, progress: Progress, runner: Runner = _LOCAL) -> Model:
    """Runs a fit, and returns its model in the caller's layout."""
    host.check(progress)
    arguments = differentiation.of_whole_fit(arguments)
    calls = _Calls(runner, arguments)
    if progress or runner.sliced:
        host.require_untraced(arguments)
        model = _in_slices(arguments, calls, progress)
    elif runner is _LOCAL and _gains_from_stages(arguments):
        model = _in_stages(arguments, calls)
    else:
        whole = compiled(stages.fit, tuning_of_rounds(arguments))
        model = runner.fetch(calls.of_rounds(whole, arguments))
    return for_the_caller(model, layout)


def for_the_caller(model: Model, layout: Layout) -> Model:
    """Returns a program's result as the caller gets it."""
    return members.linear_if_chosen(dataclasses.replace(model, layout=layout))


@functools.cache
def _program(part: Callable[..., T], tuned: tuning.Tuning) -> Program[T]:
    return Program(part, tuned)


def _gains_from_stages(arguments: Arguments) -> bool:
    """Returns whether they save more compiling than is worth their millisecond of each call."""
    if cache.is_enabled():
        return not compiling.traced(arguments)
    if arguments.terms is None:
        return False
    has_light_ends = device.on_cpu() and costs.has_light_ends(arguments)
    if not has_light_ends and arguments.second is None:
        return False
    return compiling.is_on_one_device(arguments)  # This walks all the arguments, so it comes last.


def _programs(arguments: Arguments) -> _Programs:
    of_rounds = tuning_of_rounds(arguments)
    of_ends = of_rounds
    if costs.has_light_ends(arguments):
        of_ends = tuning.ONCE
    # Unless the noise is normal, the second member's posterior takes some rounds for its sites.
    of_last = of_rounds
    if arguments.spec.likelihood.has_normal_noise:
        of_last = of_ends
    return _Programs(
        begin=compiled(begin, of_ends),
        advance=compiled(stages.advance, of_rounds),
        finish=compiled(stages.finish, of_ends),
        begin_second=compiled(stages.begin_second, of_ends),
        advance_second=compiled(stages.advance_second, of_rounds),
        finish_second=compiled(stages.finish_second, of_last),
    )


def _in_stages(arguments: Arguments, calls: _Calls) -> Model:
    """Runs each stage to its end."""
    programs = _programs(arguments)
    _compile_side_by_side(arguments, programs)
    shared, state = calls.of_rounds(programs.begin, arguments)
    epochs = np.int32(arguments.spec.epochs)
    state, _, evaluation = calls.of_rounds(programs.advance, shared, state, epochs, np.True_)
    first = calls.of_ending(programs.finish, shared, state, evaluation, np.False_)
    del evaluation  # It holds a factorization, and the second member needs that room.
    if arguments.second is None:
        model = stages.with_members(shared, first.model)
    else:
        setup, state = calls.of_rounds(programs.begin_second, shared, first)
        steps = np.int32(arguments.second.schedule.steps)
        state, _ = calls.of_rounds(programs.advance_second, shared, setup, state, steps)
        model = calls.of_ending(programs.finish_second, shared, first, setup, state)
    return _with_any_ridge(arguments, model, calls)


def _in_slices(arguments: Arguments, calls: _Calls, progress: Progress) -> Model:
    """Runs the stages, and reports to the listener and the runner between slices of the epochs."""
    runner = calls.runner
    programs = _programs(arguments)

    def advanced(state: State, until: int, concludes: bool = False) -> tuple[State, Report, PyTree]:
        settings = jax.device_put((np.int32(until), np.bool_(concludes)))
        return calls.of_rounds(programs.advance, shared, state, *settings)

    with host.listening(progress, costs.most_epochs(arguments)) as stops:
        if runner is _LOCAL:
            _compile_side_by_side(arguments, programs)
        shared, first_state = calls.of_rounds(programs.begin, arguments)
        state, was_cut = host.in_slices(
            lambda state, until: advanced(state, until)[:2],
            runner.resume(shared, first_state),
            arguments.spec.epochs,
            runner,
            stops,
            bool(progress),
        )
        evaluation = None
        if arguments.terms is not None:
            _, _, evaluation = advanced(state, 0, concludes=True)
        interrupted = jax.device_put(np.bool_(was_cut))
        first = calls.of_ending(programs.finish, shared, state, evaluation, interrupted)
        if arguments.second is None:
            model = stages.with_members(shared, first.model)
        else:
            model = _second_in_slices(shared, first, calls, stops, bool(progress))
        model = _with_any_ridge(arguments, model, calls)
        return jax.block_until_ready(runner.fetch(model))


def _second_in_slices(
    shared: Fit, first: First, calls: _Calls, stops: Callable[[Report], bool], is_watched: bool
) -> Model:
    """Fits the second member, unless the first was interrupted.

    No checkpoint holds its state, since it takes a fixed and small number of steps.
    """
    assert shared.second is not None
    runner = calls.runner
    programs = _programs(calls.of_fit)
    statuses, epochs = jax.device_get(runner.fetch((first.model.status, first.model.epochs)))
    if np.any(statuses == Status.INTERRUPTED):
        return stages.with_members(shared, first.model)

    def advanced(state: State, until: int) -> tuple[State, Report]:
        until_on_device = jax.device_put(np.int32(until))
        return calls.of_rounds(programs.advance_second, shared, setup, state, until_on_device)

    def stops_after_first(report: Report) -> bool:
        return stops(report._replace(done=report.done + int(epochs.max())))

    setup, state = calls.of_rounds(programs.begin_second, shared, first)
    steps = shared.second.plan.schedule.steps
    state, _ = host.in_slices(
        advanced, state, steps, runner, stops_after_first, is_watched, saves=False
    )
    return calls.of_ending(programs.finish_second, shared, first, setup, state)


def _with_any_ridge(arguments: Arguments, model: Model, calls: _Calls) -> Model:
    if arguments.of_ridge is None:
        return model
    return calls.of_rounds(compiled(stages.with_ridge_going_on), arguments, model)


def _compile_side_by_side(arguments: Arguments, programs: _Programs) -> None:
    """Starts to compile the stages that are new. Each is traced while those before it compile."""
    shapes = programs.begin.prepare(arguments)
    if shapes is None:
        return
    shared, state = shapes
    advanced = programs.advance.prepare(shared, state, np.int32(0), np.False_)
    if advanced is None:
        return
    _, _, evaluation = advanced
    first = programs.finish.prepare(shared, state, evaluation, np.False_)
    if first is None or arguments.second is None:
        return
    second = programs.begin_second.prepare(shared, first)
    if second is not None:
        programs.advance_second.prepare(shared, *second, np.int32(0))
        programs.finish_second.prepare(shared, first, *second)
