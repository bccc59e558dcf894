"""R's calls. Each is the one engine, with Marquardt's damping and the rules of `rules.py`."""

import re
from typing import Any

import jax.numpy as jnp
from jax import Array

from jbrnn import lm, priors
from jbrnn.brnn import arguments, driver
from jbrnn.brnn.data import outcome
from jbrnn.brnn.request import Arguments, Spec
from jbrnn.compat.rules import Change, ForeseeHagan
from jbrnn.core import checks
from jbrnn.core.checks import Data, Table
from jbrnn.core.layout import Layout
from jbrnn.likelihoods import Likelihood, Ordinal
from jbrnn.lm import solvers
from jbrnn.networks.additive import Additive, Part, Parts
from jbrnn.networks.dense import Dense, Layers
from jbrnn.posterior import members
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling, device
from jbrnn.runtime.progress import Progress


@device.of_data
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
    solver: lm.Solver | str = "auto",
    progress: Progress = False,
) -> Model:
    """Fits the network that R's `brnn` fits, by the same steps. R's numbers need x64.

    There is no output bias, one alpha serves all weights, and gamma is that of the last epoch.
    This preset never changes. `jbrnn.fit` is more accurate, above all on wide data.

    Args:
        key: A random key for the starting weights. It is not used if `theta` is given.
        x, y: The inputs, (n, p), and the targets, (n,).
        neurons: The hidden layer's size.
        normalize: Whether to map each column of x, and y, onto [-1, 1].
        epochs: The most epochs to run.
        mu, mu_dec, mu_inc, mu_max: The first damping, what an accepted and a rejected step multiply
            it by, and the value past which the fit stops.
        min_grad: The fit stops when no entry of F's gradient is larger.
        change: The fit stops one epoch after F has moved by less than this three times running.
        theta: Starting weights, (m,), in R's order (see `coef`).
        solver, progress: As in `jbrnn.fit`.

    Returns:
        A `Model`.
    """
    return _fit(locals(), _dense("neurons", neurons), *outcome(x, y, None, None))


@device.of_data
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
    solver: lm.Solver | str = "auto",
    progress: Progress = False,
) -> Model:
    """Fits the sum of a network on x and one on z, with an alpha each, as R's `brnn_extended` does.

    Args:
        x, z, neurons1, neurons2: Each network's inputs, (n, p) and (n, q), and its size.
        theta: The x network's starting weights and then the z network's, (m,).
        key, y, normalize, epochs, mu, mu_dec, mu_inc, mu_max, min_grad, change, solver, progress:
            As in `brnn`.

    Returns:
        A `Model`, which predicts from the new x and z side by side, (n, p + q).
    """
    left, likelihood, layout = outcome(x, y, None, None)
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
    table = left._replace(x=_side_by_side(left.x, right.x))
    return _fit(locals(), Additive(parts, output_bias=False), table, likelihood, layout)


@device.of_data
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
    solver: lm.Solver | str = "auto",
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
        key, x, y, neurons, normalize, epochs, mu, mu_dec, mu_inc, mu_max, min_grad, theta, solver,
            progress: As in `brnn`, with each row's class in y, (n,).

    Returns:
        A `Model`.
    """
    if not isinstance(likelihood := likelihood or Ordinal(), Ordinal):
        raise ValueError(f"likelihood must be an Ordinal, not {likelihood!r}.")
    checks.within("change_F", change_F, 0)
    epochs = min(arguments.epoch_limit(epochs), arguments.epoch_limit(iter_EM, "iter_EM"))
    settings = locals() | {"change": change_F}
    return _fit(settings, _dense("neurons", neurons), *outcome(x, y, None, likelihood))


def coef(model: Model) -> Array:
    """The weights in R's order.

    Args:
        model: From one of R's calls.

    Returns:
        For each neuron its output weight, bias and input weights, (m,).
    """
    members.count(model)
    if getattr(model.mean_function, "output_bias", True):
        raise ValueError("coef needs a model from jbrnn.compat. For others, see model.params.")
    return _flatten(model.params)


def _dense(name: str, neurons: int) -> Dense:
    return Dense((checks.whole_number(name, neurons),), output_bias=False)


def _fit(
    r: dict[str, Any],
    network: Dense | Additive,
    table: Table,
    likelihood: Likelihood,
    layout: Layout,
) -> Model:
    """`r` has the call's arguments by name."""
    checks.within("mu_dec", r["mu_dec"], 0, 1)
    checks.within("mu_inc", r["mu_inc"], 1, ends=False)
    changes = {name: r.get(name, 0) for name in ("min_grad", "change", "change_par")}
    for name, value in changes.items():
        checks.within(name, value, 0)
    if r["normalize"] not in (True, False):
        raise ValueError(f"normalize must be True or False, not {r['normalize']!r}.")
    if table.outputs > 1:
        raise ValueError(f"y must have shape (n,), not {table.y.shape}. For more, use jbrnn.fit.")
    if isinstance(network, Additive):
        size = sum(own.neurons[0] * (len(columns) + 2) for _, columns, own in network.parts)
    else:
        size = network.neurons[0] * (table.inputs + 2)
    theta: Any = None if r["theta"] is None else checks.array("theta", r["theta"], size)
    method = lm.Method(
        solver=solvers.checked(r["solver"]),
        damping=lm.Marquardt(r["mu_dec"], r["mu_inc"], mu=r["mu"], mu_max=r["mu_max"]),
        stopping=Change(**changes, thresholds=getattr(likelihood, "k", 1) - 1),
    )
    method.check_parts()
    prior = priors.ByGroup() if isinstance(network, Additive) else priors.Shared()
    scaling, epochs = "range" if r["normalize"] else False, arguments.epoch_limit(r["epochs"])
    spec = Spec(network, likelihood, prior, scaling, epochs=epochs)
    rules = arguments.as_arrays((method, ForeseeHagan(theta=theta)), table.dtype)
    parsed = Arguments(checks.key(r["key"]), table, spec, *rules)
    return driver.run(parsed, layout, r["progress"])


@compiling.program()
def _side_by_side(x: Array, z: Array) -> Array:
    return jnp.column_stack([a.astype(checks.working_dtype(x, z)) for a in (x, z)])


@compiling.program()
def _flatten(params: Layers | Parts) -> Array:
    if isinstance(params, Parts):
        return jnp.concatenate([_flatten(layers) for layers in params.groups.values()])
    return jnp.column_stack([params.weights[1], params.biases[0], params.weights[0].T]).ravel()
