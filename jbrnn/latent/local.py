"""The form for large tables: inducing rows for what reaches far, and blocks for the local detail.

    block_tree.py             Which rows share a block.
    partial_independence.py   The factorization.
    exact_mean.py             The exact mean, where the device makes that quick.
    checked_rows.py           Where that is compared with the blocks.
    block_weights.py          The blocks' mean.
    local_posterior.py        What a model keeps, and how it predicts.

The form is factorized with its kernels held. `inference/block_ascent.py` learns them before.
"""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jbrnn.core import checks, numerics, rows
from jbrnn.core.axes import Axis
from jbrnn.core.rows import Rows
from jbrnn.core.trees import static
from jbrnn.kernels.terms import Terms
from jbrnn.latent import checked_rows, exact_mean
from jbrnn.latent.block_tree import BlockTree, depth_for
from jbrnn.latent.dense import Dense
from jbrnn.latent.exact_mean import ExactMean
from jbrnn.latent.inducing import Basis
from jbrnn.latent.interface import Factorization, FinalPosterior, Footprint, Latent
from jbrnn.latent.levels import Levels
from jbrnn.latent.local_posterior import LocalPosterior
from jbrnn.latent.partial_independence import PartiallyIndependent
from jbrnn.likelihoods.sites import Marginals, Sites

_SMALLEST_BLOCK = 8
_FEATURES_OF_A_ROW = 1024  # About what the encodings and the coordinates take.
_COPIES_OF_THE_MATRIX = 2.2  # That an exact mean works with.


class Local(Latent):
    """Inducing rows and local blocks, whose time and memory grow as the rows do.

    Attributes:
        block: About how many rows a block has, both to learn the kernels and to predict.
        inducing: How many inducing rows carry the covariance between the blocks.
        exact: Whether the mean is the exact kernel's, which takes n^3 / 3 operations.
        steps: How many steps learn the kernels on blocks. With 0 they stay the sample's.
        batch: How many blocks each of those steps takes.
        sample: How many rows the kernels are first learned on.
    """

    block: int = 512
    inducing: int = 512
    exact: bool = False
    steps: int = 50
    batch: int = 8
    sample: int = 512
    levels: Levels = static(default=Levels(), kw_only=True, repr=False)
    axis: Axis | None = static(default=None, kw_only=True, repr=False)
    z: Array | None = dataclasses.field(default=None, kw_only=True, repr=False)
    tree: Any = dataclasses.field(default=None, kw_only=True, repr=False)

    def check_fields(self) -> None:
        checks.whole_number("block", self.block, least=_SMALLEST_BLOCK)
        checks.whole_number("inducing", self.inducing)
        checks.switch("exact", self.exact)
        checks.whole_number("steps", self.steps, least=0)
        checks.whole_number("batch", self.batch)
        checks.whole_number("sample", self.sample, least=_SMALLEST_BLOCK)

    def prepared(self, terms: Terms, data: Rows, raw: Rows) -> Self:
        z = self.levels.before(terms, rows.sample(data, self.inducing).x)
        tree = BlockTree.of(terms.coordinates(data.x), data.weights > 0, self.block)
        return self.replace(z=z, tree=tree)

    def with_independent_outputs(self) -> Latent:
        return Dense()

    def sample_size(self, n: int) -> int:
        return min(n, self.sample)

    def factorize(self, terms: Terms, sites: Sites, data: Rows) -> Factorization:
        assert self.z is not None
        basis = Basis.of(terms, self.z)
        algebra = PartiallyIndependent.of(basis, self.tree, data.x, sites.precision, self.axis)
        return LocalFactorization(sites, algebra, self.block, self.exact)

    def footprint(self, n: int, q: int, terms: int) -> Footprint:
        inducing = min(n, self.inducing) + self.levels.count
        width = -(-n // 2 ** depth_for(n, self.block)) + inducing
        working = (
            n * (2 * q * width + _FEATURES_OF_A_ROW) + Dense().footprint(width, q, terms).working
        )
        kept = 3 * q * inducing**2 + 8 * q * n
        if not self.exact:
            return Footprint(
                width, working, kept, f"A kernel in blocks on {n:,} rows", "Use inducing rows."
            )
        working += int(_COPIES_OF_THE_MATRIX * n**2)
        return Footprint(n, working, kept, f"The exact mean of {n:,} rows", "Leave out exact.")


class LocalFactorization(Factorization):
    """The factorization, with the form's `block` and `exact`."""

    algebra: PartiallyIndependent
    block: int
    exact: bool

    def solve(self, rhs: Array) -> Array:
        return self.algebra.solve(rhs).by_row

    def log_det(self) -> Array:
        return self.algebra.log_det

    def leverages(self) -> Array:
        return self.algebra.leverages()

    def final_posterior(
        self, terms: Terms, x: Array, columns: Array, marginals: Marginals, idle: int
    ) -> FinalPosterior:
        """Only the checked rows' marginals are trusted, since only those can be made exact."""
        precision = self.sites.precision
        is_checked = checked_rows.among(jnp.any(precision > 0, axis=1))
        columns = columns[:, :, idle:]
        if not self.exact:
            latent = LocalPosterior.of(self.algebra, x, columns, None, block=self.block, idle=idle)
            return FinalPosterior(latent, marginals.mean, marginals, is_checked)

        exact = exact_mean.solve(terms, x, precision, columns)
        mean = ExactMean.of(exact, precision * marginals.variance, precision)
        latent = LocalPosterior.of(self.algebra, x, columns, mean, block=self.block, idle=idle)
        fitted = self.fitted(exact.solved[:, :, -1])
        is_exact = exact.leverages > 0
        marginals = Marginals(
            jnp.where(is_exact, self.sites.targets - exact.residuals, marginals.mean),
            jnp.where(
                is_exact, numerics.safe_divide(exact.leverages, precision), marginals.variance
            ),
        )
        residuals = columns[:, :, -1]
        of_blocks = latent.block_weights.of_rows[:, :, -1]
        change_of_squares = jnp.vdot(residuals, exact.solved[:, :, -1] - of_blocks)
        gain = -(change_of_squares + exact.log_det - self.log_det()) / 2
        return FinalPosterior(latent, fitted, marginals, is_checked, gain)
