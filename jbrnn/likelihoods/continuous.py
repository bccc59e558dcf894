"""Additive noise on numbers, with a level for each output.

    y = f + e / sqrt(2 beta)

The standardised noise e is normal or Student's t. The latter is a normal whose precision u has a
gamma distribution. Its sites are variational: they take u at its posterior mean,
(nu + 1) / (nu + E[e^2]).
"""

import abc
import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import stats

from jbrnn.core import axes, cells, checks, numerics, rows, scaling
from jbrnn.core.layout import Layout
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaler, Scaling
from jbrnn.core.trees import PyTree
from jbrnn.core.warping import Units
from jbrnn.likelihoods.base import Likelihood
from jbrnn.likelihoods.noise import Errors, Noise, OutputPosterior, Quadratic
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.likelihoods.predictive.mixture import Mixture
from jbrnn.likelihoods.sites import Marginals, Sites

_WIDEST_TERMS = 30.0  # Their deviation at the start, in Student's t's scale of y.


class Continuous(Likelihood):
    """Noise that is a mixture of centred normals, in units of 1 / sqrt(2 beta)."""

    learns_beta: ClassVar[bool] = True
    has_additive_noise: ClassVar[bool] = True
    has_plug_in_mean: ClassVar[bool] = True
    has_known_scale: ClassVar[bool] = True
    beta_in_words: ClassVar[str] = "{beta} (noise of scale {scale} in {units})"

    @property
    @abc.abstractmethod
    def variance(self) -> float:
        """The variance of e."""

    @abc.abstractmethod
    def mixture(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the normals' standard deviations, and the logarithms of their weights."""

    def mean(self, f: Array, noise: Noise) -> Array:
        return f

    def first_noise(self, data: Rows) -> Noise:
        beta = jnp.ones(data.y.shape[1], data.y.dtype).squeeze()
        return super().first_noise(data)._replace(beta=beta)

    def next_beta(self, beta: Array, errors: Errors, gamma: Array, n: Array) -> Array:
        squares = errors.squared if errors.for_beta is None else errors.for_beta
        return (n - gamma) / (2 * squares)

    def next_site_state(
        self, state: PyTree, marginals: Marginals, data: Rows, noise: Noise
    ) -> PyTree:
        return marginals

    def next_marginals(self, old: Marginals, new: Marginals, data: Rows, noise: Noise) -> Marginals:
        return new

    def latent_start(
        self, outputs: int, data: Rows, noise: Noise, y_moments: Scaling
    ) -> tuple[Array, Array]:
        moments = cells.by_column(lambda column: scaling.standard(column.y, column.weights), data)
        return moments.center, numerics.positive_or_one(moments.scale) ** 2

    def noise_on_outputs(self, beta: Array) -> Array:
        return 1 / (2 * beta.ravel())

    def output_units(self, y_scaling: Units) -> Scaling:
        return Scaling(y_scaling.center.reshape(1, -1), y_scaling.scale.reshape(1, -1))

    def means_of_rows(self, f: Array, noise: Noise, y_scaling: Units) -> Array:
        return self.output_units(y_scaling).invert(f)

    def numbers_per_summary(self, outputs: int) -> int:
        return 0

    def member_summary(
        self, f: OutputPosterior, noise: Noise, y_scaling: Units
    ) -> tuple[Array, Array, Array]:
        """Returns the outputs, their standard deviations and the noise's scale, in y's units."""
        units = self.output_units(y_scaling)
        noise_scale = units.scale / jnp.sqrt(2 * noise.beta).reshape(1, -1)
        noise_scale = jnp.broadcast_to(noise_scale, f.mean.shape)
        if f.noise_factor is not None:
            noise_scale *= jnp.sqrt(f.noise_factor)
        return units.invert(f.mean), units.scale * numerics.safe_sqrt(f.variance), noise_scale

    def mixed_predictive(self, summaries: Sequence[Array], layout: Layout, c: int) -> Predictive:
        centers, stds, noise_scales = map(layout.shaped_as_y, summaries)
        return Mixture.of(centers, stds, noise_scales, self)

    def _precisions(self, data: Rows, noise: Noise) -> Array:
        """Returns that of one observation of each cell, (n, c), which is 0 in an empty one."""
        is_observed = (~jnp.isnan(data.y)).astype(data.y.dtype)
        if data.noise is not None:
            return numerics.safe_divide(is_observed, data.noise)
        return 2 * noise.beta.reshape(1, -1) * is_observed


class Gaussian(Continuous):
    """Normal noise of variance 1 / (2 beta)."""

    variance: ClassVar[float] = 1.0
    has_normal_noise: ClassVar[bool] = True
    beta_in_words: ClassVar[str] = "{beta} (noise of sd {scale} in {units})"

    def log_prob(self, y: Array, f: Array, noise: Noise) -> Array:
        return stats.norm.logpdf(y, f, jnp.broadcast_to(2 * noise.beta, f.shape) ** -0.5)

    def mixture(self) -> tuple[np.ndarray, np.ndarray]:
        return np.ones(1), np.zeros(1)

    def y_scaling_of(self, scaler: Scaler, data: Rows) -> Scaling:
        return scaler(data.y, data.weights, data.axis)

    def log_normalizer(self, beta: Array, n: Array) -> Array:
        return jnp.sum(n / 2 * jnp.log(beta / jnp.pi))

    def loss_of_rows(
        self, f: Array, y: Array, weights: Array, noise: Noise
    ) -> tuple[Array, Errors]:
        """Where the noise is known, each cell has a weight."""
        squares = weights.reshape(len(y), -1) * (y - f) ** 2
        squared = jnp.sum(squares, axis=0).reshape(noise.beta.shape)
        return jnp.sum(noise.beta * squared), Errors(squared)

    def quadratic_model(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        precision = 2 * noise.beta.reshape(1, -1) * weights.reshape(len(y), -1)
        sqrt_precision = numerics.safe_sqrt(precision)
        return Quadratic.diagonal(sqrt_precision, sqrt_precision * (y - f))

    def local_sites(self, marginals: Marginals, data: Rows, noise: Noise) -> Sites:
        return self.sites_of_state(None, data, noise)

    def first_site_state(self, prior: Marginals, data: Rows, noise: Noise) -> None:
        """The sites are the likelihood itself, and need no state."""

    def sites_of_state(self, state: None, data: Rows, noise: Noise) -> Sites:
        precision = data.weights[:, None] * self._precisions(data, noise)
        return Sites(precision, precision * cells.filled(data.y), jnp.zeros_like(data.weights))

    def next_site_state(self, state: None, marginals: Marginals, data: Rows, noise: Noise) -> None:
        return None

    def log_predictive(self, marginals: Marginals, data: Rows, noise: Noise) -> Array:
        noise_variance = data.noise
        if noise_variance is None:
            noise_variance = self.noise_on_outputs(noise.beta)[None]
        std = jnp.sqrt(marginals.variance + noise_variance)
        log_densities = stats.norm.logpdf(data.y, marginals.mean, std)
        return rows.sums(jnp.where(jnp.isnan(data.y), 0, log_densities), data.weights).sum()

    def mixed_predictive(self, summaries: Sequence[Array], layout: Layout, c: int) -> Predictive:
        centers, stds, noise_scales = map(layout.shaped_as_y, summaries)
        if centers.shape[-1] > 1:
            return Mixture.of(centers, stds, noise_scales, self)
        return Predictive(mean=centers[..., 0], std=jnp.hypot(stds, noise_scales)[..., 0])


class StudentT(Continuous):
    """Heavy-tailed noise of scale 1 / sqrt(2 beta), which lets a fit pass outliers by.

    Attributes:
        nu: The degrees of freedom, at least 1. The fewer, the heavier the tails.
    """

    nu: float = 4.0

    def __post_init__(self) -> None:
        if isinstance(self.nu, jax.core.Tracer):
            raise ValueError("nu is compiled in, so it must be a plain number and not traced.")
        checks.within("nu", self.nu, 1, 1e6)
        object.__setattr__(self, "nu", float(self.nu))

    def __str__(self) -> str:
        return f"Student's t with nu = {self.nu:g}"

    @property
    def variance(self) -> float:
        if self.nu <= 2:
            return math.inf
        return self.nu / (self.nu - 2)

    def log_prob(self, y: Array, f: Array, noise: Noise) -> Array:
        return stats.t.logpdf(y, self.nu, f, jnp.broadcast_to(2 * noise.beta, f.shape) ** -0.5)

    def mixture(self) -> tuple[np.ndarray, np.ndarray]:
        """The mixture over u is a sum over a grid of log u."""
        shape = self.nu / 2
        log_u = min(0.5, 0.7 / math.sqrt(shape)) * np.arange(-53, 11)
        log_weights = shape * (log_u - np.exp(log_u))
        return np.exp(-log_u / 2), log_weights - np.logaddexp.reduce(log_weights)

    def y_scaling_of(self, scaler: Scaler, data: Rows) -> Scaling:
        return scaling.robust(data.y, data.weights, data.axis)

    def log_normalizer(self, beta: Array, n: Array) -> Array:
        constant = math.lgamma((self.nu + 1) / 2) - math.lgamma(self.nu / 2)
        return jnp.sum(n * (constant + jnp.log(2 * beta / (self.nu * jnp.pi)) / 2))

    def loss_of_rows(
        self, f: Array, y: Array, weights: Array, noise: Noise
    ) -> tuple[Array, Errors]:
        """beta's update takes the squares weighted by the mean of u."""

        def total(values: Array) -> Array:
            return rows.sums(values, weights).reshape(noise.beta.shape)

        squares = (y - f) ** 2
        ratio = 2 * noise.beta.reshape(1, -1) * squares / self.nu
        loss = (self.nu + 1) / 2 * jnp.sum(total(jnp.log1p(ratio)))
        return loss, Errors(total(squares), total(squares * (1 + 1 / self.nu) / (1 + ratio)))

    def quadratic_model(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        precision = 2 * noise.beta.reshape(1, -1)
        residuals = y - f
        information = (self.nu + 1) / (self.nu + 3) * precision * weights[:, None]
        sqrt_information = numerics.safe_sqrt(information)
        working_residuals = residuals * (self.nu + 3) / (self.nu + precision * residuals**2)
        return Quadratic.diagonal(sqrt_information, sqrt_information * working_residuals)

    def explains_nothing(
        self, loss: Array, errors: Errors, data: Rows, noise: Noise, center: Array
    ) -> Array:
        constant = jnp.broadcast_to(center, data.y.shape)
        loss_of_constant, _ = self.loss_of_rows(constant, data.y, data.weights, noise)
        return loss >= axes.add(loss_of_constant, data.axis) - 0.25

    def local_sites(self, marginals: Marginals, data: Rows, noise: Noise) -> Sites:
        y = cells.filled(data.y)
        precision = self._precisions(data, noise)
        squares = precision * ((y - marginals.mean) ** 2 + marginals.variance)
        mean_u = (self.nu + 1) / (self.nu + squares)
        constant = ((self.nu + 1) * jnp.log1p(squares / self.nu) - mean_u * squares) / 2
        precision *= data.weights[:, None] * mean_u
        return Sites(precision, precision * y, data.weights * constant.sum(axis=1))

    def latent_start(
        self, outputs: int, data: Rows, noise: Noise, y_moments: Scaling
    ) -> tuple[Array, Array]:
        """y's own moments would be the outliers', so the robust ones bound them."""
        mean, variance = super().latent_start(outputs, data, noise, y_moments)
        most = (_WIDEST_TERMS * numerics.positive_or_one(y_moments.scale)) ** 2
        return jnp.zeros_like(mean) + y_moments.center, jnp.minimum(variance, most)
