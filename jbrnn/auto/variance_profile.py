"""How the automatic model's errors vary from row to row, so that intervals hold for each kind.

The fit has one noise variance N for all rows. Afterwards a row's variance is multiplied by
exp(g(x)), where g is a sum of smooth steps in the inputs and in the prediction. It is fitted to the
errors e of rows left out, at which the function has the variance v:

    e ~ normal(0, (v + N) exp(g(x)))

The factor applies to v too, since a kernel takes noise that varies for a rough function. Forward
selection by score tests admits a step only where chance cannot explain it, and Fisher's scoring
moves one height at a time. So g is 0 for uniform noise, and it is bounded far from the data.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.auto.terms import SMOOTH
from jbrnn.core import scaling, trees
from jbrnn.core.rows import Rows
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods.sites import Marginals
from jbrnn.posterior.calibration import VarianceProfile

_MOST_INPUTS = 1024
_MOST_MOVES = 60
_WORTH_A_MOVE = 0.1  # The score test's statistic, for a step that has been admitted.
_LARGEST_SQUARE = 9.0  # Of a standardised error. One outlier must not pass for a noisy group.
_LEAST_SPREAD = 0.25  # Of the predictions, as a fraction of their errors' deviation.
_PRIOR_PRECISION = 1 / 9  # Of a step's height.


class _Search(NamedTuple):
    heights: Array
    moves: Array
    goes_on: Array


def fit(
    terms: Terms, left_out: Marginals, data: Rows, noise: Array, *, is_held: Array
) -> VarianceProfile:
    """Returns the profile of some scaled rows.

    Args:
        terms: The automatic model's.
        left_out: The function's mean and variance at each row without that row, (n, q).
        data: The rows, with NaN in any empty cells of y.
        noise: The calibrated noise's variances, (n, q) or one row for all.
        is_held: Whether the variances are to stay as they are.
    """
    mean, variance = left_out
    chosen = _columns(terms, data.x.shape[1])
    is_seen = ~jnp.isnan(data.y) & (data.weights > 0)[:, None]
    zeros = jnp.zeros_like(mean[0])
    # Where no input tells rows apart, a left-out prediction varies only with the row's own error.
    means = scaling.standard(mean, data.weights)
    errors = scaling.standard(jnp.where(is_seen, data.y - mean, 0), data.weights)
    means = means._replace(scale=jnp.maximum(means.scale, _LEAST_SPREAD * errors.scale))
    profile = VarianceProfile(
        inputs=scaling.standard(data.x[:, np.array(chosen, int)], data.weights),
        means=means,
        heights=zeros,
        constant=zeros,
        known=jnp.where(is_seen, variance, 0).max(axis=0),
        columns=chosen,
    )
    # An error is one observation, however much its row weighs in the fit.
    weights = jnp.where(is_seen, jnp.minimum(data.weights, 1)[:, None], 0)
    squares = jnp.where(is_seen, (data.y - mean) ** 2 / (variance + noise), 0)
    heights, constant = jax.vmap(_selected, (0, 1, 1, None))(
        profile.steps(data.x, mean), squares, weights, is_held
    )
    return dataclasses.replace(profile, heights=heights, constant=constant)


def _columns(terms: Terms, inputs: int) -> tuple[int, ...]:
    """Returns all columns but codes, or of a wide table those of the smooth term, if it has few."""
    if inputs <= _MOST_INPUTS:
        return tuple(j for j in range(inputs) if j not in terms.codes)
    smooth = dict(zip(terms.names, terms.kernels, strict=True)).get(SMOOTH)
    if smooth is None or smooth.columns is None or len(smooth.columns) > _MOST_INPUTS:
        return ()
    return smooth.columns


def _selected(steps: Array, squares: Array, weights: Array, is_held: Array) -> tuple[Array, Array]:
    """Returns one output's heights and constant, from its standardised squared errors, (n,)."""
    count = weights.sum()
    centers = weights @ steps / count
    steps -= centers[None]
    precision = weights @ steps**2 / 2 + _PRIOR_PRECISION
    threshold = 2 * math.log(steps.shape[1]) + 2

    def mean(values: Array) -> Array:
        return jnp.maximum(weights @ values / count, jnp.finfo(values.dtype).tiny)

    def move(now: _Search) -> _Search:
        ratios = squares * jnp.exp(-steps @ now.heights)
        ratios = jnp.minimum(ratios / mean(ratios), _LARGEST_SQUARE)
        excess = ratios / mean(ratios) - 1
        score = (weights * excess) @ steps / 2 - _PRIOR_PRECISION * now.heights
        # Errors with long tails tell less of their variance than normal ones do.
        dispersion = jnp.maximum(mean(excess**2) / 2, 1)
        needed = jnp.where(now.heights == 0, threshold, _WORTH_A_MOVE)
        surplus = score**2 / (precision * dispersion) - needed
        best = jax.lax.argmax(surplus, 0, jnp.int32)
        goes_on = surplus[best] > 0
        change = jnp.where(goes_on, jnp.clip(score[best] / precision[best], -1, 1), 0)
        return _Search(now.heights.at[best].add(change), now.moves + 1, goes_on)

    first = _Search(jnp.zeros_like(centers), jnp.zeros((), jnp.int32), ~is_held)
    heights = trees.loop(lambda now: now.goes_on & (now.moves < _MOST_MOVES), move, first).heights
    # The standardised squares keep their mean, and so the margin that the calibration has left.
    level = mean(squares * jnp.exp(-steps @ heights)) / mean(squares)
    return heights, jnp.log(level) - centers @ heights
