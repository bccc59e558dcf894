"""What follows from one factorization of V, however the kernels are learned.

It gives the best weights of a linear mean, the rows' marginals, and from those the next sites.
"""

import dataclasses
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jbrnn import linalg, lm
from jbrnn.core import numerics
from jbrnn.core.trees import PyTree
from jbrnn.inference import mackay, scheme
from jbrnn.inference.average_information import Projection
from jbrnn.inference.laplace import Laplace
from jbrnn.inference.scheme import Round
from jbrnn.inference.state import Hyperparameters, Point
from jbrnn.inference.training import Training
from jbrnn.kernels.terms import Terms
from jbrnn.latent.interface import Factorization
from jbrnn.latent.least_squares import GeneralizedLeastSquares
from jbrnn.likelihoods.sites import Marginals, Sites
from jbrnn.linalg import block_diagonal
from jbrnn.linalg.low_rank import LowRank
from jbrnn.networks.mean import Mean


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
        score: That of the hyperparameters, where the round learns them.
    """

    params: Array
    factorization: Factorization
    solved: Solved
    fitted: Array
    leverages: Array
    score: Any = None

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


@dataclasses.dataclass(frozen=True)
class FactorizedRound(Round):
    """A round, with the terms that were factorized."""

    terms: Terms
    factorization: Factorization
    latent_log_det: Array
    latent_gamma: Array

    @classmethod
    def of(
        cls, training: Training, terms: Terms, factorization: Factorization
    ) -> "FactorizedRound":
        leverages = factorization.leverages()
        chex.assert_equal_shape([leverages, factorization.sites.sqrt_precision])
        gamma = block_diagonal.diagonal(leverages).sum()
        return cls(training, terms, factorization, factorization.log_det(), gamma)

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

    def with_best_linear_mean(self, point: Point) -> tuple[Evaluation, lm.Info]:
        """Solves a mean function without a network, and also returns the record of that step."""
        approximation = self.approximate(point)
        step, fall = approximation.newton_step()
        solved = self.solved(self.training, point, approximation, step, fall)
        evaluation = self.evaluation_of(point.params, solved)
        errors = self.training.errors(point.hyper.beta, point.params, evaluation.fitted)
        exact_step = approximation.exact_step(step, fall, errors)
        return evaluation._replace(params=exact_step.params), exact_step

    def evaluation_of(self, params: Array, solved: Solved) -> Evaluation:
        """Returns the fit at the rows, without a score."""
        fitted = self.factorization.fitted(solved.projection.weights)
        leverages = solved.projection.leverages(self.factorization)
        return Evaluation(params, self.factorization, solved, fitted, leverages)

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

    def solved(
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
