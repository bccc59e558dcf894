"""The distribution of a class."""

import math

import chex
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from jbrnn.core import numerics
from jbrnn.core.checks import Data, Values
from jbrnn.core.labels import Labels
from jbrnn.core.trees import pytree, static
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.runtime import compiling


@pytree
class Probabilities(Predictive):
    """The classes' probabilities, (n, k), as `mean`. `std` is how uncertain each of them is."""

    log_probs: Array
    are_ordered: bool = static()

    @classmethod
    def of(cls, log_probs: Array, variances: Array, *, are_ordered: bool) -> "Probabilities":
        """Mixes the members' log probabilities and their variances, both (n, k, members)."""
        chex.assert_equal_shape([log_probs, variances])
        mixed = special.logsumexp(log_probs, axis=-1) - math.log(log_probs.shape[-1])
        std = numerics.safe_sqrt(variances.mean(axis=-1) + jnp.exp(log_probs).var(axis=-1))
        return cls(mean=jnp.exp(mixed), std=std, log_probs=mixed, are_ordered=are_ordered)

    @property
    def classes(self) -> Labels:
        assert self.layout.classes is not None
        return self.layout.classes

    @property
    def probs(self) -> Array:
        return self.mean

    def interval(self, level: float | Array = 0.95) -> tuple[Values, Values]:
        """Returns the lowest and the highest of the classes in the central interval."""
        if not self.are_ordered:
            raise ValueError("Only ordered classes have intervals. See probs.")
        low, high = super().interval(level)
        return self.classes.decode(low), self.classes.decode(high)

    def checked_targets(self, y: Data) -> Values:
        codes = self.classes.encode(y, gaps=True)
        if codes.size != len(self.mean):
            raise ValueError(
                f"y must have a class for each of {len(self.mean)} rows: {codes.shape}."
            )
        return codes

    def central_quantiles(self, tail: Array) -> tuple[Array, Array]:
        def within_the_tail(probs: Array) -> Array:
            return jnp.count_nonzero(jnp.cumsum(probs, axis=1) <= tail, axis=1)

        highest = self.mean.shape[1] - 1
        return within_the_tail(self.mean), highest - within_the_tail(self.mean[:, ::-1])

    def log_density(self, y: Array) -> Array:
        codes = y.astype(jnp.int32).reshape(-1, 1)
        log_probs = jnp.take_along_axis(self.log_probs, codes, axis=1).reshape(y.shape)
        return jnp.where(y >= 0, log_probs, jnp.nan)


@compiling.program()
def likeliest(distribution: Predictive) -> Array:
    """Returns each row's most probable class as a number, or -1 where that is NaN."""
    probs = distribution.mean
    return jnp.where(jnp.isnan(probs[:, 0]), -1, lax.argmax(probs, 1, jnp.int32))
