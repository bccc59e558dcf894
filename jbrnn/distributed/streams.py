"""The placement of a stream, whose rows stay in their source and visit the devices in batches.

All batches have one size, and the last is padded with rows of weight 0. A host deals its batches
out to its devices in turn. `interpreter.py` runs a program, and asks this module for its passes.
During a pass, threads read and send the next batches while the devices work on earlier ones.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.distributed import interpreter, jaxprs
from jbrnn.distributed.interpreter import POSITION, Column, Deferred, Value, is_by_batch
from jbrnn.distributed.jaxprs import Program, type_of
from jbrnn.distributed.processes import AXIS, Processes
from jbrnn.distributed.reader import Reader
from jbrnn.distributed.sources import Batch
from jbrnn.distributed.threads import map_ahead
from jbrnn.runtime import device

T = TypeVar("T")

_QUEUED = 2  # Batches that a device may have waiting, besides those on their way.
_BATCH_BYTES = 2**26  # Enough to hide a batch's overhead.
_BATCH_BYTES_ON_A_CPU = 2**22  # There, malloc keeps some tens of batches in its threads' pools.
_FEWEST_ROWS = 256  # Of a default batch, if memory allows.
_BATCHES_IN_MEMORY = 128  # A default batch is so small that the device could hold this many.
_MOST_PINNED = 0.8  # Of the host's memory.


class _Total(NamedTuple):
    """A running maximum, or a running sum with Kahan's compensation.

    In float32, a plain sum of thousands of batches would lose three digits.

    Attributes:
        excess: What rounding has added to the sum so far.
    """

    value: Any
    excess: Any

    @classmethod
    def of_nothing(cls, kind: str, like: jax.ShapeDtypeStruct) -> "_Total":
        zeros = np.zeros(like.shape, like.dtype)
        if kind == "max":
            return cls(np.full(like.shape, -np.inf, like.dtype), zeros)
        return cls(zeros, zeros)

    def including(self, kind: str, term: Array) -> "_Total":
        if kind == "max":
            return self._replace(value=jnp.maximum(self.value, term))
        corrected = term - self.excess
        value = self.value + corrected
        return _Total(value, (value - self.value) - corrected)


class Batches:
    """The `Placement` of a stream's rows, and the interpreter's `Passes` over them.

    Attributes:
        size: The number of rows in a batch.
        counts: Each host's number of batches.
    """

    def __init__(self, processes: Processes, reader: Reader) -> None:
        self._processes = processes
        self._reader = reader
        most_rows = min(processes.ask(self._most_rows))
        longest = max(reader.lengths)
        most_batches = math.ceil(longest / most_rows)
        self.size = math.ceil(longest / most_batches)  # Equal batches need the least padding.
        self.counts = [math.ceil(length / self.size) for length in reader.lengths]
        ones = np.ones(self.size, reader.dtype)
        self._unit_weights = {target: jax.device_put(ones, target) for target in processes.local}

    def columns(self) -> dict[str, Any]:
        pinned = {}
        if self._reader.source.pin:
            pinned = self._processes.attempt(self._pin_all_batches)
        columns = {}
        for name, row_shape in self._reader.shapes.items():
            of_batch = jax.ShapeDtypeStruct((self.size, *row_shape), self._reader.dtype_of(name))
            columns[name] = Column(of_batch, pinned.get(name, name))
        return columns

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function of one shard, with the batches as the shards of its axis."""
        leaves, structure = jax.tree.flatten(arguments, is_leaf=is_by_batch)
        types = tuple(type_of(leaf) for leaf in leaves)
        context = (jax.enable_x64.value, device.on_cpu())
        program, result_structure = _traced(function, structure, types, sum(self.counts), context)
        return jax.tree.unflatten(result_structure, interpreter.run(program, leaves, self))

    def fetch(self, results: T) -> T:
        def on_device(value: Value) -> Value:
            if is_by_batch(value):
                return value
            return jax.device_put(value)

        return jax.tree.map(on_device, results, is_leaf=is_by_batch)

    def local_rows(self, values: Value) -> np.ndarray:
        """Returns this host's rows of a result that has a number for each, in the host's memory."""
        by_batch = np.zeros((self._local_count, self.size), type_of(values).dtype)

        def fill() -> None:
            for place, computed in zip(by_batch, self._computed_by_batch(values), strict=True):
                place[:] = computed

        self._processes.attempt(fill)
        return by_batch.ravel()[: self._reader.lengths[self._processes.rank]]

    def reduce(self, kinds: tuple[str, ...], values: list[Value]) -> list[Array]:
        """Returns each value's "sum" or "max" over the batches of all hosts, from a single pass."""
        processes = self._processes
        by_device = processes.attempt(lambda: self._reduce_on_each_device(kinds, values))
        if len(processes.devices) == 1:
            return by_device[0]
        by_value = zip(*jax.device_get(by_device), strict=True)
        of_this_host = _reduce_first_axes(kinds, [np.stack(totals) for totals in by_value])
        of_all_hosts = _reduce_first_axes(kinds, processes.stacked(of_this_host))
        return jax.device_put(of_all_hosts, processes.local[0])

    def store(self, value: Deferred) -> Column:
        """Computes a value for every batch, and keeps the results on the host."""
        by_batch = self._processes.attempt(lambda: list(self._computed_by_batch(value)))
        return Column(value.aval, by_batch)

    @property
    def _local_count(self) -> int:
        return self.counts[self._processes.rank]

    def _device_of(self, index: int) -> jax.Device:
        """Returns the device that takes one of this host's batches."""
        local = self._processes.local
        return local[index % len(local)]

    def _reduce_on_each_device(
        self, kinds: tuple[str, ...], values: list[Value]
    ) -> list[list[Array]]:
        """Returns for each of this host's devices the values' totals over the batches it took."""
        pairs = zip(kinds, values, strict=True)
        empty = [_Total.of_nothing(kind, type_of(value)) for kind, value in pairs]
        totals = {target: jax.device_put(empty, target) for target in self._processes.local}
        queued: collections.deque[list[_Total]] = collections.deque()
        for target, of_batch in self._send_batches(values):
            totals[target] = _including_batch(kinds, totals[target], of_batch)
            queued.append(totals[target])
            if len(queued) > _QUEUED * len(totals):
                jax.block_until_ready(queued.popleft())
        by_device = []
        for of_device in totals.values():
            by_device.append([total.value for total in of_device])
        return by_device

    def _computed_by_batch(self, value: Value) -> Iterator[np.ndarray]:
        for _, of_batch in self._send_batches(value):
            yield jax.device_get(_compute_compiled(of_batch))

    def _send_batches(self, values: T) -> Iterator[tuple[jax.Device, T]]:
        """Yields each batch's device, and the values with that batch's arrays for their columns.

        Only the columns that the values depend on are read and sent.
        """
        leaves, structure = jax.tree.flatten(values)
        columns = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Column)))
        shared = {place: leaf for place, leaf in enumerate(leaves) if not isinstance(leaf, Column)}
        shared_on = {target: jax.device_put(shared, target) for target in self._processes.local}

        def send(numbered: tuple[int, Batch]) -> tuple[jax.Device, T]:
            index, batch = numbered
            target = self._device_of(index)
            arrays = [self._read(column, index, batch) for column in columns]
            arrays = jax.block_until_ready(jax.device_put(arrays, _memory_of(target, "device")))
            by_column = dict(zip(columns, arrays, strict=True))
            filled = []
            for place, leaf in enumerate(leaves):
                if isinstance(leaf, Column):
                    filled.append(by_column[leaf])
                else:
                    filled.append(shared_on[target][place])
            return target, jax.tree.unflatten(structure, filled)

        batches: Iterable[Batch]
        if self._reader.source.pin:  # The columns hold the rows, so the source is not read.
            batches = [[]] * self._local_count
        else:
            batches = self._reader.source.batches(self.size)
        return map_ahead(send, enumerate(batches))

    def _read(self, column: Column, index: int, batch: Batch) -> Any:
        """Returns a column's array for one of this host's batches."""
        if column is POSITION:
            of_earlier_hosts = sum(self.counts[: self._processes.rank])
            return np.array(of_earlier_hosts + index, np.int32)
        if isinstance(column.source, list):
            return column.source[index]
        if column.source == "weights" and self._has_unit_weights(batch):
            return self._unit_weights[self._device_of(index)]
        return self._reader.column(column.source, batch, self.size)

    def _has_unit_weights(self, batch: Batch) -> bool:
        """Returns whether a batch has neither weights nor padding."""
        return sum(piece.length for piece in batch if piece.weights is None) == self.size

    def _pin_all_batches(self) -> dict[str, list[Array]]:
        """Reads the source into pinned memory, and returns each column's arrays by batch."""
        reader = self._reader
        needed = reader.lengths[self._processes.rank] * reader.row_bytes
        available = device.host_memory()
        if available is not None and needed > _MOST_PINNED * available:
            raise ValueError(
                f"The rows take {needed / 1e9:,.1f} GB, and the host has {available / 1e9:,.1f} GB "
                "of memory. Leave out pin."
            )

        def pin(numbered: tuple[int, Batch]) -> dict[str, Array]:
            index, batch = numbered
            memory = _memory_of(self._device_of(index), "pinned_host")
            pinned = jax.device_put(reader.columns(batch, self.size), memory, may_alias=False)
            return jax.block_until_ready(pinned)

        by_column: dict[str, list[Array]] = {name: [] for name in reader.shapes}
        for arrays in map_ahead(pin, enumerate(reader.source.batches(self.size))):
            for name, array in arrays.items():
                by_column[name].append(array)
        return by_column

    def _most_rows(self) -> int:
        """Returns the most rows that a batch may have on this host."""
        if self._reader.source.batch is not None:
            return self._reader.source.batch
        row_bytes = self._reader.row_bytes
        batch_bytes = _BATCH_BYTES
        if device.on_cpu():
            batch_bytes = _BATCH_BYTES_ON_A_CPU
        wanted = max(_FEWEST_ROWS, batch_bytes // row_bytes)
        affordable = (device.memory() or 2**40) // (_BATCHES_IN_MEMORY * row_bytes)
        return max(1, min(wanted, affordable))


def _memory_of(target: jax.Device, kind: str) -> jax.sharding.Sharding:
    return jax.sharding.make_single_device_sharding(target, memory_kind=kind)


@functools.lru_cache(maxsize=32)
def _traced(
    function: Callable[..., Any], structure: Any, types: tuple[Any, ...], shards: int, context: Any
) -> tuple[Program, Any]:
    """Returns a function's program for so many shards, and the structure of its results.

    Args:
        structure, types: The structure of its arguments, and the types of their leaves.
        context: Whatever else the trace depends on. It is only a part of the cache's key.
    """
    arguments = jax.tree.unflatten(structure, types)
    # JAX's own cache of traces knows nothing of the context, so it gets a new function each time.
    uncached = functools.partial(function)
    program, result_types = jaxprs.trace(uncached, *arguments, axis=(AXIS, shards))
    return program, jax.tree.structure(result_types)


@functools.partial(jax.jit, static_argnums=0)
def _including_batch(
    kinds: tuple[str, ...], totals: list[_Total], values: list[Value]
) -> list[_Total]:
    """Computes some values for one batch, and returns the totals with them included."""
    triples = zip(kinds, totals, values, strict=True)
    return [total.including(kind, interpreter.compute(value)) for kind, total, value in triples]


def _reduce_first_axes(kinds: tuple[str, ...], stacks: list[np.ndarray]) -> list[np.ndarray]:
    reduced = []
    for kind, stack in zip(kinds, stacks, strict=True):
        if kind == "sum":
            reduced.append(np.asarray(stack.sum(axis=0, dtype=stack.dtype)))
        else:
            reduced.append(np.asarray(stack.max(axis=0)))
    return reduced


_compute_compiled = jax.jit(interpreter.compute)
