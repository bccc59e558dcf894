"""How a minimum moves with its problem, by the implicit function theorem.

At the minimum the gradient g is 0 and stays 0, so for the full Hessian G the parameters move by

    d params = -G^-1 dg,

where dg is the gradient's change at fixed parameters. Conjugate gradients solve that from products
with G. The Gauss-Newton H, which the solver can invert, is their preconditioner.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jbrnn.core import axes, trees
from jbrnn.core.status import Status
from jbrnn.lm import bounds
from jbrnn.lm.linearization import Linearization
from jbrnn.lm.problem import Problem
from jbrnn.lm.solvers import Solver
from jbrnn.runtime.precision import full_precision

_MOST_ITERATIONS = 2000


@jax.custom_jvp
def minimum(problem: Problem, solver: Solver, params: Array, status: Array) -> Array:
    """Returns the parameters at a minimum, as a function of the problem.

    If the steps ran out short of a minimum, as `status` may say, their derivatives are NaN.
    """
    return params


@minimum.defjvp
@full_precision
def _minimum_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    problem, solver, _, status = primals
    point = minimum(*primals)
    constant_problem = lax.stop_gradient(problem)
    solver = lax.stop_gradient(solver.replace(mixed_precision=False))
    linearization = solver.linearize(constant_problem, lax.stop_gradient(point))
    is_active = bounds.active(constant_problem, linearization.params, linearization.gradient)
    if is_active is None:
        is_active = jnp.zeros_like(linearization.params, bool)
    axis = problem.split_axis
    # One solve cannot mix the shards' values with common ones, so every shard has its own copy.
    linearization, is_active, params = trees.varying_like(
        (linearization, is_active, point), problem
    )
    inverse_times = _preconditioner(solver, linearization, is_active)

    def precondition(vector: Array) -> Array:
        """Shards must agree to the bit to leave the loop together, which their GPUs may not."""
        return trees.varying_like(axes.first(inverse_times(vector), axis), params)

    def gradient_at(problem: Problem, params: Array) -> Array:
        return trees.varying_like(_gradient(problem, params), params)

    _, gradient_change = jax.jvp(lambda at: gradient_at(at, params), (problem,), tangents[:1])
    _, hessian_times = jax.linearize(functools.partial(gradient_at, problem), params)
    diagonal = linearization.diagonal()

    def among_free_parameters(vector: Array) -> Array:
        product = hessian_times(bounds.without_active(is_active, vector))
        return jnp.where(is_active, (diagonal + 1) * vector, product)

    rhs = bounds.without_active(is_active, gradient_change)
    solve = functools.partial(_by_conjugate_gradients, precondition)
    change = lax.custom_linear_solve(among_free_parameters, rhs, solve, symmetric=True)

    gradient = bounds.without_active(is_active, linearization.gradient)
    decrement = gradient @ precondition(gradient)
    is_level = decrement <= jnp.finfo(point.dtype).eps ** 0.5 * abs(linearization.objective)
    has_run_out = (status == Status.RUNNING) | (status == Status.EPOCH_LIMIT)
    sign = jnp.where(has_run_out & ~is_level, jnp.nan, -1).astype(point.dtype)
    return point, axes.common(sign * bounds.without_active(is_active, change), axis)


def _preconditioner(
    solver: Solver, linearization: Linearization, is_active: Array
) -> Callable[[Array], Array]:
    """Returns products with about H^-1. A border's parameters have their diagonal alone."""
    m = linearization.scores.shape[1]
    diagonal = linearization.diagonal()
    rounding = jnp.finfo(diagonal.dtype).eps * jnp.where(diagonal > 0, diagonal, diagonal.mean())
    precision = jnp.where(linearization.precision > 0, linearization.precision, rounding)
    precision = jnp.where(is_active, diagonal + 1, precision)
    inverse_times = solver.preconditioner(linearization, precision[:m])

    def precondition(vector: Array) -> Array:
        return jnp.concatenate([inverse_times(vector[:m]), vector[m:] / diagonal[m:]])

    return precondition


def _by_conjugate_gradients(
    precondition: Callable[[Array], Array], times: Callable[[Array], Array], rhs: Array
) -> Array:
    tolerance = float(jnp.finfo(rhs.dtype).eps) ** 0.75
    iterations = min(10 * len(rhs), _MOST_ITERATIONS)
    solution, _ = cg(times, rhs, M=precondition, tol=tolerance, maxiter=iterations)
    # Conjugate gradients answer a NaN with their start, which is 0.
    return jnp.where(jnp.isfinite(rhs - times(solution)).all(), solution, jnp.nan)


def _gradient(problem: Problem, params: Array) -> Array:
    """Returns the objective's gradient."""
    of_sets = (_loss_gradient(row_set, params) for row_set in problem.row_sets)
    return sum(of_sets, problem.precision * params)


def _loss_gradient(problem: Problem, params: Array) -> Array:
    """Returns the loss's gradient for one set of rows, which each shard takes by itself."""
    shard = problem.replace(rows=problem.rows._replace(axis=None))
    gradient = jax.grad(lambda point: shard.loss(point).value)(trees.varying_like(params, shard))
    return axes.add(gradient, problem.rows.axis)
