"""The linear algebra of a step, as parts that a user can choose among or subclass."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import checks, parts, rows, trees
from jbrnn.core.parts import TracedPart
from jbrnn.core.rows import Rows
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.lm import dual, iterative, primal, qr, sparse
from jbrnn.lm.linearization import Inverse, Linearization, RowSums
from jbrnn.lm.problem import Problem
from jbrnn.lm.products import Products
from jbrnn.lm.residuals import LinearResiduals

_FOR_THE_POSTERIOR = 8  # Times as many iterations.


class _RowSet(NamedTuple):
    """One set of rows, with its residuals under `jit` so that they are traced once."""

    problem: Problem
    residuals_of: Callable[[Rows], LinearResiduals]
    shapes: LinearResiduals

    @classmethod
    def all_of(cls, problem: Problem, params: Array) -> list["_RowSet"]:
        row_sets = []
        for part in problem.row_sets:
            residuals_of = jax.jit(functools.partial(part.linear_residuals, params))
            row_sets.append(cls(part, residuals_of, jax.eval_shape(residuals_of, part.rows)))
        return row_sets

    @property
    def size(self) -> int:
        """How many residuals all shards have."""
        n, q, _ = self.shapes.jacobian.shape
        axis = self.problem.rows.axis
        return q * (n if axis is None else axis.rows)


class Solver(TracedPart):
    """Factorizes the smaller of J'J and J J'. A subclass replaces `solve`, `invert` or both.

    Attributes:
        mixed_precision: Whether J'J is taken in float32, and on a GPU from TF32 products.
    """

    mixed_precision: bool = dataclasses.field(default=False, kw_only=True)
    _grams: tuple[Array | None, ...] = dataclasses.field(default=(), kw_only=True, repr=False)
    has_long_trials: ClassVar[bool] = False  # Beside them, a wait for a GPU does not count.

    def linearize(self, problem: Problem, params: Array) -> Linearization:
        """Returns the quadratic model at `params`, (m,), from the rows."""
        chex.assert_rank(params, 1)
        sums = self._row_sums(problem, params)
        precision = jnp.broadcast_to(jnp.asarray(problem.precision, params.dtype), params.shape)
        linearization = Linearization(params=params, precision=precision, **sums._asdict())
        return problem.completed(linearization)

    def solve(self, linearization: Linearization, damping: Array) -> Array:
        """Returns the step, (m,), that solves (H + diag(damping)) step = -gradient.

        `damping` is a scalar or (m,). A step of NaN is rejected, like any that does not help.
        """
        return linearization.damped_step(damping)

    def for_damping(self, linearization: Linearization, damping: Array) -> Linearization:
        """Returns the linearization with any work that all solves with this damping share."""
        return linearization

    def transposed_jacobians(
        self, linearization: Linearization
    ) -> list[Callable[[Array], Array]] | None:
        """Returns the products with J' for each set of rows, if the linearization keeps J."""
        return None

    def invert(self, linearization: Linearization, precision: Array | None) -> Inverse:
        """Inverts J'J + diag(precision). With None it adds only what rounding requires."""
        inverse = linearization.curvature.invert(precision)
        return trees.floats_as(inverse, linearization.params.dtype)

    def for_posterior(self) -> Self:
        """Returns the solver for the last linearization, from which the error bars come."""
        return self.replace(mixed_precision=False)

    def only_estimates(self, m: int) -> bool:
        """Returns whether the `Inverse` for m parameters is only an estimate."""
        return False

    def preconditioner(
        self, linearization: Linearization, precision: Array
    ) -> Callable[[Array], Array]:
        """Returns products with about the inverse of J'J + diag(precision)."""
        return self.invert(linearization, precision).covariance.matvec

    def takes_dual_form(self, residuals: int, m: int) -> bool:
        """Returns whether it factorizes J J', for so many residuals and parameters."""
        return m > residuals

    def with_input_grams(self, jacobian: Jacobian) -> Self:
        """Returns a copy that holds what all steps in the dual form share.

        Each layer's weights must have one precision.
        """
        return self.replace(_grams=dual.input_grams(jacobian))

    def _row_sums(self, problem: Problem, params: Array) -> RowSums:
        row_sets = _RowSet.all_of(problem, params)
        _, _, m = row_sets[0].shapes.jacobian.shape
        if self.takes_dual_form(sum(row_set.size for row_set in row_sets), m):
            whole = [each.residuals_of(rows.gather(each.problem.rows)) for each in row_sets]
            return dual.row_sums(problem, dual.joined(whole), self._grams)
        return trees.total(primal.row_sums(*each, self.mixed_precision) for each in row_sets)


