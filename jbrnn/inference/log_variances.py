"""The hyperparameters of independent outputs, as logarithms.

The values are the logs of the terms' variances, (T, c), and then the kernels' parameters. For
additive noise, a step also moves the log of each output's noise variance 1 / (2 beta), for which

    dV = T^-1   and   tr(P dV) = n - the sum of the leverages.

A term with only a variance to learn often ends at 0, which is many steps away in its logarithm. So
the quadratic model may be in those variances themselves.

The rounding of K is in proportion to its diagonal, and the factorization cannot tell it from noise.
In float32 a large variance would so take the place of the real noise, and the intervals would be
far too narrow. So there a penalty keeps the rounding below the noise.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import linalg
from jbrnn.core import numerics, trees
from jbrnn.core.trees import PyTree
from jbrnn.inference import hyperpriors, newton
from jbrnn.inference.average_information import Parametrization, Score, Sensitivity
from jbrnn.inference.hyperpriors import FieldPriors, Hyperprior
from jbrnn.inference.training import Training
from jbrnn.kernels import covariances
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods.sites import Sites

_RANGE_OF_VARIANCES = 20.0  # How far a log variance may fall,
_RANGE_OF_PARAMETERS = 10.0  # how far a field's logarithm may move either way,
_RANGE_OF_SIGNED_PARAMETERS = 40.0  # and how far a signed field's asinh, which may cross 0.
_LEAST_MU = 1e-6
_LEAST_MU_FOR_SITES = 0.2  # They lag behind long steps.
TOLERATED_ROUNDING = 0.25  # As a fraction of the noise.
_KNOWN = 1e20  # The precision of a known variance's logarithm.


class Limits(NamedTuple):
    """The least variance of each term, (T, 1), and the most noise, as fractions of y's variance."""

    least_variances: Array | float = 0.0
    most_noise: Array | float = 10.0


class QuadraticModel(NamedTuple):
    """What a step on the logs takes, besides the information.

    Attributes:
        logs: The values, and any of the noise, (k,).
        gradient, prior: The gradient of minus the log posterior, and the priors' precision.
        bounds: Those on the change, (2, k).
    """

    logs: Array
    gradient: Array
    prior: Array
    bounds: Array


