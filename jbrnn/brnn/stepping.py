"""A fit one epoch at a time, for callers who write their own loop."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jbrnn.brnn import arguments, implicit, loop, posterior, program
from jbrnn.brnn.model import History, Layout, Model
from jbrnn.brnn.problem import Problem
from jbrnn.brnn.recipe import Iterate, Recipe
from jbrnn.core import trees
from jbrnn.core.checks import Data
from jbrnn.core.linalg import full_precision
from jbrnn.core.status import Status
from jbrnn.core.trees import pytree, static


@pytree
class State:
    """A fit in progress: a pytree that holds its data and settings, so `step` needs no more."""

    _problem: Problem
    _recipe: Recipe
    _now: Iterate
    _layout: Layout = static()

    @property
    def status(self) -> Array:
        """`Status.RUNNING` until the fit stops."""
        return self._now.status

    @property
    def epochs(self) -> Array:
        """How many epochs have run."""
        return self._now.epochs

    def __repr__(self) -> str:
        return f"State(epochs={self.epochs}, status={self.status})"


def init(key: Array, x: Data, y: Data, **settings: Any) -> State:
    """The state that `fit` starts from, given the same arguments. The epoch limit is yours to keep.

    >>> import jbrnn, jax.numpy as jnp
    >>> x = jnp.linspace(-3, 3, 100)
    >>> state = jbrnn.brnn.init(jax.random.key(0), x, jnp.sin(x))
    >>> state, history = jax.lax.scan(lambda s, _: jbrnn.brnn.step(s), state, length=10)
    >>> int(jbrnn.brnn.finish(state, history=history).epochs)
    10
    """
    job = arguments.job(key, x, y, **settings)
    if job.plan.members > 1:
        raise ValueError("A state is one member's. For several, map init and step with jax.vmap.")
    problem, recipe, first = _begin(job.key, job.given, job.plan)
    return State(_problem=problem, _recipe=recipe, _now=first, _layout=job.layout)


def step(state: State) -> tuple[State, History]:
    """Runs one epoch, and gives its entry in the history. A fit that has stopped stays as it is."""
    _require_state(state)
    after, record = _step(state._problem, state._recipe, state._now)
    return dataclasses.replace(state, _now=after), record


def finish(state: State, *, history: History | None = None) -> Model:
    """The model at this state, which can still be stepped on. `history` is `step`'s, stacked."""
    _require_state(state)
    model = _finish(state._problem, state._recipe, state._now, history)
    return dataclasses.replace(model, _layout=state._layout)


def _require_state(state: State) -> None:
    if not isinstance(state, State):
        raise ValueError(
            f"state must come from init or step, not be a {type(state).__name__}. "
            "step returns a pair: state, entry = step(state)."
        )


_begin = jax.jit(full_precision(program.begin), static_argnames="plan")


@jax.jit
@full_precision
def _step(problem: Problem, recipe: Recipe, now: Iterate) -> tuple[Iterate, History]:
    after, record = loop.epoch(problem, recipe, now)
    return trees.where(now.status == Status.RUNNING, after, now), record


@jax.jit
@full_precision
def _finish(problem: Problem, recipe: Recipe, last: Iterate, history: History | None) -> Model:
    history = loop.blank(problem, last) if history is None else history
    return posterior.conclude(problem, recipe, implicit.tracking(problem, last), history)
