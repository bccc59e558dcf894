"""The entry points: each checks its arguments, places them, and calls a compiled core."""

import dataclasses
import functools

import jax
from jax import Array

from jbrnn.brnn import loop, posterior, priors, problem
from jbrnn.brnn.loop import Plan, State
from jbrnn.brnn.model import History, Layout, Model
from jbrnn.brnn.options import Default, Options
from jbrnn.brnn.problem import Problem
from jbrnn.brnn.recipe import Iterate, Recipe
from jbrnn.core import checks, trees
from jbrnn.core.checks import Data, Table
from jbrnn.core.linalg import full_precision
from jbrnn.core.status import Status
from jbrnn.networks.dense import Dense, default_neurons
from jbrnn.networks.network import General, Network

_DEFAULTS = Options()


def fit(
    key: Array,
    x: Data,
    y: Data,
    *,
    neurons: int | None = None,
    network: Network | None = None,
    prior: str = "layer",
    weights: Data | None = None,
    solver: str = "auto",
    options: Options = _DEFAULTS,
) -> Model:
    """Fits a Bayesian regularized network, as one compiled program.

    Levenberg-Marquardt steps lower F = beta E_D + sum_g alpha_g E_g, while alpha and beta move
    towards the maximum of the evidence. x and y are standardised inside.

    Args:
        key: A random key for the starting weights.
        x: The inputs, (n, p) or (n,).
        y: The targets, (n,) or (n, 1).
        neurons: The number of tanh neurons. The default follows from x's shape.
        network: Any other network, in place of `neurons`.
        prior: "layer" gives the input weights an alpha of their own; "shared" has one for all.
        weights: How many times each row counts, (n,). A row of weight 0 may hold anything.
        solver: "primal" factorizes a matrix as wide as the parameters, and "dual" one as wide as
            the rows. They give the same fit, and "auto" takes the smaller.
        options: When to stop.

    Raises:
        ValueError: For a wrong shape or option, for bad values in host arrays, and for a problem
            too large for the device. Bad values in JAX arrays end in `model.status` instead.

    >>> import jbrnn, jax.numpy as jnp
    >>> x = jnp.linspace(-3, 3, 100)
    >>> y = jnp.sin(x) + 0.1 * jax.random.normal(jax.random.key(0), (100,))
    >>> model = jbrnn.fit(jax.random.key(1), x, y)
    >>> jbrnn.Status(int(model.status))
    <Status.CONVERGED: 1>
    >>> bool(abs(jbrnn.predict(model, x) - jnp.sin(x)).max() < 0.15)
    True
    """
    key, table = checks.key(key), checks.table(x, y, weights)
    plan, recipe = _plan(table, neurons, network, prior, solver), Default.of(options, table.dtype)
    return fit_with(key, table, plan, recipe, options.epochs, checks.column_names(x))


def fit_with(
    key: Array, table: Table, plan: Plan, recipe: Recipe, limit: int, columns: checks.Names
) -> Model:
    """A whole fit by any recipe."""
    limit = checks.whole_number("epochs", limit, most=loop.MOST_EPOCHS)
    model = _fit(key, table, recipe, plan, limit)
    return dataclasses.replace(model, _layout=Layout(columns, table.y.ndim == 2))


def init(
    key: Array,
    x: Data,
    y: Data,
    *,
    neurons: int | None = None,
    network: Network | None = None,
    prior: str = "layer",
    weights: Data | None = None,
    solver: str = "auto",
    options: Options = _DEFAULTS,
) -> State:
    """The state that `fit` starts from, given the same arguments. The epoch limit is yours to keep.

    >>> import jbrnn, jax.numpy as jnp
    >>> x = jnp.linspace(-3, 3, 100)
    >>> state = jbrnn.brnn.init(jax.random.key(0), x, jnp.sin(x))
    >>> state, history = jax.lax.scan(lambda s, _: jbrnn.brnn.step(s), state, length=10)
    >>> int(jbrnn.brnn.finish(state, history=history).epochs)
    10
    """
    key, table = checks.key(key), checks.table(x, y, weights)
    plan, recipe = _plan(table, neurons, network, prior, solver), Default.of(options, table.dtype)
    fixed, recipe, first = _start(key, table, recipe, plan)
    layout = Layout(checks.column_names(x), table.y.ndim == 2)
    return State(_problem=fixed, _recipe=recipe, _now=first, _layout=layout)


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


def _plan(
    table: Table, neurons: int | None, network: Network | None, prior: str, solver: str
) -> Plan:
    checks.choice("prior", prior, priors.KINDS)
    checks.choice("solver", solver, problem.SOLVERS)
    if network is None:
        n = len(table.x)
        size = default_neurons(n, table.x.size // n) if neurons is None else neurons
        return Plan(Dense(checks.whole_number("neurons", size)), prior, solver)
    if neurons is not None:
        raise ValueError("Pass neurons for the built-in network, or network, but not both.")
    return Plan(General.of(network), prior, solver)


@functools.partial(jax.jit, static_argnames=("plan", "limit"))
@full_precision
def _fit(key: Array, table: Table, recipe: Recipe, plan: Plan, limit: int) -> Model:
    fixed, recipe, first = _begin(key, table, recipe, plan)
    return posterior.conclude(fixed, recipe, *loop.run(fixed, recipe, first, limit))


def _begin(key: Array, table: Table, recipe: Recipe, plan: Plan) -> tuple[Problem, Recipe, Iterate]:
    recipe = jax.tree.map(lambda setting: setting.astype(table.dtype), recipe)
    fixed, first = loop.start(key, table, plan, recipe)
    return fixed, recipe, first


_start = jax.jit(full_precision(_begin), static_argnames="plan")


@jax.jit
@full_precision
def _step(fixed: Problem, recipe: Recipe, now: Iterate) -> tuple[Iterate, History]:
    after, record = loop.epoch(fixed, recipe, now)
    return trees.where(now.status == Status.RUNNING, after, now), record


@jax.jit
@full_precision
def _finish(fixed: Problem, recipe: Recipe, last: Iterate, history: History | None) -> Model:
    if history is None:
        history = History.blank(fixed.spec.prior.names, last.theta.dtype, shape=(0,))
    return posterior.conclude(fixed, recipe, last, history)
