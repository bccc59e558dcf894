"""From a fit's arguments to its setup and its first state: afresh, or from another model."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jbrnn import lm
from jbrnn.auto import second_member
from jbrnn.auto.counting import Counting
from jbrnn.brnn import costs, latent_start, units
from jbrnn.brnn.request import Arguments, Spec, WarmStart
from jbrnn.core import axes, checks, parts, rows, status, trees
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree, Unravel, pytree, static
from jbrnn.inference import loop, ridge
from jbrnn.inference.loop import Setup
from jbrnn.inference.mackay import MacKay
from jbrnn.inference.no_latent import NoLatent
from jbrnn.inference.plateau import Plateau
from jbrnn.inference.state import Hyperparameters, Point, State
from jbrnn.inference.training import Training
from jbrnn.likelihoods.noise import Noise
from jbrnn.networks import subset
from jbrnn.networks.dense import Dense
from jbrnn.networks.mean import Mean
from jbrnn.priors.base import Prior
from jbrnn.priors.partition import FIXED

_KEY_OF_SECOND_MEMBER = 2**16  # The kernels fold in their positions.


class Second(NamedTuple):
    """The plan of a second member, with its key and any start. An ensemble has those by member."""

    plan: second_member.Plan
    key: Array
    start: second_member.Start | None


@pytree
class Fit:
    """All that the members of a fit share.

    Attributes:
        counting: How the policy has counted the rows.
        checks_ridge: Whether the network is compared with ridge regression at the end.
        has_ridge: Whether the model carries that alternative, if only for its structure.
        working_bytes: One member's working memory.
    """

    spec: Spec
    setup: Setup
    counting: Counting | None
    second: Second | None
    checks_ridge: bool = static()
    has_ridge: bool = static()
    working_bytes: int = static()


def begin(arguments: Arguments) -> tuple[Fit, State]:
    """Returns the fit and its first state, which for an ensemble has a leading axis."""
    arguments = _the_same_on_all_shards(arguments)
    spec = arguments.spec
    fit, fault = _fit(arguments)

    def of_member(key: Array, start: WarmStart | None) -> State:
        state = _first_state(fit, arguments._replace(key=key, start=start), fault)
        return axes.varying_like(state, (state, fit), arguments.table.axis)

    if spec.members > 1:
        keys = jax.random.split(arguments.key, spec.members)
        state = jax.vmap(of_member)(keys, arguments.start)
    else:
        state = of_member(arguments.key, arguments.start)
    if arguments.terms is None:
        fit = _with_input_grams(fit, jnp.atleast_2d(state.optimizer.params)[0])
    return fit, state


def with_given(
    training: Training, hyper: Hyperparameters, alpha: PyTree, beta: PyTree
) -> Hyperparameters:
    """Puts in a user's alpha and beta, where they are not None. One that is not positive is NaN."""
    if alpha is not None:
        if training.partition.improper:
            raise ValueError('prior="none" has no alpha. Leave one of them out.')
        if not isinstance(alpha, Mapping):
            alpha = {name: alpha for name in training.partition.shapes if name != FIXED}
        alpha = training.partition.replaced(hyper.alpha, alpha)
        hyper = hyper._replace(alpha=jnp.where(alpha > 0, alpha, jnp.nan))
    if beta is not None:
        if not training.likelihood.learns_beta:
            raise ValueError(f"{training.likelihood} has no beta. Leave it out.")
        checks.shaped("beta", beta, hyper.beta.shape, ())
        beta = jnp.zeros_like(hyper.beta) + jnp.asarray(beta, hyper.beta.dtype)
        hyper = hyper._replace(beta=jnp.where(beta > 0, beta, jnp.nan))
    return hyper


def _the_same_on_all_shards(arguments: Arguments) -> Arguments:
    """Gives every shard the first one's key and settings, in the fit's dtype."""
    table = arguments.table
    names = "method", "rules", "start", "alpha", "beta"
    settings: dict[str, Any] = trees.cast(
        {name: getattr(arguments, name) for name in names}, table.dtype
    )
    settings["key"] = arguments.key
    return arguments._replace(**axes.first(settings, table.axis))


