"""The form of a model without a latent term: K = 0, so that V^-1 is T."""

from typing import ClassVar

import chex
import jax.numpy as jnp
from jax import Array

from jbrnn.core.rows import Rows
from jbrnn.kernels.terms import Terms
from jbrnn.latent.interface import Factorization, Latent
from jbrnn.likelihoods.sites import AnySites
from jbrnn.linalg import block_diagonal


class Absent(Latent):
    """No latent term. The rows are independent, so they may be split in any way."""

    needs_all_rows: ClassVar[bool] = False

    def factorize(self, terms: Terms, sites: AnySites, data: Rows) -> Factorization:
        return BlockDiagonal(sites)


class BlockDiagonal(Factorization):
    """The factorization of V = T^-1."""

    def whiten(self, columns: Array) -> Array:
        chex.assert_equal_shape_prefix([columns, self.sites.targets], 2)
        return block_diagonal.times(self.sites.sqrt_precision, columns)

    def solve(self, rhs: Array) -> Array:
        transposed = block_diagonal.transposed(self.sites.sqrt_precision)
        return block_diagonal.times(transposed, self.whiten(rhs))

    def log_det(self) -> Array:
        return jnp.zeros_like(self.sites.constant, shape=())

    def leverages(self) -> Array:
        return jnp.zeros_like(self.sites.sqrt_precision)
