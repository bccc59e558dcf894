"""Mapped axes that rows, or independent pieces of work, are split over.

This is the only module that calls collectives. Given no axis, each function does what it would do
for a single shard. Rows need only `psum`, `pmax` and `axis_index`, which is all that a stream has.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jbrnn.core import trees
from jbrnn.core.trees import PyTree
from jbrnn.runtime import device

T = TypeVar("T")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Axis:
    """Says that an array's rows are one shard of a longer table."""

    name: Hashable
    rows: int  # In all shards together. Padding may be left out.


def named(name: Hashable | None, rows: int) -> Axis | None:
    """Returns the caller's `axis_name`, for shards of this many rows."""
    if name is None or isinstance(name, Axis):
        return name
    try:
        return Axis(name, rows * lax.axis_size(name))
    except (NameError, TypeError):
        raise ValueError(
            f"axis_name is {name!r}, but no pmap, shard_map or vmap around this call has an axis "
            "of that name. To split ordinary arrays over devices, use jbrnn.distributed."
        ) from None


def length(values: Any, axis: Axis | None) -> int:
    """Returns how many rows all shards have."""
    if axis is None:
        return len(values)
    return axis.rows


def add(tree: T, axis: Axis | None) -> T:
    """Adds up the shards' arrays, which have one dtype, in a single exchange."""
    if axis is None:
        return tree
    flat, unravel = ravel_pytree(tree)
    return unravel(lax.psum(flat, axis.name))


def most(values: Array, axis: Axis | None) -> Array:
    """Returns the largest of the shards' values."""
    if axis is None:
        return values
    return lax.pmax(values, axis.name)


def position(axis: Axis) -> Array:
    """Returns this shard's number."""
    return lax.axis_index(axis.name)


def by_shard(value: Array, axis: Axis) -> Array:
    """Returns every shard's value, in order."""
    is_this_shard = jnp.arange(lax.axis_size(axis.name), dtype=jnp.int32) == position(axis)
    return add(jnp.where(is_this_shard.reshape(-1, *[1] * value.ndim), value[None], 0), axis)


def concatenated(values: Array, axis: Axis | None) -> Array:
    """Returns the rows of all shards, in order."""
    if axis is None:
        return values
    return lax.collapse(by_shard(values, axis), 0, 2)


def first(tree: T, axis: Axis | None) -> T:
    """Returns the first shard's values. Shards that start apart do not leave a loop together."""

    def leaf(value: Array, axis: Axis) -> Array:
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            data = leaf(jax.random.key_data(value), axis)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
        return lax.psum(jnp.where(position(axis) == 0, value, 0), axis.name)

    if axis is None:
        return tree
    return jax.tree.map(lambda value: leaf(value, axis), tree)


def common(tree: T, axis: Axis | None) -> T:
    """Returns values that all shards share, so that `jax.grad` in them is the whole sum's.

    Under `pmap` and `vmap`, it would otherwise be that shard's part times the number of shards.
    """
    if axis is None:
        return tree
    return lax.pmean(tree, axis.name)


def varying_like(tree: T, like: PyTree, axis: Axis | None) -> T:
    """Returns `trees.varying_like`, for what follows from sums over this axis."""
    if axis is None:
        return trees.varying_like(tree, like)
    names = axis.name if isinstance(axis.name, tuple) else (axis.name,)
    return trees.varying_like(tree, like, besides=names)


def share(values: Array, axis: Axis | None, fill: int) -> Array:
    """Returns this shard's equal part of values that all shards have, filled up at the end."""
    if axis is None:
        return values
    shards = lax.axis_size(axis.name)
    padding = [(0, -len(values) % shards), *[(0, 0)] * (values.ndim - 1)]
    padded = jnp.pad(values, padding, constant_values=fill)
    return padded.reshape(shards, -1, *values.shape[1:])[position(axis)]


def batch(function: Callable[..., T], *arguments: Any, over: str | None, bytes_each: int = 0) -> T:
    """Deals `device.batch` out to the devices of an axis. Each has all arguments and results."""
    if over is None:
        return device.batch(function, *arguments, bytes_each=bytes_each)
    count = len(jax.tree.leaves(arguments)[0])
    per_device = -(-count // lax.axis_size(over))
    indices = lax.axis_index(over) * per_device + jnp.arange(per_device, dtype=jnp.int32)
    local_arguments = trees.take(arguments, jnp.minimum(indices, count - 1))
    results = device.batch(function, *local_arguments, bytes_each=bytes_each)
    return jax.tree.map(lambda leaf: lax.all_gather(leaf, over, tiled=True)[:count], results)
