"""One of a user's functions, with its rows, as an `lm.Problem`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.core import axes, numerics, rows, trees
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree, Unravel, static
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.linalg.sparse_jacobian import Footprint, SparseJacobian
from jbrnn.lm.residuals import LinearResiduals, MatrixFreeResiduals
from jbrnn.lm.sparse import SparseResiduals, Structure
from jbrnn.lsq import blocks, differences, losses
from jbrnn.lsq import index as indexing
from jbrnn.lsq.blocks import Cut, Read
from jbrnn.lsq.index import Index
from jbrnn.runtime import device


@dataclasses.dataclass(frozen=True)
class Function:
    """What is compiled in of one function of residuals.

    Attributes:
        call: A function of the parameters, a row or None, and the traced arguments.
        mode: That of differentiation.
        is_whole: Whether it has no rows. Its residuals are then those of a single, empty row.
        learned: For each of its arrays, whether the evidence sets the variance.
    """

    call: Callable[..., PyTree]
    unravel: Unravel
    name: str
    rho: losses.Rho | None
    mode: str
    is_whole: bool
    learned: tuple[bool, ...]


class Record(NamedTuple):
    """A row: the user's values or None, its index, and any variances of its own for each array."""

    values: PyTree
    index: Index  # type: ignore[assignment]
    variances: tuple[Array | None, ...]


