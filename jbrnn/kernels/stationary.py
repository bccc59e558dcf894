"""Stationary kernels: functions k = phi(r^2) of the distance between two rows.

    z   A row's features over the lengths. Each of d columns has b features, (n, d, b).
    r   |z_a - z_b|

The derivative of k in a column's log length is -2 phi'(r^2) times that column's part of r^2.
"""

import abc
import dataclasses
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core import checks, numerics, rows
from jbrnn.core.trees import PyTree
from jbrnn.kernels import profiles
from jbrnn.kernels.base import Inputs, Kernel
from jbrnn.kernels.distances import squared_distances
from jbrnn.kernels.fields import HELD, Declaration

_FOURIER_FEATURES = 256  # In one draw.
_SD_OF_LOG_FACTORS = 2.0  # That of the prior on a learned height of a piece.


class Stationary(Kernel):
    """A function of r = |(a - b) / length|. A subclass gives phi and its derivative."""

    length: Any = None
    ard: bool = dataclasses.field(default=False, kw_only=True)
    # The degrees of freedom of its spectral density, which is a t distribution or with None normal.
    _degrees_of_freedom: ClassVar[int | None]

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.length, list | tuple):
            object.__setattr__(self, "length", checks.as_numbers("length", self.length))

    @abc.abstractmethod
    def _profile(self, squares: Array) -> Array:
        """Returns phi at r^2."""

    @abc.abstractmethod
    def _decay(self, squares: Array) -> Array:
        """Returns -2 phi' at r^2."""

    def evaluate(self, a: Array, b: Array) -> Array:
        return self.covariance_matrix(self._encoded(a[None]), self._encoded(b[None]))[0, 0]

    def check_fields(self) -> None:
        super().check_fields()
        checks.switch("ard", self.ard)

    def check_inside(self, outer: Kernel) -> None:
        super().check_inside(outer)
        if self.length is None or (self.ard and not np.ndim(self.length)):
            raise ValueError(
                f"A {type(self).__name__} inside {type(outer).__name__} needs a length to start "
                "from. In place of ard=True, give it one for each column."
            )

    @property
    def lacks_length(self) -> bool:
        return self.length is None

    @property
    def learns_more_once_started(self) -> bool:
        return True

    @property
    def learned_lengths(self) -> Any:
        if "length" in self.hold:
            return None
        return self.length

    def with_length_times(self, factor: Array | float) -> Self:
        return self.replace(length=factor * self.length)

    def field_names(self) -> list[str]:
        return sorted(super().field_names(), key=lambda name: name != "length")

    def declaration(self, name: str) -> Declaration:
        """Any number of lengths have their derivatives from one matrix."""
        declaration = super().declaration(name)
        if name == "length":
            return declaration._replace(in_bulk=False)
        return declaration

    def started_on(self, x: Inputs, weights: Array) -> Self:
        """The default length is the root-mean-square distance between two rows."""
        features = self.features_of(x)
        n, d, _ = features.shape
        length = self.length
        if length is None:
            _, variances = rows.moments(features.reshape(n, -1), weights)
            length = jnp.sqrt(2 * numerics.positive_or_one(variances.sum()))
        checks.shaped(f"{type(self).__name__}'s length", length, (), (d,))
        if self.ard:
            length = jnp.broadcast_to(length, d)
        return self.replace(length=length)

    def features_of(self, x: Inputs) -> Array:
        return self._encoded(self.columns_of(x))

    def reusable_pairs(self, a: Array) -> Array | None:
        if jnp.ndim(self.length) or self.length is None:
            return None
        return squared_distances(a, a)

    def covariance_matrix(self, a: Array, b: Array, pairs: PyTree = None) -> Array:
        return self._profile(self._squares(a, b, pairs))

    def covariance_diagonal(self, a: Array) -> Array:
        return jnp.ones_like(a[:, 0, 0])

    def coordinates(self, a: Array) -> Array:
        return self._in_lengths(a).reshape(len(a), -1)

    def derivative_products(
        self, a: Array, pairs: PyTree, mask: Array | float, vectors: Array
    ) -> Array:
        others = self.replace(hold=(*self.hold, "length"))
        of_others = Kernel.derivative_products(others, a, pairs, mask, vectors)
        if self.learned_lengths is None:
            return of_others
        return jnp.concatenate([self._length_products(a, pairs, mask, vectors), of_others], axis=2)

    def _length_products(
        self, a: Array, pairs: PyTree, mask: Array | float, vectors: Array
    ) -> Array:
        """With |z_i - z_j|^2 multiplied out, all lengths' products follow from a single one."""
        squares = self._squares(a, a, pairs)
        decay = self._decay(squares) * mask
        if not jnp.ndim(self.length):
            return ((decay * squares) @ vectors)[:, :, None]
        z = self._in_lengths(a - a.mean(axis=0, keepdims=True))
        n, d, b = z.shape
        norms = jnp.sum(z**2, axis=2)
        powers = jnp.concatenate([z.reshape(n, -1), norms, jnp.ones_like(norms[:, :1])], axis=1)
        sums = decay @ (vectors[:, :, None] * powers[:, None]).reshape(n, -1)
        sums = sums.reshape(*vectors.shape, -1)
        of_z, of_norms, of_ones = jnp.split(sums, [d * b, d * b + d], axis=2)
        cross = jnp.sum(z[:, None] * of_z.reshape(*vectors.shape, d, b), axis=3)
        return norms[:, None] * of_ones - 2 * cross + of_norms

    def draw_function(self, key: Array, a: Array, anchors: Array) -> Array:
        """Draws by random Fourier features (Rahimi and Recht, 2007).

        Each draw has its own frequencies, so that the covariance over draws is exact.
        """
        z = self.coordinates(a)
        normal_key, chi_key, phase_key = jax.random.split(key, 3)
        angles = z @ jax.random.normal(normal_key, (z.shape[1], _FOURIER_FEATURES), z.dtype)
        angles *= self._frequency_scales(chi_key, z.dtype)
        phases = jax.random.uniform(phase_key, (1, _FOURIER_FEATURES), z.dtype, 0, 2 * math.pi)
        return jnp.cos(angles + phases).sum(axis=1) * math.sqrt(2 / _FOURIER_FEATURES)

    def _frequency_scales(self, key: Array, dtype: np.dtype) -> Array | float:
        """Returns the scales of the normals that the spectral density mixes, (1, features)."""
        if self._degrees_of_freedom is None:
            return 1.0
        normals = jax.random.normal(key, (self._degrees_of_freedom, _FOURIER_FEATURES), dtype)
        return lax.rsqrt(jnp.mean(normals**2, axis=0, keepdims=True))

    def _encoded(self, x: Array) -> Array:
        """Returns the features of these columns, (n, d, b)."""
        return x[:, :, None]

    def _in_lengths(self, a: Array) -> Array:
        if self.length is None:
            return a
        if jnp.size(self.length) > 1:
            checks.shaped(f"{type(self).__name__}'s length", self.length, (), a.shape[1:2])
        return a / jnp.reshape(self.length, (1, -1, 1))

    def _squares(self, a: Array, b: Array, pairs: Array | None) -> Array:
        """Returns r^2 between all rows."""
        if pairs is None:
            return squared_distances(self._in_lengths(a), self._in_lengths(b))
        return pairs * self.length**-2


