"""Where a host's rows come from, and how they are cut into batches of one size.

A *piece* is some consecutive rows in whatever form the user gave them, such as arrays or frames.
A *batch* is a list of pieces that go to a device together. `reader.py` turns it into arrays.
"""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn, TypeAlias

import jax
import numpy as np

from jbrnn.core import checks
from jbrnn.core.checks import Data, Named
from jbrnn.core.layout import Layout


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
        self._batch: int | None = None
        if batch is not None:
            self._batch = checks.whole_number("batch", batch)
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
        """Returns a stream of batches of any sizes, which must be the same at every reading.

        Args:
            batches: Something to iterate over many times, or a function that starts an iteration.
                A batch is a tuple (x, y) or (x, y, weights); for clusters, x or (x, None, weights).
        """
        if not _can_be_read_again(batches):
            raise ValueError(
                "A stream is read many times. Pass a list, or a function that starts the batches "
                f"again (such as the generator's own), not a {type(batches).__name__}."
            )
        stream = cls(None, batch=batch, pin=pin)
        stream._source = batches
        return stream


class Piece(NamedTuple):
    """Some consecutive rows, in whatever form they came."""

    x: Data
    y: Data | None
    weights: Data | None

    @property
    def length(self) -> int:
        return _length("x", self.x)

    def map(self, function: Callable[[Data], Data]) -> "Piece":
        """Returns the piece with a function applied to each array that it has."""
        present = {name: data for name, data in self._asdict().items() if data is not None}
        return self._replace(**{name: function(data) for name, data in present.items()})

    def checked(self) -> "Piece":
        """Returns the piece on the host, or raises if its arrays' lengths differ.

        Once the arrays were sliced, that mistake would be hidden.
        """
        lengths = {"x": self.length}
        for name, data in (("y", self.y), ("weights", self.weights)):
            if data is not None:
                lengths[name] = _length(name, data)
        if len(set(lengths.values())) > 1:
            text = " and ".join(f"{name} has {length:,}" for name, length in lengths.items())
            raise ValueError(f"The arrays must have the same number of rows: {text}.")
        return self.map(_on_host)

    def cut(self, start: int, end: int) -> "Piece":
        """Returns the rows from `start` up to `end`."""

        def rows_of(data: Data) -> Data:
            if isinstance(data, Named):
                return Named(data.values[start:end], data.columns)
            if hasattr(data, "iloc"):
                return data.iloc[start:end]
            return data[start:end]

        return self.map(rows_of)

    def with_columns_of(self, layout: Layout) -> "Piece":
        """Returns the piece with any named columns in the layout's order."""
        names = layout.columns or checks.column_names(self.x) or ()
        x = checks.in_order("x", self.x, layout.columns, len(names))
        return self._replace(x=x, y=layout.in_order(self.y))

    def naming(self, layout: Layout) -> Layout:
        """Returns the layout with this piece's names of columns, wherever it has none."""
        return dataclasses.replace(
            layout,
            columns=layout.columns or checks.column_names(self.x),
            outputs=layout.outputs or checks.column_names(self.y),
        )


Batch: TypeAlias = list[Piece]


class _Reading(NamedTuple):
    """What is noted of one reading of a user's batches, to notice if the next one differs."""

    first_row: str
    length: int


