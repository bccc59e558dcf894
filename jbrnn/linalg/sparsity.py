"""Where the blocks of a sparse symmetric matrix and of its factor lie, and the steps to fill them.

The lower triangle is one array of blocks, in three parts:

    the pivots' diagonal blocks | the blocks below the pivots, by column | the rest, row by row

An update takes the product of two blocks of one pivot's column off a later block. The pivots are
taken in steps that all have one shape, so that a single loop serves any number of stages.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core.trees import pytree, static
from jbrnn.linalg import elimination_order
from jbrnn.linalg.elimination_order import Order
from jbrnn.runtime import device

_STEPS_PER_STAGE = 3  # On a CPU, on average. More would cost calls, and fewer be mostly padding.
_CHEAP_ON_A_GPU = 2**21  # The numbers that it updates in the time of a step's launches.


class Places(NamedTuple):
    """Where the blocks of some pairs of nodes are held.

    Attributes:
        positions: In the array of blocks, or beyond its end if the pattern lacks the pair.
        is_transposed: Whether the array holds the block of the pair in reverse.
        is_diagonal: Whether both nodes are the same.
    """

    positions: Array
    is_transposed: Array
    is_diagonal: Array


class StepBlocks(NamedTuple):
    """The blocks below one step's pivots. Those that only fill the step up are not `is_real`.

    Attributes:
        start: The number of the first among all blocks below pivots.
        rows, columns: Their ranks, which are beyond all others for those that fill the step up.
    """

    start: Array
    rows: Array
    columns: Array
    is_real: Array


class StepUpdates(NamedTuple):
    """One step's updates.

    Attributes:
        targets: Their positions, which are beyond the array's end where they only fill the step up.
        lefts, rights: The two factors, among all blocks below pivots.
            The left one has the later row.
    """

    targets: Array
    lefts: Array
    rights: Array


@pytree
class Pattern:
    """A pattern with its fill. The arrays by block and by update have a step to spare at the end.

    Attributes:
        ranks: Each node's place in the elimination order.
        column_starts: Where each pivot's blocks begin, and where the last one's end.
        rows, columns: The ranks of each block below a pivot.
        targets, lefts, rights: Each update's position, and the numbers of its two blocks.
        pivot_starts, block_starts, update_starts: Where each step begins, and the last one ends.
        pivots_at_once, blocks_at_once, updates_at_once: The shape of a step.
        search_steps: The halvings that find a row in the longest column.
    """

    ranks: Array
    column_starts: Array
    rows: Array
    columns: Array
    targets: Array
    lefts: Array
    rights: Array
    pivot_starts: Array
    block_starts: Array
    update_starts: Array
    pivots_at_once: int = static()
    blocks_at_once: int = static()
    updates_at_once: int = static()
    search_steps: int = static()

    @classmethod
    def of(cls, order: Order, block_size: int = 1) -> "Pattern":
        """Returns the pattern of an order, in arrays of the host."""
        degrees = np.bincount(order.columns, minlength=order.pivots)
        column_starts = np.cumsum(np.pad(degrees, (1, 0)))
        update_starts = np.cumsum(np.pad(degrees * (degrees + 1) // 2, (1, 0)))
        blocks_at_once, updates_at_once = _step_shape(order, degrees, block_size)
        bounds = [0]
        for end in order.stage_ends:
            while bounds[-1] < end:
                by_blocks = _reach(column_starts, bounds[-1], blocks_at_once)
                by_updates = _reach(update_starts, bounds[-1], updates_at_once)
                bounds.append(min(end, by_blocks, by_updates))

        lefts, rights = elimination_order.pairs_within(degrees, with_itself=True)
        held_below = len(order.rows) + blocks_at_once
        targets = _positions_on_host(order, order.rows[lefts], order.rows[rights], held_below)

        def indices(values: np.ndarray, spare: int = 0) -> Array:
            return np.pad(values.astype(np.int32), (0, spare))  # type: ignore[return-value]

        return cls(
            ranks=indices(order.ranks),
            column_starts=indices(column_starts),
            rows=indices(order.rows, blocks_at_once),
            columns=indices(order.columns, blocks_at_once),
            targets=indices(targets, updates_at_once),
            lefts=indices(lefts, updates_at_once),
            rights=indices(rights, updates_at_once),
            pivot_starts=indices(np.array(bounds)),
            block_starts=indices(column_starts[bounds]),
            update_starts=indices(update_starts[bounds]),
            pivots_at_once=int(np.diff(bounds).max(initial=1)),
            blocks_at_once=blocks_at_once,
            updates_at_once=updates_at_once,
            search_steps=int(degrees.max(initial=0)).bit_length(),
        )

    @property
    def nodes(self) -> int:
        return self.ranks.shape[-1]

    @property
    def pivots(self) -> int:
        return self.column_starts.shape[-1] - 1

    @property
    def rest(self) -> int:
        """How many nodes the dense rest has."""
        return self.nodes - self.pivots

    @property
    def steps(self) -> int:
        """How many steps there are. Pivots without neighbours need none."""
        if not self.search_steps:
            return 0
        return self.block_starts.shape[-1] - 1

    @property
    def start_of_rest(self) -> int:
        return self.pivots + self.rows.shape[-1]

    @property
    def size(self) -> int:
        """How many blocks the array has."""
        return self.start_of_rest + self.rest**2

    def places(self, first: Array, second: Array) -> Places:
        """Returns those of pairs of nodes."""
        first = self.ranks[first]
        second = self.ranks[second]
        row = jnp.maximum(first, second)
        column = jnp.minimum(first, second)
        positions = self.start_of_rest + (row - self.pivots) * self.rest + column - self.pivots
        if self.pivots:
            of_pivots = jnp.where(row == column, row, self._below_pivot(row, column))
            positions = jnp.where(column < self.pivots, of_pivots, positions)
        return Places(positions, first < second, first == second)

    def diagonal_positions(self) -> Array:
        """Returns where each node's diagonal block is held."""
        in_rest = self.start_of_rest + (self.ranks - self.pivots) * (self.rest + 1)
        return jnp.where(self.ranks < self.pivots, self.ranks, in_rest)

    def pivots_of(self, step: Array) -> Array:
        """Returns a step's pivots, filled up with positions beyond the array's end."""
        numbers = self.pivot_starts[step] + jnp.arange(self.pivots_at_once, dtype=jnp.int32)
        return jnp.where(numbers < self.pivot_starts[step + 1], numbers, self.size)

    def blocks_of(self, step: Array) -> StepBlocks:
        """Returns the blocks below a step's pivots."""
        start = self.block_starts[step]
        numbers = start + jnp.arange(self.blocks_at_once, dtype=jnp.int32)
        is_real = numbers < self.block_starts[step + 1]

        def of_step(ranks: Array) -> Array:
            sliced = lax.dynamic_slice_in_dim(ranks, start, self.blocks_at_once)
            return jnp.where(is_real, sliced, self.size)

        return StepBlocks(start, of_step(self.rows), of_step(self.columns), is_real)

    def updates_of(self, step: Array) -> StepUpdates:
        """Returns a step's updates."""
        start = self.update_starts[step]
        numbers = start + jnp.arange(self.updates_at_once, dtype=jnp.int32)
        is_real = numbers < self.update_starts[step + 1]

        def of_step(values: Array) -> Array:
            return lax.dynamic_slice_in_dim(values, start, self.updates_at_once)

        return StepUpdates(
            targets=jnp.where(is_real, of_step(self.targets), self.size),
            lefts=of_step(self.lefts),
            rights=of_step(self.rights),
        )

    def _below_pivot(self, row: Array, column: Array) -> Array:
        """Returns the positions of blocks in the pivots' columns, by bisection."""
        start = self.column_starts.at[column].get(mode="clip")
        end = self.column_starts.at[column + 1].get(mode="clip")

        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = (low + high) >> 1
            is_later = (low < high) & (self.rows[middle] < row)
            return jnp.where(is_later, middle + 1, low), jnp.where(is_later, high, middle)

        position, _ = lax.fori_loop(0, self.search_steps, halve, (start, end))
        is_there = (position < end) & (self.rows[position] == row)
        return jnp.where(is_there, self.pivots + position, self.size)


