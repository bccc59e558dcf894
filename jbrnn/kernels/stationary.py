"""Kernels of the distance between two rows, measured in lengths."""

import abc
import dataclasses
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import checks, columns, rows
from jbrnn.core.trees import PyTree
from jbrnn.kernels.base import FIXED, Inputs, Kernel

_WAVES = 256  # Random Fourier features in one draw.


class Stationary(Kernel):
    """A function of r = |(a - b) / length|. Its features are (n, d, b), with b for each column."""

    length: Any = None
    ard: bool = dataclasses.field(default=False, kw_only=True)
    _freedom: ClassVar[int | None]  # Of the t distribution that its frequencies have.

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.length, list | tuple):
            object.__setattr__(self, "length", checks.as_numbers("length", self.length))

    def evaluate(self, a: Array, b: Array) -> Array:
        return self._matrix(self._encoded(a[None]), self._encoded(b[None]))[0, 0]

    @abc.abstractmethod
    def _profile(self, squares: Array) -> Array:
        """The kernel at r^2."""

    @abc.abstractmethod
    def _decay(self, squares: Array) -> Array:
        """-2 times the profile's derivative."""

    def _check(self) -> None:
        super()._check()
        checks.switch("ard", self.ard)

    def _started(self, x: Inputs, weights: Array) -> Self:
        """The default length is about the distance between two rows."""
        a, length = self._features(x), self.length
        if length is None:
            flat = a.reshape(len(a), -1)
            mean = rows.mean(lambda part: part, flat, weights, None)
            total = rows.mean(lambda part: (part - mean[None]) ** 2, flat, weights, None).sum()
            length = jnp.sqrt(2 * jnp.where(total > 0, total, 1))
        checks.shaped(f"{type(self).__name__}'s length", length, (), a.shape[1:2])
        return self.replace(length=jnp.broadcast_to(length, a.shape[1]) if self.ard else length)

    def _features(self, x: Inputs) -> Array:
        return self._encoded(columns.take(x.scaled, self.columns))

    def _encoded(self, x: Array) -> Array:
        return x[:, :, None]

    def _pairs(self, a: Array) -> Array | None:
        return None if jnp.ndim(self.length) else squared_distances(a, a)

    def _matrix(self, a: Array, b: Array, pairs: PyTree = None) -> Array:
        return self._profile(self._squares(a, b, pairs))

    def _diagonal(self, a: Array) -> Array:
        return jnp.ones_like(a[:, 0, 0])

    def _slopes(self, a: Array, pairs: PyTree, mask: Array | float, vectors: Array) -> Array:
        """A length's slope has (z_i - z_j)^2 in it. Multiplied out, all follow from one product."""
        squares = self._squares(a, a, pairs)
        weighted = self._decay(squares) * mask
        if not jnp.ndim(self.length):
            return ((weighted * squares) @ vectors)[:, :, None]
        z = self._in_lengths(a - a.mean(axis=0, keepdims=True))
        (n, d, b), norms = z.shape, jnp.sum(z**2, axis=2)
        powers = jnp.concatenate([z.reshape(n, -1), norms, jnp.ones_like(norms[:, :1])], axis=1)
        sums = weighted @ (vectors[:, :, None] * powers[:, None]).reshape(n, -1)
        first, second, plain = jnp.split(sums.reshape(*vectors.shape, -1), [d * b, d * b + d], 2)
        cross = jnp.sum(z[:, None] * first.reshape(*vectors.shape, d, b), axis=3)
        return norms[:, None] * plain - 2 * cross + second

    def _draw(self, key: Array, a: Array, anchors: Array) -> Array:
        """Each draw has its own frequencies, so that the covariance over draws is exact."""
        z, keys = self._in_lengths(a).reshape(len(a), -1), jax.random.split(key, 3)
        angles = z @ jax.random.normal(keys[0], (z.shape[1], _WAVES), z.dtype)
        if self._freedom:
            normals = jax.random.normal(keys[1], (self._freedom, _WAVES), z.dtype)
            angles *= lax.rsqrt(jnp.mean(normals**2, axis=0, keepdims=True))
        phases = jax.random.uniform(keys[2], (1, _WAVES), z.dtype, 0, 2 * math.pi)
        return jnp.cos(angles + phases).sum(axis=1) * math.sqrt(2 / _WAVES)

    def _in_lengths(self, a: Array) -> Array:
        return a if self.length is None else a / jnp.reshape(self.length, (1, -1, 1))

    def _squares(self, a: Array, b: Array, pairs: Array | None) -> Array:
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

    _freedom: ClassVar[int | None] = None

    def _profile(self, squares: Array) -> Array:
        return jnp.exp(-squares / 2)

    def _decay(self, squares: Array) -> Array:
        return self._profile(squares)


