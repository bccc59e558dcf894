"""Running a program on several devices, each with a shard of the rows or a share of the work."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jbrnn.core.trees import PyTree, pytree
from jbrnn.distributed.processes import AXIS, Processes
from jbrnn.distributed.reading import Reader
from jbrnn.distributed.sources import Piece, ahead
from jbrnn.runtime import compiling, device

T = TypeVar("T")


@pytree
class Split:
    """An array whose rows are split over the devices. Every other array is whole on each."""

    rows: Array


@dataclasses.dataclass(frozen=True)
class Shards:
    processes: Processes

    def columns(self, reader: Reader) -> dict[str, Any]:
        """Gives every device an equal block of its own host's rows."""
        processes, local = self.processes, self.processes.local
        size = max(processes.ask(lambda: -(-reader.lengths[processes.rank] // len(local))))

        def send(item: tuple[jax.Device, list[Piece]]) -> list[Array]:
            return jax.device_put([reader.column(n, item[1], size) for n in reader.shapes], item[0])

        def blocks() -> list[list[Array]]:
            remedy = "Pass a jbrnn.distributed.Stream, or use more devices."
            device.require_memory(2 * size * reader.row_bytes, f"A shard of {size:,} rows", remedy)
            return list(ahead(send, zip(local, reader.blocks(size, len(local)), strict=True)))

        sharding, length = (
            NamedSharding(self._mesh, PartitionSpec(AXIS)),
            size * len(processes.devices),
        )
        by_column = zip(
            reader.shapes.items(), zip(*processes.attempt(blocks), strict=True), strict=True
        )
        return {
            name: Split(
                rows=jax.make_array_from_single_device_arrays((length, *row), sharding, own)
            )
            for (name, row), own in by_column
        }

    def call(self, function: Callable[..., T], *arguments: Any, **static: Any) -> T:
        """`function` under `shard_map`, as one compiled program."""
        everywhere = NamedSharding(self._mesh, PartitionSpec())

        def placed(leaf: Any) -> Any:
            if isinstance(leaf, Split | jax.core.Tracer) or _is_on(leaf, everywhere):
                return leaf
            return _replicated(leaf, everywhere)

        arguments = jax.tree.map(placed, arguments, is_leaf=_is_split)
        return _mapped(arguments, function, self._mesh, tuple(static.items()))

    def whole(self, tree: T) -> T:
        """This host's copy, on its first device, of what all devices hold."""

        def own(leaf: Any) -> Any:
            return leaf if isinstance(leaf, Split | jax.core.Tracer) else leaf.addressable_data(0)

        return jax.tree.map(own, tree, is_leaf=_is_split)

    def own_rows(self, values: Any, length: int) -> Any:
        """This host's rows of a result that has one for each."""
        shards = sorted(values.rows.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return jax.device_put(np.concatenate(jax.device_get([s.data for s in shards]))[:length])

    @property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.processes.devices), (AXIS,))


class Copies(Shards):
    """Every device has all rows."""

    def columns(self, reader: Reader) -> dict[str, Any]:
        length = reader.lengths[self.processes.rank]
        (batch,) = reader.source.batches(length)
        return {name: reader.column(name, batch, length) for name in reader.shapes}

    def own_rows(self, values: Any, length: int) -> Any:
        return values


@compiling.program("function", "mesh", "static")
def _mapped(
    arguments: tuple[Any, ...], function: Callable[..., T], mesh: Mesh, static: tuple[Any, ...]
) -> T:
    """A result is split if its type says that it differs between devices."""

    def varies(leaf: Array) -> bool:
        return AXIS in jax.typeof(leaf).manual_axis_type.varying

    def on_device(split: list[Any], whole: list[Any]) -> tuple[list[Any], list[Any], Any]:
        # An empty input that is used crashes the compiler of JAX 0.11.2.
        given = [a if a.size else jnp.zeros(a.shape, a.dtype) for a in _merged(split, whole)]
        own = jax.tree.unflatten(structure, given)
        results, returned = jax.tree.flatten(function(*own, **dict(static)))
        return *_apart(results, varies), jax.tree.unflatten(returned, [_Leaf()] * len(results))

    leaves, structure = jax.tree.flatten(arguments, is_leaf=_is_split)
    split, whole = _apart(leaves, _is_split)
    specs = PartitionSpec(AXIS), PartitionSpec()
    split, whole, outline = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=specs,
        out_specs=(*specs, PartitionSpec()),
        check_vma=any(split),  # Independent fits carry constants through loops that differ.
    )([leaf and leaf.rows for leaf in split], whole)
    results = _merged([None if leaf is None else Split(rows=leaf) for leaf in split], whole)
    return jax.tree.unflatten(_structure(outline), results)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Leaf:
    """Holds an array's place."""


def _structure(outline: PyTree) -> Any:
    return jax.tree.structure(outline, is_leaf=lambda node: isinstance(node, _Leaf))


def _apart(leaves: list[Any], chosen: Callable[[Any], bool]) -> tuple[list[Any], list[Any]]:
    return [a if chosen(a) else None for a in leaves], [None if chosen(a) else a for a in leaves]


def _merged(first: list[Any], second: list[Any]) -> list[Any]:
    return [b if a is None else a for a, b in zip(first, second, strict=True)]


def _is_split(node: Any) -> bool:
    return isinstance(node, Split)


def _is_on(leaf: Any, sharding: NamedSharding) -> bool:
    return isinstance(leaf, Array) and leaf.sharding.is_equivalent_to(sharding, leaf.ndim)


def _replicated(leaf: Any, sharding: NamedSharding) -> Array:
    """Each host copies its own value, which saves the hosts from comparing them."""
    own = [each for each in sharding.mesh.devices.flat if each in sharding.addressable_devices]
    copies = [jax.device_put(leaf, each) for each in own]
    return jax.make_array_from_single_device_arrays(copies[0].shape, sharding, copies)
