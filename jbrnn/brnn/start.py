"""From a fit's arguments to its problem and its first iterate: afresh, or from another model."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jbrnn import lm
from jbrnn.brnn import data as inputs
from jbrnn.brnn import fallback, ridge
from jbrnn.brnn.arguments import SCALERS, Arguments, WarmStart
from jbrnn.brnn.config import Config
from jbrnn.brnn.epoch import Best, Iterate
from jbrnn.brnn.marginal import automatic
from jbrnn.brnn.marginal import start as marginal
from jbrnn.brnn.marginal.base import OFF, Marginal
from jbrnn.brnn.marginal.inducing import Inducing
from jbrnn.brnn.model import History
from jbrnn.brnn.problem import Hyperparameters, Problem, scaled
from jbrnn.core import axes, cells, checks, parts, rows, scaling, trees, warping
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaler, Scaling
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree, Unravel
from jbrnn.core.warping import Units
from jbrnn.likelihoods import Noise, StudentT
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.lm.loop import Log
from jbrnn.networks import fixed, subset
from jbrnn.priors.partition import FIXED


def begin(arguments: Arguments) -> tuple[Problem, Iterate]:
    """An ensemble's members share the problem, and their iterates have a leading axis."""
    key, table, config, method, evidence, validation, *given, kernel, trained = arguments
    settings: PyTree = trees.cast((method, evidence, *given), table.dtype)
    key, rest = axes.first((key, settings), table.axis)
    arguments = Arguments._make(
        (key, table, config, *rest[:2], validation, *rest[2:], kernel, trained)
    )
    problem, fault = _problem(arguments)
    varying, count = (problem.x_scaling.scale > 0).astype(table.dtype), problem.count

    def member(key: Array, start: WarmStart | None) -> Iterate:
        drawn = arguments.evidence.draw(config.network, key, varying, lax.stop_gradient(count))
        drawn = drawn if trained is None else subset.uncertain(config.network, problem.trained)
        first = _first(problem, arguments._replace(start=start), drawn, fault)
        return axes.varying_like(first, (first, problem), table.axis)

    if config.members > 1:
        first = jax.vmap(member)(jax.random.split(key, config.members), arguments.start)
    else:
        first = member(key, arguments.start)
    if problem.partition.has_axes or isinstance(problem, Marginal):
        return problem, first
    params, q = jnp.atleast_2d(first.optimizer.params)[0], config.network.outputs
    solver = problem.method.solver._prepared(problem, params, q, problem.unravel.size)
    return problem.replace(method=problem.method._replace(solver=solver)), first


