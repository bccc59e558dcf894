"""Sites: a normal likelihood for each row's outputs f, which takes the real one's place.

    -log p(y | f) = constant + (z - f)' T (z - f) / 2

    T   The sites' precision. It is 0 in a row of weight 0 and in an empty cell.
    z   Their targets.
    R   A square root of the precision, with R'R = T.

Given the sites, a fit of any likelihood is a Gaussian process with known noise. T and R are
block diagonal matrices, as `linalg.block_diagonal` holds them.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import cells, numerics, quadrature, trees
from jbrnn.core.rows import Rows
from jbrnn.linalg import batches, block_diagonal


class Marginals(NamedTuple):
    """An independent normal distribution for each row's outputs, (n, q)."""

    mean: Array
    variance: Array

    @classmethod
    def at(cls, f: Array) -> "Marginals":
        """Returns the distributions that are certain of these outputs."""
        return cls(f, jnp.zeros_like(f))

    def nodes(self, count: int) -> tuple[Array, Array]:
        """Returns about so many quadrature nodes, (i, n, q), and their weights, (i,)."""
        points, weights = trees.cast(
            quadrature.standard(self.mean.shape[1], count), self.mean.dtype
        )
        nodes = self.mean[None] + jnp.sqrt(self.variance)[None] * points[:, None]
        return nodes, jnp.asarray(weights)


class Sites(NamedTuple):
    """Sites for independent outputs, by their natural parameters.

    Attributes:
        precision: The diagonal of T, (n, q).
        shift: T z, (n, q).
        constant: (n,).
    """

    precision: Array
    shift: Array
    constant: Array

    @classmethod
    def expanded(cls, f: Array, precision: Array, score: Array, loss: Array) -> "Sites":
        """Returns the sites that have this precision, and at f this score and this loss, (n,)."""
        to_minimum = numerics.safe_divide(score**2, precision).sum(axis=1) / 2
        return cls(precision, precision * f + score, loss - to_minimum)

    @property
    def targets(self) -> Array:
        return numerics.safe_divide(self.shift, self.precision)

    @property
    def sqrt_precision(self) -> Array:
        return numerics.safe_sqrt(self.precision)

    @property
    def sqrt_covariance(self) -> Array:
        """The pseudo-inverse of R."""
        return numerics.safe_divide(1, self.sqrt_precision)

    def score(self, f: Array) -> Array:
        """Returns the gradient of the log-likelihood, T (z - f)."""
        return self.shift - self.precision * f

    def whitened_residuals(self, f: Array) -> Array:
        """Returns R (z - f), (n, q)."""
        return self.sqrt_precision * (self.targets - f)

    def moved(self, change: Array) -> "Sites":
        """Returns the sites whose targets have moved by this much."""
        return self._replace(shift=self.shift + self.precision * change)

    def pooled(self, add_up: Callable[[Array], Array]) -> "Sites":
        """Returns sites with the total precision of each group of rows, and no targets."""
        precision = add_up(self.precision)
        return Sites(precision, jnp.zeros_like(precision), jnp.zeros_like(precision[:, 0]))

    def joined(self, cavity: Marginals) -> Marginals:
        """Returns each row's marginal, if it has this one without its site."""
        variance = cavity.variance / (1 + self.precision * cavity.variance)
        return Marginals(cavity.mean + variance * self.score(cavity.mean), variance)

    def cavity(self, marginals: Marginals, copies: Array) -> Marginals:
        """Returns each row's marginal without its site, or without one of its copies, (n,)."""
        copies = jnp.maximum(copies, 1)[:, None]
        remaining = 1 - self.precision * marginals.variance / copies
        variance = marginals.variance / jnp.maximum(remaining, 100 * jnp.finfo(remaining.dtype).eps)
        return Marginals(marginals.mean - variance * self.score(marginals.mean) / copies, variance)


