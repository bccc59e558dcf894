"""The mean function as a linear function of its weights' departure from the fitted ones."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import lm
from jbrnn.core import trees
from jbrnn.core.trees import PyTree
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.lm.iterative import SampledCovariance
from jbrnn.lm.primal import PrimalCovariance
from jbrnn.lm.products import BATCH
from jbrnn.networks import subset
from jbrnn.networks.network import MeanFunction


def about(
    function: MeanFunction, params: PyTree, x: Array
) -> tuple[Array, Callable[[Array], Array]]:
    """Returns the outputs, and the function from a change of the flat weights to theirs."""
    flat, unravel = subset.flat(function, trees.varying_like(params, x))
    return jax.linearize(lambda weights: function.apply(unravel(weights), x), flat)


def jacobian_with_covariance(
    function: MeanFunction, params: PyTree, x: Array, covariance: lm.Covariance
) -> tuple[Jacobian, lm.Covariance]:
    """Returns the outputs' Jacobian in some coordinates of the weights, and their covariance.

    An iterative fit's J is too large, so it is taken along the rows of the covariance's factor.
    """
    if not isinstance(covariance, SampledCovariance):
        _, jacobian = function.linearize(params, x)
        return jacobian, covariance
    _, change_of_outputs = about(function, params, x)
    directions = trees.varying_like(covariance.inverse_factor, x)
    columns = jnp.moveaxis(lax.map(change_of_outputs, directions, batch_size=BATCH), 0, 2)
    return Jacobian.of(columns), PrimalCovariance(jnp.eye(len(directions), dtype=columns.dtype))
