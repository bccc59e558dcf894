"""Inducing rows that give every level of a column of many categories an effect of its own.

Such a column is a `Linear` term g on its indicators, beside the other terms f. The first inducing
row is an anchor a, whose indicators are at their centre, so that its value is f(a). The next ones
move one indicator each, and their values are f(a) + g(level). A Cholesky factor conditions each
value on the earlier ones. So the whitened values come in independent blocks: the anchor, the levels
of each column, and then what the ordinary inducing rows show of f. Each block's variance can
therefore be learned apart, from all rows. Block 0 is that of f.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.kernels.terms import Terms


@dataclasses.dataclass(frozen=True)
class Levels:
    """The terms of such columns: their `positions` among all terms, and their numbers of levels."""

    positions: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()

    @classmethod
    def of(cls, terms: Terms, positions: Sequence[int]) -> "Levels":
        return cls(tuple(positions), tuple(len(terms.kernels[t].columns) for t in positions))

    @property
    def count(self) -> int:
        """How many inducing rows the levels take, with their anchor."""
        return sum(self.sizes) + bool(self.sizes)

    def before(self, terms: Terms, z: Array) -> Array:
        """Returns the anchor and the rows of the levels, and then the inducing rows z, (M, p)."""
        if not self.positions:
            return z
        kernels: list[Any] = [terms.kernels[t] for t in self.positions]
        indicators = np.concatenate([kernel.columns for kernel in kernels])
        # Indicators are never warped, so their means are in scaled units too.
        means = jnp.concatenate([jnp.asarray(kernel.column_means) for kernel in kernels])
        anchor = z[0].at[indicators].set(means)
        copies = jnp.tile(anchor, (len(indicators), 1))
        return jnp.vstack([anchor, copies.at[np.arange(len(indicators)), indicators].add(1), z])

    def block_of_each_term(self, terms: int) -> np.ndarray:
        """Returns the block of each of so many terms."""
        blocks = np.zeros(terms, int)
        blocks[list(self.positions)] = 1 + np.arange(len(self.positions))
        return blocks

    def block_of_each_row(self, size: int) -> np.ndarray:
        """Returns the block of each of so many inducing rows."""
        blocks = np.zeros(size, int)
        blocks[1 : self.count] = np.repeat(1 + np.arange(len(self.sizes)), self.sizes)
        return blocks
