"""The random effects of a mixed model: of inputs, of a factor's levels, and of related rows."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks, columns, linalg, rows
from jbrnn.core.trees import PyTree
from jbrnn.kernels.base import FIXED, Inputs, Kernel, normal_by_row

_MOST_FACTORIZED = 5000  # A larger matrix is not tried for positive semi-definiteness on the host.


class Linear(Kernel):
    """a'b: ridge regression, and on markers GBLUP.

    A fit centres the columns and scales the kernel to a mean diagonal of 1. The inputs reach it
    without the warp of `standardize="robust"`, so it is linear in x.

    >>> Linear(columns=[0])([[1.0, 5], [2, 5]], [[3.0, 5]]).tolist()
    [[3.0], [6.0]]
    """

    _center: Array | None = dataclasses.field(
        default=None, kw_only=True, repr=False, metadata=FIXED
    )
    _norm: Array | None = dataclasses.field(default=None, kw_only=True, repr=False, metadata=FIXED)

    def evaluate(self, a: Array, b: Array) -> Array:
        return a @ b

    def _started(self, x: Inputs, weights: Array) -> Self:
        own = columns.take(x.affine, self.columns)
        center = rows.mean(lambda part: part, own, weights, None)
        squares = rows.mean(lambda part: (part - center[None]) ** 2, own, weights, None).sum()
        return self.replace(_center=center, _norm=jnp.sqrt(jnp.where(squares > 0, squares, 1)))

    def _features(self, x: Inputs) -> Array:
        own = columns.take(x.affine, self.columns)
        return (
            own
            if self._center is None or self._norm is None
            else (own - self._center[None]) / self._norm
        )

    def _pairs(self, a: Array) -> Array:
        return linalg.wide_gram(a)

    def _matrix(self, a: Array, b: Array, pairs: PyTree = None) -> Array:
        return a @ b.T if pairs is None else pairs

    def _draw(self, key: Array, a: Array, anchors: Array) -> Array:
        return a @ jax.random.normal(key, a.shape[1:], a.dtype)


class Indexed(Kernel):
    """A kernel on a column of codes. A fit does not scale it, and shows it to nothing else."""

    column: dataclasses.InitVar[Any] = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self, column: Any) -> None:
        if not isinstance(column, dataclasses.Field | None):
            object.__setattr__(self, "columns", column)
        super().__post_init__()
        if self.columns is None:
            raise ValueError(f"{type(self).__name__} needs its column of x, as in column=0.")


class Factor(Indexed):
    """1 where two rows have the same level, and else 0: each level has an effect of its own.

    Attributes:
        column: The column of x whose numbers name the levels. A new level has the effect 0.

    >>> Factor(column=0)([[7], [9]], [[9]]).tolist()
    [[0.0], [1.0]]
    """

    def evaluate(self, a: Array, b: Array) -> Array:
        return jnp.all(a == b).astype(a.dtype)

    def _draw(self, key: Array, a: Array, anchors: Array) -> Array:
        return normal_by_row(key, a)


class Given(Indexed):
    """A known covariance between subjects, such as a pedigree's relationship matrix.

    Attributes:
        matrix: Symmetric and positive semi-definite, (N, N), for all subjects, new ones too.
        column: The column of x that holds each row's subject, from 0 to N - 1.

    >>> Given([[1, 0.5], [0.5, 1]], column=0)([[1]], [[0], [1]]).tolist()
    [[0.5, 1.0]]
    """

    matrix: Any = dataclasses.field(metadata=FIXED, repr=False)
    # Of an exponential prior on the term's share of all variance.
    _rate: Any = dataclasses.field(default=None, kw_only=True, repr=False, metadata=FIXED)

    def __post_init__(self, column: Any) -> None:
        super().__post_init__(column)
        if isinstance(self.matrix, list | tuple) or hasattr(self.matrix, "to_numpy"):
            object.__setattr__(self, "matrix", checks.as_numbers("Given's matrix", self.matrix))

    def evaluate(self, a: Array, b: Array) -> Array:
        return self._matrix(a[None], b[None])[0, 0]

    def _check(self) -> None:
        super()._check()
        matrix = checks.as_numbers("Given's matrix", self.matrix)
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
            raise ValueError(f"Given's matrix must be square, not of shape {matrix.shape}.")
        if isinstance(matrix, Array):
            return
        checks.check_finite("Given's matrix", matrix := matrix.astype(float), None, "Fill it in.")
        rounding = 1e-5 * abs(matrix).max()
        if (apart := abs(matrix - matrix.T)).max() > rounding:
            i, j = np.unravel_index(apart.argmax(), apart.shape)
            raise ValueError(f"Given's matrix is not symmetric: [{i}, {j}] is not [{j}, {i}].")
        try:
            if len(matrix) <= _MOST_FACTORIZED:
                np.linalg.cholesky(matrix + rounding * np.eye(len(matrix)))
        except np.linalg.LinAlgError:
            least = np.linalg.eigvalsh(matrix)[0]
            raise ValueError(
                f"Given's matrix is not positive semi-definite: its least eigenvalue is "
                f"{least:.3g}. If it was rounded, add that much to its diagonal."
            ) from None

    def _placed(self, inputs: int, names: checks.Names) -> Self:
        if len((placed := super()._placed(inputs, names)).columns) > 1:
            raise ValueError(f"Given takes one column, not {len(placed.columns)}.")
        return placed

    def _check_subjects(self, x: np.ndarray, counted: np.ndarray | bool) -> None:
        codes, size = x[:, self.columns[0]], self.matrix.shape[-1]
        if (bad := ~np.isin(codes, np.arange(size)) & counted).any():
            raise ValueError(
                f"Given's matrix has the subjects 0 to {size - 1}, but x holds "
                f"{codes[bad.argmax()]:g} at row {bad.argmax()}, column {self.columns[0]}."
            )

    def _pairs(self, a: Array) -> Array:
        return self._matrix(a, a)

    def _matrix(self, a: Array, b: Array, pairs: PyTree = None) -> Array:
        if pairs is not None:
            return pairs
        return self._entries(self._subjects(a)[:, None], self._subjects(b)[None]).astype(a.dtype)

    def _diagonal(self, a: Array) -> Array:
        return self._entries(self._subjects(a), self._subjects(a)).astype(a.dtype)

    def _draw(self, key: Array, a: Array, anchors: Array) -> Array:
        return super()._draw(key, a, jnp.arange(len(self.matrix), dtype=a.dtype)[:, None])

    def _subjects(self, a: Array) -> Array:
        """A code that is no subject's falls outside the matrix, and so gives NaN."""
        known = (a[:, 0] >= 0) & (a[:, 0] == a[:, 0].round())
        return jnp.where(known, a[:, 0], len(self.matrix)).astype(jnp.int32)

    def _entries(self, i: Array, j: Array) -> Array:
        return jnp.asarray(self.matrix, float).at[i, j].get(mode="fill", fill_value=jnp.nan)
