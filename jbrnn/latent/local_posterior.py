"""The posterior of the local form. It keeps the rows, and nothing that grows faster than they do.

The fields that it inherits describe the inducing rows' part. A new row joins the block that the
tree finds for it. With k as its covariances with that block's rows, phi as its features, and the
symbols of `partial_independence.py`,

    h = W R (k - Phi phi),   g = C (phi - A'h),
    variance = K(x, x) - |phi|^2 - |h|^2 + |g|^2.

A block's factors are computed again whenever its variances are wanted. The mean needs none of them.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import linalg
from jbrnn.core import groups, numerics, rows, trees
from jbrnn.core.trees import pytree, static
from jbrnn.kernels.terms import Terms
from jbrnn.latent import exact_mean, partial_independence
from jbrnn.latent.block_tree import BlockTree
from jbrnn.latent.block_weights import BlockWeights
from jbrnn.latent.exact_mean import ExactMean
from jbrnn.latent.inducing import Basis, ByRow
from jbrnn.latent.inducing_reduction import InducingReduction
from jbrnn.latent.partial_independence import Block, PartiallyIndependent
from jbrnn.latent.posterior import Conditional, LatentPosterior
from jbrnn.latent.reduction import JointPrior
from jbrnn.likelihoods.sites import AnySites
from jbrnn.linalg import by_output

_ROWS_AT_ONCE = 2**15  # Of one output. So many share the work of factorizing the blocks.


class _Loadings(NamedTuple):
    """Each row's phi, (n, c, M), its h, (n, q, b), and its g, (n, q, M)."""

    features: Array
    in_block: Array
    on_weights: Array


