"""Many rows in the search's units, without a full-size copy, and the passes over them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, rows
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
        """With other fields of the data."""
        return dataclasses.replace(self, data=self.data._replace(**changes))

    def whole(self) -> Points:
        """All rows converted at once, which suits a few."""
        return self.data._replace(x=self._read(self.data.x, self.weights))

    def halved(self) -> "ScaledPoints":
        if device.on_cpu() or self.data.x.shape[1] <= LOW_DIMENSION:
            return self
        return dataclasses.replace(self, half=Halved.of(self.whole().x))

    def each(self, function: Callable[..., T], *by_row: Array, chunk: int = 0) -> T:
        """`function(x, *by_row)`, a chunk of converted rows at a time."""
        return rows.each(
            lambda part: function(self._read(*part[:2]), *part[2:]),
            (self.data.x, self.weights, *by_row),
            chunk=chunk or pass_size(self.data.x),
        )

    def nearest(self, centers: Array, count: int) -> Neighbors:
        """Each row's `count` nearest centres."""

        def search(exact: bool | None, chunk: int) -> Neighbors:
            return self.each(
                lambda x: packed_least(squared_distances(centers, x, exact=exact), count),
                chunk=chunk,
            )

        def fast() -> Neighbors:
            if self.half is None:
                return search(None, chunk_size(centers))
            return products.nearest_in_half(centers, self.half, len(self.weights), count)

        return self._either(lambda: search(True, exact_chunk_size(centers)), fast)

    def sums(self, weights: Sequence[Array], labels: Sequence[Array], count: int) -> Array:
        """Each label's weight and weighted sum, (count, 1 + d). A row may have several labels."""
        x, shard_weights, _, axis = self.data

        def term(part: Rows) -> Array:
            values, shares, places = part.x
            own = self._read(values, part.weights)
            shares = [rows.mask(each, part.weights) for each in shares]
            if not device.on_cpu():
                return sums.by_sorting(own, shares, places, count)
            found = (sums.by_label(own, *pair, count) for pair in zip(shares, places, strict=True))
            return functools.reduce(jnp.add, found)

        def converted() -> Array:
            table = Rows((x, weights, labels), shard_weights, shard_weights)
            return rows.total(term, table, chunk=pass_size(x, count))

        def in_half(half: Halved) -> Array:
            return sums.by_sorting(half.x, weights, labels, count)[:, : 1 + x.shape[1]]

        return axes.add(self._from_either(converted, in_half), axis)

    def dots(self, vectors: Array, labels: Array) -> Array:
        """Each row's product with its label's vector."""

        def dot(x: Array, labels: Array) -> Array:
            return jnp.sum(x.astype(vectors.dtype) * vectors[labels], axis=1)

        def in_half(half: Halved) -> Array:
            return dot(half.x[: len(labels), : vectors.shape[1]], labels)

        return self._from_either(lambda: self.each(dot, labels), in_half)

    def own_squares(self, centers: Array, labels: Array) -> Array:
        """Each row's squared distance from its label's centre, by differences."""
        return self.each(lambda x, own: jnp.sum((x - centers[own]) ** 2, axis=1), labels)

    def nearest_two(self, centers: Array) -> tuple[Array, Array, Array]:
        labels, squares = self.nearest(centers, min(2, len(centers)))
        return labels[0], squares[0], squares[1] if len(centers) > 1 else squares[0] + jnp.inf

    def with_stats(self, body: Callable[[Callable[[Array], ClusterStats]], T]) -> T:
        def stats(centers: Array) -> ClusterStats:
            labels, (squares,) = self.nearest(centers, 1)
            inertia = rows.count(self.weights * squares, self.axis)
            return ClusterStats.of(
                centers, self.sums([self.weights], labels, len(centers)), inertia
            )

        return body(stats)

    def _read(self, x: Array, weights: Array) -> Array:
        return rows.mask(self.scaler.transform(x), weights)

    def _either(self, exact: Callable[[], T], fast: Callable[[], T]) -> T:
        if (needs_exact := self.data.needs_exact) is None:
            return fast()
        return lax.cond(needs_exact, exact, fast)

    def _from_either(self, converted: Callable[[], T], in_half: Callable[[Halved], T]) -> T:
        half = self.half
        return converted() if half is None else self._either(converted, lambda: in_half(half))


AnyPoints = Points | ScaledPoints
