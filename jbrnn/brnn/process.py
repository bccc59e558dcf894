"""The posterior of a model's kernel terms, as a Gaussian process given the network's weights."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.variance_profile import VarianceProfile
from jbrnn.core import device, linalg, rows, scaling
from jbrnn.core.trees import PyTree, pytree
from jbrnn.core.warping import Units, Warped
from jbrnn.kernels.base import Inputs
from jbrnn.kernels.terms import Terms, times


def inputs(units: Units, x: Array) -> Inputs:
    """Scaled rows, as kernels take them."""
    return Inputs(x, units.affine(x) if isinstance(units, Warped) else x)


class Conditional(NamedTuple):
    """The terms' sum at some rows, (n, q), given the network's weights."""

    mean: Array
    covariance: Array  # (n, q, q)
    missed: Array  # More variance, which the inducing rows cannot lower.
    slopes: Array  # How the mean moves with the weights, (n, q, m).


@pytree
class Process:
    """With k = K(x, self.x), the mean is k (weights - coupling @ change), for a change of the
    network's weights, and the variance is K(x, x) - |root k|^2 + |spread k|^2.
    """

    terms: Terms
    x: Array  # The training rows or the inducing rows, scaled, (M, p).
    weights: Array  # (q, M)
    coupling: Array  # (q, M, m)
    root: Array  # (q, M, M), or (1, M, M) for all outputs.
    calibration: Array  # What multiplies a number's variances, or the means of a class's outputs.
    offset: Array  # A constant that is added to the outputs, (q,).
    beta: Array  # The fit's own, before any calibration.
    share: Array  # What the rows' weights were multiplied by.
    noise: Array | None = None  # The sites' deviations, (q, M), in the exact form.
    spread: Array | None = None  # (q, M, M), with inducing rows.
    missed: Array | None = None  # The part of `Conditional.missed` that the noise has taken in.
    # A root of the sampling covariance of the terms' matrices and any noise's, (terms, c, c, k).
    errors: Array | None = None
    profile: VarianceProfile | None = None  # How the automatic model's errors vary.

    @staticmethod
    def mean_of(terms: Terms, z: Inputs, weights: Array) -> Callable[[Inputs], Array]:
        features, chunk = (
            terms.features(z),
            device.chunk_rows(2 * weights.size * weights.dtype.itemsize),
        )

        def mean(x: Inputs) -> Array:
            return terms.times(terms.each(terms.features(x), features), weights)

        return lambda x: rows.each(mean, x, chunk=chunk)

    def mean(self, units: Units, x: Array) -> Array:
        """With the offset, which `at` leaves out."""
        mean = self.mean_of(self.terms, inputs(units, self.x), self.weights)
        return self.offset[None] + mean(inputs(units, x))

    def at(self, units: Units, x: Array) -> Conditional:
        own, features = self._features(units, x), self._features(units, self.x)
        return self.given(self.terms.each(own, features), self.terms.diagonals(own))

    def given(self, crosses: list[Array], diagonals: list[Array]) -> Conditional:
        """For anything with these covariances with `x` in each term, and these of its own."""
        mean, slopes = (self.terms.times(crosses, a) for a in (self.weights, -self.coupling))
        covariance, missed = self._left(crosses, diagonals, jnp.zeros_like(mean))
        return Conditional(mean, covariance, missed, slopes)

    def apart_from_rows(self, crosses: list[Array], diagonals: list[Array]) -> Conditional:
        """`given`, for what is no row's, so that the noise has taken in none of its variance."""
        own = dataclasses.replace(self, missed=jax.tree.map(jnp.zeros_like, self.missed))
        return own.given(crosses, diagonals)

    def drawn(self, units: Units, x: Array) -> Callable[[Array, Array], Array]:
        """From a key and a change of the weights to a draw's departure from the mean, (n, q).

        By Matheron's rule, that is a draw from the prior less the fit to the data that it implies.
        """
        own, features = self._features(units, x), self._features(units, self.x)
        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), features, own)
        crosses = self.terms.each(own, features)

        def departure(key: Array, change: Array) -> Array:
            first, second = jax.random.split(key)
            prior = self.terms.draw(first, both, features, len(self.weights))
            known, new = jnp.split(prior, [len(self.x)], axis=1)
            normals = jax.random.normal(second, known.shape, known.dtype)
            weights = self.coupling @ change + self._fitted(known, normals)
            return new.T - self.terms.times(crosses, weights)

        return departure

    def between(self, units: Units, x: Array) -> Array:
        """The covariance between the rows, (n, q, n, q), given the network's weights."""
        (q, _), n = self.weights.shape, len(x)
        left, kept, _ = self._joint(units, x)
        if self.spread is not None and self.missed is not None:
            whole = jnp.maximum(jnp.diagonal(left, 0, 1, 2), jnp.finfo(left.dtype).tiny)
            share = scaling.root(jnp.maximum(1 - self.missed[:, None] / whole, 0))
            left = share[:, :, None] * left * share[:, None] + kept @ kept.mT
        blocks = self._blocks
        apart = jnp.eye(blocks, dtype=left.dtype)[:, None, :, None] * left[:, :, None]
        return apart.reshape(q, n, q, n).transpose(1, 0, 3, 2)

    def observed(
        self, units: Units, x: Array, root: Array, noise: Array, values: Array
    ) -> tuple[Self, Array, Array]:
        """With more rows, whose noise has the precision root' root and the deviations `noise`.

        Gives the process with its new covariance, values (q, n, k) whitened against its old one,
        and the matrices that take those to a change of its weights. All are by block.
        """
        (q, size), n, blocks = self.weights.shape, len(x), self._blocks
        left, kept, cross = self._joint(units, x)
        roots = self._as_blocks(root)
        covariance = left if self.spread is None else kept @ kept.mT
        ones = jnp.ones_like(roots[:, 0])
        half = device.batch(linalg.inverse_root, roots @ covariance @ roots.mT, ones)
        values, half = half @ values.reshape(blocks, -1, values.shape[2]), half @ roots
        if self.spread is not None:
            features, ones = roots @ kept, jnp.ones_like(self.weights)
            shrink = device.batch(linalg.inverse_root, features.mT @ features, ones)
            gains = half @ kept @ self.spread
            return dataclasses.replace(self, spread=shrink @ self.spread), values, gains.mT
        old = jnp.broadcast_to(self._root, (blocks, *self._root.shape[1:]))
        parts = -half @ (cross @ old.mT) @ old, half
        gains = jnp.concatenate([a.reshape(*half.shape[:2], q // blocks, -1) for a in parts], 3)
        old = jnp.pad(old.reshape(*old.shape[:2], -1, size), ((0, 0), (0, 0), (0, 0), (0, n)))
        longer = dataclasses.replace(
            self._with_root(jnp.concatenate([old, gains], axis=1), noise),
            x=jnp.concatenate([self.x, x]),
            weights=jnp.pad(self.weights, ((0, 0), (0, n))),
            coupling=jnp.pad(self.coupling, ((0, 0), (0, n), (0, 0))),
        )
        return longer, values, gains.reshape(*half.shape[:2], -1).mT

    # Outputs that are independent of each other are blocks of their own.

    @property
    def _blocks(self) -> int:
        return len(self.weights)

    @property
    def _root(self) -> Array:
        return self.root

    def _total(self, matrices: list[Array]) -> Array:
        return self.terms.total(matrices)

    def _as_blocks(self, root: Array) -> Array:
        return linalg.diagonals(root.T)

    def _with_root(self, root: Array, noise: Array) -> Self:
        assert self.noise is not None
        return dataclasses.replace(
            self, root=root[:, :, 0], noise=jnp.hstack([self.noise, noise.T])
        )

    def _joint(self, units: Units, x: Array) -> tuple[Array, Array, Array]:
        """By block: what `root` leaves of the prior, k times `spread`, and k itself."""
        own, features = self._features(units, x), self._features(units, self.x)
        prior, cross = (self._total(self.terms.each(own, other)) for other in (own, features))
        half = cross @ self._root.mT
        return (
            prior - half @ half.mT,
            half if self.spread is None else cross @ self.spread.mT,
            cross,
        )

    def _left(
        self, crosses: list[Array], diagonals: list[Array], zeros: Array
    ) -> tuple[Array, Array]:
        """A `Conditional`'s covariance and missed variance."""

        def squares(root: Array) -> Array:
            return jnp.sum(times(self.terms.total(crosses), root.mT) ** 2, axis=2)

        left = jnp.maximum(self.terms.total(diagonals).T - squares(self.root), 0) + zeros
        if self.spread is None or self.missed is None:
            return linalg.diagonals(left), zeros
        missed = jnp.maximum(left - self.missed[None], 0)
        return linalg.diagonals(squares(self.spread) + zeros), missed

    def _fitted(self, values: Array, normals: Array) -> Array:
        """The weights that fit these values at `x`, (q, M), with noise from standard normals."""
        if self.noise is not None:
            values += self.noise * normals
        weights = ((values[:, None] @ self.root.mT) @ self.root)[:, 0]
        return weights if self.spread is None else weights - (normals[:, None] @ self.spread)[:, 0]

    def _features(self, units: Units, x: Array) -> PyTree:
        return self.terms.features(inputs(units, x))


@pytree
class CoupledProcess(Process):
    """For correlated outputs. `noise` is (M, q, q), and `root` is (cells, q, M) for all together.

    With `gains`, (q, M), that root is their diagonal times the Kronecker product of `mixing`,
    (q, q), and the one matrix in `root`.
    """

    correlation: Array  # The noise's, (q, q).
    mixing: Array | None = None
    gains: Array | None = None

    def _left(
        self, crosses: list[Array], diagonals: list[Array], zeros: Array
    ) -> tuple[Array, Array]:
        matrices = self.terms.covariances
        prior = jnp.tensordot(jnp.stack(diagonals, axis=1), matrices, 1)
        if self.mixing is None or self.gains is None:
            half = jnp.einsum(
                "tnm,kbm,tab->nak",
                jnp.stack(crosses),
                self.root,
                matrices,
                optimize=[(0, 1), (0, 1)],
            )
            return prior - half @ half.mT, zeros
        squares = (crosses[0] @ self.root[0].T) ** 2 @ self.gains.T**2
        loadings = self.mixing @ matrices[0]
        return prior - (loadings.T[None] * squares[:, None]) @ loadings, zeros

    def _fitted(self, values: Array, normals: Array) -> Array:
        values += jnp.einsum("mab,bm->am", self.noise, normals)
        if self.mixing is None or self.gains is None:
            return jnp.tensordot(jnp.tensordot(self.root, values), self.root, 1)
        half = self.gains**2 * (self.mixing @ values @ self.root[0].T)
        return self.mixing.T @ half @ self.root[0]

    @property
    def _blocks(self) -> int:
        return 1

    @property
    def _root(self) -> Array:
        if self.mixing is None or self.gains is None:
            return self.root.reshape(1, len(self.root), -1)
        return (self.gains.reshape(-1, 1) * jnp.kron(self.mixing, self.root[0]))[None]

    def _total(self, matrices: list[Array]) -> Array:
        return jnp.stack([*map(jnp.kron, self.terms.covariances, matrices)]).sum(0, keepdims=True)

    def _as_blocks(self, root: Array) -> Array:
        root = root if root.ndim == 3 else linalg.diagonals(root)
        apart = jnp.einsum("iab,ij->aibj", root, jnp.eye(len(root), dtype=root.dtype))
        return apart.reshape(1, root[:, 0].size, -1)

    def _with_root(self, root: Array, noise: Array) -> Self:
        assert self.noise is not None
        noise = jnp.concatenate([self.noise, noise if noise.ndim == 3 else linalg.diagonals(noise)])
        return dataclasses.replace(self, root=root[0], noise=noise, mixing=None, gains=None)
