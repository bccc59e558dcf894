"""The dense form: a Cholesky factorization for each independent output.

T can be singular, so the factor is that of

    S = I + R K R = L L',   and then   V^-1 = R W'W R   for   W = L^-1.

This is the form of Rasmussen and Williams (2006), section 3.4.3. W is kept, and not L, since the
traces need all of S^-1 and products are quicker than triangular solves.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import numerics
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree, pytree
from jbrnn.kernels.terms import Terms
from jbrnn.latent.interface import (
    Derivatives,
    Factorization,
    Footprint,
    KernelProducts,
    KernelTraces,
    Latent,
)
from jbrnn.latent.reduction import CholeskyReduction, Reduction
from jbrnn.likelihoods.sites import Sites
from jbrnn.linalg import by_output
from jbrnn.linalg.low_rank import LowRank


@pytree
class DenseDerivatives(Derivatives):
    """K's derivatives from the kernels' closed forms.

    Attributes:
        features, pairs: Those of each kernel for the rows.
    """

    features: PyTree
    pairs: PyTree

    def matrices(self) -> list[Array]:
        """Returns each term's kernel matrix, (n, n), which is K's derivative in its variance."""
        return self.terms.matrices(self.features, self.features, self.pairs)

    def times(self, vector: Array) -> KernelProducts:
        by_term = jnp.stack([(vector.T @ matrix).T for matrix in self.matrices()])
        by_parameter = []
        for t, kernel in enumerate(self.terms.kernels):
            if self.terms.correlations is None:
                weighted = vector * self.terms.variances[t][None]
            else:
                weighted = vector @ self.terms.covariances[t]
            products = kernel.derivative_products(self.features[t], self.pairs[t], 1.0, weighted)
            by_parameter.append(products)
        return KernelProducts(by_term, jnp.concatenate(by_parameter, axis=2))

    def traces(self, by_term: Sequence[Array], masks: Sequence[Array]) -> KernelTraces:
        """Returns all traces, from those for the variances and from each term's mask, (n, n).

        The others are the sums of mask * dk. The bulk's come from one pullback through K.
        """
        ones = jnp.ones_like(masks[0][:, :1])
        by_parameter = [
            kernel.derivative_products(self.features[t], self.pairs[t], masks[t], ones).sum((0, 1))
            for t, kernel in enumerate(self.terms.kernels)
        ]

        def matrices(bulk: Array) -> list[Array]:
            terms = self.terms.with_parameters(bulk, bulk=True)
            return terms.matrices(self.features, self.features, self.pairs)

        by_bulk = ones[:0, 0]
        if self.terms.has_bulk:
            _, pull_back = jax.vjp(matrices, self.terms.flat_parameters(bulk=True))
            (by_bulk,) = pull_back(list(masks))
        return KernelTraces(jnp.stack(by_term), jnp.concatenate(by_parameter), by_bulk)


class Dense(Latent):
    """The exact kernel as a matrix for each output. It takes q n^3 operations and q n^2 numbers."""

    features: PyTree = dataclasses.field(default=None, kw_only=True, repr=False)
    pairs: PyTree = dataclasses.field(default=None, kw_only=True, repr=False)

    def prepared(self, terms: Terms, data: Rows, raw: Rows) -> Self:
        features = terms.features(data.x)
        return self.replace(features=features, pairs=terms.pairs(features))

    def with_independent_outputs(self) -> Latent:
        return Dense()

    def matrices(self, terms: Terms) -> list[Array]:
        """Returns each term's kernel matrix between the rows, (n, n)."""
        return terms.matrices(self.features, self.features, self.pairs)

    def factorize(self, terms: Terms, sites: Sites, data: Rows) -> Factorization:
        chex.assert_shape(sites.precision, (len(data.x), None))

        def factorize_output(matrix: Array, scale: Array) -> linalg.CholeskyInverse:
            signal = scale[:, None] * matrix * scale[None]
            jitter = linalg.jitter_beside_identity(scale**2 * jnp.diagonal(matrix))
            return linalg.invert(signal, jnp.ones_like(scale), jitter)

        covariances = terms.total(self.matrices(terms))
        inverses = by_output.each(factorize_output, covariances, sites.sqrt_precision.T)
        return Cholesky(sites, inverses.inverse_factor, inverses.log_det.sum())

    def multiply(self, terms: Terms, values: Array, data: Rows) -> Array:
        return terms.times(self.matrices(terms), values.swapaxes(0, 1))

    def derivatives(self, terms: Terms, data: Rows) -> DenseDerivatives:
        return DenseDerivatives(
            form=self, terms=terms, data=data, features=self.features, pairs=self.pairs
        )

    def footprint(self, n: int, q: int, terms: int) -> Footprint:
        kept = q * n**2
        remedy = "Fit fewer rows. Inducing rows need less, but their variances are not REML's."
        return Footprint(n, (2 + terms) * n**2 + 3 * kept, kept, f"A kernel on {n:,} rows", remedy)


