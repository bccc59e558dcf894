"""A mixture of normals: over an ensemble's members, and over the levels of heavy-tailed noise."""

import math
from typing import Protocol

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special

from jbrnn.core.trees import pytree, static
from jbrnn.likelihoods.predictive import bisection
from jbrnn.likelihoods.predictive.base import Predictive, normal_log_density


class ScaleMixture(Protocol):
    """Standardised noise that is a mixture of centred normals."""

    @property
    def variance(self) -> float: ...

    def mixture(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the normals' standard deviations, and the logarithms of their weights."""


@pytree
class Mixture(Predictive):
    """The mixture. Its own arrays have y's shape, and a last axis for the members.

    Attributes:
        centers, output_stds: The mean and the standard deviation of each member's output.
        noise_scales: What multiplies each member's standardised `noise`.
    """

    centers: Array
    output_stds: Array
    noise_scales: Array
    noise: ScaleMixture = static()

    @classmethod
    def of(
        cls, centers: Array, output_stds: Array, noise_scales: Array, noise: ScaleMixture
    ) -> "Mixture":
        chex.assert_equal_shape([centers, output_stds, noise_scales])
        mean = centers.mean(axis=-1)
        # The square of a very large or small unit would overflow, so this is in the noise's units.
        unit = noise_scales[..., :1]
        of_outputs = ((centers - mean[..., None]) / unit) ** 2 + (output_stds / unit) ** 2
        variance = jnp.mean(of_outputs + noise.variance * (noise_scales / unit) ** 2, axis=-1)
        return cls(
            mean=mean,
            std=unit[..., 0] * jnp.sqrt(variance),
            centers=centers,
            output_stds=output_stds,
            noise_scales=noise_scales,
            noise=noise,
        )

    def central_quantiles(self, tail: Array) -> tuple[Array, Array]:
        centers, stds, log_weights = self._normals()

        def beyond(y: Array, side: int) -> Array:
            by_normal = special.ndtr(side * (centers - y[..., None, None]) / stds)
            return jnp.sum(jnp.exp(log_weights) * by_normal, axis=(-2, -1))

        scale = jnp.hypot(self.output_stds, self.noise_scales).mean(axis=-1)
        return bisection.central_quantiles(beyond, tail, self.mean, scale)

    def log_density(self, y: Array) -> Array:
        centers, stds, log_weights = self._normals()
        by_normal = log_weights + normal_log_density(y[..., None, None], centers, stds)
        return special.logsumexp(by_normal, axis=(-2, -1))

    def _normals(self) -> tuple[Array, Array, Array]:
        """Returns the means, deviations and log weights, with last axes for members and levels."""
        levels, log_weights = (
            jnp.array(values, self.mean.dtype, ndmin=self.centers.ndim + 1)
            for values in self.noise.mixture()
        )
        stds = jnp.hypot(self.output_stds[..., None], self.noise_scales[..., None] * levels)
        return self.centers[..., None], stds, log_weights - math.log(self.centers.shape[-1])
