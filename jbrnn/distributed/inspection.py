"""Checks rows that are never all in one place.

One reading checks each piece, and keeps its extremes and its classes. A few rows made of those then
stand in for the table in a fit's own checks, so that its rules and messages are the same.
"""

import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jbrnn.core import checks, labels
from jbrnn.core.checks import Data, Named
from jbrnn.core.layout import Layout
from jbrnn.distributed.processes import Processes
from jbrnn.distributed.sources import Piece, Source, ahead

_VALUES = 2**20  # How many to check at once.

Check: TypeAlias = Callable[[Data, Data | None], None]  # A method's own, of some x and weights.


class _Column(NamedTuple):
    """What is kept of x or of y."""

    form: list[Any]  # A row's shape, and the columns' names or the declared classes.
    dtype: str
    values: list[Any]  # The least and the greatest of each column, or else the classes.
    others: list[Any]  # Classes of rows that do not count.


class _Summary(NamedTuple):
    length: int
    weight: float
    columns: list[_Column]


def inspect(
    source: Source,
    processes: Processes,
    layout: Layout | None,
    has_classes: bool,
    check: Check | None = None,
) -> tuple[list[int], Piece]:
    """Each host's number of rows, and rows that stand in for all.

    `layout` is what is known beforehand, and `has_classes` says that y holds classes.
    """
    hosts = processes.ask(lambda: _read(source, layout, has_classes, check))
    found = [
        _Summary(n, w, [_Column(*c) for c in columns]) for n, w, columns in filter(None, hosts)
    ]
    if not found:
        raise ValueError("x has no rows.")
    whole = functools.reduce(functools.partial(_joined, has_classes=has_classes), found)
    return [host[0] if host else 0 for host in hosts], _sample(whole, has_classes)


def named(layout: Layout, piece: Piece) -> Layout:
    """Where the layout has no names, the piece's, so that later pieces are matched to it."""
    columns, outputs = (
        layout.columns or checks.column_names(piece.x),
        layout.outputs or checks.column_names(piece.y),
    )
    return dataclasses.replace(layout, columns=columns, outputs=outputs)


def in_order(piece: Piece, layout: Layout) -> Piece:
    """With any named columns as the layout has them."""
    names = layout.columns or checks.column_names(piece.x) or ()
    x = checks.in_order("x", piece.x, layout.columns, len(names))
    return piece._replace(x=x, y=layout.in_order(piece.y))


def _read(
    source: Source, layout: Layout | None, has_classes: bool, check: Check | None
) -> _Summary | None:
    pieces = (piece for piece in source.pieces() if piece.length)
    if (first := next(pieces, None)) is None:
        return None
    layout = named(layout or Layout(), first)
    size = max(1, _VALUES // max(1, np.size(first.cut(0, 1).x)))

    def parts() -> Iterator[tuple[int, Piece]]:
        before = 0
        for piece in itertools.chain([first], pieces):
            for start in range(0, piece.length, size):
                yield before + start, piece.cut(start, start + size)
            before += piece.length

    def summary(part: tuple[int, Piece]) -> _Summary:
        try:
            found = _summary(piece := in_order(part[1], layout), layout, has_classes)
            if check:
                check(piece.x, piece.weights)
            return found
        except ValueError as error:
            where = f"Counting from row {part[0]}: " if part[0] else ""
            raise ValueError(f"{where}{error}") from None

    return functools.reduce(
        functools.partial(_joined, has_classes=has_classes), ahead(summary, parts())
    )


def _summary(piece: Piece, layout: Layout, has_classes: bool) -> _Summary:
    numeric = None if has_classes else piece.y
    x, y, weights = checks.part(piece.x, numeric, piece.weights)
    counted = np.ones(len(x), bool) if weights is None else weights > 0
    columns = [_numbers(x, checks.column_names(piece.x), counted)]
    if y is not None:
        columns.append(_numbers(y, checks.column_names(piece.y), counted))
    if has_classes:
        columns.append(_classes(piece.y, counted, layout.classes))
    return _Summary(len(x), float(len(x) if weights is None else weights.sum(dtype=float)), columns)


def _numbers(values: np.ndarray, names: checks.Names, counted: np.ndarray) -> _Column:
    own = values if counted.all() else values[counted]
    ends = [own.min(axis=0).tolist(), own.max(axis=0).tolist()] if len(own) else []
    return _Column([list(values.shape[1:]), names and list(names)], values.dtype.name, ends, [])


def _classes(y: Data, counted: np.ndarray, known: labels.Labels | None) -> _Column:
    cells, missing = (a.ravel() for a in labels.cells_of(y))
    if (missing & counted).any():
        raise ValueError(
            f"y has no class at row {(missing & counted).argmax()}. {checks.LEAVE_OUT}"
        )
    if known is not None and counted.any():
        known.encode(y, counted)
    dtype = labels.dtype_of(y)
    declared = None
    if hasattr(dtype, "categories"):
        declared = [list(labels.Labels.of(dtype.categories).values), bool(dtype.ordered)]
    values, others = (_few(cells[rows].tolist()) for rows in (counted, ~counted & ~missing))
    return _Column([list(np.shape(y)[1:]), declared], "object", values, others)


def _few(classes: list[Any]) -> list[Any]:
    """The distinct ones, or enough of them to be too many."""
    return list(dict.fromkeys(classes))[: labels.MOST_CLASSES + 1]


def _joined(first: _Summary, second: _Summary, has_classes: bool) -> _Summary:
    columns = []
    for name, a, b in zip("xy", first.columns, second.columns, strict=False):
        if a.form != b.form:
            raise ValueError(
                f"Every batch and process must have the same columns in {name}, and processes must "
                f"have them in one order. One has {_described(a)}, and another {_described(b)}."
            )
        dtype, values = np.result_type(a.dtype, b.dtype), a.values + b.values
        if has_classes and name == "y":
            values = _few(values)
        elif values:
            values = [end(np.array(values, dtype), axis=0).tolist() for end in (np.min, np.max)]
        columns.append(_Column(a.form, dtype.name, values, _few(a.others + b.others)))
    return _Summary(first.length + second.length, first.weight + second.weight, columns)


def _described(column: _Column) -> str:
    shape, names = column.form
    return f"rows of shape {tuple(shape)}" + (f" with {str(names)[:200]}" if names else "")


def _sample(summary: _Summary, has_classes: bool) -> Piece:
    x, y = [*summary.columns, None][:2]
    assert x is not None
    counted, spare = (max(2, len(y.values)), len(y.others)) if y and has_classes else (2, 0)
    weights = np.repeat([summary.weight / counted, 0], [counted, spare])

    def numbers(column: _Column) -> Data:
        (shape, names), values = column.form, np.array(column.values, column.dtype)
        values = np.resize(values, (counted + spare, *shape))
        return Named(values, tuple(names)) if names else values

    if y is None or not has_classes:
        return Piece(numbers(x), y and numbers(y), weights)
    present = np.resize(np.array(y.values, object), counted)
    cells = np.array([*present, *y.others], object).reshape(-1, *y.form[0])
    return Piece(numbers(x), _Categorical(cells, *y.form[1]) if y.form[1] else cells, weights)


class _Categorical:
    """As much of a pandas categorical as the checks look at."""

    def __init__(self, cells: np.ndarray, categories: list[Any], ordered: bool) -> None:
        self.cells = cells
        self.dtype = types.SimpleNamespace(categories=categories, ordered=ordered)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.cells, dtype, copy=copy)

    def isna(self) -> np.ndarray:
        return np.zeros(self.cells.shape, bool)