def _problem(arguments: Arguments) -> tuple[Problem, Array]:
    """Scales the rows, and finds any fault in them."""
    _, table, config, method, evidence, validation, start, *_ = arguments
    raw, likelihood = table.rows(), config.likelihood
    is_automatic = arguments.kernel is not None and arguments.kernel.are_calibrated
    checked = raw._replace(weights=checks.as_counts(raw.weights)) if is_automatic else raw
    fault, held_out = inputs.fault(checked, likelihood, config.has_gaps), None
    raw = raw._replace(weights=rows.mask(raw.weights, raw.weights))  # So that 0 has no derivative.
    solver, is_whole, working_bytes = config.cost(method.solver, raw)
    method = method._replace(solver=trees.cast(parts.as_arrays(solver, table.dtype), table.dtype))
    raw = rows.gather(raw) if is_whole else raw
    if arguments.kernel is not None:
        counting = automatic.counting(arguments, raw)
        raw = raw._replace(weights=raw.weights * counting.share)
    x_scaling, spread = _x_scaling(arguments, raw), scaling.identity(raw.y, raw.weights)
    y_scaling: Units = spread
    if config.standardize:
        y_scaling = _y_scaling(config, raw, x_scaling)
        y_scaling = (
            y_scaling if start else automatic.y_scaling(arguments, raw, x_scaling, y_scaling)
        )
    else:
        spread = lax.stop_gradient(_spread(config, scaling.standard, raw))
    if not isinstance(likelihood, Continuous | Classes):
        spread = Scaling(*jnp.zeros(2, table.dtype))
    if start is not None:  # An input that was constant has no units yet.
        old, y_scaling = trees.take(start.scalings, 0) if config.members > 1 else start.scalings
        x_scaling = trees.where(old.scale > 0, old, x_scaling)
    data = scaled(raw, x_scaling, y_scaling, likelihood, config.has_gaps)
    count = counts = rows.count(data.weights, data.axis)
    if config.has_gaps:
        counts = cells.counts(data)
        lacking = (fault == Status.RUNNING) & ~jnp.all(counts > 1)
        fault = jnp.where(lacking, Status.BAD_WEIGHTS.value, fault)
    if validation is not None:
        held_out = trees.cast(validation.rows(), table.dtype)
        fault = jnp.where(
            fault == Status.RUNNING, inputs.fault(held_out, likelihood, config.has_gaps), fault
        )
        held_out = scaled(held_out, x_scaling, y_scaling, likelihood, config.has_gaps)
    params = jax.eval_shape(config.network.init, arguments.key, x_scaling.scale)
    params = subset.uncertain(config.network, params)
    noise, log_noise = _known(data, likelihood._start(data))
    problem = Problem(
        rows=data,
        validation=held_out,
        count=count,
        counts=counts,
        x_scaling=x_scaling,
        y_scaling=y_scaling,
        spread=spread,
        noise=noise,
        method=method,
        evidence=evidence,
        config=config,
        partition=config.partition(params, table.inputs),
        unravel=Unravel.of(params),
        working_bytes=working_bytes,
        falls_back=fallback.applies(arguments._replace(method=method)),
        log_noise=log_noise,
        trained=trees.cast(arguments.trained, table.dtype),
        precision=jnp.zeros((), table.dtype),
    )
    if arguments.kernel is not None:
        problem = marginal.with_terms(problem, arguments, raw, counting)
    if isinstance(problem, Inducing):
        is_left_out = (fault == Status.RUNNING) & problem.leaves_out_levels()
        fault = jnp.where(is_left_out, Status.LEVELS_LEFT_OUT.value, fault)
    return problem, fault


def _x_scaling(arguments: Arguments, raw: Rows) -> Units:
    """Kernels take indicators and counts of alleles unscaled, and codes as they are.

    An exposure gets the scale of a constant, and so is no input.
    """
    x, _, weights, axis, _ = raw
    standardize, terms = arguments.config.standardize, arguments.kernel
    if standardize == "robust":
        linear = np.isin(np.arange(x.shape[1]), fixed.columns_of(arguments.config.network))
        units: Units = warping.robust(x, weights, axis, linear)
    elif terms is not None and standardize and standardize != "range":
        scaler = scaling.without_wild_values if terms.are_of_distances else scaling.standard
        units = scaling.keeping_counts(x, weights, axis, scaler)[0]
    elif standardize is True:
        units = scaling.without_wild_values(x, weights, axis)
    else:
        units = SCALERS[standardize](x, weights, axis)
    codes = np.isin(np.arange(x.shape[1]), terms.codes if terms else ())
    exposure = np.arange(x.shape[1]) == inputs.exposure(arguments.config.likelihood)
    if not (codes | exposure).any():
        return units
    units = jax.tree.map(lambda a: jnp.where(codes | exposure, 0, a), units)
    change = {"scale": jnp.where(codes, 1, units.scale)}
    return (
        units._replace(**change)
        if isinstance(units, Scaling)
        else dataclasses.replace(units, **change)
    )


def _spread(config: Config, scaler: Scaler, raw: Rows) -> Scaling:
    own = functools.partial(config.likelihood._scaling, scaler)
    return cells.by_column(own, raw) if config.has_gaps else own(raw)


def _y_scaling(config: Config, raw: Rows, x_scaling: Units) -> Scaling:
    """In robust units, Student's t would start by taking a real group for outliers, and stay."""
    found = _spread(config, SCALERS[config.standardize], raw).invertible()
    if not isinstance(config.likelihood, StudentT) or raw.x.shape[1] > ridge.FEW_INPUTS:
        return found
    x, y, weights, axis, _ = raw = cells.with_means(raw) if config.has_gaps else raw
    x, y = (rows.mask(units.apply(a), weights) for units, a in ((x_scaling, x), (found, y)))
    are_real = ridge.outliers_follow_inputs(lax.stop_gradient(Rows(x, y, weights, axis)))
    return trees.where(are_real, scaling.standard(raw.y, weights, axis).invertible(), found)


