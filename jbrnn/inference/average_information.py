"""The score of the restricted likelihood, with its average information (Gilmour et al., 1995).

The mean function is linearized, and its weights are integrated out. That leaves the projection

    P = V^-1 - V^-1 J H^-1 J' V^-1,   H = J' V^-1 J + A,

and the weighted residuals a = V^-1 r at the best weights. For the derivatives dV_i of V,

    gradient_i = (tr(P dV_i) - a' dV_i a) / 2,
    information_ij = (dV_i a)' P (dV_j a) / 2.

The gradient is that of minus the log evidence.
"""

import abc
import functools
from typing import NamedTuple

import chex
from jax import Array

from jbrnn import linalg
from jbrnn.core.parts import TracedPart
from jbrnn.core.trees import PyTree
from jbrnn.inference import newton
from jbrnn.inference.training import Training
from jbrnn.kernels.terms import Terms
from jbrnn.latent.interface import Derivatives, Factorization, KernelProducts, KernelTraces
from jbrnn.likelihoods.sites import AnySites
from jbrnn.linalg import block_diagonal
from jbrnn.linalg.jacobian import stacked
from jbrnn.linalg.low_rank import LowRank


class Projection(NamedTuple):
    """P and a.

    Attributes:
        weights: a, (n, q).
        correction: What P takes off V^-1. Its left factor is V^-1 J, (n, q, m).
    """

    weights: Array
    correction: LowRank

    def leverages(self, factorization: Factorization) -> Array:
        """Returns the diagonal blocks of the hat matrix, which include the weights' part."""
        unwhitening = block_diagonal.transposed(factorization.sites.sqrt_covariance)
        whitened = self.correction.mapped(functools.partial(block_diagonal.times, unwhitening))
        of_weights = block_diagonal.of_product(whitened.left, whitened.right, like=unwhitening)
        return factorization.leverages() + of_weights


class Score(NamedTuple):
    """The gradient, as the `Parametrization` holds it, and the average information, (k, k)."""

    gradient: PyTree
    information: Array


class Sensitivity(NamedTuple):
    """What the chain rule needs of a fit.

    Attributes:
        traces: tr((P - a a') dK) for K's derivatives.
        products: K's derivatives times a.
        weights, leverages: a, and the diagonal blocks of the hat matrix.
        derivatives: K's, for any further products.
    """

    traces: KernelTraces
    products: KernelProducts
    sites: AnySites
    weights: Array
    leverages: Array
    derivatives: Derivatives


class Parametrization(TracedPart):
    """The latent term's hyperparameters as a flat vector of `values`, and the steps on them."""

    @abc.abstractmethod
    def first(self, beta: Array) -> tuple[Array, newton.Step]:
        """Returns the first values, and what precedes the first step."""

    @abc.abstractmethod
    def terms_at(self, training: Training, values: Array) -> Terms:
        """Returns the terms that these values stand for."""

    @abc.abstractmethod
    def sites_at(self, training: Training, values: Array, state: PyTree, beta: Array) -> AnySites:
        """Returns the sites, from the likelihood's state."""

    @property
    def is_restricted(self) -> bool:
        """Whether the mean's weights are integrated out. Otherwise it is maximum likelihood."""
        return True

    @abc.abstractmethod
    def chain_rule(
        self, training: Training, values: Array, sensitivity: Sensitivity
    ) -> tuple[PyTree, Array]:
        """Returns the gradient, and each dV_i a as (n, q, k)."""

    @abc.abstractmethod
    def step(
        self, training: Training, values: Array, beta: Array, last: newton.Step, score: Score
    ) -> tuple[Array, Array, newton.Step]:
        """Returns the next values, the next beta, and the step to them."""

    @abc.abstractmethod
    def undamped_step(
        self, training: Training, values: Array, beta: Array, score: Score
    ) -> tuple[Array, Array, Array]:
        """Returns the values and beta after `newton.undamped_change`, and its predicted gain."""

    @abc.abstractmethod
    def variance_errors(
        self, training: Training, values: Array, beta: Array, information: Array
    ) -> Array | None:
        """Returns those of a `Conclusion`."""

    @abc.abstractmethod
    def effective(self, values: Array, last: newton.Step, information: Array) -> Array:
        """Returns how many of the hyperparameters the data determines."""


def score(
    training: Training,
    parametrization: Parametrization,
    values: Array,
    factorization: Factorization,
    derivatives: Derivatives,
    projection: Projection,
    leverages: Array,
) -> Score:
    """Returns the score at these values, which the factorization and the derivatives are at."""
    weights, correction = projection
    chex.assert_equal_shape_prefix([weights, correction.left, correction.right, leverages], 2)
    of_traces = correction
    if not parametrization.is_restricted:
        of_traces = correction.mapped(lambda factor: factor[:, :, :0])
        leverages = factorization.leverages()
    sensitivity = Sensitivity(
        traces=factorization.trace_with(derivatives, of_traces.plus_outer(weights)),
        products=derivatives.times(weights),
        sites=factorization.sites,
        weights=weights,
        leverages=leverages,
        derivatives=derivatives,
    )
    gradient, directions = parametrization.chain_rule(training, values, sensitivity)
    whitened = stacked(factorization.whiten(directions))
    left = stacked(correction.left).T @ stacked(directions)
    right = stacked(correction.right).T @ stacked(directions)
    return Score(gradient, linalg.symmetrized(whitened.T @ whitened - left.T @ right) / 2)
