"""The negative binomial distribution of a mean m and a size s, whose variance is m + m^2 / s."""

import jax.numpy as jnp
from jax import Array
from jax.scipy import special, stats

from jbrnn.core import numerics

_FEW_EVENTS = 30


def log_probability(y: Array, log_mean: Array, size: Array) -> Array:
    """Returns the log probability of y, without cancellation at large counts.

    It is the log probability at a mean of y itself, less half the deviance.
    """
    positive_y = numerics.positive_or_one(y)
    log_y = jnp.log(positive_y)
    least = jnp.finfo(log_mean.dtype).eps - 1

    def log_ratio(change: Array) -> Array:
        return jnp.log1p(jnp.maximum(change / (y + size), least))

    excess = jnp.where(y > 0, y * jnp.expm1(log_mean - log_y), jnp.exp(log_mean))
    shortfall = size * jnp.expm1(jnp.where(y > 0, log_y - log_mean, 0))
    half_deviance = y * log_ratio(shortfall) + size * log_ratio(excess)
    log_binomial = jnp.where(y > 0, -special.betaln(size, positive_y) - log_y, 0)
    saturated = log_binomial - y * jnp.log1p(size / positive_y) - size * jnp.log1p(y / size)
    return saturated - half_deviance


def cdf(y: Array, mean: Array, size: Array) -> Array:
    """Returns the probability of at most y, for whole y.

    The incomplete beta function loses its digits at large arguments. There Paulson's cube root of
    the F distribution, which is then all but normal, takes its place.
    """
    count = jnp.maximum(y, 0) + 1
    limit = 1e3 if y.dtype == jnp.float32 else 1e6
    # For few events, any size near the limit gives Poisson's distribution.
    size = jnp.where(count < _FEW_EVENTS, jnp.minimum(size, limit - _FEW_EVENTS - 1), size)
    is_small = size + count < limit
    exact = special.betainc(
        jnp.where(is_small, size, 1), jnp.where(is_small, count, 1), size / (size + mean)
    )
    ratio = jnp.cbrt(count / mean)
    of_size = 1 / (9 * size)
    of_count = 1 / (9 * count)
    z = ((1 - of_count) * ratio - (1 - of_size)) / jnp.sqrt(of_size + of_count * ratio**2)
    probability = jnp.where(is_small, exact, stats.norm.cdf(z))
    return jnp.where(y < 0, 0, jnp.where(mean > 0, probability, 1))
