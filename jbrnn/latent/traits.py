"""Several correlated traits: one dense Cholesky factorization over all observed cells.

    K = sum_t B_t (x) K_t,   S = I + R K R' = L L',   V^-1 = R' W'W R   for   W = L^-1.

    B_t, K_t   A term's covariance between the q traits, and its kernel matrix between the rows.

R has a row for each observed cell, so S has too.
"""

from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import trees
from jbrnn.core.rows import Rows
from jbrnn.core.trees import static
from jbrnn.kernels.terms import Terms
from jbrnn.latent.dense import Dense, DenseDerivatives
from jbrnn.latent.interface import Derivatives, Factorization, Footprint, KernelTraces
from jbrnn.latent.reduction import PriorCovariances, Reduction
from jbrnn.likelihoods.sites import AnySites, CorrelatedSites
from jbrnn.linalg import block_diagonal
from jbrnn.linalg.jacobian import stacked
from jbrnn.linalg.low_rank import LowRank


class Cells(NamedTuple):
    """The observed cells, of which there are at most N.

    Attributes:
        flat: Each one's place among all n q cells, or n q for a spare one, (N,).
        places: The reverse, (n, q), with N for an empty cell.
        factors: Each one's row of R, (N, q).
    """

    flat: Array
    places: Array
    factors: Array

    @classmethod
    def of(cls, sqrt_precision: Array, size: int) -> "Cells":
        n, q, _ = sqrt_precision.shape
        is_observed = jnp.diagonal(sqrt_precision, axis1=1, axis2=2).ravel() > 0
        (flat,) = jnp.nonzero(is_observed, size=size, fill_value=n * q)
        flat = flat.astype(jnp.int32)
        places = jnp.where(is_observed, jnp.cumsum(is_observed, dtype=jnp.int32) - 1, size)
        return cls(flat, places.reshape(n, q), _take(sqrt_precision.reshape(n * q, q), flat))

    def between_rows(self, matrix: Array) -> Array:
        """Returns a matrix between the rows, (n, n), as one between the cells."""
        n, q = self.places.shape
        row = jnp.minimum(self.flat // q, n - 1)
        return matrix[row].T[row]

    def between_traits(self, covariance: Array) -> Array:
        """Returns a covariance between the traits, (q, q), as one between the whitened cells."""
        return self.factors @ covariance @ self.factors.T

    def by_rows(self, matrix: Array) -> Array:
        """Adds up a matrix between the cells into one between the rows."""
        for _ in range(2):
            matrix = _take(matrix, self.places).sum(axis=1).T
        return matrix


class Traits(Dense):
    """The exact kernel for correlated outputs, with any terms and any empty cells.

    Attributes:
        cells: At least the number of observed cells. The default is all.
    """

    cells: int | None = static(default=None)

    def factorize(self, terms: Terms, sites: CorrelatedSites, data: Rows) -> Factorization:  # type: ignore[override]
        n, q = sites.targets.shape
        chex.assert_shape(terms.covariances, (None, q, q))
        cells = Cells.of(sites.sqrt_precision, self._size(n, q))
        signal = trees.total(
            cells.between_rows(matrix) * cells.between_traits(covariance)
            for matrix, covariance in zip(self.matrices(terms), terms.covariances, strict=True)
        )
        jitter = linalg.jitter_beside_identity(jnp.diagonal(signal))
        inverse = linalg.invert(signal, jnp.ones_like(jitter), jitter)
        return CellCholesky(sites, cells, inverse.inverse_factor, inverse.log_det)

    def footprint(self, n: int, q: int, terms: int) -> Footprint:
        size = self._size(n, q)
        kept = size * q * n
        return Footprint(
            width=size,
            working=(2 + terms) * n**2 + 3 * kept + 4 * size**2,
            kept=kept,
            subject=f"A kernel on {n:,} rows of {q} correlated outputs",
            remedy="Use fewer outputs, or rank=0 for independent ones.",
        )

    def _size(self, n: int, q: int) -> int:
        return min(self.cells or n * q, n * q)


class CellCholesky(Factorization):
    """The factorization, with W, (N, N), as its `inverse_factor`."""

    cells: Cells
    inverse_factor: Array
    log_determinant: Array

    def whiten(self, columns: Array) -> Array:
        chex.assert_shape(columns, (*self.cells.places.shape, None))
        by_cell = _take(stacked(self.sites.sqrt_precision @ columns), self.cells.flat)
        return linalg.triangle_times(self.inverse_factor, by_cell)[:, None]

    def solve(self, rhs: Array) -> Array:
        by_cell = (self.whiten(rhs)[:, 0].T @ self.inverse_factor).T
        return self.sites.sqrt_precision.mT @ _take(by_cell, self.cells.places)

    def log_det(self) -> Array:
        return self.log_determinant

    def leverages(self) -> Array:
        places = self.cells.places
        blocks = self._inverse().at[places[:, :, None], places[:, None]]
        is_observed = (places < len(self.inverse_factor)).astype(self.inverse_factor.dtype)
        return linalg.diagonal_matrices(is_observed) - blocks.get(mode="fill", fill_value=0)

    def trace_with(self, derivatives: Derivatives, correction: LowRank) -> KernelTraces:
        assert isinstance(derivatives, DenseDerivatives)
        inverse = self._inverse()
        factors = self.cells.factors
        by_term = []
        masks = []
        for matrix, covariance in zip(
            derivatives.matrices(), derivatives.terms.covariances, strict=True
        ):
            trace = factors.T @ ((inverse * self.cells.between_rows(matrix)) @ factors)
            by_term.append(trace - trace_of_correction(correction, matrix))
            mask = self.cells.by_rows(inverse * self.cells.between_traits(covariance))
            corrected = jnp.einsum("ab,iak,jbk->ij", covariance, correction.left, correction.right)
            masks.append(mask - corrected)
        return derivatives.traces(by_term, masks)

    def reduction(self) -> Reduction:
        by_row = _take(self.inverse_factor.T, self.cells.places)
        factor = (self.sites.sqrt_precision.mT @ by_row).transpose(2, 1, 0)
        return TraitsReduction(factor, self.sites.sqrt_covariance)

    def _inverse(self) -> Array:
        """Returns S^-1."""
        return linalg.symmetrized(linalg.folded_gram(self.inverse_factor, triangular=True))


class TraitsReduction(Reduction):
    """The reduction for correlated outputs.

    Attributes:
        factor: The square root W R of V^-1, with a column for each trait and centre, (rank, q, M).
        noise_factors: The pseudo-inverse of each centre's R, (M, q, q).
    """

    factor: Array
    noise_factors: Array

    def by_row(self, terms: Terms, prior: PriorCovariances, q: int) -> tuple[Array, Array]:
        whitened = jnp.einsum(
            "tnm,kbm,tab->nak",
            jnp.stack(prior.crosses),
            self.factor,
            terms.covariances,
            optimize=[(0, 1), (0, 1)],
        )
        return correlated(terms, prior, whitened @ whitened.mT)

    def fitted_weights(self, values: Array, normals: Array) -> Array:
        noisy = with_noise(values, self.noise_factors, normals)
        return jnp.tensordot(jnp.tensordot(self.factor, noisy), self.factor, 1)

    def numbers_per_output(self, terms: Terms, centers: int) -> int:
        return 2 * len(terms.kernels) * self.factor.shape[-3]

    def block_factors(self) -> Array:
        return self.factor.reshape(1, len(self.factor), -1)

    def extended(self, factors: Array, sites: AnySites) -> Reduction:
        added = block_diagonal.full(sites.sqrt_covariance)
        return TraitsReduction(factors[0], jnp.concatenate([self.noise_factors, added]))

    def with_empty_centers(self, count: int) -> Reduction:
        factor = trees.pad_front(self.factor, count * self.factor.shape[1], 0, count)
        return TraitsReduction(factor, trees.pad_front(self.noise_factors, count))

    def noise_covariances(self) -> Array:
        return self.noise_factors @ self.noise_factors.mT


def trace_of_correction(correction: LowRank, matrix: Array) -> Array:
    """Returns the gradient of tr(correction (B (x) matrix)) in B, (q, q)."""
    return jnp.einsum("iak,ij,jbk->ab", correction.left, matrix, correction.right)


def correlated(terms: Terms, prior: PriorCovariances, explained: Array) -> tuple[Array, Array]:
    """Returns what `by_row` gives for correlated outputs, from the explained covariances."""
    covariances = jnp.tensordot(jnp.stack(prior.diagonals, axis=1), terms.covariances, 1)
    return covariances - explained, jnp.zeros_like(explained[:, 0])


def with_noise(values: Array, noise_factors: Array, normals: Array) -> Array:
    """Adds correlated noise to values at the centres, (q, M)."""
    return values + jnp.einsum("mab,bm->am", noise_factors, normals)


def _take(values: Array, index: Array) -> Array:
    """Returns these rows, with zeros for an index past the end."""
    return values.at[index].get(mode="fill", fill_value=0)