def _fit(arguments: Arguments) -> tuple[Fit, Array]:
    """Scales the rows, and returns the fit with any fault that it has found in them."""
    spec = arguments.spec
    dtype = arguments.table.dtype
    raw = arguments.table.rows()
    validation = arguments.validation and trees.cast(arguments.validation.rows(), dtype)
    fault = _fault(spec, raw)
    raw = raw._replace(weights=rows.mask(raw.weights, raw.weights))  # So that 0 has no derivative.
    cost = costs.affordable(arguments, raw)
    solver = trees.cast(parts.as_arrays(cost.solver, dtype), dtype)
    arguments = arguments._replace(method=arguments.method._replace(solver=solver))
    if cost.needs_all_rows:
        raw = rows.gather(raw)
    sample_size = arguments.form.sample_size(arguments.table.length)
    counting = spec.policy.counting(raw, sample_size, spec.likelihood)
    if counting is not None:
        raw = raw._replace(weights=raw.weights * counting.weight_scale)

    training = _training(arguments, raw, validation)
    if spec.has_gaps:
        fault = status.or_else(fault, ~jnp.all(training.counts > 1), Status.BAD_WEIGHTS)
    if validation is not None:
        of_validation = spec.observations.fault(validation)
        fault = status.or_else(fault, of_validation != Status.RUNNING, of_validation)
    if arguments.terms is None:
        setup = Setup(training, arguments.rules, NoLatent(spec.stays_at_mode))
    else:
        setup, is_refused = latent_start.setup(arguments, training, raw, counting)
        fault = status.or_else(fault, is_refused, Status.LEVELS_LEFT_OUT)
    checks_ridge = _checks_ridge(arguments)
    fit = Fit(
        spec=spec,
        setup=setup,
        counting=counting,
        second=_second(arguments),
        checks_ridge=checks_ridge,
        has_ridge=checks_ridge or (arguments.start is not None and arguments.start.has_ridge),
        working_bytes=cost.working_bytes,
    )
    return fit, fault


def _second(arguments: Arguments) -> Second | None:
    if arguments.second is None:
        return None
    key = jax.random.fold_in(arguments.key, _KEY_OF_SECOND_MEMBER)
    if arguments.spec.members > 1:
        key = jax.random.split(key, arguments.spec.members)
    start = None if arguments.start is None else arguments.start.second
    return Second(arguments.second, key, start)


def _fault(spec: Spec, raw: Rows) -> Array:
    if spec.policy.has_relative_weights:
        raw = raw._replace(weights=checks.as_counts(raw.weights))
    return spec.observations.fault(raw)


def _training(arguments: Arguments, raw: Rows, validation: Rows | None) -> Training:
    spec = arguments.spec
    observations = spec.observations
    x_scaling = units.of_x(arguments, raw)
    if arguments.start is None:
        y_scaling = units.of_y(arguments, raw, validation, x_scaling)
    else:
        scalings = arguments.start.scalings
        old, y_scaling = trees.take(scalings, 0) if spec.members > 1 else scalings
        x_scaling = trees.where(old.scale > 0, old, x_scaling)  # A constant had no units yet.
    data = observations.scaled(raw, x_scaling, y_scaling)
    if validation is not None:
        validation = observations.scaled(validation, x_scaling, y_scaling)
    params = jax.eval_shape(spec.mean_function.init, arguments.key, x_scaling.scale)
    params = subset.uncertain(spec.mean_function, params)
    noise, log_jacobian = _with_known_variances(data, spec.likelihood.first_noise(data))
    return Training(
        rows=data,
        validation=validation,
        count=rows.count(data.weights, data.axis),
        counts=observations.counts(data),
        x_scaling=x_scaling,
        y_scaling=y_scaling,
        y_moments=units.moments_of_y(spec, raw),
        variance_for_effects=units.variance_for_effects(spec, data),
        log_jacobian=log_jacobian + units.mean_log_jacobian(y_scaling, data),
        validation_log_jacobian=units.mean_log_jacobian(y_scaling, validation),
        observations=observations,
        noise=noise,
        mean=Mean(
            function=spec.mean_function,
            unravel=Unravel.of(params),
            trained=trees.cast(arguments.trained, data.x.dtype),
        ),
        partition=spec.partition(params, arguments.table.inputs),
        method=arguments.method,
        is_held=jnp.asarray(arguments.rules.hold) > 0,
        is_standardized=bool(spec.standardize),
    )


def _with_known_variances(data: Rows, noise: Noise) -> tuple[Noise, Array | float]:
    """Returns the noise with the beta of their mean, and what they take off a row's log density."""
    if data.noise is None:
        return noise, 0.0
    weights = jnp.where(jnp.isnan(data.y), 0, data.weights[:, None])
    variances = jnp.where(weights > 0, data.noise, 1)
    sums = [jnp.sum(weights * values, axis=0) for values in (1, variances, jnp.log(variances))]
    n, total, total_of_logs = axes.add(sums, data.axis)
    excess = jnp.sum(total_of_logs - n * jnp.log(total / n))
    beta = (n / (2 * total)).reshape(noise.beta.shape)
    return noise._replace(beta=beta), excess / (2 * rows.count(data.weights, data.axis))


