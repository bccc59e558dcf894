"""The scheme for any exact form: restricted maximum likelihood, given the sites.

Each round takes one damped Newton step on the variances and lengths, with the average information
as the Hessian. The likelihood then updates its sites from the rows' marginals,

    mean = z - T^-1 a,   variance = leverage / T,

where a and the leverages are as in `average_information.py`.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jbrnn import linalg, lm
from jbrnn.core import cells, numerics, trees
from jbrnn.core.trees import PyTree
from jbrnn.inference import average_information, mackay, newton, scheme
from jbrnn.inference.average_information import Parametrization, Projection, Score
from jbrnn.inference.laplace import Laplace
from jbrnn.inference.scheme import Conclusion, LeftOut, Round, Scheme, Update
from jbrnn.inference.state import Hyperparameters, Point
from jbrnn.inference.training import Training
from jbrnn.kernels.terms import Terms
from jbrnn.latent.interface import Factorization, Latent
from jbrnn.latent.least_squares import GeneralizedLeastSquares
from jbrnn.likelihoods.noise import Noise
from jbrnn.likelihoods.sites import Marginals, Sites
from jbrnn.linalg import block_diagonal
from jbrnn.linalg.low_rank import LowRank
from jbrnn.networks.mean import Mean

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


class Solved(NamedTuple):
    """The linearized mean function at its best weights."""

    projection: Projection
    inverse: lm.Inverse
    log_evidence: Array


class Evaluation(NamedTuple):
    """A round's fit.

    Attributes:
        params: They have the best values for all weights with a flat prior.
        fitted: The posterior mean of f at the rows, (n, q).
        leverages: The diagonal blocks of the hat matrix.
    """

    params: Array
    factorization: Factorization
    solved: Solved
    fitted: Array
    leverages: Array
    score: Score

    @property
    def marginals(self) -> Marginals:
        """The posterior of f at each row, for independent outputs."""
        variance = numerics.safe_divide(self.leverages, self.factorization.sites.precision)
        return Marginals(self.fitted, jnp.maximum(variance, jnp.finfo(variance.dtype).eps ** 2))

    def left_out(self, copies: Array) -> Marginals:
        """Returns the posterior at each row without that row, or without one of its copies.

        A row's whitened residuals e have the covariance I - H, for its block H of the hat matrix.
        Left out, its errors are (I - H)^-1 e, and their covariance is (I - H)^-1.
        """
        sites = self.factorization.sites
        if isinstance(sites, Sites):
            return sites.cavity(self.marginals, copies)
        identity = jnp.eye(self.fitted.shape[1], dtype=self.fitted.dtype)[None]
        unwhitening = sites.sqrt_covariance
        solved = linalg.solve_each(identity - self.leverages, unwhitening.mT)
        errors = (solved.mT @ sites.whitened_residuals(self.fitted)[:, :, None])[:, :, 0]
        variance = block_diagonal.diagonal(unwhitening @ (solved - unwhitening.mT))
        return Marginals(sites.targets - errors, jnp.maximum(variance, 0))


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
        leverages = factorization.leverages()
        chex.assert_equal_shape([leverages, sites.sqrt_precision])
        gamma = block_diagonal.diagonal(leverages).sum()
        return REMLRound(training, self, terms, factorization, factorization.log_det(), gamma)

    def conclude(self, training: Training, point: Point, evaluation: Evaluation) -> Conclusion:
        point = point._replace(params=evaluation.params)
        state = point.hyper.latent
        factorization = evaluation.factorization
        weights, correction = evaluation.solved.projection
        information = evaluation.score.information
        terms = self.parametrization.terms_at(training, state.values)
        data = training.rows
        fitted = evaluation.fitted
        if (
            fitted.dtype == jnp.float32
        ):  # The factor's jitter can exceed the noise, and z - T^-1 a omits it.
            of_latent = self.form.multiply(terms, weights[:, :, None], data)[:, :, 0]
            fitted = training.mean.outputs(point.params, data.x) + of_latent

        def left_out(copies: Array) -> LeftOut:
            effective = self.parametrization.effective(state.values, state.step, information)
            return LeftOut(evaluation.left_out(copies), data, effective / cells.counts(data).sum())

        noise = training.noise_at(point)
        return Conclusion(
            point=point,
            inverse=evaluation.solved.inverse,
            log_evidence=evaluation.solved.log_evidence,
            gamma=block_diagonal.diagonal(evaluation.leverages).sum(),
            loss=training.observations.loss_with_errors_in_y(
                fitted, data, noise, training.y_scaling
            ),
            latent=factorization.posterior(terms, data.x, weights, correction.left),
            noise_correlation=None if terms.rank is None else factorization.sites.correlation,
            variance_errors=self.parametrization.variance_errors(
                training, state.values, noise.beta, information
            ),
            left_out=left_out,
        )


@dataclasses.dataclass(frozen=True)
class REMLRound(Round):
    """A round, with the terms that were factorized."""

    scheme: REML
    terms: Terms
    factorization: Factorization
    latent_log_det: Array
    latent_gamma: Array

    @property
    def log_det(self) -> Array:
        return self.latent_log_det

    @property
    def gamma(self) -> Array:
        return self.latent_gamma

    def problem(self, mean: Mean, beta: Array) -> GeneralizedLeastSquares:
        errors_of = Partial(Training.errors, dataclasses.replace(self.training, mean=mean), beta)
        return GeneralizedLeastSquares(self.training.rows, self.factorization, mean, errors_of)

    def outputs(self, params: Array, x: Array) -> Array:
        mean = self.training.mean
        data = self.training.rows
        residuals = self.factorization.sites.targets - mean.outputs(params, data.x)
        solved = self.factorization.solve(residuals[:, :, None])
        posterior = self.factorization.posterior(self.terms, data.x, solved[:, :, 0], solved)
        return mean.outputs(params, x) + posterior.mean(x)

    def evaluate(
        self, point: Point, *, is_early: Array, is_last: Array
    ) -> tuple[Evaluation, lm.Info | None]:
        training = self.training
        point = point._replace(hyper=point.hyper._replace(occam=jnp.zeros_like(point.hyper.occam)))
        exact_step = None
        if training.mean.has_network:
            point = self.with_best_effects(point)
            params = point.params
            solved = self._beside_network(point, is_early, is_last)
            fitted = self.factorization.fitted(solved.projection.weights)
        else:
            approximation = self.approximate(point)
            step, fall = approximation.newton_step()
            solved = self._solved(training, point, approximation, step, fall)
            fitted = self.factorization.fitted(solved.projection.weights)
            errors = training.errors(point.hyper.beta, point.params, fitted)
            exact_step = approximation.exact_step(step, fall, errors)
            params = exact_step.params
        leverages = solved.projection.leverages(self.factorization)
        score = average_information.score(
            training,
            self.scheme.parametrization,
            point.hyper.latent.values,
            self.factorization,
            self.scheme.form.derivatives(self.terms, training.rows),
            solved.projection,
            leverages,
        )
        return Evaluation(params, self.factorization, solved, fitted, leverages, score), exact_step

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

    def next_likelihood(
        self, evaluation: Evaluation, hyper: Hyperparameters, beta: Array
    ) -> tuple[Array, Array, PyTree]:
        """Returns the parameters with the next thresholds, the next beta and the sites' state."""
        training = self.training
        likelihood = training.likelihood
        data = training.rows
        params = evaluation.params
        noise = training.noise_at(Point(params, hyper))
        marginals = evaluation.marginals
        if not likelihood.has_additive_noise:  # Otherwise beta has taken Newton's step.
            errors = training.errors(beta, params, evaluation.fitted)
            gamma = scheme.gamma_by_beta(beta, evaluation.leverages.sum(axis=0))
            beta = mackay.next_beta(training, beta, errors, gamma)
        if noise.thresholds.size:
            cavities = evaluation.left_out(data.weights)
            score = likelihood.threshold_score(cavities, data, noise, are_cavities=True)
            params = scheme.next_thresholds(training, params, score)
        sites = likelihood.next_site_state(hyper.latent.sites, marginals, data, noise)
        if not training.mean.has_network:
            weights = training.mean.weights(params)
            f = training.mean.function.apply(weights, data.x)
            intercept = training.mean.function.apply(weights, jnp.zeros_like(data.x[:1]))
            m = training.mean.size
            sites, thresholds = likelihood.recentered(sites, params[m:], f, intercept)
            params = params.at[m:].set(thresholds)
        return params, beta, sites

    def _beside_network(self, point: Point, is_early: Array, is_last: Array) -> Solved:
        """Linearizes the network. The final weights are taken as they are."""

        @jax.jit  # So that it is traced once, for its shapes and for its branch.
        def with_network() -> Solved:
            approximation = self.approximate(point)
            step, fall = approximation.newton_step()
            step, fall = trees.where(is_last, (0 * step, 0 * fall), (step, fall))
            return self._solved(self.training, point, approximation, step, fall)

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
            solved = self._solved(linear, point, approximation, *approximation.newton_step())
            weights, correction = solved.projection
            correction = correction.mapped(lambda factor: factor[:, :, -effects:])
            return Projection(weights, correction), solved.log_evidence
        problem = self.problem(linear.mean, point.hyper.beta)
        loss = linear.observations.whole_loss(problem.loss(point.params), point.hyper.beta)
        solved_columns = self.factorization.solve(problem.residuals_of_rows(point.params))
        nothing = solved_columns[:, :, :0]
        projection = Projection(solved_columns[:, :, 0], LowRank(left=nothing, right=nothing))
        return projection, linear.log_normalizer(point.hyper) - loss - self.log_det / 2

    def _solved(
        self, training: Training, point: Point, approximation: Laplace, step: Array, fall: Array
    ) -> Solved:
        """Returns the linearization about a point, after a step that lowers F by `fall`."""
        columns = self.problem(training.mean, point.hyper.beta).jacobian_and_residuals(point.params)
        solved = self.factorization.solve(columns)
        chex.assert_equal_shape([solved, columns])
        left = solved[:, :, :-1]
        right = jax.vmap(jax.vmap(approximation.inverse.covariance.matvec))(left)
        projection = Projection(solved[:, :, -1] - left @ step, LowRank(left=left, right=right))
        log_evidence = approximation.estimates.log_evidence + fall
        return Solved(projection, approximation.inverse, log_evidence)