class LogVariances(Parametrization):
    """The parametrization.

    Attributes:
        terms: They hold the starting values.
        start, limits: The first logs, with any of the noise, (k,), and their bounds, (2, k).
        about_zero, about_start: The precisions of their normal priors, (k, k).
        field_priors: Any that the kernels' fields declare on the parameters.
        damping: Any curvature that the kernels ask for in each step, (k,).
        rounding: For each term, the noise that a variance of 1 rounds to, if that can matter.
        can_reach_zero: Whether the model is in the variances of terms that have no parameters.
        has_errors: Whether a model gets the variances' standard errors.
    """

    terms: Terms
    start: Array
    limits: Array
    about_zero: Array
    about_start: Array
    field_priors: FieldPriors | None
    damping: Array | None
    rounding: Array | None
    can_reach_zero: bool
    has_errors: bool

    @classmethod
    def of(
        cls,
        training: Training,
        terms: Terms,
        variance: Array,
        hyperprior: Hyperprior,
        limits: Limits,
        *,
        estimates_variances: bool,
    ) -> "LogVariances":
        """Returns the parametrization that starts at these terms and at the training's noise.

        Args:
            variance: That of y, or what the terms share for another likelihood, (c,).
            estimates_variances: Whether they are wanted for their own sake, with their errors.
        """
        log_variances = jnp.log(terms.variances)
        parameters = terms.flat_parameters()
        least_noise = numerics.least_noise(variance.dtype)
        usual = jnp.log(variance)[None]
        low = jnp.minimum(usual, log_variances) - _RANGE_OF_VARIANCES
        low = jnp.maximum(low, jnp.log(jnp.asarray(limits.least_variances, usual.dtype)) + usual)
        high = jnp.maximum(usual, log_variances) - math.log(least_noise) / 2
        pieces = [
            jnp.stack([log_variances, low, high]).reshape(3, -1),
            _parameters_with_limits(terms),
        ]
        noises = training.noise.beta.size * training.likelihood.has_additive_noise
        if noises:
            pieces.append(_noise_with_limits(training, variance, limits))
        start, low, high = jnp.hstack(pieces)

        about_zero, about_start = hyperprior.of_parameters(terms, training.likelihood)
        padding = log_variances.size, noises
        is_variance = np.pad(np.zeros(len(parameters)), padding, constant_values=1)
        about_start = np.pad(about_start, padding) + np.diag(hyperprior.variances * is_variance)
        return cls(
            terms=terms,
            start=start,
            limits=jnp.stack([low, high]),
            about_zero=jnp.asarray(np.pad(about_zero, padding), start.dtype),
            about_start=jnp.asarray(about_start, start.dtype),
            field_priors=hyperpriors.declared(terms),
            damping=_damping(training, terms, len(start)),
            rounding=_rounding_if_it_matters(training, terms),
            can_reach_zero=estimates_variances and _has_no_parameters(terms).any().item(),
            has_errors=estimates_variances,
        )

    def first(self, beta: Array) -> tuple[Array, newton.Step]:
        return self.start[: self._size], newton.Step.none(self.start)

    def terms_at(self, training: Training, values: Array) -> Terms:
        log_variances, parameters = jnp.split(values, [self.terms.variances.size])
        variances = jnp.exp(log_variances).reshape(self.terms.variances.shape)
        terms = self.terms.with_parameters(parameters)
        return dataclasses.replace(terms, variances=variances)

    def sites_at(self, training: Training, values: Array, state: PyTree, beta: Array) -> Sites:
        noise = training.noise._replace(beta=beta)
        return training.likelihood.sites_of_state(state, training.rows, noise)

    def chain_rule(
        self, training: Training, values: Array, sensitivity: Sensitivity
    ) -> tuple[Array, Array]:
        """For classes there is one more direction than the gradient has, for `variance_errors`."""
        traces, products, sites, weights, leverages, _ = sensitivity
        variances = self.terms_at(training, values).variances
        q = weights.shape[1]
        by_variance = variances[:, None] * products.by_term
        gradient = [(variances * traces.by_term).ravel(), traces.by_parameter]
        directions = [_by_output(by_variance, variances.shape[1]), products.by_parameter]
        if training.likelihood.has_additive_noise:
            noise = weights * sites.sqrt_covariance**2
            gradient.append(training.counts - jnp.sum(leverages + weights * noise, axis=0))
            directions.append(_by_output(noise[None], q))
        elif self._has_liability(training):
            per_copy = numerics.safe_divide(weights, training.rows.weights[:, None])
            liability_noise = training.likelihood.noise_on_outputs(training.noise.beta)
            directions.append(liability_noise * per_copy[:, :, None])
        return jnp.concatenate(gradient) / 2, jnp.concatenate(directions, axis=2)

    def step(
        self, training: Training, values: Array, beta: Array, last: newton.Step, score: Score
    ) -> tuple[Array, Array, newton.Step]:
        logs, gradient, prior, bounds = self.quadratic_model(training, values, beta, score.gradient)
        information = score.information[: len(logs), : len(logs)]
        least_mu = self.least_mu(training)
        if self.can_reach_zero:
            fractions, penalties = self._fractions(training, values, beta)
            gradient += penalties
            if not training.likelihood.has_normal_noise:
                # This lets a variance fall only as the sites can follow.
                information += jnp.diag(jnp.where(self._is_squared, jnp.maximum(gradient, 0), 0))
            hessian = information + prior
            step, change = self._step_in_variances(
                last, gradient, hessian, bounds, least_mu, fractions
            )
        else:
            step = newton.step(last, gradient, information, prior, bounds, least_mu)
            change = step.change
        return *self.moved(training, values, beta, change), step

    def undamped_step(
        self, training: Training, values: Array, beta: Array, score: Score
    ) -> tuple[Array, Array, Array]:
        logs, gradient, prior, bounds = self.quadratic_model(training, values, beta, score.gradient)
        if self.can_reach_zero:
            gradient += self._fractions(training, values, beta)[1]
        # A variance on its way to 0 has its gradient as its curvature, and next to no information.
        hessian = score.information[: len(logs), : len(logs)] + prior + jnp.diag(abs(gradient))
        change, gain = newton.undamped_change(logs, gradient, hessian, bounds)
        values, beta = self.moved(training, values, beta, change)
        if training.rows.noise is not None:
            beta = training.noise.beta
        return values, beta, gain

    def quadratic_model(
        self, training: Training, values: Array, beta: Array, gradient: Array
    ) -> QuadraticModel:
        """Adds the priors and any penalty to the gradient of minus the log evidence."""
        logs = values
        if training.likelihood.has_additive_noise:
            logs = jnp.concatenate([values, -jnp.log(2 * beta).ravel()])
        gradient += self.about_zero @ logs + self.about_start @ (logs - self.start)
        prior = self.about_zero + self.about_start
        if self.field_priors is not None:
            of_fields, precision = self._of_field_priors(values)
            gradient += of_fields
            prior += precision
        if self.damping is not None:
            prior += jnp.diag(self.damping)
        if self.rounding is not None:
            excess = self._excess_rounding(logs)
            jacobian = jnp.where(excess[:, None] > 0, jax.jacfwd(self._excess_rounding)(logs), 0)
            stiffness = training.count / 2  # The noise's own information.
            gradient += stiffness * excess @ jacobian
            prior += stiffness * jacobian.T @ jacobian
        return QuadraticModel(logs, gradient, prior, newton.bounds_on_change(self.limits, logs))

    def least_mu(self, training: Training) -> float:
        if training.likelihood.has_normal_noise:
            return _LEAST_MU
        return _LEAST_MU_FOR_SITES

    def moved(
        self, training: Training, values: Array, beta: Array, change: Array
    ) -> tuple[Array, Array]:
        """Returns the values and beta after a change of the logs."""
        if training.likelihood.has_additive_noise and training.learns_beta:
            beta *= jnp.exp(-change[self._size :]).reshape(beta.shape)
        return values + change[: self._size], beta

    def variance_errors(
        self, training: Training, values: Array, beta: Array, information: Array
    ) -> Array | None:
        """They follow from the logarithms' errors, by the delta method.

        Classes do not show their liability's scale. So its noise counts as estimated too, and the
        variances as ratios to it.
        """
        if not self.has_errors:
            return None
        variances = self.terms_at(training, values).variances
        _, penalties = self._fractions(training, values, beta)
        prior = self.about_zero + jnp.diag(penalties**2)
        if self.field_priors is not None:
            prior += self._of_field_priors(values)[1]
        if training.rows.noise is not None:
            prior += jnp.diag(jnp.pad(jnp.full(beta.size, _KNOWN, beta.dtype), (self._size, 0)))
        prior = jnp.pad(prior, (0, len(information) - len(prior)))
        factor = newton.covariance_factor(information + prior)
        relative = factor[:, : variances.size]
        if self._has_liability(training):
            relative -= factor[:, -1:]
        if training.likelihood.has_additive_noise:
            variances = jnp.vstack([variances, training.likelihood.noise_on_outputs(beta)])
            relative = jnp.hstack([relative, factor[:, self._size :]])
        errors = variances[None] * relative.reshape(len(relative), *variances.shape)
        return jnp.moveaxis(covariances.joined(errors, None), 0, 3)

    def information_on_logs(self, information: Array) -> Array:
        """Returns what a score's information, and any damping, say of each log by itself."""
        diagonal = jnp.diagonal(information)[: len(self.start)]
        if self.damping is None:
            return diagonal
        return diagonal + self.damping

    def effective(self, values: Array, last: newton.Step, information: Array) -> Array:
        if not self.can_reach_zero:
            return last.effective
        k = len(self.start)
        return newton.effective(information[:k, :k], self.about_zero + self.about_start)

    @property
    def _size(self) -> int:
        """The number of values."""
        return self.terms.variances.size + self.terms.parameter_count

    @property
    def _is_squared(self) -> np.ndarray:
        """Which of the logs are of variances that can reach 0."""
        is_plain = _has_no_parameters(self.terms).repeat(self.terms.variances.shape[1])
        return np.pad(is_plain, (0, len(self.start) - len(is_plain)))

    def _of_field_priors(self, values: Array) -> tuple[Array, Array]:
        """Returns their gradient in the logs, and their precision."""
        assert self.field_priors is not None
        parameters = values[self.terms.variances.size :]
        padding = self.terms.variances.size, len(self.start) - self._size
        gradient = jnp.pad(self.field_priors.gradient(parameters), padding)
        return gradient, jnp.diag(jnp.pad(self.field_priors.precision(parameters), padding))

    def _excess_rounding(self, logs: Array) -> Array:
        """Returns the log ratio of each output's rounding to what its noise tolerates, (c,)."""
        assert self.rounding is not None
        variances = jnp.exp(logs[: self.terms.variances.size]).reshape(self.terms.variances.shape)
        return jnp.log(self.rounding @ variances / TOLERATED_ROUNDING) - logs[self._size :]

    def _has_liability(self, training: Training) -> bool:
        return self.has_errors and training.likelihood.is_separable

    def _fractions(self, training: Training, values: Array, beta: Array) -> tuple[Array, Array]:
        """Returns each variance's fraction of all, and minus its log prior, among zeros."""
        variances = self.terms_at(training, values).variances
        total = variances.sum(axis=0) + training.likelihood.noise_on_outputs(beta)
        fractions = variances / total[None]
        penalties = hyperpriors.exponential_rates(self.terms)[:, None] * fractions
        padding = 0, len(self.start) - variances.size
        return jnp.pad(fractions.ravel(), padding), jnp.pad(penalties.ravel(), padding)

    def _step_in_variances(
        self,
        last: newton.Step,
        gradient: Array,
        hessian: Array,
        bounds: Array,
        least_mu: float,
        fractions: Array,
    ) -> tuple[newton.Step, Array]:
        """Returns `newton.squared_step` and the change of the logs, from what is in the logs."""
        is_squared = self._is_squared
        unit = newton.UNIT

        def values(roots: Array) -> Array:
            return jnp.where(is_squared, unit * roots**2, roots)

        def curvature(gradient: Array) -> Array:
            return jnp.diag(jnp.where(is_squared, 2 * unit * jnp.maximum(gradient, 0), 0))

        roots = jnp.where(is_squared, jnp.sqrt(fractions) / unit, 0)
        per_log = jnp.where(is_squared, fractions / unit, 1)  # The values' derivatives in the logs.
        of_roots = roots[None] * jnp.expm1(bounds / 2)
        bounds = jnp.where(is_squared[None], of_roots, bounds.clip(-newton.LONGEST, newton.LONGEST))
        step, change = newton.squared_step(
            last,
            values(roots),
            gradient / per_log,
            hessian / jnp.outer(per_log, per_log),
            newton.Squares(roots, values, curvature),
            bounds,
            least_mu,
        )
        log_ratios = 2 * jnp.log1p(jnp.maximum(change / roots, -0.9999))
        return step, jnp.where(is_squared, log_ratios, change)


