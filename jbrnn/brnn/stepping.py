"""A fit one epoch at a time, for callers who write their own loop."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jbrnn.brnn import arguments, differentiation, driver, stages, start
from jbrnn.brnn.start import Fit
from jbrnn.core import checks, trees
from jbrnn.core.checks import Data
from jbrnn.core.layout import Layout
from jbrnn.core.trees import PyTree, pytree, static
from jbrnn.inference import loop
from jbrnn.inference.history import History
from jbrnn.inference.state import State as LoopState
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling, device


@pytree
class State:
    """A fit in progress: a pytree that holds its data and settings, so `step` needs no more.

    Attributes:
        params, alpha, beta, thresholds: As on a `Model`.
        gamma: The effective number of parameters that the last epoch found.
        mu: The damping that the next epoch tries first.
        status, epochs: `Status.RUNNING` until the fit stops, and how many epochs have run.
    """

    _fit: Fit
    _state: LoopState
    _layout: Layout = static()

    @property
    def params(self) -> PyTree:
        return self._fit.setup.training.mean.unravel(self._state.optimizer.params)

    @property
    def alpha(self) -> dict[str, Array]:
        return self._fit.setup.training.partition.by_name(self._state.hyper.alpha)

    @property
    def beta(self) -> Array:
        return self._state.hyper.beta

    @property
    def thresholds(self) -> Array:
        return self._fit.setup.training.noise_at(self._state.point).thresholds

    @property
    def gamma(self) -> Array:
        return self._state.gamma

    @property
    def mu(self) -> Array:
        return self._state.optimizer.mu

    @property
    def status(self) -> Array:
        return self._state.status

    @property
    def epochs(self) -> Array:
        return self._state.steps

    @device.of_data
    def replace(self, **changes: Any) -> "State":
        """Returns a copy with other values.

        Args:
            **changes: Any attributes but `epochs`, in their own shapes. `alpha` may be one number,
                or name only some groups. A `status` starts the stopping rule afresh.

        Returns:
            The new `State`.
        """
        checks.single(self.status, "state")
        dtype = self.mu.dtype
        for name, value in changes.items():
            checks.choice("What to replace", name, _REPLACEABLE)
            if name in ("alpha", "beta", "mu"):
                value = arguments.hyperparameter(name, value, dtype)
            changes[name] = jax.tree.map(lambda a: checks.place(a, dtype), value)
        return dataclasses.replace(self, _state=_replaced(self, changes))

    def __repr__(self) -> str:
        return f"State({trees.shown(self, 'epochs', 'status', 'gamma', 'mu')})"


_REPLACEABLE = "params", "alpha", "beta", "thresholds", "gamma", "mu", "status"


@device.of_data
def init(key: Array, x: Data, y: Data, **settings: Any) -> State:
    """Returns the state that `fit` starts from. The epoch limit is yours to keep.

    Args:
        key, x, y, **settings: As in `fit`, for one member: x is (n, p), and y (n,) or (n, outputs).

    Returns:
        A running `State`.

    >>> import jax.numpy as jnp
    >>> x = jnp.linspace(-3, 3, 100)
    >>> state = init(jax.random.key(0), x, jnp.sin(x))
    >>> state, history = jax.lax.scan(lambda s, _: step(s), state.replace(mu=100), length=10)
    >>> int(finish(state, history=history).epochs)
    10
    """
    parsed, layout = arguments.parse(key, x, y, **settings)
    if parsed.spec.members > 1:
        raise ValueError("A state is one member's. For several, map init and step with jax.vmap.")
    parsed = differentiation.of_single_steps(parsed)
    one_epoch = parsed._replace(spec=dataclasses.replace(parsed.spec, epochs=1))
    fit, first = driver.compiled(start.begin)(one_epoch)
    return State(_fit=fit, _state=first, _layout=layout)


@device.of_data
def step(state: State) -> tuple[State, History]:
    """Runs one epoch. A fit that has stopped stays as it is.

    Args:
        state: From `init` or `step`.

    Returns:
        The next `State`, and the last epoch's `History`, without an axis for the epochs.
    """
    _check(state)
    stepped, entry = _step(state._fit, state._state)
    return dataclasses.replace(state, _state=stepped), entry


@device.of_data
def finish(state: State, *, history: History | None = None) -> Model:
    """Returns the model at this state, which can still be stepped on.

    Args:
        state: From `init` or `step`.
        history: `step`'s entries stacked, (epochs, ...), for the model to keep.

    Returns:
        A `Model`.
    """
    _check(state)
    model = driver.compiled(_finish)(state._fit, state._state, history)
    return driver.for_the_caller(model, state._layout)


def _check(state: State) -> None:
    if not isinstance(state, State):
        raise ValueError(
            f"state must come from init or step, not be a {type(state).__name__}. "
            "step returns a pair: state, entry = step(state)."
        )


@compiling.program()
def _step(fit: Fit, state: LoopState) -> tuple[LoopState, History]:
    until = state.steps + 1
    state, _ = loop.run(fit.setup, state, until, limit=until, concludes=False)
    return state, state.log.last(state.steps)


def _finish(fit: Fit, state: LoopState, history: History | None) -> Model:
    _, evaluation = loop.step(fit.setup, state, 0, 0, is_last=jnp.ones((), bool))
    model = stages.with_second_member(fit, stages.finish(fit, state, evaluation, False))
    return dataclasses.replace(model, history=history or trees.take(model.history, slice(0)))


@compiling.program()
def _replaced(state: State, changes: dict[str, PyTree]) -> LoopState:
    def new(name: str) -> PyTree:
        """Returns an attribute's value after the changes, in its own dtype."""
        old = getattr(state, name)
        value = changes.get(name, old)
        if len({jax.tree.structure(value), jax.tree.structure(old)}) > 1:
            raise ValueError(f"{name} must have the structure of state.{name}.")
        for leaf, old_leaf in zip(jax.tree.leaves(value), jax.tree.leaves(old), strict=True):
            checks.shaped(name, leaf, old_leaf.shape)
        return jax.tree.map(lambda leaf, old_leaf: leaf.astype(old_leaf.dtype), value, old)

    training = state._fit.setup.training
    before = state._state
    params, _ = ravel_pytree((new("params"), new("thresholds")))
    optimizer = before.optimizer._replace(params=params, mu=new("mu"), status=new("status"))
    if "status" in changes:
        optimizer = optimizer._replace(stopping=training.method.stopping.init(params))
    hyper = start.with_given(training, before.hyper, changes.get("alpha"), changes.get("beta"))
    after = before._replace(optimizer=optimizer, hyper=hyper, gamma=new("gamma"))
    return trees.varying_like(after, before)
