"""Turns batches of checked rows into arrays of one size and dtype."""

import dataclasses
import math

import numpy as np

from jbrnn.core import checks, labels
from jbrnn.core.layout import Layout
from jbrnn.distributed.sources import Batch, Piece, Source
from jbrnn.distributed.threads import map_ahead

_BYTES_HASHED_AT_ONCE = 2**21
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # It is odd, so a product with it loses no bits.


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads this host's rows. A *column* is one of their arrays: "x", "y" or "weights".

    Attributes:
        lengths: Each host's number of rows.
        layout: The names of x's and y's own columns, and any classes.
        shapes: The shape of one row, by column. Clusters have no "y".
        dtype: The dtype of the fit.
        x_dtype: The dtype of x, if it may be a narrower one.
    """

    source: Source
    lengths: list[int]
    layout: Layout
    shapes: dict[str, tuple[int, ...]]
    dtype: np.dtype
    x_dtype: np.dtype | None = None

    def dtype_of(self, name: str) -> np.dtype:
        if name == "x" and self.x_dtype is not None:
            return self.x_dtype
        return self.dtype

    @property
    def row_bytes(self) -> int:
        """The size of one row, in all columns together."""
        shapes = self.shapes.items()
        return sum(math.prod(shape) * self.dtype_of(name).itemsize for name, shape in shapes)

    def columns(self, batch: Batch, size: int) -> dict[str, np.ndarray]:
        """Returns all columns of a batch by name, each as `column` does."""
        return {name: self.column(name, batch, size) for name in self.shapes}

    def column(self, name: str, batch: Batch, size: int) -> np.ndarray:
        """Returns one column of a batch, padded with zeros to `size` rows.

        The padding thus has the weight 0. Nothing is copied if the source's own memory will do.
        """
        row_shape = self.shapes[name]
        dtype = self.dtype_of(name)
        parts = [self._numbers(name, piece).reshape(-1, *row_shape) for piece in batch]
        missing = size - sum(len(part) for part in parts)
        if missing:
            parts.append(np.zeros((missing, *row_shape), dtype))
        with np.errstate(over="ignore"):  # Rows of weight 0 may hold anything.
            if len(parts) == 1:
                return np.ascontiguousarray(parts[0], dtype)
            return np.concatenate(parts, dtype=dtype, casting="unsafe")

    def checksum(self) -> int:
        """Returns the sum of a hash of each of this host's rows that has a positive weight.

        Modulo 2^64, the hosts' checksums add up to that of the table, however it is split.
        """

        def of_batch(batch: Batch) -> int:
            length = sum(piece.length for piece in batch)
            return _checksum(**self.columns(batch, length))

        size = max(1, _BYTES_HASHED_AT_ONCE // self.row_bytes)
        return sum(map_ahead(of_batch, self.source.batches(size)))

    def _numbers(self, name: str, piece: Piece) -> np.ndarray:
        if name == "weights" and piece.weights is None:
            return np.ones(piece.length, self.dtype)
        if name == "y" and self.layout.classes is not None:
            return self.layout.classes.codes(*labels.cells_of(piece.y))
        data = getattr(piece.with_columns_of(self.layout), name)
        return np.asarray(checks.as_numbers(name, data))


def _checksum(x: np.ndarray, weights: np.ndarray, y: np.ndarray | None = None) -> int:
    """Returns the sum of these rows' hashes. Checkpoints hold it, so it must never change."""
    is_counted = weights > 0
    present = [array for array in (x, y, weights) if array is not None]
    values = np.column_stack([array[is_counted].astype(np.float64) for array in present])
    positions = np.arange(1, values.shape[1] + 1, dtype=np.uint64)
    cell_hashes = _hashed(values.view(np.uint64) + positions[None])
    row_hashes = _hashed(cell_hashes.sum(axis=1))
    return int(row_hashes.sum())


def _hashed(bits: np.ndarray) -> np.ndarray:
    for shift in (32, 29, 32):
        bits = (bits ^ (bits >> np.uint64(shift))) * _MULTIPLIER
    return bits
