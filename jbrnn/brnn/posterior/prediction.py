"""Predictions from the network linearized about its weights: f(x) has variance j' H^-1 j."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from jbrnn.brnn.model import Model, by_member, members
from jbrnn.brnn.posterior.distributions import NODES, Compound, Mixture, Predictive, Probabilities
from jbrnn.core import checks, device, linalg, quadrature, rows, scaling, trees
from jbrnn.core.checks import Data, Values
from jbrnn.core.linalg import full_precision
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.continuous import Continuous, Gaussian

R = TypeVar("R")


class Outputs(NamedTuple):
    """One member's normal distribution over each row's outputs, in scaled units."""

    mean: Array  # (n, q)
    covariance: Array  # (n, q, q)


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
    return _mean(model, x) if classes is None else classes.decode(_likeliest(model, x))


@device.of_data
def predictive(model: Model, x: Data) -> Predictive:
    """Predictions with the noise and the weights' uncertainty in them, mixed over any members.

    Args:
        model, x: As in `predict`, with x of shape (n, p).

    Returns:
        A `Predictive`, whose arrays are (n,) or (n, outputs), or (n, k) for classes.
    """
    x = new_rows(model, x)
    return dataclasses.replace(at_rows(model, x), _layout=model._layout)


def new_rows(model: Model, x: Data) -> Array:
    members(model)
    return checks.new_rows(x, model.x_scaling.scale.shape[-1], model.columns, model.beta.dtype)


def scaled(member: Model, x: Array) -> Array:
    shape = (len(x), len(member.x_scaling.scale))
    return member.x_scaling.apply(x.reshape(shape).astype(member.beta.dtype))


def unless_finite(x: Array, values: Array) -> Array:
    """NaN in the rows where x is not finite, which tanh would turn into plausible outputs."""
    return jnp.where(jnp.isfinite(x).all(axis=tuple(range(1, x.ndim)))[:, None], values, jnp.nan)


def shaped_as_y(model: Model, values: Array) -> Array:
    """From (n, q, ...)."""
    return values if model._layout.y_is_column or values.shape[1] > 1 else values[:, 0]


def outputs_at(member: Model, x: Array) -> Outputs:
    mean, jacobian = member._network.linearize(member.params, scaled(member, x))
    if member._shift is not None:
        mean += jacobian.times(member._shift)
    return Outputs(unless_finite(x, mean), member._covariance._of_outputs(jacobian))


def combine(model: Model, outputs: Callable[[Model, R], Outputs], data: R) -> Predictive:
    """The distribution of y that follows from each member's outputs for these rows."""
    likelihood, q, ensemble = model._likelihood, model._network.outputs, by_member(model)
    width = q * model._covariance._row_width(model._occam.shape[-1])

    def each(summary: Callable[[Model, Outputs], tuple[Array, ...]], width: int) -> list[Array]:
        """Arrays (n, ..., members)."""

        def of(member: Model) -> tuple[Array, ...]:
            chunk = device.chunk_rows(width * member.beta.dtype.itemsize)
            return rows.each(lambda part: summary(member, outputs(member, part)), data, chunk=chunk)

        return [jnp.moveaxis(a, 0, -1) for a in _over_members(of, ensemble)]

    if isinstance(likelihood, Classes):
        assert likelihood.k is not None
        logs, variances = each(
            _averaged, width + len(quadrature.standard(q, NODES)[0]) * likelihood.k
        )
        mixed = special.logsumexp(logs, axis=-1) - math.log(logs.shape[-1])
        std = scaling.root(variances.mean(axis=-1) + jnp.exp(logs).var(axis=-1))
        return Probabilities(mean=jnp.exp(mixed), std=std, _logs=mixed, _ordered=likelihood.ordered)
    if not isinstance(likelihood, Continuous):
        found = Compound.of(each(_posterior, width), likelihood, model._targets)
        mean, std = (shaped_as_y(model, a) for a in (found.mean, found.std))
        return dataclasses.replace(found, mean=mean, std=std)
    centers, stds, scales = (shaped_as_y(model, a) for a in each(_in_own_units, width))
    if likelihood == Gaussian() and centers.shape[-1] == 1:
        return Predictive(mean=centers[..., 0], std=jnp.hypot(stds, scales)[..., 0])
    return Mixture.of(centers, stds, scales, likelihood)


@jax.jit
@full_precision
def at_rows(model: Model, x: Array) -> Predictive:
    return combine(model, outputs_at, x)


@device.of_data
@jax.jit
@full_precision
def over_draws(model: Model, x: Array, unknown: Array, draws: Array) -> Predictive:
    """Where x is `unknown`, it is any row of `draws`. The outputs' two moments are matched."""

    def outputs(member: Model, part: tuple[Array, Array]) -> Outputs:
        f = jax.lax.map(
            lambda draw: outputs_at(member, jnp.where(part[1], draw[None], part[0])), draws
        )
        apart = f.mean - f.mean.mean(axis=0, keepdims=True)
        spread = apart[..., None] * apart[..., None, :]
        return Outputs(f.mean.mean(axis=0), jnp.mean(f.covariance + spread, axis=0))

    return combine(model, outputs, (x, unknown))


@jax.jit
@full_precision
def _mean(model: Model, x: Array) -> Array:
    if not isinstance(model._likelihood, Continuous):
        return at_rows(model, x).mean

    def of(member: Model) -> Array:
        return member.y_scaling.invert(member._network.apply(member.params, scaled(member, x)))

    return shaped_as_y(model, unless_finite(x, _over_members(of, by_member(model)).mean(axis=0)))


@jax.jit
def _likeliest(model: Model, x: Array) -> Array:
    return shaped_as_y(model, likeliest(at_rows(model, x))[:, None])


@jax.jit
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
    return member.y_scaling.invert(f.mean), unit * std, noise


def _posterior(member: Model, f: Outputs) -> tuple[Array, Array, Array]:
    return f.mean, linalg.square_root(f.covariance), jnp.broadcast_to(member.beta, len(f.mean))


def _averaged(member: Model, f: Outputs) -> tuple[Array, Array]:
    """The log of each class's mean probability over the posterior of f, and its variance."""
    assert isinstance(member._likelihood, Classes)
    points, shares = quadrature.about(f.mean, linalg.square_root(f.covariance), NODES)
    logs = jax.vmap(member._likelihood.log_probs, (0, None))(points, member.thresholds)
    mean = special.logsumexp(logs + jnp.log(shares)[:, None, None], axis=0)
    return mean, jnp.tensordot(shares, (jnp.exp(logs) - jnp.exp(mean)[None]) ** 2, 1)
