"""A signal that the rows were too few to show.

Where a fit finds none, the evidence takes the prior's variance to 0, and with it all uncertainty
about the function. Yet n rows cannot tell a smooth function of variance 4 / n, in the noise's, from
none. So the function's posterior keeps such a term, which is part of y's noise and adds nothing to
y's variance. It fades out as the fit's first effective parameter appears.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.model import Model
from jbrnn.kernels.stationary import squared_distances
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.networks import fixed
from jbrnn.networks.constant import Constant

_FEATURES = 256


def variance(member: Model) -> Array:
    """Of each output, in scaled units, (1, q)."""
    network, process = member._network, member._process
    has_constant, q = isinstance(fixed.bare(network), Constant), network.outputs
    zeros = jnp.zeros_like(member.gamma, shape=(1, q))
    if has_constant and process is None:  # The evidence had nothing to switch off.
        return zeros
    flat = len(fixed.columns_of(network)) + (
        has_constant and not (process and process.terms.automatic)
    )
    share = jnp.clip(2 * (1 + flat - member.gamma / q), 0, 1)
    noise = (
        1 / (2 * member.beta.reshape(1, -1)) if isinstance(member._likelihood, Continuous) else 1
    )
    count = member._count * (process.share if process else 1)
    return zeros + share * jnp.minimum(1 / 2, 4 / count) * noise


def correlation(x: Array) -> Array:
    """Between scaled rows."""
    return jnp.exp(-squared_distances(x, x) / x.shape[1])


def drawn(key: Array, member: Model, x: Array) -> Array:
    """At scaled rows, (n, q), from random Fourier features."""
    (_, p), deviations = x.shape, jnp.sqrt(variance(member) / _FEATURES)
    frequencies, weights = jnp.split(
        jax.random.normal(key, (p + 2 * deviations.size, _FEATURES), x.dtype), [p]
    )
    angles, (first, second) = x @ frequencies * (2 / p) ** 0.5, jnp.split(weights, 2)
    return deviations * (jnp.cos(angles) @ first.T + jnp.sin(angles) @ second.T)