class Term(lm.Problem):
    """One function's residuals, each over its deviation. The `x` of its rows is a `Record`.

    Attributes:
        variances: One for each array that the function gives, or None without `noise`.
        shared: How many parameters have no index.
    """

    args: PyTree
    scale: Array
    variances: Array | None
    function: Function = static()
    shared: int

    def residuals(self, params: Array, x: Record, y: None = None) -> Array:
        return jnp.concatenate(self._arrays(self._for_a_row(params, x), x))

    def as_returned(self, params: Array) -> PyTree:
        """Returns the function's own results."""

        def of_row(params: Array, record: Record) -> PyTree:
            return self.function.call(self._for_a_row(params, record), record.values, self.args)

        def of_chunk(part: Rows) -> PyTree:
            return self._by_row(of_row, params, part)

        return self._for_the_caller(rows.each(of_chunk, self.rows, chunk=self._chunk()))

    def noise(self) -> list[Array]:
        """Returns each array's variance, or its variances by residual."""
        assert self.variances is not None
        both = zip(self.variances, self._for_the_caller(self.rows.x.variances), strict=True)
        return [number if by_residual is None else by_residual for number, by_residual in both]

    def array_sizes(self, params: Array) -> list[int]:
        """Returns how many of one row's residuals are in each array that the function gives."""

        def of_row(params: Array, record: Record) -> list[Array]:
            return self._arrays(self._for_a_row(params, record), record)

        shapes = jax.eval_shape(lambda: self._by_row(of_row, params, self.rows))
        return [shape.shape[1] for shape in shapes]

    def loss(self, params: Array) -> lm.Loss:
        return self._total(self.loss_of_rows, params)

    def sums(self, function: Callable[[Array], Array], params: Array) -> Array:
        """Adds up a function of the residuals over the rows. It maps (n, q) to (..., n, q)."""

        def term(params: Array, part: Rows) -> Array:
            return jnp.einsum("n,...nq->...q", part.weights, function(self._values(params, part)))

        return self._total(term, params)

    def over_jacobian(self, term: Callable[[Array], Array], params: Array) -> Array:
        """Adds up a function of the weighted Jacobian, (n, q, m), over chunks of the rows."""
        row_bytes = sum(self.array_sizes(params)) * len(params) * params.dtype.itemsize
        chunk = device.large_chunk_rows(2 * row_bytes, len(self.rows.weights))
        return rows.total(
            lambda part: term(self.linear_residuals(params, part).jacobian.dense()),
            self.rows,
            chunk=chunk,
        )

    def size(self, params: Array) -> int:
        """How many residuals all shards have."""
        return self._residuals_in_a_row(params) * axes.length(self.rows.weights, self.rows.axis)

    def loss_of_rows(self, params: Array, part: Rows) -> lm.Loss:
        return self._weighed(self._values(params, part), part)[0]

    def matrix_free_residuals(self, params: Array, part: Rows) -> MatrixFreeResiduals:
        values = self._values(params, part)
        loss, factors = self._weighed(values, part)
        rhs = -(factors * values)[:, :, None]
        return MatrixFreeResiduals(params, lambda at: factors * self._values(at, part), rhs, loss)

    def linear_residuals(self, params: Array, part: Rows) -> LinearResiduals:
        derivative = self._derivative(self.residuals, self._residuals_in_a_row(params), len(params))
        columns, values = self._by_row(derivative, trees.varying_like(params, part), part)
        columns = differences.completed(columns, lambda at: self._values(at, part), params, values)
        loss, factors = self._weighed(values, part)
        jacobian = Jacobian.of(factors[:, :, None] * columns)
        return LinearResiduals(jacobian, -(factors * values)[:, :, None], loss)

    def by_blocks(
        self,
        params: Array,
        structure: Structure,
        cut: Cut,
        reads: tuple[Read, ...],
        footprint: Footprint,
    ) -> SparseResiduals:
        """Returns the residuals with each row's derivatives in its own nodes and in the border."""
        n, k = footprint.nodes.shape
        b = cut.b
        q = self._residuals_in_a_row(params)
        params = trees.varying_like(params, self.rows)
        parts = structure.split(params)
        of_rows = parts.nodes[footprint.nodes].reshape(n, k * b)
        border = parts.border[:, 0]

        def residuals(point: Sequence[Array], record: Record) -> Array:
            nodes, border = point
            entries = self.function.unravel(params) | cut.border(border)
            entries = blocks.for_a_row(entries, reads, record.index, nodes.reshape(k, b))
            return jnp.concatenate(self._arrays(entries, record))

        def at_each_rows_point(points: Array) -> Array:
            return jax.vmap(residuals)(jnp.split(points, [k * b], axis=1), self.rows.x)

        derivative = self._derivative(residuals, q, k * b + len(border))
        columns, values = jax.vmap(derivative, ((0, None), 0))((of_rows, border), self.rows.x)
        points = jnp.hstack([of_rows, jnp.broadcast_to(border[None], (n, len(border)))])
        columns = differences.completed(jnp.dstack(columns), at_each_rows_point, points, values)
        loss, factors = self._weighed(values, self.rows)
        in_nodes, in_border = jnp.split(factors[:, :, None] * columns, [k * b], axis=2)
        jacobian = SparseJacobian(footprint, in_nodes, in_border)
        return SparseResiduals(jacobian, -factors * values, loss, self.rows.axis)

    def _for_the_caller(self, by_row: PyTree) -> PyTree:
        """Returns arrays with the rows of all shards, or without that axis for a whole function."""
        if self.function.is_whole:
            return trees.take(by_row, 0)
        return jax.tree.map(lambda values: axes.concatenated(values, self.rows.axis), by_row)

    def _for_a_row(self, params: Array, record: Record) -> PyTree:
        return indexing.gathered(self.function.unravel(params), record.index)

    def _arrays(self, entries: PyTree, record: Record) -> list[Array]:
        """Returns one row's arrays, each flat. A complex one has both of its parts."""
        result = self.function.call(entries, record.values, self.args)
        arrays = [jnp.ravel(leaf) for leaf in jax.tree.leaves(result)]
        if not sum(array.size for array in arrays):
            raise ValueError(f"{self.function.name} must return arrays of residuals, not {result}.")
        real = [jnp.concatenate([a.real, a.imag]) if jnp.iscomplexobj(a) else a for a in arrays]
        real = trees.cast(real, self.scale.dtype)
        if self.variances is None:
            return real
        return list(map(_standardized, real, self.variances, record.variances))

    def _derivative(self, function: Callable[[Any, Record], Array], q: int, width: int) -> Any:
        """Returns the function that gives a row's Jacobian and residuals, by the cheaper mode."""

        def with_values(point: Any, record: Record) -> tuple[Array, Array]:
            values = function(point, record)
            return values, values

        mode = self.function.mode
        is_reverse = mode == "reverse" or (mode == "auto" and q < width)
        return (jax.jacrev if is_reverse else jax.jacfwd)(with_values, has_aux=True)

    def _residuals_in_a_row(self, params: Array) -> int:
        return jax.eval_shape(self._values, params, self.rows).shape[1]

    def _values(self, params: Array, part: Rows) -> Array:
        return self._by_row(self.residuals, params, part)

    def _by_row(self, function: Callable[[Array, Record], Any], params: Array, part: Rows) -> Any:
        if self.function.is_whole:
            return jax.tree.map(
                lambda a: jnp.asarray(a)[None], function(params, trees.take(part.x, 0))
            )
        return jax.vmap(function, (None, 0))(params, part.x)

    def _weighed(self, values: Array, part: Rows) -> tuple[lm.Loss, Array]:
        """The cost, with half the influences' squares, and the root of each residual's weight."""
        cost, weight = losses.weighted(self.function.rho, values, self.scale)
        counts = part.weights[:, None]
        loss = lm.Loss(jnp.sum(counts * cost), jnp.sum(counts * (weight * values) ** 2) / 2)
        return loss, numerics.safe_sqrt(counts * jnp.maximum(weight, 0))

    def _total(self, term: Callable[[Array, Rows], Any], params: Array) -> Any:
        return rows.total(lambda part: term(params, part), self.rows, chunk=self._chunk())

    def _chunk(self) -> int:
        """A row's function may work with as many numbers as it has shared parameters."""
        return device.large_chunk_rows(max(32, self.shared), len(self.rows.weights))


def _standardized(residuals: Array, variance: Array, by_residual: Array | None) -> Array:
    """Divides residuals by their deviations. Both parts of a complex one have its variance."""
    if by_residual is not None:
        variance = jnp.resize(by_residual, residuals.shape)
    return residuals / jnp.sqrt(variance)
