"""R's calls. Each is the one engine, with Marquardt's damping and the rules of `rules.py`."""

import re
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn import lm, priors
from jbrnn.brnn import arguments, driver
from jbrnn.brnn.data import outcome
from jbrnn.brnn.request import Arguments, Spec
from jbrnn.compat import theta_order
from jbrnn.compat.rules import Change, ForeseeHagan
from jbrnn.core import checks
from jbrnn.core.checks import Data, Table
from jbrnn.core.layout import Layout
from jbrnn.likelihoods import Likelihood, Ordinal
from jbrnn.lm import solvers
from jbrnn.networks.additive import Additive, Part
from jbrnn.networks.dense import Dense
from jbrnn.posterior import members
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling, device
from jbrnn.runtime.progress import Progress


class _Settings(NamedTuple):
    """The arguments that all of R's calls have. `brnn` describes them."""

    normalize: bool
    epochs: int
    mu: float | Array
    mu_dec: float | Array
    mu_inc: float | Array
    mu_max: float | Array
    min_grad: float | Array
    change: float | Array
    theta: Data | None
    solver: lm.Solver | str
    progress: Progress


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
    network = _dense("neurons", neurons)
    table, likelihood, layout = outcome(x, y, None, None)
    settings = _Settings(
        normalize, epochs, mu, mu_dec, mu_inc, mu_max, min_grad, change, theta, solver, progress
    )
    return _fit(key, table, layout, network, likelihood, settings)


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
    x_table, likelihood, x_layout = outcome(x, y, None, None)
    try:
        z_table = checks.table(z, y, None)
    except ValueError as error:
        raise ValueError(re.sub(r"\bx\b", "z", str(error))) from None
    p = x_table.inputs
    q = z_table.inputs
    parts = (
        Part("x", tuple(range(p)), _dense("neurons1", neurons1)),
        Part("z", tuple(range(p, p + q)), _dense("neurons2", neurons2)),
    )
    z_columns = checks.column_names(z)
    columns = None
    if x_layout.columns and z_columns:
        columns = x_layout.columns + z_columns
    layout = Layout(columns, x_layout.y_is_column)
    table = x_table._replace(x=_side_by_side(x_table.x, z_table.x))
    settings = _Settings(
        normalize, epochs, mu, mu_dec, mu_inc, mu_max, min_grad, change, theta, solver, progress
    )
    return _fit(key, table, layout, Additive(parts, output_bias=False), likelihood, settings)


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
    if likelihood is None:
        likelihood = Ordinal()
    if not isinstance(likelihood, Ordinal):
        raise ValueError(f"likelihood must be an Ordinal, not {likelihood!r}.")
    checks.within("change_F", change_F, 0)
    epochs = min(arguments.epoch_limit(epochs), arguments.epoch_limit(iter_EM, "iter_EM"))
    network = _dense("neurons", neurons)
    table, with_classes, layout = outcome(x, y, None, likelihood)
    settings = _Settings(
        normalize, epochs, mu, mu_dec, mu_inc, mu_max, min_grad, change_F, theta, solver, progress
    )
    return _fit(key, table, layout, network, with_classes, settings, change_par)


def coef(model: Model) -> Array:
    """Returns the weights in R's order.

    Args:
        model: From one of R's calls.

    Returns:
        For each neuron its output weight, bias and input weights, (m,).
    """
    members.count(model)
    if getattr(model.mean_function, "output_bias", True):
        raise ValueError("coef needs a model from jbrnn.compat. For others, see model.params.")
    return theta_order.flattened(model.params)


def _dense(name: str, neurons: int) -> Dense:
    return Dense((checks.whole_number(name, neurons),), output_bias=False)


def _fit(
    key: Array,
    table: Table,
    layout: Layout,
    network: Dense | Additive,
    likelihood: Likelihood,
    settings: _Settings,
    change_par: float | Array = 0,
) -> Model:
    """Runs the engine with R's parts. `change_par` is the tolerance for any thresholds."""
    _check(settings, change_par)
    if table.outputs > 1:
        raise ValueError(f"y must have shape (n,), not {table.y.shape}. For more, use jbrnn.fit.")
    theta: Any = settings.theta
    if theta is not None:
        theta = checks.array("theta", theta, theta_order.size(network, table.inputs))
    thresholds = getattr(likelihood, "k", 1) - 1
    method = lm.Method(
        solver=solvers.checked(settings.solver),
        damping=lm.Marquardt(
            settings.mu_dec, settings.mu_inc, mu=settings.mu, mu_max=settings.mu_max
        ),
        stopping=Change(settings.min_grad, settings.change, change_par, thresholds),
    )
    method.check_parts()

    prior: priors.Prior = priors.Shared()
    if isinstance(network, Additive):
        prior = priors.ByGroup()
    scaling: str | bool = False
    if settings.normalize:
        scaling = "range"
    spec = Spec(network, likelihood, prior, scaling, epochs=arguments.epoch_limit(settings.epochs))
    method, updates = arguments.as_arrays((method, ForeseeHagan(theta=theta)), table.dtype)
    request = Arguments(checks.key(key), table, spec, method, updates)
    return driver.run(request, layout, settings.progress)


def _check(settings: _Settings, change_par: float | Array) -> None:
    checks.within("mu_dec", settings.mu_dec, 0, 1)
    checks.within("mu_inc", settings.mu_inc, 1, ends=False)
    checks.within("min_grad", settings.min_grad, 0)
    checks.within("change", settings.change, 0)
    checks.within("change_par", change_par, 0)
    if settings.normalize not in (True, False):
        raise ValueError(f"normalize must be True or False, not {settings.normalize!r}.")


@compiling.program()
def _side_by_side(x: Array, z: Array) -> Array:
    dtype = checks.working_dtype(x, z)
    return jnp.column_stack([x.astype(dtype), z.astype(dtype)])
