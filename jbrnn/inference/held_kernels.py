"""The posterior of all rows under kernels that have been learned, and are now held.

With normal noise that takes one factorization. Other likelihoods first take a few in which only
their sites and their own parameters move. Parallel updates of the sites of many classes can swing.
So they end early, at the last sound round, if the rows that are left out are predicted much worse.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import cells, rows, trees
from jbrnn.core.trees import PyTree
from jbrnn.inference import plateau
from jbrnn.inference.factorized import Evaluation, FactorizedRound
from jbrnn.inference.scheme import Conclusion, LeftOut
from jbrnn.inference.state import Point
from jbrnn.inference.training import Training
from jbrnn.kernels.terms import Terms
from jbrnn.latent.interface import Latent
from jbrnn.likelihoods.sites import Marginals
from jbrnn.networks import fixed
from jbrnn.runtime import device

_MOST_ROUNDS = 6
_SWING = 1.2  # A left-out loss of so many times the least shows that the sites swing.
_FRACTION_OF_TOLERANCE = 0.2
_LEAST_INFLATION = 0.5  # A block shows a row fewer neighbours than the posterior does.
_STEPS_BY_ROW = 4  # That fit a site to a cavity.


class _Progress(NamedTuple):
    """How the sites' rounds stand.

    Attributes:
        point, kept: The next point, and the one to end at.
        log_evidence: That of the last round.
        least_loss: The least that the rows have had when left out.
    """

    point: Point
    kept: Point
    log_evidence: Array
    least_loss: Array
    rounds: Array
    goes_on: Array


def least_gain(training: Training) -> Array:
    """Returns the change of the log evidence under which the sites have settled."""
    return _FRACTION_OF_TOLERANCE * training.count * plateau.tolerance_of(training.method.stopping)


def site_state_for(training: Training, cavities: Marginals) -> PyTree:
    """Returns the likelihood's state of sites for rows of which others predict this much."""
    likelihood = training.likelihood
    noise = training.noise

    def of_rows(part: tuple[rows.Rows, Marginals]) -> PyTree:
        data, cavities = part

        def improve(_: Array, state: PyTree) -> PyTree:
            marginals = likelihood.sites_of_state(state, data, noise).joined(cavities)
            return likelihood.next_site_state(state, marginals, data, noise)

        first = likelihood.first_site_state(cavities, data, noise)
        return lax.fori_loop(0, _STEPS_BY_ROW, improve, trees.varying_like(first, part))

    numbers = 8 * max(likelihood.numbers_per_summary(training.outputs), 1)
    return rows.each(of_rows, (training.rows, cavities), chunk=device.chunk_rows(numbers))


def conclude(
    training: Training,
    form: Latent,
    terms: Terms,
    point: Point,
    observations: Array,
    least_gain: Array,
) -> Conclusion:
    """Returns the posterior.

    Args:
        point: Its state of the latent term has the `sites` to start from.
        observations: How many each row stands for, (n,).
        least_gain: The sites have settled once a round gains less.
    """
    data = training.rows
    form = form.prepared(terms, data, data)

    def evaluated(point: Point) -> tuple[FactorizedRound, Evaluation]:
        noise = training.noise_at(point)
        sites = training.likelihood.sites_of_state(
            point.hyper.latent.sites, terms.with_noise(data, noise.beta), noise
        )
        current = FactorizedRound.of(training, terms, form.factorize(terms, sites, data))
        return current, current.with_best_linear_mean(point)[0]

    def improve(last: _Progress) -> _Progress:
        point = last.point
        current, evaluation = evaluated(point)
        params, beta, sites = current.next_likelihood(evaluation, point.hyper, point.hyper.beta)
        hyper = point.hyper._replace(beta=beta, latent=point.hyper.latent._replace(sites=sites))
        moved = Point(params, hyper)
        log_evidence = evaluation.solved.log_evidence
        rounds = last.rounds + 1
        goes_on = (abs(log_evidence - last.log_evidence) > least_gain) & (rounds < _MOST_ROUNDS)
        if not training.likelihood.is_separable:
            return _Progress(moved, moved, log_evidence, last.least_loss, rounds, goes_on)

        left_out = evaluation.left_out(observations)
        log_likelihood = training.likelihood.log_predictive(
            left_out, data, training.noise_at(point)
        )
        assert log_likelihood is not None
        is_sound = -log_likelihood < _SWING * last.least_loss
        kept = trees.where(is_sound, point, last.kept)
        least_loss = jnp.fmin(-log_likelihood, last.least_loss)
        return _Progress(moved, kept, log_evidence, least_loss, rounds, goes_on & is_sound)

    if point.hyper.latent.sites is not None:
        infinity = jnp.full_like(training.count, jnp.inf)
        first = _Progress(point, point, infinity, infinity, jnp.int32(0), jnp.ones((), bool))
        point = trees.loop(lambda progress: progress.goes_on, improve, first).kept

    current, evaluation = evaluated(point)
    point = point._replace(params=evaluation.params)
    sites = current.factorization.sites
    columns = current.problem(training.mean, point.hyper.beta).jacobian_and_residuals(point.params)
    idle = 0 if fixed.learns_intercept(training.mean.function) else training.outputs
    final = current.factorization.final_posterior(
        terms, data.x, columns, evaluation.marginals, idle
    )

    def left_out(copies: Array) -> LeftOut:
        checked = data._replace(weights=jnp.where(final.is_checked, data.weights, 0))
        hyperparameters = terms.variances.size + terms.parameter_count
        effective = hyperparameters / cells.counts(data).sum()
        return LeftOut(sites.cavity(final.marginals, copies), checked, effective, _LEAST_INFLATION)

    fitted = final.fitted
    if fitted.dtype == jnp.float32:  # The factor's jitter can exceed the noise, which that omits.
        fitted = training.mean.outputs(point.params, data.x) + final.latent.mean(data.x)
    noise = training.noise_at(point)
    return Conclusion(
        point=point,
        inverse=evaluation.solved.inverse,
        log_evidence=evaluation.solved.log_evidence + final.log_evidence_gain,
        gamma=evaluation.leverages.sum(),
        loss=training.observations.loss_with_errors_in_y(fitted, data, noise, training.y_scaling),
        latent=final.latent,
        left_out=left_out,
    )