class Cholesky(Factorization):
    """The factorization.

    Attributes:
        inverse_factors: Each output's W, (q, n, n).
        log_determinant: The sum of their log|S|.
    """

    inverse_factors: Array
    log_determinant: Array

    def whiten(self, columns: Array) -> Array:
        """Returns W R columns."""
        chex.assert_shape(columns, (*self.sites.precision.shape, None))
        scaled = (self.sites.sqrt_precision[:, :, None] * columns).swapaxes(0, 1)
        return by_output.each(linalg.triangle_times, self.inverse_factors, scaled).swapaxes(0, 1)

    def solve(self, rhs: Array) -> Array:
        whitened = self.whiten(rhs).swapaxes(0, 1)
        solved = by_output.each(lambda w, a: (a.T @ w).T, self.inverse_factors, whitened)
        return self.sites.sqrt_precision[:, :, None] * solved.swapaxes(0, 1)

    def log_det(self) -> Array:
        return self.log_determinant

    def leverages(self) -> Array:
        diagonals = jnp.sum(self.inverse_factors**2, axis=1).T
        return jnp.where(self.sites.precision > 0, 1 - diagonals, 0)

    def trace_with(self, derivatives: Derivatives, correction: LowRank) -> KernelTraces:
        """Forms P = V^-1 - correction once. Each trace is then a sum of P times a derivative."""
        assert isinstance(derivatives, DenseDerivatives)
        variances = derivatives.terms.variances
        scale = self.sites.sqrt_precision.T
        folded_inverse = functools.partial(linalg.folded_gram, triangular=True)
        inverses = by_output.each(folded_inverse, self.inverse_factors)
        projections = scale[:, :, None] * inverses * scale[:, None] - correction.by_output()
        if variances.shape[1] == 1:
            projections = projections.sum(axis=0, keepdims=True)
        by_term = [jnp.sum(projections * k[None], axis=(1, 2)) for k in derivatives.matrices()]
        masks = [jnp.sum(variance[:, None, None] * projections, axis=0) for variance in variances]
        return derivatives.traces(by_term, masks)

    def reduction(self) -> Reduction:
        factors = self.inverse_factors * self.sites.sqrt_precision.T[:, None]
        return CholeskyReduction(factors, self.sites.sqrt_covariance.T)


def reduction_of(terms: Terms, x: Array, noise_stds: Array) -> Reduction:
    """Computes a reduction again, from its scaled centres and its sites' deviations, (q, M)."""
    precision = numerics.safe_divide(1, noise_stds.T**2)
    sites = Sites(precision, jnp.zeros_like(precision), jnp.zeros_like(precision[:, 0]))
    data = Rows(x, precision, jnp.ones_like(sites.constant))
    return Dense().prepared(terms, data, data).factorize(terms, sites, data).reduction()
