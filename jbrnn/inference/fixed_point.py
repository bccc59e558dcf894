"""The derivatives of a fit with an exact latent term, by the implicit function theorem.

    u   All that the rounds move: the hyperparameters, the sites and the mean function's weights.
    D   The change that one more round would make to u, without any damping.

A fit ends where D(u, data) = 0, so u moves by

    du = -(dD / du)^-1 (dD / d data) d data.

D's part for the hyperparameters is the score times a constant matrix. So dD / du holds the exact
Hessian, and the average information only preconditions it. The matrix is then near -I, and a few
steps of conjugate residuals solve with it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jbrnn.core import trees
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.inference import plateau
from jbrnn.inference.factorized import Evaluation
from jbrnn.inference.reml import REML
from jbrnn.inference.state import Hyperparameters, Point
from jbrnn.inference.training import Training
from jbrnn.linalg import conjugate_residuals
from jbrnn.runtime.precision import full_precision

_MOST_STEPS = 300  # Of conjugate residuals. Only a network takes more than a few dozen.
_MOST_GAIN = 0.05  # In log evidence. A fit that one more step would raise by more has not ended.


class Problem(NamedTuple):
    """All that a fit's end depends on. A held fit keeps the `first` hyperparameters."""

    training: Training
    scheme: REML
    first: Hyperparameters


class End(NamedTuple):
    """The point at which a fit has stopped, and its evaluation."""

    point: Point
    evaluation: Evaluation


class _Unknowns(NamedTuple):
    """u"""

    params: Array
    values: Array
    beta: Array
    sites: PyTree


@jax.custom_jvp
def with_derivatives(problem: Problem, end: End, status: Array) -> End:
    """Returns the end as a function of the problem. Short of a maximum, its derivatives are NaN."""
    return end


@functools.partial(with_derivatives.defjvp, symbolic_zeros=True)
@full_precision
def _with_derivatives_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[End, End]:
    problem, stopped_at, status = primals
    end = with_derivatives(*primals)
    params, hyper = end.point
    flat, unravel = ravel_pytree(
        _Unknowns(params, hyper.latent.values, hyper.beta, hyper.latent.sites)
    )

    @jax.jit  # So that it is traced once, for both of its derivatives.
    def one_more_round(flat: Array, problem: Problem) -> tuple[tuple[Array, End], Array]:
        change, moved, gain = _round(problem, stopped_at.point, unravel(flat))
        return (ravel_pytree(change)[0], moved), gain

    (d_change, d_end), gain = _jvp_in_what_moves(
        functools.partial(one_more_round, flat), problem, tangents[0]
    )
    _, in_unknowns, _ = jax.linearize(lambda u: one_more_round(u, problem), flat, has_aux=True)

    # Under `shard_map`, `custom_linear_solve` needs all that it closes over to vary alike.
    tolerance = trees.varying_like(_tolerance(lax.stop_gradient(problem.training)), flat)
    solve = functools.partial(
        conjugate_residuals.solve,
        tolerance=tolerance,
        most_steps=min(_MOST_STEPS, 2 * len(flat) + 2),
    )
    d_flat = lax.custom_linear_solve(lambda v: in_unknowns(v)[0], d_change, solve, solve)
    has_ended = (status != Status.RUNNING) & (gain < _MOST_GAIN)
    has_ended &= problem.scheme.may_have_ended(hyper.latent)
    _, through_unknowns = in_unknowns(jnp.where(has_ended, -1, jnp.nan).astype(flat.dtype) * d_flat)
    return end, jax.tree.map(_sum_of_tangents, d_end, through_unknowns)


def _round(
    problem: Problem, stopped_at: Point, unknowns: _Unknowns
) -> tuple[_Unknowns, End, Array]:
    """Returns D, the fit at the unknowns, and the rise in log evidence that D promises."""
    training, scheme, first = problem
    params, values, beta, sites = unknowns
    latent = stopped_at.hyper.latent._replace(values=values, sites=sites)
    point = Point(params, Hyperparameters(first.alpha, beta, first.occam, latent))
    current = scheme.factorize(training, point.hyper)
    evaluation, _ = current.evaluate(
        point, is_early=jnp.zeros((), bool), is_last=jnp.ones((), bool)
    )

    next_values, next_beta, gain = scheme.parametrization.undamped_step(
        training, values, beta, evaluation.score
    )
    next_params = evaluation.params
    next_sites = None
    if sites is not None:
        next_params, next_beta, next_sites = current.next_likelihood(
            evaluation, point.hyper, next_beta
        )
    if training.mean.has_network:
        step, _ = current.approximate(point).newton_step()
        next_params = next_params.at[: len(step)].set(params[: len(step)] + step)
    held = first.latent.values, first.beta, jnp.zeros_like(gain)
    next_values, next_beta, gain = trees.where(
        training.is_held, held, (next_values, next_beta, gain)
    )
    if training.mean.has_network:  # MacKay's updates stop short of their fixed point.
        gain = jnp.where(training.is_held, gain, jnp.inf)

    following = _Unknowns(next_params, next_values, next_beta, next_sites)
    change = jax.tree.map(jnp.subtract, following, unknowns)
    return change, End(point, evaluation), gain


def _jvp_in_what_moves(function: Any, problem: Problem, tangent: Problem) -> tuple[PyTree, PyTree]:
    """Returns the change of a function's first result, and its second result.

    A derivative in y alone so costs no product of matrices.
    """
    leaves, structure = jax.tree.flatten(problem)
    tangents = dict(enumerate(jax.tree.leaves(tangent)))
    moving = {i: each for i, each in tangents.items() if not isinstance(each, SymbolicZero)}

    def of_moving(chosen: dict[int, Array]) -> PyTree:
        merged = [chosen.get(i, leaf) for i, leaf in enumerate(leaves)]
        return function(jax.tree.unflatten(structure, merged))

    _, change, second = jax.jvp(of_moving, [{i: leaves[i] for i in moving}], [moving], has_aux=True)
    return change, second


def _sum_of_tangents(a: Array, b: Array) -> Array:
    if a.dtype == jax.dtypes.float0:  # That of an integer.
        return a
    return a + b


def _tolerance(training: Training) -> Array:
    """Returns the solve's relative error, which is small beside the fit's own."""
    of_fit = jnp.asarray(plateau.tolerance_of(training.method.stopping), training.count.dtype)
    return jnp.clip(of_fit / 10, float(jnp.finfo(of_fit.dtype).eps) ** 0.6, 1e-4)
