"""The empty cells of rows whose other cells are known.

A row's residuals are normal with some covariance C. Its empty cells are predicted by their
regression on the observed ones o, whose matrix is G = C[:, o] C[o, o]^-1.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn import linalg
from jbrnn.core import cells, checks, numerics, rows
from jbrnn.core.checks import Data
from jbrnn.kernels import covariances
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.likelihoods.noise import OutputPosterior
from jbrnn.likelihoods.predictive import exponentiated
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.linalg import batches
from jbrnn.posterior import extrapolation, members, more_rows, outputs, prediction
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling, device

_ROUNDS = 20  # Of expectation maximisation, for a correlation that the fit has not learned.


@device.of_data
def impute(
    model: Model, x: Data, y: Data, *, observed: Data, weights: Data | None = None
) -> Predictive:
    """Predicts the empty cells of the training rows, also from the noise in each row's other cells.

    A model with independent outputs has no correlation of the noise, so these rows' residuals give
    it. For classes and for a likelihood of your own, this is `predictive`.

    Args:
        model: One fit's result.
        x, y, observed, weights: As the fit had them, with x of shape (n, p). A row of weight 0 is
            taken as new, so that its known cells also tell of its own random effects.

    Returns:
        A normal `Predictive` like y, (n,) or (n, outputs). An observed cell is itself, with std 0.

    >>> import jbrnn
    >>> x, noise = jax.random.normal(jax.random.key(0), (2, 100))
    >>> y, observed = jnp.c_[x + noise, noise], jnp.ones((100, 2), bool).at[:5, 1].set(False)
    >>> model = jbrnn.fit(jax.random.key(0), x, y, observed=observed, neurons=())
    >>> bool(abs(impute(model, x, y, observed=observed).mean - y).max() < 0.5)
    True
    """
    model = members.checked(model)
    x = more_rows.inputs(model, x)
    if not model.likelihood.has_additive_noise:
        return prediction.predictive(model, x)
    n = len(x)
    is_observed = model.layout.cells_in_order(cells.mask(observed, y), y)
    y = checks.as_numbers("y", model.layout.in_order(y))
    if len(y) != n or y.size != n * model.targets:
        shape = n, model.targets
        raise ValueError(f"y must have shape {shape} for these rows and this model, not {y.shape}.")
    if isinstance(y, np.ndarray) and isinstance(is_observed, np.ndarray):
        checks.check_finite("y", np.where(is_observed, y, 0), None, "Make it False in `observed`.")
    weights = np.ones(n) if weights is None else checks.array("weights", weights, n)
    y = checks.place(y, model.beta.dtype)
    weights = checks.place(weights, model.beta.dtype)
    imputed = _imputed(model, x, y, jax.device_put(is_observed), weights)
    return dataclasses.replace(imputed, layout=model.layout)


@compiling.program()
def _imputed(model: Model, x: Array, y: Array, is_observed: Array, weights: Array) -> Predictive:
    is_observed = is_observed.reshape(len(x), -1)
    y = y.astype(model.beta.dtype).reshape(is_observed.shape)
    weights = weights.astype(y.dtype)
    chunk = device.chunk_rows(outputs.numbers_per_row(model) * y.dtype.itemsize)
    chunk = max(chunk, model.rows_at_once)

    def of_member(member: Model) -> tuple[Array, Array]:
        f = rows.each(functools.partial(outputs.at, member), x, chunk=chunk)
        residuals = jnp.where(is_observed, member.y_scaling.apply(y) - f.mean, 0)
        noise = _noise_covariances(member, f, residuals, is_observed, weights)
        total = noise + f.covariance
        # The posterior already knows what a training row's cells tell of the function.
        is_training_row = weights[:, None, None] > 0
        predicted, remainder = _regression(
            jnp.where(is_training_row, noise, total), residuals, is_observed
        )
        variance = jnp.maximum(jnp.sum((remainder @ total) * remainder, axis=2), 0)
        units = member.likelihood.output_units(member.y_scaling)
        return units.invert(f.mean + predicted), variance * units.scale**2

    mean, variance = members.mixed_moments(*members.each(of_member, model))
    shaped_as_y = model.layout.shaped_as_y
    std = jnp.where(is_observed, 0, numerics.safe_sqrt(variance))
    imputed = Predictive(mean=shaped_as_y(mean), std=shaped_as_y(std))
    imputed = exponentiated.in_units_of_y(imputed, members.first(model).y_scaling)
    mean = jnp.where(shaped_as_y(is_observed), shaped_as_y(y), imputed.mean)
    return extrapolation.marked(dataclasses.replace(imputed, mean=mean), model, x)


def _noise_covariances(
    member: Model, f: OutputPosterior, residuals: Array, is_observed: Array, weights: Array
) -> Array:
    """Returns the noise's in each row, (n, q, q), or one for all."""
    assert isinstance(member.likelihood, Continuous)
    variances = member.likelihood.noise_on_outputs(member.beta)
    if np.isfinite(member.likelihood.variance):
        variances *= member.likelihood.variance
    correlation = member.noise_correlation
    if correlation is None:
        standardized = residuals / jnp.sqrt(variances)[None]
        correlation = _correlation_of_residuals(standardized, is_observed, weights)
    matrices = covariances.joined(variances, correlation)[None]
    if f.noise_factor is None:
        return matrices
    return matrices * jnp.sqrt(f.noise_factor[:, :, None] * f.noise_factor[:, None])


def _regression(covariance: Array, residuals: Array, is_observed: Array) -> tuple[Array, Array]:
    """Returns G times each row's residuals, and I - G."""
    observed_rows = jnp.where(is_observed[:, :, None], covariance, 0)
    regression = linalg.solve_each(batches.restricted(covariance, is_observed), observed_rows).mT
    remainder = linalg.diagonal_matrices(jnp.ones_like(residuals)) - regression
    return (regression @ residuals[:, :, None])[:, :, 0], remainder


def _correlation_of_residuals(residuals: Array, is_observed: Array, weights: Array) -> Array:
    """Returns that of standardised residuals, with one more row's worth of independent ones."""
    identity = jnp.diag(jnp.ones_like(residuals[0]))
    weights = jnp.where(is_observed.any(axis=1), weights, 0)

    def improve(_: Array, covariance: Array) -> Array:
        mean, remainder = _regression(covariance[None], residuals, is_observed)
        second_moments = mean[:, :, None] * mean[:, None] + remainder @ covariance
        total = jnp.tensordot(weights, second_moments, 1) + identity * covariance
        return total / (weights.sum() + 1)

    _, correlation = covariances.split(lax.fori_loop(0, _ROUNDS, improve, identity))
    return correlation
