"""The schemes of the exact forms: which hyperparameters they move, and when those have settled."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jbrnn.auto.policy import Policy
from jbrnn.brnn import sample_fit
from jbrnn.brnn.first_terms import Start
from jbrnn.inference import plateau
from jbrnn.inference.accelerated_reml import AcceleratedREML
from jbrnn.inference.average_information import Parametrization
from jbrnn.inference.log_variances import LogVariances
from jbrnn.inference.mackay import MacKay
from jbrnn.inference.reml import REML
from jbrnn.inference.subspace import Subspace
from jbrnn.inference.training import Training
from jbrnn.inference.trait_covariances import TraitCovariances
from jbrnn.inference.variance_components import VarianceComponents
from jbrnn.latent import sparse_terms
from jbrnn.latent.interface import Latent
from jbrnn.latent.sparse import Sparse

# The rise in log evidence at which sparse equations end. A gain g is sqrt(2 g) standard errors.
_GAIN_OF_FORMULA = 1e-6
_GAIN_WITH_SITES = 1e-5
_GAIN_OF_LEVELS = 1e-2


def of_kernels(form: Latent, start: Start, rules: MacKay) -> tuple[Training, REML]:
    """Returns the sample's problem and the scheme, for independent or correlated outputs."""
    sample = start.sample
    terms = start.terms
    log_variances = log_variances_of(start)
    scheme = of_independent_outputs(form.with_independent_outputs(), start, log_variances)
    rank = terms.rank
    if rank is not None:
        if start.model is None and terms.learns_fields:
            # Lengths can take many rounds, and independent outputs make each of them cheaper.
            # Any bulk is learned only here.
            learned = sample_fit.kernels_alone(scheme, start, rules)
            terms = dataclasses.replace(learned.terms, rank=rank)
            sample = dataclasses.replace(sample, noise=learned.noise)
        correlation = None if start.model is None else start.model.noise_correlation
        parametrization = TraitCovariances.of(
            sample, terms, start.variance, log_variances, correlation
        )
        scheme = scheme.replace(parametrization=parametrization)
    if rank is not None and rank < sample.outputs:
        # Common factors that the data does not need creep on for many rounds.
        scheme = scheme.replace(least_gain=0.01 * sample.outputs * tolerance(sample))
    elif start.policy == Policy() and not (sample.mean.has_network or terms.has_bulk):
        scheme = scheme.replace(least_gain=_fraction_for_derivatives(start) * tolerance(sample))
        if isinstance(form, Sparse):  # Its rounds are cheap, and its rows may be very many.
            scheme = scheme.replace(least_gain=jnp.minimum(scheme.least_gain, _GAIN_OF_LEVELS))
        if sample.likelihood.is_separable:
            scheme = AcceleratedREML.of(scheme)
    return sample, scheme.replace(form=form.prepared(terms, sample.rows, start.raw))


def of_formula(form: Latent, start: Start) -> REML:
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


def of_independent_outputs(form: Latent, start: Start, log_variances: LogVariances) -> REML:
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
        least_gain=fraction * tolerance(sample),
        # A model's own kernels wait longer, since the sites start afresh.
        rounds_for_sites=2 if start.model is None else 6,
        starts_without_network=sample.mean.has_network and start.model is None,
    )


def log_variances_of(start: Start) -> LogVariances:
    """Returns the parametrization of independent outputs, within the policy's bounds."""
    return LogVariances.of(
        start.sample,
        dataclasses.replace(start.terms, rank=None, correlations=None),
        start.variance,
        start.policy.hyperprior,
        start.policy.limits(start.terms, start.sample.rows),
        estimates_variances=start.policy.estimates_variances,
    )


def with_absorbed_effects(training: Training, form: Sparse) -> Training:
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


def tolerance(training: Training) -> Array:
    """Returns the rise in log evidence that counts as progress, for all rows."""
    return training.count * plateau.tolerance_of(training.method.stopping)


def _fraction_for_derivatives(start: Start) -> float:
    """Returns the fraction of the tolerance for a fit with derivatives, which need its very end.

    With normal noise in float64, each tenth costs only about one round.
    """
    is_cheap = start.sample.likelihood.has_normal_noise and start.variance.dtype == jnp.float64
    if is_cheap and start.terms.learns_fields:
        return 1e-4
    return 1e-3
