"""The linear algebra of a step."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import axes, rows, trees
from jbrnn.core.parts import TracedPart
from jbrnn.lm import dual, primal
from jbrnn.lm.linearization import Inverse, Linearization
from jbrnn.lm.problem import Problem


class Solver(TracedPart):
    """Factorizes the smaller of J'J and J J'. A subclass replaces `solve`, `invert` or both.

    Attributes:
        mixed_precision: Whether J'J is taken in float32, and on a GPU from TF32 products.
    """

    mixed_precision: bool = dataclasses.field(default=False, kw_only=True)
    _grams: tuple[Array | None, ...] = dataclasses.field(default=(), kw_only=True, repr=False)

    def linearize(self, problem: Problem, params: Array) -> Linearization:
        """The quadratic model at `params`, (m,), from one pass over the rows."""
        linear = jax.jit(functools.partial(problem._linear, params))  # So that it is traced once.
        shapes = jax.eval_shape(linear, problem.rows)
        n = axes.length(problem.rows.weights, problem.rows.axis)
        if self._is_dual(n, *shapes.jacobian.shape[1:]):
            found = dual.linearize(problem, linear(rows.gather(problem.rows)), self._grams)
        else:
            found = primal.linearize(problem, linear, shapes, self.mixed_precision)
        precision = jnp.broadcast_to(jnp.asarray(problem.precision, params.dtype), params.shape)
        return problem._completed(Linearization(params=params, precision=precision, **found))

    def solve(self, linearization: Linearization, damping: Array) -> Array:
        """The step, (m,), that solves (H + diag(damping)) step = -gradient.

        `damping` is a scalar or (m,). A step of NaN is rejected, like any that does not help.
        """
        return linearization._solve(damping)

    def invert(self, linearization: Linearization, precision: Array | None) -> Inverse:
        """Inverts J'J + diag(precision). With None it adds only what rounding requires."""
        return trees.cast(linearization._curvature.invert(precision), linearization.params.dtype)

    def _is_dual(self, n: int, q: int, m: int) -> bool:
        return m > n * q

    def _prepared(self, problem: Problem, params: Array, q: int, m: int) -> Self:
        """A copy that holds what all steps of a dual fit share. Each block has one precision."""
        n = axes.length(problem.rows.weights, problem.rows.axis)
        if not self._is_dual(n, q, m):
            return self
        return self.replace(_grams=dual.input_grams(problem._linear(params, problem.rows).jacobian))


class Primal(Solver):
    """Always factorizes J'J, which is as wide as the parameters."""

    def _is_dual(self, n: int, q: int, m: int) -> bool:
        return False


class Dual(Solver):
    """Always factorizes J J', which is as wide as all rows' residuals."""

    def _is_dual(self, n: int, q: int, m: int) -> bool:
        return True
