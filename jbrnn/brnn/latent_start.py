"""The setup of a fit with kernel terms: their starting values, and the scheme for their form."""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jbrnn.auto.counting import Counting
from jbrnn.auto.policy import Policy
from jbrnn.brnn import within_effects
from jbrnn.brnn.request import Arguments, Spec, WarmStart
from jbrnn.core import cells, numerics, rows, trees
from jbrnn.core.rows import Rows
from jbrnn.inference import block_ascent, held_kernels, loop, plateau, reml
from jbrnn.inference.accelerated_reml import AcceleratedREML
from jbrnn.inference.average_information import Parametrization
from jbrnn.inference.block_ascent import BlockAscent, Schedule
from jbrnn.inference.factorized import Evaluation
from jbrnn.inference.hyperpriors import FieldPriors
from jbrnn.inference.log_variances import LogVariances
from jbrnn.inference.loop import Referee, Setup
from jbrnn.inference.mackay import MacKay
from jbrnn.inference.monte_carlo_reml import MonteCarloREML
from jbrnn.inference.pilot import Pilot
from jbrnn.inference.reml import REML
from jbrnn.inference.state import Hyperparameters, Point
from jbrnn.inference.subspace import Subspace
from jbrnn.inference.training import Training
from jbrnn.inference.trait_covariances import TraitCovariances
from jbrnn.inference.variance_components import VarianceComponents
from jbrnn.inference.variational import Variational
from jbrnn.kernels.base import Kernel
from jbrnn.kernels.groupings import Residuals
from jbrnn.kernels.terms import Terms
from jbrnn.latent import sparse_terms
from jbrnn.latent.inducing import Inducing
from jbrnn.latent.interface import Latent
from jbrnn.latent.local import Local
from jbrnn.latent.sparse import Sparse
from jbrnn.likelihoods.noise import Noise
from jbrnn.likelihoods.sites import Marginals
from jbrnn.linalg import by_output
from jbrnn.networks import fixed
from jbrnn.networks.mean import Mean
from jbrnn.runtime import device

_WILD = 20.0  # In standard deviations.
_MOST_ROUNDS_FOR_A_BULK = 200  # Where the kernels are learned before the fit itself.
_FRACTION_BEFORE_BLOCKS = 0.5  # Of the tolerance, for a sample whose kernels are only a start.
# The rise in log evidence at which sparse equations end. A gain g is sqrt(2 g) standard errors.
_GAIN_OF_FORMULA = 1e-6
_GAIN_WITH_SITES = 1e-5
_GAIN_OF_LEVELS = 1e-2


class _Start(NamedTuple):
    """Where the latent term starts.

    Attributes:
        sample: The problem of the rows that the kernels are learned on, with the first noise.
        variance: What the terms and any noise share, (c,).
        model: The first member of any model that the fit goes on from.
    """

    sample: Training
    raw: Rows
    terms: Terms
    variance: Array
    model: WarmStart | None
    policy: Policy


class _Learned(NamedTuple):
    """The fit of the sample.

    Attributes:
        weights: V^-1 times the residuals of the first mean function, (n, q).
        mean, evaluation: Its linear mean function, and its last round.
    """

    terms: Terms
    noise: Noise
    weights: Array
    mean: Mean
    evaluation: Evaluation


def setup(
    arguments: Arguments, training: Training, raw: Rows, counting: Counting | None
) -> tuple[Setup, Array]:
    """Returns the setup, and whether the form leaves a level of a `Factor` without an effect."""
    form = arguments.form
    if isinstance(form, Local):
        return _on_local_blocks(arguments, training, form, raw, counting), jnp.zeros((), bool)
    start = _start(arguments, training, raw, counting)
    if isinstance(form, Inducing):
        training, variational = _with_inducing_rows(training, form, start, arguments.rules)
        is_refused = variational.form.leaves_out_levels(training.rows)
        return Setup(training, arguments.rules, variational), is_refused
    if isinstance(start.terms.kernels[-1], Residuals):
        sample, scheme = start.sample, _of_formula(form, start)
    else:
        sample, scheme = _exact(form, start, arguments.rules)
    if isinstance(form, Sparse):
        assert isinstance(scheme.form, Sparse)
        sample = _with_absorbed_effects(sample, scheme.form)
        if not form.exact:
            scheme = MonteCarloREML.of(scheme, jax.random.fold_in(arguments.key, 0))
    training = dataclasses.replace(sample, validation=training.validation)
    referee = Referee()
    if scheme.starts_without_network:
        referee = start.policy.referee(training, counting)
    return Setup(training, arguments.rules, scheme, referee), jnp.zeros((), bool)


