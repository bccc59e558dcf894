"""Checked rows as arrays of one size and dtype, filled up with rows of weight 0."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from jbrnn.core import checks, labels
from jbrnn.core.layout import Layout
from jbrnn.distributed import inspection
from jbrnn.distributed.sources import Piece, Source, ahead


@dataclasses.dataclass(frozen=True)
class Reader:
    source: Source
    lengths: list[int]  # Each host's number of rows.
    layout: Layout
    shapes: dict[str, tuple[int, ...]]  # Of one row of x, the weights and any y.
    dtype: np.dtype
    x_dtype: np.dtype | None = None  # If x keeps a narrower one.

    def dtype_of(self, name: str) -> np.dtype:
        return self.x_dtype if name == "x" and self.x_dtype is not None else self.dtype

    @property
    def row_bytes(self) -> int:
        return sum(
            int(np.prod(row)) * self.dtype_of(name).itemsize for name, row in self.shapes.items()
        )

    def column(self, name: str, batch: list[Piece], size: int) -> np.ndarray:
        """One of a batch's arrays. It is the source's own memory wherever that will do."""
        shape, dtype = self.shapes[name], self.dtype_of(name)
        parts = [self._numbers(name, piece).reshape(-1, *shape) for piece in batch]
        if missing := size - sum(map(len, parts)):
            parts.append(np.zeros((missing, *shape), dtype))
        with np.errstate(over="ignore"):  # Rows of weight 0 may hold anything.
            if len(parts) == 1:
                return np.ascontiguousarray(parts[0], dtype)
            return np.concatenate(parts, dtype=dtype, casting="unsafe")

    def checksum(self) -> int:
        """Of this host's rows. Those of several hosts add up to that of the whole table."""
        size = max(1, 2**21 // self.row_bytes)

        def of(batch: list[Piece]) -> int:
            length = sum(piece.length for piece in batch)
            return checksum(**{name: self.column(name, batch, length) for name in self.shapes})

        return sum(ahead(of, self.source.batches(size)))

    def blocks(self, size: int, count: int) -> Iterator[list[Piece]]:
        """The batches, and then empty ones up to `count`."""
        batches = self.source.batches(size)
        yield from (next(batches, []) for _ in range(count))
        next(batches, None)  # So that the source sees its end.

    def _numbers(self, name: str, piece: Piece) -> np.ndarray:
        if name == "weights" and piece.weights is None:
            return np.ones(piece.length, self.dtype)
        if name == "y" and self.layout.classes is not None:
            return self.layout.classes.codes(*labels.cells_of(piece.y))
        return np.asarray(
            checks.as_numbers(name, getattr(inspection.in_order(piece, self.layout), name))
        )


def checksum(x: np.ndarray, weights: np.ndarray, y: np.ndarray | None = None) -> int:
    """Adds up a hash of each row that counts, so it does not depend on how they are split."""
    columns = [a[weights > 0].astype(np.float64) for a in (x, y, weights) if a is not None]
    bits = np.column_stack(columns).view(np.uint64)
    salts = np.arange(1, bits.shape[1] + 1, dtype=np.uint64)[None]
    return int(_mixed(_mixed(bits + salts).sum(axis=1)).sum())


def _mixed(bits: np.ndarray) -> np.ndarray:
    odd = np.uint64(0x9E3779B97F4A7C15)
    return functools.reduce(
        lambda a, shift: (a ^ (a >> np.uint64(shift))) * odd, (32, 29, 32), bits
    )
