"""R's calls. Each is the one training loop under R's recipe."""

import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn import arguments, priors, slices
from jbrnn.brnn.likelihoods.classes import Ordinal
from jbrnn.brnn.model import Layout, Model, members
from jbrnn.brnn.plan import SOLVERS, Plan
from jbrnn.brnn.program import Job, epoch_limit
from jbrnn.brnn.start import Given
from jbrnn.compat.recipe import R, Settings
from jbrnn.core import checks
from jbrnn.core.checks import Data, Table
from jbrnn.core.progress import Progress
from jbrnn.networks.additive import Additive, Part, Parts
from jbrnn.networks.dense import Dense, Layers


def brnn(
    key: Array,
    x: Data,
    y: Data,
    *,
    neurons: int = 2,
    normalize: bool = True,
    epochs: int = 1000,
    mu: float | Array = 0.005,
    mu_dec: float | Array = 0.1,
    mu_inc: float | Array = 10,
    mu_max: float | Array = 1e10,
    min_grad: float | Array = 1e-10,
    change: float | Array = 0.001,
    theta: Data | None = None,
    solver: str = "auto",
    progress: Progress = False,
) -> Model:
    """Fits the network that R's `brnn` fits, by the same steps. R's numbers need x64.

    There is no output bias, one alpha serves all weights, and gamma is that of the last epoch.
    This preset never changes. `jbrnn.fit` is more accurate, above all on wide data.

    Args:
        key: A random key for the starting weights. It is not used if `theta` is given.
        normalize: Whether to map each column of x, and y, onto [-1, 1].
        epochs: The most epochs to run.
        mu: The first damping. An accepted step multiplies it by `mu_dec` and a rejected one by
            `mu_inc`; past `mu_max` the fit stops.
        min_grad: The fit stops when no entry of F's gradient is larger.
        change: The fit stops one epoch after F has moved by less than this three times running.
        theta: Starting weights, flat and in R's order (see `coef`).
        solver, progress: As in `jbrnn.fit`.
    """
    table, likelihood, layout = arguments.outcome(x, y, None, None)
    plan = Plan(_dense("neurons", neurons), likelihood, priors.SHARED, solver)
    numbers = mu, mu_dec, mu_inc, mu_max, min_grad, change, 0
    return _fit(key, table, layout, plan, epochs, normalize, numbers, theta, progress)


def brnn_extended(
    key: Array,
    x: Data,
    y: Data,
    z: Data,
    *,
    neurons1: int,
    neurons2: int,
    normalize: bool = True,
    epochs: int = 1000,
    mu: float | Array = 0.005,
    mu_dec: float | Array = 0.1,
    mu_inc: float | Array = 10,
    mu_max: float | Array = 1e10,
    min_grad: float | Array = 1e-10,
    change: float | Array = 0.001,
    theta: Data | None = None,
    solver: str = "auto",
    progress: Progress = False,
) -> Model:
    """Fits the sum of a network on x and one on z, with an alpha each, as R's `brnn_extended` does.

    To predict, pass the new x and z side by side, as from `np.column_stack([x, z])`. `theta` is
    the x network's weights and then the z network's. The other arguments are as in `brnn`.
    """
    left, likelihood, layout = arguments.outcome(x, y, None, None)
    try:
        right = checks.table(z, y, None)
    except ValueError as error:
        raise ValueError(re.sub(r"\bx\b", "z", str(error))) from None
    p, q, names = left.inputs, right.inputs, checks.column_names(z)
    parts = (
        Part("x", tuple(range(p)), _dense("neurons1", neurons1)),
        Part("z", tuple(range(p, p + q)), _dense("neurons2", neurons2)),
    )
    layout = Layout(layout.columns and names and layout.columns + names, layout.y_is_column)
    plan = Plan(Additive(parts, output_bias=False), likelihood, "group", solver)
    numbers = mu, mu_dec, mu_inc, mu_max, min_grad, change, 0
    table = left._replace(x=_side_by_side(left.x, right.x))
    return _fit(key, table, layout, plan, epochs, normalize, numbers, theta, progress)


