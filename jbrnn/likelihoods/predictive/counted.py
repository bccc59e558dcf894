"""The distribution of a count: a mixture of negative binomials, one for each member."""

import math

import chex
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from jbrnn.core import numerics
from jbrnn.core.trees import pytree
from jbrnn.likelihoods import negative_binomial
from jbrnn.likelihoods.predictive.base import Predictive


@pytree
class Counted(Predictive):
    """The mixture. Its `means` and `sizes` have y's shape, and a last axis for the members."""

    means: Array
    sizes: Array

    @classmethod
    def of(cls, means: Array, sizes: Array) -> "Counted":
        chex.assert_equal_shape([means, sizes])
        variance = jnp.mean(means + means**2 / sizes, axis=-1) + means.var(axis=-1)
        std = numerics.safe_sqrt(variance)
        return cls(mean=means.mean(axis=-1), std=std, means=means, sizes=sizes)

    def central_quantiles(self, tail: Array) -> tuple[Array, Array]:
        """Bisects on whole numbers, from the bounds of Chebyshev's inequality."""
        constant = lax.stop_gradient(self)
        levels = jnp.stack([tail, 1 - tail]).reshape(2, *[1] * self.mean.ndim)

        def middle(bracket: tuple[Array, Array]) -> Array:
            return jnp.floor((bracket[0] + bracket[1]) / 2)

        def is_open(bracket: tuple[Array, Array]) -> Array:
            return jnp.any((bracket[0] < middle(bracket)) & (middle(bracket) < bracket[1]))

        def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            y = middle(bracket)
            cdfs = negative_binomial.cdf(y[..., None], constant.means[None], constant.sizes[None])
            is_enough = cdfs.mean(axis=-1) >= levels
            return jnp.where(is_enough, bracket[0], y), jnp.where(is_enough, y, bracket[1])

        distance = constant.std / jnp.sqrt(lax.stop_gradient(tail))
        too_few = jnp.maximum(jnp.floor(constant.mean - distance), 0) - 1
        enough = jnp.ceil(constant.mean + distance)
        first = jnp.stack([too_few, too_few]), jnp.stack([enough, enough])
        _, (low, high) = lax.while_loop(is_open, halve, first)
        return jnp.maximum(low, 0), jnp.maximum(high, 0)

    def log_density(self, y: Array) -> Array:
        counts = y[..., None]
        by_member = negative_binomial.log_probability(counts, jnp.log(self.means), self.sizes)
        by_member = jnp.where(self.means > 0, by_member, jnp.log((counts == 0).astype(y.dtype)))
        mixed = special.logsumexp(by_member, axis=-1) - math.log(by_member.shape[-1])
        return jnp.where(y < 0, -jnp.inf, mixed)
