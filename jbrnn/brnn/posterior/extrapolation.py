"""The automatic model far from its training rows.

A trend extends for one whole training range on either side, and is level from there on, so that a
mistyped cell cannot give an absurd prediction. The trend may well go on, however. So the interval
widens by what the rest of the way would add at the input's usual slope.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn.model import Model
from jbrnn.core.warping import Logged
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.networks import fixed


def training_range(member: Model) -> tuple[Array, Array]:
    """Returns each input's least and greatest training value, in the user's units, (p,)."""
    assert member._range is not None
    center, half = member._range
    return member.x_scaling.invert(center - half), member.x_scaling.invert(center + half)


def within_reach(member: Model, x: Array) -> Array:
    """Returns the rows, (n, p), with each input within a range of its training values.

    A fixed effect is a line because the user says so, and so has no limit. Nor has a code.
    """
    if not _is_limited(member):
        return x
    low, high = training_range(member)
    width = high - low
    assert member._process is not None
    unlimited = [*fixed.columns_of(member._network), *member._process.terms.codes]
    is_unlimited = np.isin(np.arange(len(low)), unlimited)
    return jnp.where(is_unlimited[None], x, jnp.clip(x, (low - width)[None], (high + width)[None]))


def variance(member: Model, x: Array, mean: Array) -> Array | None:
    """Returns what the outputs' variances gain at these rows, which have the `mean`, (n, q)."""
    if not _is_limited(member):
        return None
    assert member._process is not None
    assert member.relevance is not None
    scale = member.x_scaling.scale
    slopes = jnp.where(scale > 0, member.relevance / jnp.where(scale > 0, scale, 1), 0)
    excess = (x - within_reach(member, x)) * slopes[None]
    added = jnp.minimum(jnp.sum(excess**2, axis=1, keepdims=True), jnp.finfo(x.dtype).max ** 0.5)
    # Where the variance moves the prediction, it only has to cover the way back to y's centre.
    enough = jnp.minimum(added, 1 + (mean - member._process.offset[None]) ** 2)
    if not isinstance(member._likelihood, Continuous):
        return enough
    if isinstance(member.y_scaling, Logged):
        return jnp.where(member.y_scaling.ceiling.reshape(1, -1) > 0, enough, added)
    return jnp.broadcast_to(added, mean.shape)


def _is_limited(member: Model) -> bool:
    is_automatic = member._process is not None and member._process.terms.are_calibrated
    return is_automatic and member._range is not None
