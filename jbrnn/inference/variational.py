"""The scheme for inducing rows: a normal approximation of their weights v, and MacKay's updates.

The kernels have been learned on a sample. On all rows, only the noise and a gain for each block of
v move. The sites are those that follow from the rows' marginals under the last round's fit. So the
state holds nothing by row, and the rows may be split or come in a stream.

For additive noise, each round lowers a variational bound. For other likelihoods the sites are only
a quadratic model of it, so a round's step is shortened until the bound improves.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn import lm
from jbrnn.core import numerics, rows, trees
from jbrnn.core.rows import Rows
from jbrnn.inference import mackay, scheme
from jbrnn.inference.scheme import Conclusion, Round, Scheme, Update
from jbrnn.inference.state import Hyperparameters, Point
from jbrnn.inference.training import Training
from jbrnn.latent import inducing
from jbrnn.latent.inducing import ByRow, Inducing, WeightPosterior, Woodbury
from jbrnn.latent.schur import SchurComplement
from jbrnn.likelihoods.noise import Errors, Noise, ThresholdScore
from jbrnn.likelihoods.sites import Marginals, Sites
from jbrnn.networks.mean import Mean

_STEP_FRACTIONS = 1.0, 0.7, 0.5, 0.25, 0.1, 0.02
_GAINS = 1e-4, 1e2  # The least and the most.
_LEAST_NOISE = 1e-8  # As 1 / beta, in y's variances.


class VariationalState(NamedTuple):
    """The fit at the end of the last round, at which the sites are taken.

    Attributes:
        gains: Those of the blocks of v, (blocks, c).
        v: Its mean, (q, M).
        params: The mean function's and the likelihood's.
        inverse_factors: Those of v's precision, (q, M, M), where the sites need its covariance.
        objective: Minus the log evidence, but for the terms of the mean function's weights.
    """

    gains: Array
    v: Array
    params: Array
    inverse_factors: Array | None
    objective: Array


class _Final(NamedTuple):
    """What only the last round computes."""

    inverse: lm.Inverse
    log_evidence: Array
    coupling: Array


class _Evaluation(NamedTuple):
    """A round's fit, with the best v and the loss there."""

    params: Array
    weights: WeightPosterior
    v: Array
    loss: Array
    final: _Final


