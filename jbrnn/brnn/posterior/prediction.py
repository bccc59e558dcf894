"""Predictions from the network linearized about its weights: f(x) has variance j' H^-1 j."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from jbrnn.brnn import data as given
from jbrnn.brnn.model import Model, by_member, members
from jbrnn.brnn.posterior import extrapolation, linearized
from jbrnn.brnn.posterior.distributions import (
    NODES,
    Compound,
    Counted,
    Exponentiated,
    Mixture,
    Predictive,
    Probabilities,
)
from jbrnn.brnn.process import CoupledProcess
from jbrnn.core import checks, compiling, device, linalg, quadrature, rows, scaling, trees
from jbrnn.core.checks import Data, Values
from jbrnn.core.jacobian import Block, Jacobian
from jbrnn.core.scaling import Scaling
from jbrnn.core.warping import Logged
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.continuous import Continuous, Gaussian
from jbrnn.likelihoods.counts import Counts
from jbrnn.likelihoods.heteroscedastic import Heteroscedastic

R = TypeVar("R")

_LEVELS = 16  # Of a noise that is itself uncertain.


class Outputs(NamedTuple):
    """One member's normal distribution over each row's outputs, in scaled units."""

    mean: Array  # (n, q)
    covariance: Array  # (n, q, q)
    noise: Array | None = None  # What multiplies the noise's variance in each row, (n, q).


@device.of_data
def predict(model: Model, x: Data) -> Values:
    """The mean of y for each row of x, or the most probable class.

    Args:
        model: One fit's result.
        x: The inputs, (n, p). If both they and the training data have named columns, those are
            matched by name.

    Returns:
        (n,) or (n, outputs), in y's units or labels.
    """
    x, classes = new_rows(model, x), model._layout.classes
    return mean(model, x) if classes is None else classes.decode(_likeliest(model, x))


def new_rows(model: Model, x: Data) -> Array:
    return checks.place_new_rows(checked_rows(model, x), model.beta.dtype)


def checked_rows(model: Model, x: Data) -> checks.Values:
    members(model)
    found = checks.new_rows(
        x, p := model.x_scaling.scale.shape[-1], model.columns, model.beta.dtype
    )
    if model._process and model._process.terms.codes:
        model._process.terms.check_rows(checks.in_order("x", x, model.columns, p))
    if (column := given.exposure(model._likelihood)) is not None and not isinstance(x, Array):
        own = checks.as_numbers("x", checks.in_order("x", x, model.columns, p))
        if (bad := own.reshape(len(own), p)[:, column] < 0).any():
            raise ValueError(f"The exposure is negative at row {bad.argmax()} of x.")
    return found


def scaled(member: Model, x: Array) -> Array:
    return member.x_scaling.apply(extrapolation.within_reach(member, _as_rows(member, x)))


def _as_rows(member: Model, x: Array) -> Array:
    return x.reshape(len(x), len(member.x_scaling.scale)).astype(member.beta.dtype)


def unless_finite(x: Array, values: Array) -> Array:
    """NaN in the rows where x is not finite, which tanh would turn into plausible outputs."""
    return jnp.where(jnp.isfinite(x).all(axis=tuple(range(1, x.ndim)))[:, None], values, jnp.nan)


def shaped_as_y(model: Model, values: Array) -> Array:
    """From (n, q, ...)."""
    return values if model._layout.y_is_column or values.shape[1] > 1 else values[:, 0]


def mode(member: Model, x: Array) -> Array:
    """The outputs' mean, in scaled units."""
    z = scaled(member, x)
    if member._shift is None:
        f = member._network.apply(member.params, z)
    else:
        f, moved = linearized.function(member._network, member.params, z)
        f += moved(member._shift)
    return f if member._process is None else f + member._process.mean(member.x_scaling, z)


def linearized_at(member: Model, z: Array) -> linearized.Linearized:
    """The network, at scaled rows."""
    return linearized.at(member._network, member.params, z, member._covariance, member._shift)


def outputs_at(member: Model, x: Array) -> Outputs:
    return for_rows(member, x, calibrated(member, *as_fitted(member, x)))


def for_rows(member: Model, x: Array, f: Outputs) -> Outputs:
    """Returns the outputs with what each row has of its own.

    That is an offset, and in the automatic model a size of error and a distance from the data.
    """
    covariance = f.covariance
    factor = noise_factor(member, x, f.mean)
    if factor is not None:
        assert member._process is not None
        assert member._process.profile is not None
        before = jnp.maximum(covariance.diagonal(0, 1, 2), jnp.finfo(covariance.dtype).tiny)
        stretch = jnp.sqrt(member._process.profile.of_function(factor, before) / before)
        covariance *= stretch[:, :, None] * stretch[:, None]
    beyond = extrapolation.variance(member, _as_rows(member, x), f.mean)
    if beyond is not None:
        covariance += linalg.diagonals(beyond)
    offsets = member._likelihood._offsets(member.y_scaling, x.astype(f.mean.dtype))
    return Outputs(f.mean + offsets, covariance, factor)