def _start(
    arguments: Arguments, training: Training, raw: Rows, counting: Counting | None
) -> _Start:
    assert arguments.terms is not None
    spec = arguments.spec
    size = arguments.form.sample_size(arguments.table.length)
    data = rows.sample(training.rows, size)
    if counting is not None:
        data = data._replace(weights=counting.merged_weights(rows.sample(raw, size)))
    offset, variance = training.likelihood.latent_start(
        training.outputs, data, training.noise, training.y_moments
    )
    if fixed.is_zero(spec.mean_function):
        offset, variance = _about_zero(spec, offset, variance)
    terms = arguments.terms.in_dtype(data.x.dtype).for_rows_in(training.x_scaling)
    variance = _within_fixed_effects(spec, terms, data, variance)
    model = trees.take(arguments.start, 0) if spec.members > 1 else arguments.start
    if model is None:
        terms = _with_random_starts(arguments.key, terms, data)
        terms, noise = _first_terms(spec, terms, data, variance, training.noise)
    else:
        noise = model.noise
    if arguments.beta is not None:
        noise = noise._replace(beta=jnp.zeros_like(noise.beta) + arguments.beta)
    if data.noise is not None:
        noise = training.noise
    mean = dataclasses.replace(training.mean, offset=offset)
    sample = dataclasses.replace(training.on_rows(data), mean=mean, noise=noise)
    return _Start(sample, raw, terms, variance, model, spec.policy)


def _about_zero(spec: Spec, constant: Array, variance: Array) -> tuple[Array, Array]:
    """Returns the offset and the variance of terms that have to explain the constant too."""
    if spec.likelihood.has_additive_noise and not fixed.columns_of(spec.mean_function):
        variance += constant**2
    return jnp.zeros_like(constant), variance


def _within_fixed_effects(spec: Spec, terms: Terms, data: Rows, variance: Array) -> Array:
    """Returns the variance that any fixed effects leave.

    A formula and absorbed effects cannot resolve a tiny one, and are refused where they have it.
    """
    effects = fixed.columns_of(spec.mean_function)
    is_checked = terms.absorbed or isinstance(terms.kernels[-1], Residuals)
    if is_checked or not effects or not spec.likelihood.has_additive_noise:
        return variance
    return within_effects.capped(variance, data, effects)


def _with_random_starts(key: Array, terms: Terms, data: Rows) -> Terms:
    """Returns the terms with whatever they draw, for which each kernel has a key of its own."""
    inputs = terms.inputs(data.x)
    numbers = itertools.count(1)
    return terms.map_multiplicands(
        lambda kernel: kernel.with_random_start(jax.random.fold_in(key, next(numbers)), inputs)
    )


