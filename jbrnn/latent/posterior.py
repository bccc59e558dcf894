"""The posterior of the latent term: a Gaussian process, given the mean function's weights.

For the covariances k between new rows and M centres, and a change of the weights,

    mean = k (weights - coupling change),   covariance = K(new, new) - reduction(k).

The centres are the training rows, the distinct ones among them, or the inducing rows.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import trees
from jbrnn.core.trees import pytree
from jbrnn.kernels.terms import Terms
from jbrnn.latent.reduction import JointPrior, PriorCovariances, Reduction
from jbrnn.likelihoods.sites import AnySites


class Conditional(NamedTuple):
    """The posterior of u at some rows.

    Attributes:
        mean, covariance: (n, q) and (n, q, q), at the fitted weights.
        unexplained: More variance, which no data could lower in this form, (n, q).
        jacobian: That of the mean in the weights, (n, q, m).
    """

    mean: Array
    covariance: Array
    unexplained: Array
    jacobian: Array


@pytree
class LatentPosterior:
    """The posterior.

    Attributes:
        x: The centres, in scaled units, (M, p).
        weights, coupling: (q, M) and (q, M, m).
    """

    terms: Terms
    x: Array
    weights: Array
    coupling: Array
    reduction: Reduction

    @property
    def keeps_rows(self) -> bool:
        """Whether it holds all training rows with their sites, and so grows with more of them."""
        return self.reduction.is_exact

    @property
    def center_count(self) -> int:
        """How many centres a new row's mean has covariances with."""
        return self.x.shape[-2]

    @property
    def monte_carlo_share(self) -> float:
        """A bound on the variances' Monte Carlo errors, as a share of their standard errors."""
        return 0.0

    @property
    def rows_when_conditioned(self) -> int:
        """How many centres the factor has that more rows extend."""
        return self.x.shape[-2]

    @property
    def rows_at_once(self) -> int:
        """The fewest new rows that should be taken together, where those share any work."""
        return 0

    def describe(self) -> str:
        """Returns what a summary calls the form."""
        return self.reduction.describe()

    def expansion(self) -> tuple[Array, Array]:
        """Returns centres and weights, (q, M), whose sum of kernels is a smooth posterior mean."""
        return self.x, self.weights

    def in_one_form(self) -> Self:
        """Returns a posterior whose mean and variance follow from one covariance."""
        return self

    def mean(self, x: Array) -> Array:
        """Returns u's mean at any number of scaled rows, (n, q)."""
        return self.terms.weighted_sum(x, self.x, self.weights)

    def prior_at(self, x: Array) -> PriorCovariances:
        """Returns the prior covariances of u at scaled rows."""
        features = self.terms.features(x)
        crosses = self.terms.matrices(features, self.terms.features(self.x))
        return PriorCovariances(crosses, self.terms.diagonals(features))

    def at(self, x: Array) -> Conditional:
        """Returns the posterior at scaled rows."""
        return self.given(self.prior_at(x))

    def given(self, prior: PriorCovariances) -> Conditional:
        """Returns the posterior of any values that have these prior covariances."""
        chex.assert_shape(prior.crosses, (len(prior.diagonals[0]), len(self.x)))
        mean = self.terms.times(prior.crosses, self.weights)
        covariance, unexplained = self.reduction.by_row(self.terms, prior, len(self.weights))
        jacobian = self.terms.times(prior.crosses, -self.coupling)
        return Conditional(mean, covariance, unexplained, jacobian)

    def apart_from_rows(self) -> Self:
        """Returns the posterior for values that are no row's, such as a marker's effect."""
        return dataclasses.replace(self, reduction=self.reduction.apart_from_rows())

    def only(self, *names: str) -> Self:
        """Returns the posterior of the sum of the terms that have these names."""
        return dataclasses.replace(self, terms=self.terms.only(*names))

    def between(self, x: Array) -> Array:
        """Returns the covariance between scaled rows, (n, q, n, q)."""
        q = len(self.weights)
        n = len(x)
        by_block = self.reduction.between(self._joint_prior(x))
        identity = jnp.eye(len(by_block), dtype=by_block.dtype)
        matrix = identity[:, None, :, None] * by_block[:, :, None]
        return matrix.reshape(q, n, q, n).transpose(1, 0, 3, 2)

    def sampler(self, x: Array) -> Callable[[Array, Array], Array]:
        """Returns the function from a key and a change of the weights to u less its mean, (n, q).

        By Matheron's rule, that is a draw from the prior less the fit to the data that it implies.
        """
        features = self.terms.features(x)
        centers = self.terms.features(self.x)
        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), centers, features)
        crosses = self.terms.matrices(features, centers)

        def draw(key: Array, change: Array) -> Array:
            prior_key, noise_key = jax.random.split(key)
            from_prior = self.terms.draw(prior_key, both, centers, len(self.weights))
            at_centers, at_rows = jnp.split(from_prior, [len(self.x)], axis=1)
            normals = jax.random.normal(noise_key, at_centers.shape, at_centers.dtype)
            weights = self.coupling @ change + self.reduction.fitted_weights(at_centers, normals)
            return at_rows.T - self.terms.times(crosses, weights)

        return draw

    def with_rows(self, x: Array, sites: AnySites, columns: Array) -> tuple[Self, Array]:
        """Observes more scaled rows.

        Args:
            columns: The rows' Jacobian in the weights and then their residuals, (n, q, m + 1).

        Returns:
            The posterior at the old weights, and the columns whitened against the rows' covariance
            under the old posterior, (n q, m + 1).
        """
        chex.assert_shape(columns, (len(x), len(self.weights), self.coupling.shape[2] + 1))
        update = self.reduction.with_rows(self._joint_prior(x), sites)
        blocks = len(update.whitening)
        whitened = update.whitening @ columns.swapaxes(0, 1).reshape(blocks, -1, columns.shape[2])
        changes = (update.gains @ whitened).reshape(len(self.weights), -1, columns.shape[2])
        added = changes.shape[1] - len(self.x)  # Inducing rows stay as they are.
        posterior = dataclasses.replace(
            self,
            x=jnp.concatenate([self.x, x[:added]]),
            weights=jnp.pad(self.weights, ((0, 0), (0, added))) + changes[:, :, -1],
            coupling=jnp.pad(self.coupling, ((0, 0), (0, added), (0, 0))) + changes[:, :, :-1],
            reduction=update.reduction,
        )
        return posterior, whitened.reshape(-1, columns.shape[2])

    def with_empty_centers(self, count: int) -> Self:
        """Returns the posterior with room for so many more rows, or with a negative count fewer.

        An empty centre is a copy of the first, where every kernel is known to be finite.
        """
        if not self.reduction.is_exact:  # Inducing rows take in any number of rows.
            return self
        x = trees.pad_front(self.x, count)
        return dataclasses.replace(
            self,
            x=x.at[: max(count, 0)].set(self.x[0]),
            weights=trees.pad_front(self.weights, 0, count),
            coupling=trees.pad_front(self.coupling, 0, count),
            reduction=self.reduction.with_empty_centers(count),
        )

    def after_step(self, change: Array) -> Self:
        """Returns the posterior for weights that have moved by this much, (m,)."""
        return dataclasses.replace(self, weights=self.weights - self.coupling @ change)

    def _joint_prior(self, x: Array) -> JointPrior:
        features = self.terms.features(x)
        among = self.terms.matrices(features, features)
        crosses = self.terms.matrices(features, self.terms.features(self.x))
        return JointPrior.of(self.terms, among, crosses, len(self.weights))
