"""What one unit of each input adds to the outputs, through the parts of a model that are linear.

A `Linear` term is a regression on its features, so an input's coefficient has its column of those
features as its covariances with the training rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jbrnn.core import numerics, trees
from jbrnn.core.warping import Warped
from jbrnn.kernels.effects import Linear
from jbrnn.latent.posterior import Conditional, LatentPosterior
from jbrnn.latent.reduction import PriorCovariances
from jbrnn.networks import fixed
from jbrnn.networks.additive import Additive
from jbrnn.networks.dense import Dense
from jbrnn.posterior import components, members, pooling
from jbrnn.posterior.components import Component
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling, device


class Effects(NamedTuple):
    """The posterior of each input's effect, (p,) or (p, outputs)."""

    mean: Array
    std: Array


@device.of_data
def effects(model: Model) -> Effects:
    """Returns each input's effect through the fixed effects, `Linear` terms and a linear network.

    It is what one more unit of the input adds, in the units of `components`. An input that is in
    none of those parts has the effect 0. On markers these are the allele substitution effects.

    Args:
        model: One fit's result.

    Returns:
        `Effects`, with a `mean` and a `std` of shape (p,) or (p, outputs).

    >>> import jbrnn
    >>> x = jnp.arange(6.0)
    >>> model = jbrnn.fit(jax.random.key(0), x, 3 * x + jnp.sin(9 * x) / 100, fixed=[0])
    >>> print(effects(model).mean.round(1))
    [3.]
    """
    model = members.checked(model)
    has_linear_term = any(isinstance(kernel, Linear) for kernel in model.terms.kernels)
    if not has_linear_term and not _linear_columns(model):
        raise ValueError(
            "This model has no linear part. Fit it with `fixed` or with kernels.Linear(), or see "
            "its `relevance`."
        )
    return _effects(model)


@compiling.program()
def _effects(model: Model) -> Effects:
    mean, variance = components.mixed(model, _of_inputs, jnp.arange(model.inputs, dtype=jnp.int32))
    return Effects(mean, numerics.safe_sqrt(variance))


def _of_inputs(member: Model, index: Array) -> Component:
    """Returns the effects of the inputs at these positions."""
    return pooling.of_both(lambda one: _of_one_member(one, index), member)


def _of_one_member(member: Model, index: Array) -> Component:
    effect = _through_weights(member, index)
    if member.latent is not None and any(isinstance(k, Linear) for k in member.terms.kernels):
        effect = trees.add(effect, _through_terms(member.latent, index))
    mean, variance = components.in_units(member, effect)
    per_unit = numerics.safe_divide(1, member.x_scaling.scale[index, None])
    return Component(mean * per_unit, variance * per_unit**2)


def _through_weights(member: Model, index: Array) -> Conditional:
    """Returns the change from a row of zeros to one with a 1, in the weights that act linearly."""
    function = member.mean_function
    weights, _ = ravel_pytree(member.params)

    def jacobian_at(x: Array) -> Array:
        return function.linearize(member.params, x)[1].dense()

    is_linear = np.isin(np.arange(member.inputs), _linear_columns(member))
    ones = jnp.where(is_linear[None], jax.nn.one_hot(index, member.inputs, dtype=weights.dtype), 0)
    jacobian = jacobian_at(ones) - jacobian_at(jnp.zeros_like(ones))
    if isinstance(function, fixed.Fixed) and not _linear_columns_of_network(member):
        # A network that is not linear may read the fixed effects' columns too.
        jacobian = jacobian.at[:, :, : len(weights) - member.params.effects.size].set(0)
    return components.of_weights_alone(member, jacobian @ weights, jacobian)


def _through_terms(latent: LatentPosterior, index: Array) -> Conditional:
    """Returns the sum of the inputs' coefficients in all `Linear` terms."""
    centers = latent.terms.inputs(latent.x).affine
    size, p = centers.shape
    crosses = []
    variances = []
    for kernel in latent.terms.kernels:
        variance = jnp.zeros(len(index), centers.dtype)
        cross = jnp.zeros((len(index), size), centers.dtype)
        if isinstance(kernel, Linear):
            assert kernel.column_means is not None
            assert kernel.row_norm is not None
            read = np.array(kernel.columns or range(p))
            means = jnp.zeros_like(centers[0]).at[read].set(kernel.column_means)
            times_read = jnp.asarray(np.bincount(read, minlength=p), centers.dtype)
            variance = times_read[index] / kernel.row_norm**2
            cross = variance[:, None] * (centers[:, index] - means[None, index]).T
        crosses.append(cross)
        variances.append(variance)
    return latent.apart_from_rows().given(PriorCovariances(crosses, variances))


def _linear_columns(model: Model) -> list[int]:
    return [*fixed.columns_of(model.mean_function), *_linear_columns_of_network(model)]


def _linear_columns_of_network(model: Model) -> list[int]:
    """Returns the columns of the built-in network that reach no hidden layer and no warp."""
    network = fixed.bare(model.mean_function)
    if isinstance(model.x_scaling, Warped):
        return []
    if isinstance(network, Dense) and not network.neurons:
        return list(range(model.inputs))
    if not isinstance(network, Additive):
        return []
    hidden = {j for part in network.parts if part.network.neurons for j in part.columns}
    if hidden.intersection(fixed.columns_of(model.mean_function)):
        return []
    return sorted({j for part in network.parts for j in part.columns} - hidden)
