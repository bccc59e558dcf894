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
    """The statistics of the clusters that k centres define.

    Attributes:
        sizes: Each cluster's total weight, (k,).
        shifts: From each centre to its rows' mean, (k, d). It is 0 for a centre without rows.
        inertia: The sum of squares about the centres.
    """

    sizes: Array
    shifts: Array
    inertia: Array

    @classmethod
    def of(cls, centers: Array, by_label: Array, inertia: Array) -> "ClusterStats":
        """Returns the statistics from the sums that `sums.by_label` gives."""
        sizes, means = sizes_and_means(by_label)
        return cls(sizes, rows.mask(means - centers, sizes), inertia)

    @property
    def decrease(self) -> Array:
        """Returns the decrease in inertia if the centres move to the means and the labels stay."""
        return jnp.sum(self.sizes[:, None] * self.shifts**2)

    def on(self, sphere: Sphere | None, centers: Array) -> "ClusterStats":
        """Returns the statistics for centres that must stay on a sphere, if there is one.

        A cluster then pulls on its centre in proportion to the length of its mean.
        """
        if sphere is None:
            return self
        means = centers + self.shifts
        pull = jnp.linalg.norm(means - sphere.middle[None], axis=1) / sphere.radius
        shifts = rows.mask(metrics.project(means, sphere) - centers, self.sizes * pull)
        return ClusterStats(self.sizes * pull, shifts, self.inertia)


class Points(NamedTuple):
    """Weighted points.

    Attributes:
        x: The coordinates, (n, d).
        weights: How many times each row counts, (n,).
        needs_exact: Whether the clusters are too small for distances from a matrix product. With
            None, the program has no code for exact ones.
        axis: The mapped axis that the rows are split over, if any.
    """

    x: Array
    weights: Array
    needs_exact: Array | None = None
    axis: Axis | None = None

    @property
    def length(self) -> int:
        """Returns how many rows all shards have."""
        return axes.length(self.x, self.axis)

    def nearest_two(self, centers: Array) -> tuple[Array, Array, Array]:
        """Returns each row's label, and its squared distances from that centre and the next."""

        def per_chunk(x: Array) -> tuple[Array, Array, Array]:
            groups = _grouped_distances(centers, x, self.needs_exact)
            labels, first = packed_argmin(*groups)
            entry_labels = jnp.broadcast_to(labels, groups[0].shape)
            others = []
            for number, group in enumerate(groups):
                is_nearest = _center_indices(number, entry_labels) == entry_labels
                others.append(jnp.where(is_nearest, jnp.inf, group))
            _, second = packed_argmin(*others)
            return labels, first, second

        return rows.each(per_chunk, self.x, chunk=chunk_size(centers))

    def stats(self, centers: Array) -> ClusterStats:
        """Returns the statistics of the clusters that these centres define."""
        return self.with_stats(lambda stats_of: stats_of(centers))

    def with_stats(self, body: Callable[[Callable[[Array], ClusterStats]], T]) -> T:
        """Calls `body` with a function from centres to statistics: the fast one, where it is safe.

        The choice is made outside any loop of `body`, so that XLA can hoist loop invariants.
        """
        columns = self.x.T  # Hoisted too, this makes a CPU's product a third faster.

        def fast(centers: Array) -> ClusterStats:
            def term(part: Points) -> tuple[Array, Array]:
                x = part.x
                if part is self and device.on_cpu():
                    x = columns.T
                labels, errors = packed_argmin(*_grouped_distances(centers, x))
                by_label = sums.by_label(part.x, part.weights, labels, len(centers))
                return by_label, jnp.sum(part.weights * errors)

            return ClusterStats.of(centers, *rows.total(term, self, chunk=chunk_size(centers)))

        def exact(centers: Array) -> ClusterStats:
            return exact_cluster_stats(centers, self, nearest(centers, self.x))

        if self.needs_exact is None:
            return body(fast)
        return lax.cond(self.needs_exact, lambda: body(exact), lambda: body(fast))


def chunk_size(centers: Array) -> int:
    """Returns how many rows to take at once. A GPU may process a whole population in parallel."""
    if device.on_cpu():
        return device.chunk_rows(2 * sum(centers.shape))
    return device.chunk_rows(64 * sum(centers.shape))


