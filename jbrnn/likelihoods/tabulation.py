"""A distribution known only by its density, tabulated by the midpoint rule.

A support is mapped onto the real line z. The bins there are even in t, for

    z = center + scale sinh(t),

so they are narrow about the mean and still reach long tails. The mean is an edge, since a density
may have a corner there. The bins of counts hold whole numbers, and are exact where they hold one.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from jbrnn.core import numerics

LogDensity: TypeAlias = Callable[[Array], Array]  # Of each column, from (c,) to (c,).

BINS = 512
_REACH = 10.0  # The largest t.
_STEP = 2 * _REACH / BINS
_EDGES = np.linspace(-_REACH, _REACH, BINS + 1)
_MIDPOINTS = _EDGES[1:] - _STEP / 2
_SCALE = 0.2  # Over the density at the mean. For a normal that is half a standard deviation.
_LARGEST_LOG = 80.0  # Whose exponential float32 holds.
_FAINT = -60.0  # The log probability of a bin that is as good as the last.


class Bins(NamedTuple):
    """The bins of c columns.

    Attributes:
        edges: Their `Support.position`, (BINS + 1, c).
        points, log_widths: In y's units, (BINS, c).
    """

    edges: Array
    points: Array
    log_widths: Array


@dataclasses.dataclass(frozen=True)
class Support(abc.ABC):
    """The values that y may take."""

    @abc.abstractmethod
    def position(self, y: Array) -> Array:
        """Returns where any y lies among the edges."""

    @abc.abstractmethod
    def bins(self, log_density: LogDensity, mean: Array) -> Bins:
        """Returns the bins for a distribution with this mean, (c,)."""


class Reals(Support):
    """All numbers."""

    def position(self, y: Array) -> Array:
        return y

    def bins(self, log_density: LogDensity, mean: Array) -> Bins:
        return _on_the_line(mean, -log_density(mean))


class Positives(Support):
    """The numbers above 0, with z = log(y)."""

    def position(self, y: Array) -> Array:
        return jnp.log(jnp.maximum(y, jnp.finfo(y.dtype).tiny))

    def bins(self, log_density: LogDensity, mean: Array) -> Bins:
        center = self.position(mean)
        line = _on_logarithms(center, -log_density(mean) - center)
        return Bins(line.edges, jnp.exp(line.points), line.log_widths + line.points)


class Fractions(Support):
    """The numbers between 0 and 1, with z = logit(y)."""

    def position(self, y: Array) -> Array:
        limits = jnp.finfo(y.dtype)
        inside = special.logit(jnp.clip(y, limits.tiny, 1 - limits.epsneg))
        return jnp.where(y < 1, inside, _LARGEST_LOG)

    def bins(self, log_density: LogDensity, mean: Array) -> Bins:
        def log_derivative(z: Array) -> Array:
            return jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z)

        center = self.position(mean)
        line = _on_logarithms(center, -log_density(mean) - log_derivative(center))
        log_widths = line.log_widths + log_derivative(line.points)
        return Bins(line.edges, special.expit(line.points), log_widths)


@dataclasses.dataclass(frozen=True)
class WholeNumbers(Support):
    """The whole numbers from 0 to `largest`, with z = log(1 + y). The first bin is 0 alone."""

    largest: float = math.inf

    def position(self, y: Array) -> Array:
        return jnp.floor(y)

    def bins(self, log_density: LogDensity, mean: Array) -> Bins:
        center = jnp.log1p(mean)
        line = _on_logarithms(center, -log_density(mean.round()) - center)
        edges = jnp.clip(jnp.floor(jnp.expm1(line.edges)), 0, self.largest)
        edges = edges.at[0].set(-1).at[1].set(0)
        middles = jnp.round((edges[:-1] + 1 + edges[1:]) / 2)
        return Bins(edges, middles, jnp.log(jnp.diff(edges, axis=0)))


class Table(NamedTuple):
    """Each bin's log probability, (BINS, c), with the `edges` and `points` of `Bins`."""

    edges: Array
    points: Array
    log_masses: Array

    @classmethod
    def of(cls, support: Support, log_density: LogDensity, mean: Array) -> "Table":
        """A bin in which the density is not finite, or is negligible, has no mass."""
        bins = support.bins(log_density, mean)
        log_masses = lax.stop_gradient(jax.vmap(log_density)(bins.points) + bins.log_widths)
        has_mass = jnp.isfinite(log_masses) & (log_masses > -_LARGEST_LOG)
        # The empty bins move to a full one, or else their derivatives would be NaN.
        fullest = jnp.argmax(jnp.where(has_mass, log_masses, -jnp.inf), axis=0, keepdims=True)
        points = jnp.where(has_mass, bins.points, jnp.take_along_axis(bins.points, fullest, 0))
        log_masses = jax.vmap(log_density)(points) + bins.log_widths
        return cls(bins.edges, points, jnp.where(has_mass, log_masses, -jnp.inf))

    def adds_up(self, tolerance: float) -> Array:
        """Returns whether each column's probabilities add up to 1, (c,)."""
        return abs(jnp.exp(self.log_masses).sum(axis=0) - 1) < tolerance

    def std(self, mean: Array) -> Array:
        """Returns each column's standard deviation, (c,)."""
        return numerics.safe_sqrt(self._variance_by_bin(mean).sum(axis=0))

    def variance_at_the_ends(self, mean: Array) -> Array:
        """Returns the outermost bins' fraction of the variance, (c,). It shows a long tail."""
        by_bin = self._variance_by_bin(mean)
        is_outermost = (abs(_MIDPOINTS[:, None]) > _REACH - 1) | (self.log_masses < _FAINT)
        is_outermost &= self.points != 0  # The first bin of counts is no tail.
        return jnp.where(is_outermost, by_bin, 0).sum(axis=0) / by_bin.sum(axis=0)

    def cumulative(self) -> Array:
        """Returns the distribution function at the edges, (BINS + 1, c)."""
        return jnp.pad(jnp.cumsum(self._probabilities(), axis=0), ((1, 0), (0, 0)))

    def _probabilities(self) -> Array:
        masses = jnp.exp(self.log_masses)
        return numerics.safe_divide(masses, masses.sum(axis=0, keepdims=True))

    def _variance_by_bin(self, mean: Array) -> Array:
        deviations = self.points - mean[None]
        return self._probabilities() * deviations * deviations  # A square alone could overflow.


def _on_the_line(center: Array, log_inverse_density: Array) -> Bins:
    """Returns the bins in z, for a density in z that has this inverse at the centre."""

    def column(values: np.ndarray) -> Array:
        return jnp.asarray(values[:, None], center.dtype)

    log_scale = math.log(_SCALE) + log_inverse_density[None]
    return Bins(
        edges=center[None] + jnp.exp(log_scale) * column(np.sinh(_EDGES)),
        points=center[None] + jnp.exp(log_scale) * column(np.sinh(_MIDPOINTS)),
        log_widths=log_scale + column(np.log(_STEP * np.cosh(_MIDPOINTS))),
    )


def _on_logarithms(center: Array, log_inverse_density: Array) -> Bins:
    """Returns the same for a z that is a logarithm, whose scale and size are bounded."""
    line = _on_the_line(center, jnp.minimum(log_inverse_density, 0))
    return line._replace(
        edges=jnp.clip(line.edges, -_LARGEST_LOG, _LARGEST_LOG),
        points=jnp.clip(line.points, -_LARGEST_LOG, _LARGEST_LOG),
    )