def numbers_at_once() -> int:
    """Returns the most numbers that one step updates. They should fit into a CPU's cache."""
    return 2**17 if device.on_cpu() else 2**25


def at(values: Array, positions: Array) -> Array:
    """Returns the values at some positions. One beyond the end gives the last value."""
    return values.at[positions].get(mode="clip", wrap_negative_indices=False)


def added(values: Array, positions: Array, changes: Array) -> Array:
    """Adds changes at some positions, and drops those beyond the end."""
    return values.at[positions].add(changes, mode="drop", wrap_negative_indices=False)


def _step_shape(order: Order, degrees: np.ndarray, block_size: int) -> tuple[int, int]:
    """Returns how many blocks and updates a step takes. It must hold those of any one pivot."""
    if not degrees.any():
        return 1, 1
    by_pivot = np.stack([degrees, degrees * (degrees + 1) // 2])
    by_stage = np.add.reduceat(by_pivot, np.r_[0, order.stage_ends[:-1]], axis=1)
    usual = by_stage.mean(axis=1) / _STEPS_PER_STAGE
    if not device.on_cpu():
        cheap = np.maximum(by_stage.mean(axis=1), _CHEAP_ON_A_GPU // block_size**2)
        usual = np.minimum(by_stage.max(axis=1), cheap)
    usual = usual * min(numbers_at_once() / block_size**2 / usual[1], 1)
    blocks, updates = np.maximum(usual, by_pivot.max(axis=1))
    return int(blocks), int(updates)


def _reach(starts: np.ndarray, pivot: int, capacity: int) -> int:
    """Returns the pivot before which a step of this capacity ends, if it begins at this one."""
    return int(np.searchsorted(starts, starts[pivot] + capacity, "right")) - 1


def _positions_on_host(
    order: Order, rows: np.ndarray, columns: np.ndarray, held_below: int
) -> np.ndarray:
    """Returns the positions of blocks that the pattern has, from their ranks."""
    size = len(order.ranks)
    pivots = order.pivots
    positions = pivots + held_below + (rows - pivots) * (size - pivots) + columns - pivots
    is_of_pivot = columns < pivots
    rows = rows[is_of_pivot]
    columns = columns[is_of_pivot]
    below = np.searchsorted(order.columns * size + order.rows, columns * size + rows)
    positions[is_of_pivot] = np.where(rows == columns, rows, pivots + below)
    return positions
