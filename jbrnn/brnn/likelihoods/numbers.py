"""Noise on numbers, with a level for each output."""

import abc
import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn.likelihoods.base import Learner, Likelihood, Local, Misfit, Noise
from jbrnn.core import axes, checks, rows, scaling
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling


class Numbers(Likelihood):
    """Noise that is a mixture of centred normals, in units of 1 / sqrt(2 beta)."""

    def outputs(self, columns: int) -> int:
        return columns

    def targets(self, data: Rows) -> Array:
        return data.y.reshape(len(data.y), -1)

    def start(self, data: Rows) -> Noise:
        """Noise of half y's variance."""
        q = data.y.shape[1]
        return Noise(jnp.ones(() if q == 1 else q, data.y.dtype), jnp.zeros(0, data.y.dtype))

    @property
    @abc.abstractmethod
    def variance(self) -> float: ...

    @abc.abstractmethod
    def mixture(self) -> tuple[np.ndarray, np.ndarray]:
        """The normals' standard deviations, and the logarithms of their shares."""


@dataclasses.dataclass(frozen=True)
class Gaussian(Numbers):
    """Normal noise of variance 1 / (2 beta)."""

    def scaling(self, usual: Learner, data: Rows) -> Scaling:
        return usual(data.y, data.weights, data.axis).invertible()

    def misfit(self, f: Array, y: Array, weights: Array, noise: Noise) -> Misfit:
        error = rows.sums((y - f) ** 2, weights).reshape(noise.beta.shape)
        return Misfit(jnp.sum(noise.beta * error), error)

    def local(self, f: Array, y: Array, weights: Array, noise: Noise) -> Local:
        root = scaling.root(2 * noise.beta.reshape(1, -1) * weights[:, None])
        return Local.of(root, root * (y - f))

    def log_normalizer(self, beta: Array, n: Array) -> Array:
        return n / 2 * jnp.sum(jnp.log(beta / jnp.pi))

    def update(self, misfit: Misfit, beta: Array, gamma: Array, n: Array) -> Array:
        return (n - gamma) / (2 * misfit.error)

    def flat(self, misfit: Misfit, data: Rows, noise: Noise) -> Array:
        _, y, weights, axis = data
        mean = rows.mean(lambda part: part, y, weights, axis)
        variance = rows.mean(lambda part: (part - mean[None]) ** 2, y, weights, axis)
        return jnp.all(misfit.error >= (rows.count(weights, axis) - 0.5) * variance)

    @property
    def variance(self) -> float:
        return 1.0

    def mixture(self) -> tuple[np.ndarray, np.ndarray]:
        return np.ones(1), np.zeros(1)


@dataclasses.dataclass(frozen=True)
class StudentT(Numbers):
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

    def scaling(self, usual: Learner, data: Rows) -> Scaling:
        return scaling.robust(data.y, data.weights, data.axis).invertible()

    def misfit(self, f: Array, y: Array, weights: Array, noise: Noise) -> Misfit:
        squares = (y - f) ** 2
        ratio = 2 * noise.beta.reshape(1, -1) * squares / self.nu
        terms = jnp.log1p(ratio), squares, squares * (1 + 1 / self.nu) / (1 + ratio)
        logs, error, robust = (rows.sums(a, weights).reshape(noise.beta.shape) for a in terms)
        return Misfit((self.nu + 1) / 2 * jnp.sum(logs), error, robust)

    def local(self, f: Array, y: Array, weights: Array, noise: Noise) -> Local:
        precision, residuals = 2 * noise.beta.reshape(1, -1), y - f
        root = scaling.root((self.nu + 1) / (self.nu + 3) * precision * weights[:, None])
        return Local.of(
            root, root * residuals * (self.nu + 3) / (self.nu + precision * residuals**2)
        )

    def log_normalizer(self, beta: Array, n: Array) -> Array:
        constant = math.lgamma((self.nu + 1) / 2) - math.lgamma(self.nu / 2)
        return n * jnp.sum(constant + jnp.log(2 * beta / (self.nu * jnp.pi)) / 2)

    def update(self, misfit: Misfit, beta: Array, gamma: Array, n: Array) -> Array:
        assert misfit.robust is not None
        return (n - gamma) / (2 * misfit.robust)

    def flat(self, misfit: Misfit, data: Rows, noise: Noise) -> Array:
        level = self.misfit(jnp.zeros_like(data.y), data.y, data.weights, noise)
        return misfit.loss >= axes.add(level.loss, data.axis) - 0.25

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
