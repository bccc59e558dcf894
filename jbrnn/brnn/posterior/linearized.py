"""The network as a linear function of its weights' departure from the fitted ones."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees
from jbrnn.core.jacobian import Block, Jacobian
from jbrnn.core.trees import PyTree
from jbrnn.lm import Covariance
from jbrnn.lm.iterative import SampledCovariance
from jbrnn.lm.primal import PrimalCovariance
from jbrnn.lm.products import BATCH
from jbrnn.networks import subset
from jbrnn.networks.network import Architecture


class Linearized(NamedTuple):
    """The outputs, (n, q), and their Jacobian in whatever has this covariance."""

    mean: Array
    jacobian: Jacobian
    covariance: Covariance


def at(
    network: Architecture, params: PyTree, x: Array, covariance: Covariance, shift: Array | None
) -> Linearized:
    """An iterative fit's J is too large, so it is taken along the covariance's root."""
    if not isinstance(covariance, SampledCovariance):
        mean, jacobian = network.linearize(params, x)
        return Linearized(
            mean + (0 if shift is None else jacobian.times(shift)), jacobian, covariance
        )
    mean, moved = function(network, params, x)
    slopes = lax.map(moved, trees.varying_like(covariance.root, x), batch_size=BATCH)
    unit = PrimalCovariance(jnp.eye(len(slopes), dtype=slopes.dtype))
    mean += 0 if shift is None else moved(trees.varying_like(shift, x))
    return Linearized(mean, Jacobian((Block(slopes=jnp.moveaxis(slopes, 0, 2)),)), unit)


def function(network: Architecture, params: PyTree, x: Array) -> tuple[Array, Callable]:
    """The outputs, and the function from a change of the flat weights to theirs."""
    flat, unravel = subset.flat(network, trees.varying_like(params, x))
    return jax.linearize(lambda flat: network.apply(unravel(flat), x), flat)