class Variational(Scheme):
    """The scheme.

    Attributes:
        form: It has been prepared for the rows.
        first_v: That of the sample's fit.
        least_gain: The fit has settled once its objective moves by less.
        starts_without_network: Whether the sample's fit had none.
    """

    form: Inducing
    first_v: Array
    least_gain: Array
    starts_without_network: bool

    def first_state(self, training: Training, params: Array, beta: Array) -> VariationalState:
        q, size = self.first_v.shape
        inverse_factors = None
        if not self.form.has_uniform_noise:
            inverse_factors = jnp.zeros_like(self.first_v, shape=(q, size, size))
        if self.starts_without_network:
            params = params.at[: training.mean.size].set(0)
        shape = 1 + len(self.form.levels.positions), len(self.form.basis.whitening)
        gains = jnp.ones_like(self.first_v, shape=shape)
        objective = jnp.zeros_like(training.count)
        return VariationalState(gains, self.first_v, params, inverse_factors, objective)

    def factorize(self, training: Training, hyper: Hyperparameters) -> "VariationalRound":
        state = hyper.latent
        noise = training.noise_at(Point(state.params, hyper))

        def of_rows(part: Rows) -> tuple[Marginals, Sites]:
            marginals = Marginals.at(self.outputs(training, state.params, state.v, part.x))
            if state.inverse_factors is not None:
                variance = inducing.variances_of_rows(
                    self.form.basis, state.inverse_factors, part.x
                )
                marginals = marginals._replace(variance=variance)
            return marginals, training.likelihood.local_sites(marginals, part, noise)

        def errors(part: Rows) -> Errors:
            return self._loss(training, part.x.values, part, noise).aux

        data = training.rows
        marginals, sites = self.form.each(of_rows, data)
        factorization = self.form.factorize(self.form.with_gains(state.gains), sites, data)
        state_errors = self.form.total(errors, data, marginals.mean)
        return VariationalRound(training, self, state, marginals, factorization, state_errors)

    def final_point(self, training: Training, point: Point) -> Point:
        """Steps on approximate sites count only as far as an update has checked them."""
        if training.likelihood.has_additive_noise:
            return point
        return point._replace(params=point.hyper.latent.params)

    def conclude(self, training: Training, point: Point, evaluation: _Evaluation) -> Conclusion:
        point = point._replace(params=evaluation.params)
        state = point.hyper.latent
        v = evaluation.v if training.likelihood.has_additive_noise else state.v
        absorbed = jnp.zeros_like(state.gains[0])
        if training.rows.noise is None:
            sample = rows.sample(training.rows, self.form.sample)
            unexplained = sample.weights @ self.form.basis.unexplained(sample.x)
            absorbed = state.gains[0] * unexplained / sample.weights.sum()
        terms = self.form.with_gains(state.gains)
        inverse, log_evidence, coupling = evaluation.final
        return Conclusion(
            point=point,
            inverse=inverse,
            log_evidence=log_evidence,
            gamma=evaluation.weights.leverages.sum() + inverse.effective.sum(),
            loss=self.loss_at(training, point, v),
            latent=self.form.posterior(evaluation.weights, terms, v, coupling, absorbed),
        )

    def outputs(self, training: Training, params: Array, v: Array, part: ByRow) -> Array:
        """Returns f = m + Phi v at some rows, (n, q)."""
        return training.mean.outputs(params, part.x) + self.form.basis.times(part, v)

    def loss_at(self, training: Training, point: Point, v: Array) -> lm.Loss:
        """Returns the likelihood's own loss for all rows."""

        def term(part: Rows) -> lm.Loss:
            f = self.outputs(training, point.params, v, part.x)
            return self._loss(training, f, part, training.noise_at(point))

        return self.form.total(term, training.rows)

    def _loss(self, training: Training, f: Array, part: Rows, noise: Noise) -> lm.Loss:
        return training.observations.loss_with_errors_in_y(f, part, noise, training.y_scaling)


