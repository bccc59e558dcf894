"""How targets scatter about the network's outputs."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Misfit(NamedTuple):
    """A likelihood's sums over rows."""

    loss: Array  # The data's term in F.
    error: Array  # E_D, from which beta is updated.


@dataclasses.dataclass(frozen=True)
class Gaussian:
    """Normal noise of variance 1 / (2 beta)."""

    def misfit(self, outputs: Array, y: Array, weights: Array, beta: Array) -> Misfit:
        error = jnp.sum(weights * (y - outputs) ** 2)
        return Misfit(beta * error, error)

    def whiten(self, outputs: Array, y: Array, weights: Array, beta: Array) -> tuple[Array, Array]:
        """W^(1/2) and e, where W is each row's Fisher information and W^(1/2) e its score."""
        root = jnp.sqrt(2 * beta * weights)
        return root, root * (y - outputs)

    def log_normalizer(self, beta: Array, n: Array) -> Array:
        """The log-likelihood plus the loss: the part that the weights do not move."""
        return n / 2 * jnp.log(beta / jnp.pi)

    def update(self, misfit: Misfit, gamma: Array, n: Array) -> Array:
        """The beta at which the evidence is stationary."""
        return (n - gamma) / (2 * misfit.error)

    def variance(self, beta: Array) -> Array:
        return 1 / (2 * beta)
