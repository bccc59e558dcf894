"""How a minimum moves with its problem, by the implicit function theorem.

At the minimum the gradient is 0 and stays 0, so the parameters move by minus the inverse of the
full Hessian times the gradient's own change. Conjugate gradients solve that from products with
the Hessian, and the Gauss-Newton H, which the solver can invert, is their preconditioner.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jbrnn.core import axes, device, trees
from jbrnn.core.linalg import full_precision
from jbrnn.core.status import Status
from jbrnn.lm import bounds
from jbrnn.lm.problem import Problem
from jbrnn.lm.solvers import Solver


@jax.custom_jvp
def minimum(problem: Problem, solver: Solver, params: Array, status: Array) -> Array:
    """Returns the parameters at a minimum, as a function of the problem.

    If the steps ran out short of a minimum, as `status` may say, their derivatives are NaN.
    """
    return params


@minimum.defjvp
@full_precision
def _minimum_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    (problem, solver, _, status), point = primals, minimum(*primals)
    axis = problem._axis

    def gradient(problem: Problem, params: Array) -> Array:
        return sum((_gradient(own, params) for own in problem._sets), problem.precision * params)

    def precondition(vector: Array) -> Array:
        return jnp.concatenate([inverse(vector[:m]), vector[m:] / diagonal[m:]])

    def solve(times: Callable[[Array], Array], vector: Array) -> Array:
        tolerance = float(jnp.finfo(vector.dtype).eps) ** 0.75
        solution, _ = cg(times, vector, M=precondition, tol=tolerance, maxiter=min(10 * m, 2000))
        # Conjugate gradients answer a NaN with their start, which is 0.
        return jnp.where(jnp.isfinite(vector - times(solution)).all(), solution, jnp.nan)

    fixed, solver, at = lax.stop_gradient((problem, solver.replace(mixed_precision=False), point))
    linearization = solver.linearize(fixed, at)
    m, diagonal = linearization._scores.shape[1], linearization.diagonal()
    least = jnp.finfo(at.dtype).eps * jnp.where(diagonal > 0, diagonal, diagonal.mean())
    precision = jnp.where(linearization.precision > 0, linearization.precision, least)
    held = bounds.held(fixed, at, linearization.gradient)
    held = jnp.zeros_like(at, bool) if held is None else held  # Those do not move.
    inverse = solver._preconditioner(linearization, jnp.where(held, diagonal + 1, precision)[:m])
    params = axes.varying_like(point, problem, axis)
    push = jax.jvp(lambda problem: gradient(problem, params), (problem,), tangents[:1])[1]
    whole = jax.linearize(lambda params: gradient(problem, params), params)[1]

    def hessian(vector: Array) -> Array:
        return jnp.where(held, (diagonal + 1) * vector, whole(jnp.where(held, 0, vector)))

    push = jnp.where(held, 0, push)
    if axis is None:
        moved = lax.custom_linear_solve(hessian, push, solve, symmetric=True)
    else:  # That cannot mix shards' values with common ones.
        remedy = "Differentiate a fit whose rows are not split."
        device.require_memory(3 * m**2 * at.dtype.itemsize, "This derivative", remedy)
        units = trees.varying_like(jnp.eye(len(params), dtype=params.dtype), params)
        moved = jnp.linalg.solve(lax.map(hessian, units), push)
    slope = jnp.where(held, 0, linearization.gradient)
    decrement = slope @ precondition(slope)
    is_level = decrement <= jnp.finfo(at.dtype).eps ** 0.5 * abs(linearization.objective)
    has_run_out = (status == Status.RUNNING) | (status == Status.EPOCH_LIMIT)
    sign = jnp.where(has_run_out & ~is_level, jnp.nan, -1).astype(at.dtype)
    return point, sign * jnp.where(held, 0, moved)


def _gradient(problem: Problem, params: Array) -> Array:
    """The loss's, for one set of rows."""
    shard = problem.replace(rows=problem.rows._replace(axis=None))
    own = jax.grad(lambda params: shard.loss(params).value)
    return axes.add(own(trees.varying_like(params, shard)), problem.rows.axis)
