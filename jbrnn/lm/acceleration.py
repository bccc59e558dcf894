"""Geodesic acceleration (Transtrum and Sethna, 2012): a step that bends with a curved valley."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import axes, checks, device, rows, trees
from jbrnn.core.parts import TracedPart
from jbrnn.core.rows import Rows
from jbrnn.lm import dual, primal
from jbrnn.lm.linearization import Linearization
from jbrnn.lm.problem import Problem
from jbrnn.lm.solvers import Iterative, Solver


class Geodesic(TracedPart):
    """Adds half of the solution for the residuals' second derivative along the step.

    Attributes:
        limit: A step is rejected where that solution's length is over this share of its own.
    """

    limit: Array | float = 0.75

    def _check(self) -> None:
        checks.within("limit", self.limit, 0, ends=False)


def shared(linearization: Linearization) -> Linearization:
    """Such that a step and its correction share one factorization."""
    if not isinstance(curvature := linearization._curvature, primal.Curvature | dual.Curvature):
        return linearization
    return dataclasses.replace(linearization, _curvature=dataclasses.replace(curvature, again=True))


def along(
    problem: Problem, solver: Solver, linearization: Linearization
) -> Callable[[Array], Linearization]:
    """From a step to the linearization that has the second derivative along it as its residuals."""
    params, curvature = linearization.params, linearization._curvature
    border = linearization._border and (linearization._border[0], 0 * linearization._border[1])
    unpenalized = dataclasses.replace(linearization, params=0 * params, _border=border)

    def in_dual(step: Array) -> Linearization:
        assert isinstance(curvature, dual.Curvature)
        each = (_second(own, params, step, rows.gather(own.rows)).ravel() for own in problem._sets)
        first = -jnp.concatenate(list(each)).reshape(curvature.sides.shape[1:])
        changed = dataclasses.replace(curvature, sides=curvature.sides.at[0].set(first))
        return dataclasses.replace(unpenalized, _curvature=changed)

    if isinstance(curvature, dual.Curvature):
        return in_dual
    scores = [_score(own, params, isinstance(solver, Iterative)) for own in problem._sets]

    def in_primal(step: Array) -> Linearization:
        first = jnp.stack([score(step) for score in scores]).sum(axis=0)
        return dataclasses.replace(unpenalized, _scores=linearization._scores.at[0].set(first))

    return in_primal


def _score(problem: Problem, params: Array, matrix_free: bool) -> Callable[[Array], Array]:
    """From a step to minus J' times the second derivative, for one set of rows."""
    data = problem.rows
    n, q = jax.eval_shape(lambda: problem._local(params, data).sides).shape[:2]
    chunk = device.large_chunk_rows(q * len(params) * params.dtype.itemsize, n)
    if n <= chunk and not matrix_free:  # XLA shares this J with the solver.
        dense = problem._linear(params, data).jacobian.dense()
        return lambda step: (
            -axes.add(
                jnp.sum(_second(problem, params, step, data)[:, :, None] * dense, (0, 1)), data.axis
            )
        )

    def term(step: Array, part: Rows) -> Array:
        local = problem._local(params, part)
        pull = jax.vjp(local.outputs, trees.varying_like(local.point, part))[1]
        return pull(-_second(problem, params, step, part))[0]

    return lambda step: rows.total(lambda part: term(step, part), data, chunk=chunk)


def _second(problem: Problem, params: Array, step: Array, part: Rows) -> Array:
    point, outputs, *_ = problem._local(params, part)
    step = step[: len(point)]
    second = jax.jvp(lambda at: jax.jvp(outputs, [at], [step])[1], [point], [step])[1]
    return jnp.where(jnp.isfinite(second), second, 0)  # A residual without one does not bend.
