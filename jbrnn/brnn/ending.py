"""From the last state of a fit to its model, with the status that says how the fit went."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import lm
from jbrnn.auto import ridge_check
from jbrnn.auto.second_member import First
from jbrnn.brnn.start import Fit
from jbrnn.core import cells, scaling, status, trees
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.core.warping import Logged
from jbrnn.inference import fixed_point, laplace, loop, mackay
from jbrnn.inference.no_latent import WholeFit
from jbrnn.inference.reml import REML
from jbrnn.inference.scheme import Conclusion
from jbrnn.inference.state import Hyperparameters, Point, State
from jbrnn.inference.training import Training
from jbrnn.likelihoods.noise import Errors, Noise
from jbrnn.lm import implicit
from jbrnn.networks import fixed
from jbrnn.networks.network import row_format_of
from jbrnn.posterior import diagnostics
from jbrnn.posterior.model import Model

_REFUSALS = (Status.NONFINITE_INPUT, Status.BAD_WEIGHTS, Status.BAD_LABELS, Status.LEVELS_LEFT_OUT)


class _Figures(NamedTuple):
    """What a model reports of its fit, which is ridge regression's where that has won."""

    beta: Array
    gamma: Array
    gamma_by_beta: Array
    log_evidence: Array
    loss: lm.Loss


def model(
    fit: Fit, last: State, evaluation: PyTree, interrupted: Array | bool, first: State | None = None
) -> First:
    """Returns one member's model, with what any second member needs of its fit.

    Args:
        evaluation: That of the loop's last round.
        first: Given this state, the model has the derivatives of the fit's end in it and the fit.
    """
    training = fit.setup.training
    point = loop.final_point(fit.setup, last)
    if first is not None and evaluation is None:
        point = _with_derivatives(training, point, first.hyper, last.status)
    elif first is not None and isinstance(fit.setup.scheme, REML):
        problem = fixed_point.Problem(training, fit.setup.scheme, first.hyper)
        end = fixed_point.End(point, evaluation)
        point, evaluation = fixed_point.with_derivatives(problem, end, last.status)
    conclusion = fit.setup.scheme.conclude(training, point, evaluation)
    params, hyper = conclusion.point
    calibration, beta = fit.spec.policy.calibrated(training, conclusion, fit.counting)
    figures = _figures(fit, last, conclusion, beta)
    ridge = None
    if fit.has_ridge:
        verdict = ridge_check.verdict(training, last, is_wanted=fit.checks_ridge)
        ridge = verdict.alternative
        if fit.checks_ridge:
            figures = trees.where(ridge.is_chosen, _Figures(*verdict[1:]), figures)

    is_refused = jnp.stack([last.status == refusal for refusal in _REFUSALS]).any()

    def unless_refused(values: Array) -> Array:
        """Nothing may pass for a result."""
        return jnp.where(is_refused, jnp.nan, values)

    latent = conclusion.latent
    if latent is not None:
        latent = dataclasses.replace(latent, weights=unless_refused(latent.weights))
    data = training.rows
    fitted = Model(
        params=training.mean.weights(unless_refused(params)),
        alpha=training.partition.by_name(unless_refused(hyper.alpha)),
        beta=unless_refused(figures.beta),
        gamma=unless_refused(figures.gamma),
        log_evidence=unless_refused(training.in_units_of_y(figures.log_evidence)),
        epochs=last.steps,
        status=last.status,
        history=last.log.read(last.steps),
        rmse=unless_refused(training.rmse(figures.loss.aux)),
        x_scaling=training.x_scaling,
        y_scaling=training.y_scaling,
        relevance=None,
        thresholds=unless_refused(params[training.mean.size :]),
        ridge=ridge,
        occam=hyper.occam,
        shift=conclusion.shift,
        covariance=conclusion.inverse.covariance,
        count=training.count if calibration is None else training.count / calibration.weight_scale,
        offset=training.mean.offset,
        latent=latent,
        noise_correlation=conclusion.noise_correlation,
        variance_error_factor=conclusion.variance_errors,
        calibration=calibration,
        input_range=_input_range(training),
        dtype=params.dtype,
        mean_function=training.mean.function,
        likelihood=training.likelihood,
        partition=training.partition,
        standardize=fit.spec.standardize,
    )
    whole = cells.with_means(data) if fit.spec.has_gaps else data
    is_final = is_refused | (last.status == Status.NUMERICAL_FAILURE)
    ending = _status(
        training, fitted, figures, whole, training.noise_at(conclusion.point), interrupted
    )
    fitted = dataclasses.replace(
        fitted,
        status=jnp.where(is_final, last.status, ending),
        relevance=diagnostics.relevance(fitted, data) if diagnostics.ranks_inputs(fitted) else None,
        residual_correlation=diagnostics.residual_correlation(fitted, whole),
    )
    if fit.second is None:
        return First(fitted, None)
    assert conclusion.left_out is not None
    assert fit.counting is not None
    return First(fitted, conclusion.left_out(fit.counting.observations(data.weights)).marginals)


