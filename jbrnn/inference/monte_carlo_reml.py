"""The scheme for sparse equations that are too large to factorize: REML with Monte Carlo traces.

A round solves for the mean function's Jacobian, the targets and all draws together, starting from
the last round's solutions. The draws keep their random numbers, so the score is a smooth function
of the variances, and the steps converge to its root. Each draw's score scatters at most as the
data's own does, so d draws add at most 1 / d to the variance of the estimates.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.core.rows import Rows
from jbrnn.inference.average_information import Projection
from jbrnn.inference.factorized import Evaluation, FactorizedRound, Solved
from jbrnn.inference.laplace import Laplace
from jbrnn.inference.reml import REML, REMLRound, REMLState
from jbrnn.inference.scheme import Conclusion, Update
from jbrnn.inference.state import Hyperparameters, Point
from jbrnn.inference.training import Training
from jbrnn.latent import interface
from jbrnn.latent.sparse import Sparse
from jbrnn.latent.sparse_iteration import Draws, Iterated
from jbrnn.likelihoods.noise import Errors
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.linalg.low_rank import LowRank
from jbrnn.lm.residuals import LinearResiduals
from jbrnn.networks.mean import Mean

_LEAST_GAIN = 0.01  # A step that promises less is a seventh of a standard error.
_LOOSEST = 1e-2  # The solves' tolerance while the variances are far off,
_TIGHTEST = 1e-4  # and at the end.
_SHARE_OF_STEP = 0.03  # In between, their error is about this share of the last step's effect.


class MonteCarloREML(REML):
    """The scheme, for normal noise and a linear mean. Its `memory` is the last solutions."""

    form: Sparse
    key: Array

    @classmethod
    def of(cls, plain: REML, key: Array) -> "MonteCarloREML":
        plain = plain.replace(least_gain=jnp.maximum(plain.least_gain, _LEAST_GAIN))
        return cls(**vars(plain), key=key)

    def first_state(self, training: Training, params: Array, beta: Array) -> REMLState:
        shape = self.form.layout.nodes, training.outputs, training.mean.size + 1 + self.form.draws
        state = super().first_state(training, params, beta)
        return state._replace(memory=jnp.zeros_like(params, shape=shape))

    def factorize(self, training: Training, hyper: Hyperparameters) -> "_Round":
        state = hyper.latent
        terms = self.parametrization.terms_at(training, state.values)
        sites = self.parametrization.sites_at(training, state.values, state.sites, hyper.beta)
        factorization = self.form.factorize(terms, sites, training.rows)
        assert isinstance(factorization, Iterated)
        equations = factorization.equations

        draws = Draws.of(self.key, equations, sites, self.form.draws)
        simulated = equations.design.times(draws.effects) + draws.noise
        columns = _columns(training, sites.targets)
        all_columns = jnp.concatenate([columns, simulated], axis=2)
        tolerance = _tolerance(training, state)
        rhs = equations.right_hand_sides(all_columns)
        solutions, has_converged = factorization.solved(rhs, state.memory, tolerance)
        weights, probes = jnp.split(
            equations.weights(all_columns, solutions), [columns.shape[2]], 2
        )

        gram = equations.gram(columns, solutions[:, :, : columns.shape[2]])
        factorization = factorization.replace(probes=probes)
        return _Round(
            **vars(FactorizedRound.of(training, terms, factorization)),
            scheme=self,
            solutions=solutions,
            weights=weights,
            whitened=interface.square_root_of_gram(gram),
            is_accurate=has_converged & (tolerance <= 10 * _TIGHTEST),
        )

    def conclude(self, training: Training, point: Point, evaluation: Evaluation) -> Conclusion:
        score, solutions = evaluation.score
        conclusion = super().conclude(training, point, evaluation._replace(score=score))
        assert conclusion.latent is not None
        factorization = evaluation.factorization
        assert isinstance(factorization, Iterated)
        factorization = factorization.replace(probes=None)
        log_evidence = conclusion.log_evidence
        if self.form.has_errors:
            factorization = factorization.with_errors(jax.random.fold_in(self.key, 1))
            assert factorization.errors is not None
            log_evidence -= factorization.errors.log_det_gain / 2

        def at_the_weights(values: Array) -> Array:
            """Takes the last column from the targets to the residuals."""
            return values.at[:, :, -1].add(-values[:, :, :-1] @ evaluation.params)

        columns = at_the_weights(_columns(training, factorization.sites.targets))
        terms = conclusion.latent.terms
        x = training.rows.x
        latent = self.form.posterior(terms, x, factorization, columns, at_the_weights(solutions))
        errors = conclusion.variance_errors
        if errors is not None:
            errors *= math.sqrt(1 + 1 / self.form.draws)
        return conclusion._replace(latent=latent, log_evidence=log_evidence, variance_errors=errors)


class _WhitenedProblem(lm.Problem):
    """Generalized least squares for a linear mean, whose only row is B with B'B = [J z]'V^-1 [J z].

    Attributes:
        constant: That of the sites' loss.
    """

    constant: Array

    def loss_of_rows(self, params: Array, part: Rows) -> lm.Loss:
        return self.linear_residuals(params, part).loss

    def linear_residuals(self, params: Array, part: Rows) -> LinearResiduals:
        jacobian, targets = jnp.split(part.x[0], [len(params)], axis=2)
        residuals = targets - jacobian @ params[:, None]
        loss = lm.Loss(jnp.sum(residuals**2) / 2 + self.constant, Errors(self.constant))
        return LinearResiduals(Jacobian.of(jacobian), residuals, loss)

    @property
    def rows_per_chunk(self) -> int:
        return 1


class _Score(NamedTuple):
    """The score, with the solutions for the Jacobian and the targets that the posterior needs."""

    score: object
    solutions: Array


@dataclasses.dataclass(frozen=True)
class _Round(REMLRound):
    """A round, in which nothing but the average information takes another solve.

    Attributes:
        solutions: Those for [J z] and for the draws.
        weights, whitened: V^-1 [J z], and B with B'B = [J z]'V^-1 [J z].
        is_accurate: Whether the solves were tight enough to end the fit.
    """

    solutions: Array
    weights: Array
    whitened: Array
    is_accurate: Array

    def problem(self, mean: Mean, beta: Array) -> _WhitenedProblem:  # type: ignore[override]
        one = jnp.ones_like(self.whitened, shape=1)
        constant = self.factorization.sites.constant.sum()
        return _WhitenedProblem(Rows(self.whitened[None], one, one), constant)

    def solved(
        self, training: Training, point: Point, approximation: Laplace, step: Array, fall: Array
    ) -> Solved:
        left = self.weights[:, :, :-1]
        right = jax.vmap(jax.vmap(approximation.inverse.covariance.matvec))(left)
        weights = self.weights[:, :, -1] - left @ (point.params + step)
        projection = Projection(weights, LowRank(left=left, right=right))
        return Solved(
            projection, approximation.inverse, approximation.estimates.log_evidence + fall
        )

    def evaluate(
        self, point: Point, *, is_early: Array, is_last: Array
    ) -> tuple[Evaluation, lm.Info | None]:
        evaluation, exact_step = super().evaluate(point, is_early=is_early, is_last=is_last)
        solutions = self.solutions[:, :, : self.weights.shape[2]]
        return evaluation._replace(score=_Score(evaluation.score, solutions)), exact_step

    def update(
        self, evaluation: Evaluation, point: Point, *, is_early: Array, is_last: Array
    ) -> Update:
        evaluation = evaluation._replace(score=evaluation.score.score)
        (params, hyper), has_settled = super().update(
            evaluation, point, is_early=is_early, is_last=is_last
        )
        hyper = hyper._replace(latent=hyper.latent._replace(memory=self.solutions))
        return Update(Point(params, hyper), has_settled & self.is_accurate)


def _columns(training: Training, targets: Array) -> Array:
    """Returns [J z], for the targets z less any offset. They are the same in all rounds."""
    no_weights = jnp.zeros_like(targets, shape=training.mean.size)
    offsets, jacobian = training.mean.linearize(no_weights, training.rows.x)
    return jnp.concatenate([jacobian.dense(), (targets - offsets)[:, :, None]], axis=2)


def _tolerance(training: Training, state: REMLState) -> Array:
    """Returns that of a round's solves. A step of the gain g moves them by about sqrt(g / n)."""
    moved = jnp.sqrt(abs(state.step.predicted) / training.count)
    tolerance = jnp.clip(_SHARE_OF_STEP * moved, _TIGHTEST, _LOOSEST)
    return jnp.where(state.rounds == 0, _LOOSEST, tolerance)
