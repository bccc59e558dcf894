"""Geodesic acceleration (Transtrum and Sethna, 2012): a step that bends with a curved valley.

For the damped step v, the acceleration a solves the same damped system, with the residuals' second
derivative along v in place of the residuals. The parameters then move by v + a / 2.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import axes, checks, rows, trees
from jbrnn.core.parts import TracedPart
from jbrnn.core.rows import Rows
from jbrnn.lm import dual, primal
from jbrnn.lm.linearization import Linearization
from jbrnn.lm.problem import Problem
from jbrnn.lm.solvers import Iterative, Solver
from jbrnn.runtime import device


class Geodesic(TracedPart):
    """Adds half of the solution for the residuals' second derivative along the step.

    Attributes:
        limit: A step is rejected where that solution's length is over this share of its own.
    """

    limit: Array | float = 0.75

    def check_fields(self) -> None:
        checks.within("limit", self.limit, 0, ends=False)


def sharing_its_factor(linearization: Linearization) -> Linearization:
    """Returns the linearization such that a step and its acceleration share one factorization."""
    curvature = linearization.curvature
    if not isinstance(curvature, primal.PrimalCurvature | dual.DualCurvature):
        return linearization
    curvature = dataclasses.replace(curvature, shares_factor=True)
    return dataclasses.replace(linearization, curvature=curvature)


def along(
    problem: Problem, solver: Solver, linearization: Linearization
) -> Callable[[Linearization, Array], Linearization]:
    """Returns the function from a step's system and the step to the system of its acceleration."""
    params = linearization.params

    def unpenalized(system: Linearization, **changes: Any) -> Linearization:
        border = system.border
        if border is not None:
            border = border._replace(score=jnp.zeros_like(border.score))
        return dataclasses.replace(system, params=jnp.zeros_like(params), border=border, **changes)

    def in_dual_form(system: Linearization, step: Array) -> Linearization:
        curvature = system.curvature
        assert isinstance(curvature, dual.DualCurvature)
        derivatives = [
            _second_derivative(row_set, params, step, rows.gather(row_set.rows)).ravel()
            for row_set in problem.row_sets
        ]
        residuals = -jnp.concatenate(derivatives).reshape(curvature.rhs.shape[1:])
        changed = dataclasses.replace(curvature, rhs=curvature.rhs.at[0].set(residuals))
        return unpenalized(system, curvature=changed)

    if isinstance(linearization.curvature, dual.DualCurvature):
        return in_dual_form
    scores = _scores(problem, solver, linearization)

    def in_primal_form(system: Linearization, step: Array) -> Linearization:
        total = jnp.stack([score(step) for score in scores]).sum(axis=0)
        return unpenalized(system, scores=system.scores.at[0].set(total))

    return in_primal_form


def _scores(
    problem: Problem, solver: Solver, linearization: Linearization
) -> list[Callable[[Array], Array]]:
    """Returns each set's `_score`, by the solver's own J where it has kept that."""
    params = linearization.params
    transposed = solver.transposed_jacobians(linearization)
    if transposed is None:
        is_matrix_free = isinstance(solver, Iterative)
        return [_score(row_set, params, is_matrix_free) for row_set in problem.row_sets]

    def score(row_set: Problem, transpose_times: Callable[[Array], Array], step: Array) -> Array:
        return -transpose_times(_second_derivative(row_set, params, step, row_set.rows))

    return [
        functools.partial(score, *each) for each in zip(problem.row_sets, transposed, strict=True)
    ]


def _score(problem: Problem, params: Array, is_matrix_free: bool) -> Callable[[Array], Array]:
    """Returns the function from a step to -J' times the second derivative, for one set of rows."""
    data = problem.rows
    n, q, _ = jax.eval_shape(lambda: problem.matrix_free_residuals(params, data).rhs).shape
    chunk = device.large_chunk_rows(q * len(params) * params.dtype.itemsize, n)

    def by_jacobian(jacobian: Array, step: Array) -> Array:
        second = _second_derivative(problem, params, step, data)
        return -axes.add(jnp.sum(second[:, :, None] * jacobian, (0, 1)), data.axis)

    def of_chunk(step: Array, part: Rows) -> Array:
        residuals = problem.matrix_free_residuals(params, part)
        _, pullback = jax.vjp(residuals.outputs, trees.varying_like(residuals.point, part))
        (score,) = pullback(-_second_derivative(problem, params, step, part))
        return score

    def by_chunks(step: Array) -> Array:
        return rows.total(functools.partial(of_chunk, step), data, chunk=chunk)

    if n > chunk or is_matrix_free:
        return by_chunks
    # XLA shares this J with the solver.
    return functools.partial(by_jacobian, problem.linear_residuals(params, data).jacobian.dense())


def _second_derivative(problem: Problem, params: Array, step: Array, part: Rows) -> Array:
    """Returns that of the residuals along the step, (n, q), or 0 where there is none."""
    residuals = problem.matrix_free_residuals(params, part)
    step = step[: len(residuals.point)]

    def first_derivative(point: Array) -> Array:
        return jax.jvp(residuals.outputs, [point], [step])[1]

    _, second = jax.jvp(first_derivative, [residuals.point], [step])
    return jnp.where(jnp.isfinite(second), second, 0)
