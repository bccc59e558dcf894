"""Two ways to factorize S = I + R (sum_t B_t x K_t) R', for traits with covariances B_t."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn.core import linalg


class Sensitivity(NamedTuple):
    """What the slopes of log|S| need of S^-1."""

    traces: Array  # Its slope in each B_t, (terms, q, q),
    masks: list[Array]  # and in each K_t, (U, U).
    blocks: Array  # Those on the diagonal of I - S^-1, by unit, (U, q, q).


class Cells(NamedTuple):
    """One dense matrix, with a row for each of N observed cells."""

    matrix: Array  # W, (N, N)
    flat: Array  # Each cell's place among the U q of all units, or U q for a spare row.
    places: Array  # The reverse, (U, q), with N for an empty cell.
    vectors: Array  # Each cell's row of R, (N, q).
    log_det: Array
    gamma: Array

    @classmethod
    def of(cls, root: Array, kernels: list[Array], covariances: Array, size: int) -> "Cells":
        present = jnp.diagonal(root, 0, 1, 2).ravel() > 0
        index = jnp.nonzero(present, size=size, fill_value=present.size)[0].astype(jnp.int32)
        places = jnp.where(present, jnp.cumsum(present, dtype=jnp.int32) - 1, size)
        vectors = _rows(root.reshape(present.size, -1), index)
        pairs = zip(kernels, covariances, strict=True)
        total = sum(_by_cell(k, index, root.shape[1]) * (vectors @ b @ vectors.T) for k, b in pairs)
        assert isinstance(total, Array)
        least = linalg.jitter(jnp.diagonal(total))
        matrix, shares, log_det = linalg.invert(total, jnp.ones_like(least), least)
        return cls(matrix, index, places.reshape(root.shape[:2]), vectors, log_det, shares.sum())

    def times(self, values: Array) -> Array:
        flat = values.swapaxes(0, 1).reshape(self.places.size, -1)
        return linalg.triangle_times(self.matrix, _rows(flat, self.flat))[None]

    def transpose_times(self, values: Array) -> Array:
        return _rows((values[0].T @ self.matrix).T, self.places.T)

    def sensitivity(self, kernels: list[Array], covariances: Array) -> Sensitivity:
        inverse = linalg.unfolded(linalg.folded_gram(self.matrix, triangular=True))
        r, places, q = self.vectors, self.places, self.places.shape[1]

        def by_unit(matrix: Array) -> Array:
            return _rows(matrix, places).sum(axis=1).T

        blocks = inverse.at[places[:, :, None], places[:, None]].get(mode="fill", fill_value=0)
        return Sensitivity(
            jnp.stack([r.T @ ((inverse * _by_cell(k, self.flat, q)) @ r) for k in kernels]),
            [by_unit(by_unit(inverse * (r @ b @ r.T))) for b in covariances],
            linalg.diagonals((places < len(r)).astype(r.dtype)) - blocks,
        )

    def expanded(self, root: Array) -> Array:
        """W R, with a column for each trait of each unit, (N, q, U)."""
        return (root.mT @ _rows(self.matrix.T, self.places)).transpose(2, 1, 0)


class Spectral(NamedTuple):
    """For one term and no empty cell, S is diagonal in the eigenvectors of K and of B against R."""

    values: Array  # Of K, with its rows and columns multiplied by the roots of the units' weights.
    vectors: Array
    basis: Array  # V, (q, q), for N B N' = V diag(d) V' and the noise's root N.
    mixing: Array  # V' N, which makes the traits independent.
    gains: Array  # 1 / sqrt(1 + d values), (q, U)
    log_det: Array
    gamma: Array

    @classmethod
    def of(cls, spectrum: tuple[Array, Array], noise_root: Array, covariance: Array) -> "Spectral":
        ratios, basis = linalg.eigenpairs(noise_root @ covariance @ noise_root.T)
        signal = ratios[:, None] * spectrum[0][None]
        sums = jnp.log1p(signal).sum(), jnp.sum(signal / (1 + signal))
        return cls(*spectrum, basis, basis.T @ noise_root, (1 + signal) ** -0.5, *sums)

    def times(self, values: Array) -> Array:
        rotated = jnp.einsum("uj,cuk->cjk", self.vectors, jnp.tensordot(self.basis.T, values, 1))
        return self.gains[:, :, None] * rotated

    def transpose_times(self, values: Array) -> Array:
        rotated = jnp.einsum("uj,cjk->cuk", self.vectors, self.gains[:, :, None] * values)
        return jnp.tensordot(self.basis, rotated, 1)

    def sensitivity(self, kernels: list[Array], covariances: Array) -> Sensitivity:
        """The kernel has nothing of its own to learn, and so needs no mask."""
        trace = (self.mixing.T * (self.gains**2 @ self.values)[None]) @ self.mixing
        shares = self.vectors**2 @ (1 - self.gains.T**2)
        blocks = (self.basis[None] * shares[:, None]) @ self.basis.T
        return Sensitivity(trace[None], [jnp.zeros_like(kernels[0])], blocks)


def _rows(values: Array, index: Array) -> Array:
    """With zeros for an index past the end."""
    return values.at[index].get(mode="fill", fill_value=0)


def _by_cell(kernel: Array, index: Array, q: int) -> Array:
    units = jnp.minimum(index // q, len(kernel) - 1)
    return kernel[units].T[units]