def _checks_ridge(arguments: Arguments) -> bool:
    """Returns whether the user has left a plain network's start, prior and stopping rule to us."""
    spec = arguments.spec
    table = arguments.table
    given = arguments.start, arguments.alpha, arguments.beta, arguments.validation, arguments.terms
    # Where the network needs the iterative solver, ridge's matrix may not fit either.
    is_iterative = isinstance(arguments.method.solver, lm.Iterative)
    return (
        isinstance(spec.mean_function, Dense)
        and spec.likelihood.has_normal_noise
        and not spec.has_gaps
        and table.noise is None
        and not (is_iterative and table.inputs > ridge.FEW_INPUTS)
        and spec.prior == Prior()
        and type(arguments.rules) is MacKay
        and type(arguments.method.stopping) is Plateau
        and all(argument is None for argument in given)
    )


def _first_state(fit: Fit, arguments: Arguments, fault: Array) -> State:
    """Returns that of the member whose key and start are in the arguments."""
    training = fit.setup.training
    rules = fit.setup.rules
    function = training.mean.function
    if training.mean.trained is None:
        is_varying = (training.x_scaling.scale > 0).astype(training.count.dtype)
        drawn = rules.draw(function, arguments.key, is_varying, lax.stop_gradient(training.count))
    else:
        drawn = subset.uncertain(function, training.mean.trained)
    params, _ = ravel_pytree((drawn, training.noise.thresholds))
    alpha, beta = lax.stop_gradient(rules.first(training, params))
    no_occam = jnp.zeros_like(params, shape=training.mean.size)
    hyper = Hyperparameters(training.with_flat_priors(alpha), beta, no_occam)
    first_precision = training.precision(hyper)

    if arguments.start is not None:
        params, hyper = _warm_point(training, arguments.start, hyper.alpha)
    else:
        drawn = fit.spec.policy.first_weights(drawn, fit.setup.scheme)
        params, _ = ravel_pytree((drawn, training.noise.thresholds))
        # alpha means little apart from a known beta, and kernel terms have chosen theirs.
        if arguments.alpha is not None or arguments.terms is not None:
            hyper = hyper._replace(beta=training.noise.beta)
    if training.rows.noise is not None:
        hyper = hyper._replace(beta=training.noise.beta)
    hyper = with_given(training, hyper, arguments.alpha, arguments.beta)
    if training.partition.improper:
        hyper = hyper._replace(alpha=jnp.zeros_like(alpha), occam=no_occam)

    state = loop.first_state(fit.setup, Point(params, hyper), fit.spec.epochs, first_precision)
    if training.partition.has_axes and arguments.start is None:
        state = state._replace(is_tied=jnp.ones((), bool))
    return state._replace(optimizer=state.optimizer._replace(status=fault))


def _warm_point(training: Training, start: WarmStart, default_alpha: Array) -> Point:
    """Returns a model's point. A new group's alpha is the geometric mean of its old ones."""
    params, _ = ravel_pytree((start.params, start.noise.thresholds))
    old = start.partition
    new = training.partition
    alpha = default_alpha
    if not old.improper:
        alpha = old.flat(start.alpha)
    if not old.improper and old.runs != new.runs:
        log_alphas = jnp.log(old.precision(alpha) / 2)
        alpha = jnp.exp(new.totals(log_alphas) / new.totals(jnp.ones_like(params)))
    return Point(params, Hyperparameters(alpha, start.noise.beta, start.occam))


def _with_input_grams(fit: Fit, params: Array) -> Fit:
    """Gives the solver what all steps of a plain network share in the dual form."""
    training = fit.setup.training
    solver = training.method.solver
    residuals = axes.length(training.rows.weights, training.rows.axis) * training.outputs
    if training.partition.has_axes or not solver.takes_dual_form(residuals, training.mean.size):
        return fit
    _, jacobian = training.mean.linearize(params, training.rows.x)
    method = training.method._replace(solver=solver.with_input_grams(jacobian))
    setup = fit.setup._replace(training=dataclasses.replace(training, method=method))
    return dataclasses.replace(fit, setup=setup)
