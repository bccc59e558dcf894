"""Whitening against the noise and the kernel together, in two steps.

The noise's root makes the rows' own errors standard normal. Then the rows of each unit are pooled,
and the pooled values, of covariance S = I + R K R', are multiplied by a root W of S^-1. What the
rows differ by within their units is noise alone, and is passed on as it is.

Values are (q, rows, k). A root by row is (rows, q) for independent outputs, and else (rows, q, q).
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.marginal.base import by_output
from jbrnn.brnn.marginal.repeats import Repeats
from jbrnn.brnn.marginal.sites import over
from jbrnn.core import linalg, rows, scaling


class Root(Protocol):
    """W. Its results are (c, size, k), for any number c of blocks."""

    def times(self, values: Array) -> Array: ...

    def transpose_times(self, values: Array) -> Array: ...


class Blocks(NamedTuple):
    """A triangle for each output, (q, U, U)."""

    matrices: Array

    def times(self, values: Array) -> Array:
        return by_output(linalg.triangle_times, self.matrices, values)

    def transpose_times(self, values: Array) -> Array:
        return by_output(lambda w, a: (a.T @ w).T, self.matrices, values)


class Pooling(NamedTuple):
    """The noise's roots. `shares` are orthonormal within each unit, and None without repeats."""

    by_row: Array
    by_unit: Array  # R
    shares: Array | None = None
    labels: Array | None = None

    @classmethod
    def of(cls, root: Array, repeats: Repeats | None) -> "Pooling":
        if repeats is None:
            return cls(root, root)
        squares = root**2 if root.ndim == 2 else root.mT @ root
        total = rows.by_label(squares.reshape(len(root), -1), repeats.labels, len(repeats.firsts))
        if root.ndim == 2:
            pooled = scaling.root(total)
            return cls(root, pooled, over(root, pooled[repeats.labels]), repeats.labels)
        pooled = linalg.square_root(total.reshape(-1, *root.shape[1:])).mT
        return cls(root, pooled, root @ reciprocal(pooled)[repeats.labels], repeats.labels)

    def pooled(self, values: Array) -> Array:
        if self.shares is None or self.labels is None:
            return values
        own = mixed(self.shares, values, transposed=True).swapaxes(0, 1)
        sums = rows.by_label(own.reshape(len(own), -1), self.labels, len(self.by_unit))
        return sums.reshape(len(sums), *own.shape[1:]).swapaxes(0, 1)

    def spread(self, values: Array) -> Array:
        """The transpose of `pooled`."""
        return values if self.shares is None else mixed(self.shares, self.repeated(values))

    def repeated(self, values: Array) -> Array:
        """Each unit's values for all of its rows."""
        return values if self.labels is None else values[:, self.labels]


class Whitening(NamedTuple):
    pooling: Pooling
    root: Root

    def apply(self, values: Array) -> Array:
        """To values that the noise's root has multiplied."""
        whitened = self.root.times(pooled := self.pooling.pooled(values))
        if self.pooling.labels is None:
            return whitened
        within = values - self.pooling.spread(pooled)
        within = within.reshape(len(whitened), within.shape[1] * len(within) // len(whitened), -1)
        return jnp.concatenate([whitened, within], axis=1)

    def back(self, whitened: Array) -> Array:
        """The transpose of `apply`, for its own results."""
        values = self.pooling.spread(self.by_unit(whitened))
        if self.pooling.labels is None:
            return values
        return values + whitened[:, self._size(whitened) :].reshape(values.shape)

    def by_unit(self, whitened: Array) -> Array:
        """`back`, pooled."""
        return self.root.transpose_times(whitened[:, : self._size(whitened)])

    def weights(self, whitened: Array) -> Array:
        """Sigma^-1 times what was whitened, added up by unit."""
        return mixed(self.pooling.by_unit, self.by_unit(whitened), transposed=True)

    def _size(self, whitened: Array) -> int:
        (n, q, *_), (c, size, _) = self.pooling.by_row.shape, whitened.shape
        return size if self.pooling.labels is None else size - n * q // c


def mixed(root: Array, values: Array, *, transposed: bool = False) -> Array:
    """Each row's root times its values."""
    if root.ndim == 2:
        return root.T[:, :, None] * values
    return ((root.mT if transposed else root) @ values.swapaxes(0, 1)).swapaxes(0, 1)


def reciprocal(root: Array) -> Array:
    """The inverse of each row's root, with zeros for its empty cells."""
    if root.ndim == 2:
        return over(jnp.ones_like(root), root)
    squares = root.mT @ root
    empty = (jnp.diagonal(squares, 0, 1, 2) == 0).astype(root.dtype)
    return linalg.solve_each(squares + linalg.diagonals(empty), root.mT)
