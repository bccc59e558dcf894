"""Each row's few nearest centres by matrix products, which a GPU takes in float16."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import rows, trees
from jbrnn.runtime import device
from jbrnn.xcm import nearest_kernel
from jbrnn.xcm.nearest_kernel import TILE
from jbrnn.xcm.points import Neighbors, chunk_size, packed_least

LIMIT = 3e4  # Values are cut off here, where float16 still holds their doubles.
_FAR = 1e30  # The squared norm of the centres that fill a tile.


class Halved(NamedTuple):
    """Rows in float16, padded to whole tiles, and the squared norms of those rounded rows."""

    x: Array
    norms: Array

    @classmethod
    def of(cls, x: Array) -> "Halved":
        """Rounds and pads rows (n, d)."""
        n, d = x.shape
        padding = (0, -n % TILE), (0, nearest_kernel.padded_width(d) - d)
        # The barrier stops XLA from taking the norms of the values before they were rounded.
        x = lax.optimization_barrier(jnp.pad(x.clip(-LIMIT, LIMIT).astype(jnp.float16), padding))
        return cls(x, jnp.sum(x.astype(jnp.float32) ** 2, axis=1))


def nearest_in_half(centers: Array, halved: Halved, n: int, count: int) -> Neighbors:
    """Returns the `count` nearest centres of the first n rows, in the centres' dtype."""
    padded = _in_half(centers, halved, count, device.on_hopper())
    labels = [each[:n] for each in padded.labels]
    squares = [each[:n].astype(centers.dtype) for each in padded.squares]
    return Neighbors(labels, squares)


@functools.partial(jax.jit, static_argnames=("count", "by_kernel"))
def _in_half(centers: Array, halved: Halved, count: int, by_kernel: bool) -> Neighbors:
    """Searches for all rows with their padding, by the Pallas kernel or in plain XLA."""
    k = len(centers)
    rounded, norms = Halved.of(centers)
    norms = jnp.where(lax.iota(jnp.int32, len(norms)) < k, norms, _FAR)
    if by_kernel:
        kernel = functools.partial(nearest_kernel.nearest, count=count)
        labels, squares = trees.per_shard(kernel, *halved, -2 * rounded.T, norms)
        return Neighbors([*jnp.minimum(labels, k - 1)], [*jnp.maximum(squares, 0)])

    def per_chunk(part: Halved) -> Neighbors:
        products = jnp.matmul(
            rounded[:k], part.x.T, precision="default", preferred_element_type=norms.dtype
        )
        squares = jnp.maximum(norms[:k, None] + part.norms[None] - 2 * products, 0)
        return packed_least(squares, count)

    return rows.each(per_chunk, halved, chunk=chunk_size(centers))