@dataclasses.dataclass(frozen=True)
class VariationalRound(Round):
    """A round, with the last one's `state`, and the rows' `marginals` and `errors` under that."""

    scheme: Variational
    state: VariationalState
    marginals: Marginals
    factorization: Woodbury
    errors: Errors

    @property
    def log_det(self) -> Array:
        return self.factorization.log_det()

    @property
    def gamma(self) -> Array:
        return self.factorization.weights.leverages.sum()

    def problem(self, mean: Mean, beta: Array) -> SchurComplement:
        return SchurComplement.of(self.factorization, mean, self.state.v, self.errors)

    def outputs(self, params: Array, x: Array) -> Array:
        basis = self.scheme.form.basis
        v, _ = self._problem.best_weights(params)
        of_latent = basis.terms.weighted_sum(x, basis.z, basis.kernel_weights(v))
        return self.training.mean.outputs(params, x) + of_latent

    def evaluate(
        self, point: Point, *, is_early: Array, is_last: Array
    ) -> tuple[_Evaluation, lm.Info | None]:
        exact_step = None
        if self.training.mean.has_network:
            point = self.with_best_effects(point)
        else:
            approximation = self.approximate(point)
            exact_step = approximation.exact_step(*approximation.newton_step(), self.errors)
            point = point._replace(params=exact_step.params)

        def for_the_posterior() -> _Final:
            coupling = self._problem.coupling(point.params)
            if exact_step is not None:
                return _Final(approximation.inverse, exact_step.aux.log_evidence, coupling)
            _, inverse, estimates = self.approximate(point)
            return _Final(inverse, estimates.log_evidence, coupling)

        v, loss = self._problem.best_weights(point.params)
        final = trees.zeros_unless(is_last, for_the_posterior)
        return _Evaluation(point.params, self.factorization.weights, v, loss, final), exact_step

    def update(
        self, evaluation: _Evaluation, point: Point, *, is_early: Array, is_last: Array
    ) -> Update:
        """It takes passes over the rows, which the last round is spared."""
        point = point._replace(params=evaluation.params)
        return trees.zeros_unless(~is_last, lambda: self._updated(evaluation, point))

    @property
    def _problem(self) -> SchurComplement:
        return self.problem(self.training.mean, self.training.noise.beta)

    def _updated(self, evaluation: _Evaluation, point: Point) -> Update:
        training = self.training
        old = self.state
        params, hyper = point
        checked = params
        v = evaluation.v
        if not training.likelihood.has_additive_noise:
            checked, v = self._line_search(point, v)
        beta = hyper.beta
        if training.learns_beta:
            errors = self.scheme.loss_at(training, Point(checked, hyper), v).aux
            gamma = scheme.gamma_by_beta(beta, evaluation.weights.leverages.sum(axis=1))
            largest = 1 / (_LEAST_NOISE * numerics.positive_or_one(training.y_moments.scale) ** 2)
            beta = mackay.next_beta(training, beta, errors, gamma, largest)
        if training.noise.thresholds.size:
            score = self._threshold_score(checked, v, training.noise_at(point))
            params = scheme.next_thresholds(training, params, score)
        inverse_factors = None
        if old.inverse_factors is not None:  # A whole step would swing.
            inverse_factors = (old.inverse_factors + evaluation.weights.inverse_factors) / 2
        m = training.mean.size
        state = VariationalState(
            gains=jnp.where(training.is_held, old.gains, self._next_gains(v)),
            v=v,
            params=params.at[:m].set(checked[:m]),
            inverse_factors=inverse_factors,
            objective=evaluation.loss + self.log_det / 2 - training.log_normalizer(hyper),
        )
        has_settled = abs(state.objective - old.objective) < self.scheme.least_gain
        return Update(Point(params, hyper._replace(beta=beta, latent=state)), has_settled)

    def _line_search(self, point: Point, v: Array) -> tuple[Array, Array]:
        """Returns the best parameters and v on the way from the state's to these."""
        training = self.training
        old = self.state
        form = self.scheme.form
        noise = training.noise_at(point)
        fractions = jnp.asarray(_STEP_FRACTIONS, v.dtype)
        all_params = old.params[None] + fractions[:, None] * (point.params - old.params)[None]
        all_v = old.v[None] + fractions[:, None, None] * (v - old.v)[None]

        def losses(part: Rows) -> Array:
            start = form.basis.times(part.x, old.v)
            change = form.basis.times(part.x, v - old.v)

            def loss(candidate: tuple[Array, Array]) -> Array:
                params, fraction = candidate
                f = training.mean.outputs(params, part.x.x) + start + fraction * change
                return training.likelihood.expected_loss(Marginals(f, part.x.values), part, noise)

            return lax.map(loss, (all_params, fractions))

        penalties = jnp.sum(all_v**2 / self.factorization.weights.gains[None], axis=(1, 2))
        penalties += all_params**2 @ training.precision(point.hyper)
        bounds = form.total(losses, training.rows, self.marginals.variance) + penalties / 2
        best = jnp.nanargmin(bounds)
        return all_params[best], all_v[best]

    def _threshold_score(self, params: Array, v: Array, noise: Noise) -> ThresholdScore:
        training = self.training

        def term(part: Rows) -> ThresholdScore:
            marginals = Marginals(self.scheme.outputs(training, params, v, part.x), part.x.values)
            return training.likelihood.threshold_score(marginals, part, noise, are_cavities=False)

        return self.scheme.form.total(term, training.rows, self.marginals.variance)

    def _next_gains(self, v: Array) -> Array:
        """Returns MacKay's update of each block's variance, |v|^2 / gamma."""
        old = self.state.gains
        blocks = self.scheme.form.levels.block_of_each_row(v.shape[1])
        indicators = np.equal.outer(np.arange(len(old)), blocks).astype(v.dtype)

        def by_block(values: Array) -> Array:
            return indicators @ values.reshape(old.shape[1], -1, len(blocks)).sum(axis=1).T

        gains = by_block(v**2) / by_block(self.factorization.weights.leverages)
        gains = jnp.where(jnp.isfinite(gains), jnp.clip(gains, *_GAINS), old)
        if self.training.likelihood.is_separable:  # The kernels' own gain would have no limit.
            return gains.at[0].set(old[0])
        return gains
