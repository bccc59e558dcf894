"""Steps on a bulk of kernel parameters, such as a network's weights.

The bulk's gradient takes one pullback through K, but its information would take a derivative of K
for each number. So a round moves it only within a small subspace, which the gradient and the last
few steps span (Narkiss and Zibulevsky, 2005). That subspace joins the variances and the lengths in
one damped Newton step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import block_diag

from jbrnn.core import numerics, trees
from jbrnn.core.trees import PyTree
from jbrnn.inference import newton
from jbrnn.inference.average_information import Parametrization, Score, Sensitivity
from jbrnn.inference.hyperpriors import FieldPriors
from jbrnn.inference.log_variances import LogVariances
from jbrnn.inference.training import Training
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods.sites import Sites

_MEMORY = 2  # The steps that the subspace holds.
_SIZE = _MEMORY + 1


class Gradient(NamedTuple):
    """The gradient.

    Attributes:
        others: That of minus the log evidence in all but the bulk, (k,).
        bulk: That of minus the log posterior in the bulk, (d,).
        basis: Orthonormal rows that span the subspace, of which the first is along the last step.
    """

    others: Array
    bulk: Array
    basis: Array


class _Values(NamedTuple):
    """The values of the other hyperparameters, the bulk, and its last steps from the latest on."""

    others: Array
    bulk: Array
    steps: Array


class Subspace(Parametrization):
    """The parametrization of independent outputs whose kernels have a bulk."""

    others: LogVariances
    priors: FieldPriors

    @classmethod
    def of(cls, others: LogVariances) -> "Subspace":
        return cls(others, FieldPriors.of(others.terms, bulk=True))

    def first(self, beta: Array) -> tuple[Array, newton.Step]:
        values, step = self.others.first(beta)
        bulk = self.priors.start
        values = jnp.concatenate([values, bulk, jnp.zeros_like(bulk, shape=_MEMORY * len(bulk))])
        return values, newton.Step.none(jnp.pad(step.change, (_SIZE, 0)))

    def terms_at(self, training: Training, values: Array) -> Terms:
        others, bulk, _ = self._split(values)
        return self.others.terms_at(training, others).with_parameters(bulk, bulk=True)

    def sites_at(self, training: Training, values: Array, state: PyTree, beta: Array) -> Sites:
        return self.others.sites_at(training, self._split(values).others, state, beta)

    def chain_rule(
        self, training: Training, values: Array, sensitivity: Sensitivity
    ) -> tuple[Gradient, Array]:
        others, bulk, steps = self._split(values)
        of_others, directions = self.others.chain_rule(training, others, sensitivity)
        of_bulk = sensitivity.traces.by_bulk / 2 + self.priors.gradient(bulk)
        basis = _orthonormal(lax.stop_gradient(jnp.vstack([steps, of_bulk])))
        of_basis = sensitivity.derivatives.along_bulk(sensitivity.weights, basis)
        return Gradient(of_others, of_bulk, basis), jnp.concatenate([of_basis, directions], axis=2)

    def step(
        self, training: Training, values: Array, beta: Array, last: newton.Step, score: Score
    ) -> tuple[Array, Array, newton.Step]:
        others, bulk, steps = self._split(values)
        of_others, of_bulk, basis = score.gradient
        model = self.others.quadratic_model(training, others, beta, of_others)
        gradient = jnp.concatenate([basis @ of_bulk, model.gradient])
        prior = block_diag((basis * self.priors.precision(bulk)[None]) @ basis.T, model.prior)
        no_bounds = jnp.full((2, _SIZE), jnp.inf, bulk.dtype).at[0].set(-jnp.inf)
        step = newton.step(
            _in_next_basis(last),
            gradient,
            score.information[: len(gradient), : len(gradient)],
            prior,
            jnp.hstack([no_bounds, model.bounds]),
            self.others.least_mu(training),
        )
        others, beta = self.others.moved(training, others, beta, step.change[_SIZE:])
        # A gradient that is not finite must fail the fit, and not pass for a maximum.
        change = jnp.where(jnp.isfinite(of_bulk), step.change[:_SIZE] @ basis, jnp.nan)
        return jnp.concatenate([others, bulk + change, change, steps[:-1].ravel()]), beta, step

    def undamped_step(
        self, training: Training, values: Array, beta: Array, score: Score
    ) -> tuple[Array, Array, Array]:
        """The subspace cannot show that the bulk is at a maximum, so the gain has no bound."""
        return values, beta, jnp.full((), jnp.inf, values.dtype)

    def variance_errors(
        self, training: Training, values: Array, beta: Array, information: Array
    ) -> None:
        """The bulk's own uncertainty is not known, and errors without it would be too small."""

    def information_on_logs(self, information: Array) -> Array:
        """Returns that of `LogVariances`, from a score in the subspace and the logs."""
        return self.others.information_on_logs(information[_SIZE:, _SIZE:])

    def effective(self, values: Array, last: newton.Step, information: Array) -> Array:
        return last.effective

    def _split(self, values: Array) -> _Values:
        d = len(self.priors.start)
        return _Values(*trees.split(values, [(len(values) - _SIZE * d,), (d,), (_MEMORY, d)]))


def _orthonormal(vectors: Array) -> Array:
    """Returns rows by Gram and Schmidt, with zeros for any that the earlier ones span."""
    basis = vectors[:0]
    for vector in vectors:
        rest = vector - (basis @ vector) @ basis
        rest -= (basis @ rest) @ basis
        norm = jnp.linalg.norm(rest)
        norm = jnp.where(norm > 1e-4 * jnp.linalg.norm(vector), norm, 0)
        basis = jnp.vstack([basis, numerics.safe_divide(rest, norm)])
    return basis


def _in_next_basis(last: newton.Step) -> newton.Step:
    """Returns the last step in a basis whose first row lies along it."""
    length = jnp.linalg.norm(last.change[:_SIZE])
    slope = numerics.safe_divide(last.gradient[:_SIZE] @ last.change[:_SIZE], length)
    return last._replace(
        gradient=last.gradient.at[:_SIZE].set(0).at[0].set(slope),
        change=last.change.at[:_SIZE].set(0).at[0].set(length),
    )
