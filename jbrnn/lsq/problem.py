"""A user's residuals as an `lm.Problem`."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import lm
from jbrnn.core import axes, numerics, rows, trees
from jbrnn.core.axes import Axis
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree, Unravel, static
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.linalg.sparse_jacobian import Footprint, SparseJacobian
from jbrnn.lm.damping import rounding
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
        self, params: Array, sparsity: "Sparsity", reads: tuple[Read, ...], footprint: Footprint
    ) -> SparseResiduals:
        """Returns the residuals with each row's derivatives in its own nodes and in the border."""
        n, k = footprint.nodes.shape
        b = sparsity.cut.b
        q = self._residuals_in_a_row(params)
        params = trees.varying_like(params, self.rows)
        parts = sparsity.structure.split(params)
        of_rows = parts.nodes[footprint.nodes].reshape(n, k * b)
        border = parts.border[:, 0]

        def residuals(point: Sequence[Array], record: Record) -> Array:
            nodes, border = point
            entries = self.function.unravel(params) | sparsity.cut.border(border)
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


@trees.pytree
class Sparsity:
    """Which blocks the rows touch.

    Attributes:
        reads: Those of each function.
        footprints: Those of each function's rows, once the device has found them.
    """

    structure: Structure
    cut: Cut = static()
    reads: tuple[tuple[Read, ...], ...] = static()
    footprints: tuple[Footprint, ...] = ()


class Sum(lm.Problem):
    """All functions' residuals. Its `rows`, `args` and `variances` are each term's.

    Attributes:
        keys: The user's for the functions, if they came in a dict.
        indexed: The entries of the parameters that have an index.
    """

    rows: tuple[Rows, ...]  # type: ignore[assignment]
    args: tuple[PyTree, ...]
    scale: Array
    bounds: tuple[Array, Array] | None
    variances: tuple[Array, ...] | None
    sparsity: Sparsity | None
    functions: tuple[Function, ...] = static()
    keys: tuple[Hashable, ...] | None = static()
    indexed: frozenset[Hashable] = static()

    def loss(self, params: Array) -> lm.Loss:
        return functools.reduce(trees.add, (term.loss(params) for term in self.row_sets))

    def size(self, params: Array) -> int:
        return sum(term.size(params) for term in self.row_sets)

    def with_footprints(self) -> "Sum":
        """Returns the problem with the places of its rows' blocks, which all steps share."""
        if self.sparsity is None:
            return self
        footprints = []
        for reads, part in zip(self.sparsity.reads, self.rows, strict=True):
            nodes = blocks.nodes_of_rows(reads, part.x.index, len(part.weights))
            nodes = jnp.clip(nodes, 0, self.sparsity.cut.nodes - 1)
            footprints.append(Footprint.of(self.sparsity.structure.pattern, nodes))
        sparsity = dataclasses.replace(self.sparsity, footprints=tuple(footprints))
        return self.replace(sparsity=sparsity)

    def sparse_residuals(self, params: Array) -> tuple[Structure, list[SparseResiduals]]:
        sparsity = self.sparsity
        assert sparsity is not None
        by_set = zip(self.row_sets, sparsity.reads, sparsity.footprints, strict=True)
        sets = [term.by_blocks(params, sparsity, reads, where) for term, reads, where in by_set]
        return sparsity.structure, sets

    def objective_size(self, linearization: lm.Linearization) -> Array:
        """The cost, without what outliers add to a robust one."""
        return linearization.loss.aux

    def objective_rounding(self, linearization: lm.Linearization) -> Array:
        """A residual is a difference, and has the rounding of the values that cancel in it."""
        params, cost = linearization.params, linearization.loss.value
        values = jnp.sqrt(linearization.diagonal() @ params**2 / self.size(params))
        return rounding(cost) + rounding(values * jnp.sqrt(cost))

    def by_key(self, of_terms: list[PyTree]) -> PyTree:
        """Returns a value for each function, in the form in which the functions were given."""
        if self.keys is None:
            return of_terms[0]
        return dict(zip(self.keys, of_terms, strict=True))

    def shared_positions(self) -> np.ndarray:
        """Returns where the parameters without an index are among the flat ones."""
        unravel = self.functions[0].unravel
        is_shared = np.ones(unravel.size, bool)
        for name in self.indexed:
            for view in jax.tree.leaves(unravel(is_shared)[name]):  # type: ignore[arg-type]
                view[...] = False
        return np.flatnonzero(is_shared)

    @property
    def learns_noise(self) -> bool:
        return any(any(function.learned) for function in self.functions)

    @property
    def row_sets(self) -> tuple[Term, ...]:
        shared = len(self.shared_positions())
        variances = self.variances or (None,) * len(self.rows)
        by_set = zip(self.rows, self.args, variances, self.functions, strict=True)
        return tuple(
            Term(part, args, self.scale, its_variances, function, shared)
            for part, args, its_variances, function in by_set
        )

    @property
    def split_axis(self) -> Axis | None:
        return next((part.axis for part in self.rows if part.axis is not None), None)

    @property
    def parameter_bounds(self) -> tuple[Array, Array] | None:
        return self.bounds


def _standardized(residuals: Array, variance: Array, by_residual: Array | None) -> Array:
    """Divides residuals by their deviations. Both parts of a complex one have its variance."""
    if by_residual is not None:
        variance = jnp.resize(by_residual, residuals.shape)
    return residuals / jnp.sqrt(variance)
