"""Affine maps between the user's units and the units that a fit works in."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import checks, rows
from jbrnn.core.axes import Axis


class Scaling(NamedTuple):
    """Maps a column to (value - center) / scale. A constant column has scale 0 and maps to 0."""

    center: Array
    scale: Array

    def apply(self, values: checks.Data) -> Array:
        """From the user's units to scaled units."""
        values = checks.as_numbers("values", values)
        by_column = self.center, self.scale == 0, jnp.where(self.scale == 0, 1, self.scale)
        center, constant, scale = (jnp.broadcast_to(a, values.shape) for a in by_column)
        return jnp.where(constant, 0, (values - center) / scale)

    def invert(self, scaled: checks.Data) -> Array:
        """From scaled units back to the user's."""
        scaled = checks.as_numbers("scaled", scaled)
        center, scale = (jnp.broadcast_to(a, scaled.shape) for a in self)
        return center + scale * scaled

    def invertible(self) -> "Scaling":
        """Gives a constant the scale of its own rounding, so that its density stays finite."""
        rounding = jnp.finfo(self.scale.dtype).eps * jnp.where(self.center == 0, 1, self.center)
        return Scaling(self.center, jnp.where(self.scale == 0, abs(rounding), self.scale))


Scaler: TypeAlias = Callable[[Array, Array, Axis | None], Scaling]  # From values and weights.


def identity(values: Array, weights: Array, axis: Axis | None = None) -> Scaling:
    """Leaves every column as it is."""
    zeros = jnp.zeros(values.shape[1:], values.dtype)
    return Scaling(zeros, zeros + 1)


def unit_range(values: Array, weights: Array, axis: Axis | None = None) -> Scaling:
    """Maps each column onto [-1, 1]. One that varies only in its last bits is constant."""
    low, high = rows.extremes(values, weights, axis)
    center, half = low / 2 + high / 2, high / 2 - low / 2
    return Scaling(center, jnp.where(half <= jnp.finfo(values.dtype).eps * abs(center), 0, half))


def standard(values: Array, weights: Array, axis: Axis | None = None) -> Scaling:
    """Gives each column mean 0 and variance 1.

    The moments are taken on [-1, 1], where neither an offset nor a large unit can spoil them.
    """
    box = unit_range(lax.stop_gradient(values), weights, axis)  # The result does not depend on it.
    mean = rows.mean(box.apply, values, weights, axis)
    variance = rows.mean(lambda part: (box.apply(part) - mean[None]) ** 2, values, weights, axis)
    return Scaling(box.invert(mean), box.scale * root(variance))


def keeping_counts(values: Array, weights: Array, axis: Axis | None) -> tuple[Scaling, Array]:
    """`standard`, but indicators and counts of alleles are only centred. It says which those are.

    Their columns hold at most one value, for gaps, besides their ends and their middle. Divided by
    its small deviation, a rare category would lie far from all other rows.
    """
    usual, fixed = standard(values, weights, axis), lax.stop_gradient(values)
    box = unit_range(fixed, weights, axis)

    def others(sign: int) -> Array:
        def term(part: Array) -> Array:
            z = box.apply(part)
            return jnp.where(abs(z - z.round()) < 1e-4, -2, sign * z)

        return rows.most(term, fixed, weights, axis)

    discrete = others(1) + others(-1) < 1e-4
    unit = jnp.where(box.scale == 1, 1, 2 * box.scale)
    return usual._replace(scale=jnp.where(discrete, unit, usual.scale)), discrete


def robust(values: Array, weights: Array, axis: Axis | None = None) -> Scaling:
    """The location and scale of a t distribution with 4 degrees of freedom, which outliers miss.

    Each round shrinks the outliers' share of the variance by a factor of about n / (5 outliers).
    """

    def improve(_: Array, now: Scaling) -> Scaling:
        def moment(power: int) -> Array:
            return rows.mean(
                lambda a: (z := now.apply(a)) ** power * 5 / (4 + z**2), values, weights, axis
            )

        return Scaling(now.invert(moment(1) / moment(0)), now.scale * root(moment(2)))

    return lax.fori_loop(0, 30, improve, standard(values, weights, axis))


def root(values: Array) -> Array:
    """The square root, with a derivative of 0 rather than infinity at 0."""
    return jnp.where(values == 0, 0, jnp.sqrt(jnp.where(values == 0, 1, values)))
