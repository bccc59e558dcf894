"""The hyperparameters of correlated outputs: a covariance matrix for each term and for the noise.

The values are the factors of those T + 1 matrices, as `kernels.covariances` has them, and then the
kernels' parameters. A step's quadratic model is in its `coordinates`: an unstructured matrix's
entries, or a factor-analytic one's factors.

For the noise's matrix N, a row of weight w has dV = dN / w, and its loss has w log|N| besides.
With the row's block H of the hat matrix and its whitened residuals e, the gradient in N is

    sum over rows of R' (w I - H - e e') R / (2 w).
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn import linalg
from jbrnn.core import cells, numerics
from jbrnn.inference import hyperpriors, newton
from jbrnn.inference.average_information import Parametrization, Score, Sensitivity
from jbrnn.inference.hyperpriors import FieldPriors
from jbrnn.inference.log_variances import TOLERATED_ROUNDING, LogVariances, rounding_of_terms
from jbrnn.inference.newton import UNIT
from jbrnn.inference.training import Training
from jbrnn.kernels import covariances
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods.sites import CorrelatedSites

_LEAST_FACTOR = 1e-3  # A factor of 0 has no gradient, and could never grow again.
_LEAST_MU = 1e-6
_ROTATION_DAMPING = 1e-2


class Gradient(NamedTuple):
    """The gradient in each matrix, (T + 1, q, q), and in the parameters, (d,)."""

    matrices: Array
    parameters: Array


class TraitCovariances(Parametrization):
    """The parametrization.

    Attributes:
        terms: They hold the starting values, which a held fit keeps with `held_correlations`.
        start, limits: The first values, (k,), and their bounds, (2, k).
        units: The deviations that each matrix is measured in, (T + 1, q).
        least_noise: What is added to the noise's diagonal, (q,).
        rounding: What each term adds to it for each unit of its variances, (T,). The rounding of
            K would otherwise pass for noise, in any combination of the outputs that has little.
        prior: The precision of the parameters about 0, (d, d).
        field_priors: Any more that the kernels' fields declare.
    """

    terms: Terms
    held_correlations: Array
    start: Array
    limits: Array
    units: Array
    least_noise: Array
    rounding: Array
    prior: Array
    field_priors: FieldPriors | None

    @classmethod
    def of(
        cls,
        training: Training,
        terms: Terms,
        variance: Array,
        independent: LogVariances,
        noise_correlation: Array | None,
    ) -> "TraitCovariances":
        """Returns the parametrization that starts at these terms and at the training's noise.

        Args:
            variance: Each trait's, (q,).
            independent: It gives the kernels' parameters their limits and their prior.
            noise_correlation: That of a model to go on from. Otherwise all matrices start near y's
                own correlations.
        """
        assert terms.rank is not None
        count = len(terms.kernels) + 1
        identity = jnp.eye(len(variance), dtype=variance.dtype)
        if terms.correlations is None or noise_correlation is None:
            assert training.mean.offset is not None
            y = cells.filled(training.rows.y - training.mean.offset[None])
            products = (training.rows.weights[:, None] * y).T @ y + identity * variance[None]
            _, of_y = covariances.split(products)
            held = jnp.stack([identity] * count)
            correlations = jnp.stack([0.8 * of_y + 0.2 * identity] * count)
        else:
            held = correlations = jnp.concatenate([terms.correlations, noise_correlation[None]])
        variances = jnp.vstack([terms.variances, 1 / (2 * training.noise.beta)])
        squared_units = variances.at[:-1].add(variances[-1:])
        factors = covariances.nearest_factors(lax.stop_gradient(correlations), terms.rank)
        factors = (jnp.sqrt(variances / squared_units)[:, :, None] * factors / UNIT).ravel()
        unbounded = (
            jnp.array([[-jnp.inf], [jnp.inf]], factors.dtype) + jnp.zeros_like(factors)[None]
        )
        parameters = slice(terms.variances.size, terms.variances.size + terms.parameter_count)
        return cls(
            terms=terms,
            held_correlations=held,
            start=jnp.concatenate([factors, terms.flat_parameters()]),
            limits=jnp.hstack([unbounded, independent.limits[:, parameters]]),
            units=jnp.sqrt(squared_units),
            least_noise=max(1e-8, 300 * float(jnp.finfo(variance.dtype).eps)) * variance,
            rounding=rounding_of_terms(training, terms) / TOLERATED_ROUNDING,
            prior=independent.about_zero[parameters, parameters],
            field_priors=independent.field_priors,
        )

    def first(self, beta: Array) -> tuple[Array, newton.Step]:
        factors, parameters = self._split(self.start)
        ratios = jnp.sqrt(1 / (2 * beta) / jnp.diagonal(self._matrices(self.start)[-1]))
        values = jnp.concatenate([factors.at[-1].multiply(ratios[:, None]).ravel(), parameters])
        return values, newton.Step.none(self._coordinates(values), mu=0.1)

    def terms_at(self, training: Training, values: Array) -> Terms:
        variances, _ = covariances.split(self._matrices(values)[:-1])
        return dataclasses.replace(
            self.terms.with_parameters(self._split(values)[1]),
            variances=jnp.where(training.is_held, self.terms.variances, variances),
            correlations=self._correlations(training, values)[:-1],
        )

    def sites_at(
        self, training: Training, values: Array, state: None, beta: Array
    ) -> CorrelatedSites:
        correlation = self._correlations(training, values)[-1]
        has_gaps = training.observations.has_gaps
        return CorrelatedSites.of(correlation, beta, training.rows, has_gaps=has_gaps)

    def chain_rule(
        self, training: Training, values: Array, sensitivity: Sensitivity
    ) -> tuple[Gradient, Array]:
        traces, products, sites, weights, leverages, _ = sensitivity
        copies = training.rows.weights[:, None]
        whitened = sites.sqrt_covariance.mT @ weights[:, :, None]
        inner = linalg.diagonal_matrices(jnp.broadcast_to(copies, weights.shape))
        inner -= leverages + whitened * whitened.mT
        per_copy = numerics.safe_divide(inner, copies[:, :, None])
        by_noise = jnp.sum(sites.sqrt_precision.mT @ per_copy @ sites.sqrt_precision, axis=0)
        by_matrix = linalg.symmetrized(jnp.concatenate([traces.by_term, by_noise[None]]))

        by_term = jnp.concatenate([products.by_term, numerics.safe_divide(weights, copies)[None]])
        directions = jnp.einsum("tabk,tnb->nak", self._derivatives(values), by_term)
        directions = jnp.concatenate([directions, products.by_parameter], axis=2)
        return Gradient(by_matrix / 2, traces.by_parameter / 2), directions

    def step(
        self, training: Training, values: Array, beta: Array, last: newton.Step, score: Score
    ) -> tuple[Array, Array, newton.Step]:
        by_matrix, by_parameter = self._with_prior_gradients(values, score.gradient)
        derivatives = self._derivatives(values)
        gradient = jnp.concatenate([jnp.tensordot(by_matrix, derivatives, 3), by_parameter])

        # The noise's own log-determinant has this curvature besides, so it never turns singular.
        noise = self._matrices(values)[-1:]
        inverse = linalg.solve_each(noise, linalg.diagonal_matrices(jnp.ones_like(noise[:, 0])))[0]
        rising = _positive_part(by_matrix[-1])
        barrier = jnp.einsum("ab,bci,cd,daj->ij", rising, derivatives[-1], inverse, derivatives[-1])
        barrier = jnp.pad(linalg.symmetrized(barrier), (0, len(by_parameter)))
        hessian = score.information + self._padded_prior(values, len(gradient)) + barrier

        bounds = newton.bounds_on_change(self.limits, values)
        if self._is_unstructured:
            values, step = self._step_in_entries(values, last, gradient, hessian, bounds)
        else:
            hessian += self._curvature(values, by_matrix)
            step = newton.step(last, gradient, hessian, jnp.zeros_like(hessian), bounds, _LEAST_MU)
            factors, parameters = self._split(values + step.change)
            factors = jnp.where(abs(factors) < _LEAST_FACTOR**2, _LEAST_FACTOR**2, factors)
            values = jnp.concatenate([factors.ravel(), parameters])
        return values, self._beta(values), step

    def undamped_step(
        self, training: Training, values: Array, beta: Array, score: Score
    ) -> tuple[Array, Array, Array]:
        """It is in the factors, where a matrix of lower rank is a maximum like any other."""
        by_matrix, by_parameter = self._with_prior_gradients(values, score.gradient)
        _, pull_back = jax.vjp(self._matrices, values)
        (gradient,) = pull_back(by_matrix)
        gradient += jnp.pad(by_parameter, (len(values) - len(by_parameter), 0))

        jacobian = jax.jacfwd(self._coordinates)(values)
        information = score.information + self._padded_prior(values, len(jacobian))
        hessian = jacobian.T @ information @ jacobian
        hessian += self._curvature(values, lax.stop_gradient(by_matrix))
        # Rotations of the factors change nothing, and the damping keeps the step out of them.
        hessian += _ROTATION_DAMPING * jnp.eye(len(values), dtype=values.dtype)
        bounds = newton.bounds_on_change(self.limits, values)
        change, gain = newton.undamped_change(values, gradient, hessian, bounds)
        return values + change, self._beta(values + change), gain

    def variance_errors(
        self, training: Training, values: Array, beta: Array, information: Array
    ) -> Array:
        derivatives = self._derivatives(values)
        factor = newton.covariance_factor(self._with_priors(values, information))
        return derivatives @ factor[:, : derivatives.shape[3]].T

    def effective(self, values: Array, last: newton.Step, information: Array) -> Array:
        prior = self._padded_prior(values, len(information))
        return newton.effective(self._with_priors(values, information) - prior, prior)

    @property
    def _rank(self) -> int:
        assert self.terms.rank is not None
        return self.terms.rank

    @property
    def _is_unstructured(self) -> bool:
        return self._rank == len(self.least_noise)

    def _split(self, values: Array) -> tuple[Array, Array]:
        """Returns the factors and the parameters."""
        shape = *self.units.shape, self._rank + (not self._is_unstructured)
        factors, parameters = jnp.split(values, [math.prod(shape)])
        return factors.reshape(shape), parameters

    def _matrices(self, values: Array) -> Array:
        """Returns the matrices, (T + 1, q, q)."""
        factors, _ = self._split(values)
        matrices = covariances.from_factors(UNIT * factors * self.units[:, :, None], self._rank)
        of_terms = self.rounding @ jnp.diagonal(matrices[:-1], axis1=1, axis2=2)
        return matrices.at[-1].add(jnp.diag(self.least_noise + of_terms))

    def _beta(self, values: Array) -> Array:
        return 1 / (2 * jnp.diagonal(self._matrices(values)[-1]))

    def _correlations(self, training: Training, values: Array) -> Array:
        _, correlations = covariances.split(self._matrices(values))
        return jnp.where(training.is_held, self.held_correlations, correlations)

    def _coordinates(self, values: Array) -> Array:
        if not self._is_unstructured:
            return values
        a, b = np.triu_indices(self._rank)
        entries = self._matrices(values)[:, a, b] / (UNIT * self.units[:, a] * self.units[:, b])
        return jnp.concatenate([entries.ravel(), self._split(values)[1]])

    def _derivatives(self, values: Array) -> Array:
        """Returns the matrices' derivatives in their own coordinates, (T + 1, q, q, k)."""
        if not self._is_unstructured:
            factors, _ = self._split(values)
            return jax.jacfwd(self._matrices)(values)[..., : factors.size]
        scale = UNIT * self.units[:, :, None, None] * self.units[:, None, :, None]
        return scale * covariances.entry_derivatives(*self.units.shape).astype(values.dtype)

    def _curvature(self, values: Array, by_matrix: Array) -> Array:
        """Returns what the matrices' second derivatives in the values add to the Hessian."""
        rising = lax.map(_positive_part, by_matrix)
        return jax.hessian(lambda at: jnp.vdot(rising, self._matrices(at)))(values)

    def _step_in_entries(
        self, values: Array, last: newton.Step, gradient: Array, hessian: Array, bounds: Array
    ) -> tuple[Array, newton.Step]:
        """Searches from factors that are the matrices' principal axes, and none of which is 0."""
        factors, parameters = self._split(values)
        derivatives = self._derivatives(values)
        to_matrices = derivatives / jnp.sum(derivatives**2, axis=(0, 1, 2), keepdims=True)

        def curvature(gradient: Array) -> Array:
            return self._curvature(values, to_matrices @ gradient[: derivatives.shape[3]])

        variances, axes = lax.map(linalg.eigenpairs, factors @ factors.mT)
        factors = axes * jnp.sqrt(variances + _LEAST_FACTOR**2)[:, None]
        roots = jnp.concatenate([factors.ravel(), parameters])
        bounds = bounds.at[:, factors.size :].set(bounds[:, factors.size :].clip(-1, 1))
        squares = newton.Squares(roots, self._coordinates, curvature)
        start = self._coordinates(values)
        step, change = newton.squared_step(
            last, start, gradient, hessian, squares, bounds, _LEAST_MU
        )
        return roots + change, step

    def _prior_gradients(self, values: Array) -> Array:
        """Returns that of minus the log prior in each matrix's variances, (T + 1, q)."""
        total = jnp.diagonal(self._matrices(values).sum(axis=0))
        return jnp.pad(hyperpriors.exponential_rates(self.terms), (0, 1))[:, None] / total[None]

    def _with_prior_gradients(self, values: Array, gradient: Gradient) -> Gradient:
        """Returns the gradient of minus the log posterior."""
        _, parameters = self._split(values)
        by_matrix = gradient.matrices + jax.vmap(jnp.diag)(self._prior_gradients(values))
        by_parameter = gradient.parameters + self.prior @ parameters
        if self.field_priors is not None:
            by_parameter += self.field_priors.gradient(parameters)
        return Gradient(by_matrix, by_parameter)

    def _padded_prior(self, values: Array, size: int) -> Array:
        """Returns the parameters' precision, which come last among so many coordinates."""
        precision = self.prior
        if self.field_priors is not None:
            precision += jnp.diag(self.field_priors.precision(self._split(values)[1]))
        return jnp.pad(precision, (size - len(precision), 0))

    def _with_priors(self, values: Array, information: Array) -> Array:
        """Adds the information of all priors."""
        rates = self._prior_gradients(values)
        derivatives = self._derivatives(values)
        of_rates = jnp.einsum("ta,tb,tabi,tabj->ij", rates, rates, derivatives, derivatives)
        of_rates = jnp.pad(of_rates, (0, len(self.prior)))
        return information + of_rates + self._padded_prior(values, len(information))


def _positive_part(matrix: Array) -> Array:
    """Returns a symmetric matrix without its negative eigenvalues."""
    values, vectors = linalg.eigenpairs(matrix)
    return (vectors * values[None]) @ vectors.T
