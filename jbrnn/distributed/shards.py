"""The placements of arrays on several devices, whose programs run under `shard_map`.

With `Shards`, each device has a part of the rows. With `Copies`, each device has all rows and takes
a part of the work. An array is *replicated* if every device has the whole of it, which holds for
every argument and result that is not a `Split`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jbrnn.core.trees import pytree
from jbrnn.distributed.processes import AXIS, Processes
from jbrnn.distributed.reader import Reader
from jbrnn.distributed.sources import Batch
from jbrnn.distributed.threads import map_ahead
from jbrnn.runtime import compiling, device

T = TypeVar("T")


@pytree
class Split:
    """An array whose rows are split over the devices."""

    rows: Array


@dataclasses.dataclass(frozen=True)
class DeviceGroup:
    """Calls functions on all devices of a fit."""

    processes: Processes

    def call(self, function: Callable[..., T], *arguments: Any, **constants: Any) -> T:
        """Calls a function of one shard under `shard_map`, as one compiled program.

        Args:
            constants: Keyword arguments that can be hashed. The program is compiled for them.
        """
        mesh = self.processes.mesh
        everywhere = NamedSharding(mesh, PartitionSpec())

        def placed(leaf: Any) -> Any:
            if isinstance(leaf, Split | jax.core.Tracer) or _has_sharding(leaf, everywhere):
                return leaf
            # Each host copies its own value, which saves the hosts from comparing them.
            copies = [jax.device_put(leaf, target) for target in self.processes.local]
            return jax.make_array_from_single_device_arrays(copies[0].shape, everywhere, copies)

        arguments = jax.tree.map(placed, arguments, is_leaf=_is_split)
        return _under_shard_map(arguments, function, mesh, tuple(constants.items()))

    def fetch(self, results: T) -> T:
        """Returns the results with this host's first copy of each replicated array."""

        def first_copy(leaf: Any) -> Any:
            if isinstance(leaf, Split | jax.core.Tracer):
                return leaf
            return leaf.addressable_data(0)

        return jax.tree.map(first_copy, results, is_leaf=_is_split)


@dataclasses.dataclass(frozen=True)
class Shards(DeviceGroup):
    """The `Placement` that gives every device an equal block of its own host's rows."""

    reader: Reader

    def columns(self) -> dict[str, Any]:
        processes = self.processes
        length = self.reader.lengths[processes.rank]
        size = max(processes.ask(lambda: math.ceil(length / len(processes.local))))
        by_device = processes.attempt(lambda: self._send_blocks(size))
        sharding = NamedSharding(processes.mesh, PartitionSpec(AXIS))
        columns = {}
        for name, row_shape in self.reader.shapes.items():
            shape = (size * len(processes.devices), *row_shape)
            blocks = [arrays[name] for arrays in by_device]
            rows = jax.make_array_from_single_device_arrays(shape, sharding, blocks)
            columns[name] = Split(rows=rows)
        return columns

    def local_rows(self, values: Split) -> Array:
        shards = sorted(values.rows.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        padded = np.concatenate(jax.device_get([shard.data for shard in shards]))
        return jax.device_put(padded[: self.reader.lengths[self.processes.rank]])

    def _send_blocks(self, size: int) -> list[dict[str, Array]]:
        """Sends `size` rows to each of this host's devices, and returns each one's arrays."""
        reader = self.reader
        local = self.processes.local
        remedy = "Pass a jbrnn.distributed.Stream, or use more devices."
        device.require_memory(2 * size * reader.row_bytes, f"A shard of {size:,} rows", remedy)

        def send(delivery: tuple[jax.Device, Batch]) -> dict[str, Array]:
            target, block = delivery
            return jax.device_put(reader.columns(block, size), target)

        blocks = list(reader.source.batches(size))
        blocks += [[]] * (len(local) - len(blocks))  # The last devices may get padding alone.
        return list(map_ahead(send, zip(local, blocks, strict=True)))


@dataclasses.dataclass(frozen=True)
class Copies(DeviceGroup):
    """The `Placement` that gives every device all rows."""

    reader: Reader

    def columns(self) -> dict[str, Any]:
        length = self.reader.lengths[self.processes.rank]
        (all_rows,) = self.reader.source.batches(length)
        return self.reader.columns(all_rows, length)

    def local_rows(self, values: Array) -> Array:
        return values


@compiling.program("function", "mesh", "constants")
def _under_shard_map(
    arguments: tuple[Any, ...],
    function: Callable[..., T],
    mesh: jax.sharding.Mesh,
    constants: tuple[tuple[str, Any], ...],
) -> T:
    """Calls the function on every device. A result is `Split` if its type says that it varies.

    Which results vary is known only once the function has been traced, but `shard_map` must be
    told beforehand. The leaves therefore cross it in two groups, either of which may be empty.
    """
    leaves, structure = jax.tree.flatten(arguments, is_leaf=_is_split)
    split, replicated = _grouped(leaves, _is_split)
    result_structures = []

    def on_device(split: dict[int, Split], replicated: dict[int, Array]) -> tuple[Any, Any]:
        by_place = replicated | {place: leaf.rows for place, leaf in split.items()}
        arrays = [_unless_empty(array) for array in _in_order(by_place)]
        results = function(*jax.tree.unflatten(structure, arrays), **dict(constants))
        result_leaves, result_structure = jax.tree.flatten(results)
        result_structures.append(result_structure)
        return _grouped(result_leaves, _varies)

    specs = (PartitionSpec(AXIS), PartitionSpec())
    # Independent fits carry constants through loops that differ, which the check would refuse.
    checks_types = bool(split)
    mapped = jax.shard_map(
        on_device, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=checks_types
    )
    varying, by_place = mapped(split, replicated)
    by_place |= {place: Split(rows=rows) for place, rows in varying.items()}
    return jax.tree.unflatten(result_structures[-1], _in_order(by_place))


def _grouped(
    leaves: list[Any], is_chosen: Callable[[Any], bool]
) -> tuple[dict[int, Any], dict[int, Any]]:
    """Returns the chosen leaves and the others, each by their places in the list."""
    chosen = {}
    others = {}
    for place, leaf in enumerate(leaves):
        if is_chosen(leaf):
            chosen[place] = leaf
        else:
            others[place] = leaf
    return chosen, others


def _in_order(by_place: dict[int, Any]) -> list[Any]:
    return [by_place[place] for place in sorted(by_place)]


def _unless_empty(array: Array) -> Array:
    """Replaces an empty input by a constant, since its use crashes the compiler of JAX 0.11.2."""
    if array.size:
        return array
    return jnp.zeros(array.shape, array.dtype)


def _varies(array: Array) -> bool:
    return AXIS in jax.typeof(array).manual_axis_type.varying


def _is_split(node: Any) -> bool:
    return isinstance(node, Split)


def _has_sharding(leaf: Any, sharding: NamedSharding) -> bool:
    return isinstance(leaf, Array) and leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
