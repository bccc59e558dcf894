"""The automatic model's second member, which has the network inside its kernel.

It starts from the first member's terms, with `Modulated` in place of the smooth and the piecewise
one, and is learned on local blocks. Its evidence cannot be trusted to choose between the two, since
it has hundreds of weights at their mode. So some rows are held out of its learning, and those
decide how much of the prediction is its own.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.auto import calibrating, stacking
from jbrnn.auto.counting import Counting
from jbrnn.auto.terms import DEEP, SMOOTH, STEPS
from jbrnn.core import rows, trees
from jbrnn.core.axes import Axis
from jbrnn.core.status import Status
from jbrnn.inference import block_ascent, held_kernels, loop, plateau
from jbrnn.inference.block_ascent import BlockAscent, Schedule
from jbrnn.inference.hyperpriors import FieldPriors, Hyperprior
from jbrnn.inference.log_variances import Limits, LogVariances
from jbrnn.inference.loop import Setup
from jbrnn.inference.state import Hyperparameters, Point, State
from jbrnn.inference.training import Training
from jbrnn.kernels.base import Kernel
from jbrnn.kernels.modulated import Modulated
from jbrnn.kernels.stationary import Piecewise
from jbrnn.kernels.terms import Terms
from jbrnn.latent.interface import Latent
from jbrnn.likelihoods.sites import Marginals
from jbrnn.posterior.model import Model

_LEAST_FRACTION = 0.01  # Of the variance beyond the linear terms, that either kernel starts with.
_FEATURES = 128  # Of the piecewise encoding, for all columns.
_FEATURES_FOR_CLASSES = 768  # Their blocks cost more anyway, and thresholds often decide.
_MOST_PIECES = 32
_ROWS_FOR_KNOTS = 2048
_HYPERPRIOR = Hyperprior(variances=0.1, common_lengths=1.0)


class Plan(NamedTuple):
    """The form of its posterior, how it is learned, and the shards that share that work."""

    form: Latent
    schedule: Schedule
    axis: Axis | None


class Start(NamedTuple):
    """What a fit whose hyperparameters are held keeps of a model's second member."""

    terms: Terms
    beta: Array
    weight: Array
    narrowing: Array

    @classmethod
    def of(cls, model: Model) -> "Start | None":
        if model.second is None:
            return None
        second = model.second.model
        return cls(second.terms, second.fitted_beta, model.second.weight, model.second.narrowing)


class First(NamedTuple):
    """The first member's model, and its outputs at each training row that is left out in turn."""

    model: Model
    left_out: Marginals | None


def begin(
    plan: Plan, setup: Setup, counting: Counting, first: First, key: Array, start: Start | None
) -> tuple[Setup, State]:
    """Returns the setup and the first state of the second member, from the first one's setup."""
    assert first.left_out is not None
    terms_key, blocks_key = jax.random.split(key)
    training, point = _without_network(setup.training, first.model)
    terms = _first_terms(terms_key, training, first.model)
    if start is not None:
        fresh = terms, point.hyper.beta
        terms, beta = trees.where(training.is_held, (start.terms, start.beta), fresh)
        point = point._replace(hyper=point.hyper._replace(beta=beta))
    training = dataclasses.replace(training, noise=training.noise_at(point))

    data = training.rows
    weights = jnp.where(stacking.held_out(data.weights), 0, data.weights)
    variance = terms.variances.sum(axis=0)
    if training.likelihood.has_additive_noise:
        variance = jnp.ones_like(variance) * training.y_moments.scale**2
    log_variances = LogVariances.of(
        training, terms, variance, _HYPERPRIOR, Limits(), estimates_variances=False
    )
    sites = None
    if not training.likelihood.has_normal_noise:
        sites = held_kernels.site_state_for(training, first.left_out)
    scheme = BlockAscent(
        form=plan.form,
        log_variances=log_variances,
        bulk_priors=FieldPriors.of(terms, bulk=True),
        first_terms=terms,
        first_sites=sites,
        blocks=block_ascent.drawn_blocks(
            blocks_key, plan.schedule, first.model.terms, data.x, weights
        ),
        step_lengths=block_ascent.step_lengths(plan.schedule, log_variances),
        weights=weights,
        means=training.mean.outputs(point.params, data.x),
        observations=counting.observations(data.weights),
        least_gain=held_kernels.least_gain(setup.training),
        axis=plan.axis,
    )
    second = Setup(training, setup.rules, scheme)
    state = loop.first_state(second, point, plan.schedule.steps, jnp.ones_like(point.params))
    # Where the first member has no result, the loop runs no round.
    status = jnp.where(jnp.isfinite(first.model.log_evidence), state.status, first.model.status)
    state = state._replace(optimizer=state.optimizer._replace(status=status))
    return second, state


