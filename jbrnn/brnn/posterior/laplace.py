"""The end of a fit: the Laplace posterior at the final weights, and the status."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.brnn import evidence
from jbrnn.brnn.epoch import Iterate
from jbrnn.brnn.marginal.base import Marginal
from jbrnn.brnn.model import Model
from jbrnn.brnn.posterior import centering, diagnostics
from jbrnn.brnn.problem import Hyperparameters, Problem
from jbrnn.core import cells, scaling, status
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.core.warping import Logged
from jbrnn.likelihoods.base import Errors
from jbrnn.likelihoods.classes import Classes

_REFUSALS = (Status.NONFINITE_INPUT, Status.BAD_WEIGHTS, Status.BAD_LABELS, Status.LEVELS_LEFT_OUT)


def model(
    problem: Problem,
    flat: Array,
    hyper: Hyperparameters,
    last: Iterate,
    interrupted: Array | bool,
    data: Rows,
) -> Model:
    """Linearizes once more, at the final parameters and in full precision."""
    config, partition, n = problem.config, problem.partition, problem.observations
    exact = problem.method._replace(solver=problem.method.solver._thorough())
    problem = problem.replace(method=exact)
    linearization, inverse, found = evidence.laplace(problem, flat, hyper.alpha)
    noise, loss, shift = problem.noise_at(flat), linearization.loss, None
    gamma = last.gamma if problem.evidence.reports_last_epoch else jnp.maximum(found.gamma, 0)
    process, free, beta = None, 0, hyper.beta
    if isinstance(problem, Marginal):
        process, loss, gamma, beta = problem.posterior(flat, hyper, inverse)
        free = config.network.outputs if problem.has_constant else 0
    elif isinstance(config.likelihood, Classes) and not (partition.improper or config.at_mode):
        shift = centering.shift(problem, linearization, hyper.alpha, inverse.covariance)
    if problem.moves_beta and exact.solver._estimates(problem.unravel.size):
        beta = _for_final_gamma(problem, beta, loss.aux, last.gamma, gamma)
    refused = jnp.stack([last.status == refusal for refusal in _REFUSALS]).any()
    whole = cells.with_means(data) if config.has_gaps else data
    errors = Errors(loss.aux.for_beta) if isinstance(problem.y_scaling, Logged) else loss.aux
    is_flat = config.likelihood._is_flat(loss.value, errors, whole, noise, problem.spread.center)
    no_signal = (gamma < free + 0.5) | ((last.status == Status.CONVERGED) & is_flat)
    if not config.standardize:  # A constant, such as a residual's 0, is then like any target.
        no_signal &= jnp.any(scaling.unit_range(whole.y, data.weights, data.axis).scale > 0)
    used = evidence.gamma_by_beta(problem, inverse) if noise.beta.ndim else gamma
    # A kernel's evidence is exact, and may well favour a curve through all rows.
    interpolates = jnp.any(used > jnp.minimum(0.9 * n, n - 1))
    interpolates &= process is None and data.noise is None
    predicts_from = process and (process.weights, process.calibration, process.profile)
    is_finite = _is_finite(found.log_evidence, flat, beta, gamma, shift, predicts_from)
    endings: list[status.Case] = [
        (refused | (last.status == Status.NUMERICAL_FAILURE), last.status),
        (~is_finite, Status.NUMERICAL_FAILURE),
        (interrupted & (last.status == Status.RUNNING), Status.INTERRUPTED),
        (no_signal, Status.NO_SIGNAL),
        (interpolates, Status.INTERPOLATING),
        (last.status == Status.RUNNING, Status.EPOCH_LIMIT),
    ]
    void = jnp.where(refused, jnp.nan, jnp.zeros_like(gamma))  # Nothing may pass for a result.
    params = problem.weights(flat + void)
    fitted = Model(
        params=params,
        alpha=partition.by_name(hyper.alpha + void),
        beta=beta + void,
        gamma=gamma + void,
        log_evidence=found.log_evidence - problem.count * problem.log_unit + void,
        epochs=last.steps,
        status=status.first(endings, otherwise=last.status),
        history=last.log.read(last.steps),
        rmse=problem.rmse(loss) + void,
        x_scaling=problem.x_scaling,
        y_scaling=problem.y_scaling,
        relevance=None,
        thresholds=noise.thresholds + void,
        _occam=hyper.occam,
        _shift=shift,
        _count=problem.count / (process.share if process else 1),
        _process=process and dataclasses.replace(process, weights=process.weights + void),
        _range=lax.stop_gradient(scaling.unit_range(data.x, data.weights, data.axis)),
        _covariance=inverse.covariance,
        _dtype=flat.dtype,
        _network=config.network,
        _likelihood=config.likelihood,
        _prior=partition,
        _standardize=config.standardize,
    )
    return dataclasses.replace(
        fitted,
        relevance=diagnostics.relevance(fitted, data) if diagnostics.ranks_inputs(fitted) else None,
        _pattern=diagnostics.pattern(fitted, whole),
    )


def _for_final_gamma(
    problem: Problem, beta: Array, errors: Errors, rough: Array, final: Array
) -> Array:
    """Returns beta as it would be if its updates had known the final gamma, unless it is held."""
    likelihood, n = problem.config.likelihood, problem.observations
    gammas = (jnp.minimum(gamma / beta.size, 0.95 * n) for gamma in (rough, final))
    before, after = (likelihood._next_beta(beta, errors, gamma, n) for gamma in gammas)
    ratio = after / before
    return jnp.where((problem.evidence.hold == 0) & (ratio > 0), ratio * beta, beta)


def _is_finite(*results: PyTree) -> Array:
    """Returns whether all that a prediction is made of is finite."""
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(results)]).all()
