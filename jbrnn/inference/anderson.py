"""Anderson's (1965) acceleration of the rounds of a fit of classes.

A step on the variances and lengths takes the sites as they are, and the sites then follow it. Where
the classes are nearly separable, each undoes most of the other's progress, and the two creep on for
hundreds of rounds. Near their end the rounds are a linear map F of u = (values, sites), so the last
few show where they lead:

    next u = F(u) - dF c,   where c minimises |F(u) - u - dG c|,

and the columns of dF and dG are the last changes of F(u) and of F(u) - u.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jbrnn import linalg
from jbrnn.core import numerics
from jbrnn.likelihoods.sites import Sites

_DEPTH = 5  # The changes that are remembered.
_LONGEST = 1.0  # The most that an extrapolation changes a logarithm by.
_ARRIVED = 0.1  # A distance in logarithms.
_RIDGE = 1e-6  # On the least squares, as a fraction of their diagonal.
_WEIGHT_OF_VALUES = 3.0  # In the residual's norm, where a site counts by its leverage.


class Iterate(NamedTuple):
    """u: the hyperparameters' values, any thresholds, and the sites, (n, q)."""

    values: Array
    thresholds: Array
    log_precisions: Array
    targets: Array

    @classmethod
    def of(cls, values: Array, thresholds: Array, sites: Sites) -> "Iterate":
        log_precisions = jnp.log(numerics.positive_or_one(sites.precision))
        return cls(values, thresholds, log_precisions, sites.targets)


class Memory(NamedTuple):
    """The last rounds.

    Attributes:
        images, residuals: F(u) and F(u) - u, from the latest on, (depth + 1, size).
        rounds: How many of them are from near the end.
        distance: How far they put the values from their end, in logarithms.
        recent_distance: The largest of the last such distances, each halved for every round since.
    """

    images: Array
    residuals: Array
    rounds: Array
    distance: Array
    recent_distance: Array

    @property
    def has_arrived(self) -> Array:
        """Whether the last rounds agree that the end is near, and not one of them by chance."""
        return self.recent_distance < _ARRIVED

    @classmethod
    def empty(cls, u: Iterate) -> "Memory":
        flat, _ = ravel_pytree(u)
        zeros = jnp.zeros_like(flat, shape=(_DEPTH + 1, len(flat)))
        return cls(zeros, zeros, jnp.zeros((), jnp.int32), zeros[0, 0], zeros[0, 0])

    def with_round(self, u: Iterate, image: Iterate, is_near: Array) -> "Memory":
        """Returns the memory after a round. One that is far from the end empties it."""
        before, _ = ravel_pytree(u)
        after, _ = ravel_pytree(image)
        return self._replace(
            images=jnp.vstack([after, self.images[:-1]]),
            residuals=jnp.vstack([after - before, self.residuals[:-1]]),
            rounds=jnp.where(is_near, self.rounds + 1, 0),
        )


def extrapolation(
    memory: Memory, image: Iterate, leverages: Array, information: Array
) -> tuple[Iterate, Memory]:
    """Returns what to add to the latest F(u), and the memory with the distance that this shows.

    Args:
        information: That of each of the values. One that has none is never far from its end.
    """
    leverages = abs(leverages)
    metric, unravel = ravel_pytree(
        Iterate(
            values=jnp.full_like(image.values, _WEIGHT_OF_VALUES),
            thresholds=jnp.full_like(image.thresholds, _WEIGHT_OF_VALUES),
            log_precisions=leverages,
            targets=jnp.sqrt(jnp.exp(image.log_precisions) * leverages),
        )
    )
    is_valid = (jnp.arange(1, _DEPTH + 1, dtype=jnp.int32) < memory.rounds)[:, None]
    of_images = jnp.where(is_valid, -jnp.diff(memory.images, axis=0), 0)
    of_residuals = jnp.where(is_valid, -jnp.diff(memory.residuals, axis=0), 0) * metric[None]
    residual = metric * memory.residuals[0]
    gram = of_residuals @ of_residuals.T
    ridge = _RIDGE * jnp.diagonal(gram) + jnp.finfo(gram.dtype).tiny ** 0.5
    factor = linalg.inverse_factor(gram, ridge)
    flat = jnp.nan_to_num(-((factor @ (of_residuals @ residual)) @ factor) @ of_images)

    change = unravel(flat)
    distance = jnp.max(abs(change.values) * jnp.sqrt(jnp.clip(information, 0, 1)))
    of_sites = jnp.max(abs(change.log_precisions) * jnp.minimum(10 * leverages, 1))
    longest = jnp.maximum(abs(jnp.r_[change.values, change.thresholds]).max(), of_sites)
    flat /= jnp.maximum(1, longest / _LONGEST)

    # Going against the rounds would lead to a fixed point that repels them.
    goes_on = (metric * flat + residual) @ residual > 0
    keeps_order = jnp.all(jnp.diff(image.thresholds + unravel(flat).thresholds) > 0)
    change = unravel(jnp.where(goes_on & keeps_order, flat, 0))
    log_precisions = jnp.clip(change.log_precisions, -_LONGEST, _LONGEST)
    recent_distance = jnp.maximum(jnp.minimum(distance, _LONGEST), memory.recent_distance / 2)
    memory = memory._replace(distance=distance, recent_distance=recent_distance)
    return change._replace(log_precisions=log_precisions), memory
