"""The schemes of inducing rows and of local blocks. Both learn their kernels on a sample first."""

import dataclasses

import jax
import jax.numpy as jnp

from jbrnn.auto.counting import Counting
from jbrnn.brnn import exact_schemes, first_terms, sample_fit
from jbrnn.brnn.first_terms import Start
from jbrnn.brnn.request import Arguments
from jbrnn.core.rows import Rows
from jbrnn.inference import block_ascent, held_kernels, plateau
from jbrnn.inference.block_ascent import BlockAscent, Schedule
from jbrnn.inference.hyperpriors import FieldPriors
from jbrnn.inference.log_variances import LogVariances
from jbrnn.inference.loop import Setup
from jbrnn.inference.mackay import MacKay
from jbrnn.inference.subspace import Subspace
from jbrnn.inference.training import Training
from jbrnn.inference.variational import Variational
from jbrnn.latent.inducing import Inducing
from jbrnn.latent.local import Local
from jbrnn.linalg import by_output

_FRACTION_BEFORE_BLOCKS = 0.5  # Of the tolerance, for a sample whose kernels are only a start.


def with_inducing_rows(
    training: Training, form: Inducing, start: Start, rules: MacKay
) -> tuple[Training, Variational]:
    """Learns the kernels on the sample, whose fit is then the first state of all rows'."""
    on_sample = exact_schemes.of_independent_outputs(
        form.with_independent_outputs(), start, exact_schemes.log_variances_of(start)
    )
    learned = sample_fit.kernels_alone(on_sample, start, rules)
    terms = learned.terms
    training = dataclasses.replace(training, mean=start.sample.mean, noise=learned.noise)
    form = form.prepared(terms, training.rows, start.raw)
    at_inducing_rows = terms.weighted_sum(form.basis.z, start.sample.rows.x, learned.weights.T)
    scheme = Variational(
        form=form,
        first_v=by_output.each(jnp.matmul, form.basis.whitening, at_inducing_rows.T),
        least_gain=0.02 * exact_schemes.tolerance(training),
        starts_without_network=start.model is None,
    )
    return training, scheme


def on_local_blocks(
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
    start = first_terms.start_of(arguments, learned_from, raw._replace(weights=weights), counting)
    log_variances = exact_schemes.log_variances_of(start)
    on_sample = exact_schemes.of_independent_outputs(
        form.with_independent_outputs(), start, log_variances
    )
    on_sample = on_sample.replace(
        least_gain=_FRACTION_BEFORE_BLOCKS * exact_schemes.tolerance(start.sample)
    )
    learned = sample_fit.kernels_alone(on_sample, start, arguments.rules)
    training = dataclasses.replace(training, mean=start.sample.mean, noise=learned.noise)

    means = learned.mean.outputs(learned.evaluation.params, data.x)
    sites = None
    if not training.likelihood.has_normal_noise:
        sites = held_kernels.site_state_for(
            training, sample_fit.marginals_at(learned, start, data.x, means)
        )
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
