"""The objective F as a plain function, for `jax.grad` and for other optimizers."""

import functools
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jbrnn.brnn import arguments, priors
from jbrnn.brnn.likelihoods.base import Likelihood, Noise
from jbrnn.brnn.likelihoods.classes import Classes
from jbrnn.brnn.priors import Prior
from jbrnn.brnn.problem import Spec, Units
from jbrnn.core import axes, checks, scaling, trees
from jbrnn.core.checks import Data, Table
from jbrnn.core.linalg import full_precision
from jbrnn.core.trees import PyTree
from jbrnn.networks import building
from jbrnn.networks.dense import Activation
from jbrnn.networks.network import Architecture, Network


def objective(
    params: PyTree,
    x: Data,
    y: Data,
    *,
    alpha: float | Array | Mapping[str, float | Array],
    beta: float | Array = 1.0,
    thresholds: Data = (),
    activation: Activation | None = None,
    groups: building.Groups | None = None,
    network: Network | None = None,
    likelihood: Likelihood | None = None,
    prior: str | PyTree | None = None,
    weights: Data | None = None,
    axis_name: Hashable | None = None,
) -> Array:
    """F = beta sum_i weights_i (y_i - f(x_i))^2 + sum_g alpha_g |theta_g|^2.

    Another likelihood replaces the first term by minus its log, less what f does not move. x and
    y are taken as they are. To get a fitted model's F, scale them first with
    `model.x_scaling.apply` and `model.y_scaling.apply`.

    Args:
        params: Parameters like a model's, of the built-in network or of `network`.
        alpha: One number for all parameters, or one for each group as in `model.alpha`.
        beta, thresholds: As on a model. The other arguments are as in `fit`.

    >>> line = Network(init=lambda key, x: jnp.zeros(1), apply=lambda w, x: x @ w)
    >>> float(objective(jnp.ones(1), [1, 2], [2, 2], alpha=0.5, beta=3, network=line))
    3.5
    """
    table, likelihood, layout = arguments.outcome(x, y, weights, likelihood, axis_name)
    shape = len(table.x), table.inputs, likelihood.outputs(table.outputs)
    built = building.behind(params, shape, layout.columns, activation, groups, network)
    alpha = alpha if isinstance(alpha, Mapping) else {priors.SHARED: alpha}
    for name, value in [("beta", beta), *(("alpha", value) for value in alpha.values())]:
        if not getattr(value, "ndim", 0):
            checks.within(name, value, 0)
    if prior is None:
        prior = priors.SHARED if set(alpha) == {priors.SHARED} else "layer"
    ordered = isinstance(likelihood, Classes) and likelihood.ordered and layout.classes
    cuts = checks.array("thresholds", thresholds, len(ordered.values) - 1 if ordered else 0)
    params, alphas, noise = jax.tree.map(
        lambda value: checks.place(value, table.dtype), (params, dict(alpha), (beta, cuts))
    )
    return _objective(params, alphas, Noise(*noise), table, built, likelihood, priors.choice(prior))


@functools.partial(jax.jit, static_argnames=("network", "likelihood", "choice"))
@full_precision
def _objective(
    params: PyTree,
    alpha: dict[str, Array],
    noise: Noise,
    table: Table,
    network: Architecture,
    likelihood: Likelihood,
    choice: priors.Choice,
) -> Array:
    settings = trees.cast((params, alpha, noise), table.dtype)
    params, alpha, noise = axes.common(settings, table.axis)
    prior, (theta, unravel) = Prior.of(choice, network, params, table.inputs), ravel_pytree(params)
    if {name: a.shape for name, a in alpha.items()} != prior.shapes:
        raise ValueError(
            f"alpha must name the groups {tuple(prior.shapes)}, with shapes "
            f"{tuple(prior.shapes.values())}. For others, pass their prior as well."
        )
    x, y, weights, _ = raw = table.rows()
    data = Units(scaling.identity(x, weights), scaling.identity(y, weights)).apply(raw, likelihood)
    noise = noise._replace(beta=jnp.broadcast_to(noise.beta, likelihood.start(data).beta.shape))
    misfit = Spec(network, likelihood, prior, unravel).misfit(theta, noise, data)
    return misfit.loss + prior.penalty(theta, prior.flat(alpha))
