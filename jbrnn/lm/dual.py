"""The dual form: matrices as wide as the rows' residuals, so that neither J nor m x m exists.

By Woodbury's identity, everything about H = J'J + A follows from C = I + J A^-1 J'. A factored
block's share of J J' is (X X') * (D D') elementwise. Its columns have one precision, and then an
X X' that does not change is computed once, or one for each input, which goes between the X's.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import linalg, trees
from jbrnn.core.jacobian import Block, Jacobian, inner, stacked
from jbrnn.core.trees import pytree, static
from jbrnn.lm.linearization import Covariance, Inverse
from jbrnn.lm.problem import Linear, Problem


def working_size(jacobian: Jacobian) -> int:
    """About how many numbers a step holds at once, besides its data."""
    n, q, m = jacobian.shape
    slopes = sum(block.slopes.size for block in jacobian.blocks)
    return (5 + len(jacobian.blocks)) * (n * q) ** 2 + 5 * slopes + 10 * m


def input_grams(jacobian: Jacobian) -> tuple[Array | None, ...]:
    """X X', for each block whose inputs never change."""
    fixed = (block.inputs if block.first else None for block in jacobian.blocks)
    return tuple(None if x is None else x @ x.T for x in fixed)


def joined(sets: Sequence[Linear]) -> Linear:
    """Several sets of rows as one, with a row for each residual."""
    if len(sets) == 1:
        return sets[0]
    slopes = jnp.concatenate([stacked(each.jacobian.dense()) for each in sets])[:, None]
    sides = jnp.concatenate([stacked(each.sides) for each in sets])[:, None]
    loss = functools.reduce(trees.add, (each.loss for each in sets))
    return Linear(Jacobian((Block(slopes=slopes),)), sides, loss)


def linearize(problem: Problem, linear: Linear, grams: tuple[Array | None, ...]) -> dict[str, Any]:
    """The fields of a `Linearization` that come from the rows."""
    jacobian, sides, loss, border = linear
    jacobian = jacobian if problem._factored else jacobian.unfactored()
    kernels = tuple(
        None if b.inputs is None or (b.first and gram is None) else b.kernel(b, gram)
        for b, gram in itertools.zip_longest(jacobian.blocks, grams)
    )
    sides, by_output = jnp.moveaxis(sides, 2, 0), problem._by_output
    curvature = Curvature(jacobian=jacobian, sides=sides, kernels=kernels, by_output=by_output)
    scores = _each(jacobian.transpose_times, sides)
    return {"loss": loss, "_curvature": curvature, "_scores": scores, "_border": border}


@pytree
class Curvature:
    jacobian: Jacobian
    sides: Array  # (1 + r, n, q)
    kernels: tuple[Array | None, ...]  # J J' of each factored block that has one precision.
    by_output: bool = static(default=False)
    again: bool = static(default=False)  # Whether each damping has two solves.

    def matvec(self, vector: Array) -> Array:
        return self.jacobian.transpose_times(self.jacobian.times(vector))

    def diagonal(self) -> Array:
        return self.jacobian.column_squares()

    def solve(self, scores: Array, offsets: Array, precision: Array, damping: Array) -> Array:
        """From the sides and not their scores, whose rounding a small precision would magnify."""
        if damping.ndim:  # A damping for each parameter has no use for the factors.
            self = dataclasses.replace(self, jacobian=self.jacobian.unfactored(), kernels=(None,))
        added = precision + damping
        shrink = -offsets / added[None]  # The step that the penalty alone would take.
        left = self.sides - _each(self.jacobian.times, shrink)
        kernel, jitter = self._kernel(added)
        dual = linalg.solve(kernel, 1 + jitter, left.reshape(len(left), -1).T, again=self.again)
        dual = dual.T.reshape(left.shape)
        return shrink + _each(self.jacobian.transpose_times, dual) / added[None]

    def invert(self, precision: Array | None) -> Inverse:
        if precision is None:  # With any less, the variances would be lost to cancellation.
            squares = self.diagonal()
            precision = jnp.full_like(squares, jnp.finfo(squares.dtype).eps ** 0.5 * squares.mean())
        kernel, jitter = self._kernel(precision)
        root, leverages, log_det = linalg.invert(kernel, jnp.ones_like(jitter), jitter)
        pieces = zip(self.jacobian.split(precision), self.kernels, strict=True)
        effective = [_traces(root, block, kernel) / own for (block, own), kernel in pieces]
        factored = [i for i, kernel in enumerate(self.kernels) if kernel is not None]
        if len(factored) == 1:
            # The leverages have the same sum. Giving this block what the other parameters leave
            # of it saves forming C^-1.
            size = len(effective.pop(factored[0]))
            left = leverages.sum() - sum(part.sum() for part in effective)
            effective.insert(factored[0], jnp.full(size, left / size))
        shares = leverages.reshape(self.sides.shape[1:]).sum(axis=0) if self.by_output else None
        covariance = DualCovariance(root, self.jacobian, precision)
        return Inverse(covariance, jnp.concatenate(effective), log_det, shares)

    def _kernel(self, precision: Array) -> tuple[Array, Array]:
        """J A^-1 J' for a diagonal precision A, and the jitter that it needs."""
        pieces = zip(self.jacobian.split(precision), self.kernels, strict=True)
        terms, diagonals = [], []
        for (block, own), kernel in pieces:
            if kernel is None:  # Read off the product, the diagonal would keep it from fusing.
                terms.append(block.over(own).kernel(block))
                diagonals.append(block.over(own).kernel_by_row(block).diagonal(0, 1, 2).ravel())
            else:
                terms.append(kernel / own[0])
                diagonals.append(jnp.diagonal(kernel) / own[0])
        return _sum(terms), linalg.jitter(_sum(diagonals))