def _first_terms(
    spec: Spec, terms: Terms, data: Rows, variance: Array, noise: Noise
) -> tuple[Terms, Noise]:
    """Returns the terms with starting values wherever the user gave none, and the noise."""
    likelihood = spec.likelihood
    if spec.has_gaps:
        data = cells.with_means(data)
    if spec.standardize is True and terms.are_of_distances:
        data = _without_wild_rows(terms, data)
    pilot = Pilot.of(*lax.stop_gradient((terms, data))) if likelihood.has_additive_noise else None
    stretch = 1.0 if pilot is None else jnp.exp(jnp.log(pilot.best().stretch).mean())
    inputs = terms.inputs(data.x)

    def started(kernel: Kernel) -> Kernel:
        if kernel.lacks_length:
            return kernel.started_on(inputs, data.weights).with_length_times(stretch)
        return kernel.started_on(inputs, data.weights)

    terms = terms.map_multiplicands(started)
    noise_variance, defaults = spec.policy.first_variances(likelihood, terms, data, variance)
    variances = []
    diagonals = terms.diagonals(terms.features(data.x))
    for kernel, default, diagonal in zip(terms.kernels, defaults, diagonals, strict=True):
        if kernel.variance is None:
            mean_diagonal = rows.mean(lambda part: part, diagonal, data.weights, None)
            variances.append(default / numerics.positive_or_one(mean_diagonal))
        else:
            variances.append(jnp.broadcast_to(kernel.variance, default.shape))
    kernels = tuple(kernel.replace(variance=None) for kernel in terms.kernels)
    terms = dataclasses.replace(terms, kernels=kernels, variances=jnp.stack(variances))

    # The thresholds keep the classes' frequencies under the terms' variance.
    noise = noise._replace(thresholds=noise.thresholds * jnp.sqrt(1 + variance[0]))
    if likelihood.has_additive_noise:
        noise = noise._replace(beta=(1 / (2 * noise_variance)).reshape(noise.beta.shape))
    return terms, noise


def _without_wild_rows(terms: Terms, data: Rows) -> Rows:
    """Returns the scaled rows without any few that would set the starting lengths by themselves."""
    is_number = ~np.isin(np.arange(data.x.shape[1]), terms.codes)
    is_wild = jnp.any(is_number[None] & (abs(data.x) > _WILD), axis=1)
    weights = jnp.where(is_wild, 0, data.weights)
    are_few = 2 * weights.sum() > data.weights.sum()
    return data._replace(weights=jnp.where(are_few, weights, data.weights))


def _log_variances(start: _Start) -> LogVariances:
    return LogVariances.of(
        start.sample,
        dataclasses.replace(start.terms, rank=None, correlations=None),
        start.variance,
        start.policy.hyperprior,
        start.policy.limits(start.terms, start.sample.rows),
        estimates_variances=start.policy.estimates_variances,
    )


def _independent_outputs(form: Latent, start: _Start, log_variances: LogVariances) -> REML:
    """Returns the scheme for a form with independent outputs, which has yet to be prepared."""
    sample = start.sample
    parametrization: Parametrization = log_variances
    if start.terms.has_bulk:
        parametrization = Subspace.of(log_variances)
    if sample.mean.has_network:
        fraction = 0.1
    elif start.terms.learns_fields:
        fraction = 0.02
    else:  # Variances alone are wanted to several digits, and their steps converge fast.
        fraction = 1e-3
    return REML(
        form=form,
        parametrization=parametrization,
        least_gain=fraction * _tolerance(sample),
        # A model's own kernels wait longer, since the sites start afresh.
        rounds_for_sites=2 if start.model is None else 6,
        starts_without_network=sample.mean.has_network and start.model is None,
    )


def _exact(form: Latent, start: _Start, rules: MacKay) -> tuple[Training, REML]:
    sample = start.sample
    terms = start.terms
    log_variances = _log_variances(start)
    scheme = _independent_outputs(form.with_independent_outputs(), start, log_variances)
    rank = terms.rank
    if rank is not None:
        if start.model is None and terms.learns_fields:
            # Lengths can take many rounds, and independent outputs make each of them cheaper.
            # Any bulk is learned only here.
            learned = _learned_alone(scheme, start, rules)
            terms = dataclasses.replace(learned.terms, rank=rank)
            sample = dataclasses.replace(sample, noise=learned.noise)
        correlation = None if start.model is None else start.model.noise_correlation
        parametrization = TraitCovariances.of(
            sample, terms, start.variance, log_variances, correlation
        )
        scheme = scheme.replace(parametrization=parametrization)
    if rank is not None and rank < sample.outputs:
        # Common factors that the data does not need creep on for many rounds.
        scheme = scheme.replace(least_gain=0.01 * sample.outputs * _tolerance(sample))
    elif start.policy == Policy() and not (sample.mean.has_network or terms.has_bulk):
        scheme = scheme.replace(least_gain=_fraction_for_derivatives(start) * _tolerance(sample))
        if isinstance(form, Sparse):  # Its rounds are cheap, and its rows may be very many.
            scheme = scheme.replace(least_gain=jnp.minimum(scheme.least_gain, _GAIN_OF_LEVELS))
        if sample.likelihood.is_separable:
            scheme = AcceleratedREML.of(scheme)
    return sample, scheme.replace(form=form.prepared(terms, sample.rows, start.raw))


