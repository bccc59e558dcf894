"""Every fit is `begin`, `advance` and `finish`: as one program, or called in turn from the host.

An automatic model's second member then takes the same three steps, from the first one's model.

A watched fit needs no callback, which would keep its programs out of any cache.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn import lm
from jbrnn.auto import ridge_check, second_member
from jbrnn.auto.second_member import First
from jbrnn.brnn import costs, differentiation, ending
from jbrnn.brnn.request import Arguments
from jbrnn.brnn.start import Fit, begin
from jbrnn.core import axes, derivatives, trees
from jbrnn.core.layout import Layout
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.inference import loop
from jbrnn.inference.loop import Setup
from jbrnn.inference.state import State
from jbrnn.posterior import members
from jbrnn.posterior.model import Model
from jbrnn.runtime import blas, cache, compiling, tuning
from jbrnn.runtime import progress as host
from jbrnn.runtime.compiling import Program
from jbrnn.runtime.progress import Progress, Report, Runner

T = TypeVar("T")

_LOCAL = Runner()
_SMALL = 2**16  # Up to this many inputs in all, a fit's ends cost next to nothing to run.
_NO_DERIVATIVE_OF_HISTORY = (
    "A fit's history has no derivative. With Options(hold=True), the model's own rmse, gamma and "
    "log_evidence have those of the minimum."
)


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


@functools.cache
def compiled(part: Callable[..., T], tuned: tuning.Tuning = tuning.NETWORKS) -> Program[T]:
    """Returns a part of a fit as a program, of which there is one for each process."""
    return Program(part, tuned)


def run(arguments: Arguments, layout: Layout, progress: Progress, runner: Runner = _LOCAL) -> Model:
    """Runs a fit, and returns its model in the caller's layout."""
    host.check(progress)
    arguments = differentiation.of_whole_fit(arguments)
    return for_the_caller(_run(arguments, progress, runner), layout)


def for_the_caller(model: Model, layout: Layout) -> Model:
    """Returns a program's result as the caller gets it."""
    return members.linear_if_chosen(dataclasses.replace(model, layout=layout))


def fit(arguments: Arguments) -> Model:
    """Returns the whole fit. Derivatives go round the loop, by way of the minimum that it finds."""
    shared, first = begin(arguments)
    epochs = shared.spec.epochs

    def of_member(first: State) -> First:
        setup, state = lax.stop_gradient((shared.setup, first))
        last, evaluation = loop.run(setup, state, epochs, limit=epochs, concludes=True)
        return ending.model(shared, last, evaluation, False, first)

    model = with_second_member(shared, _each_member(of_member, shared, first))
    if arguments.of_ridge is not None:
        model = _with_ridge_going_on(arguments, model)
    history = derivatives.undefined(model.history, model.log_evidence, _NO_DERIVATIVE_OF_HISTORY)
    return dataclasses.replace(model, history=history)


def advance(
    shared: Fit, state: State, until: Array | int, concludes: Array | bool
) -> tuple[State, Report, PyTree]:
    """Runs epochs until each member stops, or has had `until` of them and completed its round.

    If it `concludes`, the third result is what `finish` takes.
    """

    def of_member(state: State) -> tuple[State, Array, PyTree]:
        limit = shared.spec.epochs
        state, evaluation = loop.run(shared.setup, state, until, limit=limit, concludes=concludes)
        return state, state.log.last(state.steps).log_evidence, evaluation

    state, log_evidence, evaluation = _each_member(of_member, shared, state)
    return state, _report(state, log_evidence), evaluation


def finish(shared: Fit, last: State, evaluation: PyTree, interrupted: Array | bool) -> First:
    """Returns the model of a fit that `advance` has concluded, as yet without a second member."""

    def of_member(last: State, evaluation: PyTree) -> First:
        return ending.model(shared, last, evaluation, interrupted)

    return _each_member(of_member, shared, last, evaluation)


def with_second_member(shared: Fit, first: First) -> Model:
    """Returns the whole model, after fitting any second member."""
    if shared.second is None:
        return _with_members(shared, first.model)
    setup, state = _begin_second(shared, first)
    state, _ = _advance_second(shared, setup, state, shared.second.plan.schedule.steps)
    return _finish_second(shared, first, setup, state)


def _begin_second(shared: Fit, first: First) -> tuple[Setup, State]:
    second = shared.second
    assert second is not None
    assert shared.counting is not None
    begin = functools.partial(second_member.begin, second.plan, shared.setup, shared.counting)
    setup, state = _each_member(begin, shared, first, second.key, second.start)
    return setup, trees.varying_like(state, (state, setup))


def _advance_second(
    shared: Fit, setup: Setup, state: State, until: Array | int
) -> tuple[State, Report]:
    def of_member(setup: Setup, state: State) -> tuple[State, Array]:
        state, _ = loop.run(setup, state, until, limit=until, concludes=False)
        return state, state.log.last(state.steps).log_evidence

    state, log_evidence = _each_member(of_member, shared, setup, state)
    return state, _report(state, log_evidence)


def _finish_second(shared: Fit, first: First, setup: Setup, last: State) -> Model:
    assert shared.second is not None
    assert shared.counting is not None
    finish = functools.partial(second_member.finish, shared.counting)
    models = _each_member(finish, shared, setup, last, first, shared.second.start)
    return _with_members(shared, models)


def _report(state: State, log_evidence: Array) -> Report:
    return Report((state.status == Status.RUNNING).any(), state.steps.max(), log_evidence.mean())


