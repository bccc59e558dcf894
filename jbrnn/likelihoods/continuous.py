"""Noise on numbers, with a level for each output."""

import abc
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import stats

from jbrnn.core import axes, checks, rows, scaling
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaler, Scaling
from jbrnn.likelihoods.base import Errors, Likelihood, Noise, Quadratic


class Continuous(Likelihood):
    """Noise that is a mixture of centred normals, in units of 1 / sqrt(2 beta)."""

    learns_beta: ClassVar[bool] = True

    def mean(self, f: Array, noise: Noise) -> Array:
        return f

    def _start(self, data: Rows) -> Noise:
        return super()._start(data)._replace(beta=jnp.ones(data.y.shape[1], data.y.dtype).squeeze())

    def _next_beta(self, beta: Array, errors: Errors, gamma: Array, n: Array) -> Array:
        return (n - gamma) / (2 * (errors.squared if errors.for_beta is None else errors.for_beta))

    @property
    @abc.abstractmethod
    def variance(self) -> float: ...

    @abc.abstractmethod
    def mixture(self) -> tuple[np.ndarray, np.ndarray]:
        """The normals' standard deviations, and the logarithms of their shares."""


class Gaussian(Continuous):
    """Normal noise of variance 1 / (2 beta)."""

    variance: ClassVar[float] = 1.0

    def log_prob(self, y: Array, f: Array, noise: Noise) -> Array:
        return stats.norm.logpdf(y, f, jnp.broadcast_to(2 * noise.beta, f.shape) ** -0.5)

    def log_normalizer(self, beta: Array, n: Array) -> Array:
        return jnp.sum(n / 2 * jnp.log(beta / jnp.pi))

    def mixture(self) -> tuple[np.ndarray, np.ndarray]:
        return np.ones(1), np.zeros(1)

    def _scaling(self, usual: Scaler, data: Rows) -> Scaling:
        return usual(data.y, data.weights, data.axis)

    def _loss(self, f: Array, y: Array, weights: Array, noise: Noise) -> tuple[Array, Errors]:
        """Where the noise is known, each cell has a weight."""
        squared = jnp.sum(weights.reshape(len(y), -1) * (y - f) ** 2, 0).reshape(noise.beta.shape)
        return jnp.sum(noise.beta * squared), Errors(squared)

    def _quadratic(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        root = scaling.root(2 * noise.beta.reshape(1, -1) * weights.reshape(len(y), -1))
        return Quadratic.diagonal(root, root * (y - f))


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

    def log_prob(self, y: Array, f: Array, noise: Noise) -> Array:
        return stats.t.logpdf(y, self.nu, f, jnp.broadcast_to(2 * noise.beta, f.shape) ** -0.5)

    def log_normalizer(self, beta: Array, n: Array) -> Array:
        constant = math.lgamma((self.nu + 1) / 2) - math.lgamma(self.nu / 2)
        return jnp.sum(n * (constant + jnp.log(2 * beta / (self.nu * jnp.pi)) / 2))

    @property
    def variance(self) -> float:
        return self.nu / (self.nu - 2) if self.nu > 2 else math.inf

    def mixture(self) -> tuple[np.ndarray, np.ndarray]:
        """A t is a normal whose precision u is gamma distributed: a sum over a grid of log u."""
        half = self.nu / 2
        step = min(0.5, 0.7 / math.sqrt(half))
        log_u = step * np.arange(-53, 11)
        log_shares = half * (log_u - np.exp(log_u))
        return np.exp(-log_u / 2), log_shares - np.logaddexp.reduce(log_shares)

    def _scaling(self, usual: Scaler, data: Rows) -> Scaling:
        return scaling.robust(data.y, data.weights, data.axis)

    def _loss(self, f: Array, y: Array, weights: Array, noise: Noise) -> tuple[Array, Errors]:
        squares = (y - f) ** 2
        ratio = 2 * noise.beta.reshape(1, -1) * squares / self.nu
        terms = jnp.log1p(ratio), squares, squares * (1 + 1 / self.nu) / (1 + ratio)
        logs, squared, robust = (rows.sums(a, weights).reshape(noise.beta.shape) for a in terms)
        return (self.nu + 1) / 2 * jnp.sum(logs), Errors(squared, robust)

    def _quadratic(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        precision, residuals = 2 * noise.beta.reshape(1, -1), y - f
        root = scaling.root((self.nu + 1) / (self.nu + 3) * precision * weights[:, None])
        whitened = root * residuals * (self.nu + 3) / (self.nu + precision * residuals**2)
        return Quadratic.diagonal(root, whitened)

    def _is_flat(
        self, loss: Array, errors: Errors, data: Rows, noise: Noise, center: Array
    ) -> Array:
        level = self._loss(jnp.broadcast_to(center, data.y.shape), data.y, data.weights, noise)[0]
        return loss >= axes.add(level, data.axis) - 0.25