@pytree
class LocalPosterior(LatentPosterior):
    """The posterior. `x` is the inducing rows.

    Attributes:
        training_x, precision: The scaled training rows, (n, p), and their sites', (n, q).
        columns: The mean function's Jacobian and then the residuals z - m, (n, q, k). The
            Jacobian lacks the `idle` first columns, which are known to be 0.
        weight_factors: Each output's C, (q, M, M).
        all_terms: Those that were fitted, if `terms` is only some of them.
        block: About how many rows a block has.
    """

    training_x: Array
    precision: Array
    columns: Array
    tree: BlockTree
    weight_factors: Array
    block_weights: BlockWeights
    exact: ExactMean | None = None
    all_terms: Terms | None = None
    block: int = static()
    idle: int = static()

    @classmethod
    def of(
        cls,
        factorization: PartiallyIndependent,
        x: Array,
        columns: Array,
        exact: ExactMean | None,
        *,
        block: int,
        idle: int,
    ) -> Self:
        """Returns the posterior of the scaled rows that were factorized."""
        basis = factorization.basis
        solved = factorization.solve(columns)
        weights = basis.kernel_weights(solved.v)
        factors = by_output.each(
            linalg.triangle_times, factorization.inverse_factors, basis.whitening
        )
        absorbed = jnp.zeros_like(basis.whitening[:, 0, 0])
        return cls(
            terms=basis.terms,
            x=basis.z,
            weights=weights[:, :, -1],
            coupling=trees.pad_front(weights[:, :, :-1], 0, 0, idle),
            reduction=InducingReduction(basis.whitening, factors, absorbed),
            training_x=x,
            precision=factorization.scales**2,
            columns=columns,
            tree=factorization.tree,
            weight_factors=factorization.inverse_factors,
            block_weights=BlockWeights.of(factorization, solved, x),
            exact=exact,
            block=block,
            idle=idle,
        )

    @property
    def keeps_rows(self) -> bool:
        return True

    @property
    def center_count(self) -> int:
        if self.exact is None:
            return self.x.shape[-2] + self.tree.members.shape[-1]
        return self.training_x.shape[-2]

    @property
    def rows_at_once(self) -> int:
        return _ROWS_AT_ONCE // self.precision.shape[-1]

    def describe(self) -> str:
        blocks, size = self.tree.members.shape[-2:]
        local = f"{self.x.shape[-2]:,} inducing rows and {blocks:,} local blocks of {size:,}"
        if self.exact is None:
            return f"{local}, an approximation"
        return f"the exact kernel for the mean, and {local} for the error bars"

    def expansion(self) -> tuple[Array, Array]:
        if self.exact is None:
            return super().expansion()
        return self.training_x, self.exact.weights[:, :, -1].T

    def mean(self, x: Array) -> Array:
        return self._means(x, slice(-1, None))[:, :, 0]

    def at(self, x: Array) -> Conditional:
        means = self._means(x, slice(None))
        variances = rows.each(self._variances, x, chunk=self.rows_at_once)
        return Conditional(
            mean=means[:, :, -1],
            covariance=linalg.diagonal_matrices(variances),
            unexplained=jnp.zeros_like(variances),
            jacobian=trees.pad_front(-means[:, :, :-1], 0, 0, self.idle),
        )

    def only(self, *names: str) -> Self:
        return dataclasses.replace(super().only(*names), all_terms=self._basis.terms)

    def in_one_form(self) -> Self:
        return dataclasses.replace(self, exact=None)

    def between(self, x: Array) -> Array:
        by_output = self._covariances(x)
        identity = jnp.eye(len(by_output), dtype=x.dtype)
        return (identity[:, None, :, None] * by_output[:, :, None]).transpose(1, 0, 3, 2)

    def sampler(self, x: Array) -> Callable[[Array, Array], Array]:
        """The blocks fit the data that a draw from the prior implies, also beside an exact mean."""
        n, q = self.precision.shape
        factorization = PartiallyIndependent.of(
            self._basis, self.tree, self.training_x, self.precision
        )
        both = self.terms.features(jnp.concatenate([self.training_x, x]))
        anchors = self.terms.features(self.x)
        coupling = self._means(x, slice(-1))

        def draw(key: Array, change: Array) -> Array:
            prior_key, noise_key = jax.random.split(key)
            from_prior = self.terms.draw(prior_key, both, anchors, q).T
            normals = jax.random.normal(noise_key, (n, q), x.dtype)
            data = from_prior[:n] + numerics.safe_divide(normals, factorization.scales)
            solved = factorization.solve(data[:, :, None])
            weights = BlockWeights.of(factorization, solved, self.training_x)
            fitted = self._means_in_blocks(weights, x)[:, :, 0]
            return from_prior[n:] - fitted - coupling @ change[self.idle :]

        return draw

    def with_rows(self, x: Array, sites: AnySites, columns: Array) -> tuple[Self, Array]:
        """The new rows join the old ones, and all are cut into blocks afresh."""
        chex.assert_shape(columns, (len(x), len(self.weights), self.coupling.shape[2] + 1))
        covariances = self._covariances(x)
        whitening = JointPrior(covariances, covariances).whitening(covariances, sites)
        whitened = whitening @ columns.swapaxes(0, 1)
        # The given columns lack what the latent term's mean already explains of them.
        whole_columns = columns[:, :, self.idle :] + self._means(x, slice(None))
        posterior = self._of_rows(
            jnp.concatenate([self.training_x, x]),
            jnp.concatenate([self.precision, sites.sqrt_precision**2]),
            jnp.concatenate([self.columns, whole_columns]),
        )
        return posterior, whitened.reshape(-1, columns.shape[2])

    def with_empty_centers(self, count: int) -> Self:
        x = trees.pad_front(self.training_x, count).at[: max(count, 0)].set(self.x[0])
        precision = trees.pad_front(self.precision, count)
        return self._of_rows(x, precision, trees.pad_front(self.columns, count))

    def after_step(self, change: Array) -> Self:
        def moved(columns: Array) -> Array:
            return columns.at[..., -1].add(-columns[..., :-1] @ change[self.idle :])

        exact = None
        if self.exact is not None:
            exact = self.exact._replace(weights=moved(self.exact.weights))
        return dataclasses.replace(
            super().after_step(change),
            columns=moved(self.columns),
            block_weights=jax.tree.map(moved, self.block_weights),
            exact=exact,
        )

    @property
    def _basis(self) -> Basis:
        assert isinstance(self.reduction, InducingReduction)
        terms = self.terms if self.all_terms is None else self.all_terms
        return Basis(terms=terms, z=self.x, whitening=self.reduction.prior_factors)

    def _of_rows(self, x: Array, precision: Array, columns: Array) -> Self:
        """Returns the posterior of other rows, with the same terms and inducing rows."""
        points = lax.stop_gradient(self.terms.coordinates(x))
        tree = BlockTree.of(points, jnp.any(precision > 0, axis=1), self.block)
        factorization = PartiallyIndependent.of(self._basis, tree, x, precision)
        exact = self.exact
        if exact is not None:
            exact = exact._replace(
                weights=exact_mean.solve(self.terms, x, precision, columns).solved
            )
        return self.of(factorization, x, columns, exact, block=self.block, idle=self.idle)

    def _blocks_of(self, x: Array) -> Array:
        return self.tree.block_of(lax.stop_gradient(self._basis.terms.coordinates(x)))

    def _means(self, x: Array, columns: slice) -> Array:
        """Returns the posterior means of some of the columns, (n, q, k)."""
        if not self.columns[:, :, columns].size:
            return jnp.zeros_like(x, shape=(len(x), len(self.weights), 0))
        if self.exact is not None:
            weights = self.exact.weights[:, :, columns].swapaxes(0, 1)
            return self.terms.weighted_sum(x, self.training_x, weights)
        chosen = jax.tree.map(lambda weights: weights[..., columns], self.block_weights)
        return rows.each(lambda part: self._means_in_blocks(chosen, part), x, chunk=_ROWS_AT_ONCE)

    def _means_in_blocks(self, weights: BlockWeights, x: Array) -> Array:
        def in_block(block: Array, x: Array) -> Array:
            members = self.tree.members[block]
            centers = jnp.vstack([self.x, partial_independence.inputs_of(members, self.training_x)])
            of_rows = partial_independence.of_members(members, weights.of_rows).swapaxes(0, 1)
            of_centers = jnp.concatenate([weights.of_inducing_rows[block], of_rows], axis=1)
            crosses = self.terms.matrices(self.terms.features(x), self.terms.features(centers))
            return self.terms.times(crosses, of_centers)

        return groups.each(in_block, self._blocks_of(x), len(self.tree.members), x)

    def _loadings(self, block: Array, x: Array) -> _Loadings:
        """Returns those of rows that all fall into this block."""
        basis = self._basis
        members = self.tree.members[block]
        block_x = partial_independence.inputs_of(members, self.training_x)
        scales = numerics.safe_sqrt(partial_independence.of_members(members, self.precision))
        block_features = basis.features(ByRow(block_x, None))
        factors = Block.of(basis, block_x, block_features, scales)

        features = dataclasses.replace(basis, terms=self.terms).features(ByRow(x, None))
        crosses = self.terms.matrices(self.terms.features(block_x), self.terms.features(x))
        rests = self.terms.total(crosses) - block_features.mT @ features
        scaled_rests = scales.T[:, :, None] * rests
        in_block = by_output.each(linalg.triangle_times, factors.inverse_factors, scaled_rests)
        remaining = features - factors.loadings.mT @ in_block
        on_weights = by_output.each(linalg.triangle_times, self.weight_factors, remaining)
        return _Loadings(*(each.transpose(2, 0, 1) for each in (features, in_block, on_weights)))

    def _variances(self, x: Array) -> Array:
        """Returns u's, (n, q)."""

        def in_block(block: Array, x: Array) -> Array:
            spanned, of_block, of_weights = (
                jnp.sum(each**2, axis=2) for each in self._loadings(block, x)
            )
            prior = self.terms.total(self.terms.diagonals(self.terms.features(x))).T
            return jnp.maximum(prior - spanned - of_block, 0) + of_weights

        variances = groups.each(in_block, self._blocks_of(x), len(self.tree.members), x)
        if self.exact is None:
            return variances
        return self.exact.narrowed(variances)

    def _covariances(self, x: Array) -> Array:
        """Returns u's between the rows, for each output, (q, n, n)."""

        def gram(loadings: Array) -> Array:
            return jnp.einsum("iqk,jqk->qij", loadings, loadings)

        blocks = self._blocks_of(x)
        loadings = groups.each(self._loadings, blocks, len(self.tree.members), x)
        of_rows = self.terms.features(x)
        prior = self.terms.total(self.terms.matrices(of_rows, of_rows))
        rests = prior - gram(loadings.features) - gram(loadings.in_block)
        share_a_block = blocks[:, None] == blocks[None]
        covariances = jnp.where(share_a_block[None], rests, 0) + gram(loadings.on_weights)
        if self.exact is None:
            return covariances
        variances = jnp.diagonal(covariances, axis1=1, axis2=2)
        variances = jnp.maximum(variances, jnp.finfo(x.dtype).tiny)
        factors = jnp.sqrt(self.exact.narrowed(variances.T).T / variances)
        return factors[:, :, None] * covariances * factors[:, None]
