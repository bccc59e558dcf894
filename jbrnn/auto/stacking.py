"""How much of the automatic model's prediction is its second member's.

Each held-out row is predicted from all other rows, by both members. The weight w of the mean
(1 - w) first + w second is the one whose gain over the first member, less a margin and a small
price, is largest. So it is 0 unless those rows show a gain. The margin is half a standard error of
the gain, and more on a small table, where the second member is more often the worse one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.auto import calibrating
from jbrnn.core import cells, rows
from jbrnn.core.rows import Rows
from jbrnn.inference.training import Training
from jbrnn.latent import checked_rows
from jbrnn.likelihoods.sites import Marginals
from jbrnn.posterior.model import Model, SecondMember

_ONE_IN = 5  # At most one row in so many is held out.
_LEAST_GAIN = 0.003  # The fraction of the loss that is worth predicting twice.
_ROWS_FOR_ONE_ERROR = 200  # With so many held-out rows, the margin is one standard error.
_LEAST_NARROWING = 0.5
_WEIGHTS = np.linspace(0, 1, 21)


class HeldOut(NamedTuple):
    """The held-out rows, and each member's outputs there, from all other rows."""

    data: Rows
    first: Marginals
    second: Marginals


def held_out(weights: Array) -> Array:
    """Returns which rows are held out, (n,). The exact mean checks all of them."""
    n = len(weights)
    every = -(-_ONE_IN * checked_rows.count(n) // n)
    return checked_rows.among(weights > 0, every)


def sample(data: Rows, first: Marginals, second: Marginals) -> HeldOut:
    """Returns the held-out ones of all rows, and perhaps some of weight 0."""
    weights = jnp.where(held_out(data.weights), data.weights, 0)
    all_rows = data._replace(x=(data.x, first, second), weights=weights)
    chosen = rows.sample(all_rows, checked_rows.count(len(weights)))
    x, first, second = chosen.x
    return HeldOut(chosen._replace(x=x), first, second)


def weighed(training: Training, first: Model, second: Model, held: HeldOut) -> SecondMember:
    """Returns the second member with its weight."""
    data = held.data
    first_means = _means(training, first, held.first)
    second_means = _means(training, second, held.second)

    def losses(weight: Array) -> Array:
        # With a weight of 0, a second member that has failed plays no part.
        change = jnp.where(weight > 0, weight * (second_means - first_means), 0)
        return rows.mask(_losses(training, first, first_means + change, data), data.weights)

    weights = jnp.asarray(_WEIGHTS, data.weights.dtype)
    by_weight = jax.vmap(losses)(weights)
    gains = by_weight[:1] - by_weight
    mean_gains = gains.sum(axis=1, keepdims=True) / data.weights.sum()
    errors = jnp.linalg.norm(gains - mean_gains * data.weights[None], axis=1)
    held_rows = jnp.sign(data.weights).sum()
    margins = errors * jnp.maximum(jnp.sqrt(_ROWS_FOR_ONE_ERROR / held_rows), 1 / 2)
    price = _LEAST_GAIN * weights * by_weight[0].sum()
    lower_bounds = jnp.nan_to_num(gains.sum(axis=1) - margins - price, nan=-jnp.inf)
    best = lower_bounds.argmax()

    mean_losses = jnp.stack([by_weight[0], by_weight[-1], by_weight[best]]).sum(axis=1)
    mean_losses /= data.weights.sum()
    if training.likelihood.has_normal_noise:
        mean_losses = jnp.sqrt(mean_losses / training.outputs)
    return SecondMember(
        model=second,
        weight=weights[best],
        narrowing=_narrowing(training, held, weights[best]),
        held_out_errors=mean_losses,
    )


def _narrowing(training: Training, held: HeldOut, weight: Array) -> Array:
    """Returns the squared error of the pooled mean, over the pooled squared errors."""
    if not training.likelihood.has_additive_noise:
        return jnp.ones_like(weight)
    data = held.data
    first, second = (
        rows.mask(cells.filled(data.y - member.mean), data.weights)
        for member in (held.first, held.second)
    )
    of_pooled = rows.sums(((1 - weight) * first + weight * second) ** 2, data.weights)
    pooled = rows.sums((1 - weight) * first**2 + weight * second**2, data.weights)
    ratio = jnp.where(pooled > 0, of_pooled / pooled, 1).mean()
    return jnp.maximum(ratio, _LEAST_NARROWING)


def _means(training: Training, member: Model, left_out: Marginals) -> Array:
    """Returns the outputs that stand for these marginals in a loss."""
    if training.likelihood.is_separable:
        return member.sharpness * calibrating.moderated(left_out)
    return left_out.mean


def _losses(training: Training, first: Model, f: Array, data: Rows) -> Array:
    """Returns each row's weighted loss. With normal noise, that is the squared error in y itself.

    Several outputs are each measured in their own standard deviation.
    """
    likelihood = training.likelihood
    if likelihood.is_separable:
        return likelihood.loss_by_row(f, data, first.noise)
    if not likelihood.has_normal_noise:
        without_gaps = data._replace(y=jnp.where(jnp.isnan(data.y), f, data.y))
        return likelihood.loss_by_row(f, without_gaps, first.noise)
    units = training.y_scaling
    y = units.invert(data.y)
    errors = cells.filled(units.invert(f) - y)
    if training.outputs > 1:
        errors /= cells.by_column(_deviation, data._replace(y=y))[None]
    return data.weights * jnp.sum(errors**2, axis=1)


def _deviation(column: Rows) -> Array:
    _, variance = rows.moments(column.y, column.weights)
    return jnp.where(variance > 0, jnp.sqrt(variance), 1)
