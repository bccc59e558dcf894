"""The distribution of y from that of its logarithm, as `warping.Logged` takes it."""

import jax.numpy as jnp
from jax import Array

from jbrnn.core import numerics, quadrature, rows, warping
from jbrnn.core.trees import pytree
from jbrnn.core.warping import Logged, Units
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.runtime import device

_NODES = 64


@pytree
class Exponentiated(Predictive):
    """The distribution of y.

    Attributes:
        of_logarithm: That of log y.
        ceiling: Like y. A 0 marks a column whose logarithm was not taken.
    """

    of_logarithm: Predictive
    ceiling: Array

    @classmethod
    def of(cls, of_logarithm: Predictive, ceiling: Array) -> "Exponentiated":
        """The moments are by quadrature, for a normal logarithm."""
        points, weights = (jnp.asarray(a, ceiling.dtype) for a in quadrature.standard(1, _NODES))
        points = points.reshape(*[1] * ceiling.ndim, -1)

        def relative_moments(part: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            mean, std, ceiling = (values[..., None] for values in part)
            ratios = warping.exponential(mean + std * points, jnp.sign(ceiling))
            mean_ratio = ratios @ weights
            return mean_ratio, numerics.safe_sqrt((ratios - mean_ratio[..., None]) ** 2 @ weights)

        by_row = of_logarithm.mean, of_logarithm.std, ceiling
        mean, std = rows.each(relative_moments, by_row, chunk=device.chunk_rows(2048))
        return cls(
            mean=jnp.where(ceiling > 0, ceiling * mean, of_logarithm.mean),
            std=jnp.where(ceiling > 0, ceiling * std, of_logarithm.std),
            of_logarithm=of_logarithm,
            ceiling=ceiling,
        )

    def central_quantiles(self, tail: Array) -> tuple[Array, Array]:
        low, high = self.of_logarithm.central_quantiles(tail)
        return warping.exponential(low, self.ceiling), warping.exponential(high, self.ceiling)

    def log_density(self, y: Array) -> Array:
        logs = warping.logarithm(y, self.ceiling)
        density = self.of_logarithm.log_density(logs) - warping.log_jacobian(logs, self.ceiling)
        return jnp.where((self.ceiling > 0) & (y <= 0), -jnp.inf, density)


def in_units_of_y(distribution: Predictive, y_scaling: Units) -> Predictive:
    """Returns y's distribution from the one that a fit with this scaling of y predicts."""
    if not isinstance(y_scaling, Logged):
        return distribution
    ceiling = jnp.broadcast_to(y_scaling.ceiling, distribution.mean.shape)
    return Exponentiated.of(distribution, ceiling)
