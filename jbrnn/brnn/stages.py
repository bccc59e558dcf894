"""The stages of a fit, as pure functions, and the whole fit that they make up.

Every fit is `start.begin`, `advance` and `finish`. An automatic model's second member then takes
the same three steps, from the first one's model.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import lm
from jbrnn.auto import ridge_check, second_member
from jbrnn.auto.second_member import First
from jbrnn.brnn import ending
from jbrnn.brnn.request import Arguments
from jbrnn.brnn.start import Fit, begin
from jbrnn.core import axes, derivatives, trees
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.inference import loop
from jbrnn.inference.loop import Setup
from jbrnn.inference.state import State
from jbrnn.posterior.model import Model
from jbrnn.runtime.progress import Report

T = TypeVar("T")

_NO_DERIVATIVE_OF_HISTORY = (
    "A fit's history has no derivative. With Options(hold=True), the model's own rmse, gamma and "
    "log_evidence have those of the minimum."
)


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
        model = with_ridge_going_on(arguments, model)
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
        return with_members(shared, first.model)
    setup, state = begin_second(shared, first)
    state, _ = advance_second(shared, setup, state, shared.second.plan.schedule.steps)
    return finish_second(shared, first, setup, state)


def begin_second(shared: Fit, first: First) -> tuple[Setup, State]:
    """Returns the second member's setup and first state."""
    second = shared.second
    assert second is not None
    assert shared.counting is not None
    begin = functools.partial(second_member.begin, second.plan, shared.setup, shared.counting)
    setup, state = _each_member(begin, shared, first, second.key, second.start)
    return setup, trees.varying_like(state, (state, setup))


def advance_second(
    shared: Fit, setup: Setup, state: State, until: Array | int
) -> tuple[State, Report]:
    """Runs the second member's steps until it has had `until` of them."""

    def of_member(setup: Setup, state: State) -> tuple[State, Array]:
        state, _ = loop.run(setup, state, until, limit=until, concludes=False)
        return state, state.log.last(state.steps).log_evidence

    state, log_evidence = _each_member(of_member, shared, setup, state)
    return state, _report(state, log_evidence)


def finish_second(shared: Fit, first: First, setup: Setup, last: State) -> Model:
    """Returns the model with both members."""
    assert shared.second is not None
    assert shared.counting is not None
    finish = functools.partial(second_member.finish, shared.counting)
    models = _each_member(finish, shared, setup, last, first, shared.second.start)
    return with_members(shared, models)


def _report(state: State, log_evidence: Array) -> Report:
    return Report((state.status == Status.RUNNING).any(), state.steps.max(), log_evidence.mean())


def with_ridge_going_on(arguments: Arguments, model: Model) -> Model:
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


def _each_member(of_member: Callable[..., T], shared: Fit, *by_member: Any) -> T:
    spec = shared.spec
    if spec.members == 1:
        return of_member(*by_member)
    return axes.batch(of_member, *by_member, over=spec.workers, bytes_each=shared.working_bytes)


def with_members(shared: Fit, models: Model) -> Model:
    """Marks a model as the ensemble that it is, if its arrays have an axis of members."""
    return dataclasses.replace(models, members=shared.spec.members)
