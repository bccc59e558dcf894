"""The end of a fit: the Laplace posterior at the final weights, and the status."""

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn import evidence
from jbrnn.brnn.epoch import Iterate
from jbrnn.brnn.model import Model
from jbrnn.brnn.posterior import centering
from jbrnn.brnn.problem import Hyperparameters, Problem
from jbrnn.core import device, rows, scaling, status, trees
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.likelihoods.classes import Classes
from jbrnn.networks.network import Architecture

_REFUSALS = (Status.NONFINITE_INPUT, Status.BAD_WEIGHTS, Status.BAD_LABELS)


def model(
    problem: Problem, flat: Array, hyper: Hyperparameters, last: Iterate, interrupted: Array | bool
) -> Model:
    """Linearizes once more, at the final parameters and in full precision."""
    config, partition = problem.config, problem.partition
    data, n = problem.rows, problem.observations
    exact = problem.method._replace(solver=problem.method.solver.replace(mixed_precision=False))
    problem = problem.replace(method=exact)
    linearization, inverse, found = evidence.laplace(problem, flat, hyper.alpha)
    noise, loss, shift = problem.noise_at(flat), linearization.loss, None
    if isinstance(config.likelihood, Classes) and not partition.improper:
        shift = centering.shift(problem, flat, partition.precision(hyper.alpha), inverse.covariance)
    gamma = last.gamma if problem.evidence.reports_last_epoch else jnp.maximum(found.gamma, 0)
    refused = jnp.stack([last.status == refusal for refusal in _REFUSALS]).any()
    is_flat = config.likelihood._is_flat(*loss, data, noise, problem.spread.center)
    no_signal = (gamma < 0.5) | ((last.status == Status.CONVERGED) & is_flat)
    if not config.standardize:  # A constant, such as a residual's 0, is then like any target.
        no_signal &= jnp.any(scaling.unit_range(data.y, data.weights, data.axis).scale > 0)
    used = evidence.gamma_by_beta(problem, inverse).max() if noise.beta.ndim else gamma
    endings: list[status.Case] = [
        (refused | (last.status == Status.NUMERICAL_FAILURE), last.status),
        (~jnp.isfinite(found.log_evidence), Status.NUMERICAL_FAILURE),
        (interrupted & (last.status == Status.RUNNING), Status.INTERRUPTED),
        (no_signal, Status.NO_SIGNAL),
        (used > jnp.minimum(0.9 * n, n - 1), Status.INTERPOLATING),
        (last.status == Status.RUNNING, Status.EPOCH_LIMIT),
    ]
    void = jnp.where(refused, jnp.nan, jnp.zeros_like(gamma))  # Nothing may pass for a result.
    params = problem.unravel(flat + void)
    return Model(
        params=params,
        alpha=partition.by_name(hyper.alpha + void),
        beta=hyper.beta + void,
        gamma=gamma + void,
        log_evidence=found.log_evidence - problem.count * problem.log_unit + void,
        epochs=last.steps,
        status=status.first(endings, otherwise=last.status),
        history=last.log.read(last.steps),
        rmse=problem.rmse(loss) + void,
        x_scaling=problem.x_scaling,
        y_scaling=problem.y_scaling,
        relevance=relevance(config.network, params, data, problem.x_scaling)
        if partition.has_axes
        else None,
        thresholds=noise.thresholds + void,
        _occam=hyper.occam,
        _shift=shift,
        _count=problem.count,
        _covariance=inverse.covariance,
        _dtype=flat.dtype,
        _network=config.network,
        _likelihood=config.likelihood,
        _prior=partition,
        _standardize=config.standardize,
    )


def relevance(network: Architecture, params: PyTree, data: Rows, units: Scaling) -> Array:
    """The outputs' root-mean-square slope along each input, over these scaled rows."""
    x = data.x

    def term(part: Rows) -> Array:
        slope = jax.jacrev(lambda row: network.apply(params, row[None])[0])
        slopes = jax.vmap(slope)(trees.varying_like(part.x, params))
        return rows.sums(jnp.mean(slopes**2, axis=1), part.weights)

    chunk = device.chunk_rows(network.outputs * (x.shape[1] + 100) * x.dtype.itemsize)
    squares = rows.total(term, data, chunk=chunk) / rows.count(data.weights, data.axis)
    return jnp.where(units.scale > 0, scaling.root(squares), 0)
