"""The empty cells of rows whose other cells are known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn.model import Model, by_member
from jbrnn.brnn.posterior import prediction
from jbrnn.brnn.posterior.distributions import Predictive
from jbrnn.brnn.posterior.predictive import predictive
from jbrnn.core import cells, checks, compiling, device, linalg, rows, scaling
from jbrnn.core.checks import Data
from jbrnn.core.scaling import Scaling
from jbrnn.kernels import covariances
from jbrnn.likelihoods.continuous import Continuous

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
    x = prediction.new_rows(model, x)
    if not isinstance(model._likelihood, Continuous):
        return predictive(model, x)
    layout, dtype, shape = model._layout, model.beta.dtype, (len(x), model._targets)
    seen = layout.cells_in_order(cells.mask(observed, y), y)
    y = checks.as_numbers("y", layout.in_order(y))
    if (len(y), y.size) != (shape[0], shape[0] * shape[1]):
        raise ValueError(f"y must have shape {shape} for these rows and this model, not {y.shape}.")
    if isinstance(y, np.ndarray) and isinstance(seen, np.ndarray):
        checks.check_finite("y", np.where(seen, y, 0), None, "Make it False in `observed`.")
    weights = np.ones(len(x)) if weights is None else checks.array("weights", weights, len(x))
    given = checks.place(y, dtype), jax.device_put(seen), checks.place(weights, dtype)
    return dataclasses.replace(_imputed(model, x, *given), _layout=layout)


@compiling.program()
def _imputed(model: Model, x: Array, y: Array, seen: Array, weights: Array) -> Predictive:
    y, seen, weights = (
        y.astype(model.beta.dtype),
        seen.reshape(len(x), -1),
        weights.astype(model.beta.dtype),
    )
    chunk = device.chunk_rows(prediction.row_width(model) * y.dtype.itemsize)

    def of(member: Model) -> tuple[Array, Array]:
        f = rows.each(lambda part: prediction.outputs_at(member, part), x, chunk=chunk)
        own = member.y_scaling.apply(y.reshape(seen.shape))
        residuals, variances = jnp.where(seen, own - f.mean, 0), 1 / (2 * member.beta.reshape(-1))
        assert isinstance(member._likelihood, Continuous)
        if np.isfinite(factor := member._likelihood.variance):
            variances *= factor
        if (correlation := member._noise_correlation) is None:
            correlation = _correlation(residuals, seen, weights, variances)
        noise = covariances.joined(variances, correlation)[None]
        if f.noise is not None:
            noise *= jnp.sqrt(f.noise[:, :, None] * f.noise[:, None])
        total = noise + f.covariance
        change, left = _given(jnp.where(weights[:, None, None] > 0, noise, total), residuals, seen)
        std = scaling.root(jnp.maximum(jnp.sum((left @ total) * left, axis=2), 0))
        units = Scaling(*member.y_scaling)
        return units.invert(f.mean + change), jnp.where(seen, 0, std) * units.scale.reshape(1, -1)

    means, stds = jax.lax.map(of, ensemble := by_member(model))
    std = jnp.where(seen, 0, scaling.root(jnp.mean(stds**2, axis=0) + means.var(axis=0)))
    p = Predictive(
        mean=prediction.shaped_as_y(model, means.mean(axis=0)),
        std=prediction.shaped_as_y(model, std),
    )
    p = prediction.exponentiated(ensemble, p)
    mean = jnp.where(seen.reshape(p.mean.shape), y.reshape(p.mean.shape), p.mean)
    return prediction.marked(dataclasses.replace(p, mean=mean), model, x)


def _given(covariance: Array, residuals: Array, seen: Array) -> tuple[Array, Array]:
    """The regression of each row's residuals on its observed ones, and I less that matrix."""
    kept = seen.astype(residuals.dtype)
    padded = kept[:, :, None] * covariance * kept[:, None] + linalg.diagonals(1 - kept)
    regression = linalg.solve_each(padded, kept[:, :, None] * covariance).mT
    left = linalg.diagonals(jnp.ones_like(kept)) - regression
    return (regression @ residuals[:, :, None])[:, :, 0], left


def _correlation(residuals: Array, seen: Array, weights: Array, variances: Array) -> Array:
    """Of the residuals, with one more row's worth of independent ones."""
    standard, unit = residuals / jnp.sqrt(variances)[None], jnp.diag(jnp.ones_like(variances))
    weights = jnp.where(seen.any(axis=1), weights, 0)

    def improve(_: Array, old: Array) -> Array:
        mean, left = _given(old[None], standard, seen)
        squares = mean[:, :, None] * mean[:, None] + left @ old
        return (jnp.tensordot(weights, squares, 1) + unit * old) / (weights.sum() + 1)

    return covariances.split(jax.lax.fori_loop(0, _ROUNDS, improve, unit))[1]