def noise_factor(member: Model, x: Array, mean: Array) -> Array | None:
    """Returns what multiplies the noise's variance, for rows with these predictions."""
    if member._process is None or member._process.profile is None:
        return None
    return member._process.profile(scaled(member, x), mean)


def as_fitted(member: Model, x: Array) -> tuple[Outputs, Array | None]:
    """The outputs before any calibration, and a kernel's variance that they leave out, (n, q)."""
    mean, jacobian, of_weights = linearized_at(member, z := scaled(member, x))
    if member._process is None:
        return Outputs(unless_finite(x, mean), of_weights._of_outputs(jacobian)), None
    own = member._process.at(member.x_scaling, z)
    jacobian = Jacobian((Block(slopes=jacobian.dense() + own.slopes),))
    covariance = of_weights._of_outputs(jacobian) + own.covariance
    return Outputs(
        unless_finite(x, mean + own.mean + member._process.offset[None]), covariance
    ), own.missed


def calibrated(member: Model, f: Outputs, missed: Array | None) -> Outputs:
    if missed is None:
        return f
    factor = jnp.sqrt(jnp.zeros_like(f.mean) + jnp.reshape(member._inflation, (1, -1)))
    covariance = factor[:, :, None] * (f.covariance + linalg.diagonals(missed)) * factor[:, None]
    return Outputs(member._sharpness * f.mean, covariance)


def row_width(model: Model) -> int:
    """About how many numbers `outputs_at` works with for each row."""
    m, rows = model._occam.shape[-1], model._process.x.shape[-2] if model._process else 0
    if isinstance(process := model._process, CoupledProcess) and process.gains is None:
        rows = len(process.terms.kernels) * process.root.shape[-3]
    return model._network.outputs * (model._covariance._row_width(m) + 2 * rows)


def by_members(
    model: Model,
    outputs: Callable[[Model, R], Outputs],
    summary: Callable[[Model, Outputs], tuple[Array, ...]],
    data: R,
    width: int = 0,
) -> list[Array]:
    """Each member's summary of its outputs for these rows, as arrays (n, ..., members)."""
    width += row_width(model) + model._network.outputs**2
    chunk = device.chunk_rows(width * model.beta.dtype.itemsize)

    def of(member: Model) -> tuple[Array, ...]:
        return rows.each(lambda part: summary(member, outputs(member, part)), data, chunk=chunk)

    return [jnp.moveaxis(a, 0, -1) for a in _over_members(of, by_member(model))]


def combine(
    model: Model, outputs: Callable[[Model, R], Outputs], data: R, noise: Array | None = None
) -> Predictive:
    """The distribution of y that follows from each member's outputs, and from any known noise."""
    likelihood, q, ensemble = model._likelihood, model._network.outputs, by_member(model)
    each = functools.partial(by_members, model, outputs, data=data)
    if isinstance(likelihood, Classes):
        assert likelihood.k is not None
        nodes = len(quadrature.standard(q, NODES)[0])
        logs, variances = each(_averaged, width=nodes * likelihood.k)
        mixed = special.logsumexp(logs, axis=-1) - math.log(logs.shape[-1])
        std = scaling.root(variances.mean(axis=-1) + jnp.exp(logs).var(axis=-1))
        return Probabilities(mean=jnp.exp(mixed), std=std, _logs=mixed, _ordered=likelihood.ordered)
    if isinstance(likelihood, Counts):
        return Counted.of(*(shaped_as_y(model, a) for a in each(_counts)))
    if isinstance(likelihood, Heteroscedastic):
        centers, stds, scales = (
            shaped_as_y(model, lax.collapse(a, 2)) for a in each(_by_noise_level)
        )
        return Mixture.of(centers, stds, scales, Gaussian())
    if not isinstance(likelihood, Continuous):
        found = Compound.of(each(_posterior), likelihood, model._targets)
        mean, std = (shaped_as_y(model, a) for a in (found.mean, found.std))
        return dataclasses.replace(found, mean=mean, std=std)
    centers, stds, scales = (shaped_as_y(model, a) for a in each(_in_own_units))
    if noise is not None:
        least = jnp.finfo(scales.dtype).eps * scales
        scales = jnp.maximum(
            jnp.sqrt(noise.astype(scales.dtype)).reshape(*scales.shape[:-1], 1), least
        )
    if likelihood == Gaussian() and centers.shape[-1] == 1:
        p = Predictive(mean=centers[..., 0], std=jnp.hypot(stds, scales)[..., 0])
    else:
        p = Mixture.of(centers, stds, scales, likelihood)
    return exponentiated(ensemble, p)


def exponentiated(ensemble: Model, p: Predictive) -> Predictive:
    """The distribution of y, if the members were fitted to its logarithm. Otherwise p."""
    if isinstance(units := ensemble.y_scaling, Logged):
        return Exponentiated.of(p, jnp.broadcast_to(units.ceiling[0], p.mean.shape))
    return p


@compiling.program()
def at_rows(model: Model, x: Array, noise: Array | None = None) -> Predictive:
    return marked(combine(model, outputs_at, x, noise), model, x)


