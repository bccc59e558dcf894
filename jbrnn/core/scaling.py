"""Affine maps between the user's units and the units that a fit works in."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import checks, numerics, rows
from jbrnn.core.axes import Axis

_SAMPLE = 256  # In a sample of this many rows, values are wild
_NEAR = 4.0  # if they lie more than this many deviations from the others,
_WILD_FRACTION = 0.02  # are at most this fraction of them,
_SQUEEZE = 5.0  # and multiply their deviation by more than this.


class Scaling(NamedTuple):
    """Maps a column to (value - center) / scale. A constant column has scale 0 and maps to 0."""

    center: Array
    scale: Array

    def apply(self, values: checks.Data) -> Array:
        """Converts values from the user's units to scaled units."""
        values = checks.as_numbers("values", values)
        is_constant = jnp.broadcast_to(self.scale == 0, values.shape)
        center = jnp.broadcast_to(self.center, values.shape)
        scale = jnp.broadcast_to(jnp.where(self.scale == 0, 1, self.scale), values.shape)
        return jnp.where(is_constant, 0, (values - center) / scale)

    def invert(self, scaled: checks.Data) -> Array:
        """Converts values from scaled units back to the user's."""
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
    center = low / 2 + high / 2
    half_width = high / 2 - low / 2
    is_constant = half_width <= jnp.finfo(values.dtype).eps * abs(center)
    return Scaling(center, jnp.where(is_constant, 0, half_width))


def standard(values: Array, weights: Array, axis: Axis | None = None) -> Scaling:
    """Gives each column mean 0 and variance 1.

    The moments are taken on [-1, 1], where neither an offset nor a large unit can spoil them.
    """
    box = unit_range(lax.stop_gradient(values), weights, axis)  # The result does not depend on it.
    mean = rows.mean(box.apply, values, weights, axis)
    variance = rows.mean(lambda part: (box.apply(part) - mean[None]) ** 2, values, weights, axis)
    return Scaling(box.invert(mean), box.scale * numerics.safe_sqrt(variance))


def about_zero(usual: Scaling) -> Scaling:
    """Returns a scaling that leaves 0 where it is. A constant is measured in its own size."""
    scale = jnp.where(usual.scale == 0, abs(usual.center), usual.scale)
    return Scaling(jnp.zeros_like(scale), scale)


def exactly_invertible(usual: Scaling) -> Scaling:
    """Returns a nearby scaling from which `invert` gives whole numbers back without rounding.

    Its scale is a power of 2, and its centre a multiple of that. A constant keeps its units.
    """
    center, scale = lax.stop_gradient(usual)
    scale = 2**0.5 * numerics.positive_or_one(scale)
    mantissa, _ = jnp.frexp(scale)
    power = scale / (2 * mantissa)
    return Scaling(power * jnp.round(center / power), power)


def without_wild_values(values: Array, weights: Array, axis: Axis | None) -> Scaling:
    """Returns `standard`, without any few wild values that would squeeze the others together."""
    usual = standard(values, weights, axis)
    sample = rows.sample(rows.Rows(values, weights, weights, axis), _SAMPLE)
    x = rows.mask(sample.x, sample.weights)
    is_counted = sample.weights[:, None] > 0

    def is_near(now: Scaling) -> Array:
        return is_counted & (abs(now.apply(x)) < _NEAR)

    def of_near_values(_: Array, now: Scaling) -> Scaling:
        fractions = is_near(now).astype(x.dtype)
        fractions /= jnp.maximum(fractions.sum(axis=0, keepdims=True), 1)
        center = jnp.sum(fractions * x, axis=0)
        z = jnp.where(fractions > 0, Scaling(center, now.scale).apply(x), 0)
        return Scaling(center, now.scale * numerics.safe_sqrt(jnp.sum(fractions * z**2, axis=0)))

    bulk = lax.fori_loop(0, 4, of_near_values, usual)
    is_far = (is_counted & ~is_near(bulk)).astype(x.dtype)
    are_few = is_far.sum(axis=0) <= 1 + _WILD_FRACTION * is_counted.astype(x.dtype).sum()
    # Where most rows have one value, as for a rare allele, the others are the column's content.
    ordered = jnp.sort(jnp.where(is_counted, x, jnp.inf), axis=0)
    count = is_counted.sum(dtype=jnp.int32)
    varies = ordered[count // 4] < ordered[3 * count // 4]
    is_squeezed = are_few & varies & (bulk.scale > 0) & (_SQUEEZE * bulk.scale < usual.scale)
    return Scaling(*(jnp.where(is_squeezed, a, b) for a, b in zip(bulk, usual, strict=True)))


def keeping_counts(
    values: Array, weights: Array, axis: Axis | None, scaler: Scaler = standard
) -> tuple[Scaling, Array]:
    """Returns a scaling that only centres indicators and counts of alleles, and which those are.

    Their columns hold at most one value, for gaps, besides their ends and their middle. Divided by
    its small deviation, a rare category would lie far from all other rows.
    """
    usual = scaler(values, weights, axis)
    fixed = lax.stop_gradient(values)
    low, high = rows.extremes(fixed, weights, axis)
    box = unit_range(fixed, weights, axis)

    def is_one_value(is_chosen: Callable[[Array], Array]) -> Array:
        def largest(sign: int) -> Array:
            return rows.most(
                lambda part: jnp.where(is_chosen(part), sign * part, -jnp.inf), fixed, weights, axis
            )

        return largest(1) <= -largest(-1)

    def is_middle(part: Array) -> Array:
        return abs(box.apply(part)) < 1e-4

    def is_other(part: Array) -> Array:
        return (low[None] < part) & (part < high[None]) & ~is_middle(part)

    discrete = is_one_value(is_middle) & is_one_value(is_other)
    unit = jnp.where(box.scale == 1, 1, 2 * box.scale)
    return usual._replace(scale=jnp.where(discrete, unit, usual.scale)), discrete


def robust(values: Array, weights: Array, axis: Axis | None = None) -> Scaling:
    """Returns the location and scale of Student's t with nu = 4, which outliers hardly move.

    Each round shrinks the outliers' share of the variance by a factor of about n / (5 outliers).
    """

    def improve(_: Array, now: Scaling) -> Scaling:
        def moment(power: int) -> Array:
            def weighted_power(part: Array) -> Array:
                z = now.apply(part)
                return z**power * 5 / (4 + z**2)

            return rows.mean(weighted_power, values, weights, axis)

        return Scaling(now.invert(moment(1) / moment(0)), now.scale * numerics.safe_sqrt(moment(2)))

    return lax.fori_loop(0, 30, improve, standard(values, weights, axis))