def exact_chunk_size(centers: Array) -> int:
    """Returns `chunk_size` for distances by differences, which a CPU may hold for every column."""
    if device.on_cpu():
        return max(1, 2**22 // centers.size)
    return chunk_size(centers)


def pass_size(x: Array, labels: int = 0) -> int:
    """Returns `chunk_size` for work without centres, such as adding rows under so many labels.

    A CPU adds a chunk's rows one after another, which loses digits if they are many.
    """
    size = device.chunk_rows(32 * x.shape[1])
    if labels and device.on_cpu():
        return max(4 * labels, min(size, 4096))
    return size


def squared_distances(centers: Array, x: Array, *, exact: Array | bool | None = None) -> Array:
    """Returns the squared distances from each centre to each row, (k, n).

    Rows go last, since a CPU vectorises that axis. In many dimensions the fast way is a matrix
    product, whose rounding error grows with the squared distance from the origin. `exact`
    subtracts first.
    """

    def by_differences() -> Array:
        return _by_differences(centers, x)

    def by_product() -> Array:
        norms = jnp.sum(centers**2, axis=1)[:, None] + jnp.sum(x**2, axis=1)[None]
        return jnp.maximum(norms - 2 * centers @ x.T, 0)

    if x.shape[1] <= LOW_DIMENSION or exact is True:
        return by_differences()
    if exact is None:
        return by_product()
    return lax.cond(exact, by_differences, by_product)


def least_variance(dtype: DTypeLike, *, in_half: bool) -> float:
    """Returns the variance within clusters below which the fast distances would blur them.

    It is relative to the variance of all rows. A GPU adds products of float16 in float32.
    """
    if in_half and not device.on_cpu():
        dtype = jnp.float32
    return 1000 * float(jnp.finfo(dtype).eps)


def nearest(centers: Array, x: Array) -> Array:
    """Returns each row's nearest centre by exact distances, (n,). Ties go to the first."""

    def labels(x: Array) -> Array:
        return lax.argmin(squared_distances(centers, x, exact=True), 0, jnp.int32)

    return rows.each(labels, x, chunk=chunk_size(centers))


def packed_argmin(*groups: Array) -> tuple[Array, Array]:
    """Returns `argmin` and `min` over the centres, several times faster but losing log2(k) bits.

    Floats that are not negative sort as their bits do. With the centre's index written over the
    lowest bits, a plain minimum finds both, and that is a reduction which XLA vectorises. The
    distances (k, n) may come in equal groups of centres.
    """
    dtype = groups[0].dtype
    k = sum(map(len, groups))
    mask = 2 ** (k - 1).bit_length() - 1

    def packed(number: int, distances: Array) -> Array:
        bits = lax.bitcast_convert_type(distances, f"int{8 * dtype.itemsize}")
        return (bits & ~mask) | _center_indices(number, bits)

    best = functools.reduce(jnp.minimum, itertools.starmap(packed, enumerate(groups))).min(axis=0)
    return (best & mask).astype(jnp.int32), lax.bitcast_convert_type(best & ~mask, dtype)


def packed_least(squares: Array, count: int) -> Neighbors:
    """Returns the `count` least of each row's squared distances (k, n), as `packed_argmin` does."""
    neighbors = Neighbors([], [])
    for _ in range(count):
        if neighbors.labels:
            is_taken = (
                lax.broadcasted_iota(jnp.int32, squares.shape, 0) == neighbors.labels[-1][None]
            )
            squares = jnp.where(is_taken, jnp.inf, squares)
        labels, least = packed_argmin(squares)
        neighbors.labels.append(labels)
        neighbors.squares.append(least)
    return neighbors


def exact_cluster_stats(
    centers: Array, points: Points, labels: Array, read: Callable[[Array], Array] | None = None
) -> ClusterStats:
    """Returns the statistics for fixed labels. It sums residuals, so an offset loses no precision.

    `read` converts the data to the centres' units, for a last pass that is right to every digit.
    """
    k = len(centers)

    def term(part: Rows) -> tuple[Array, Array]:
        if read is None:
            residuals = rows.mask(part.x - centers[part.y], part.weights)
            by_label = sums.by_label(residuals, part.weights, part.y, k)
        else:
            residuals = rows.mask(read(part.x) - centers[part.y], part.weights)
            by_label = sums.accurately(residuals, part.weights, part.y, k)
        return by_label, jnp.sum(part.weights * jnp.sum(residuals**2, axis=1))

    labelled = Rows(points.x, labels, points.weights, points.axis)
    if read is None:
        by_label, inertia = rows.total(term, labelled, chunk=chunk_size(centers))
    else:
        by_label, inertia = rows.compensated_total(term, labelled, chunk=pass_size(points.x, k))
    return ClusterStats(*sizes_and_means(by_label), inertia)


def means(points: Points, labels: Array, count: int) -> tuple[Array, Array]:
    """Returns each label's weight, and the mean of its points, which is 0 where it has none."""

    def term(part: Rows) -> Array:
        return sums.by_label(part.x, part.weights, part.y, count)

    x, weights, _, axis = points
    bytes_per_row = 8 * x.shape[1]
    if not device.on_cpu():
        bytes_per_row *= 128  # It holds indicators too.
    labelled = Rows(x, labels, weights, axis)
    return sizes_and_means(rows.total(term, labelled, chunk=device.chunk_rows(bytes_per_row)))


def sizes_and_means(by_label: Array) -> tuple[Array, Array]:
    """Returns each label's weight and mean, from the sums that `sums.by_label` gives."""
    sizes = by_label[:, 0]
    return sizes, by_label[:, 1:] / jnp.where(sizes > 0, sizes, 1)[:, None]


def _by_differences(centers: Array, x: Array) -> Array:
    """Returns the exact squared distances, (k, n)."""
    d = x.shape[1]
    if d <= 32:
        squares = ((centers[:, a, None] - x[None, :, a]) ** 2 for a in range(d))
        return functools.reduce(jnp.add, squares)
    chunk = exact_chunk_size(centers)
    if len(x) > chunk:
        return rows.each(lambda part: _by_differences(centers, part).T, x, chunk=chunk).T
    distances = jnp.sum((centers[:, None] - x[None]) ** 2, axis=2)
    if device.on_cpu():
        return distances
    # Fused with a minimum over the centres, the sum takes a GPU four times as long.
    return lax.optimization_barrier(distances)


def _grouped_distances(centers: Array, x: Array, exact: Array | None = None) -> list[Array]:
    """Returns the squared distances in groups of centres, for `packed_argmin`.

    A CPU writes them all to memory before it reduces them, unless it can first compare a few groups
    elementwise. With more than four, or with a matrix product, XLA does not make that one loop.
    """
    if not device.on_cpu() or x.shape[1] > LOW_DIMENSION:
        return [squared_distances(centers, x, exact=exact)]
    padded = jnp.pad(centers, ((0, -len(centers) % 4), (0, 0)), constant_values=jnp.inf)
    return [squared_distances(group, x) for group in jnp.split(padded, 4)]


def _center_indices(number: int, like: Array) -> Array:
    """Returns the index of the centre behind each entry of the group with this number."""
    return number * len(like) + lax.broadcasted_iota(like.dtype, like.shape, 0)
