"""Scaling between the data's units and the standardized units of the search.

The data keeps its own dtype, and is converted a chunk at a time, as it is read.
"""

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, rows
from jbrnn.core.trees import pytree, static
from jbrnn.runtime import device
from jbrnn.xcm import exponents
from jbrnn.xcm.metrics import Sphere, read
from jbrnn.xcm.points import Points, pass_size
from jbrnn.xcm.result import History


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
        one = jnp.ones((), x.dtype)
        return cls(prescale=one, origin=jnp.zeros(x.shape[1], x.dtype), scale=one, weight_scale=one)

    @classmethod
    def fit(cls, data: Points, metric: str) -> "Scaler":
        """Puts the origin among the bulk of the rows, and their mean square from it at 1."""
        (x, weights, _, axis), dtype = data, data.weights.dtype
        count, chunk = rows.count(weights, axis), pass_size(x)
        if metric == "cosine":
            middle, prescale = jnp.zeros(x.shape[1], dtype), jnp.ones((), dtype)
        else:
            low, high = rows.extremes(x, weights, axis, lambda part: read(part, dtype))
            middle = low / 2 + high / 2
            prescale = power_of_two(jnp.max(high / 2 - low / 2), jnp.max(abs(middle)))

        def offsets(part: Points, origin: Array) -> Array:
            return rows.mask(read(part.x, dtype, metric) * prescale - origin[None], part.weights)

        # A step to the mean, and then Weiszfeld's towards the geometric median. Outliers drag the
        # mean far from the rest, whose distances would then be lost to cancellation.
        def step(index: Array, origin: Array) -> Array:
            def term(part: Points) -> tuple[Array, Array]:
                own = offsets(part, origin)
                inverse = lax.rsqrt(jnp.sum(own**2, axis=1) + 1e-20)
                w = part.weights / count * jnp.where(index == 0, 1, inverse)
                return w @ own if device.on_cpu() else rows.sums(own, w), w.sum()

            moment, total = rows.total(term, data, chunk=chunk)
            return origin + moment / total

        def mean_square(part: Points) -> Array:
            return jnp.sum(part.weights / count * jnp.sum(offsets(part, origin) ** 2, axis=1))

        origin = lax.fori_loop(0, 5, step, axes.varying_like(middle * prescale, data, axis))
        scale = jnp.sqrt(rows.total(mean_square, data, chunk=chunk))
        return cls(
            prescale=prescale,
            origin=origin,
            scale=jnp.where(scale > 0, scale, 1),
            weight_scale=power_of_two(count, count),
            metric=metric,
        )

    @property
    def sphere(self) -> Sphere | None:
        """Where the centres must lie, in the search's units."""
        return (
            Sphere(-self.origin / self.scale, 1 / self.scale) if self.metric == "cosine" else None
        )

    def prescaled(self, x: Array) -> Array:
        """The rows times `prescale`, with every digit kept."""
        return read(x, self.scale.dtype, self.metric) * self.prescale

    def transform(self, x: Array) -> Array:
        return (self.prescaled(x) - self.origin[None]) / self.scale

    def inverse_transform(self, centers: Array) -> Array:
        """From the search's units to those of `prescaled`."""
        return self.origin[None] + centers * self.scale

    def unscale_inertia(self, inertia: Array) -> Array:
        """From the search's units to the data's."""
        length = self.scale / self.prescale
        return inertia / self.weight_scale * length * length

    def unscale_history(self, history: History) -> History:
        length = self.scale / self.prescale
        return history._replace(
            epsilon=history.epsilon * length,
            tau=history.tau * length,
            gamma=history.gamma * length,
            objective=self.unscale_inertia(history.objective),
            inertia=self.unscale_inertia(history.inertia),
        )


def prescale_of(centers: Array) -> Array:
    """A power of 2 that keeps the squared distances between these centres in range."""
    centers = lax.stop_gradient(centers)
    return power_of_two(jnp.max(jnp.ptp(centers / 2, axis=0)), jnp.max(abs(centers)))


def power_of_two(width: Array, size: Array) -> Array:
    """The power of 2 that brings a width to about 1, as far as values of this size allow."""
    width = jnp.maximum(width, size * 1e-30)
    exponent = exponents.of(jnp.where(jnp.isfinite(width) & (width > 0), width, 1))
    max_exponent = jnp.finfo(width.dtype).maxexp - 3
    return exponents.power(jnp.clip(-exponent, -max_exponent, max_exponent), width.dtype)
