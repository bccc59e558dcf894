"""Rows far from the training rows.

In the automatic model, a trend extends for one whole training range on either side, and is level
from there on, so that a mistyped cell cannot give an absurd prediction. The trend may well go on,
however. So the interval widens by what the rest of the way would add at the input's usual slope.
"""

import dataclasses
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import numerics
from jbrnn.core.warping import Logged
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.networks import fixed
from jbrnn.posterior import members
from jbrnn.posterior.model import Model

P = TypeVar("P", bound=Predictive)

_MARGIN = 1 / 20  # Of the training range, by which a row may exceed it without being marked.


def training_range(member: Model) -> tuple[Array, Array]:
    """Returns each input's least and greatest training value, in the user's units, (p,)."""
    assert member.input_range is not None
    center, half_width = member.input_range
    return member.x_scaling.invert(center - half_width), member.x_scaling.invert(
        center + half_width
    )


def marked(distribution: P, model: Model, x: Array) -> P:
    """Returns the distribution with the rows that lie outside the training rows' range."""
    if model.input_range is None:
        return distribution
    low, high = training_range(members.first(model))
    x = x.reshape(len(x), model.inputs)
    has_range = (high > low) & ~np.isin(np.arange(model.inputs), model.terms.codes)
    margin = _MARGIN * high - _MARGIN * low
    is_beyond = jnp.maximum(low[None] - x, x - high[None]) > margin[None]
    return dataclasses.replace(distribution, outside=jnp.any(is_beyond & has_range[None], axis=1))


def limited(member: Model, x: Array) -> Array:
    """Returns the rows, (n, p), with each input within a range of its training values.

    A fixed effect is a line because the user says so, and so has no limit. Nor has a code.
    """
    if member.calibration is None or member.input_range is None:
        return x
    low, high = training_range(member)
    width = high - low
    unlimited = [*fixed.columns_of(member.mean_function), *member.terms.codes]
    is_unlimited = np.isin(np.arange(member.inputs), unlimited)
    return jnp.where(is_unlimited[None], x, jnp.clip(x, (low - width)[None], (high + width)[None]))


def variance(member: Model, x: Array, mean: Array) -> Array:
    """Returns what the automatic model's variances gain at rows that have this mean, (n, q)."""
    if member.input_range is None:
        return jnp.zeros_like(mean)
    assert member.relevance is not None
    assert member.offset is not None
    slopes = numerics.safe_divide(member.relevance, member.x_scaling.scale)
    excess = (x - limited(member, x)) * slopes[None]
    added = jnp.minimum(jnp.sum(excess**2, axis=1, keepdims=True), jnp.finfo(x.dtype).max ** 0.5)
    # Where the variance moves the prediction, it only has to cover the way back to y's centre.
    enough = jnp.minimum(added, 1 + (mean - member.offset[None]) ** 2)
    if not member.likelihood.has_additive_noise:
        return enough
    if isinstance(member.y_scaling, Logged):
        return jnp.where(member.y_scaling.ceiling.reshape(1, -1) > 0, enough, added)
    return jnp.broadcast_to(added, mean.shape)
