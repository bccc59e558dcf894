"""How the training rows reduce the latent term's prior covariance. A model keeps this.

In an exact form, the covariances k of new values with the centres reduce their own by

    k V^-1 k' = |W k'|^2,   W'W = V^-1.

More rows extend W by more rows, as they would extend a Cholesky factor. A reduction that has to
keep its shapes has empty centres in front, for which W is 0, and drops one for each row it gains.
"""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jbrnn import linalg
from jbrnn.core import trees
from jbrnn.core.parts import TracedPart
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods.sites import AnySites
from jbrnn.linalg import block_diagonal, by_output
from jbrnn.linalg.jacobian import stacked
from jbrnn.runtime import device


class PriorCovariances(NamedTuple):
    """Each term's kernel for some values: with the centres, (n, M), and with themselves, (n,)."""

    crosses: list[Array]
    diagonals: list[Array]


class JointPrior(NamedTuple):
    """The prior of new rows together, by block.

    Each independent output is a block, and correlated outputs are a single one. Within a block the
    rows of one output are neighbours.

    Attributes:
        among: The covariance of the new rows, (blocks, n q / blocks, n q / blocks).
        cross: That with the centres, (blocks, n q / blocks, M q / blocks).
    """

    among: Array
    cross: Array

    @classmethod
    def of(cls, terms: Terms, among: list[Array], crosses: list[Array], q: int) -> "JointPrior":
        """Returns the prior from each term's kernel matrices."""

        def by_block(matrices: list[Array]) -> Array:
            if terms.correlations is None:
                return jnp.broadcast_to(terms.total(matrices), (q, *matrices[0].shape))
            return trees.total(map(jnp.kron, terms.covariances, matrices))[None]

        return cls(by_block(among), by_block(crosses))

    def whitening(self, covariance: Array, sites: AnySites) -> Array:
        """Returns W with W'W = (covariance + T^-1)^-1, for a covariance like `among`."""
        factors = sites.sqrt_precision
        n, q = factors.shape[:2]
        if len(self.among) == q:
            by_block = linalg.diagonal_matrices(block_diagonal.diagonal(factors).T)
        else:
            identity = jnp.eye(n, dtype=factors.dtype)
            by_block = jnp.einsum("iab,ij->aibj", block_diagonal.full(factors), identity)
            by_block = by_block.reshape(self.among.shape)
        signal = by_block @ covariance @ by_block.mT
        ones = jnp.ones_like(by_block[:, 0])
        return device.batch(linalg.inverse_factor, signal, ones) @ by_block


class Update(NamedTuple):
    """What more rows do to a posterior, by block.

    Attributes:
        whitening: Whitens values at those rows against their covariance before the update.
        gains: Takes whitened residuals to the change of the centres' weights.
    """

    reduction: "Reduction"
    whitening: Array
    gains: Array


