"""Where rows come from, and how they are cut into batches of one size."""

import collections
import concurrent.futures
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax
import numpy as np

from jbrnn.core import checks
from jbrnn.core.checks import Data, Named

T = TypeVar("T")
U = TypeVar("U")

THREADS = min(16, os.cpu_count() or 1)


class Stream:
    """Rows that stay where they are, and are read again for every sum over them.

    Args:
        x, y, weights: As in a fit, but anything that has a length and can be sliced by rows: a
            memory-mapped array, say, or an HDF5 dataset. Clusters have no y.
        batch: The most rows to send to a device at once. The default is 64 MB, or 4 on a CPU.
        pin: Reads the rows once into the host's pinned memory, from which a GPU fetches them
            fastest. For a table that fits the host's memory but not the GPU's.
    """

    def __init__(
        self,
        x: Data,
        y: Data | None = None,
        *,
        weights: Data | None = None,
        batch: int | None = None,
        pin: bool = False,
    ) -> None:
        self._source: Any = Piece(x, y, weights)
        self._batch = None if batch is None else checks.whole_number("batch", batch)
        checks.switch("pin", pin)
        self._pin = bool(pin)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("A Stream is no array. Pass it to jbrnn.distributed.fit or cluster.")

    @classmethod
    def of(
        cls,
        batches: Iterable[Any] | Callable[[], Iterable[Any]],
        *,
        batch: int | None = None,
        pin: bool = False,
    ) -> "Stream":
        """The rows of batches of any sizes, which must be the same each time that they are read.

        Args:
            batches: Something to iterate over many times, or a function that starts an iteration.
                A batch is a tuple (x, y) or (x, y, weights); for clusters, x or (x, None, weights).
        """
        if isinstance(batches, Iterator) or not (callable(batches) or _iterable(batches)):
            raise ValueError(
                "A stream is read many times. Pass a list, or a function that starts the batches "
                f"again (such as the generator's own), not a {type(batches).__name__}."
            )
        stream = cls(None, batch=batch, pin=pin)
        stream._source = batches
        return stream


class Piece(NamedTuple):
    """Some rows, in whatever form they came."""

    x: Data
    y: Data | None
    weights: Data | None

    def map(self, function: Callable[[Data], Data]) -> "Piece":
        return Piece(*(None if a is None else function(a) for a in self))

    def checked(self) -> "Piece":
        """Slices of arrays of unequal lengths would hide the mistake."""
        lengths = {n: _length(n, a) for n, a in self._asdict().items() if a is not None or n == "x"}
        if len(set(lengths.values())) > 1:
            text = " and ".join(f"{name} has {length:,}" for name, length in lengths.items())
            raise ValueError(f"The arrays must have the same number of rows: {text}.")
        return self.map(lambda a: np.asarray(a) if isinstance(a, jax.Array) else a)

    def cut(self, start: int, end: int) -> "Piece":
        def rows(a: Data) -> Data:
            if isinstance(a, Named):
                return Named(a.values[start:end], a.columns)
            return a.iloc[start:end] if hasattr(a, "iloc") else a[start:end]

        return self.map(rows)

    @property
    def length(self) -> int:
        return _length("x", self.x)


class Source:
    """This host's rows. `targets` says whether they have a y."""

    def __init__(self, x: Data, y: Data | None, weights: Data | None, *, targets: bool) -> None:
        self.streamed, self.targets = isinstance(x, Stream), targets
        if self.streamed and (y is not None or weights is not None):
            raise ValueError("A Stream holds its own y and weights. Pass them to Stream instead.")
        self.batch: int | None = x._batch if self.streamed else None
        self.pin = self.streamed and x._pin
        self._rows = x._source if self.streamed else Piece(x, y, weights)
        self._first: tuple[str, int] | None = None  # The first reading's first row and length.
        if isinstance(self._rows, Piece):
            if targets == (self._rows.y is None):
                raise ValueError(
                    "A network needs y: pass x and y, Stream(x, y) or Stream.of(batches)."
                    if targets
                    else "Clusters have no y. For weights, pass Stream(x, weights=...)."
                )
            self._rows = self._rows.checked()

    def pieces(self) -> Iterator[Piece]:
        if isinstance(self._rows, Piece):
            yield self._rows
            return
        mark, length = "", 0
        for item in self._rows() if callable(self._rows) else self._rows:
            piece = self._unpacked(item)
            if piece.length and not length:
                mark = str(np.asarray(piece.cut(0, 1).x).tolist())
            length += piece.length
            if self._first and length and (mark != self._first[0] or length > self._first[1]):
                break
            yield piece
        self._first = self._first or (mark, length)
        if self._first != (mark, length):
            raise ValueError(
                "The stream's rows have changed since it was first read. It must give the same "
                "rows in the same order every time: start it afresh, and without shuffling."
            )

    def batches(self, size: int) -> Iterator[list[Piece]]:
        """Pieces that add up to `size` rows, or fewer in the last batch."""
        batch, room = [], size
        for piece in self.pieces():
            start = 0
            while start < piece.length:
                end = min(start + room, piece.length)
                batch.append(piece.cut(start, end))
                start, room = end, room - (end - start)
                if not room:
                    yield batch
                    batch, room = [], size
        if batch:
            yield batch

    def _unpacked(self, item: Any) -> Piece:
        parts = [*item] if isinstance(item, tuple | list) else [item]
        if (
            len(parts) > 3
            or isinstance(item, Mapping)
            or self.targets == ([*parts, None, None][1] is None)
        ):
            wanted = "(x, y) or (x, y, weights)" if self.targets else "x or (x, None, weights)"
            given = ", ".join(type(part).__name__ for part in parts[:4])
            raise ValueError(f"Each batch must be {wanted}, not ({given}).")
        # Copied, because a reader may fill the same array again while this one waits its turn.
        piece = Piece(*[*parts, None, None][:3]).checked()
        return piece.map(lambda a: a.copy() if hasattr(a, "copy") else a)


def ahead(work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map` in threads, which stay a few items ahead of the caller."""
    x64 = jax.enable_x64.value  # As a context, it holds in the caller's thread only.

    def in_thread(item: T) -> U:
        with jax.enable_x64(x64):
            return work(item)

    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        waiting: collections.deque[concurrent.futures.Future[U]] = collections.deque()
        for item in items:
            waiting.append(pool.submit(in_thread, item))
            if len(waiting) > 2 * THREADS:  # With fewer, one slow item leaves threads idle.
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def _iterable(batches: Any) -> bool:
    return isinstance(batches, Iterable) and not isinstance(batches, str | np.ndarray)


def _length(name: str, data: Data) -> int:
    if isinstance(data, jax.core.Tracer) or not getattr(data, "is_fully_addressable", True):
        raise ValueError(
            "jbrnn.distributed reads and places this host's rows itself. Under jit, or for an "
            "array that spans hosts, call jbrnn.fit or xcm.fit in shard_map, with axis_name."
        )
    if isinstance(data, str | os.PathLike):
        raise ValueError(f'{name} is a path. Open it first, as with np.load(path, mmap_mode="r").')
    if hasattr(data, "toarray"):
        checks.as_numbers(name, data)
    try:
        return len(data)
    except TypeError:
        raise ValueError(
            f"{name} must be an array of rows, not a {type(data).__name__}. For batches, pass "
            "Stream.of(batches)."
        ) from None
