"""Running a program on a stream: passes over its batches, which travel while others are used."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.distributed import interpreter, jaxprs
from jbrnn.distributed.interpreter import POSITION, Column, Deferred, by_batch
from jbrnn.distributed.jaxprs import type_of
from jbrnn.distributed.processes import AXIS, Processes
from jbrnn.distributed.reading import Reader
from jbrnn.distributed.sources import Piece, ahead
from jbrnn.runtime import device

T = TypeVar("T")

_QUEUED = 2  # Batches that a device may have waiting, besides those on their way.


class _Total(NamedTuple):
    """Kahan's sum. In float32, thousands of batches would otherwise cost three digits."""

    value: Any
    excess: Any

    def joined(self, join: str, term: Array) -> "_Total":
        if join == "max":
            return self._replace(value=jnp.maximum(self.value, term))
        value = self.value + (term - self.excess)
        return _Total(value, (value - self.value) - (term - self.excess))


class Batches:
    """A host's batches are dealt round its devices."""

    def __init__(self, processes: Processes, reader: Reader) -> None:
        self.processes, self.reader = processes, reader
        most, longest = min(processes.ask(self._most_rows)), max(reader.lengths)
        self.size = -(-longest // -(-longest // most))  # Equal batches need the least padding.
        self.counts = [-(-length // self.size) for length in reader.lengths]
        self._ones = {
            each: jax.device_put(np.ones(self.size, reader.dtype), each) for each in processes.local
        }

    def columns(self, reader: Reader) -> dict[str, Any]:
        pinned = self.processes.attempt(self._pinned) if reader.source.pin else {}
        return {
            name: Column(
                jax.ShapeDtypeStruct((self.size, *row), reader.dtype_of(name)),
                pinned.get(name, name),
            )
            for name, row in reader.shapes.items()
        }

    def call(self, function: Callable[..., T], *arguments: Any, **static: Any) -> T:
        """`function` with the batches as the shards of an axis."""
        leaves, structure = jax.tree.flatten(arguments, is_leaf=by_batch)
        program, returned = _traced(
            (function, tuple(static.items())),
            structure,
            tuple(map(type_of, leaves)),
            sum(self.counts),
            context=(jax.enable_x64.value, device.on_cpu()),
        )
        return jax.tree.unflatten(returned, interpreter.run(program, leaves, self))

    def whole(self, tree: T) -> T:
        return jax.tree.map(
            lambda a: a if by_batch(a) else jax.device_put(a), tree, is_leaf=by_batch
        )

    def own_rows(self, values: Any, length: int) -> Any:
        """This host's rows of a result that has one for each. They stay on the host."""
        rows = np.zeros(self.counts[self.processes.rank] * self.size, type_of(values).dtype)

        def fill() -> None:
            for part, found in zip(rows.reshape(-1, self.size), self._each(values), strict=True):
                part[:] = found

        self.processes.attempt(fill)
        return rows[:length]

    def fold(self, joins: tuple[str, ...], values: list[Any]) -> list[Array]:
        neutral = [
            np.full(a.shape, 0 if join == "sum" else -np.inf, a.dtype)
            for join, a in zip(joins, map(type_of, values), strict=True)
        ]

        first = [_Total(a, np.zeros_like(a)) for a in neutral]

        def on_this_host() -> list[Any]:
            totals = {each: jax.device_put(first, each) for each in self.processes.local}
            queued: collections.deque[list[_Total]] = collections.deque()
            for each, batch in self._sent(values):
                totals[each] = _joined(joins, totals[each], batch)
                queued.append(totals[each])
                if len(queued) > _QUEUED * len(totals):
                    jax.block_until_ready(queued.popleft())
            return [[total.value for total in own] for own in totals.values()]

        by_device = self.processes.attempt(on_this_host)
        if len(self.processes.devices) == 1:
            return by_device[0]
        own = _reduced(joins, [np.stack(a) for a in zip(*jax.device_get(by_device), strict=True)])
        return jax.device_put(_reduced(joins, self.processes.stacked(own)), self.processes.local[0])

    def store(self, value: Deferred) -> Column:
        return Column(value.aval, self.processes.attempt(lambda: list(self._each(value))))

    def _each(self, value: Any) -> Iterator[np.ndarray]:
        return (jax.device_get(_forced(batch)) for _, batch in self._sent(value))

    def _sent(self, values: T) -> Iterator[tuple[jax.Device, T]]:
        """The values for each batch, on a device. Only the columns that they use are sent."""
        leaves, structure = jax.tree.flatten(values)
        columns = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Column)))
        local, before = self.processes.local, sum(self.counts[: self.processes.rank])
        common = {
            each: jax.device_put([None if by_batch(leaf) else leaf for leaf in leaves], each)
            for each in local
        }

        def send(item: tuple[int, list[Piece]]) -> tuple[jax.Device, T]:
            (index, batch), each = item, local[item[0] % len(local)]

            def read(column: Column) -> Any:
                if column is POSITION:
                    return np.array(before + index, np.int32)
                if column.source == "weights" and self._unweighted(batch):
                    return self._ones[each]
                if isinstance(column.source, str):
                    return self.reader.column(column.source, batch, self.size)
                return column.source[index]

            arrays = jax.device_put([*map(read, columns)], _memory(each, "device"))
            sent = dict(zip(columns, jax.block_until_ready(arrays), strict=True))
            own = (sent[a] if b is None else b for a, b in zip(leaves, common[each], strict=True))
            return each, jax.tree.unflatten(structure, own)

        if self.reader.source.pin:
            return ahead(send, ((index, []) for index in range(self.counts[self.processes.rank])))
        return ahead(send, enumerate(self.reader.source.batches(self.size)))

    def _unweighted(self, batch: list[Piece]) -> bool:
        return sum(piece.length for piece in batch if piece.weights is None) == self.size

    def _pinned(self) -> dict[str, list[Any]]:
        reader, local = self.reader, self.processes.local
        needed, room = reader.lengths[self.processes.rank] * reader.row_bytes, device.host_memory()
        if room is not None and needed > 0.8 * room:
            raise ValueError(
                f"The rows take {needed / 1e9:,.1f} GB, and the host has {room / 1e9:,.1f} GB of "
                "memory. Leave out pin."
            )

        def pin(item: tuple[int, list[Piece]]) -> dict[str, Array]:
            arrays = {name: reader.column(name, item[1], self.size) for name in reader.shapes}
            memory = _memory(local[item[0] % len(local)], "pinned_host")
            return jax.block_until_ready(jax.device_put(arrays, memory, may_alias=False))

        batches = list(ahead(pin, enumerate(reader.source.batches(self.size))))
        return {name: [batch[name] for batch in batches] for name in reader.shapes}

    def _most_rows(self) -> int:
        """Enough to hide a batch's overhead, and a small share of any memory.

        On a CPU, malloc keeps some tens of batches' worth in its threads' pools.
        """
        row = self.reader.row_bytes
        wanted = max(256, (2**22 if device.on_cpu() else 2**26) // row)
        room = (device.memory() or 2**40) // (128 * row)
        return self.reader.source.batch or max(1, min(wanted, room))


def _memory(each: jax.Device, kind: str) -> jax.sharding.Sharding:
    return jax.sharding.make_single_device_sharding(each, memory_kind=kind)


@functools.lru_cache(maxsize=32)
def _traced(
    call: Any, structure: Any, types: tuple[Any, ...], shards: int, context: Any
) -> tuple[Any, Any]:
    """`context` is what else a trace depends on."""
    function, static = call
    arguments, axis = jax.tree.unflatten(structure, types), (AXIS, shards)
    program, results = jaxprs.trace(
        functools.partial(function, **dict(static)), *arguments, axis=axis
    )
    return program, jax.tree.structure(results)


@functools.partial(jax.jit, static_argnums=0)
def _joined(joins: tuple[str, ...], totals: list[_Total], values: list[Any]) -> list[_Total]:
    return list(map(_Total.joined, totals, joins, map(interpreter.force, values)))


def _reduced(joins: tuple[str, ...], stacks: list[np.ndarray]) -> list[np.ndarray]:
    pairs = zip(joins, stacks, strict=True)
    return [np.asarray(a.sum(0, a.dtype) if join == "sum" else a.max(0)) for join, a in pairs]


_forced = jax.jit(interpreter.force)