def _parameters_with_limits(terms: Terms) -> Array:
    """Returns the kernels' parameters, and then their least and their most, (3, d)."""
    parameters = terms.flat_parameters()
    leaves = terms.learned_leaves()
    is_positive = np.array([leaf.declaration.is_positive for leaf in leaves], bool)
    is_positive = is_positive.repeat(np.array([leaf.value.size for leaf in leaves], int))
    ranges = np.where(is_positive, _RANGE_OF_PARAMETERS, _RANGE_OF_SIGNED_PARAMETERS)
    return parameters[None] + np.outer([0, -1, 1], ranges).astype(parameters.dtype)


def _noise_with_limits(training: Training, variance: Array, limits: Limits) -> Array:
    """Returns the noise's log variances, and then their least and their most, (3, c)."""
    logs = -jnp.log(2 * training.noise.beta).ravel()
    if training.rows.noise is not None:
        return jnp.stack([logs, logs, logs])
    least_noise = numerics.least_noise(variance.dtype)
    without_outliers = training.y_moments.scale.ravel() ** 2
    least = least_noise * jnp.clip(without_outliers, least_noise * variance, variance)
    return jnp.stack([logs, jnp.log(least), jnp.log(limits.most_noise * variance)])


def _damping(training: Training, terms: Terms, size: int) -> Array | None:
    """Returns the kernels' `step_damping` among so many logs, unless none has any."""
    inputs = terms.inputs(training.rows.x)
    padded = []
    start = terms.variances.size
    for kernel in terms.multiplicands:
        damping = kernel.step_damping(inputs, training.rows.weights)
        if damping is not None:
            padded.append(jnp.pad(damping, (start, size - start - len(damping))))
        start += kernel.parameter_count()
    if not padded:
        return None
    return trees.total(padded)


def _rounding_if_it_matters(training: Training, terms: Terms) -> Array | None:
    is_learned = training.likelihood.has_additive_noise and training.learns_beta
    if not is_learned or training.rows.x.dtype != jnp.float32:
        return None
    return rounding_of_terms(training, terms)


def rounding_of_terms(training: Training, terms: Terms) -> Array:
    """Returns the noise that a variance of 1 in each term rounds to, (T,)."""
    data = training.rows
    diagonals = jnp.stack(terms.diagonals(terms.features(data.x)), axis=1)
    return linalg.jitter(data.weights) @ diagonals / jnp.sign(data.weights).sum()


def _has_no_parameters(terms: Terms) -> np.ndarray:
    return np.array([not (kernel.parameter_count() or kernel.has_bulk) for kernel in terms.kernels])


def _by_output(values: Array, c: int) -> Array:
    """Returns directions (n, q, T c) from (T, n, q). For c = q, each moves one output alone."""
    _, n, q = values.shape
    owners = jnp.eye(c, dtype=values.dtype)[None, :, None]
    return (jnp.moveaxis(values, 0, 2)[:, :, :, None] * owners).reshape(n, q, -1)
