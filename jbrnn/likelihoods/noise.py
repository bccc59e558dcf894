"""The values that a likelihood exchanges with a fit."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Noise(NamedTuple):
    """A likelihood's own parameters.

    Attributes:
        beta: A scalar, or (q,) where each output has its own. It stays 1 unless it is learned.
        thresholds: (k - 1,) for ordered classes, and otherwise empty.
    """

    beta: Array
    thresholds: Array


class Errors(NamedTuple):
    """Sums over rows, by column of y.

    Attributes:
        squared: The residuals' squares.
        for_beta: What beta's update needs, if not those.
    """

    squared: Array
    for_beta: Array | None = None


class ThresholdScore(NamedTuple):
    """The Fisher information of r thresholds, (r, r), and their score, (r,)."""

    information: Array
    score: Array


class Quadratic(NamedTuple):
    """The loss near the outputs f, (n, q), as |e - R change|^2 / 2, where R'R is the information.

    Attributes:
        whiten: Multiplies (n, q, k) by R.
        rhs: e and then a column for each threshold, (n, q, 1 + r). With R J, those give the
            information between the weights and the thresholds.
    """

    whiten: Callable[[Array], Array]
    rhs: Array
    thresholds: ThresholdScore | None = None

    @classmethod
    def diagonal(cls, sqrt_information: Array, residuals: Array) -> "Quadratic":
        """Returns the model for independent outputs, from R's diagonal and e, both (n, q)."""
        return cls(lambda values: sqrt_information[:, :, None] * values, residuals[:, :, None])


class OutputPosterior(NamedTuple):
    """One member's normal distribution over each row's outputs, in scaled units.

    Attributes:
        mean, covariance: (n, q) and (n, q, q).
        noise_factor: What multiplies the noise's variance in each row, (n, q).
    """

    mean: Array
    covariance: Array
    noise_factor: Array | None = None

    @property
    def variance(self) -> Array:
        """The covariance's diagonal, (n, q), without what rounding has made negative."""
        return jnp.maximum(jnp.diagonal(self.covariance, axis1=1, axis2=2), 0)