def _run(arguments: Arguments, progress: Progress, runner: Runner) -> Model:
    """Runs one program, or three for each member if the fit is watched or they are cached."""
    is_cached = cache.is_enabled() and runner is _LOCAL and not compiling.traced(arguments)
    calls = _Calls(runner, arguments)
    if not (progress or runner.sliced or is_cached):
        return runner.fetch(calls.of_rounds(compiled(fit), arguments))
    host.require_untraced(arguments)
    of_ends: tuning.Tuning = tuning.NETWORKS
    if is_cached and arguments.terms is None and arguments.table.x.size <= _SMALL:
        of_ends = tuning.ONCE
    programs = compiled(begin, of_ends), compiled(advance), compiled(finish, of_ends)
    begin_program, advance_program, finish_program = programs
    limit = arguments.spec.epochs

    def advanced(state: State, until: int, concludes: bool = False) -> tuple[State, Report, PyTree]:
        settings = jax.device_put((np.int32(until), np.bool_(concludes)))
        return calls.of_rounds(advance_program, shared, state, *settings)

    with host.listening(progress, costs.most_epochs(arguments)) as stops:
        if is_cached:
            _compile_side_by_side(arguments, *programs)
        shared, first_state = calls.of_rounds(begin_program, arguments)
        state, was_cut = host.in_slices(
            lambda state, until: advanced(state, until)[:2],
            runner.resume(shared, first_state),
            limit,
            runner,
            stops,
            bool(progress),
        )
        evaluation = None
        if arguments.terms is not None:
            _, _, evaluation = advanced(state, 0, concludes=True)
        interrupted = jax.device_put(np.bool_(was_cut))
        first = calls.of_ending(finish_program, shared, state, evaluation, interrupted)
        if arguments.second is None:
            model = _with_members(shared, first.model)
        else:
            model = _run_second(shared, first, calls, stops, bool(progress))
        if arguments.of_ridge is not None:
            model = calls.of_rounds(compiled(_with_ridge_going_on), arguments, model)
        return jax.block_until_ready(runner.fetch(model))


def _run_second(
    shared: Fit, first: First, calls: _Calls, stops: Callable[[Report], bool], is_watched: bool
) -> Model:
    """Fits the second member in slices, unless the first was interrupted.

    No checkpoint holds its state, since it takes a fixed and small number of steps.
    """
    assert shared.second is not None
    runner = calls.runner
    statuses, epochs = jax.device_get(runner.fetch((first.model.status, first.model.epochs)))
    if np.any(statuses == Status.INTERRUPTED):
        return _with_members(shared, first.model)

    def advanced(state: State, until: int) -> tuple[State, Report]:
        until_on_device = jax.device_put(np.int32(until))
        return calls.of_rounds(compiled(_advance_second), shared, setup, state, until_on_device)

    def stops_after_first(report: Report) -> bool:
        return stops(report._replace(done=report.done + int(epochs.max())))

    setup, state = calls.of_rounds(compiled(_begin_second), shared, first)
    steps = shared.second.plan.schedule.steps
    state, _ = host.in_slices(
        advanced, state, steps, runner, stops_after_first, is_watched, saves=False
    )
    return calls.of_ending(compiled(_finish_second), shared, first, setup, state)


def _with_ridge_going_on(arguments: Arguments, model: Model) -> Model:
    """Fits the linear model too, for the members that have started as ridge regression."""
    assert arguments.of_ridge is not None
    choice, spec, start, alpha = arguments.of_ridge
    # The other members have zeros here, whose NaN would reach any derivative.
    usable = {name: jnp.where(choice > 0, values, 1) for name, values in start.alpha.items()}
    of_linear = arguments._replace(
        spec=dataclasses.replace(spec, workers=arguments.spec.workers),
        method=arguments.method._replace(solver=lm.Solver()),
        start=dataclasses.replace(start, alpha=usable),
        alpha=alpha,
        of_ridge=None,
    )

    def linear_fit() -> Model:
        return dataclasses.replace(fit(of_linear), history=None)  # type: ignore[arg-type]

    linear = trees.zeros_unless(trees.in_any(jnp.any(choice > 0)), linear_fit)
    if choice.ndim:
        return jax.vmap(ridge_check.with_winner)(model, linear, choice)
    return ridge_check.with_winner(model, linear, choice)


def _compile_side_by_side(
    arguments: Arguments, begin_program: Program, advance_program: Program, finish_program: Program
) -> None:
    """Starts to compile what the cache lacks. Each program is traced while the last compiles."""
    shapes = begin_program.prepare(arguments)
    if shapes is None:
        return
    advanced = advance_program.prepare(*shapes, np.int32(0), np.False_)
    if advanced is None:
        return
    _, _, evaluation = advanced
    first = finish_program.prepare(*shapes, evaluation, np.False_)
    if first is None or arguments.second is None:
        return
    shared, _ = shapes
    second = compiled(_begin_second).prepare(shared, first)
    if second is not None:
        compiled(_advance_second).prepare(shared, *second, np.int32(0))
        compiled(_finish_second).prepare(shared, first, *second)


def _each_member(of_member: Callable[..., T], shared: Fit, *by_member: Any) -> T:
    spec = shared.spec
    if spec.members == 1:
        return of_member(*by_member)
    return axes.batch(of_member, *by_member, over=spec.workers, bytes_each=shared.working_bytes)


def _with_members(shared: Fit, models: Model) -> Model:
    return dataclasses.replace(models, members=shared.spec.members)
