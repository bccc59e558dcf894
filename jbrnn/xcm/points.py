"""Weighted points, and what centres make of them. Nothing here holds n x k values at once."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import device, rows
from jbrnn.core.rows import Rows

_FEW = 4  # Up to this many dimensions, a loop over them beats a matrix product.


class Points(NamedTuple):
    """Coordinates (n, d), and how many times each row counts (n,)."""

    x: Array
    weights: Array


class Tally(NamedTuple):
    """What k centres make of the points."""

    sizes: Array  # The sum of each one's rows' weights.
    shifts: Array  # From each to its rows' mean, (k, d). 0 for a centre without rows.
    inertia: Array

    @property
    def gain(self) -> Array:
        """How far the inertia falls if the centres move to the means and the labels stay."""
        return jnp.sum(self.sizes[:, None] * self.shifts**2)


def chunk(centers: Array) -> int:
    """How many rows to take at once. A GPU may have a whole population at work."""
    return device.chunk_rows((2 if device.on_cpu() else 64) * sum(centers.shape))


def squared_distances(centers: Array, x: Array, *, exact: bool = False) -> Array:
    """From each centre to each row, (k, n). Rows go last, where a CPU's vectors run.

    In many dimensions it takes a matrix product, whose rounding error grows with the distance
    from the origin, unless asked to be exact.
    """
    d = x.shape[1]
    if d <= _FEW or (exact and d <= 32):
        return functools.reduce(
            jnp.add, ((centers[:, a, None] - x[None, :, a]) ** 2 for a in range(d))
        )
    if exact:
        return jnp.sum((centers[:, None] - x[None]) ** 2, axis=2)
    norms = jnp.sum(centers**2, axis=1)[:, None] + jnp.sum(x**2, axis=1)[None]
    return jnp.maximum(norms - 2 * centers @ x.T, 0)


def nearest(centers: Array, x: Array) -> Array:
    """Each row's nearest centre, exactly; of equals, the first."""

    def labels(x: Array) -> Array:
        return lax.argmin(squared_distances(centers, x, exact=True), 0, jnp.int32)

    return rows.each(labels, x, chunk=chunk(centers))


def lowest(distances: Array) -> tuple[Array, Array]:
    """`argmin` and `min` over the centres, several times faster, but blind to log2(k) bits.

    Floats that are not negative sort as their bits do. With the centre's number written over the
    lowest bits, a plain minimum finds both, and that is a reduction which XLA vectorises.
    """
    bits = lax.bitcast_convert_type(distances, f"int{8 * distances.dtype.itemsize}")
    low = 2 ** (len(distances) - 1).bit_length() - 1
    least = ((bits & ~low) | lax.broadcasted_iota(bits.dtype, bits.shape, 0)).min(axis=0)
    return (least & low).astype(jnp.int32), lax.bitcast_convert_type(least & ~low, distances.dtype)


def nearest_two(centers: Array, x: Array) -> tuple[Array, Array, Array]:
    """Each row's label, and its squared distances from that centre and from the next nearest."""

    def of(x: Array) -> tuple[Array, Array, Array]:
        distances = squared_distances(centers, x)
        labels, first = lowest(distances)
        own = jnp.arange(len(centers), dtype=jnp.int32)[:, None] == labels[None]
        return labels, first, lowest(jnp.where(own, jnp.inf, distances))[1]

    return rows.each(of, x, chunk=chunk(centers))


def tally(centers: Array, points: Points) -> Tally:
    """One quick pass over points that lie about the origin."""

    def term(part: Points) -> tuple[Array, Array]:
        labels, errors = lowest(squared_distances(centers, part.x))
        return _sums(part.x, part.weights, labels, len(centers)), jnp.sum(part.weights * errors)

    sums, inertia = rows.total(term, points, chunk=chunk(centers))
    sizes, means = _means(sums)
    return Tally(sizes, rows.mask(means - centers, sizes), inertia)


def exact_tally(centers: Array, points: Points, labels: Array) -> Tally:
    """The tally for given labels. It adds up differences, so an offset costs it no digits."""

    def term(part: Rows) -> tuple[Array, Array]:
        residuals = part.x - centers[part.y]
        inertia = jnp.sum(part.weights[:, None] * residuals**2)
        return _sums(residuals, part.weights, part.y, len(centers)), inertia

    sums, inertia = rows.total(term, Rows(points.x, labels, points.weights), chunk=chunk(centers))
    return Tally(*_means(sums), inertia)


def means(values: Array, weights: Array, labels: Array, count: int) -> tuple[Array, Array]:
    """Each label's weight, and the mean of its rows of `values`: 0 where it has none."""

    def term(part: Rows) -> Array:
        return _sums(part.x, part.weights, part.y, count)

    most = device.chunk_rows(8 * values.shape[1] * (1 if device.on_cpu() else 128))
    return _means(rows.total(term, Rows(values, labels, weights), chunk=most))


def _sums(values: Array, weights: Array, labels: Array, count: int) -> Array:
    weighted = weights[:, None] * jnp.column_stack([jnp.ones_like(weights), values])
    return rows.by_label(weighted, labels, count)


def _means(sums: Array) -> tuple[Array, Array]:
    sizes = sums[:, 0]
    return sizes, sums[:, 1:] / jnp.where(sizes > 0, sizes, 1)[:, None]
