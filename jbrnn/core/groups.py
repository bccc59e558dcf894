"""Work on rows that each belong to a group, where the work for one group is shared by its rows.

How many rows a group has depends on the data, and a program's shapes cannot. So the rows are sorted
into tiles of one size, each of which holds rows of a single group. There is room for the most tiles
that can be needed, and those that are not needed are skipped.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees
from jbrnn.runtime import device

T = TypeVar("T")
R = TypeVar("R")

_SMALLEST_TILE = 8
_LARGEST_TILE = 1024
_SPARE = 1.25  # A tile has room for so many times a group's mean number of rows.
_TILES_ON_A_GPU = 32  # At once.


def each(function: Callable[[Array, R], T], groups: Array, count: int, values: R) -> T:
    """Maps arrays by row to arrays by row, by calls of `function(group, some of its rows)`.

    Args:
        groups: Each row's group, from 0 to `count` - 1, (n,).
    """
    n = len(groups)
    size = 2 ** max(0, math.ceil(math.log2(_SPARE * n / count)))
    size = min(max(size, _SMALLEST_TILE), _LARGEST_TILE, n)
    tiles = min(n, (n + count * (size - 1)) // size)
    at_once = 1 if device.on_cpu() else min(tiles, _TILES_ON_A_GPU)
    steps = -(-tiles // at_once)

    slots, tiles_in_use = _slots(groups, count, size)
    no_slots = jnp.zeros_like(slots, shape=steps * at_once * size)
    row_in_slot = no_slots.at[slots].set(jnp.arange(n, dtype=slots.dtype))
    row_in_slot = row_in_slot.reshape(steps, at_once, size)

    def of_tile(tile: Array) -> T:
        return function(groups[tile[0]], trees.take(values, tile))

    def of_step(step: tuple[Array, Array]) -> T:
        first_tile, some_tiles = step
        is_needed = trees.in_any(first_tile < tiles_in_use)
        return trees.zeros_unless(is_needed, lambda: device.batch(of_tile, some_tiles))

    first_tiles = at_once * jnp.arange(steps, dtype=slots.dtype)
    by_tile = lax.map(of_step, (first_tiles, row_in_slot))
    return jax.tree.map(lambda results: lax.collapse(results, 0, 3)[slots], by_tile)


def _slots(groups: Array, count: int, size: int) -> tuple[Array, Array]:
    """Returns each row's place among all tiles' places, and how many tiles hold any row."""
    positions = jnp.arange(len(groups), dtype=jnp.int32)
    sorted_groups, order = lax.sort((groups, positions), num_keys=1)
    sizes = jnp.zeros_like(order, shape=count).at[groups].add(1)
    tiles = -(-sizes // size)
    unused = tiles * size - sizes
    unused_before = jnp.cumsum(unused, dtype=jnp.int32) - unused
    slots = jnp.zeros_like(order).at[order].set(positions + unused_before[sorted_groups])
    return slots, tiles.sum(dtype=jnp.int32)
