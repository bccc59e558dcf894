"""Predictions for rows that lack some inputs. What is not known of an input widens the interval."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import linalg
from jbrnn.likelihoods.noise import OutputPosterior
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.posterior import distribution, extrapolation, outputs, pooling
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling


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
def predictive(model: Model, lacking: Lacking, draws: Draws, noise: Array | None) -> Predictive:
    """Returns the distribution of y, whose outputs have the two moments of those over the draws."""

    def posterior(member: Model, part: Lacking) -> OutputPosterior:
        if part.categories is None:
            f = outputs.at(member, part.x)
        else:
            f = _over_categories(member, part.x, part.categories, draws.categories)
        if part.gaps is None:
            return f
        return _widened(member, f, part.x, part.gaps, draws.gaps)

    averaged = distribution.of_outputs(model, posterior, lacking, noise)
    return extrapolation.marked(averaged, model, lacking.x)


def _over_categories(member: Model, x: Array, is_unknown: Array, draws: Array) -> OutputPosterior:
    def at(draw: Array) -> OutputPosterior:
        return outputs.at(member, jnp.where(is_unknown, draw[None], x))

    by_draw = lax.map(at, draws)
    deviations = by_draw.mean - by_draw.mean.mean(axis=0, keepdims=True)
    about_the_mean = by_draw.covariance + deviations[..., None] * deviations[..., None, :]
    by_draw = by_draw._replace(covariance=about_the_mean)
    return jax.tree.map(lambda values: values.mean(axis=0), by_draw)


def _widened(
    member: Model, f: OutputPosterior, x: Array, is_gap: Array, draws: Array
) -> OutputPosterior:
    """Returns the outputs with the variance of the function over the values that a gap may hide.

    That takes only the function's mean at each draw, which costs far less than its variance. Where
    the model has learned that such rows are noisier, only what this leaves out is added.
    """

    def at(draw: Array) -> tuple[Array, Array | None]:
        z = outputs.scaled(member, jnp.where(is_gap, draw[None], x))
        mean = outputs.mean_at(member, z)
        factors = pooling.of_noise_factors(
            lambda one: outputs.noise_factors(one, z, mean), member, mean
        )
        return mean, factors

    means, noise_factors = lax.map(at, draws)
    added = means.var(axis=0)
    if noise_factors is not None and f.noise_factor is not None:
        total = f.variance + f.noise_factor / (2 * member.beta.reshape(1, -1))
        learned = total * jnp.maximum(1 - noise_factors.mean(axis=0) / f.noise_factor, 0)
        added = jnp.maximum(added - learned, 0)
    return f._replace(covariance=f.covariance + linalg.diagonal_matrices(added))