def _traces(root: Array, block: Block, kernel: Array | None) -> Array:
    """The diagonal of J' C^-1 J for one block, averaged over the columns of one precision."""
    if block.inputs is None:
        return jnp.sum((root @ stacked(block.slopes)) ** 2, axis=0)
    inverse, (n, q, s) = root.T @ root, block.slopes.shape
    if kernel is not None:
        return jnp.full(block.size, jnp.sum(inverse * kernel) / block.size)
    slopes = stacked(block.slopes)
    by_row = (inverse * (slopes @ slopes.T)).reshape(n, q, n, q).sum(axis=(1, 3))
    return jnp.repeat(jnp.sum(block.inputs * (by_row @ block.inputs), axis=0) / s, s)


class DualCovariance(Covariance):
    _name: ClassVar[str] = "dual"
    root: Array  # C^-1 = root' root
    jacobian: Jacobian
    precision: Array

    def matvec(self, vector: Array) -> Array:
        free = vector / self.precision
        return free - self._explained(self.jacobian.times(free))

    def sample(self, key: Array) -> Array:
        """Matheron's rule: a draw from the prior, less the fit to the noisy data it implies."""
        (n, q, m), dtype = self.jacobian.shape, self.root.dtype
        weights, noise = jnp.split(jax.random.normal(key, (m + n * q,), dtype), [m])
        free = weights / jnp.sqrt(self.precision)
        return free - self._explained(self.jacobian.times(free) + noise.reshape(n, q))

    def _of_outputs(self, jacobian: Jacobian) -> Array:
        if self.jacobian.blocks[0].inputs is None:
            jacobian = jacobian.unfactored()
        elif jacobian.blocks[0].inputs is None:  # A part of the outputs, which has no factors.
            return super()._of_outputs(jacobian)
        scaled = [block.over(own) for block, own in jacobian.split(self.precision)]
        prior = _sum(map(Block.kernel_by_row, scaled, jacobian.blocks))
        cross = _sum(map(Block.kernel, scaled, self.jacobian.blocks))
        explained = (cross @ self.root.T).reshape(*jacobian.shape[:2], len(self.root))
        return prior - inner(explained, explained)

    def _row_width(self, m: int) -> int:
        slopes = sum(block.slopes.shape[-1] for block in self.jacobian.blocks)
        return 3 * self.root.shape[-1] + slopes

    def _explained(self, values: Array) -> Array:
        """A^-1 J' C^-1 values."""
        dual = ((self.root @ values.ravel()) @ self.root).reshape(values.shape)
        return self.jacobian.transpose_times(dual) / self.precision


def _each(function: Callable[[Array], Array], rows: Array) -> Array:
    return function(rows[0])[None] if len(rows) == 1 else jax.vmap(function)(rows)


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)
