"""The covariance of a least-squares estimate, by the sandwich formula.

Each array of residuals is a set s with a variance of its own, since exact constraints beside noisy
measurements say nothing of their noise. With H = J'J, the n_s residuals r_s and their rows J_s,

    gamma_s    = tr(J_s H^-1 J_s')
    v_s        = |r_s|^2 / (n_s - gamma_s)
    covariance = H^-1 (sum_s v_s J_s' J_s) H^-1

For one set that is v H^-1, as in SciPy's `curve_fit`. A robust loss brings Huber's correction.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn import lm
from jbrnn.core import axes
from jbrnn.lm import bounds
from jbrnn.lsq.problem import Sum, Term

# A set with fewer degrees of freedom than this cannot show a variance, and takes the pooled one.
_FEWEST = 3


def covariance(problem: Sum, solver: lm.Solver, params: Array) -> Array:
    """Returns the covariance, (m, m), of a minimum with more residuals than parameters."""
    is_free = jnp.ones_like(params)
    if problem.bounds is not None:
        is_free = (problem.bounds[0] < problem.bounds[1]).astype(params.dtype)
    root, rounding = _inverse_root(problem, solver, params, is_free)
    terms = problem.row_sets
    moments = [term.moments(params) for term in terms]
    pooled_moments = jnp.concatenate(moments, axis=1).sum(axis=1)
    count = problem.size(params)
    pooled = _variance(pooled_moments, count, count - is_free.sum())
    if len(terms) == 1 and len(terms[0].array_sizes(params)) == 1:
        return pooled * root.T @ root
    parts = map(functools.partial(_scores_covariance, params, root, pooled), terms, moments)
    # R H R' is the identity, but for what no residual moves. That keeps the huge error of R'R.
    undetermined = (root * rounding[None]) @ root.T
    return root.T @ functools.reduce(jnp.add, parts, pooled * undetermined) @ root


def _inverse_root(
    problem: Sum, solver: lm.Solver, params: Array, is_free: Array
) -> tuple[Array, Array]:
    """Returns R and d, where R'R is the inverse of H + diag(d), and d covers H's rounding.

    A parameter that its bounds fix has a column of zeros.
    """
    solver = solver if isinstance(solver, lm.QR) else lm.Primal()
    linearization = solver.linearize(problem, params)
    limits = jnp.finfo(params.dtype)
    diagonal = lax.stop_gradient(linearization.diagonal())
    rounding = (16 * limits.eps) ** 2 * diagonal + float(limits.tiny) ** 0.5
    held = lax.stop_gradient(bounds.holding(is_free == 0, linearization))
    inverse = solver.invert(linearization, rounding + held).covariance
    return inverse.inverse_factor * is_free[None], rounding  # type: ignore[attr-defined]


def _scores_covariance(
    params: Array, root: Array, pooled: Array, term: Term, moments: Array
) -> Array:
    """Returns R (sum_s v_s J_s' J_s) R' for the sets of one function."""
    sizes = np.array(term.array_sizes(params))
    sets = np.repeat(np.arange(len(sizes)), sizes)
    counts = (sizes * axes.length(term.rows.weights, term.rows.axis)).astype(params.dtype)

    def leverages(jacobian: Array) -> Array:
        return jnp.sum((jacobian @ root.T) ** 2, axis=(0, 2))

    def by_set(values: Array) -> Array:
        return jax.ops.segment_sum(values, sets, len(sizes), indices_are_sorted=True)

    freedom = counts - by_set(term.over_jacobian(leverages, params))
    is_enough = freedom >= _FEWEST
    set_moments = jnp.where(is_enough[None], by_set(moments.T).T, 1)
    variances = _variance(set_moments, counts, jnp.maximum(freedom, _FEWEST))
    variances = jnp.where(is_enough, variances, pooled)[sets]

    def weighted(jacobian: Array) -> Array:
        whitened = jacobian @ root.T
        return jnp.einsum("nqa,q,nqb->ab", whitened, variances, whitened)

    return term.over_jacobian(weighted, params)


def _variance(moments: Array, count: Array | int, freedom: Array) -> Array:
    """Returns the residuals' variance, times Huber's correction, from sums of `losses.moments`."""
    weights, squares, slopes = moments
    return squares / freedom * count * weights / slopes**2