class CorrelatedSites(NamedTuple):
    """The sites of normal noise that is correlated between the outputs.

    A row's T is its weight times the inverse of the noise's covariance on its observed cells.

    Attributes:
        sqrt_precision, sqrt_covariance: R and its pseudo-inverse, (n, q, q).
        targets: y, with zeros in its empty cells, (n, q).
        constant: (n,). It is what the correlations add to the independent outputs' loss.
        correlation: The noise's, (q, q).
    """

    sqrt_precision: Array
    sqrt_covariance: Array
    targets: Array
    constant: Array
    correlation: Array

    @classmethod
    def of(
        cls, correlation: Array, beta: Array, data: Rows, *, has_gaps: bool = True
    ) -> "CorrelatedSites":
        """Returns the sites of scaled rows, for noise with the variances 1 / (2 beta)."""
        is_observed = ~jnp.isnan(data.y) if has_gaps else jnp.ones_like(beta, bool)[None]
        identities = linalg.diagonal_matrices(is_observed.astype(beta.dtype))
        inverses = linalg.solve_each(batches.restricted(correlation[None], is_observed), identities)
        factors = block_diagonal.square_root(inverses)
        log_dets = jnp.log(jnp.where(is_observed, block_diagonal.diagonal(factors), 1)).sum(axis=1)
        sqrt_weights = numerics.safe_sqrt(data.weights)[:, None, None]
        sqrt_inverses = jnp.sqrt(2 * beta)
        unwhitening = (correlation[None] @ factors.mT) / sqrt_inverses[None, :, None]
        return cls(
            sqrt_precision=sqrt_weights * (factors * sqrt_inverses[None, None]),
            sqrt_covariance=numerics.safe_divide(1, sqrt_weights) * unwhitening,
            targets=cells.filled(data.y),
            constant=-data.weights * log_dets,
            correlation=correlation,
        )

    @classmethod
    def of_covariances(cls, covariances: Array, beta: Array, data: Rows) -> "CorrelatedSites":
        """Returns the sites of rows whose noise has a covariance of its own in each, (n, q, q).

        The likelihood's normalizer is that of beta, and `constant` makes up for the difference.
        """
        is_observed = ~jnp.isnan(data.y)
        identities = linalg.diagonal_matrices(is_observed.astype(beta.dtype))
        inverses = linalg.solve_each(batches.restricted(covariances, is_observed), identities)
        factors = block_diagonal.square_root(inverses)
        ratios = block_diagonal.diagonal(factors) / jnp.sqrt(2 * beta)[None]
        sqrt_weights = numerics.safe_sqrt(data.weights)[:, None, None]
        return cls(
            sqrt_precision=sqrt_weights * factors,
            sqrt_covariance=numerics.safe_divide(1, sqrt_weights) * (covariances @ factors.mT),
            targets=cells.filled(data.y),
            constant=-data.weights * jnp.log(jnp.where(is_observed, ratios, 1)).sum(axis=1),
            correlation=jnp.eye(len(beta), dtype=beta.dtype),
        )

    def score(self, f: Array) -> Array:
        """Returns the gradient of the log-likelihood, T (z - f)."""
        return (self.sqrt_precision.mT @ self.whitened_residuals(f)[:, :, None])[:, :, 0]

    def whitened_residuals(self, f: Array) -> Array:
        """Returns R (z - f), (n, q)."""
        return (self.sqrt_precision @ (self.targets - f)[:, :, None])[:, :, 0]

    def pooled(self, add_up: Callable[[Array], Array]) -> "CorrelatedSites":
        """Returns sites with the total precision of each group of rows, and no targets."""
        factors = block_diagonal.square_root(add_up(block_diagonal.gram(self.sqrt_precision)))
        zeros = jnp.zeros_like(factors[:, 0])
        inverses = block_diagonal.pseudo_inverse(factors)
        return CorrelatedSites(factors, inverses, zeros, zeros[:, 0], self.correlation)


AnySites: TypeAlias = Sites | CorrelatedSites


def floored(precision: Array, score: Array | float, weights: Array | float) -> Array:
    """Returns a precision that is large enough for its site's target to stay near.

    The target lies score / precision away, and its square must not swamp the evidence.
    """
    rounding = jnp.finfo(precision.dtype).eps ** 0.65 * weights
    for_score = 1e-3 * numerics.safe_divide(jnp.square(score), jnp.asarray(weights))
    return jnp.maximum(precision, rounding + for_score)
