"""One member's posterior of its outputs: the path that every prediction takes.

The mean function is linearized about its weights. With j as the Jacobian in the weights of both the
mean function and the latent term's mean,

    mean = m(x) + u(x),   covariance = j H^-1 j' + the latent term's covariance given the weights.

Any calibration applies next, and then what each row has of its own. Last, the automatic model pools
the result with its second member's.
"""

import functools
from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array

from jbrnn import linalg, lm
from jbrnn.core import trees
from jbrnn.core.rows import Rows
from jbrnn.inference import linearized
from jbrnn.latent.posterior import Conditional
from jbrnn.likelihoods.noise import Noise, OutputPosterior
from jbrnn.likelihoods.sites import AnySites, CorrelatedSites, Marginals
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.posterior import extrapolation, pooling
from jbrnn.posterior.model import Model


class Linearized(NamedTuple):
    """The outputs at some rows, as a linear function of normal weights.

    Attributes:
        mean: (n, q).
        jacobian, covariance: j and H^-1, in the same coordinates of the weights.
        latent: The latent term's posterior given the weights, if there is one.
    """

    mean: Array
    jacobian: Jacobian
    covariance: lm.Covariance
    latent: Conditional | None


class Fitted(NamedTuple):
    """The outputs before any calibration, and the variance that inducing rows leave out, (n, q)."""

    outputs: OutputPosterior
    unexplained: Array | None = None


def scaled(member: Model, x: Array) -> Array:
    """Returns rows in scaled units, (n, p)."""
    return member.x_scaling.apply(extrapolation.limited(member, _as_rows(member, x)))


def unless_finite(x: Array, values: Array) -> Array:
    """Puts NaN in the rows where x is not finite, which tanh would turn into plausible outputs."""
    is_finite = jnp.isfinite(x).all(axis=tuple(range(1, x.ndim)))
    return jnp.where(is_finite[:, None], values, jnp.nan)


def mean_at(member: Model, z: Array) -> Array:
    """Returns the mean of `at` for scaled rows but for their offsets, at far less cost."""

    def of_one(member: Model) -> Array:
        mean = _mean_function_at(member, z)
        if member.latent is not None:
            mean += member.latent.mean(z)
        return member.sharpness * mean

    return pooling.of_both(of_one, member)


def linearized_at(member: Model, z: Array) -> Linearized:
    """Returns the outputs at scaled rows as a function of the weights."""
    chex.assert_shape(z, (None, member.inputs))
    mean = _mean_function_at(member, z)
    jacobian, covariance = linearized.jacobian_with_covariance(
        member.mean_function, member.params, z, member.covariance
    )
    if member.latent is None:
        return Linearized(mean, jacobian, covariance, None)
    latent = member.latent.at(z)
    jacobian = Jacobian.of(jacobian.dense() + latent.jacobian)
    return Linearized(mean + latent.mean, jacobian, covariance, latent)


def as_fitted(member: Model, x: Array) -> Fitted:
    """Returns the outputs at unscaled rows, before any calibration."""
    mean, jacobian, of_weights, latent = linearized_at(member, scaled(member, x))
    mean = unless_finite(x, mean)
    covariance = of_weights.of_outputs(jacobian)
    if latent is None:
        return Fitted(OutputPosterior(mean, covariance))
    return Fitted(OutputPosterior(mean, covariance + latent.covariance), latent.unexplained)


def calibrated(member: Model, fitted: Fitted) -> OutputPosterior:
    """Returns the outputs with all of their variance, and with the model's overall calibration."""
    mean, covariance, _ = fitted.outputs
    if fitted.unexplained is not None:
        covariance += linalg.diagonal_matrices(fitted.unexplained)
    if member.calibration is None:
        return OutputPosterior(mean, covariance)
    widening = jnp.sqrt(member.calibration.inflation).reshape(1, -1, 1)
    return OutputPosterior(member.sharpness * mean, widening * covariance * widening.mT)


def for_rows(member: Model, x: Array, f: OutputPosterior) -> OutputPosterior:
    """Returns the outputs with what each row has of its own.

    That is an offset, and in the automatic model a size of error and a distance from the data.
    """
    covariance = f.covariance
    factor = None
    if member.calibration is not None:
        z = scaled(member, x)
        factor = noise_factors(member, z, f.mean)
        profile = member.calibration.profile
        if profile is not None:
            variance = jnp.maximum(f.variance, jnp.finfo(covariance.dtype).tiny)
            widening = jnp.sqrt(profile.of_function(profile(z, f.mean), variance) / variance)
            covariance *= widening[:, :, None] * widening[:, None]
        beyond = extrapolation.variance(member, _as_rows(member, x), f.mean)
        covariance += linalg.diagonal_matrices(beyond)
    return OutputPosterior(f.mean + offsets(member, x), covariance, factor)


def noise_factors(member: Model, z: Array, mean: Array) -> Array | None:
    """Returns what multiplies the noise's variance at scaled rows of this mean, if that varies."""
    factors = []
    if member.calibration is not None and member.calibration.profile is not None:
        factors.append(member.calibration.profile(z, mean))
    of_kernel = member.terms.noise_factors(z)
    if of_kernel is not None:
        factors.append(jnp.broadcast_to(of_kernel[:, None], mean.shape))
    if not factors:
        return None
    return functools.reduce(jnp.multiply, factors)


def at(member: Model, x: Array) -> OutputPosterior:
    """Returns the outputs' posterior at unscaled rows."""

    def of_one(member: Model) -> OutputPosterior:
        return for_rows(member, x, calibrated(member, as_fitted(member, x)))

    return pooling.of_outputs(of_one, member)


def offsets(member: Model, x: Array) -> Array | float:
    """Returns what the likelihood adds to the outputs of unscaled rows."""
    return member.likelihood.output_offsets(member.y_scaling, x.astype(member.beta.dtype))


def numbers_per_row(model: Model) -> int:
    """Returns about how many numbers `at` works with for each row."""
    per_output = model.covariance.numbers_per_output(model.size) + model.outputs
    if model.latent is not None:
        centers = model.latent.center_count
        per_output += model.latent.reduction.numbers_per_output(model.terms, centers)
    return model.outputs * per_output


def sites_of(member: Model, data: Rows, marginals: Marginals, noise: Noise) -> AnySites:
    """Returns the sites of more scaled rows, whose outputs have these marginals."""
    if member.noise_correlation is not None and data.noise is None:
        return CorrelatedSites.of(member.noise_correlation, noise.beta, data)
    data = member.terms.with_noise(data, noise.beta)
    return member.likelihood.local_sites(marginals, data, noise)


def _mean_function_at(member: Model, z: Array) -> Array:
    """Returns m at the weights' posterior mean."""
    if member.shift is None:
        mean = member.mean_function.apply(member.params, z)
    else:
        mean, change_of_outputs = linearized.about(member.mean_function, member.params, z)
        mean += change_of_outputs(trees.varying_like(member.shift, z))
    if member.offset is None:
        return mean
    return mean + member.offset[None]


def _as_rows(member: Model, x: Array) -> Array:
    return x.reshape(len(x), member.inputs).astype(member.beta.dtype)
