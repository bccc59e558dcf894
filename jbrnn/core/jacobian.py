"""The Jacobian of a network's outputs, with its largest part left as two factors."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


def row_products(a: Array, b: Array) -> Array:
    """Each row's Kronecker product: (n, p) and (n, s) give (n, p s)."""
    return (a[:, :, None] * b[:, None, :]).reshape(len(a), a.shape[1] * b.shape[1])


class Jacobian(NamedTuple):
    """J = [inputs (x) slopes, rest], row by row, in the order of the flat parameters.

    The derivative with respect to a dense layer's weight (i, k) is the layer's input i times
    the output's slope at neuron k, so that block of n p s numbers is held as n (p + s). A
    network of unknown structure leaves both factors empty and puts everything in `rest`.
    """

    inputs: Array  # (n, p)
    slopes: Array  # (n, s)
    rest: Array  # (n, m - p s)

    @property
    def factored(self) -> int:
        """How many parameters the two factors stand for."""
        return self.inputs.shape[1] * self.slopes.shape[1]

    @property
    def parameters(self) -> int:
        """m, the number of columns."""
        return self.factored + self.rest.shape[1]

    def scale_rows(self, factor: Array) -> "Jacobian":
        """diag(factor) J."""
        return Jacobian(self.inputs, self.slopes * factor[:, None], self.rest * factor[:, None])

    def times(self, vector: Array) -> Array:
        """J vector."""
        layer = vector[: self.factored].reshape(self.inputs.shape[1], self.slopes.shape[1])
        return jnp.sum(self.inputs @ layer * self.slopes, 1) + self.rest @ vector[self.factored :]

    def transpose_times(self, vector: Array) -> Array:
        """J' vector."""
        # The barriers keep XLA from transposing the large operand in place of the small one.
        layer = lax.optimization_barrier(self.slopes.T * vector[None]) @ self.inputs
        layer = lax.optimization_barrier(layer)
        return jnp.concatenate([layer.T.ravel(), vector @ self.rest])

    def dense(self) -> Array:
        """J itself, (n, m)."""
        return jnp.concatenate([row_products(self.inputs, self.slopes), self.rest], axis=1)