class Primal(Solver):
    """Always factorizes J'J, which is as wide as the parameters."""

    def takes_dual_form(self, residuals: int, m: int) -> bool:
        return False


class Dual(Solver):
    """Always factorizes J J', which is as wide as all rows' residuals."""

    def takes_dual_form(self, residuals: int, m: int) -> bool:
        return True


class QR(Primal):
    """Factorizes J itself. That keeps twice the digits of J'J, and is slow unless J is narrow."""

    def _row_sums(self, problem: Problem, params: Array) -> RowSums:
        by_set = itertools.starmap(qr.row_sums, _RowSet.all_of(problem, params))
        uppers, sums = zip(*by_set, strict=True)
        scores, loss, border = trees.total(sums)
        return RowSums(loss, qr.QRCurvature(upper=qr.joined(uppers)), scores, border)


class Sparse(Primal):
    """Eliminates J'J by blocks, for a problem that gives its `sparse_residuals`."""

    has_long_trials: ClassVar[bool] = True

    def for_damping(self, linearization: Linearization, damping: Array) -> Linearization:
        assert isinstance(linearization.curvature, sparse.SparseCurvature)
        curvature = linearization.curvature.for_damping(linearization.precision + damping)
        return dataclasses.replace(linearization, curvature=curvature)

    def transposed_jacobians(self, linearization: Linearization) -> list[Callable[[Array], Array]]:
        curvature = linearization.curvature
        assert isinstance(curvature, sparse.SparseCurvature)
        structure = curvature.structure
        return [functools.partial(each.transpose_times, structure) for each in curvature.sets]

    def _row_sums(self, problem: Problem, params: Array) -> RowSums:
        return sparse.row_sums(*problem.sparse_residuals(params))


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
    has_long_trials: ClassVar[bool] = True

    def for_posterior(self) -> Self:
        """Cutting a solve short only damps a step, but it makes a variance too small."""
        return super().for_posterior().replace(iterations=_FOR_THE_POSTERIOR * self.iterations)

    def only_estimates(self, m: int) -> bool:
        return self.rank < m

    def preconditioner(
        self, linearization: Linearization, precision: Array
    ) -> Callable[[Array], Array]:
        assert isinstance(linearization.curvature, iterative.SketchedCurvature)
        return linearization.curvature.preconditioner(precision)

    def check_fields(self) -> None:
        for name in ("rank", "iterations", "probes"):
            checks.whole_number(name, getattr(self, name), most=4096)
        checks.within("tolerance", self.tolerance, 0, 1)

    def _row_sums(self, problem: Problem, params: Array) -> RowSums:
        return iterative.row_sums(
            Products(problem=problem, params=params, mixed_precision=self.mixed_precision),
            rank=self.rank,
            iterations=self.iterations,
            tolerance=self.tolerance,
            probes=self.probes,
        )


BY_NAME = {
    "auto": Solver(),
    "primal": Primal(),
    "dual": Dual(),
    "qr": QR(),
    "iterative": Iterative(),
}


def checked(solver: Solver | str) -> Solver:
    """Returns the `solver` argument as a part."""
    if isinstance(solver, parts.Part | type):
        return solver
    checks.choice("solver", solver, BY_NAME)
    return BY_NAME[solver]