class Gaussian(Stationary):
    """exp(-r^2 / 2), for r = |(a - b) / length|: functions that are smooth to every order.

    Attributes:
        length: Where a fit starts, in scaled units: a number, or one for each column. By default
            the fit chooses it.
        ard: Learns a length for each column (automatic relevance determination).

    >>> print(Gaussian(length=2)([[0.0]], [[0.0], [2.0]]).round(2))
    [[1.   0.61]]
    """

    _degrees_of_freedom: ClassVar[int | None] = None

    def _profile(self, squares: Array) -> Array:
        return jnp.exp(-squares / 2)

    def _decay(self, squares: Array) -> Array:
        return self._profile(squares)


class Matern52(Stationary):
    """(1 + s + s^2 / 3) exp(-s), for s = sqrt(5) r, with `Gaussian`'s fields."""

    _degrees_of_freedom: ClassVar[int | None] = 5

    def _profile(self, squares: Array) -> Array:
        return profiles.matern52(squares)

    def _decay(self, squares: Array) -> Array:
        return profiles.matern52_decay(squares)


class Matern32(Stationary):
    """(1 + s) exp(-s), for s = sqrt(3) r: functions with one derivative. See `Gaussian`."""

    _degrees_of_freedom: ClassVar[int | None] = 3

    def _profile(self, squares: Array) -> Array:
        return profiles.matern32(squares)

    def _decay(self, squares: Array) -> Array:
        return profiles.matern32_decay(squares)


class Laplace(Stationary):
    """exp(-r): functions that are continuous and rough. The fields are `Gaussian`'s."""

    _degrees_of_freedom: ClassVar[int | None] = 1

    def _profile(self, squares: Array) -> Array:
        return profiles.laplace(squares)

    def _decay(self, squares: Array) -> Array:
        # Nearer rows would swamp the sums in which all lengths' products are taken at once.
        are_apart = squares > jnp.finfo(squares.dtype).eps
        return jnp.where(are_apart, profiles.laplace_decay(squares), 0)


