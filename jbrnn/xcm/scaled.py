"""Many rows in the search's units, without a full-size copy, and the passes over them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, rows, trees
from jbrnn.core.axes import Axis
from jbrnn.core.rows import Rows
from jbrnn.core.trees import pytree
from jbrnn.runtime import device
from jbrnn.xcm import products, sums
from jbrnn.xcm.points import (
    LOW_DIMENSION,
    ClusterStats,
    Neighbors,
    Points,
    chunk_size,
    exact_chunk_size,
    packed_least,
    pass_size,
    squared_distances,
)
from jbrnn.xcm.products import Halved
from jbrnn.xcm.scaling import Scaler

T = TypeVar("T")


@pytree
class ScaledPoints:
    """Rows as they came, which `scaler` converts as they are read. The weights are converted.

    On a GPU, `halved` adds a copy in float16 for the tensor cores. Every pass then reads that,
    unless the clusters are so small that they need exact distances.
    """

    data: Points
    scaler: Scaler
    half: Halved | None = None

    @property
    def weights(self) -> Array:
        return self.data.weights

    @property
    def axis(self) -> Axis | None:
        return self.data.axis

    def replace(self, **changes: Any) -> "ScaledPoints":
        """Returns the points with these fields of their data changed."""
        return dataclasses.replace(self, data=self.data._replace(**changes))

    def whole(self) -> Points:
        """Converts all rows at once, which suits a few."""
        return self.data._replace(x=self._read(self.data.x, self.weights))

    def halved(self) -> "ScaledPoints":
        """Adds the copy in float16, where there are matrix products on a GPU to use it."""
        if device.on_cpu() or self.data.x.shape[1] <= LOW_DIMENSION:
            return self
        return dataclasses.replace(self, half=Halved.of(self.whole().x))

    def each(self, function: Callable[..., T], *by_row: Array, chunk: int = 0) -> T:
        """Maps `function(x, *by_row)` over the converted rows, a chunk at a time."""

        def per_chunk(part: tuple[Array, ...]) -> T:
            x, weights, *others = part
            return function(self._read(x, weights), *others)

        table = self.data.x, self.weights, *by_row
        return rows.each(per_chunk, table, chunk=chunk or pass_size(self.data.x))

    def nearest(self, centers: Array, count: int) -> Neighbors:
        """Returns each row's `count` nearest centres."""

        def search(exact: bool | None, chunk: int) -> Neighbors:
            def per_chunk(x: Array) -> Neighbors:
                return packed_least(squared_distances(centers, x, exact=exact), count)

            return self.each(per_chunk, chunk=chunk)

        def fast() -> Neighbors:
            if self.half is None:
                return search(None, chunk_size(centers))
            return products.nearest_in_half(centers, self.half, len(self.weights), count)

        return self._exact_or_fast(lambda: search(True, exact_chunk_size(centers)), fast)

    def nearest_two(self, centers: Array) -> tuple[Array, Array, Array]:
        """Returns each row's label, and its squared distances from that centre and the next."""
        labels, squares = self.nearest(centers, min(2, len(centers)))
        if len(centers) == 1:
            return labels[0], squares[0], squares[0] + jnp.inf
        return labels[0], squares[0], squares[1]

    def inertia(self, centers: Array) -> Array:
        """Returns the weighted sum of the rows' squared distances from their nearest centres."""
        _, (squares,) = self.nearest(centers, 1)
        return rows.count(self.weights * squares, self.axis)

    def sums(self, weights: Sequence[Array], labels: Sequence[Array], count: int) -> Array:
        """Returns each label's weight and weighted sum, (count, 1 + d).

        A row may have several labels, with a weight for each.
        """

        def in_half(half: Halved) -> Array:
            return sums.by_sorting(half.x, weights, labels, count)

        return self._sums(weights, labels, count, in_half)

    def rough_sums(self, labels: Array, count: int) -> Array:
        """Returns `sums` by the rows' own weights, sooner for a mini-batch and to fewer digits."""

        def in_half(half: Halved) -> Array:
            n = len(labels)
            return sums.roughly(half.x[:n], half.norms[:n], self.weights, labels, count)

        return self._sums([self.weights], [labels], count, in_half)

    def dots(self, vectors: Array, labels: Array) -> Array:
        """Returns each row's product with its label's vector, (n,)."""

        def dot(x: Array, labels: Array) -> Array:
            return jnp.sum(x.astype(vectors.dtype) * vectors[labels], axis=1)

        def in_half(half: Halved) -> Array:
            return dot(half.x[: len(labels), : vectors.shape[1]], labels)

        return self._converted_or_in_half(lambda: self.each(dot, labels), in_half)

    def squares_to(self, centers: Array, labels: Array) -> Array:
        """Returns each row's squared distance from its label's centre by differences, (n,)."""

        def per_chunk(x: Array, labels: Array) -> Array:
            return jnp.sum((x - centers[labels]) ** 2, axis=1)

        return self.each(per_chunk, labels)

    def stats(self, centers: Array) -> ClusterStats:
        """Returns the statistics of the clusters that these centres define."""
        labels, (squares,) = self.nearest(centers, 1)
        inertia = rows.count(self.weights * squares, self.axis)
        return ClusterStats.of(centers, self.sums([self.weights], labels, len(centers)), inertia)

    def with_stats(self, body: Callable[[Callable[[Array], ClusterStats]], T]) -> T:
        """Calls `body` with a function from centres to statistics, as `Points.with_stats` does."""
        return body(self.stats)

    def _sums(
        self,
        weights: Sequence[Array],
        labels: Sequence[Array],
        count: int,
        in_half: Callable[[Halved], Array],
    ) -> Array:
        """Returns `sums`, from `in_half` where the copy in float16 will do."""
        x = self.data.x

        def term(part: Rows) -> Array:
            values, part_weights, part_labels = part.x
            values = self._read(values, part.weights)
            part_weights = [rows.mask(each, part.weights) for each in part_weights]
            if not device.on_cpu():
                return sums.by_sorting(values, part_weights, part_labels, count)
            pairs = zip(part_weights, part_labels, strict=True)
            return trees.total(sums.by_label(values, *pair, count) for pair in pairs)

        def converted() -> Array:
            table = Rows((x, weights, labels), self.weights, self.weights)
            return rows.total(term, table, chunk=pass_size(x, count))

        def without_padding(half: Halved) -> Array:
            return in_half(half)[:, : 1 + x.shape[1]]

        return axes.add(self._converted_or_in_half(converted, without_padding), self.axis)

    def _read(self, x: Array, weights: Array) -> Array:
        """Converts some rows, and puts those of weight 0 at the origin."""
        return rows.mask(self.scaler.transform(x), weights)

    def _exact_or_fast(self, exact: Callable[[], T], fast: Callable[[], T]) -> T:
        if self.data.needs_exact is None:
            return fast()
        return lax.cond(self.data.needs_exact, exact, fast)

    def _converted_or_in_half(
        self, converted: Callable[[], T], in_half: Callable[[Halved], T]
    ) -> T:
        half = self.half
        if half is None:
            return converted()
        return self._exact_or_fast(converted, lambda: in_half(half))


AnyPoints = Points | ScaledPoints
