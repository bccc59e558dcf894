"""A posterior for weights that were trained elsewhere: a fit whose epochs move only the prior."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import lm
from jbrnn.brnn import arguments, driver
from jbrnn.brnn.options import Options
from jbrnn.brnn.request import Alpha
from jbrnn.core import checks
from jbrnn.core.checks import Data
from jbrnn.core.derivatives import refused
from jbrnn.core.trees import PyTree, Unravel
from jbrnn.likelihoods import Likelihood, Ordinal
from jbrnn.networks import modules
from jbrnn.networks import subset as subsets
from jbrnn.networks.network import General, Network
from jbrnn.posterior.model import Model
from jbrnn.priors import ByInput, Prior
from jbrnn.runtime import device

_KEY = np.zeros(2, np.uint32)  # Nothing is drawn.
_OPTIONS = Options(epochs=200, tolerance=1e-7, patience=3, warmup=0)


class _Accepting(lm.Nielsen):
    """A step of length 0 changes the objective by its rounding, either way."""

    def accepts(self, trial: lm.Trial) -> Array:
        return jnp.isfinite(trial.decrease)


@device.of_data
def laplace(
    network: Network | Callable[[PyTree, Array], Array],
    params: PyTree,
    x: Data,
    y: Data,
    *,
    subset: Any = None,
    center: str = "mode",
    likelihood: Likelihood | None = None,
    prior: Prior | str | PyTree | None = None,
    alpha: Alpha | None = None,
    beta: float | Array | None = None,
    hold: bool = False,
    weights: Data | None = None,
    noise: Data | None = None,
    solver: lm.Solver | str = "auto",
    axis_name: Hashable | None = None,
) -> Model:
    """Returns Laplace's approximation at given weights. The evidence sets the prior and the noise.

    Args:
        network: A `Network`, its `apply(params, x)` alone, or a Flax NNX module.
        params: The trained weights, a pytree of floating-point arrays. They stay as they are. For
            a module they may be None, and an `apply` may also take a module as its params.
        x: The training rows as the network takes them: an array of any shape and dtype, or a
            pytree of them, with a leading axis of rows.
        y: Their targets, (n,) or (n, outputs).
        subset: The arrays that are uncertain: booleans like `params` or its upper part, or names
            in their paths, such as "Dense_2". The default is all.
        center: With "mode" the function's mean is the network's output. "mean" moves that of a
            classifier to the posterior's mean, as `fit` does, which sharpens its probabilities.
        likelihood, prior, alpha, beta, weights, noise, solver, axis_name: As in `fit`.
        hold: Whether alpha and beta keep the values that were given.

    Returns:
        A `Model`, for `predict`, `predictive`, `condition` and the rest.

    >>> import jbrnn
    >>> x = jnp.linspace(-1, 1, 50)[:, None]
    >>> y = 2 * x[:, 0] + 0.1 * jax.random.normal(jax.random.key(0), (50,))
    >>> model = laplace(lambda w, x: x @ w, jnp.array([2.0]), x, y)
    >>> print(jbrnn.predictive(model, x[-1:]).std.round(1))
    [0.1]
    """
    if modules.is_module(network):
        network, of_module = modules.split(network)
        params = of_module if params is None else params
    apply = network.apply if isinstance(network, Network) else network
    if not callable(apply):
        raise ValueError(
            f"network must be a jbrnn.Network, or a function apply(params, x), not {network!r}."
        )
    if modules.is_module(params):
        network, params = modules.split(params, apply)
        apply = network.apply
    checks.choice("center", center, ("mode", "mean"))
    params = _checked_params(params)
    if isinstance(likelihood, Ordinal):
        raise ValueError("Ordinal's thresholds are fitted with the weights, so it needs jbrnn.fit.")
    parsed, layout = arguments.parse(
        checks.key(_KEY),
        x,
        y,
        network=Network(subsets.Zeros(Unravel.of(params)), apply),
        likelihood=likelihood,
        prior=prior,
        alpha=alpha,
        beta=beta,
        standardize=False,
        weights=weights,
        noise=noise,
        solver=solver,
        options=dataclasses.replace(_OPTIONS, hold=hold, damping=_Accepting()),
        axis_name=axis_name,
    )
    spec = dataclasses.replace(parsed.spec, stays_at_mode=center == "mode")
    if isinstance(spec.prior, ByInput):
        raise ValueError('prior="input" needs a network\'s init. Pass a pytree of names instead.')
    if subset is not None:
        whole = spec.mean_function
        assert isinstance(whole, General)
        chosen = subsets.chosen(params, subset)
        part = subsets.Subset(whole.network, whole.outputs, chosen, row_format=whole.row_format)
        spec = dataclasses.replace(spec, mean_function=part)
    trained = jax.tree.map(lambda leaf: checks.place(leaf, parsed.table.dtype), params)
    parsed = refused(parsed._replace(spec=spec, trained=trained), "the arguments of laplace")
    return driver.run(parsed, layout, False)


def _checked_params(params: PyTree) -> PyTree:
    leaves = jax.tree.leaves(params)
    are_floats = [jnp.issubdtype(getattr(a, "dtype", type(a)), jnp.floating) for a in leaves]
    if not leaves or not all(are_floats):
        raise ValueError(
            "params must be a pytree of floating-point arrays. Keep anything else in apply, as "
            "with equinox.partition(model, equinox.is_inexact_array)."
        )
    params = jax.tree.map(lambda leaf: checks.as_numbers("params", leaf), params)
    on_host = [leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, np.ndarray)]
    if not all(np.isfinite(leaf).all() for leaf in on_host):
        raise ValueError("params holds values that are masked or not finite.")
    return params