class RationalQuadratic(Stationary):
    """(1 + r^2 / (2 alpha))^-alpha: a mixture of `Gaussian` kernels of many lengths.

    Attributes:
        alpha: Where a fit starts. The larger it is, the less those lengths differ.
    """

    alpha: Any = 1.0

    def check_fields(self) -> None:
        super().check_fields()
        if self.alpha is None or np.ndim(self.alpha):
            raise ValueError(f"RationalQuadratic's alpha must be one number, not {self.alpha!r}.")

    def _profile(self, squares: Array) -> Array:
        return jnp.exp(-self.alpha * jnp.log1p(squares / (2 * self.alpha)))

    def _decay(self, squares: Array) -> Array:
        return self._profile(squares) / (1 + squares / (2 * self.alpha))

    def _frequency_scales(self, key: Array, dtype: np.dtype) -> Array:
        gammas = jax.random.gamma(key, self.alpha, (1, _FOURIER_FEATURES), dtype)
        return jnp.sqrt(gammas / self.alpha)


class Piecewise(Gaussian):
    """A `Gaussian` on each column's piecewise linear encoding, for steps and thresholds.

    A column's squared distance is then about the share of the training rows that lie between two
    values. So the kernel ignores the column's units and tails, as a forest of trees does.

    Attributes:
        pieces: How many each column is cut into, at quantiles of its distinct values.
        learns_heights: Whether a fit learns a factor on each piece's height, and so finds the
            thresholds that matter.
        factors: Those factors, (columns, pieces), once a fit has started.
    """

    pieces: int = dataclasses.field(default=8, kw_only=True)
    learns_heights: bool = dataclasses.field(default=False, kw_only=True, repr=False)
    factors: Array | None = dataclasses.field(default=None, kw_only=True, repr=False)
    knots: Array | None = dataclasses.field(default=None, kw_only=True, repr=False, metadata=HELD)
    heights: Array | None = dataclasses.field(default=None, kw_only=True, repr=False, metadata=HELD)

    def check_fields(self) -> None:
        super().check_fields()
        checks.whole_number("pieces", self.pieces, most=256)
        checks.switch("learns_heights", self.learns_heights)

    def declaration(self, name: str) -> Declaration:
        declaration = super().declaration(name)
        if name == "factors":
            return declaration._replace(in_bulk=True, prior_sd=_SD_OF_LOG_FACTORS)
        return declaration

    @property
    def has_bulk(self) -> bool:
        return (self.learns_heights and "factors" not in self.hold) or super().has_bulk

    def with_learned_heights(self) -> Self:
        """Returns a started kernel whose heights a fit goes on to learn."""
        assert self.heights is not None
        return self.replace(learns_heights=True, factors=jnp.ones_like(self.heights))

    def reusable_pairs(self, a: Array) -> Array | None:
        if self.factors is not None:
            return None
        return super().reusable_pairs(a)

    def started_on(self, x: Inputs, weights: Array) -> Self:
        values = rows.mask(self.columns_of(x), weights, jnp.inf).T
        ordered = jnp.sort(values, axis=1)
        is_new = (jnp.diff(ordered, prepend=-jnp.inf) > 0) & jnp.isfinite(ordered)
        distinct_ranks = jnp.cumsum(is_new, axis=1, dtype=jnp.int32) - 1
        steps = jnp.arange(self.pieces + 1, dtype=jnp.int32)[None]
        knot_ranks = (2 * steps * distinct_ranks[:, -1:] + self.pieces) // (2 * self.pieces)
        positions = jnp.sum(distinct_ranks[:, None] < knot_ranks[:, :, None], axis=2)
        knots = jnp.take_along_axis(ordered, positions, axis=1)
        balance = jnp.sign(knots[:, :, None] - values[:, None]) @ weights / weights.sum()
        heights = jnp.sqrt(jnp.maximum(jnp.diff(balance), 0))
        kernel = self.replace(knots=knots, heights=heights)
        if self.learns_heights and self.factors is None:
            kernel = kernel.with_learned_heights()
        if kernel.factors is not None:
            checks.shaped("Piecewise's factors", kernel.factors, heights.shape)
        return Stationary.started_on(kernel, x, weights)

    def features_of(self, x: Inputs) -> Array:
        if x.secant is None:
            return super().features_of(x)
        values = self.columns_of(x)
        constant = lax.stop_gradient(values)
        rise = self._encoded(constant + x.secant) - self._encoded(constant - x.secant)
        return self._encoded(constant) + (values - constant)[:, :, None] * rise / (2 * x.secant)

    def _encoded(self, x: Array) -> Array:
        if self.knots is None or self.heights is None:
            raise ValueError("Piecewise takes its knots from a fit. Use a model's own kernel.")
        widths = numerics.positive_or_one(jnp.diff(self.knots))
        progress = (x[:, :, None] - self.knots[None, :, :-1]) / widths[None]
        return jnp.clip(progress, 0, 1) * self.heights[None]

    def _in_lengths(self, a: Array) -> Array:
        if self.factors is None:
            return super()._in_lengths(a)
        return super()._in_lengths(a * self.factors[None])
