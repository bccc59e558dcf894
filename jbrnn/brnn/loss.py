"""The objective F as a plain function, for `jax.grad` and for other optimizers."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jbrnn.brnn import priors
from jbrnn.brnn.problem import Spec
from jbrnn.core import checks, rows
from jbrnn.core.checks import Data, Table
from jbrnn.core.linalg import full_precision
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree
from jbrnn.networks.dense import Dense
from jbrnn.networks.network import Architecture, General, Network


def objective(
    params: PyTree,
    x: Data,
    y: Data,
    *,
    alpha: float | Array | Mapping[str, float | Array],
    beta: float | Array,
    network: Network | None = None,
    weights: Data | None = None,
) -> Array:
    """F = beta sum_i weights_i (y_i - f(x_i))^2 + sum_g alpha_g |theta_g|^2.

    x and y are taken as they are. To get a fitted model's F, scale them first with
    `model.x_scaling.apply` and `model.y_scaling.apply`.

    Args:
        params: Parameters like a model's, of the built-in network or of `network`.
        alpha: One number for all parameters, or one for each group as in `model.alpha`.

    >>> line = Network(init=lambda key, x: jnp.zeros(1), apply=lambda w, x: x @ w)
    >>> float(objective(jnp.ones(1), [1, 2], [2, 2], alpha=0.5, beta=3, network=line))
    3.5
    """
    table = checks.table(x, y, weights)
    architecture = Dense.of(params) if network is None else General.of(network)
    alpha = alpha if isinstance(alpha, Mapping) else {priors.SHARED: alpha}
    for name, value in [("beta", beta), *(("alpha", value) for value in alpha.values())]:
        checks.within(name, value, 0)
    values = params, dict(alpha), beta
    placed = jax.tree.map(lambda value: checks.place(value, table.dtype), values)
    return _objective(*placed, table, architecture)


@functools.partial(jax.jit, static_argnames="network")
@full_precision
def _objective(
    params: PyTree, alpha: dict[str, Array], beta: Array, table: Table, network: Architecture
) -> Array:
    params, alpha, beta = jax.tree.map(lambda a: a.astype(table.dtype), (params, alpha, beta))
    spec = Spec.of(network, priors.SHARED if set(alpha) == {priors.SHARED} else "layer", params)
    if set(alpha) != set(spec.prior.names):
        raise ValueError(f"alpha must name the groups {spec.prior.names}, not {tuple(alpha)}.")
    theta, (x, y, weights) = ravel_pytree(params)[0], table.rows()
    misfit = spec.misfit(theta, beta, Rows(rows.mask(x, weights), rows.mask(y, weights), weights))
    return misfit.loss + spec.prior.penalty(theta, jnp.stack([alpha[g] for g in spec.prior.names]))