class Matern52(Stationary):
    """(1 + s + s^2 / 3) exp(-s), for s = sqrt(5) r, with `Gaussian`'s fields."""

    _freedom: ClassVar[int | None] = 5

    def _profile(self, squares: Array) -> Array:
        s = _root(5 * squares)
        return (1 + s + 5 / 3 * squares) * jnp.exp(-s)

    def _decay(self, squares: Array) -> Array:
        s = _root(5 * squares)
        return 5 / 3 * (1 + s) * jnp.exp(-s)


class Laplace(Stationary):
    """exp(-r): functions that are continuous and rough. The fields are `Gaussian`'s."""

    _freedom: ClassVar[int | None] = 1

    def _profile(self, squares: Array) -> Array:
        return jnp.exp(-_root(squares))

    def _decay(self, squares: Array) -> Array:
        return jnp.where(
            squares > jnp.finfo(squares.dtype).eps, self._profile(squares) / _root(squares), 0
        )


class Piecewise(Gaussian):
    """A `Gaussian` on each column's piecewise linear encoding, for steps and thresholds.

    A column's squared distance is then about the share of the training rows that lie between two
    values. So the kernel ignores the column's units and tails, as a forest of trees does.

    Attributes:
        pieces: How many each column is cut into, at quantiles of its distinct values.
    """

    pieces: int = dataclasses.field(default=8, kw_only=True)
    _knots: Array | None = dataclasses.field(default=None, kw_only=True, repr=False, metadata=FIXED)
    _heights: Array | None = dataclasses.field(
        default=None, kw_only=True, repr=False, metadata=FIXED
    )

    def _check(self) -> None:
        super()._check()
        checks.whole_number("pieces", self.pieces, most=256)

    def _started(self, x: Inputs, weights: Array) -> Self:
        values = rows.mask(columns.take(x.scaled, self.columns), weights, jnp.inf).T
        ordered = jnp.sort(values, axis=1)
        fresh = jnp.diff(ordered, prepend=-jnp.inf) > 0
        places = jnp.cumsum(fresh & jnp.isfinite(ordered), axis=1, dtype=jnp.int32) - 1
        steps = jnp.arange(self.pieces + 1, dtype=jnp.int32)[None]
        wanted = (2 * steps * places[:, -1:] + self.pieces) // (2 * self.pieces)
        before = jnp.sum(places[:, None] < wanted[:, :, None], axis=2)
        knots = jnp.take_along_axis(ordered, before, axis=1)
        ranks = jnp.sign(knots[:, :, None] - values[:, None]) @ weights / weights.sum()
        fitted = self.replace(_knots=knots, _heights=jnp.sqrt(jnp.maximum(jnp.diff(ranks), 0)))
        return Stationary._started(fitted, x, weights)

    def _features(self, x: Inputs) -> Array:
        if x.reach is None:
            return super()._features(x)
        fixed = lax.stop_gradient(own := columns.take(x.scaled, self.columns))
        rise = self._encoded(fixed + x.reach) - self._encoded(fixed - x.reach)
        return self._encoded(fixed) + (own - fixed)[:, :, None] * rise / (2 * x.reach)

    def _encoded(self, x: Array) -> Array:
        if self._knots is None or self._heights is None:
            raise ValueError("Piecewise takes its knots from a fit. Use a model's own kernel.")
        widths = jnp.diff(self._knots)
        along = (x[:, :, None] - self._knots[None, :, :-1]) / jnp.where(widths > 0, widths, 1)[None]
        return jnp.clip(along, 0, 1) * self._heights[None]


def squared_distances(a: Array, b: Array) -> Array:
    """By one product, unless the columns are few. What is within its rounding is 0."""
    a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
    if a.shape[1] <= 3:
        return sum((a[:, j, None] - b[None, :, j]) ** 2 for j in range(a.shape[1]))  # type: ignore[return-value]
    center = b.mean(axis=0, keepdims=True)
    a, b = a - center, b - center
    norms = jnp.sum(a**2, axis=1)[:, None] + jnp.sum(b**2, axis=1)[None]
    squares = norms - 2 * (a @ b.T)
    return jnp.where(squares <= 8 * jnp.finfo(a.dtype).eps * norms, 0, squares)


def _root(squares: Array) -> Array:
    """With a finite slope at 0, and no test for 0, which fused products can round two ways."""
    return jnp.sqrt(squares + jnp.finfo(squares.dtype).eps ** 2)
