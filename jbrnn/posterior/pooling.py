"""How the automatic model's two members make up one result.

For the second member's weight w, the outputs' mean is (1 - w) first + w second, and so are their
variance and the noise's. Those would hold if the two members' errors were alike, and are narrowed
by as much as the errors have cancelled. A second member of weight 0 is not evaluated.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.likelihoods.noise import OutputPosterior
from jbrnn.posterior.model import Model

T = TypeVar("T")


def of_both(function: Callable[[Model], T], member: Model) -> T:
    """Returns a function's weighted mean over a model and any second member of it."""
    of_first = function(member)
    second = member.second
    if second is None:
        return of_first

    def pooled() -> T:
        of_second = function(second.model)
        return jax.tree.map(lambda a, b: a + second.weight * (b - a), of_first, of_second)

    return lax.cond(second.weight > 0, pooled, lambda: of_first)


def of_outputs(function: Callable[[Model], OutputPosterior], member: Model) -> OutputPosterior:
    """Returns `of_both`, with the factor on the noise relative to the first member's noise."""
    if member.second is None or not member.likelihood.has_additive_noise:
        return of_both(function, member)

    def of_one(one: Model) -> OutputPosterior:
        f = function(one)
        return f._replace(noise_factor=_relative(f.noise_factor, one, member, f.mean))

    mean, covariance, factor = of_both(of_one, member)
    assert factor is not None
    narrowing = member.second.narrowing
    return OutputPosterior(mean, narrowing * covariance, narrowing * factor)


def of_noise_factors(
    function: Callable[[Model], Array | None], member: Model, like: Array
) -> Array | None:
    """Returns the same for those factors alone, which have the shape of `like`."""
    if member.second is None or not member.likelihood.has_additive_noise:
        return function(member)
    pooled = of_both(lambda one: _relative(function(one), one, member, like), member)
    return member.second.narrowing * pooled


def _relative(factors: Array | None, one: Model, first: Model, like: Array) -> Array:
    if factors is None:
        factors = jnp.ones_like(like)
    return factors * (first.beta / one.beta).reshape(1, -1)