def _of_formula(form: Latent, start: _Start) -> REML:
    """Returns the scheme for a formula's variance components."""
    sample = start.sample
    least_gain = _GAIN_OF_FORMULA if sample.likelihood.has_normal_noise else _GAIN_WITH_SITES
    return REML(
        form=form.prepared(start.terms, sample.rows, start.raw),
        parametrization=VarianceComponents.of(sample, start.terms, start.variance),
        least_gain=jnp.full_like(sample.count, least_gain),
        rounds_for_sites=2,
        starts_without_network=False,
    )


def _with_absorbed_effects(training: Training, form: Sparse) -> Training:
    """Returns the problem in whose evidence their flat prior has a density of 1 in y's units."""
    data = training.rows
    has_record = jnp.where(jnp.isnan(data.y), 0, data.weights[:, None])
    log_scales = jnp.log(training.y_scaling.scale).reshape(1, -1)
    log_jacobian = training.log_jacobian
    for grouping in form.layout.groupings:
        if grouping.term is None and training.likelihood.has_additive_noise:
            totals = sparse_terms.level_totals(grouping, form.design, has_record)
            log_jacobian -= jnp.sum(jnp.sign(totals) * log_scales) / training.count
    return dataclasses.replace(training, log_jacobian=log_jacobian)


def _fraction_for_derivatives(start: _Start) -> float:
    """Returns the fraction of the tolerance for a fit with derivatives, which need its very end.

    With normal noise in float64, each tenth costs only about one round.
    """
    is_cheap = start.sample.likelihood.has_normal_noise and start.variance.dtype == jnp.float64
    if is_cheap and start.terms.learns_fields:
        return 1e-4
    return 1e-3


def _with_inducing_rows(
    training: Training, form: Inducing, start: _Start, rules: MacKay
) -> tuple[Training, Variational]:
    """Learns the kernels on the sample, whose fit is then the first state of all rows'."""
    on_sample = _independent_outputs(form.with_independent_outputs(), start, _log_variances(start))
    learned = _learned_alone(on_sample, start, rules)
    terms = learned.terms
    training = dataclasses.replace(training, mean=start.sample.mean, noise=learned.noise)
    form = form.prepared(terms, training.rows, start.raw)
    at_inducing_rows = terms.weighted_sum(form.basis.z, start.sample.rows.x, learned.weights.T)
    scheme = Variational(
        form=form,
        first_v=by_output.each(jnp.matmul, form.basis.whitening, at_inducing_rows.T),
        least_gain=0.02 * _tolerance(training),
        starts_without_network=start.model is None,
    )
    return training, scheme


def _on_local_blocks(
    arguments: Arguments, training: Training, form: Local, raw: Rows, counting: Counting | None
) -> Setup:
    """Learns the kernels on a sample, from which the steps on blocks go on."""
    data = training.rows
    observations = data.weights
    if counting is not None:
        data = data._replace(weights=counting.merged_weights(raw))
        observations = counting.observations(data.weights)
    training = training.on_rows(data)
    weights = jnp.where(arguments.spec.policy.held_out(data.weights), 0, data.weights)
    learned_from = training.on_rows(data._replace(weights=weights))
    start = _start(arguments, learned_from, raw._replace(weights=weights), counting)
    log_variances = _log_variances(start)
    on_sample = _independent_outputs(form.with_independent_outputs(), start, log_variances)
    on_sample = on_sample.replace(least_gain=_FRACTION_BEFORE_BLOCKS * _tolerance(start.sample))
    learned = _learned_alone(on_sample, start, arguments.rules)
    training = dataclasses.replace(training, mean=start.sample.mean, noise=learned.noise)

    means = learned.mean.outputs(learned.evaluation.params, data.x)
    sites = None
    if not training.likelihood.has_normal_noise:
        sites = held_kernels.site_state_for(training, _predicted(learned, start, data.x, means))
    assert isinstance(on_sample.parametrization, LogVariances | Subspace)
    information = on_sample.parametrization.information_on_logs(
        learned.evaluation.score.information
    )
    schedule = Schedule(form.block, form.steps, form.batch)
    key = jax.random.fold_in(arguments.key, 0)
    scheme = BlockAscent(
        form=form,
        log_variances=log_variances,
        bulk_priors=FieldPriors.of(start.terms, bulk=True),
        first_terms=learned.terms,
        first_sites=sites,
        blocks=block_ascent.drawn_blocks(key, schedule, learned.terms, data.x, weights),
        step_lengths=block_ascent.step_lengths(schedule, log_variances, information),
        weights=weights,
        means=means,
        observations=observations,
        least_gain=held_kernels.least_gain(training),
        axis=form.axis,
    )
    training = dataclasses.replace(training, method=plateau.until_settled(data.x.dtype))
    return Setup(training, arguments.rules, scheme)


