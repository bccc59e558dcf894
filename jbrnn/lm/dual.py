"""The dual form: matrices as wide as the rows' residuals, so that neither J nor m x m exists.

By Woodbury's identity, everything about H = J'J + A follows from C = I + J A^-1 J':

    H^-1 = A^-1 - A^-1 J' C^-1 J A^-1,   log|H| - log|A| = log|C|.

A dense layer's part of J J' is (X X') * (D D') elementwise, for its inputs X and sensitivities D.
If its weights have one precision, an X X' that does not change is computed once. If they have one
for each input, that goes between the X's.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import trees
from jbrnn.core.trees import pytree, static
from jbrnn.linalg.jacobian import Block, Jacobian, inner, stacked
from jbrnn.lm.covariance import Covariance
from jbrnn.lm.linearization import Inverse, RowSums
from jbrnn.lm.problem import Problem
from jbrnn.lm.residuals import LinearResiduals


def working_size(jacobian: Jacobian) -> int:
    """Returns about how many numbers a step holds at once, besides its data."""
    n, q, m = jacobian.shape
    sensitivities = sum(block.sensitivities.size for block in jacobian.blocks)
    return (5 + len(jacobian.blocks)) * (n * q) ** 2 + 5 * sensitivities + 10 * m


def input_grams(jacobian: Jacobian) -> tuple[Array | None, ...]:
    """Returns X X' for each block whose inputs never change, and None for the others."""

    def of_block(block: Block) -> Array | None:
        if block.inputs is None or not block.is_first:
            return None
        return block.inputs @ block.inputs.T

    return tuple(map(of_block, jacobian.blocks))


def joined(row_sets: Sequence[LinearResiduals]) -> LinearResiduals:
    """Returns several sets of rows as one, with a row for each residual."""
    if len(row_sets) == 1:
        return row_sets[0]
    columns = jnp.concatenate([stacked(each.jacobian.dense()) for each in row_sets])
    rhs = jnp.concatenate([stacked(each.rhs) for each in row_sets])
    loss = functools.reduce(trees.add, (each.loss for each in row_sets))
    return LinearResiduals(Jacobian.of(columns[:, None]), rhs[:, None], loss)


def row_sums(
    problem: Problem, residuals: LinearResiduals, grams: tuple[Array | None, ...]
) -> RowSums:
    """Returns the sums of all rows' residuals, given any `input_grams`."""

    def layer_kernel(block: Block, gram: Array | None) -> Array | None:
        if block.inputs is None or (block.is_first and gram is None):
            return None
        return block.kernel(block, gram)

    jacobian = residuals.jacobian
    if not problem.has_layerwise_precision:
        jacobian = jacobian.unfactored()
    kernels = itertools.starmap(layer_kernel, itertools.zip_longest(jacobian.blocks, grams))
    rhs = jnp.moveaxis(residuals.rhs, 2, 0)
    curvature = DualCurvature(
        jacobian=jacobian,
        rhs=rhs,
        kernels=tuple(kernels),
        separates_outputs=problem.separates_outputs,
    )
    scores = _for_each(jacobian.transpose_times, rhs)
    return RowSums(residuals.loss, curvature, scores, residuals.border)


@pytree
class DualCurvature:
    """J'J, held as J.

    Attributes:
        rhs: The right-hand sides, (1 + r, n, q).
        kernels: J J' of each layer whose weights have one precision, and None for other blocks.
        shares_factor: Whether each damping has two solves.
    """

    jacobian: Jacobian
    rhs: Array
    kernels: tuple[Array | None, ...]
    separates_outputs: bool = static(default=False)
    shares_factor: bool = static(default=False)

    def matvec(self, vector: Array) -> Array:
        return self.jacobian.transpose_times(self.jacobian.times(vector))

    def diagonal(self) -> Array:
        return self.jacobian.column_squares()

    def solve(self, scores: Array, offsets: Array, precision: Array, damping: Array) -> Array:
        """Solves from `rhs`, since a small precision would magnify the rounding of the scores."""
        if damping.ndim:  # A damping for each parameter has no use for the layers' factors.
            self = dataclasses.replace(self, jacobian=self.jacobian.unfactored(), kernels=(None,))
        added = precision + damping
        penalty_step = -offsets / added[None]
        residuals = self.rhs - _for_each(self.jacobian.times, penalty_step)
        columns = residuals.reshape(len(residuals), -1).T
        kernel, jitter = self._kernel(added)
        solved = linalg.solve(kernel, 1 + jitter, columns, shares_factor=self.shares_factor)
        solved = solved.T.reshape(residuals.shape)
        return penalty_step + _for_each(self.jacobian.transpose_times, solved) / added[None]

    def invert(self, precision: Array | None) -> Inverse:
        if precision is None:  # With any less, the variances would be lost to cancellation.
            squares = self.diagonal()
            precision = jnp.full_like(squares, jnp.finfo(squares.dtype).eps ** 0.5 * squares.mean())
        kernel, jitter = self._kernel(precision)
        inverse = linalg.invert(kernel, jnp.ones_like(jitter), jitter)
        by_output = None
        if self.separates_outputs:
            by_output = inverse.leverages.reshape(self.rhs.shape[1:]).sum(axis=0)
        covariance = DualCovariance(inverse.inverse_factor, self.jacobian, precision)
        return Inverse(covariance, self._effective(inverse, precision), inverse.log_det, by_output)

    def _effective(self, inverse: linalg.CholeskyInverse, precision: Array) -> Array:
        """Returns the diagonal of A^-1 J' C^-1 J, (m,)."""
        blocks = zip(self.jacobian.split(precision), self.kernels, strict=True)
        effective = [
            _diagonal_of_block(inverse.inverse_factor, block, kernel) / block_precision
            for (block, block_precision), kernel in blocks
        ]
        layers = [i for i, kernel in enumerate(self.kernels) if kernel is not None]
        if len(layers) == 1:
            # The leverages have the same sum. Giving this layer what the other parameters leave
            # of it saves forming C^-1.
            size = len(effective.pop(layers[0]))
            remainder = inverse.leverages.sum() - sum(part.sum() for part in effective)
            effective.insert(layers[0], jnp.full(size, remainder / size))
        return jnp.concatenate(effective)

    def _kernel(self, precision: Array) -> tuple[Array, Array]:
        """Returns J A^-1 J' for a diagonal precision A, and the jitter that it needs."""
        terms = []
        diagonals = []
        blocks = zip(self.jacobian.split(precision), self.kernels, strict=True)
        for (block, block_precision), kernel in blocks:
            if kernel is None:
                divided = block.divided_by(block_precision)
                terms.append(divided.kernel(block))
                # Read off the product, the diagonal would keep it from fusing.
                diagonals.append(divided.kernel_by_row(block).diagonal(0, 1, 2).ravel())
            else:
                terms.append(kernel / block_precision[0])
                diagonals.append(jnp.diagonal(kernel) / block_precision[0])
        return trees.total(terms), linalg.jitter(trees.total(diagonals))


