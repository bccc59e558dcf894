"""The objective F as a plain function, for `jax.grad` and for other optimizers."""

from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jbrnn import priors
from jbrnn.brnn import arguments, data
from jbrnn.brnn.request import Alpha, Spec
from jbrnn.core import axes, checks, rows, scaling, trees
from jbrnn.core.checks import Data, Table
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree
from jbrnn.likelihoods import Likelihood, Noise
from jbrnn.networks import building, modules
from jbrnn.networks.dense import Activation
from jbrnn.networks.network import Network
from jbrnn.priors.base import SHARED
from jbrnn.runtime import compiling, device


@device.of_data
def objective(
    params: PyTree,
    x: Data,
    y: Data,
    *,
    alpha: Alpha,
    beta: float | Array = 1.0,
    thresholds: Data = (),
    activation: Activation | None = None,
    groups: building.Groups | None = None,
    network: Network | None = None,
    likelihood: Likelihood | None = None,
    prior: priors.Prior | str | PyTree | None = None,
    weights: Data | None = None,
    axis_name: Hashable | None = None,
) -> Array:
    """Returns F = beta sum_i weights_i (y_i - f(x_i))^2 + sum_g alpha_g |theta_g|^2.

    Another likelihood replaces the first term by minus its log, less what f does not move. x and
    y are taken as they are. To get a fitted model's F, scale them first with
    `model.x_scaling.apply` and `model.y_scaling.apply`.

    Args:
        params: Parameters like a model's, of the built-in network or of `network`.
        alpha: One number for all parameters, or one for each group as in `model.alpha`.
        beta, thresholds: As on a model.
        x, y, activation, groups, network, likelihood, prior, weights, axis_name: As in `fit`.

    Returns:
        F, a scalar.

    >>> line = Network(init=lambda key, x: jnp.zeros(1), apply=lambda w, x: x @ w)
    >>> float(objective(jnp.ones(1), [1, 2], [2, 2], alpha=0.5, beta=3, network=line))
    3.5
    """
    network = modules.as_network(network)
    x, row_format = data.for_network(network, x, y, None, None, likelihood)
    table, likelihood, layout = data.outcome(x, y, weights, likelihood, axis_name)
    shape = len(table.x), table.inputs, likelihood.outputs(table.outputs)
    function = building.behind(params, shape, layout.columns, activation, groups, network)
    function = building.with_row_format(function, row_format)
    if not isinstance(alpha, Mapping):
        alpha = {SHARED: alpha}
    alphas = arguments.hyperparameter("alpha", alpha, table.dtype, zero=True)
    if prior is None:
        prior = SHARED if set(alphas) == {SHARED} else "layer"
    spec = Spec(function, likelihood, priors.base.checked(prior))
    arguments.require_groups(spec)
    thresholds = checks.array("thresholds", thresholds, likelihood.threshold_count)
    noise = Noise(
        beta=arguments.hyperparameter("beta", beta, table.dtype, zero=True),
        thresholds=checks.place(thresholds, table.dtype),
    )
    params = jax.tree.map(lambda leaf: checks.place(leaf, table.dtype), params)
    return _objective((params, alphas, noise), table, spec)


@compiling.program()
def _objective(point: tuple[PyTree, PyTree, Noise], table: Table, spec: Spec) -> Array:
    params, alphas, noise = axes.common(trees.cast(point, table.dtype), table.axis)
    partition = spec.partition(params, table.inputs)
    if {name: alpha.shape for name, alpha in alphas.items()} != partition.shapes:
        raise ValueError(
            f"alpha must name the groups {tuple(partition.shapes)}, with shapes "
            f"{tuple(partition.shapes.values())}. For others, pass their prior as well."
        )
    raw = table.rows()
    x_scaling = scaling.identity(raw.x, raw.weights)
    data = spec.observations.scaled(raw, x_scaling, scaling.identity(raw.y, raw.weights))
    beta = jnp.broadcast_to(noise.beta, spec.likelihood.first_noise(data).beta.shape)
    noise = noise._replace(beta=beta)

    def loss(part: Rows) -> Array:
        return spec.observations.loss(spec.mean_function.apply(params, part.x), part, noise).value

    weights, _ = ravel_pytree(params)
    penalty = partition.precision(partition.flat(alphas)) @ weights**2 / 2
    return rows.total(loss, data, chunk=device.chunk_rows(32)) + penalty
