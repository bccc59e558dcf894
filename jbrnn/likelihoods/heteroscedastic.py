"""Normal noise whose level depends on the inputs.

    y ~ normal(m, exp(s)^2),   f = (m, s)

The Fisher information is exp(-2 s) about m, and 2 about s.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import stats

from jbrnn.core import numerics, quadrature, rows, scaling
from jbrnn.core.layout import Layout
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaler, Scaling
from jbrnn.core.warping import Units
from jbrnn.likelihoods.base import Likelihood
from jbrnn.likelihoods.continuous import Gaussian
from jbrnn.likelihoods.noise import Errors, Noise, OutputPosterior, Quadratic
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.likelihoods.predictive.mixture import Mixture

_LOG_SQRT_2_PI = math.log(2 * math.pi) / 2
_LEVELS = 16  # Of s, in a predictive distribution.


class Heteroscedastic(Likelihood):
    """The outputs are each column's mean, and then the log of each one's standard deviation.

    The training residuals are smaller than the noise. So, as for a single variance, their squares
    count against n - gamma rows: the loss has beta = 1 - gamma / n times the log deviations.
    """

    learns_beta: ClassVar[bool] = True
    has_plug_in_mean: ClassVar[bool] = True
    beta_in_words: ClassVar[str] = ""

    def __str__(self) -> str:
        return "normal, with a variance that depends on the inputs"

    def outputs(self, columns: int) -> int:
        return 2 * columns

    def log_prob(self, y: Array, f: Array, noise: Noise) -> Array:
        return stats.norm.logpdf(y, self.mean(f, noise), self.std(f, noise))

    def mean(self, f: Array, noise: Noise) -> Array:
        return jnp.split(f, 2)[0]

    def std(self, f: Array, noise: Noise) -> Array:
        return jnp.exp(jnp.split(f, 2)[1])

    def y_scaling_of(self, scaler: Scaler, data: Rows) -> Scaling:
        return scaler(data.y, data.weights, data.axis)

    def loss_of_rows(
        self, f: Array, y: Array, weights: Array, noise: Noise
    ) -> tuple[Array, Errors]:
        mean, log_std = jnp.split(rows.mask(f, weights), 2, axis=1)
        squares = (y - mean) ** 2
        standardized = (squares + _least_square(f)) * jnp.exp(-2 * log_std)
        loss = rows.sums(standardized / 2 + noise.beta * log_std + _LOG_SQRT_2_PI, weights).sum()
        squared = rows.sums(squares, weights).squeeze()
        return loss, Errors(squared, rows.sums(log_std, weights).sum())

    def omitted_loss(self, errors: Errors, beta: Array) -> Array:
        assert errors.for_beta is not None
        return (1 - beta) * errors.for_beta

    def quadratic_model(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        mean, log_std = jnp.split(rows.mask(f, weights), 2, axis=1)
        inverse_std = jnp.exp(-log_std)
        score_of_log_std = ((y - mean) ** 2 + _least_square(f)) * inverse_std**2 - noise.beta
        sqrt_information = jnp.hstack([inverse_std, jnp.full_like(inverse_std, math.sqrt(2))])
        residuals = jnp.hstack([(y - mean) * inverse_std, score_of_log_std / math.sqrt(2)])
        sqrt_weights = numerics.safe_sqrt(weights)[:, None]
        return Quadratic.diagonal(sqrt_weights * sqrt_information, sqrt_weights * residuals)

    def next_beta(self, beta: Array, errors: Errors, gamma: Array, n: Array) -> Array:
        return jnp.maximum(1 - gamma / n, 0.1)

    def explains_nothing(
        self, loss: Array, errors: Errors, data: Rows, noise: Noise, center: Array
    ) -> Array:
        variance = scaling.standard(data.y, data.weights, data.axis).scale ** 2
        entropy = jnp.sum(jnp.log(variance + _least_square(data.y)) / 2 + 1 / 2 + _LOG_SQRT_2_PI)
        loss_of_constant = rows.count(data.weights, data.axis) * entropy
        return loss + self.omitted_loss(errors, noise.beta) >= loss_of_constant - 0.25

    def output_units(self, y_scaling: Units) -> Scaling:
        """The log deviations have no unit."""
        center = y_scaling.center.reshape(1, -1)
        scale = y_scaling.scale.reshape(1, -1)
        return Scaling(
            jnp.hstack([center, jnp.zeros_like(center)]), jnp.hstack([scale, jnp.ones_like(scale)])
        )

    def reported_outputs(self, outputs: int) -> int:
        return outputs // 2

    def means_of_rows(self, f: Array, noise: Noise, y_scaling: Units) -> Array:
        return jnp.split(self.output_units(y_scaling).invert(f), 2, axis=1)[0]

    def numbers_per_summary(self, outputs: int) -> int:
        return 0

    def member_summary(
        self, f: OutputPosterior, noise: Noise, y_scaling: Units
    ) -> tuple[Array, Array, Array]:
        """Returns m's mean and deviation and exp(s), at equally likely s, (n, c, levels)."""
        mean, log_std = jnp.split(f.mean[:, :, None], 2, axis=1)
        variances = jnp.maximum(f.variance, jnp.finfo(mean.dtype).tiny)
        variance_of_mean, variance_of_log = jnp.split(variances[:, :, None], 2, axis=1)
        deviation_of_log = jnp.sqrt(variance_of_log)
        covariance = f.covariance.diagonal(mean.shape[1], axis1=1, axis2=2)[:, :, None]
        regression = covariance / deviation_of_log
        levels = jnp.asarray(quadrature.equally_likely(_LEVELS), mean.dtype)[None, None]
        center = y_scaling.center.reshape(1, -1, 1)
        scale = y_scaling.scale.reshape(1, -1, 1)
        centers = center + scale * (mean + regression * levels)
        stds = scale * numerics.safe_sqrt(jnp.maximum(variance_of_mean - regression**2, 0))
        noise_scales = scale * jnp.exp(log_std + deviation_of_log * levels)
        return centers, jnp.broadcast_to(stds, centers.shape), noise_scales

    def mixed_predictive(self, summaries: Sequence[Array], layout: Layout, c: int) -> Predictive:
        centers, stds, noise_scales = (layout.shaped_as_y(lax.collapse(a, 2)) for a in summaries)
        return Mixture.of(centers, stds, noise_scales, Gaussian())


def _least_square(like: Array) -> float:
    """Returns what is added to each squared error, so that an exact fit keeps some noise."""
    return max(10 * float(jnp.finfo(like.dtype).eps), 1e-10)
