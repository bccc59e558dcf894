"""How the fitted weights move with the data, by the implicit function theorem.

At the optimum F's gradient is 0 and stays 0, so the weights move by minus the inverse of F's
full Hessian times the gradient's own change. Conjugate gradients solve that from products with
the Hessian, and the Gauss-Newton H, which either form can invert, is their preconditioner.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jbrnn.brnn.problem import Problem
from jbrnn.brnn.recipe import Iterate, Point
from jbrnn.core import axes, trees
from jbrnn.core.linalg import full_precision
from jbrnn.core.rows import Rows


def tracking(problem: Problem, last: Iterate) -> Iterate:
    """The iterate, with a result that has derivatives in the problem's data."""
    return last._replace(point=_optimum(problem, last.result), kept=None)


@jax.custom_jvp
def _optimum(problem: Problem, point: Point) -> Point:
    """The point itself, as a function of the problem's data with alpha and beta held fixed."""
    return point


@_optimum.defjvp
@full_precision
def _moves(primals: tuple[Problem, Point], tangents: tuple[Problem, Point]) -> tuple[Point, Point]:
    problem, point = primals[0], _optimum(*primals)
    theta, alpha, noise, pull = point
    precision, m = problem.spec.prior.precision(alpha) + pull, len(theta)

    def gradient(free: Array, data: Rows) -> Array:
        def loss(free: Array) -> Array:
            shard = data._replace(axis=None)
            return problem.spec.misfit(free[:m], noise._replace(cuts=free[m:]), shard).loss

        by_rows = axes.add(jax.grad(loss)(trees.varying_like(free, data)), data.axis)
        return by_rows.at[:m].add(precision * free[:m])

    def precondition(vector: Array) -> Array:
        by_cuts = vector[m:] / jnp.diagonal(curvature.cuts.information)
        return jnp.concatenate([covariance.times(vector[:m]), by_cuts])

    def solve(times: Callable[[Array], Array], vector: Array) -> Array:
        tolerance = float(jnp.finfo(theta.dtype).eps) ** 0.75
        return cg(times, vector, M=precondition, tol=tolerance, maxiter=min(10 * m, 2000))[0]

    curvature = lax.stop_gradient(problem.exact()).curvature(*lax.stop_gradient((theta, noise)))
    covariance = curvature.posterior(lax.stop_gradient(precision)).covariance
    free = axes.varying_like(jnp.concatenate([theta, noise.cuts]), problem.data, problem.data.axis)
    push = jax.jvp(lambda data: gradient(free, data), (problem.data,), (tangents[0].data,))[1]
    hessian = jax.linearize(lambda free: gradient(free, problem.data), free)[1]
    if problem.data.axis is None:
        move = -lax.custom_linear_solve(hessian, push, solve, symmetric=True)
    else:  # That cannot mix shards' values with common ones. Split rows are primal, so m x m fits.
        units = trees.varying_like(jnp.eye(len(free), dtype=free.dtype), free)
        move = -jnp.linalg.solve(lax.map(hessian, units), push)
    still = jax.tree.map(jnp.zeros_like, point)
    return point, still._replace(theta=move[:m], noise=still.noise._replace(cuts=move[m:]))
