"""The Laplace posterior at the final weights, and the predictions that follow from it."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special, stats

from jbrnn.brnn.likelihoods import Misfit
from jbrnn.brnn.model import History, Model
from jbrnn.brnn.problem import Problem
from jbrnn.brnn.recipe import Iterate, Recipe
from jbrnn.core import checks, device, rows, status
from jbrnn.core.checks import Data
from jbrnn.core.linalg import full_precision
from jbrnn.core.status import Status
from jbrnn.core.trees import pytree


def conclude(problem: Problem, recipe: Recipe, last: Iterate, history: History) -> Model:
    """Linearizes once more, at the final weights, and judges the fit."""
    spec = problem.spec
    curvature = problem.curvature(last.theta, last.beta)
    posterior = curvature.posterior(spec.prior.precision(last.alpha))
    evidence = problem.log_evidence(last.theta, last.alpha, last.beta, curvature.misfit, posterior)
    gamma = recipe.gamma(last.gamma, jnp.maximum(posterior.effective.sum(), 0))
    refused = (last.status == Status.NONFINITE_INPUT) | (last.status == Status.BAD_WEIGHTS)
    verdicts: list[tuple[Array, Status | Array]] = [
        (refused | (last.status == Status.NUMERICAL_FAILURE), last.status),
        (~jnp.isfinite(evidence), Status.NUMERICAL_FAILURE),
        (gamma < 0.5, Status.NO_SIGNAL),
        ((last.status == Status.CONVERGED) & _flat(problem, curvature.misfit), Status.NO_SIGNAL),
        (gamma > jnp.minimum(0.9 * problem.count, problem.count - 1), Status.INTERPOLATING),
        (last.status == Status.RUNNING, Status.EPOCH_LIMIT),
    ]
    void = jnp.where(refused, jnp.nan, jnp.zeros_like(gamma))  # Nothing may pass for a result.
    return Model(
        params=spec.unravel(last.theta + void),
        alpha=spec.prior.by_name(last.alpha + void),
        beta=last.beta + void,
        gamma=gamma + void,
        log_evidence=problem.in_own_units(evidence) + void,
        epochs=last.epochs,
        status=status.first(verdicts, otherwise=last.status),
        history=history,
        rmse=problem.y_scaling.scale * jnp.sqrt(curvature.misfit.error / problem.count) + void,
        x_scaling=problem.x_scaling,
        y_scaling=problem.y_scaling,
        _count=problem.count,
        _covariance=posterior.covariance,
        _dtype=last.theta.dtype,
        _network=spec.network,
        _likelihood=spec.likelihood,
    )


def _flat(problem: Problem, misfit: Misfit) -> Array:
    """Whether the fit explains less of y than a parameter would by chance."""
    _, y, weights = problem.data
    mean = rows.mean(lambda part: part, y, weights)
    variance = rows.mean(lambda part: (part - mean) ** 2, y, weights)
    return misfit.error >= (problem.count - 0.5) * variance


@pytree
class Predictive:
    """A normal distribution for each row's y, in y's units and shape.

    Attributes:
        mean: The prediction.
        std: Its standard deviation, from the noise and from the weights' uncertainty together.
    """

    mean: Array
    std: Array

    def interval(self, level: float | Array = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of the central interval that holds y with this probability."""
        checks.within("level", level, 0, 1, ends=False)
        return _interval(self, checks.place(level, self.mean.dtype))

    def log_prob(self, y: Data) -> Array:
        """The log density of each y."""
        y = checks.as_numbers("y", y)
        if y.shape != self.mean.shape:
            raise ValueError(f"y must have the predictions' shape {self.mean.shape}: {y.shape}.")
        return _log_prob(self, checks.place(y, self.mean.dtype))


def predict(model: Model, x: Data) -> Array:
    """The predicted y for each row of x, in y's units: (n,), or (n, 1) if y was a column.

    If both x and the training data have named columns, they are matched by name.
    """
    return _mean(model, _new_rows(model, x))


def predictive(model: Model, x: Data) -> Predictive:
    """Predictions with error bars: the variance at x is 1 / (2 beta) + j(x)' H^-1 j(x)."""
    return _predictive(model, _new_rows(model, x))


def require_one(model: Model) -> None:
    if not isinstance(model, Model):
        raise ValueError(f"model must be the result of a fit, not a {type(model).__name__}.")
    checks.single(model.status, "model")


def _new_rows(model: Model, x: Data) -> Array:
    require_one(model)
    checks.held(model._dtype)
    return checks.new_rows(x, len(model.x_scaling.scale), model.columns, model.beta.dtype)


def _scaled(model: Model, x: Array) -> Array:
    shape = (len(x), len(model.x_scaling.scale))
    return model.x_scaling.apply(x.reshape(shape).astype(model.beta.dtype))


@jax.jit
@full_precision
def _mean(model: Model, x: Array) -> Array:
    mean = model.y_scaling.invert(model._network.apply(model.params, _scaled(model, x)))
    # tanh would turn an infinite input into a plausible prediction.
    mean = jnp.where(jnp.isfinite(x).all(axis=tuple(range(1, x.ndim))), mean, jnp.nan)
    return mean[:, None] if model._layout.y_is_column else mean


@jax.jit
@full_precision
def _predictive(model: Model, x: Array) -> Predictive:
    def doubt(part: Array) -> Array:
        jacobian = model._network.linearize(model.params, _scaled(model, part))[1]
        return model._covariance.variance(jacobian)

    chunk = device.chunk_rows(model._covariance.row_width() * model.beta.dtype.itemsize)
    variance = model._likelihood.variance(model.beta) + rows.each(doubt, x, chunk=chunk)
    mean = _mean(model, x)
    return Predictive(mean=mean, std=model.y_scaling.scale * jnp.sqrt(variance).reshape(mean.shape))


@jax.jit
def _interval(p: Predictive, level: Array) -> tuple[Array, Array]:
    half = -special.ndtri((1 - level.astype(p.std.dtype)) / 2) * p.std
    return p.mean - half, p.mean + half


@jax.jit
def _log_prob(p: Predictive, y: Array) -> Array:
    # Standardised first: the square of a very large or small unit would leave the dtype.
    return stats.norm.logpdf((y.astype(p.mean.dtype) - p.mean) / p.std) - jnp.log(p.std)