class DualCovariance(Covariance):
    """H^-1, held as the inverse Cholesky factor of C, with J and the diagonal of A."""

    form_name: ClassVar[str] = "dual"
    inverse_factor: Array
    jacobian: Jacobian
    precision: Array

    def matvec(self, vector: Array) -> Array:
        under_prior = vector / self.precision
        return under_prior - self._fitted_weights(self.jacobian.times(under_prior))

    def sample(self, key: Array) -> Array:
        """Draws by Matheron's rule: from the prior, less the fit to the data that this implies."""
        n, q, m = self.jacobian.shape
        normals = jax.random.normal(key, (m + n * q,), self.inverse_factor.dtype)
        from_prior = normals[:m] / jnp.sqrt(self.precision)
        noise = normals[m:].reshape(n, q)
        return from_prior - self._fitted_weights(self.jacobian.times(from_prior) + noise)

    def of_outputs(self, jacobian: Jacobian) -> Array:
        if self.jacobian.blocks[0].inputs is None:
            jacobian = jacobian.unfactored()
        elif jacobian.blocks[0].inputs is None:  # A part of the outputs, which has no factors.
            return super().of_outputs(jacobian)
        divided = list(itertools.starmap(Block.divided_by, jacobian.split(self.precision)))
        prior = trees.total(map(Block.kernel_by_row, divided, jacobian.blocks))
        cross = trees.total(map(Block.kernel, divided, self.jacobian.blocks))
        n, q, _ = jacobian.shape
        explained = (cross @ self.inverse_factor.T).reshape(n, q, len(self.inverse_factor))
        return prior - inner(explained, explained)

    def numbers_per_output(self, m: int) -> int:
        sensitivities = sum(block.sensitivities.shape[-1] for block in self.jacobian.blocks)
        return 3 * self.inverse_factor.shape[-1] + sensitivities

    def _fitted_weights(self, targets: Array) -> Array:
        """Returns A^-1 J' C^-1 targets, (m,)."""
        solved = (self.inverse_factor @ targets.ravel()) @ self.inverse_factor
        return self.jacobian.transpose_times(solved.reshape(targets.shape)) / self.precision


def _diagonal_of_block(inverse_factor: Array, block: Block, kernel: Array | None) -> Array:
    """Returns a block's diagonal of J' C^-1 J, averaged over the columns of one precision."""
    sensitivities = stacked(block.sensitivities)
    if block.inputs is None:
        return jnp.sum((inverse_factor @ sensitivities) ** 2, axis=0)
    inverse = inverse_factor.T @ inverse_factor
    if kernel is not None:
        return jnp.full(block.size, jnp.sum(inverse * kernel) / block.size)
    n, q, s = block.sensitivities.shape
    by_row = (inverse * (sensitivities @ sensitivities.T)).reshape(n, q, n, q).sum(axis=(1, 3))
    by_input = jnp.sum(block.inputs * (by_row @ block.inputs), axis=0)
    return jnp.repeat(by_input / s, s)


def _for_each(function: Callable[[Array], Array], arguments: Array) -> Array:
    """Maps over a leading axis. A single entry takes the quicker, unbatched products."""
    if len(arguments) == 1:
        return function(arguments[0])[None]
    return jax.vmap(function)(arguments)
