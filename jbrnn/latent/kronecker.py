"""Several traits with one term and no empty cell: the canonical transformation.

A row's R is sqrt(w) N for its weight w, where N'N is the inverse of the noise's covariance. With

    sqrt(w) K_1 sqrt(w) = U diag(s) U'   and   N B N' = Q diag(d) Q',

I + R K R' is diagonal in Q (x) U, with the entries 1 + d s. So the kernel matrix K_1 is decomposed
once for a whole fit, and each round decomposes only a q x q matrix.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import chex
import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import numerics
from jbrnn.core.rows import Rows
from jbrnn.kernels.terms import Terms
from jbrnn.latent import traits
from jbrnn.latent.dense import Dense, DenseDerivatives
from jbrnn.latent.interface import Derivatives, Factorization, KernelTraces
from jbrnn.latent.reduction import JointPrior, PriorCovariances, Reduction, Update
from jbrnn.likelihoods.sites import AnySites, CorrelatedSites
from jbrnn.linalg.low_rank import LowRank


class Spectrum(NamedTuple):
    """The eigenvalues s and eigenvectors U, and the rows' sqrt(w)."""

    values: Array
    vectors: Array
    sqrt_weights: Array


class Kronecker(Dense):
    """The exact kernel for correlated outputs, if it has nothing to learn but its covariances."""

    spectrum: Any = dataclasses.field(default=None, kw_only=True, repr=False)

    def prepared(self, terms: Terms, data: Rows, raw: Rows) -> Self:
        form = super().prepared(terms, data, raw)
        (matrix,) = form.matrices(terms)
        sqrt_weights = numerics.safe_sqrt(data.weights)
        values, vectors = linalg.eigenpairs(sqrt_weights[:, None] * matrix * sqrt_weights[None])
        return form.replace(spectrum=Spectrum(values, vectors, sqrt_weights))

    def factorize(self, terms: Terms, sites: CorrelatedSites, data: Rows) -> Factorization:  # type: ignore[override]
        chex.assert_shape(terms.covariances, (1, *sites.correlation.shape))
        noise_whitening = sites.sqrt_precision.sum(axis=0) / self.spectrum.sqrt_weights.sum()
        whitened = noise_whitening @ terms.covariances[0] @ noise_whitening.T
        ratios, rotation = linalg.eigenpairs(whitened)
        signal = ratios[:, None] * self.spectrum.values[None]
        return Diagonalized(sites, self.spectrum, rotation, rotation.T @ noise_whitening, signal)


class Diagonalized(Factorization):
    """The factorization.

    Attributes:
        rotation: Q.
        mixing: Q'N, which makes the traits independent.
        signal: The products d s, (q, n).
    """

    spectrum: Spectrum
    rotation: Array
    mixing: Array
    signal: Array

    def whiten(self, columns: Array) -> Array:
        chex.assert_equal_shape_prefix([columns, self.sites.targets], 2)
        mixed = self.spectrum.sqrt_weights[:, None, None] * (self.mixing[None] @ columns)
        return self._gains.T[:, :, None] * jnp.tensordot(self.spectrum.vectors, mixed, (0, 0))

    def solve(self, rhs: Array) -> Array:
        rotated = jnp.tensordot(
            self.spectrum.vectors, self._gains.T[:, :, None] * self.whiten(rhs), 1
        )
        return self.spectrum.sqrt_weights[:, None, None] * (self.mixing.T[None] @ rotated)

    def log_det(self) -> Array:
        return jnp.log1p(self.signal).sum()

    def leverages(self) -> Array:
        canonical = self.spectrum.vectors**2 @ (self.signal / (1 + self.signal)).T
        return (self.rotation[None] * canonical[:, None]) @ self.rotation.T

    def trace_with(self, derivatives: Derivatives, correction: LowRank) -> KernelTraces:
        assert isinstance(derivatives, DenseDerivatives)
        (matrix,) = derivatives.matrices()
        trace = (self.mixing.T * (self._gains**2 @ self.spectrum.values)[None]) @ self.mixing
        corrected = trace - traits.trace_of_correction(correction, matrix)
        nothing = jnp.zeros_like(trace, shape=0)
        return KernelTraces(corrected[None], nothing, nothing)

    def reduction(self) -> Reduction:
        row_factor = self.spectrum.vectors.T * self.spectrum.sqrt_weights[None]
        return KroneckerReduction(row_factor, self.mixing, self._gains, self.sites.sqrt_covariance)

    @property
    def _gains(self) -> Array:
        return (1 + self.signal) ** -0.5


class KroneckerReduction(Reduction):
    """The reduction whose square root of V^-1 is diag(gains) (mixing (x) row_factor).

    Attributes:
        row_factor, mixing, gains: (M, M), (q, q) and (q, M).
        noise_factors: The pseudo-inverse of each centre's R, (M, q, q).
    """

    row_factor: Array
    mixing: Array
    gains: Array
    noise_factors: Array

    def by_row(self, terms: Terms, prior: PriorCovariances, q: int) -> tuple[Array, Array]:
        (cross,) = prior.crosses
        canonical = (cross @ self.row_factor.T) ** 2 @ self.gains.T**2
        loadings = self.mixing @ terms.covariances[0]
        return traits.correlated(terms, prior, (loadings.T[None] * canonical[:, None]) @ loadings)

    def fitted_weights(self, values: Array, normals: Array) -> Array:
        noisy = traits.with_noise(values, self.noise_factors, normals)
        canonical = self.gains**2 * (self.mixing @ noisy @ self.row_factor.T)
        return self.mixing.T @ canonical @ self.row_factor

    def between(self, prior: JointPrior) -> Array:
        return self._explicit().between(prior)

    def with_rows(self, prior: JointPrior, sites: AnySites) -> Update:
        return self._explicit().with_rows(prior, sites)

    def with_empty_centers(self, count: int) -> Reduction:
        return self._explicit().with_empty_centers(count)

    def noise_covariances(self) -> Array:
        return self.noise_factors @ self.noise_factors.mT

    def _explicit(self) -> Reduction:
        factor = self.gains.reshape(-1, 1) * jnp.kron(self.mixing, self.row_factor)
        return traits.TraitsReduction(factor.reshape(-1, *self.gains.shape), self.noise_factors)
