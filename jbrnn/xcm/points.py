"""Weighted points, distances and cluster statistics. Nothing here holds n x k values at once."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jbrnn.core import axes, rows
from jbrnn.core.axes import Axis
from jbrnn.core.rows import Rows
from jbrnn.runtime import device
from jbrnn.xcm import metrics, sums
from jbrnn.xcm.metrics import Sphere

T = TypeVar("T")

LOW_DIMENSION = 4  # Up to this many dimensions, a loop over them beats a matrix product.


class Neighbors(NamedTuple):
    """Each row's few nearest centres and its squared distances from them, nearest first."""

    labels: list[Array]
    squares: list[Array]


class ClusterStats(NamedTuple):
    """The statistics of the clusters that k centres define."""

    sizes: Array  # Each cluster's total weight, (k,).
    shifts: Array  # From each centre to its rows' mean, (k, d). 0 for a centre without rows.
    inertia: Array

    @classmethod
    def of(cls, centers: Array, by_label: Array, inertia: Array) -> "ClusterStats":
        sizes, means = sizes_and_means(by_label)
        return cls(sizes, rows.mask(means - centers, sizes), inertia)

    @property
    def decrease(self) -> Array:
        """The decrease in inertia if the centres move to the means and the labels stay."""
        return jnp.sum(self.sizes[:, None] * self.shifts**2)

    def on(self, sphere: Sphere | None, centers: Array) -> "ClusterStats":
        """For centres that stay on a sphere, where a cluster pulls in proportion to its mean."""
        if sphere is None:
            return self
        means = centers + self.shifts
        pull = jnp.linalg.norm(means - sphere.middle[None], axis=1) / sphere.radius
        shifts = rows.mask(metrics.project(means, sphere) - centers, self.sizes * pull)
        return ClusterStats(self.sizes * pull, shifts, self.inertia)


class Points(NamedTuple):
    """Coordinates (n, d), and how many times each row counts (n,)."""

    x: Array
    weights: Array
    needs_exact: Array | None = None  # Whether the clusters are too small for fast distances.
    axis: Axis | None = None

    @property
    def length(self) -> int:
        return axes.length(self.x, self.axis)

    def nearest_two(self, centers: Array) -> tuple[Array, Array, Array]:
        """Each row's label, and its squared distances from that centre and the next nearest."""

        def per_chunk(x: Array) -> tuple[Array, Array, Array]:
            groups = _grouped_distances(centers, x, self.needs_exact)
            labels, first = packed_argmin(*groups)
            own = jnp.broadcast_to(labels, groups[0].shape)
            others = (
                jnp.where(_center_indices(i, own) == own, jnp.inf, a) for i, a in enumerate(groups)
            )
            return labels, first, packed_argmin(*others)[1]

        return rows.each(per_chunk, self.x, chunk=chunk_size(centers))

    def with_stats(self, body: Callable[[Callable[[Array], ClusterStats]], T]) -> T:
        """Calls `body` with a function from centres to statistics: the fast one, where it is safe.

        The choice is made outside any loop of `body`, so that XLA can hoist loop invariants.
        """
        columns = self.x.T  # Hoisted too, this makes a CPU's product a third faster.

        def fast(centers: Array) -> ClusterStats:
            def term(part: Points) -> tuple[Array, Array]:
                x = columns.T if part is self and device.on_cpu() else part.x
                labels, errors = packed_argmin(*_grouped_distances(centers, x))
                found = sums.by_label(part.x, part.weights, labels, len(centers))
                return found, jnp.sum(part.weights * errors)

            return ClusterStats.of(centers, *rows.total(term, self, chunk=chunk_size(centers)))

        def exact(centers: Array) -> ClusterStats:
            return exact_cluster_stats(centers, self, nearest(centers, self.x))

        if self.needs_exact is None:
            return body(fast)
        return lax.cond(self.needs_exact, lambda: body(exact), lambda: body(fast))


def chunk_size(centers: Array) -> int:
    """How many rows to take at once. A GPU may process a whole population in parallel."""
    return device.chunk_rows((2 if device.on_cpu() else 64) * sum(centers.shape))


