"""The scheme for any exact form: restricted maximum likelihood, given the sites.

Each round takes one damped Newton step on the variances and lengths, with the average information
as the Hessian. The likelihood then updates its sites from the rows' marginals,

    mean = z - T^-1 a,   variance = leverage / T,

where a and the leverages are as in `average_information.py`.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import lm
from jbrnn.core import cells, trees
from jbrnn.core.trees import PyTree
from jbrnn.inference import average_information, newton
from jbrnn.inference.average_information import Parametrization, Projection
from jbrnn.inference.factorized import Evaluation, FactorizedRound, Solved
from jbrnn.inference.scheme import Conclusion, LeftOut, Scheme, Update
from jbrnn.inference.state import Hyperparameters, Point
from jbrnn.inference.training import Training
from jbrnn.latent.interface import Latent
from jbrnn.likelihoods.noise import Noise
from jbrnn.likelihoods.sites import Marginals
from jbrnn.linalg import block_diagonal
from jbrnn.linalg.low_rank import LowRank

MOST_EARLY_ROUNDS = 20  # Before the network's first epoch.


class REMLState(NamedTuple):
    """The state of the latent term.

    Attributes:
        values: The parametrization's.
        sites: The likelihood's state of them, or None if they are exact.
        step, log_evidence: Those of the last round.
        memory: What a subclass of the scheme keeps of the last rounds.
    """

    values: Array
    sites: PyTree
    step: newton.Step
    log_evidence: Array
    rounds: Array
    memory: PyTree = None


class REML(Scheme):
    """The scheme.

    Attributes:
        form: It has been prepared for the rows.
        least_gain: The hyperparameters have settled once a step promises less log evidence.
        rounds_for_sites: For so many rounds only the sites move, unless they are exact.
        starts_without_network: Whether the early rounds leave the network out, and do not merely
            hold it. A network that starts first takes the signal, and overfits it.
    """

    form: Latent
    parametrization: Parametrization
    least_gain: Array
    rounds_for_sites: int
    starts_without_network: bool

    learns_kernels_first: ClassVar[bool] = True

    def first_state(self, training: Training, params: Array, beta: Array) -> REMLState:
        values, step = self.parametrization.first(beta)
        variance = self.parametrization.terms_at(training, values).variances.sum(axis=0)
        zeros = jnp.zeros_like(
            training.rows.weights, shape=(len(training.rows.x), training.outputs)
        )
        assert training.mean.offset is not None
        prior = Marginals(zeros + training.mean.offset[None], zeros + variance[None])
        noise = Noise(training.noise.beta, params[training.mean.size :])
        sites = training.likelihood.first_site_state(prior, training.rows, noise)
        return REMLState(values, sites, step, jnp.zeros_like(step.mu), jnp.zeros((), jnp.int32))

    def may_have_ended(self, state: REMLState) -> Array | bool:
        """Returns False if the last rounds are known to have led on from this state."""
        return True

    def factorize(self, training: Training, hyper: Hyperparameters) -> "REMLRound":
        state = hyper.latent
        terms = self.parametrization.terms_at(training, state.values)
        sites = self.parametrization.sites_at(training, state.values, state.sites, hyper.beta)
        factorization = self.form.factorize(terms, sites, training.rows)
        return REMLRound(**vars(FactorizedRound.of(training, terms, factorization)), scheme=self)

    def conclude(self, training: Training, point: Point, evaluation: Evaluation) -> Conclusion:
        point = point._replace(params=evaluation.params)
        state = point.hyper.latent
        factorization = evaluation.factorization
        weights, correction = evaluation.solved.projection
        information = evaluation.score.information
        terms = self.parametrization.terms_at(training, state.values)
        data = training.rows
        fitted = evaluation.fitted
        if fitted.dtype == jnp.float32 and not terms.absorbed:
            means = training.mean.outputs(point.params, data.x)

            def fitted_by(weights: Array) -> Array:
                return means + self.form.multiply(terms, weights[:, :, None], data)[:, :, 0]

            # The weights a solve m + K a = z - T^-1 a only up to the factor's rounding and jitter,
            # which a large K multiplies. So they take a step of iterative refinement.
            misfit = fitted - fitted_by(weights)
            weights += factorization.solve(misfit[:, :, None])[:, :, 0]
            fitted = fitted_by(weights)

        def left_out(copies: Array) -> LeftOut:
            effective = self.parametrization.effective(state.values, state.step, information)
            return LeftOut(evaluation.left_out(copies), data, effective / cells.counts(data).sum())

        def columns() -> Array:
            outputs, jacobian = training.mean.linearize(point.params, data.x)
            residuals = factorization.sites.targets - outputs
            return jnp.concatenate([jacobian.dense(), residuals[:, :, None]], axis=2)

        posterior = factorization.posterior(terms, data.x, weights, correction.left)
        noise = training.noise_at(point)
        return Conclusion(
            point=point,
            inverse=evaluation.solved.inverse,
            log_evidence=evaluation.solved.log_evidence,
            gamma=block_diagonal.diagonal(evaluation.leverages).sum(),
            loss=training.observations.loss_with_errors_in_y(
                fitted, data, noise, training.y_scaling
            ),
            latent=self.form.completed(posterior, columns),
            noise_correlation=None if terms.rank is None else factorization.sites.correlation,
            variance_errors=self.parametrization.variance_errors(
                training, state.values, noise.beta, information
            ),
            left_out=left_out,
        )


@dataclasses.dataclass(frozen=True)
class REMLRound(FactorizedRound):
    """A round of this scheme."""

    scheme: REML

    def evaluate(
        self, point: Point, *, is_early: Array, is_last: Array
    ) -> tuple[Evaluation, lm.Info | None]:
        training = self.training
        point = point._replace(hyper=point.hyper._replace(occam=jnp.zeros_like(point.hyper.occam)))
        exact_step = None
        if training.mean.has_network:
            point = self.with_best_effects(point)
            evaluation = self.evaluation_of(
                point.params, self._beside_network(point, is_early, is_last)
            )
        else:
            evaluation, exact_step = self.with_best_linear_mean(point)
        score = average_information.score(
            training,
            self.scheme.parametrization,
            point.hyper.latent.values,
            self.factorization,
            self.scheme.form.derivatives(self.terms, training.rows),
            evaluation.solved.projection,
            evaluation.leverages,
        )
        return evaluation._replace(score=score), exact_step

    def update(
        self, evaluation: Evaluation, point: Point, *, is_early: Array, is_last: Array
    ) -> Update:
        training = self.training
        old = point.hyper.latent
        values, beta, step = self.scheme.parametrization.step(
            training, old.values, point.hyper.beta, old.step, evaluation.score
        )
        waits_for_sites = (old.sites is not None) & (old.rounds < self.scheme.rounds_for_sites)
        still = old.values, point.hyper.beta, newton.Step.none(step.change, step.mu)
        is_still = training.is_held | waits_for_sites
        values, beta, step = trees.where(is_still, still, (values, beta, step))

        log_evidence = evaluation.solved.log_evidence
        # A step that a bound has cut short can promise a loss, far from the fit's end.
        has_settled = abs(step.predicted) < self.scheme.least_gain
        params = evaluation.params
        sites = None
        if old.sites is not None:
            has_settled &= abs(log_evidence - old.log_evidence) < self.scheme.least_gain
            params, beta, sites = self.next_likelihood(evaluation, point.hyper, beta)
        has_settled |= is_early & (old.rounds + 1 >= MOST_EARLY_ROUNDS)
        state = REMLState(values, sites, step, log_evidence, old.rounds + 1)
        hyper = point.hyper._replace(beta=beta, latent=state)
        return Update(Point(params, hyper), has_settled & ~waits_for_sites)

    def _beside_network(self, point: Point, is_early: Array, is_last: Array) -> Solved:
        """Linearizes the network. The final weights are taken as they are."""

        @jax.jit  # So that it is traced once, for its shapes and for its branch.
        def with_network() -> Solved:
            approximation = self.approximate(point)
            step, fall = approximation.newton_step()
            step, fall = trees.where(is_last, (0 * step, 0 * fall), (step, fall))
            return self.solved(self.training, point, approximation, step, fall)

        def without_network() -> Solved:
            zeros = trees.zeros_like_result(with_network)
            projection, log_evidence = self._without_network(point)
            correction = projection.correction.padded_to(self.training.mean.size)
            return Solved(Projection(projection.weights, correction), zeros.inverse, log_evidence)

        if not self.scheme.starts_without_network:
            return with_network()
        solved = lax.cond(is_early, without_network, with_network)
        correction = dataclasses.replace(
            solved.projection.correction, is_narrow=is_early, narrow_rank=self.training.mean.effects
        )
        return solved._replace(projection=solved.projection._replace(correction=correction))

    def _without_network(self, point: Point) -> tuple[Projection, Array]:
        """Returns the projection for the fixed effects alone, and the log evidence."""
        linear, point = self.training.linear_part(point, holds_network=False)
        effects = linear.mean.effects
        if effects:
            approximation = self.approximate(point, linear)
            solved = self.solved(linear, point, approximation, *approximation.newton_step())
            weights, correction = solved.projection
            correction = correction.mapped(lambda factor: factor[:, :, -effects:])
            return Projection(weights, correction), solved.log_evidence
        problem = self.problem(linear.mean, point.hyper.beta)
        loss = linear.observations.whole_loss(problem.loss(point.params), point.hyper.beta)
        solved_columns = self.factorization.solve(problem.residuals_of_rows(point.params))
        nothing = solved_columns[:, :, :0]
        projection = Projection(solved_columns[:, :, 0], LowRank(left=nothing, right=nothing))
        return projection, linear.log_normalizer(point.hyper) - loss - self.log_det / 2
