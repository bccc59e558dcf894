"""The linear algebra of a step."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import axes, checks, parts, rows, trees
from jbrnn.core.parts import TracedPart
from jbrnn.core.rows import Rows
from jbrnn.lm import dual, iterative, primal, qr
from jbrnn.lm.linearization import Inverse, Linearization
from jbrnn.lm.problem import Linear, Problem
from jbrnn.lm.products import Products

Traced: TypeAlias = tuple[Problem, Callable[[Rows], Linear], Linear]  # With the result's shapes.
_FOR_THE_POSTERIOR = 8


class Solver(TracedPart):
    """Factorizes the smaller of J'J and J J'. A subclass replaces `solve`, `invert` or both.

    Attributes:
        mixed_precision: Whether J'J is taken in float32, and on a GPU from TF32 products.
    """

    mixed_precision: bool = dataclasses.field(default=False, kw_only=True)
    _grams: tuple[Array | None, ...] = dataclasses.field(default=(), kw_only=True, repr=False)

    def linearize(self, problem: Problem, params: Array) -> Linearization:
        """The quadratic model at `params`, (m,), from the rows."""
        found = self._from_rows(problem, params)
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

    def _thorough(self) -> Self:
        """Returns the solver for the last linearization, from which the error bars come."""
        return self.replace(mixed_precision=False)

    def _estimates(self, m: int) -> bool:
        """Returns whether the `Inverse` for m parameters is only an estimate."""
        return False

    def _preconditioner(self, at: Linearization, precision: Array) -> Callable[[Array], Array]:
        """Products with about the inverse of J'J + diag(precision)."""
        return self.invert(at, precision).covariance.matvec

    def _from_rows(self, problem: Problem, params: Array) -> dict[str, Any]:
        sets = _traced(problem, params)
        sizes = [
            (axes.length(p.rows.weights, p.rows.axis), *a.jacobian.shape[1:]) for p, _, a in sets
        ]
        if self._is_dual(sum(math.prod(size[:2]) for size in sizes), 1, sizes[0][2]):
            whole = dual.joined([linear(rows.gather(own.rows)) for own, linear, _ in sets])
            return dual.linearize(problem, whole, self._grams)
        return functools.reduce(
            trees.add, (primal.linearize(*each, self.mixed_precision) for each in sets)
        )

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


class QR(Primal):
    """Factorizes J itself. That keeps twice the digits of J'J, and is slow unless J is narrow."""

    def _from_rows(self, problem: Problem, params: Array) -> dict[str, Any]:
        triangles, sums = zip(*(qr.linearize(*a) for a in _traced(problem, params)), strict=True)
        scores, loss, border = functools.reduce(trees.add, sums)
        curvature = qr.Curvature(upper=qr.joined(triangles))
        return {"loss": loss, "_curvature": curvature, "_scores": scores, "_border": border}


class Iterative(Primal):
    """Conjugate gradients on products with J and J', in memory that grows as the parameters do.

    Attributes:
        rank: How many of J'J's leading directions the preconditioner holds.
        iterations: The most that one solve takes. The final posterior may take 8 times as many.
        tolerance: The relative error at which it stops.
        probes: How many random vectors estimate gamma and the evidence in the other directions.
    """

    rank: int = 128
    iterations: int = 60
    tolerance: Array | float = 0.03
    probes: int = 1

    def _from_rows(self, problem: Problem, params: Array) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("iterations", "tolerance", "probes")}
        products = Products(problem=problem, params=params, mixed=self.mixed_precision)
        return iterative.linearize(products, self.rank, **settings)

    def _thorough(self) -> Self:
        """Cutting a solve short only damps a step, but it makes a variance too small."""
        return super()._thorough().replace(iterations=_FOR_THE_POSTERIOR * self.iterations)

    def _estimates(self, m: int) -> bool:
        return self.rank < m

    def _preconditioner(self, at: Linearization, precision: Array) -> Callable[[Array], Array]:
        assert isinstance(at._curvature, iterative.Curvature)
        return at._curvature.preconditioner(precision)

    def _check(self) -> None:
        for name in ("rank", "iterations", "probes"):
            checks.whole_number(name, getattr(self, name), most=4096)
        checks.within("tolerance", self.tolerance, 0, 1)


BY_NAME = {
    "auto": Solver(),
    "primal": Primal(),
    "dual": Dual(),
    "qr": QR(),
    "iterative": Iterative(),
}


def checked(solver: Solver | str) -> Solver:
    """The `solver` argument as a part."""
    if isinstance(solver, parts.Part | type):
        return solver
    checks.choice("solver", solver, BY_NAME)
    return BY_NAME[solver]


def _traced(problem: Problem, params: Array) -> list[Traced]:
    """Each set of rows, with its linearization under `jit` so that it is traced once."""
    linears = [(own, jax.jit(functools.partial(own._linear, params))) for own in problem._sets]
    return [(own, linear, jax.eval_shape(linear, own.rows)) for own, linear in linears]
