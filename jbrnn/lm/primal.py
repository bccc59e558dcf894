"""The primal form: the normal equations (J'J + A) step = -g, solved by Cholesky.

The Gram matrix of [J e] holds J'e beside J'J. It is added up over chunks of rows, so that J never
exists whole.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import rows, trees
from jbrnn.core.rows import Rows
from jbrnn.core.trees import pytree, static
from jbrnn.linalg import gram
from jbrnn.linalg.jacobian import Block, Jacobian, inner
from jbrnn.lm.covariance import Covariance
from jbrnn.lm.linearization import Inverse, RowSums
from jbrnn.lm.problem import Problem
from jbrnn.lm.residuals import LinearResiduals
from jbrnn.runtime import device


def working_size(jacobian: Jacobian, separates_outputs: bool) -> int:
    """Returns about how many numbers a step holds at once, besides its data."""
    n, q, m = jacobian.shape
    chunk = min(n, device.large_chunk_rows(8 * q * m, n))
    return (6 + 3 * q * separates_outputs) * m**2 + 3 * q * m * chunk


def row_sums(
    problem: Problem,
    residuals_of: Callable[[Rows], LinearResiduals],
    shapes: LinearResiduals,
    mixed_precision: bool,
) -> RowSums:
    """Returns the sums over the problem's rows. `mixed_precision` rounds J'J alone."""
    n, q, m = shapes.jacobian.shape
    dtype = shapes.rhs.dtype
    gram_dtype = jnp.dtype(jnp.float32) if mixed_precision else dtype
    method = gram.choose(jax.eval_shape(_factors, shapes), problem.separates_outputs)
    products = method.parts_by_output if problem.separates_outputs else method.parts

    def of_chunk(part: Rows) -> tuple[Any, ...]:
        residuals = residuals_of(part)
        if not mixed_precision:
            return products(_factors(residuals)), None, residuals.loss, residuals.border
        with jax.default_matmul_precision("tensorfloat32"):
            rounded = products(trees.cast(_factors(residuals), gram_dtype))
        scores = jax.vmap(residuals.jacobian.transpose_times, 2)(residuals.rhs)
        return trees.cast(rounded, dtype), scores, residuals.loss, residuals.border

    def assembled(gram_parts: list[Array]) -> Array:
        return _in_flat_order(method.assemble(gram_parts), shapes.jacobian)

    row_bytes = q * method.row_width() * gram_dtype.itemsize
    chunk = problem.rows_per_chunk or device.large_chunk_rows(row_bytes, n)
    gram_parts, scores, loss, border = rows.total(of_chunk, problem.rows, chunk=chunk)
    gram_parts = trees.cast(gram_parts, gram_dtype)
    if problem.separates_outputs:
        by_output = jax.vmap(assembled)(gram_parts)
        whole = by_output.sum(axis=0)
    else:
        by_output = None
        whole = assembled(gram_parts)
    if scores is None:
        scores = whole[m:, :m]
    return RowSums(loss, PrimalCurvature(matrix=whole[:m, :m], by_output=by_output), scores, border)


@pytree
class PrimalCurvature:
    """J'J, held whole.

    Attributes:
        matrix: J'J, which may have less precision than the vectors.
        by_output: Each output's own Gram matrix of [J e], where those are wanted.
        shares_factor: Whether each damping has two solves.
    """

    matrix: Array
    by_output: Array | None
    shares_factor: bool = static(default=False)

    def matvec(self, vector: Array) -> Array:
        return self.matrix.astype(vector.dtype) @ vector

    def diagonal(self) -> Array:
        return jnp.diagonal(self.matrix)

    def solve(self, scores: Array, offsets: Array, precision: Array, damping: Array) -> Array:
        added = (precision + damping).astype(self.matrix.dtype) + linalg.jitter(self.diagonal())
        rhs = (scores - offsets).astype(self.matrix.dtype)
        steps = linalg.solve(self.matrix, added, rhs.T, shares_factor=self.shares_factor)
        return steps.T.astype(scores.dtype)

    def invert(self, precision: Array | None) -> Inverse:
        dtype = self.matrix.dtype
        jitter = linalg.jitter(self.diagonal())
        if precision is None:
            # Well above the rounding of J'J, so that a direction which it lacks counts for nothing.
            precision = 16 * jitter + float(jnp.finfo(dtype).tiny) ** 0.5
        # The jitter counts as penalty, so that `effective` leaves out what rounding has hidden.
        inverted, effective, log_det = linalg.invert(self.matrix, precision.astype(dtype), jitter)
        by_output = None
        if self.by_output is not None:
            m = len(self.matrix)
            covariance = inverted.T @ inverted
            by_output = jnp.sum(self.by_output[:, :m, :m] * covariance[None], axis=(1, 2))
        return Inverse(PrimalCovariance(inverted), effective, log_det, by_output)


class PrimalCovariance(Covariance):
    """H^-1 = W'W, where W is the `inverse_factor`."""

    form_name: ClassVar[str] = "primal"
    grows_with_rows: ClassVar[bool] = False
    inverse_factor: Array

    def matvec(self, vector: Array) -> Array:
        return (self.inverse_factor @ vector) @ self.inverse_factor

    def sample(self, key: Array) -> Array:
        normals = jax.random.normal(key, (len(self.inverse_factor),), self.inverse_factor.dtype)
        return normals @ self.inverse_factor

    def of_outputs(self, jacobian: Jacobian) -> Array:
        whitened = jacobian.dense() @ self.inverse_factor.T
        return inner(whitened, whitened)

    def between_rows(self, jacobian_rows: Array) -> Array:
        whitened = jacobian_rows @ self.inverse_factor.T
        return whitened @ whitened.T

    def with_rows(self, jacobian_rows: Array, residuals: Array) -> tuple[Covariance, Array]:
        whitened = jacobian_rows @ self.inverse_factor.T
        ones = jnp.ones_like(self.inverse_factor[:, 0])
        shrinkage = linalg.inverse_factor(whitened.T @ whitened, ones)
        inverse_factor = shrinkage @ self.inverse_factor
        step = (shrinkage @ (residuals @ whitened)) @ inverse_factor
        return PrimalCovariance(inverse_factor), step

    def with_empty_rows(self, count: int, like: Array) -> Covariance:
        return self


def _largest_layer(jacobian: Jacobian) -> int | None:
    """Returns the position of the block whose symmetries are worth using, if there is one."""
    sizes = {i: block.size for i, block in enumerate(jacobian.blocks) if block.inputs is not None}
    return max(sizes, key=sizes.__getitem__, default=None)


def _factors(residuals: LinearResiduals) -> gram.Factors:
    """Returns [J e], with the largest layer first."""
    blocks = list(residuals.jacobian.blocks)
    position = _largest_layer(residuals.jacobian)
    if position is None:
        layer = Block(inputs=residuals.rhs[:, 0, :0], sensitivities=residuals.rhs[:, :, :0])
    else:
        layer = blocks.pop(position)
    assert layer.inputs is not None
    rest = jnp.concatenate([*(block.dense() for block in blocks), residuals.rhs], axis=2)
    return gram.Factors(layer.inputs, layer.sensitivities, rest)


def _in_flat_order(product: Array, jacobian: Jacobian) -> Array:
    """Moves the largest layer's rows and columns back to their place."""
    position = _largest_layer(jacobian)
    if not position:
        return product
    size = jacobian.blocks[position].size
    before = sum(block.size for block in jacobian.blocks[:position])
    for axis in (0, 1):
        layer, earlier, later = jnp.split(product, [size, size + before], axis)
        product = jnp.concatenate([earlier, layer, later], axis)
    return product
