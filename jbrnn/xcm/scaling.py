"""Scaling between the data's units and the standardized units of the search.

The data keeps its own dtype, and is converted a chunk at a time, as it is read.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core import axes, rows
from jbrnn.core.trees import pytree, static
from jbrnn.runtime import device
from jbrnn.xcm import exponents
from jbrnn.xcm.metrics import Sphere, read
from jbrnn.xcm.points import Points, pass_size
from jbrnn.xcm.result import History

_MEDIAN_STEPS = 5
_MEDIAN_SAMPLE = 4096


@pytree
class Scaler:
    """Maps x to (x * prescale - origin) / scale, and weights to weights * weight_scale.

    Every column has the same scale, since any other would change the problem. `prescale` and
    `weight_scale` are powers of 2, which keep squares and sums in range without any rounding. For
    cosines, x is first brought to length 1.
    """

    prescale: Array
    origin: Array
    scale: Array
    weight_scale: Array
    metric: str = static(default="euclidean")

    @classmethod
    def identity(cls, x: Array) -> "Scaler":
        """Returns the scaler for rows that are in the search's units already."""
        one = jnp.ones((), x.dtype)
        return cls(prescale=one, origin=jnp.zeros(x.shape[1], x.dtype), scale=one, weight_scale=one)

    @classmethod
    def fit(cls, data: Points, metric: str, *, from_sample: bool = False) -> "Scaler":
        """Puts the origin among the bulk of the rows, and their mean square from it at 1.

        With `from_sample`, the origin comes from a few thousand rows. The scale always comes from
        all of them.
        """
        x, weights, _, axis = data
        dtype = weights.dtype
        count = rows.count(weights, axis)
        if metric == "cosine":
            middle = jnp.zeros(x.shape[1], dtype)
            prescale = jnp.ones((), dtype)
        else:
            low, high = rows.extremes(x, weights, axis, lambda part: read(part, dtype))
            middle = low / 2 + high / 2
            prescale = power_of_two(jnp.max(high / 2 - low / 2), jnp.max(abs(middle)))

        def offsets(part: Points, origin: Array) -> Array:
            return rows.mask(read(part.x, dtype, metric) * prescale - origin[None], part.weights)

        bulk = data
        if from_sample:
            bulk = _sample_by_weight(data, count)

        def towards_median(index: Array, origin: Array) -> Array:
            """Steps to the mean at first, and then takes Weiszfeld's steps to the median.

            Outliers drag the mean far from the rest, whose distances would then be lost to
            cancellation.
            """

            def term(part: Points) -> tuple[Array, Array]:
                differences = offsets(part, origin)
                inverse_lengths = lax.rsqrt(jnp.sum(differences**2, axis=1) + 1e-20)
                pulls = part.weights / count * jnp.where(index == 0, 1, inverse_lengths)
                if device.on_cpu():
                    return pulls @ differences, pulls.sum()
                return rows.sums(differences, pulls), pulls.sum()

            moment, total = rows.total(term, bulk, chunk=pass_size(x))
            return origin + moment / total

        def mean_square(part: Points) -> Array:
            return jnp.sum(part.weights / count * jnp.sum(offsets(part, origin) ** 2, axis=1))

        first_origin = axes.varying_like(middle * prescale, data, axis)
        origin = lax.fori_loop(0, _MEDIAN_STEPS, towards_median, first_origin)
        scale = jnp.sqrt(rows.total(mean_square, data, chunk=pass_size(x)))
        return cls(
            prescale=prescale,
            origin=origin,
            scale=jnp.where(scale > 0, scale, 1),
            weight_scale=power_of_two(count, count),
            metric=metric,
        )

    @property
    def sphere(self) -> Sphere | None:
        """Returns the sphere that the centres must lie on, in the search's units, if any."""
        if self.metric != "cosine":
            return None
        return Sphere(-self.origin / self.scale, 1 / self.scale)

    def prescaled(self, x: Array) -> Array:
        """Returns the rows times `prescale`, with every digit kept."""
        return read(x, self.scale.dtype, self.metric) * self.prescale

    def transform(self, x: Array) -> Array:
        """Converts rows from the data's units to the search's."""
        return (self.prescaled(x) - self.origin[None]) / self.scale

    def inverse_transform(self, centers: Array) -> Array:
        """Converts centres from the search's units to those of `prescaled`."""
        return self.origin[None] + centers * self.scale

    def unscale_inertia(self, inertia: Array) -> Array:
        """Converts a sum of squares from the search's units to the data's."""
        length = self.scale / self.prescale
        return inertia / self.weight_scale * length * length

    def unscale_history(self, history: History) -> History:
        """Converts a history from the search's units to the data's."""
        length = self.scale / self.prescale
        return history._replace(
            epsilon=history.epsilon * length,
            tau=history.tau * length,
            gamma=history.gamma * length,
            objective=self.unscale_inertia(history.objective),
            inertia=self.unscale_inertia(history.inertia),
        )


def prescale_of(centers: Array) -> Array:
    """Returns a power of 2 that keeps the squared distances between these centres in range."""
    centers = lax.stop_gradient(centers)
    return power_of_two(jnp.max(jnp.ptp(centers / 2, axis=0)), jnp.max(abs(centers)))


def power_of_two(width: Array, size: Array) -> Array:
    """Returns the power of 2 that brings a width to about 1, as far as values of a size allow."""
    width = jnp.maximum(width, size * 1e-30)
    exponent = exponents.of(jnp.where(jnp.isfinite(width) & (width > 0), width, 1))
    max_exponent = jnp.finfo(width.dtype).maxexp - 3
    return exponents.power(jnp.clip(-exponent, -max_exponent, max_exponent), width.dtype)


def _sample_by_weight(data: Points, count: Array) -> Points:
    """Draws one row from each of many strata of equal weight. Every shard gets them all."""
    x, weights, _, axis = data
    within = np.random.default_rng(0).random(_MEDIAN_SAMPLE)
    levels = jnp.asarray((np.arange(_MEDIAN_SAMPLE) + within) / _MEDIAN_SAMPLE, weights.dtype)
    drawn = rows.at_quantiles(x, weights, levels, axis)
    return Points(drawn, jnp.broadcast_to(count / _MEDIAN_SAMPLE, levels.shape))
