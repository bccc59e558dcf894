"""Scaling between the data's units and the standardized units of the search."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import rows
from jbrnn.xcm.points import Points, nearest
from jbrnn.xcm.result import History


class Scaler(NamedTuple):
    """Maps x to (x * prescale - origin) / scale, and weights to weights * weight_scale.

    Every column has the same scale, since any other would change the problem. `prescale` and
    `weight_scale` are powers of 2, which keep squares and sums in range without any rounding.
    """

    prescale: Array
    origin: Array
    scale: Array
    weight_scale: Array

    @classmethod
    def fit(cls, data: Points) -> "Scaler":
        """Puts the origin among the bulk of the rows, and their mean square from it at 1."""
        x, weights, _, axis = data
        low, high = rows.extremes(x, weights, axis)
        middle, count = low / 2 + high / 2, rows.count(weights, axis)
        prescale = _power_of_two(jnp.max(high / 2 - low / 2), jnp.max(abs(middle)))

        def squares(origin: Array) -> Array:
            return rows.mask(jnp.sum((x * prescale - origin[None]) ** 2, axis=1), weights)

        # A step to the mean, and then Weiszfeld's towards the geometric median. Outliers drag the
        # mean far from the rest, whose distances would then be lost to cancellation.
        def step(index: Array, origin: Array) -> Array:
            w = weights / count * jnp.where(index == 0, 1, lax.rsqrt(squares(origin) + 1e-20))
            return origin + rows.mean(lambda part: part * prescale - origin[None], x, w, axis)

        origin = lax.fori_loop(0, 5, step, middle * prescale)
        scale = jnp.sqrt(rows.count(weights / count * squares(origin), axis))
        return cls(prescale, origin, jnp.where(scale > 0, scale, 1), _power_of_two(count, count))

    def standardize(self, data: Points) -> Points:
        """The rows in the search's units."""
        x = rows.mask(self.transform(data.x), data.weights)
        return data._replace(x=x, weights=data.weights * self.weight_scale)

    def prescaled(self, data: Points) -> Points:
        """The rows times `prescale`, with every digit kept."""
        x = jnp.where(data.weights[:, None] > 0, data.x * self.prescale, self.origin[None])
        return data._replace(x=x, weights=data.weights * self.weight_scale)

    def transform(self, x: Array) -> Array:
        return (x * self.prescale - self.origin[None]) / self.scale

    def inverse_transform(self, centers: Array) -> Array:
        """From the search's units to those of `prescaled`."""
        return self.origin[None] + centers * self.scale

    def unscale_history(self, history: History) -> History:
        """From the search's units to the data's."""
        length = self.scale / self.prescale
        return history._replace(
            epsilon=history.epsilon * length,
            tau=history.tau * length,
            gamma=history.gamma * length,
            objective=history.objective / self.weight_scale * length * length,
            inertia=history.inertia / self.weight_scale * length * length,
        )


def labels(centers: Array, x: Array) -> Array:
    """Each row's nearest centre, in any units; k for a row that is not finite."""
    prescale = _power_of_two(jnp.max(jnp.ptp(centers / 2, axis=0)), jnp.max(abs(centers)))
    finite = jnp.isfinite(x).all(axis=1) & jnp.isfinite(centers).all()
    return jnp.where(finite, nearest(centers * prescale, x * prescale), len(centers))


def _power_of_two(width: Array, size: Array) -> Array:
    """The power of 2 that brings a width to about 1, as far as values of this size allow."""
    width = jnp.maximum(width, size * 1e-30)
    exponent = jnp.frexp(jnp.where(jnp.isfinite(width) & (width > 0), width, 1))[1]
    max_exponent = jnp.finfo(width.dtype).maxexp - 3
    return jnp.ldexp(jnp.ones_like(width), jnp.clip(-exponent, -max_exponent, max_exponent))