def _first(problem: Problem, arguments: Arguments, drawn: PyTree, fault: Array) -> Iterate:
    partition, start = problem.partition, arguments.start
    params = ravel_pytree((drawn, problem.noise.thresholds))[0]
    alpha, beta = lax.stop_gradient(problem.evidence.first(problem, params))
    alpha = problem.with_flat(alpha if problem.has_network else jnp.full_like(alpha, OFF))
    hyper = Hyperparameters(alpha, beta, jnp.zeros(problem.unravel.size, params.dtype))
    state = lm.init(problem.at(hyper), params, method=problem.method)
    if start is not None:
        params, old = ravel_pytree((start.params, start.noise.thresholds))[0], start.partition
        if not old.improper:
            alpha = old.flat(start.alpha)
        if not old.improper and old.runs != partition.runs:  # The geometric mean of the old ones.
            logs = partition.totals(jnp.log(old.precision(alpha) / 2))
            alpha = jnp.exp(logs / partition.totals(jnp.ones_like(params)))
        hyper = Hyperparameters(alpha, start.noise.beta, start.occam)
    elif arguments.alpha is not None or isinstance(problem, Marginal):
        # alpha means little apart from a known beta, and kernel terms have chosen theirs.
        hyper = hyper._replace(beta=problem.noise.beta)
    if problem.rows.noise is not None:
        hyper = hyper._replace(beta=problem.noise.beta)
    hyper = changed(problem, hyper, arguments.alpha, arguments.beta)
    if partition.improper:
        hyper = hyper._replace(alpha=jnp.zeros_like(alpha), occam=jnp.zeros_like(hyper.occam))
    if isinstance(problem, Inducing) and problem.terms.automatic and start is None:
        # The kernel has been learned alone, and may be too smooth to cancel a random network.
        params = ravel_pytree((automatic.silenced(drawn), problem.noise.thresholds))[0]
    if isinstance(problem, Marginal):
        hyper = hyper._replace(kernel=problem.first(params, hyper.beta))
    zero, blank = jnp.zeros_like(state.mu), History.blank([*partition.shapes], params.dtype)
    best = None if problem.validation is None else Best(params, hyper, zero + jnp.inf, state.steps)
    record = dataclasses.replace(
        blank, rmse=problem.y_scaling.scale, beta=beta, validation=best and zero
    )
    tied = jnp.ones((), bool) if partition.has_axes and start is None else None
    log = Log.like(record, problem.config.epochs)
    return Iterate(state._replace(params=params, status=fault), hyper, zero, tied, best, log)


def changed(problem: Problem, old: Hyperparameters, alpha: PyTree, beta: PyTree) -> Hyperparameters:
    """With a user's alpha and beta, where they are not None. One that is not positive is NaN."""
    if alpha is not None and problem.partition.improper:
        raise ValueError('prior="none" has no alpha. Leave one of them out.')
    if beta is not None and not problem.config.likelihood.learns_beta:
        raise ValueError(f"{problem.config.likelihood} has no beta. Leave it out.")
    if alpha is not None and not isinstance(alpha, Mapping):
        alpha = {name: alpha for name in problem.partition.shapes if name != FIXED}
    if alpha is not None:
        alpha = problem.partition.replaced(old.alpha, alpha)
        old = old._replace(alpha=jnp.where(alpha > 0, alpha, jnp.nan))
    if beta is not None:
        checks.shaped("beta", beta, old.beta.shape, ())
        beta = jnp.zeros_like(old.beta) + jnp.asarray(beta, old.beta.dtype)
        old = old._replace(beta=jnp.where(beta > 0, beta, jnp.nan))
    return old


def _known(data: Rows, noise: Noise) -> tuple[Noise, Array | float]:
    """With known variances, the beta of their mean, and the `Problem`'s `log_noise`."""
    if data.noise is None:
        return noise, 0.0
    counts = jnp.where(jnp.isnan(data.y), 0, data.weights[:, None])
    variances = jnp.where(counts > 0, data.noise, 1)
    each = (jnp.sum(counts * a, axis=0) for a in (1, variances, jnp.log(variances)))
    n, total, logs = axes.add(list(each), data.axis)
    log_noise = jnp.sum(logs - n * jnp.log(total / n)) / (2 * rows.count(data.weights, data.axis))
    return noise._replace(beta=(n / (2 * total)).reshape(noise.beta.shape)), log_noise
