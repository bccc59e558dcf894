"""Predictions for rows that lack some inputs. What is not known of an input widens the interval."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.model import Model
from jbrnn.brnn.posterior import prediction
from jbrnn.brnn.posterior.distributions import Predictive
from jbrnn.brnn.posterior.prediction import Outputs
from jbrnn.core import compiling, linalg


class Lacking(NamedTuple):
    """Rows, (n, p), with means in place of what they lack, and masks like them or None.

    Attributes:
        x: The rows.
        categories: The indicators of unknown categories. The means lie between the categories,
            where the model has seen no row, so these are averaged over the draws.
        gaps: The cells that have been filled in, with any indicators that mark them.
    """

    x: Any
    categories: Any
    gaps: Any


class Draws(NamedTuple):
    """Rows, (count, p), whose columns have the training rows' distributions, for each mask."""

    categories: Any
    gaps: Any


@compiling.program()
def predictive(model: Model, rows: Lacking, draws: Draws, noise: Array | None) -> Predictive:
    """Returns the distribution of y, whose outputs have the two moments of those over the draws."""

    def outputs(member: Model, part: Lacking) -> Outputs:
        if part.categories is None:
            f = prediction.outputs_at(member, part.x)
        else:
            f = _over_categories(member, part.x, part.categories, draws.categories)
        return f if part.gaps is None else _widened(member, f, part.x, part.gaps, draws.gaps)

    return prediction.marked(prediction.combine(model, outputs, rows, noise), model, rows.x)


def _over_categories(member: Model, x: Array, is_unknown: Array, draws: Array) -> Outputs:
    def at(draw: Array) -> Outputs:
        return prediction.outputs_at(member, jnp.where(is_unknown, draw[None], x))

    each = jax.lax.map(at, draws)
    apart = each.mean - each.mean.mean(axis=0, keepdims=True)
    each = each._replace(covariance=each.covariance + apart[..., None] * apart[..., None, :])
    return jax.tree.map(lambda values: values.mean(axis=0), each)


def _widened(member: Model, f: Outputs, x: Array, is_gap: Array, draws: Array) -> Outputs:
    """Returns the outputs with the variance of the function over the values that a gap may hide.

    That takes only the function's mean at each draw, which costs far less than its variance. Where
    the model has learned that such rows are noisier, only what this leaves out is added.
    """

    def at(draw: Array) -> tuple[Array, Array | None]:
        filled = jnp.where(is_gap, draw[None], x)
        mean = member._sharpness * prediction.mode(member, filled)
        return mean, prediction.noise_factor(member, filled, mean)

    means, factors = jax.lax.map(at, draws)
    added = means.var(axis=0)
    if factors is not None and f.noise is not None:
        total = f.covariance.diagonal(0, 1, 2) + f.noise / (2 * member.beta.reshape(1, -1))
        learned = total * jnp.maximum(1 - factors.mean(axis=0) / f.noise, 0)
        added = jnp.maximum(added - learned, 0)
    return f._replace(covariance=f.covariance + linalg.diagonals(added))