def exact_chunk_size(centers: Array) -> int:
    """The same for distances by differences, which a CPU may write out for every column."""
    return max(1, 2**22 // centers.size) if device.on_cpu() else chunk_size(centers)


def pass_size(x: Array, labels: int = 0) -> int:
    """The same for work without centres, such as adding up rows under this many labels.

    A CPU adds a chunk's rows one after another, which loses digits if they are many.
    """
    size = device.chunk_rows(32 * x.shape[1])
    return max(4 * labels, min(size, 4096)) if labels and device.on_cpu() else size


def squared_distances(centers: Array, x: Array, *, exact: Array | bool | None = None) -> Array:
    """From each centre to each row, (k, n). Rows go last, the axis that a CPU vectorises.

    In many dimensions the fast way is a matrix product, whose rounding error grows with the
    squared distance from the origin. `exact` subtracts first.
    """
    d = x.shape[1]

    def by_differences() -> Array:
        if d > 32 and len(x) > (chunk := exact_chunk_size(centers)):
            return rows.each(
                lambda a: squared_distances(centers, a, exact=True).T, x, chunk=chunk
            ).T
        if d > 32:
            found = jnp.sum((centers[:, None] - x[None]) ** 2, axis=2)
            # Fused with a minimum over the centres, the sum takes a GPU four times as long.
            return found if device.on_cpu() else lax.optimization_barrier(found)
        squares = ((centers[:, a, None] - x[None, :, a]) ** 2 for a in range(d))
        return functools.reduce(jnp.add, squares)

    def by_product() -> Array:
        norms = jnp.sum(centers**2, axis=1)[:, None] + jnp.sum(x**2, axis=1)[None]
        return jnp.maximum(norms - 2 * centers @ x.T, 0)

    if d <= LOW_DIMENSION or exact is True:
        return by_differences()
    return by_product() if exact is None else lax.cond(exact, by_differences, by_product)


def least_variance(dtype: DTypeLike, *, in_half: bool) -> float:
    """Below it, with the rows' variance at 1, the fast distances' rounding would blur clusters."""
    return 1000 * float(jnp.finfo(jnp.float32 if in_half and not device.on_cpu() else dtype).eps)


def nearest(centers: Array, x: Array) -> Array:
    """Each row's nearest centre, exactly. Ties go to the first."""

    def labels(x: Array) -> Array:
        return lax.argmin(squared_distances(centers, x, exact=True), 0, jnp.int32)

    return rows.each(labels, x, chunk=chunk_size(centers))


def packed_argmin(*groups: Array) -> tuple[Array, Array]:
    """`argmin` and `min` over the centres, several times faster, but losing log2(k) bits.

    Floats that are not negative sort as their bits do. With the centre's index written over the
    lowest bits, a plain minimum finds both, and that is a reduction which XLA vectorises. The
    distances may come in equal groups of centres.
    """
    dtype, mask = groups[0].dtype, 2 ** (sum(map(len, groups)) - 1).bit_length() - 1

    def packed(index: int, distances: Array) -> Array:
        bits = lax.bitcast_convert_type(distances, f"int{8 * dtype.itemsize}")
        return (bits & ~mask) | _center_indices(index, bits)

    best = functools.reduce(jnp.minimum, itertools.starmap(packed, enumerate(groups))).min(axis=0)
    return (best & mask).astype(jnp.int32), lax.bitcast_convert_type(best & ~mask, dtype)


def packed_least(squares: Array, count: int) -> Neighbors:
    """`packed_argmin` of (k, n), for the few least."""
    found = [packed_argmin(squares)]
    index = lax.broadcasted_iota(jnp.int32, squares.shape, 0)
    for _ in range(count - 1):
        squares = jnp.where(index == found[-1][0][None], jnp.inf, squares)
        found.append(packed_argmin(squares))
    return Neighbors(*map(list, zip(*found, strict=True)))


def _grouped_distances(centers: Array, x: Array, exact: Array | None = None) -> list[Array]:
    """The squared distances, for `packed_argmin`.

    A CPU writes them all to memory before it reduces them, unless it can first compare a few groups
    elementwise. With more than four, or with a matrix product, XLA does not make that one loop.
    """
    if not device.on_cpu() or x.shape[1] > LOW_DIMENSION:
        return [squared_distances(centers, x, exact=exact)]
    padded = jnp.pad(centers, ((0, -len(centers) % 4), (0, 0)), constant_values=jnp.inf)
    return [squared_distances(group, x) for group in jnp.split(padded, 4)]


def _center_indices(index: int, like: Array) -> Array:
    """The index of the centre behind each entry of a group."""
    return index * len(like) + lax.broadcasted_iota(like.dtype, like.shape, 0)


def exact_cluster_stats(
    centers: Array, points: Points, labels: Array, read: Callable[[Array], Array] | None = None
) -> ClusterStats:
    """The statistics for fixed labels. It sums residuals, so an offset loses no precision.

    `read` converts the data to the centres' units, for a last pass that is right to every digit.
    """
    k, add = len(centers), sums.accurately if read else sums.by_label

    def term(part: Rows) -> tuple[Array, Array]:
        residuals = rows.mask((read(part.x) if read else part.x) - centers[part.y], part.weights)
        inertia = jnp.sum(part.weights * jnp.sum(residuals**2, axis=1))
        return add(residuals, part.weights, part.y, k), inertia

    labelled = Rows(points.x, labels, points.weights, points.axis)
    total, chunk = (
        (rows.compensated_total, pass_size(points.x, k))
        if read
        else (rows.total, chunk_size(centers))
    )
    by_label, inertia = total(term, labelled, chunk=chunk)
    return ClusterStats(*sizes_and_means(by_label), inertia)


def means(points: Points, labels: Array, count: int) -> tuple[Array, Array]:
    """Each label's weight, and the mean of its points: 0 where it has none."""

    def term(part: Rows) -> Array:
        return sums.by_label(part.x, part.weights, part.y, count)

    values, weights, _, axis = points
    max_rows = device.chunk_rows(8 * values.shape[1] * (1 if device.on_cpu() else 128))
    return sizes_and_means(rows.total(term, Rows(values, labels, weights, axis), chunk=max_rows))


def sizes_and_means(by_label: Array) -> tuple[Array, Array]:
    """From what `sums.by_label` gives."""
    sizes = by_label[:, 0]
    return sizes, by_label[:, 1:] / jnp.where(sizes > 0, sizes, 1)[:, None]
