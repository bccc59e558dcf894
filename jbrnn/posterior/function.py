"""The posterior of the function, without the noise and jointly over rows."""

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import checks, numerics, warping
from jbrnn.core.trees import pytree
from jbrnn.core.warping import Logged
from jbrnn.likelihoods.continuous import Gaussian
from jbrnn.likelihoods.predictive import exponentiated
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.likelihoods.predictive.exponentiated import Exponentiated
from jbrnn.likelihoods.predictive.mixture import Mixture
from jbrnn.linalg.jacobian import stacked
from jbrnn.posterior import extrapolation, joint, members, outputs, undetected
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling, device


@pytree
class Function(Predictive):
    """For numbers, y's mean. For other likelihoods the outputs, such as log odds or a log count.

    Attributes:
        marginals: Its distribution row by row.
        model, x: What it is the posterior of, and the rows.
    """

    marginals: Predictive
    model: Model
    x: Array

    def covariance(self) -> Array:
        self._require_memory(matrices=3)
        return _covariance(self)

    def sample(self, key: Array, count: int = 100) -> Array:
        count = checks.whole_number("count", count)
        self._require_memory(matrices=4, draws=count)
        return _sample(self, checks.key(key), count)

    def central_quantiles(self, tail: Array) -> tuple[Array, Array]:
        return self.marginals.central_quantiles(tail)

    def log_density(self, y: Array) -> Array:
        return self.marginals.log_density(y)

    def _require_memory(self, matrices: int, draws: int = 0) -> None:
        n = len(self.x) * self.model.outputs
        per_value = matrices * self.model.members * n + 2 * draws
        size = n * (per_value + outputs.numbers_per_row(self.model)) * self.mean.dtype.itemsize
        remedy = "Take fewer rows, or use jbrnn.draw."
        device.require_memory(size, f"A covariance of {n:,} values", remedy)


@compiling.program()
def at_rows(model: Model, x: Array) -> Function:
    """Returns the function's posterior at rows that have been checked."""
    by_member = members.each_by_rows(_moments, model, x, outputs.numbers_per_row(model))
    centers, stds = (model.layout.shaped_as_y(jnp.moveaxis(a, 0, -1)) for a in by_member)
    if centers.shape[-1] == 1:
        marginals = Predictive(mean=centers[..., 0], std=stds[..., 0])
    else:
        limits = jnp.finfo(stds.dtype)
        stds = jnp.maximum(stds, limits.eps * abs(centers) + limits.tiny)
        marginals = Mixture.of(centers, jnp.zeros_like(stds), stds, Gaussian())
    marginals = exponentiated.in_units_of_y(marginals, members.first(model).y_scaling)
    function = Function(
        mean=marginals.mean, std=marginals.std, marginals=marginals, model=model, x=x
    )
    return extrapolation.marked(function, model, x)


def _moments(member: Model, x: Array) -> tuple[Array, Array]:
    """Returns the mean and the deviation. A logarithm's mean gains half the noise's variance."""
    f = outputs.at(member, x)
    units = member.likelihood.output_units(member.y_scaling)
    mean = units.center + units.scale * f.mean
    std = units.scale * numerics.safe_sqrt(f.variance + undetected.variance(member))
    if isinstance(member.y_scaling, Logged):
        is_logged = member.y_scaling.ceiling.reshape(1, -1) > 0
        half_noise = units.scale**2 / (4 * member.fitted_beta.reshape(1, -1))
        if f.noise_factor is not None:
            half_noise *= f.noise_factor
        mean += jnp.where(is_logged, half_noise, 0)
    reported = member.likelihood.reported_outputs(member.outputs)
    return mean[:, :reported], std[:, :reported]


def _joint(member: Model, x: Array) -> tuple[Array, Array, Array]:
    """Returns the flat means and deviations, and their correlations."""
    mean, std = _moments(member, x)
    z = outputs.scaled(member, x)
    linearized = outputs.linearized_at(member, z)
    n, q, _ = linearized.jacobian.shape
    matrix = linearized.covariance.between_rows(stacked(linearized.jacobian.dense()))
    matrix = matrix.reshape(n, q, n, q)
    if member.latent is not None:
        matrix += member.latent.between(z)
    widening = jnp.sqrt(member.inflation)
    matrix *= jnp.outer(widening, widening).astype(matrix.dtype)[None, :, None]
    unseen = jnp.diag(undetected.variance(member)[0])
    matrix += undetected.correlation(z)[:, None, :, None] * unseen[None, :, None]
    reported = mean.shape[1]
    matrix = matrix[:, :reported, :, :reported].reshape(mean.size, mean.size)
    return mean.ravel(), std.ravel(), joint.correlations(matrix)


@device.of_data
@compiling.program()
def _covariance(function: Function) -> Array:
    """The correlations of a y that was fitted as its logarithm are the logarithm's."""
    means, stds, correlations = members.each(lambda m: _joint(m, function.x), function.model)
    mixed = members.mixed_covariance(means, stds[:, :, None] * correlations * stds[:, None])
    matrix = jnp.outer(function.std, function.std) * joint.correlations(mixed)
    if function.mean.size == len(function.mean):
        return matrix
    return matrix.reshape(2 * function.mean.shape)


@device.of_data
@compiling.program("count")
def _sample(function: Function, key: Array, count: int) -> Array:
    def draw(member: Model, keys: Array) -> Array:
        mean, std, correlations = _joint(member, function.x)
        factor = joint.factor(std.reshape(len(function.x), -1), correlations)
        normals = jax.random.normal(keys[0], (len(keys), len(mean)), mean.dtype)
        return mean[None] + normals @ factor.T

    draws = members.drawn_in_turn(draw, key, function.model, count)
    draws = draws.reshape(count, *function.mean.shape)
    if isinstance(function.marginals, Exponentiated):
        return warping.exponential(draws, function.marginals.ceiling[None])
    return draws
