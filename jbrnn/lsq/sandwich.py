"""The covariance of a least-squares estimate, by the sandwich formula.

Each array of residuals is a set s with a variance of its own, since exact constraints beside noisy
measurements say nothing of their noise. With H = J'J, the n_s residuals r_s and their rows J_s,

    gamma_s    = tr(J_s H^-1 J_s')
    v_s        = |r_s|^2 / (n_s - gamma_s)
    covariance = H^-1 (sum_s v_s J_s' J_s) H^-1

For one set that is v H^-1, as in SciPy's `curve_fit`. A robust loss brings Huber's correction.
Where the noise is given or learned, the residuals are over their deviations, and every v_s is 1.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import axes
from jbrnn.lsq import losses
from jbrnn.lsq.inverses import Inverse, Marginals
from jbrnn.lsq.problem import Sum
from jbrnn.lsq.term import Term

# A set with fewer degrees of freedom than this cannot show a variance, and takes the pooled one.
FEWEST = 3


class Sets(NamedTuple):
    """One function's arrays: which each of a row's q residuals is in, and each one's n_s."""

    of_residuals: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, term: Term, params: Array) -> "Sets":
        sizes = np.array(term.array_sizes(params))
        counts = sizes * axes.length(term.rows.weights, term.rows.axis)
        return cls(np.repeat(np.arange(len(sizes)), sizes), counts.astype(params.dtype))

    def totals(self, values: Array) -> Array:
        """Adds up values by residual, (q, ...), within each set."""
        count = len(self.counts)
        return jax.ops.segment_sum(values, self.of_residuals, count, indices_are_sorted=True)


def marginals(problem: Sum, inverse: Inverse, params: Array) -> Marginals:
    """Returns the variances of a minimum, which are infinite without a degree of freedom."""
    if problem.variances is not None:
        return inverse.marginals()
    terms = problem.row_sets
    moments = [_moments(term, params) for term in terms]
    count = problem.size(params)
    freedom = count - inverse.rank
    pooled_moments = jnp.concatenate(moments, axis=1).sum(axis=1)
    pooled = _variance(pooled_moments, count, jnp.maximum(freedom, 1))
    sets = [Sets.of(term, params) for term in terms]
    if sum(len(each.counts) for each in sets) == 1:
        result = jax.tree.map(lambda values: pooled * values, inverse.marginals())
    else:
        variances = map(functools.partial(_variances, pooled), sets, moments, inverse.leverages())
        result = inverse.sandwich(list(variances), pooled)
    return jax.tree.map(lambda values: jnp.where(freedom < 1, jnp.inf, values), result)


def _moments(term: Term, params: Array) -> Array:
    """Returns the sums of `losses.moments` over the rows, (3, q)."""
    return term.sums(lambda values: losses.moments(term.function.rho, values, term.scale), params)


def _variances(pooled: Array, sets: Sets, moments: Array, leverages: Array) -> Array:
    """Returns v_s for each of one function's q residuals."""
    freedom = sets.counts - sets.totals(leverages)
    is_enough = freedom >= FEWEST
    set_moments = jnp.where(is_enough[None], sets.totals(moments.T).T, 1)
    variances = _variance(set_moments, sets.counts, jnp.maximum(freedom, FEWEST))
    return jnp.where(is_enough, variances, pooled)[sets.of_residuals]


def _variance(moments: Array, count: np.ndarray | int, freedom: Array) -> Array:
    """Returns the residuals' variance, times Huber's correction, from sums of `losses.moments`."""
    weights, squares, slopes = moments
    return squares / freedom * count * weights / slopes**2