def finish(
    counting: Counting, setup: Setup, last: State, first: First, start: Start | None
) -> Model:
    """Returns the first member's model, with the second and its weight."""
    assert first.left_out is not None
    training = setup.training
    conclusion = setup.scheme.conclude(training, last.point, None)
    assert conclusion.left_out is not None
    assert conclusion.latent is not None
    data = training.rows
    left_out = conclusion.left_out(counting.observations(data.weights))
    held_out = stacking.sample(data, first.left_out, left_out.marginals)
    params, hyper = conclusion.point
    noise = training.noise_at(conclusion.point)
    calibration, beta = calibrating.of_second_member(
        training, conclusion.latent.terms, noise, held_out.data, held_out.second, left_out, counting
    )
    second = dataclasses.replace(
        first.model,
        params=training.mean.weights(params),
        alpha=training.partition.by_name(hyper.alpha),
        beta=beta,
        gamma=conclusion.gamma,
        epochs=last.steps,
        history=last.log.read(last.steps),
        rmse=training.rmse(conclusion.loss.aux),
        occam=hyper.occam,
        shift=None,
        covariance=conclusion.inverse.covariance,
        latent=conclusion.latent,
        calibration=calibration,
        mean_function=training.mean.function,
        partition=training.partition,
    )
    member = stacking.weighed(training, first.model, second, held_out)
    kept = jnp.zeros_like(member.weight), jnp.ones_like(member.narrowing)
    if start is not None:
        kept = start.weight, start.narrowing
    weight, narrowing = trees.where(training.is_held, kept, (member.weight, member.narrowing))
    is_cut_short = (last.status == Status.RUNNING) & (first.model.status == Status.CONVERGED)
    return dataclasses.replace(
        first.model,
        status=jnp.where(is_cut_short, jnp.int32(Status.INTERRUPTED), first.model.status),
        second=dataclasses.replace(member, weight=weight, narrowing=narrowing),
    )


def _without_network(training: Training, first: Model) -> tuple[Training, Point]:
    """Returns the problem whose mean is the first member's constant, and its point."""
    no_weights = jnp.zeros_like(first.occam)
    alpha = jnp.ones_like(training.partition.totals(no_weights))
    hyper = Hyperparameters(alpha, first.fitted_beta, no_weights)
    linear, point = training.linear_part(Point(no_weights, hyper), holds_network=False)
    return dataclasses.replace(linear, method=plateau.until_settled(no_weights.dtype)), point


def _first_terms(key: Array, training: Training, first: Model) -> Terms:
    """Returns the first member's terms, with one `Modulated` for its smooth and piecewise ones."""
    terms = first.terms
    smooth = terms.names.index(SMOOTH)
    steps = terms.names.index(STEPS)
    noise = training.likelihood.noise_on_outputs(first.fitted_beta)
    least = _LEAST_FRACTION * (terms.variances[smooth] + terms.variances[steps] + noise)
    variances = jnp.maximum(terms.variances[smooth], least)
    ratio = jnp.exp(jnp.log(jnp.maximum(terms.variances[steps], least) / variances).mean())
    piecewise = _with_finer_pieces(training, terms, terms.kernels[steps].replace(variance=ratio))
    has_noise = training.likelihood.has_additive_noise
    kernel = Modulated.of(key, terms.kernels[smooth], piecewise, has_noise=has_noise)
    linear = terms.only(*(name for name in terms.names if name not in (SMOOTH, STEPS)))
    return dataclasses.replace(
        linear,
        kernels=(*linear.kernels, kernel),
        variances=jnp.vstack([linear.variances, variances]),
        names=(*linear.names, DEEP),
    )


def _with_finer_pieces(training: Training, terms: Terms, kernel: Kernel) -> Piecewise:
    """Cuts the columns afresh. A learned height can place a threshold no better than its piece."""
    assert isinstance(kernel, Piecewise)
    features = _FEATURES_FOR_CLASSES if training.likelihood.is_separable else _FEATURES
    pieces = max(kernel.pieces, min(_MOST_PIECES, features // len(kernel.length)))
    sample = rows.sample(training.rows, _ROWS_FOR_KNOTS)
    return kernel.replace(pieces=pieces).started_on(terms.inputs(sample.x), sample.weights)
