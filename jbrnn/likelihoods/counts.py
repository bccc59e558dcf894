"""Poisson and negative binomial regression, with a log link.

    mean = exposure * rate * exp(f),   variance = mean + dispersion * mean^2

The rate is the training rows' usual one. Within a fit the targets are (n, 2 c): the counts, and
then the offsets log(exposure * rate).
"""

import abc
import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special

from jbrnn.core import axes, checks, numerics, rows
from jbrnn.core.checks import Data
from jbrnn.core.layout import Layout
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaler, Scaling
from jbrnn.core.warping import Units
from jbrnn.likelihoods import negative_binomial
from jbrnn.likelihoods.base import Likelihood
from jbrnn.likelihoods.noise import Errors, Noise, OutputPosterior, Quadratic
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.likelihoods.predictive.counted import Counted

_STEP = 0.7  # Of Fisher's scoring on the dispersion, where a whole step can overshoot.


class Counts(Likelihood):
    """Numbers of events, which may be 0 and need not be whole.

    Attributes:
        exposure: The column of x, by position or name, that the mean is in proportion to, such as
            the time observed. It is no input to the network or the kernels.
    """

    exposure: int | str | None = dataclasses.field(default=None, kw_only=True)
    has_plug_in_mean: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.exposure, numbers.Integral | str | None):
            raise ValueError(
                "exposure is the position or the name of a column of x, so that new rows bring "
                "their own. Add the exposures to x as a column."
            )

    @abc.abstractmethod
    def _dispersion(self, noise: Noise) -> Array | float:
        """Returns the dispersion, (1, c) or a number."""

    @abc.abstractmethod
    def _losses(self, log_means: Array, y: Array, noise: Noise) -> Array:
        """Returns minus the log probabilities, (n, c), without cancellation at large counts."""

    def log_prob(self, y: Array, f: Array, noise: Noise) -> Array:
        return -self._losses(f[None], y[None], noise)[0]

    def mean(self, f: Array, noise: Noise) -> Array:
        return jnp.exp(f)

    @property
    def exposure_column(self) -> Any:
        return self.exposure

    def check_host_rows(self, x: Data, y: Data, weights: Data | None) -> None:
        if isinstance(weights, Array):
            return
        counts = checks.as_numbers("y", y)
        if isinstance(counts, np.ndarray):
            checks.refuse_cells("y", counts, counts < 0, weights, "Counts are not negative.")
        if self.exposure is not None and not isinstance(x, Array):
            exposures = checks.as_numbers("x", x).reshape(len(counts), -1)[:, self.exposure_column]
            rule = "It must be positive, or its row left out."
            checks.refuse_cells("The exposure", exposures, ~(exposures > 0), weights, rule)

    def y_scaling_of(self, scaler: Scaler, data: Rows) -> Scaling:
        """Its centre is the log of the usual rate."""
        mean_count = rows.mean(lambda y: y, data.y, data.weights, data.axis)
        exposures = self._exposures(data.x)[:, 0]
        mean_exposure = rows.mean(lambda part: part, exposures, data.weights, data.axis)
        half_an_event = 0.5 / rows.count(data.weights, data.axis)
        rate = jnp.maximum(mean_count, half_an_event) / mean_exposure
        return Scaling(jnp.log(rate), jnp.ones_like(rate))

    def encoded_targets(self, raw: Rows, y_scaling: Units) -> Array:
        counts = rows.mask(raw.y.reshape(len(raw.y), -1), raw.weights)
        offsets = self.output_offsets(y_scaling, rows.mask(raw.x, raw.weights, 1))
        return jnp.hstack([counts, jnp.broadcast_to(offsets, counts.shape)])

    def possible_rows(self, raw: Rows) -> Array:
        counts = raw.y.reshape(len(raw.y), -1)
        return jnp.all((counts >= 0) & (self._exposures(raw.x) > 0), axis=1)

    def output_offsets(self, y_scaling: Units, x: Array) -> Array:
        return y_scaling.center.reshape(1, -1) + jnp.log(self._exposures(x))

    def loss_of_rows(
        self, f: Array, y: Array, weights: Array, noise: Noise
    ) -> tuple[Array, Errors]:
        log_means, counts = _unpacked(f, y, weights)
        squared = rows.sums((counts - jnp.exp(log_means)) ** 2, weights)
        loss = rows.sums(self._losses(log_means, counts, noise), weights).sum()
        return loss, Errors(squared.squeeze())

    def quadratic_model(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        log_means, counts = _unpacked(f, y, weights)
        mean = jnp.maximum(jnp.exp(log_means), jnp.finfo(f.dtype).eps ** 2)
        information = weights[:, None] * mean / (1 + self._dispersion(noise) * mean)
        sqrt_information = numerics.safe_sqrt(information)
        return Quadratic.diagonal(sqrt_information, sqrt_information * (counts - mean) / mean)

    def explains_nothing(
        self, loss: Array, errors: Errors, data: Rows, noise: Noise, center: Array
    ) -> Array:
        counts, offsets = jnp.split(data.y, 2, axis=1)
        sums = rows.sums(counts, data.weights), rows.sums(jnp.exp(offsets), data.weights)
        events, expected = axes.add(sums, data.axis)
        constant = jnp.zeros_like(counts) + jnp.log(jnp.maximum(events, 0.01) / expected)[None]
        loss_of_constant, _ = self.loss_of_rows(constant, data.y, data.weights, noise)
        return loss >= axes.add(loss_of_constant, data.axis) - 0.25

    def numbers_per_summary(self, outputs: int) -> int:
        return 0

    def member_summary(
        self, f: OutputPosterior, noise: Noise, y_scaling: Units
    ) -> tuple[Array, Array]:
        """Returns the mean and the size of a negative binomial.

        The rate is taken as gamma distributed, with the mode and the curvature of its logarithm.
        """
        dispersion = self._dispersion(noise)
        total = dispersion + f.variance + dispersion * f.variance
        return jnp.exp(f.mean), 1 / jnp.maximum(total, 1e-10)

    def mixed_predictive(self, summaries: Sequence[Array], layout: Layout, c: int) -> Predictive:
        return Counted.of(*map(layout.shaped_as_y, summaries))

    def _exposures(self, x: Array) -> Array:
        """Returns each row's, (n, 1)."""
        x = x.reshape(len(x), -1)
        if self.exposure is None:
            return jnp.ones_like(x[:, :1])
        return x[:, self.exposure, None]


class Poisson(Counts):
    """Counts whose variance is their mean. It takes an `exposure`, which is a column of x."""

    def _dispersion(self, noise: Noise) -> float:
        return 0.0

    def _losses(self, log_means: Array, y: Array, noise: Noise) -> Array:
        log_y = jnp.log(numerics.positive_or_one(y))
        excess = log_means - log_y
        half_deviance = jnp.where(y > 0, y * (jnp.expm1(excess) - excess), jnp.exp(log_means))
        return half_deviance + (special.gammaln(y + 1) - y * log_y + y)


class NegativeBinomial(Counts):
    """Counts of variance mean + mean^2 / beta, with beta learned. It takes an `exposure` too."""

    learns_beta: ClassVar[bool] = True
    beta_in_words: ClassVar[str] = "{beta} (the variance is mean + mean^2 / beta)"

    def __str__(self) -> str:
        return "negative binomial"

    def first_noise(self, data: Rows) -> Noise:
        beta = jnp.ones(data.y.shape[1] // 2, data.y.dtype).squeeze()
        return super().first_noise(data)._replace(beta=beta)

    def loss_of_rows(
        self, f: Array, y: Array, weights: Array, noise: Noise
    ) -> tuple[Array, Errors]:
        """It adds up three things in the log dispersion, for `next_beta`.

        They are the loss's derivative, its information as a normal distribution would have it, and
        the derivative of minus the log of each row's information about f.
        """
        loss, errors = super().loss_of_rows(f, y, weights, noise)
        log_means, counts = _unpacked(f, y, weights)

        def losses(beta: Array) -> Array:
            return self._losses(log_means, counts, noise._replace(beta=beta))

        _, derivatives = jax.jvp(losses, [noise.beta], [-noise.beta])
        overdispersion = jax.nn.sigmoid(log_means + jnp.log(self._dispersion(noise)))
        terms = derivatives, overdispersion**2 / 2, overdispersion
        sums = jnp.stack([rows.sums(term, weights) for term in terms])
        return loss, errors._replace(for_beta=sums.reshape(3, *noise.beta.shape))

    def next_beta(self, beta: Array, errors: Errors, gamma: Array, n: Array) -> Array:
        """This is a step of Fisher's scoring on the evidence, in 1 / beta."""
        assert errors.for_beta is not None
        derivative, information, overdispersion = errors.for_beta
        rise = (gamma / 2 * overdispersion / n - derivative) / information
        return jnp.minimum(beta / jnp.clip(1 + _STEP * rise, 1 / 4, 4), 1e8)

    def _dispersion(self, noise: Noise) -> Array:
        return 1 / jnp.reshape(noise.beta, (1, -1))

    def _losses(self, log_means: Array, y: Array, noise: Noise) -> Array:
        return -negative_binomial.log_probability(y, log_means, jnp.reshape(noise.beta, (1, -1)))


def _unpacked(f: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """Returns the log means and the counts."""
    counts, offsets = jnp.split(y, 2, axis=1)
    return rows.mask(f + offsets, weights), counts
