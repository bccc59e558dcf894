"""The learned matrices of a formula, each as the entries on and above its diagonal."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.kernels import covariances


class Block(NamedTuple):
    """Some matrices that are learned: one on the diagonal of a term's G, or all of the noise's.

    Attributes:
        term: The position of the kernel.
        start: The first row within G.
        size, number: The rows of each matrix, and how many matrices there are.
    """

    term: int
    start: int
    size: int
    number: int = 1

    @property
    def rows(self) -> slice:
        """Its rows within G, which are also its columns."""
        return slice(self.start, self.start + self.size)

    @property
    def entries(self) -> int:
        return self.number * self.size * (self.size + 1) // 2

    def basis(self) -> np.ndarray:
        """Returns one matrix's derivative in each of its entries, (entries, size, size)."""
        return np.moveaxis(covariances.entry_derivatives(1, self.size)[0], 2, 0)

    def matrices(self, entries: Array) -> Array:
        """Returns the matrices that have these entries, (number, size, size)."""
        return jnp.tensordot(
            entries.reshape(self.number, -1), self.basis().astype(entries.dtype), 1
        )

    def entries_of(self, matrices: Array) -> Array:
        first, second = np.triu_indices(self.size)
        return matrices[:, first, second].ravel()
