"""The random effects of a mixed model: of inputs, of a factor's levels, and of related rows.

Linear   k(a, b) = a'b
Factor   k(a, b) = 1 if a = b, and else 0
Given    k(a, b) = matrix[a, b]
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import linalg
from jbrnn.core import checks, numerics, rows
from jbrnn.core.trees import PyTree
from jbrnn.kernels.base import Inputs, Kernel, normal_by_row
from jbrnn.kernels.fields import HELD

_MOST_FACTORIZED = 5000  # A larger matrix is not tried for positive semi-definiteness on the host.


class Linear(Kernel):
    """a'b: ridge regression, and on markers GBLUP.

    A fit centres the columns and scales the kernel to a mean diagonal of 1. The inputs reach it
    without the warp of `standardize="robust"`, so it is linear in x.

    >>> Linear(columns=[0])([[1.0, 5], [2, 5]], [[3.0, 5]]).tolist()
    [[3.0], [6.0]]
    """

    column_means: Array | None = dataclasses.field(
        default=None, kw_only=True, repr=False, metadata=HELD
    )
    row_norm: Array | None = dataclasses.field(
        default=None, kw_only=True, repr=False, metadata=HELD
    )

    def evaluate(self, a: Array, b: Array) -> Array:
        return a @ b

    def started_on(self, x: Inputs, weights: Array) -> Self:
        means, variances = rows.moments(self.columns_of(x, affine=True), weights)
        norm = jnp.sqrt(numerics.positive_or_one(variances.sum()))
        return self.replace(column_means=means, row_norm=norm)

    def features_of(self, x: Inputs) -> Array:
        values = self.columns_of(x, affine=True)
        if self.column_means is None or self.row_norm is None:
            return values
        return (values - self.column_means[None]) / self.row_norm

    def reusable_pairs(self, a: Array) -> Array:
        return linalg.wide_gram(a)

    def covariance_matrix(self, a: Array, b: Array, pairs: PyTree = None) -> Array:
        if pairs is not None:
            return pairs
        return a @ b.T

    def coordinates(self, a: Array) -> Array:
        """Any few rows show a plane, so it makes no rows neighbours."""
        return a[:, :0]

    def draw_function(self, key: Array, a: Array, anchors: Array) -> Array:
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

    def draw_function(self, key: Array, a: Array, anchors: Array) -> Array:
        return normal_by_row(key, a)


class Given(Indexed):
    """A known covariance between subjects, such as a pedigree's relationship matrix.

    Attributes:
        matrix: Symmetric and positive semi-definite, (N, N), for all subjects, new ones too.
        column: The column of x that holds each row's subject, from 0 to N - 1.

    >>> Given([[1, 0.5], [0.5, 1]], column=0)([[1]], [[0], [1]]).tolist()
    [[0.5, 1.0]]
    """

    matrix: Any = dataclasses.field(metadata=HELD, repr=False)
    # That of an exponential prior on the term's fraction of all variance.
    prior_rate: Any = dataclasses.field(default=None, kw_only=True, repr=False, metadata=HELD)

    def __post_init__(self, column: Any) -> None:
        super().__post_init__(column)
        if isinstance(self.matrix, list | tuple) or hasattr(self.matrix, "to_numpy"):
            object.__setattr__(self, "matrix", checks.as_numbers("Given's matrix", self.matrix))

    def evaluate(self, a: Array, b: Array) -> Array:
        return self.covariance_matrix(a[None], b[None])[0, 0]

    def check_fields(self) -> None:
        matrix = checks.as_numbers("Given's matrix", self.matrix)
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
            raise ValueError(f"Given's matrix must be square, not of shape {matrix.shape}.")
        if isinstance(matrix, np.ndarray):
            _require_covariance(matrix.astype(float))
        super().check_fields()

    def with_column_positions(self, inputs: int, names: checks.Names) -> Kernel:
        kernel = super().with_column_positions(inputs, names)
        if len(kernel.columns) > 1:
            raise ValueError(f"Given takes one column, not {len(kernel.columns)}.")
        return kernel

    def check_subjects(self, x: np.ndarray, is_counted: np.ndarray | bool) -> None:
        """Refuses a row that counts, and whose code is no subject's."""
        codes = x[:, self.columns[0]]
        size = self.matrix.shape[-1]
        is_unknown = ~np.isin(codes, np.arange(size)) & is_counted
        if is_unknown.any():
            row = is_unknown.argmax()
            raise ValueError(
                f"Given's matrix has the subjects 0 to {size - 1}, but x holds "
                f"{codes[row]:g} at row {row}, column {self.columns[0]}."
            )

    def subject_numbers(self, a: Array) -> Array:
        """Returns each row's subject. A code that is no subject's falls outside the matrix."""
        codes = a[:, 0]
        is_known = (codes >= 0) & (codes == codes.round())
        return jnp.where(is_known, codes, len(self.matrix)).astype(jnp.int32)

    def reusable_pairs(self, a: Array) -> Array:
        return self.covariance_matrix(a, a)

    def covariance_matrix(self, a: Array, b: Array, pairs: PyTree = None) -> Array:
        if pairs is not None:
            return pairs
        entries = self._entries(self.subject_numbers(a)[:, None], self.subject_numbers(b)[None])
        return entries.astype(a.dtype)

    def covariance_diagonal(self, a: Array) -> Array:
        subjects = self.subject_numbers(a)
        return self._entries(subjects, subjects).astype(a.dtype)

    def draw_function(self, key: Array, a: Array, anchors: Array) -> Array:
        all_subjects = jnp.arange(len(self.matrix), dtype=a.dtype)[:, None]
        values = super().draw_function(key, all_subjects, anchors)
        return values.at[self.subject_numbers(a)].get(mode="fill", fill_value=jnp.nan)

    def _entries(self, i: Array, j: Array) -> Array:
        """Returns entries of the matrix, with NaN for those outside it."""
        return jnp.asarray(self.matrix, float).at[i, j].get(mode="fill", fill_value=jnp.nan)


def _require_covariance(matrix: np.ndarray) -> None:
    """Refuses a square matrix that is not finite, symmetric and positive semi-definite."""
    checks.check_finite("Given's matrix", matrix, None, "Fill it in.")
    rounding = 1e-5 * abs(matrix).max()
    asymmetry = abs(matrix - matrix.T)
    if asymmetry.max() > rounding:
        i, j = np.unravel_index(asymmetry.argmax(), asymmetry.shape)
        raise ValueError(f"Given's matrix is not symmetric: [{i}, {j}] is not [{j}, {i}].")
    if len(matrix) > _MOST_FACTORIZED:
        return
    try:
        np.linalg.cholesky(matrix + rounding * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        least = np.linalg.eigvalsh(matrix)[0]
        raise ValueError(
            f"Given's matrix is not positive semi-definite: its least eigenvalue is "
            f"{least:.3g}. If it was rounded, add that much to its diagonal."
        ) from None
