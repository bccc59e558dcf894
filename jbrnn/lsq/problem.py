"""A user's residuals as an `lm.Problem`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.core import axes, numerics, rows, trees
from jbrnn.core.axes import Axis
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree, Unravel, static
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.lm.damping import rounding
from jbrnn.lm.residuals import LinearResiduals, MatrixFreeResiduals
from jbrnn.lsq import differences, losses
from jbrnn.runtime import device


@dataclasses.dataclass(frozen=True)
class Function:
    """What is compiled in of one function of residuals."""

    call: Callable[..., PyTree]  # Of the parameters, a row or None, and the traced arguments.
    unravel: Unravel
    name: str
    rho: losses.Rho | None
    mode: str  # Of differentiation.


class Term(lm.Problem):
    """One function's residuals. Those that come whole are the residuals of a single, empty row."""

    args: PyTree
    scale: Array
    function: Function = static()

    def residuals(self, params: Array, x: PyTree, y: None = None) -> Array:
        return jnp.concatenate(self._arrays(params, x))

    def array_sizes(self, params: Array) -> list[int]:
        """Returns how many of one row's residuals are in each array that the function gives."""
        shapes = jax.eval_shape(lambda: _by_row(self._arrays, params, self.rows))
        return [shape.shape[1] for shape in shapes]

    def _arrays(self, params: Array, x: PyTree) -> list[Array]:
        """Returns the function's arrays, each flat. A complex one has both of its parts."""
        result = self.function.call(self.function.unravel(params), x, self.args)
        arrays = [jnp.ravel(leaf) for leaf in jax.tree.leaves(result)]
        if not sum(array.size for array in arrays):
            raise ValueError(f"{self.function.name} must return arrays of residuals, not {result}.")
        real = [jnp.concatenate([a.real, a.imag]) if jnp.iscomplexobj(a) else a for a in arrays]
        return trees.cast(real, params.dtype)

    def loss(self, params: Array) -> lm.Loss:
        return self._total(self.loss_of_rows, params)

    def moments(self, params: Array) -> Array:
        """Returns the sums of `losses.moments` over the rows, (3, q)."""

        def term(params: Array, part: Rows) -> Array:
            each = losses.moments(self.function.rho, self._values(params, part), self.scale)
            return jnp.sum(each * part.weights[None, :, None], axis=1)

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
        q = jax.eval_shape(self._values, params, self.rows).shape[1]
        return q * axes.length(self.rows.weights, self.rows.axis)

    def loss_of_rows(self, params: Array, part: Rows) -> lm.Loss:
        return self._weighed(self._values(params, part), part)[0]

    def matrix_free_residuals(self, params: Array, part: Rows) -> MatrixFreeResiduals:
        loss, root = self._weighed(values := self._values(params, part), part)
        sides = -(root * values)[:, :, None]
        return MatrixFreeResiduals(params, lambda at: root * self._values(at, part), sides, loss)

    def linear_residuals(self, params: Array, part: Rows) -> LinearResiduals:
        def with_values(params: Array, x: PyTree) -> tuple[Array, Array]:
            return (values := self.residuals(params, x)), values

        q, mode = jax.eval_shape(self._values, params, part).shape[1], self.function.mode
        is_reverse = mode == "reverse" or (mode == "auto" and q < len(params))
        derivative = (jax.jacrev if is_reverse else jax.jacfwd)(with_values, has_aux=True)
        slopes, values = _by_row(derivative, trees.varying_like(params, part), part)
        slopes = differences.completed(slopes, lambda at: self._values(at, part), params, values)
        loss, root = self._weighed(values, part)
        jacobian = Jacobian.of(root[:, :, None] * slopes)
        return LinearResiduals(jacobian, -(root * values)[:, :, None], loss)

    def _values(self, params: Array, part: Rows) -> Array:
        return _by_row(self.residuals, params, part)

    def _weighed(self, values: Array, part: Rows) -> tuple[lm.Loss, Array]:
        """The cost, with half the influences' squares, and the root of each residual's weight."""
        cost, weight = losses.weighted(self.function.rho, values, self.scale)
        counts = part.weights[:, None]
        loss = lm.Loss(jnp.sum(counts * cost), jnp.sum(counts * (weight * values) ** 2) / 2)
        return loss, numerics.safe_sqrt(counts * jnp.maximum(weight, 0))

    def _total(self, term: Callable[[Array, Rows], Any], params: Array) -> Any:
        """A row's function may work with as many numbers as there are parameters."""
        chunk = device.large_chunk_rows(max(32, len(params)), len(self.rows.weights))
        return rows.total(lambda part: term(params, part), self.rows, chunk=chunk)


class Sum(lm.Problem):
    """Its `rows` are each term's."""

    rows: tuple[Rows, ...]  # type: ignore[assignment]
    args: tuple[PyTree, ...]
    scale: Array
    bounds: tuple[Array, Array] | None
    functions: tuple[Function, ...] = static()

    def loss(self, params: Array) -> lm.Loss:
        return functools.reduce(trees.add, (term.loss(params) for term in self.row_sets))

    def size(self, params: Array) -> int:
        return sum(term.size(params) for term in self.row_sets)

    def objective_size(self, linearization: lm.Linearization) -> Array:
        """The cost, without what outliers add to a robust one."""
        return linearization.loss.aux

    def objective_rounding(self, linearization: lm.Linearization) -> Array:
        """A residual is a difference, and has the rounding of the values that cancel in it."""
        params, cost = linearization.params, linearization.loss.value
        values = jnp.sqrt(linearization.diagonal() @ params**2 / self.size(params))
        return rounding(cost) + rounding(values * jnp.sqrt(cost))

    @property
    def row_sets(self) -> tuple[Term, ...]:
        each = zip(self.rows, self.args, self.functions, strict=True)
        return tuple(Term(own, args, self.scale, function) for own, args, function in each)

    @property
    def split_axis(self) -> Axis | None:
        return next((own.axis for own in self.rows if own.axis is not None), None)

    @property
    def parameter_bounds(self) -> tuple[Array, Array] | None:
        return self.bounds


def _by_row(function: Callable[[Array, PyTree], Any], params: Array, part: Rows) -> Any:
    if part.x is None:
        return jax.tree.map(lambda a: a[None], function(params, None))
    return jax.vmap(function, (None, 0))(params, part.x)
