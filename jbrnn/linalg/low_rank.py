"""A matrix of low rank over the outputs of some rows, held as its two factors."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core.trees import pytree, static
from jbrnn.linalg import by_output


@pytree
class LowRank:
    """The symmetric matrix left right'.

    Attributes:
        left, right: The factors, (n, q, k).
        is_narrow: Whether all columns but the last few are zeros. None says that they never are.
        narrow_rank: How many columns those are.
    """

    left: Array
    right: Array
    is_narrow: Array | None = None
    narrow_rank: int = static(default=0)

    def mapped(self, linear_map: Callable[[Array], Array]) -> Self:
        """Applies a linear map to both factors."""
        return dataclasses.replace(self, left=linear_map(self.left), right=linear_map(self.right))

    def plus_outer(self, vector: Array) -> Self:
        """Adds the outer product of a vector, (n, q), with itself."""
        extended = self.mapped(lambda factor: jnp.concatenate([factor, vector[:, :, None]], axis=2))
        return dataclasses.replace(extended, narrow_rank=self.narrow_rank + 1)

    def padded_to(self, rank: int) -> Self:
        """Returns the same matrix, with columns of zeros before those of its factors."""
        padding = (0, 0), (0, 0), (rank - self.left.shape[2], 0)
        return self.mapped(lambda factor: jnp.pad(factor, padding))

    def by_output(self) -> Array:
        """Returns each output's matrix over the rows, (q, n, n)."""

        def product(rank: int) -> Array:
            left = self.left[:, :, -rank:].swapaxes(0, 1)
            right = self.right[:, :, -rank:].swapaxes(0, 1)
            return by_output.each(lambda a, b: a @ b.T, left, right)

        full_rank = self.left.shape[2]
        if self.is_narrow is None:
            return product(full_rank)
        return lax.cond(
            self.is_narrow, lambda: product(self.narrow_rank), lambda: product(full_rank)
        )
