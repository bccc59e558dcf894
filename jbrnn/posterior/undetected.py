"""A signal that the rows were too few to show.

Where a fit finds none, the evidence takes the prior's variance to 0, and with it all uncertainty
about the function. Yet n rows cannot tell a smooth function of variance 4 / n, in the noise's, from
none. So the function's posterior keeps such a term, which is part of y's noise and adds nothing to
y's variance. It fades out as the fit's first effective parameter appears.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.kernels.distances import squared_distances
from jbrnn.networks import fixed
from jbrnn.posterior.model import Model

_FOURIER_FEATURES = 256


def variance(member: Model) -> Array:
    """Returns that of each output, in scaled units, (1, q)."""
    function = member.mean_function
    zeros = jnp.zeros_like(member.gamma, shape=(1, member.outputs))
    if not fixed.has_network(function) and member.latent is None:
        return zeros  # The evidence had nothing to switch off.
    flat_weights = len(fixed.columns_of(function)) + fixed.learns_intercept(function)
    presence = jnp.clip(2 * (1 + flat_weights - member.gamma / member.outputs), 0, 1)
    hidden = zeros + presence * jnp.minimum(1 / 2, 4 / (member.count * member.weight_scale))
    if member.likelihood.has_additive_noise:
        return hidden / (2 * member.beta.reshape(1, -1))
    return hidden


def correlation(x: Array) -> Array:
    """Returns the term's correlations between scaled rows."""
    return jnp.exp(-squared_distances(x, x) / x.shape[1])


def drawn(key: Array, member: Model, x: Array) -> Array:
    """Returns a draw at scaled rows, (n, q), from random Fourier features."""
    p = x.shape[1]
    q = member.outputs
    normals = jax.random.normal(key, (p + 2 * q, _FOURIER_FEATURES), x.dtype)
    frequencies, of_cosines, of_sines = jnp.split(normals, [p, p + q])
    angles = x @ frequencies * (2 / p) ** 0.5
    waves = jnp.cos(angles) @ of_cosines.T + jnp.sin(angles) @ of_sines.T
    return jnp.sqrt(variance(member) / _FOURIER_FEATURES) * waves
