"""Scalings that are not affine: one that draws in x's long tails, and the logarithm of y.

Like a `Scaling`, each has `center`, `scale`, `apply` and `invert`, and unpacks to the first two.
"""

import math
from collections.abc import Iterator
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from jbrnn.core import checks, numerics, rows, scaling
from jbrnn.core.axes import Axis
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import pytree

_SAMPLE = 4096  # The most rows that quantiles are taken from.


@pytree
class _Curved:
    center: Array
    scale: Array

    def __iter__(self) -> Iterator[Array]:
        return iter((self.center, self.scale))


@pytree
class Warped(_Curved):
    """The affine scaling, then `inner`, asinh and `outer`. An `inner` of scale 0 skips those."""

    inner: Scaling
    outer: Scaling

    def apply(self, values: checks.Data) -> Array:
        """Converts values from the user's units to scaled units."""
        affine = Scaling(*self).apply(values)
        return self._where_warped(self.outer.apply(jnp.arcsinh(self.inner.apply(affine))), affine)

    def invert(self, scaled: checks.Data) -> Array:
        """Converts values from scaled units back to the user's."""
        return Scaling(*self).invert(self.affine(scaled))

    def affine(self, scaled: checks.Data) -> Array:
        """Converts values from scaled units to those of the affine scaling alone."""
        return self._where_warped(self.inner.invert(jnp.sinh(self.outer.invert(scaled))), scaled)

    def _where_warped(self, warped: Array, other: checks.Data) -> Array:
        return jnp.where(jnp.broadcast_to(self.inner.scale > 0, warped.shape), warped, other)


@pytree
class Logged(_Curved):
    """log(y / ceiling), continued above the ceiling by its tangent, and then the affine scaling.

    The tangent keeps a prediction far from the data from growing exponentially. A column whose
    ceiling is 0 is scaled as it is.
    """

    ceiling: Array

    @property
    def affine(self) -> Scaling:
        """The scaling of the logarithms."""
        return Scaling(self.center, self.scale)

    def apply(self, values: checks.Data) -> Array:
        """Converts values from the user's units to scaled units."""
        return self.affine.apply(logarithm(checks.as_numbers("values", values), self.ceiling))

    def invert(self, scaled: checks.Data) -> Array:
        """Converts values from scaled units back to the user's."""
        return exponential(self.affine.invert(scaled), self.ceiling)


Units: TypeAlias = Scaling | Warped | Logged


def logarithm(y: checks.Values, ceiling: Array) -> Array:
    """Returns the logarithm that `Logged` describes, before its affine scaling."""
    ceiling = jnp.broadcast_to(ceiling, y.shape)
    ratio = y / jnp.where(ceiling > 0, ceiling, 1)
    below = (ceiling > 0) & (ratio < 1)
    return jnp.where(below, jnp.log(jnp.where(below, ratio, 1)), ratio - jnp.sign(ceiling))


def exponential(logs: Array, ceiling: Array) -> Array:
    """Undoes `logarithm`."""
    ceiling = jnp.broadcast_to(ceiling, logs.shape)
    ratio = jnp.where(logs < 0, jnp.exp(jnp.minimum(logs, 0)), 1 + logs)
    return jnp.where(ceiling > 0, ceiling * ratio, logs)


def mean_of_exponential(mean: Array, std: Array, ceiling: Array) -> Array:
    """Returns the mean of `exponential` of normal logs, for a positive ceiling."""
    z = mean / std
    below = jnp.exp(mean + std**2 / 2 + special.log_ndtr(-z - std))
    above = (1 + mean) * special.ndtr(z) + std * jnp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    return jnp.broadcast_to(ceiling, mean.shape) * (below + above)


def log_jacobian(logs: Array, ceiling: Array) -> Array:
    """Returns the log of `exponential`'s derivative."""
    ceiling = jnp.broadcast_to(ceiling, logs.shape)
    return jnp.where(ceiling > 0, jnp.log(ceiling) + jnp.minimum(logs, 0), 0)


def robust(
    values: Array, weights: Array, axis: Axis | None = None, linear: checks.Data = False
) -> Warped:
    """Standardises asinh(z / 2), for z = (x - median) / width.

    The width is sd / 4, but from 1 to 4 times IQR / 1.35 unless that is 0. Indicators and counts
    of alleles are only centred, and `linear` columns are not warped.
    """
    affine, discrete = scaling.keeping_counts(values, weights, axis)
    sample = rows.sample(Rows(values, weights, weights, axis), _SAMPLE)
    low, median, high = _quartiles(affine.apply(sample.x), sample.weights)
    bulk = (high - low) / 1.35
    # One wild value can make the deviation as large as it likes.
    width = jnp.where(bulk > 0, jnp.clip(1 / 4, bulk, 4 * bulk), 1 / 4)
    inner = Scaling(median, jnp.where(discrete | linear, 0, 2 * width))

    def moment(power: int, about: Array) -> Array:
        def term(part: Array) -> Array:
            return (jnp.arcsinh(inner.apply(affine.apply(part))) - about[None]) ** power

        return rows.mean(term, values, weights, axis)

    mean = moment(1, jnp.zeros_like(median))
    outer = Scaling(mean, numerics.safe_sqrt(moment(2, mean)))
    return Warped(center=affine.center, scale=affine.scale, inner=inner, outer=outer)


def _quartiles(values: Array, weights: Array) -> list[Array]:
    """Returns each column's, as NumPy would for the rows repeated as their weights say."""
    unit = jnp.minimum(1, jnp.min(jnp.where(weights > 0, weights, 1)))
    counts = jnp.broadcast_to(weights[None] / unit, values.T.shape)
    ordered, counts = lax.sort((rows.mask(values, weights).T, counts), num_keys=1)
    ends = jnp.cumsum(counts, axis=1)

    def at(level: float) -> Array:
        place = level * (ends[:, -1:] - 1)
        return jnp.sum(ordered * jnp.diff(jnp.clip(ends - place, 0, 1), prepend=0), axis=1)

    return [at(level) for level in (0.25, 0.5, 0.75)]
