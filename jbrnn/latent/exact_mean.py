"""The exact posterior mean of a large table, by one Cholesky factorization for each output.

The factor is not kept. Before it goes, it gives the exact posterior variance at a sample of the
rows, which are ordered last for that purpose.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import numerics
from jbrnn.kernels.terms import Terms
from jbrnn.latent import checked_rows
from jbrnn.linalg import tiled

_LEAST_NARROWING = 0.05
_USUAL = 4.0  # A variance is usual up to this many times the training rows' geometric mean.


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


class ExactMean(NamedTuple):
    """The exact mean, and by how much it is surer than the blocks' own.

    Attributes:
        weights: V^-1 times the columns, (n, q, k).
        narrowing: The exact variances over the blocks', at rows that are left out, (q,).
        usual: The part of a variance beyond this stays as the blocks have it, (q,).
    """

    weights: Array
    narrowing: Array
    usual: Array

    @classmethod
    def of(cls, exact: Exact, leverages: Array, precision: Array) -> "ExactMean":
        """Compares with the blocks' leverages h. Left out, a row has the variance h / (T - h T)."""
        eps = jnp.finfo(leverages.dtype).eps
        is_checked = exact.leverages > 0
        leverages = jnp.clip(leverages, eps, 1 - eps)
        # Both sums are of variances over the blocks' total one, so that no few rows decide.
        of_exact = exact.leverages * (1 - leverages) / jnp.maximum(1 - exact.leverages, eps)
        of_blocks = jnp.where(is_checked, leverages, 0)
        ratio = jnp.minimum(of_exact, of_blocks).sum(axis=0) / (of_blocks.sum(axis=0) + eps)
        variances = numerics.safe_divide(leverages / (1 - leverages), precision)
        counts = jnp.maximum(is_checked.astype(ratio.dtype).sum(axis=0), 1)
        mean_log = jnp.log(jnp.where(is_checked, variances, 1)).sum(axis=0) / counts
        narrowing = jnp.where(is_checked.any(axis=0), jnp.maximum(ratio, _LEAST_NARROWING), 1)
        return cls(exact.solved, narrowing, _USUAL * jnp.exp(mean_log))

    def narrowed(self, variances: Array) -> Array:
        """Returns the blocks' variances, (n, q), at the size of the exact ones."""
        return variances - (1 - self.narrowing[None]) * jnp.minimum(variances, self.usual[None])


def solve(terms: Terms, x: Array, precision: Array, columns: Array) -> Exact:
    """Solves for columns, (n, q, k), at scaled rows whose sites have this precision, (n, q)."""
    n, q = precision.shape
    is_checked = checked_rows.among(jnp.any(precision > 0, axis=1))
    order = jnp.argsort(is_checked, stable=True)
    x = x[order]
    size = tiled.tile_size(n)
    last = checked_rows.count(n)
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