def _input_range(training: Training) -> Scaling | None:
    """Returns the range of each column, unless the rows are no table."""
    if row_format_of(training.mean.function) is not None:
        return None
    data = training.rows
    return lax.stop_gradient(scaling.unit_range(data.x, data.weights, data.axis))


def _figures(fit: Fit, last: State, conclusion: Conclusion, beta: Array) -> _Figures:
    training = fit.setup.training
    gamma = last.gamma if fit.setup.rules.reports_last_epoch else conclusion.gamma
    if training.method.solver.only_estimates(training.mean.size):
        beta = _for_final_gamma(training, beta, conclusion.loss.aux, last.gamma, gamma)
    by_beta = laplace.gamma_by_beta(training, conclusion.inverse) if beta.ndim else gamma
    return _Figures(beta, gamma, by_beta, conclusion.log_evidence, conclusion.loss)


def _for_final_gamma(
    training: Training, beta: Array, errors: Errors, rough: Array, final: Array
) -> Array:
    """Returns beta as it would be if its updates had known the final gamma."""

    def updated(gamma: Array) -> Array:
        by_beta = jnp.minimum(gamma / beta.size, 0.95 * training.targets_per_beta)
        return mackay.next_beta(training, beta, errors, by_beta)

    return beta * (updated(final) / updated(rough))


def _status(
    training: Training,
    fitted: Model,
    figures: _Figures,
    data: Rows,
    noise: Noise,
    interrupted: Array | bool,
) -> Array:
    """Returns the status of a fit that has not been refused. `fitted` has the loop's own."""
    stopped = fitted.status
    predicts_from = [fitted.params, fitted.thresholds, fitted.shift, fitted.calibration]
    if fitted.latent is not None:
        predicts_from += [fitted.latent.weights, fitted.latent.expansion()[1]]
    results = jax.tree.leaves((figures.log_evidence, figures.beta, figures.gamma, predicts_from))
    is_finite = jnp.isfinite(jnp.concatenate([leaf.ravel() for leaf in results])).all()

    errors = figures.loss.aux
    if isinstance(training.y_scaling, Logged):
        errors = Errors(errors.for_beta)
    center = training.y_moments.center
    is_flat = training.likelihood.explains_nothing(figures.loss.value, errors, data, noise, center)
    has_intercept = fitted.latent is not None and fixed.learns_intercept(fitted.mean_function)
    has_no_signal = figures.gamma < has_intercept * training.outputs + 0.5
    has_no_signal |= (stopped == Status.CONVERGED) & is_flat
    if not training.is_standardized:  # A constant, such as a residual's 0, is then like any target.
        has_no_signal &= jnp.any(scaling.unit_range(data.y, data.weights, data.axis).scale > 0)

    endings: list[status.Case] = [
        (~is_finite, Status.NUMERICAL_FAILURE),
        (interrupted & (stopped == Status.RUNNING), Status.INTERRUPTED),
        (has_no_signal, Status.NO_SIGNAL),
    ]
    # A kernel's evidence is exact, and may well favour a curve through all rows.
    if fitted.latent is None and data.noise is None:
        n = training.targets_per_beta
        interpolates = jnp.any(figures.gamma_by_beta > jnp.minimum(0.9 * n, n - 1))
        endings.append((interpolates, Status.INTERPOLATING))
    endings.append((stopped == Status.RUNNING, Status.EPOCH_LIMIT))
    return status.first(endings, otherwise=stopped)


def _with_derivatives(
    training: Training, point: Point, first: Hyperparameters, stopped: Array
) -> Point:
    """Returns the point with the derivatives of a minimum, which a held fit ends at.

    Where `hold` is itself on the device, a fit that was not held cannot raise. Its derivatives are
    NaN.
    """
    derivative = jnp.where(training.is_held, 1, jnp.nan).astype(point.params.dtype)
    hyper = jax.tree.map(functools.partial(_following, derivative), first, point.hyper)
    if training.rows.noise is not None:
        hyper = hyper._replace(beta=first.beta)
    problem = WholeFit(training).problem(training.mean, hyper.beta)
    problem = problem.replace(precision=training.precision(hyper))
    params = implicit.minimum(problem, training.method.solver, point.params, stopped)
    return Point(_following(derivative, params, lax.stop_gradient(params)), hyper)


@jax.custom_jvp
def _following(derivative: Array, source: Array, value: Array) -> Array:
    """Returns the value, with this derivative in the source."""
    return value


_following.defjvps(None, lambda tangent, _, derivative, *__: derivative * tangent, None)
