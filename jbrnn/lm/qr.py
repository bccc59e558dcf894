"""The QR form: J'J as R'R, with R from J itself, which does not square the condition number.

The triangles of two chunks of rows join by one more factorization, as in the tall and skinny QR.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, rows, trees
from jbrnn.core.rows import Rows
from jbrnn.core.trees import pytree
from jbrnn.linalg import triangles
from jbrnn.linalg.jacobian import stacked
from jbrnn.lm.linearization import Inverse
from jbrnn.lm.primal import PrimalCovariance
from jbrnn.lm.problem import Problem
from jbrnn.lm.residuals import LinearResiduals
from jbrnn.runtime import device


def row_sums(
    problem: Problem, residuals_of: Callable[[Rows], LinearResiduals], shapes: LinearResiduals
) -> tuple[Array, Any]:
    """Returns R for one set of rows, and then their scores, loss and border."""

    def of_chunk(part: Rows) -> tuple[Array, Any]:
        residuals = residuals_of(part)
        # Without the barrier, JAX 0.11.2 gives a wrong R on a GPU when its optimizations are off.
        jacobian = lax.optimization_barrier(stacked(residuals.jacobian.dense()))
        scores = jnp.sum(stacked(residuals.rhs).T[:, None] * jacobian.T[None], axis=2)
        return triangles.upper_factor(jacobian), (scores, residuals.loss, residuals.border)

    def join(first: tuple[Array, Any], second: tuple[Array, Any]) -> tuple[Array, Any]:
        return joined([first[0], second[0]]), trees.add(first[1], second[1])

    n, q, m = shapes.jacobian.shape
    chunk = max(device.large_chunk_rows(2 * q * m * shapes.rhs.dtype.itemsize, n), 4 * m // q)
    upper, sums = rows.fold(join, 0, of_chunk, problem.rows, problem.rows_per_chunk or chunk)
    axis = problem.rows.axis
    if axis is not None:
        upper = triangles.upper_factor(axes.by_shard(upper, axis).reshape(-1, m))
    return upper, axes.add(sums, axis)


def joined(uppers: Sequence[Array]) -> Array:
    """Returns the R of all the rows that these triangles are of."""
    if len(uppers) == 1:
        return uppers[0]
    return triangles.upper_factor(jnp.vstack(uppers))


@pytree
class QRCurvature:
    """J'J, held as the upper triangular R."""

    upper: Array

    def matvec(self, vector: Array) -> Array:
        image = jnp.sum(self.upper * vector[None], axis=1)
        return jnp.sum(self.upper * image[:, None], axis=0)

    def diagonal(self) -> Array:
        return jnp.sum(self.upper**2, axis=0)

    def solve(self, scores: Array, offsets: Array, precision: Array, damping: Array) -> Array:
        upper = self._with_diagonal(precision + damping)
        forward = triangles.solve(upper, scores - offsets, transposed=True)
        return triangles.solve(upper, forward)

    def invert(self, precision: Array | None) -> Inverse:
        if precision is None:
            limits = jnp.finfo(self.upper.dtype)
            precision = (16 * limits.eps) ** 2 * self.diagonal() + float(limits.tiny) ** 0.75
        upper = self._with_diagonal(precision)
        identity = trees.varying_like(jnp.eye(len(upper), dtype=upper.dtype), upper)
        inverse_factor = triangles.solve(upper, identity)
        effective = 1 - precision * jnp.sum(inverse_factor**2, axis=0)
        log_det = jnp.sum(jnp.log(jnp.diagonal(upper) ** 2 / precision))
        return Inverse(PrimalCovariance(inverse_factor), effective, log_det)

    def _with_diagonal(self, diagonal: Array) -> Array:
        """Returns the triangle of J'J + diag(diagonal)."""
        return joined([self.upper, jnp.diag(jnp.sqrt(diagonal))])