class Source:
    """This host's rows, which can be read any number of times.

    Args:
        rows: The arguments of a fit. Their x may be a `Stream`.
        has_targets: Whether the method needs a y, or refuses one.

    Attributes:
        batch, pin: Those arguments of the `Stream`, if there is one.
    """

    def __init__(self, rows: Piece, *, has_targets: bool) -> None:
        self.is_stream = isinstance(rows.x, Stream)
        self.batch: int | None = None
        self.pin = False
        self._has_targets = has_targets
        self._rows: Any = rows  # A piece, or the user's batches.
        self._first_reading: _Reading | None = None
        if isinstance(rows.x, Stream):
            if rows.y is not None or rows.weights is not None:
                raise ValueError(
                    "A Stream holds its own y and weights. Pass them to Stream instead."
                )
            self.batch = rows.x._batch
            self.pin = rows.x._pin
            self._rows = rows.x._source
        if isinstance(self._rows, Piece):
            if has_targets and self._rows.y is None:
                raise ValueError(
                    "A network needs y: pass x and y, Stream(x, y) or Stream.of(batches)."
                )
            if not has_targets and self._rows.y is not None:
                raise ValueError("Clusters have no y. For weights, pass Stream(x, weights=...).")
            self._rows = self._rows.checked()

    def pieces(self) -> Iterator[Piece]:
        """Yields the rows in the pieces that the user gave them in."""
        if isinstance(self._rows, Piece):
            yield self._rows
        else:
            yield from self._read_users_batches()

    def batches(self, size: int) -> Iterator[Batch]:
        """Yields batches of `size` rows each, and then one of any rows that are left."""
        batch: Batch = []
        missing = size
        for piece in self.pieces():
            start = 0
            while start < piece.length:
                end = min(start + missing, piece.length)
                batch.append(piece.cut(start, end))
                missing -= end - start
                start = end
                if missing == 0:
                    yield batch
                    batch = []
                    missing = size
        if batch:
            yield batch

    def _read_users_batches(self) -> Iterator[Piece]:
        """Yields them as pieces, and raises if their first row or their length has changed."""
        items = self._rows
        if callable(items):
            items = items()
        expected = self._first_reading
        first_row = ""
        length = 0
        for item in items:
            piece = self._piece_of(item)
            if length == 0 and piece.length > 0:
                first_row = str(np.asarray(piece.cut(0, 1).x).tolist())
            length += piece.length
            if expected is not None and length > 0:
                has_changed = first_row != expected.first_row or length > expected.length
                if has_changed:
                    break
            yield piece
        reading = _Reading(first_row, length)
        if expected is None:
            self._first_reading = reading
        elif reading != expected:
            raise ValueError(
                "The stream's rows have changed since it was first read. It must give the same "
                "rows in the same order every time: start it afresh, and without shuffling."
            )

    def _piece_of(self, item: Any) -> Piece:
        """Checks one of the user's batches, and returns a copy of it.

        The user may fill the same arrays again while this batch waits for its turn.
        """
        parts = [item]
        if isinstance(item, tuple | list):
            parts = list(item)
        has_y = len(parts) > 1 and parts[1] is not None
        if len(parts) > 3 or isinstance(item, Mapping) or has_y != self._has_targets:
            if self._has_targets:
                wanted = "(x, y) or (x, y, weights)"
            else:
                wanted = "x or (x, None, weights)"
            given = ", ".join(type(part).__name__ for part in parts[:4])
            raise ValueError(f"Each batch must be {wanted}, not ({given}).")
        absent = [None] * (3 - len(parts))
        return Piece(*parts, *absent).checked().map(_copied)


def _can_be_read_again(batches: Any) -> bool:
    if isinstance(batches, Iterator):
        return False
    if callable(batches):
        return True
    return isinstance(batches, Iterable) and not isinstance(batches, str | np.ndarray)


def _on_host(data: Data) -> Data:
    if isinstance(data, jax.Array):
        return np.asarray(data)
    return data


def _copied(data: Data) -> Data:
    if hasattr(data, "copy"):
        return data.copy()
    return data


def _length(name: str, data: Data) -> int:
    """Returns an array's number of rows, or raises for what this host cannot slice."""
    if isinstance(data, jax.core.Tracer) or not getattr(data, "is_fully_addressable", True):
        raise ValueError(
            "jbrnn.distributed reads and places this host's rows itself. Under jit, or for an "
            "array that spans hosts, call jbrnn.fit or xcm.fit in shard_map, with axis_name."
        )
    if isinstance(data, str | os.PathLike):
        raise ValueError(f'{name} is a path. Open it first, as with np.load(path, mmap_mode="r").')
    if hasattr(data, "toarray"):
        checks.as_numbers(name, data)  # It refuses a sparse matrix, with advice.
    try:
        return len(data)
    except TypeError:
        raise ValueError(
            f"{name} must be an array of rows, not a {type(data).__name__}. For batches, pass "
            "Stream.of(batches)."
        ) from None
