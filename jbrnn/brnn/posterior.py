"""The end of a fit: the Laplace posterior at the final weights, and a verdict."""

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn import centering
from jbrnn.brnn.likelihoods.classes import Classes
from jbrnn.brnn.model import History, Model
from jbrnn.brnn.problem import Problem
from jbrnn.brnn.recipe import Iterate, Recipe
from jbrnn.core import device, rows, scaling, status, trees
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.networks.network import Architecture

_REFUSALS = (Status.NONFINITE_INPUT, Status.BAD_WEIGHTS, Status.BAD_LABELS)


def conclude(problem: Problem, recipe: Recipe, last: Iterate, history: History) -> Model:
    """Linearizes once more, at the final weights, and judges the fit."""
    spec, (theta, alpha, noise, pull) = problem.spec, last.result
    curvature = problem.exact().curvature(theta, noise)
    precision, shift = spec.prior.precision(alpha), None
    posterior = curvature.posterior(precision)
    if isinstance(spec.likelihood, Classes):
        shift = centering.shift(problem, theta, noise, precision, posterior.covariance)
    evidence = problem.log_evidence(theta, alpha, noise.beta, curvature.misfit, posterior)
    gamma = recipe.gamma(last.gamma, jnp.maximum(posterior.effective.sum(), 0))
    refused = jnp.stack([last.status == refusal for refusal in _REFUSALS]).any()
    flat = spec.likelihood.flat(curvature.misfit, problem.data, noise)
    targets = problem.count * (spec.network.outputs // noise.beta.size)  # For each beta.
    used = posterior.by_output.max() if noise.beta.ndim else gamma
    verdicts: list[tuple[Array, Status | Array]] = [
        (refused | (last.status == Status.NUMERICAL_FAILURE), last.status),
        (~jnp.isfinite(evidence), Status.NUMERICAL_FAILURE),
        (gamma < 0.5, Status.NO_SIGNAL),
        ((last.status == Status.CONVERGED) & flat, Status.NO_SIGNAL),
        (used > jnp.minimum(0.9 * targets, targets - 1), Status.INTERPOLATING),
        (last.status == Status.RUNNING, Status.EPOCH_LIMIT),
    ]
    void = jnp.where(refused, jnp.nan, jnp.zeros_like(gamma))  # Nothing may pass for a result.
    params = spec.unravel(theta + void)
    return Model(
        params=params,
        alpha=spec.prior.by_name(alpha + void),
        beta=noise.beta + void,
        gamma=gamma + void,
        log_evidence=evidence - problem.count * problem.log_unit() + void,
        epochs=last.epochs,
        status=status.first(verdicts, otherwise=last.status),
        history=history,
        rmse=problem.rmse(curvature.misfit) + void,
        x_scaling=problem.units.x,
        y_scaling=problem.units.y,
        relevance=relevance(spec.network, params, problem.data, problem.units.x)
        if spec.prior.by_input
        else None,
        thresholds=noise.cuts + void,
        _pull=pull,
        _shift=shift,
        _count=problem.count,
        _covariance=posterior.covariance,
        _dtype=theta.dtype,
        _network=spec.network,
        _likelihood=spec.likelihood,
        _prior=spec.prior,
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