def _predicted(learned: _Learned, start: _Start, x: Array, means: Array) -> Marginals:
    """Returns the sample's posterior at scaled rows that have these outputs of its mean."""
    weights, correction = learned.evaluation.solved.projection
    sample_x = start.sample.rows.x
    factorization = learned.evaluation.factorization
    latent = factorization.posterior(learned.terms, sample_x, weights, correction.left)

    def at(part: Array) -> Marginals:
        posterior = latent.at(part)
        return Marginals(posterior.mean, jnp.diagonal(posterior.covariance, axis1=1, axis2=2))

    mean, variance = rows.each(at, x, chunk=device.chunk_rows(4 * weights.size * x.dtype.itemsize))
    return Marginals(means + mean, jnp.maximum(variance, jnp.finfo(x.dtype).eps))


def _learned_alone(scheme: REML, start: _Start, rules: MacKay) -> _Learned:
    """Fits the sample without the network, until its kernels have settled.

    A model's own kernels are held, and so is its network.
    """
    sample = start.sample
    is_warm = start.model is not None
    no_weights = jnp.zeros_like(sample.count, shape=sample.mean.size)
    params = jnp.concatenate([no_weights, sample.noise.thresholds])
    if start.model is not None:
        params, _ = ravel_pytree((start.model.params, start.model.noise.thresholds))
    alpha = sample.with_flat_priors(jnp.ones_like(sample.partition.totals(no_weights)))
    point = Point(params, Hyperparameters(alpha, sample.noise.beta, no_weights))
    linear, point = sample.linear_part(point, holds_network=is_warm)
    method = plateau.until_settled(params.dtype)
    linear = dataclasses.replace(linear, method=method, is_held=sample.is_held | is_warm)
    scheme = scheme.replace(form=scheme.form.prepared(start.terms, sample.rows, start.raw))

    setup = Setup(linear, rules, scheme)
    first = loop.first_state(setup, point, 1, jnp.zeros_like(alpha))
    first = trees.varying_like(first, (first, setup.scheme, linear.rows))
    rounds = reml.MOST_EARLY_ROUNDS * (1 if sample.mean.has_network else 2)
    if start.terms.has_bulk:
        rounds = _MOST_ROUNDS_FOR_A_BULK
    setup, state = lax.stop_gradient((setup, first))
    state, evaluation = loop.run(setup, state, rounds, limit=rounds, concludes=True)
    # What has been learned is only a start, but what is held keeps its derivatives.
    values, beta = trees.where(
        linear.is_held,
        (first.hyper.latent.values, first.hyper.beta),
        (state.hyper.latent.values, state.hyper.beta),
    )
    terms = scheme.parametrization.terms_at(linear, values)
    factorization = evaluation.factorization
    residuals = factorization.sites.targets - linear.mean.outputs(point.params, sample.rows.x)
    weights = factorization.solve(residuals[:, :, None])[:, :, 0]
    noise = linear.noise_at(state.point)._replace(beta=beta)
    return _Learned(terms, noise, weights, linear.mean, evaluation)


def _tolerance(training: Training) -> Array:
    """Returns the rise in log evidence that counts as progress, for all rows."""
    return training.count * plateau.tolerance_of(training.method.stopping)
