"""The exact posterior mean of a large table, by one Cholesky factorization for each output.

The factor is not kept. Before it goes, it gives the exact posterior variance at a sample of the
rows, which are ordered last for that purpose.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core import numerics, rows
from jbrnn.core.rows import Rows
from jbrnn.kernels.terms import Terms
from jbrnn.linalg import tiled

_CHECKED_ROWS = 2048


class Exact(NamedTuple):
    """What the factorizations give.

    Attributes:
        solved: V^-1 times the columns, (n, q, k).
        leverages: Those of the checked rows, and 0 in the others, (n, q).
        residuals: What the fit leaves of the last column in those rows, (n, q).
        log_det: log|I + T K|.
    """

    solved: Array
    leverages: Array
    residuals: Array
    log_det: Array


def checked_rows(is_counted: Array, every: int = 1) -> Array:
    """Returns which rows are checked, (n,). They are spread evenly through those that count.

    Args:
        every: Of each so many checked rows, only one is marked. Its place among them varies, since
            a table's rows may repeat a pattern.
    """
    positions = jnp.arange(len(is_counted), dtype=jnp.int32)
    weights = is_counted.astype(jnp.float32)
    sample = rows.sample(Rows(positions, weights, weights), _CHECKED_ROWS)
    ranks = jnp.cumsum(sample.weights > 0, dtype=jnp.int32)
    places = jnp.zeros_like(ranks)
    if len(is_counted) <= _CHECKED_ROWS:  # A sample of more rows has varied them already.
        places = jnp.asarray(np.random.default_rng(0).integers(every, size=len(ranks), dtype="i4"))
        places = places[(ranks - 1) // every]
    is_marked = (sample.weights > 0) & (ranks % every == places)
    return jnp.zeros_like(is_counted).at[sample.x].max(is_marked)


def checked_count(n: int) -> int:
    """Returns the most of n rows that are checked."""
    return min(n, _CHECKED_ROWS)


def solve(terms: Terms, x: Array, precision: Array, columns: Array) -> Exact:
    """Solves for columns, (n, q, k), at scaled rows whose sites have this precision, (n, q)."""
    n, q = precision.shape
    is_checked = checked_rows(jnp.any(precision > 0, axis=1))
    order = jnp.argsort(is_checked, stable=True)
    x = x[order]
    size = tiled.tile_size(n)
    last = checked_count(n)
    diagonals = jnp.stack(terms.diagonals(terms.features(x)))

    def of_output(output: tuple[Array, Array, Array]) -> tiled.Solution:
        variances, scale, columns = output

        def tile_at(row: Array, column: Array) -> Array:
            left, right = (lax.dynamic_slice_in_dim(x, start, size) for start in (row, column))
            matrices = terms.matrices(terms.features(left), terms.features(right))
            covariance = sum(variances[t] * matrix for t, matrix in enumerate(matrices))
            row_scales = lax.dynamic_slice_in_dim(scale, row, size)
            column_scales = lax.dynamic_slice_in_dim(scale, column, size)
            return row_scales[:, None] * covariance * column_scales[None]

        diagonal = scale**2 * (variances @ diagonals)
        solution = tiled.solve(tile_at, diagonal, scale[:, None] * columns, last=last)
        return solution._replace(solved=scale[:, None] * solution.solved)

    variances = jnp.broadcast_to(terms.variances, (len(terms.kernels), q)).T
    scales = numerics.safe_sqrt(precision[order]).T
    solutions = lax.map(of_output, (variances, scales, columns[order].swapaxes(0, 1)))
    solved = jnp.zeros_like(columns).at[order].set(solutions.solved.swapaxes(0, 1))

    # Left out, a row's whitened error has the variance 1 / diagonal. Of that, 1 is the noise's, and
    # the jitter's part must not pass for the function's.
    signals = jnp.maximum(1 / solutions.last_diagonal - 1 - solutions.jitter[:, -last:], 0)
    errors = numerics.safe_divide(
        solutions.solved[:, -last:, -1], scales[:, -last:] ** 2 * solutions.last_diagonal
    )

    def by_row(values: Array) -> Array:
        placed = jnp.zeros_like(precision).at[order[-last:]].set(values.T)
        return jnp.where(is_checked[:, None] & (precision > 0), placed, 0)

    leverages = jnp.maximum(signals / (1 + signals), jnp.finfo(x.dtype).eps)
    residuals = errors / (1 + signals)
    return Exact(solved, by_row(leverages), by_row(residuals), solutions.log_det.sum())