def marked(p: Predictive, model: Model, x: Array) -> Predictive:
    """With the rows that lie outside the training rows' range, by over a twentieth of its width."""
    if model._range is None:
        return p
    member = trees.take(by_member(model), 0)
    low, high = (end[None] for end in extrapolation.training_range(member))
    x, codes = x.reshape(len(x), low.size), member._process.terms.codes if member._process else ()
    counts = (high > low) & ~np.isin(np.arange(low.size), codes)[None]
    beyond = jnp.maximum(low - x, x - high) > high / 20 - low / 20
    return dataclasses.replace(p, outside=jnp.any(beyond & counts, axis=1))


@compiling.program()
def mean(model: Model, x: Array) -> Array:
    if not model._is_number and not isinstance(model._likelihood, Counts):
        return at_rows(model, x).mean

    def of(member: Model) -> Array:
        f = mode(member, x)[:, : model._targets]
        if model._is_number:
            return Scaling(*member.y_scaling).invert(f)
        return jnp.exp(f + member._likelihood._offsets(member.y_scaling, x.astype(f.dtype)))

    def linear() -> Array:
        means = _over_members(of, by_member(model))
        return shaped_as_y(model, unless_finite(x, means.mean(axis=0)))

    if not isinstance(model.y_scaling, Logged):
        return linear()
    # The mean of an exponential takes the variances, which cost far more.
    return jax.lax.cond(
        jnp.any(model.y_scaling.ceiling > 0), lambda: at_rows(model, x).mean, linear
    )


@compiling.program()
def _likeliest(model: Model, x: Array) -> Array:
    return shaped_as_y(model, likeliest(at_rows(model, x))[:, None])


@compiling.program()
def likeliest(p: Predictive) -> Array:
    """Each row's most probable class as a number, or -1 where its probabilities are NaN."""
    return jnp.where(jnp.isnan(p.mean[:, 0]), -1, jax.lax.argmax(p.mean, 1, jnp.int32))


def _over_members(function: Callable[[Model], R], ensemble: Model) -> R:
    if len(ensemble.status) == 1:
        return jax.tree.map(lambda a: a[None], function(trees.take(ensemble, 0)))
    return device.batch(function, ensemble, bytes_each=2**31)  # Each works in chunks of rows.


def _in_own_units(member: Model, f: Outputs) -> tuple[Array, Array, Array]:
    """The outputs, their standard deviations and the noise's scale."""
    unit = jnp.broadcast_to(member.y_scaling.scale, f.mean.shape)
    std = scaling.root(jnp.maximum(jnp.diagonal(f.covariance, axis1=1, axis2=2), 0))
    noise = unit / jnp.sqrt(2 * member.beta).reshape(1, -1)
    if f.noise is not None:
        noise *= jnp.sqrt(f.noise)
    return Scaling(*member.y_scaling).invert(f.mean), unit * std, noise


def _counts(member: Model, f: Outputs) -> tuple[Array, Array]:
    """The mean and the size of a negative binomial.

    The rate is gamma distributed, with the mode and the curvature that its logarithm has.
    """
    assert isinstance(member._likelihood, Counts)
    own, variance = member._likelihood._dispersion(member._noise), f.covariance.diagonal(0, 1, 2)
    return jnp.exp(f.mean), 1 / jnp.maximum(own + variance + own * variance, 1e-10)


def _by_noise_level(member: Model, f: Outputs) -> tuple[Array, Array, Array]:
    """`_in_own_units`, at equally likely values of the log deviation, (n, c, levels)."""
    (mean, logs), c = jnp.split(f.mean, 2, axis=1), f.mean.shape[1] // 2
    variances = jnp.maximum(f.covariance.diagonal(0, 1, 2), jnp.finfo(mean.dtype).tiny)
    std = jnp.sqrt(variances[:, c:])
    slope = f.covariance.diagonal(c, 1, 2) / std
    levels = jnp.asarray(quadrature.equally_likely(_LEVELS), mean.dtype)[None, None]
    center, unit = (a.reshape(1, -1, 1) for a in member.y_scaling)
    left = scaling.root(jnp.maximum(variances[:, :c] - slope**2, 0))[:, :, None] + 0 * levels
    centers = center + unit * (mean[:, :, None] + slope[:, :, None] * levels)
    return centers, unit * left, unit * jnp.exp(logs[:, :, None] + std[:, :, None] * levels)


def _posterior(member: Model, f: Outputs) -> tuple[Array, Array, Array]:
    return f.mean, linalg.square_root(f.covariance), jnp.broadcast_to(member.beta, len(f.mean))


def _averaged(member: Model, f: Outputs) -> tuple[Array, Array]:
    """The log of each class's mean probability over the posterior of f, and its variance."""
    assert isinstance(member._likelihood, Classes)
    points, shares = quadrature.about(f.mean, linalg.square_root(f.covariance), NODES)
    logs = jax.vmap(member._likelihood.log_probs, (0, None))(points, member.thresholds)
    mean = special.logsumexp(logs + jnp.log(shares)[:, None, None], axis=0)
    return mean, jnp.tensordot(shares, (jnp.exp(logs) - jnp.exp(mean)[None]) ** 2, 1)