class Reduction(TracedPart):
    """The interface. An exact form gives `by_row`, `fitted_weights` and the last four methods."""

    is_exact: ClassVar[bool] = True

    def describe(self) -> str:
        """Returns what a summary calls the form."""
        return "the exact kernel"

    @abc.abstractmethod
    def by_row(self, terms: Terms, prior: PriorCovariances, q: int) -> tuple[Array, Array]:
        """Returns a `Conditional`'s covariance and its unexplained variance."""

    @abc.abstractmethod
    def fitted_weights(self, values: Array, normals: Array) -> Array:
        """Returns the weights that fit values at the centres, (q, M), with noise from normals."""

    def apart_from_rows(self) -> Self:
        """Returns the reduction for values of which the noise has absorbed nothing."""
        return self

    def numbers_per_output(self, terms: Terms, centers: int) -> int:
        """Returns about how many numbers `by_row` works with for each row and output."""
        return 2 * centers

    def between(self, prior: JointPrior) -> Array:
        """Returns the posterior covariance between the rows, like `prior.among`."""
        whitened = prior.cross @ self.block_factors().mT
        return prior.among - whitened @ whitened.mT

    def with_rows(self, prior: JointPrior, sites: AnySites) -> Update:
        """Returns the update for new rows with these sites, which become centres too."""
        factors = self.block_factors()
        factors = jnp.broadcast_to(factors, (len(prior.among), *factors.shape[1:]))
        n, q = sites.targets.shape

        def split_outputs(matrices: Array) -> Array:
            return matrices.reshape(*matrices.shape[:2], q // len(factors), -1)

        whitening = prior.whitening(self.between(prior), sites)
        on_old_centers = -whitening @ (prior.cross @ factors.mT) @ factors
        new_rows = jnp.concatenate(
            [split_outputs(on_old_centers), split_outputs(whitening)], axis=3
        )
        old_rows = jnp.pad(split_outputs(factors), ((0, 0), (0, 0), (0, 0), (0, n)))
        extended = self.extended(jnp.concatenate([old_rows, new_rows], axis=1), sites)
        return Update(extended, whitening, new_rows.reshape(*whitening.shape[:2], -1).mT)

    def block_factors(self) -> Array:
        """Returns W by block, (blocks or 1, rank, M q / blocks)."""
        raise NotImplementedError

    def extended(self, factors: Array, sites: AnySites) -> "Reduction":
        """Returns the reduction with this W, (blocks, rank, q / blocks, M), and more sites."""
        raise NotImplementedError

    def with_empty_centers(self, count: int) -> "Reduction":
        """Returns the reduction with so many more empty centres, or with a negative count fewer."""
        raise NotImplementedError

    def noise_covariances(self) -> Array:
        """Returns the blocks of T^-1, (M, q, q)."""
        raise NotImplementedError


class CholeskyReduction(Reduction):
    """The reduction for independent outputs.

    Attributes:
        factors: Each output's W, (q, rank, M), or one for all.
        noise_stds: The sites' standard deviations, or 0 where they have no precision, (q, M).
    """

    factors: Array
    noise_stds: Array

    def by_row(self, terms: Terms, prior: PriorCovariances, q: int) -> tuple[Array, Array]:
        explained = explained_variances(terms, prior, self.factors)
        return independent(remaining_variances(terms, prior, explained, q))

    def fitted_weights(self, values: Array, normals: Array) -> Array:
        noisy = values + self.noise_stds * normals
        return ((noisy[:, None] @ self.factors.mT) @ self.factors)[:, 0]

    def block_factors(self) -> Array:
        return self.factors

    def extended(self, factors: Array, sites: AnySites) -> Reduction:
        noise_stds = jnp.hstack([self.noise_stds, sites.sqrt_covariance.T])
        return CholeskyReduction(factors[:, :, 0], noise_stds)

    def with_empty_centers(self, count: int) -> Reduction:
        factors = jnp.broadcast_to(self.factors, (len(self.noise_stds), *self.factors.shape[1:]))
        return CholeskyReduction(
            trees.pad_front(factors, 0, count, count), trees.pad_front(self.noise_stds, 0, count)
        )

    def noise_covariances(self) -> Array:
        return linalg.diagonal_matrices(self.noise_stds.T**2)


class SolvedReduction(Reduction):
    """The reduction by a factorization's `solve`, for independent outputs and any exact form."""

    factorization: Any

    def describe(self) -> str:
        return f"the exact kernel, factorized by {type(self.factorization).__name__}"

    def by_row(self, terms: Terms, prior: PriorCovariances, q: int) -> tuple[Array, Array]:
        crosses = terms.total(prior.crosses).transpose(2, 0, 1)
        crosses = jnp.broadcast_to(crosses, (len(crosses), q, crosses.shape[2]))
        explained = jnp.sum(crosses * self.factorization.solve(crosses), axis=0).T
        return independent(remaining_variances(terms, prior, explained, q))

    def fitted_weights(self, values: Array, normals: Array) -> Array:
        noisy = values.T + self.factorization.sites.sqrt_covariance * normals.T
        return self.factorization.solve(noisy[:, :, None])[:, :, 0].T

    def between(self, prior: JointPrior) -> Array:
        solved = self.factorization.solve(prior.cross.transpose(2, 0, 1))
        return prior.among - prior.cross @ solved.swapaxes(0, 1)

    def with_rows(self, prior: JointPrior, sites: AnySites) -> Update:
        return self._explicit().with_rows(prior, sites)

    def with_empty_centers(self, count: int) -> Reduction:
        return self._explicit().with_empty_centers(count)

    def noise_covariances(self) -> Array:
        return linalg.diagonal_matrices(self.factorization.sites.sqrt_covariance**2)

    def _explicit(self) -> Reduction:
        """Returns the reduction with W itself, as the form's structure need not suit new rows."""
        stds = self.factorization.sites.sqrt_covariance
        n, q = stds.shape
        identity = jnp.eye(n, dtype=stds.dtype)[:, None]

        def factor_of(is_output: Array) -> Array:
            return stacked(self.factorization.whiten(identity * is_output[None, :, None]))

        return CholeskyReduction(lax.map(factor_of, jnp.eye(q, dtype=stds.dtype)), stds.T)


def explained_variances(terms: Terms, prior: PriorCovariances, factors: Array) -> Array:
    """Returns |W k'|^2 for each row and independent output, from factors W like (q, M, M)."""
    return jnp.sum(by_output.times(terms.total(prior.crosses), factors.mT) ** 2, axis=2)


def remaining_variances(terms: Terms, prior: PriorCovariances, explained: Array, q: int) -> Array:
    """Returns the prior variances less the explained ones, (n, q)."""
    remaining = jnp.maximum(terms.total(prior.diagonals).T - explained, 0)
    return jnp.broadcast_to(remaining, (len(remaining), q))


def independent(variances: Array) -> tuple[Array, Array]:
    """Returns what `by_row` gives for independent outputs with nothing unexplained."""
    return linalg.diagonal_matrices(variances), jnp.zeros_like(variances)
