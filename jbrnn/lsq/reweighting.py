"""Learns the variance of each array of residuals, by MacKay's update of the evidence.

For the n_s residuals r_s of a set, whose leverages add up to gamma_s,

    v_s = |r_s|^2 / (n_s - gamma_s).

The residuals here are over their deviations already, so that this gives the new v_s over the old.
Beside a robust loss, each square counts for at most 1.5^2 (Huber's second proposal, 1964).
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import numerics
from jbrnn.lsq.inverses import Inverse
from jbrnn.lsq.problem import Sum
from jbrnn.lsq.sandwich import FEWEST, Sets
from jbrnn.lsq.term import Term

_MOST_CHANGE = 10  # In one round, of a set's variance beside the others'.
# With fewer degrees of freedom a variance no longer falls, and with far fewer it no longer rises.
# So it is for a prior that allows nothing, and for the anchor of a graph.
_LEAST_TO_FALL = 0.05
_LEAST_TO_RISE = 0.001
_FIRST_SHARE = 0.01  # Of the curvature, that a set leaves to the others after the first round.
_MOST_BLUR = 1e-3  # Of the inverse, up to which a set that dominates may gain more weight.
_EXACT = 1e-3  # A set whose variance would fall by this much again counts as exact.
# The change, in standard errors, below which a variance has settled. It grows from the first to the
# last with the rounds, since rounding limits how well the leverages are known.
_FIRST_TOLERANCE = 1e-5
_LAST_TOLERANCE = 1e-2
_CLIP = 1.5
_TAILS = math.erfc(_CLIP / math.sqrt(2))
_DENSITY = math.exp(-(_CLIP**2) / 2) / math.sqrt(2 * math.pi)
_MEAN_CLIPPED_SQUARE = 1 - _TAILS - 2 * _CLIP * _DENSITY + _CLIP**2 * _TAILS  # Of a normal.


class Update(NamedTuple):
    """Each function's next variances.

    Attributes:
        has_settled: Whether those that it had need no change.
        is_held_back: Whether rounding keeps one from a value that the evidence clearly prefers.
    """

    variances: tuple[Array, ...]
    has_settled: Array
    is_held_back: Array


def update(problem: Sum, inverse: Inverse, params: Array, rounds: Array) -> Update:
    """Returns the update at a minimum, after so many earlier ones."""
    assert problem.variances is not None
    terms = problem.row_sets
    sets = [Sets.of(term, params) for term in terms]
    counts = np.concatenate([each.counts for each in sets])
    is_learned = np.concatenate([function.learned for function in problem.functions])
    variances = jnp.concatenate(problem.variances)
    squares = _by_set(sets, [_squares(term, params) for term in terms])
    freedom = jnp.maximum(counts - _by_set(sets, inverse.leverages()), 0)

    pooled = jnp.ones((), params.dtype)
    of_others = pooled
    if is_learned.all():
        pooled = _pooled(squares.sum(), freedom.sum(), 1)
        of_others = _pooled(_sums_of_the_others(squares), _sums_of_the_others(freedom), pooled)
    wanted = jnp.where(is_learned, _mackay_ratios(squares, freedom, counts, pooled), 1)

    curvatures = _curvatures(inverse, sets)
    ratios = jnp.clip(wanted, pooled / _MOST_CHANGE, pooled * _MOST_CHANGE)
    ratios = jnp.maximum(ratios, of_others * _least_ratios(inverse, curvatures, rounds))
    floors = _floors(curvatures, params, counts, variances)
    is_limited = (ratios > floors) & (wanted > _EXACT)
    ratios = jnp.where(is_learned, jnp.maximum(ratios, floors), 1)

    errors = jnp.sqrt(2 / jnp.maximum(freedom, _LEAST_TO_FALL))  # Of each variance's logarithm.
    tolerance = _FIRST_TOLERANCE * jnp.exp2(rounds.astype(params.dtype) / 5)
    tolerance = jnp.minimum(tolerance, _LAST_TOLERANCE)
    ends = np.cumsum([len(each.counts) for each in sets])
    return Update(
        variances=tuple(jnp.split(variances * ratios, ends[:-1])),
        has_settled=~jnp.any(abs(jnp.log(ratios)) > errors * tolerance),
        is_held_back=jnp.any(is_limited & (jnp.log(ratios / wanted) > errors)),
    )


def _mackay_ratios(squares: Array, freedom: Array, counts: np.ndarray, pooled: Array) -> Array:
    """Returns each new variance over the old. A set that cannot show its own takes `pooled`."""
    ratios = numerics.safe_divide(squares, freedom)
    least_freedom = jnp.where(ratios < pooled, _LEAST_TO_FALL, _LEAST_TO_RISE)
    return jnp.where((freedom > least_freedom) & (counts > FEWEST), ratios, pooled)


def _floors(curvatures: Array, params: Array, counts: np.ndarray, variances: Array) -> Array:
    """Returns the ratios that would take each variance to the rounding of its fitted values."""
    limits = jnp.finfo(params.dtype)
    rounding = float(limits.eps) ** 1.5 * (curvatures @ params**2) / np.maximum(counts, 1)
    return rounding + float(limits.tiny) ** 0.5 / variances


def _pooled(squares: Array, freedom: Array, otherwise: Array | float) -> Array:
    return jnp.where(freedom > _LEAST_TO_FALL, numerics.safe_divide(squares, freedom), otherwise)


def _sums_of_the_others(by_set: Array) -> Array:
    """Returns each set's sum over the others, which a difference from the total would round off."""
    return (1 - jnp.eye(len(by_set), dtype=by_set.dtype)) @ by_set


def _by_set(sets: list[Sets], by_residual: list[Array]) -> Array:
    return jnp.concatenate([each.totals(a) for each, a in zip(sets, by_residual, strict=True)])


def _squares(term: Term, params: Array) -> Array:
    if term.function.rho is None:
        return term.sums(jnp.square, params)
    return term.sums(lambda r: jnp.minimum(r**2, _CLIP**2) / _MEAN_CLIPPED_SQUARE, params)


def _curvatures(inverse: Inverse, sets: list[Sets]) -> Array:
    """Returns the diagonal of each set's J_s' J_s, (sets, m)."""
    return jnp.stack(
        [
            inverse.column_squares(number, jnp.asarray(each.of_residuals == array))
            for number, each in enumerate(sets)
            for array in range(len(each.counts))
        ]
    )


def _least_ratios(inverse: Inverse, curvatures: Array, rounds: Array) -> Array:
    """Returns how far each variance may fall beside the others, before rounding loses those.

    That takes a set that dominates the curvature, as exact constraints do, and an inverse that has
    begun to blur. After the first round no set dominates much, whatever its units were.
    """
    shares = _shares_of_the_others(curvatures)
    by_share = float(jnp.finfo(shares.dtype).eps) ** 0.5 / shares
    by_blur = jnp.minimum(jnp.sqrt(inverse.resolution().blur / _MOST_BLUR), 1)
    return jnp.where(rounds == 0, _FIRST_SHARE / shares, jnp.minimum(by_share, by_blur))


def _shares_of_the_others(curvatures: Array) -> Array:
    """Returns the other sets' mean share of the curvature, where they move the same parameters."""
    others = _sums_of_the_others(curvatures)
    is_common = (curvatures > 0) & (others > 0)
    shares = jnp.where(is_common, numerics.safe_divide(others, others + curvatures), 0)
    common = is_common.sum(axis=1, dtype=shares.dtype)
    return jnp.where(common > 0, numerics.safe_divide(shares.sum(axis=1), common), jnp.inf)