def brnn_ordinal(
    key: Array,
    x: Data,
    y: Data,
    *,
    neurons: int = 2,
    normalize: bool = True,
    epochs: int = 1000,
    mu: float | Array = 0.005,
    mu_dec: float | Array = 0.1,
    mu_inc: float | Array = 10,
    mu_max: float | Array = 1e10,
    min_grad: float | Array = 1e-10,
    change_F: float | Array = 0.01,
    change_par: float | Array = 0.01,
    iter_EM: int = 1000,
    likelihood: Ordinal | None = None,
    theta: Data | None = None,
    solver: str = "auto",
    progress: Progress = False,
) -> Model:
    """Fits the probit model of R's `brnn_ordinal`. Its thresholds are `model.thresholds`.

    R alternates between weights and thresholds, and its thresholds come out biased. Here both
    take each step together, so the numbers are not R's.

    Args:
        change_F, change_par: The fit stops one epoch after F has moved by less than the first,
            and no threshold by more than the second, three times running.
        iter_EM: Every epoch moves the thresholds, so this limits the epochs too.
        likelihood: An `Ordinal` that counts or names the classes, where y does not show them.
    """
    if not isinstance(likelihood := likelihood or Ordinal(), Ordinal):
        raise ValueError(f"likelihood must be an Ordinal, not {likelihood!r}.")
    table, resolved, layout = arguments.outcome(x, y, None, likelihood)
    plan = Plan(_dense("neurons", neurons), resolved, priors.SHARED, solver)
    checks.within("change_F", change_F, 0)
    numbers = mu, mu_dec, mu_inc, mu_max, min_grad, change_F, change_par
    limit = min(epoch_limit(epochs), epoch_limit(iter_EM, "iter_EM"))
    return _fit(key, table, layout, plan, limit, normalize, numbers, theta, progress)


def coef(model: Model) -> Array:
    """The weights in R's order: for each neuron its output weight, bias and input weights."""
    members(model)
    if getattr(model._network, "output_bias", True):
        raise ValueError("coef needs a model from jbrnn.compat. For others, see model.params.")
    return _flatten(model.params)


def _dense(name: str, neurons: int) -> Dense:
    return Dense((checks.whole_number(name, neurons),), output_bias=False)


def _fit(
    key: Array,
    table: Table,
    layout: Layout,
    plan: Plan,
    epochs: int,
    normalize: bool,
    numbers: tuple[Any, ...],
    theta: Data | None,
    progress: Progress,
) -> Model:
    given = Settings(*numbers)
    checks.choice("solver", plan.solver, SOLVERS)
    checks.within("mu", given.mu, 0, ends=False)
    checks.within("mu_dec", given.mu_dec, 0, 1)
    checks.within("mu_inc", given.mu_inc, 1, ends=False)
    for name in ("mu_max", "min_grad", "change", "change_par"):
        checks.within(name, getattr(given, name), 0)
    if normalize not in (True, False):
        raise ValueError(f"normalize must be True or False, not {normalize!r}.")
    if table.outputs > 1:
        raise ValueError(f"y must have shape (n,), not {table.y.shape}. For more, use jbrnn.fit.")
    if theta is not None:
        theta = checks.place(checks.array("theta", theta, _size(plan, table)), table.dtype)
    settings = Settings(*(checks.place(value, table.dtype) for value in given))
    recipe = R(settings=settings, theta=theta, normalize=bool(normalize))
    job = Job(checks.key(key), Given(table, recipe), plan, epoch_limit(epochs), layout)
    return slices.run(job, progress)


def _size(plan: Plan, table: Table) -> int:
    if isinstance(plan.network, Additive):
        return sum(net.neurons[0] * (len(columns) + 2) for _, columns, net in plan.network.parts)
    assert isinstance(plan.network, Dense)
    return plan.network.neurons[0] * (table.inputs + 2)


@jax.jit
def _side_by_side(x: Array, z: Array) -> Array:
    return jnp.column_stack([a.astype(checks.working_dtype(x, z)) for a in (x, z)])


@jax.jit
def _flatten(params: Layers | Parts) -> Array:
    if isinstance(params, Parts):
        return jnp.concatenate([_flatten(layers) for layers in params.groups.values()])
    return jnp.column_stack([params.weights[1], params.biases[0], params.weights[0].T]).ravel()
