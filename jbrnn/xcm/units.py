"""The data's units, and those that the search works in."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import rows
from jbrnn.xcm.points import Points, nearest
from jbrnn.xcm.result import History


class Frame(NamedTuple):
    """Maps x to (x power - origin) / spread, and weights to weights times share.

    Every column has the same scale, since any other would change the problem. `power` and `share`
    are powers of 2, which keep squares and sums in range without any rounding.
    """

    power: Array
    origin: Array
    spread: Array
    share: Array

    @classmethod
    def of(cls, data: Points) -> "Frame":
        """Puts the origin among the bulk of the rows, and their mean square from it at 1."""
        x, weights, _, axis = data
        low, high = rows.extremes(x, weights, axis)
        middle, count = low / 2 + high / 2, rows.count(weights, axis)
        power = _power(jnp.max(high / 2 - low / 2), jnp.max(abs(middle)))

        def squares(origin: Array) -> Array:
            return rows.mask(jnp.sum((x * power - origin[None]) ** 2, axis=1), weights)

        # A step to the mean, and then Weiszfeld's towards the median. A few wild rows drag the
        # mean far from the rest, whose distances would then be lost to cancellation.
        def step(index: Array, origin: Array) -> Array:
            pull = weights / count * jnp.where(index == 0, 1, lax.rsqrt(squares(origin) + 1e-20))
            return origin + rows.mean(lambda part: part * power - origin[None], x, pull, axis)

        origin = lax.fori_loop(0, 5, step, middle * power)
        spread = jnp.sqrt(rows.count(weights / count * squares(origin), axis))
        return cls(power, origin, jnp.where(spread > 0, spread, 1), _power(count, count))

    def standard(self, data: Points) -> Points:
        """The rows in the search's units."""
        x = rows.mask(self.inward(data.x), data.weights)
        return data._replace(x=x, weights=data.weights * self.share)

    def exact(self, data: Points) -> Points:
        """The rows times `power`, with every digit kept."""
        x = jnp.where(data.weights[:, None] > 0, data.x * self.power, self.origin[None])
        return data._replace(x=x, weights=data.weights * self.share)

    def inward(self, x: Array) -> Array:
        return (x * self.power - self.origin[None]) / self.spread

    def outward(self, centers: Array) -> Array:
        """From the search's units to those of `exact`."""
        return self.origin[None] + centers * self.spread

    def report(self, history: History) -> History:
        """From the search's units to the data's."""
        length = self.spread / self.power
        return history._replace(
            epsilon=history.epsilon * length,
            tau=history.tau * length,
            gamma=history.gamma * length,
            objective=history.objective / self.share * length * length,
            inertia=history.inertia / self.share * length * length,
        )


def labels(centers: Array, x: Array) -> Array:
    """Each row's nearest centre, in any units; k for a row that is not finite."""
    power = _power(jnp.max(jnp.ptp(centers / 2, axis=0)), jnp.max(abs(centers)))
    known = jnp.isfinite(x).all(axis=1) & jnp.isfinite(centers).all()
    return jnp.where(known, nearest(centers * power, x * power), len(centers))


def _power(width: Array, size: Array) -> Array:
    """The power of 2 that brings a width to about 1, as far as values of this size allow."""
    width = jnp.maximum(width, size * 1e-30)
    exponent = jnp.frexp(jnp.where(jnp.isfinite(width) & (width > 0), width, 1))[1]
    most = jnp.finfo(width.dtype).maxexp - 3
    return jnp.ldexp(jnp.ones_like(width), jnp.clip(-exponent, -most, most))
