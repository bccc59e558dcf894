"""Checks rows that are never all in one place.

One reading checks the rows piece by piece, and keeps a *summary* of each piece: its extremes and
its classes. The summaries of all pieces and hosts are merged, and a few *representative rows* are
made of the result. Those take the table's place in a fit's own checks, so that the rules and the
messages are the same as for one array. A row *counts* if its weight is positive.

Summaries travel between hosts as JSON, so they hold only lists and plain values.
"""

import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jbrnn.core import checks, labels
from jbrnn.core.checks import Data, Named
from jbrnn.core.layout import Layout
from jbrnn.distributed.processes import Processes
from jbrnn.distributed.sources import Piece, Source
from jbrnn.distributed.threads import map_ahead

_VALUES_AT_ONCE = 2**20

Check: TypeAlias = Callable[[Data, Data | None], None]  # A method's own, of some x and weights.


class Expectations(NamedTuple):
    """What a fit's settings say of its rows, before any of them is read.

    Attributes:
        layout: Any names of columns and any classes that are already known.
        has_classes: Whether y holds classes.
        check: Any further check that the method makes of each piece.
    """

    layout: Layout = Layout()
    has_classes: bool = False
    check: Check | None = None


class _Numbers(NamedTuple):
    """The summary of an array of numbers.

    Attributes:
        names: The names of its columns, if it has any.
        extremes: The least and the greatest value of each column, or nothing if no row counts.
    """

    row_shape: list[int]
    names: list[str] | None
    dtype: str
    extremes: list[Any]

    @classmethod
    def of(cls, values: np.ndarray, given: Data, is_counted: np.ndarray) -> "_Numbers":
        """Summarizes the values that were made of what the user has given."""
        names = checks.column_names(given)
        counted = values
        if not is_counted.all():
            counted = values[is_counted]
        row_shape = list(values.shape[1:])
        return cls(row_shape, list(names or ()) or None, values.dtype.name, _extremes(counted))

    def merged(self, other: Any, name: str) -> "_Numbers":
        _require_same_columns(name, (self.row_shape, self.names), (other.row_shape, other.names))
        dtype = np.result_type(self.dtype, other.dtype)
        extremes = _extremes(np.array(self.extremes + other.extremes, dtype))
        return self._replace(dtype=dtype.name, extremes=extremes)

    def rows(self, count: int) -> Data:
        """Returns so many rows, which take the least and the greatest values in turn."""
        values = np.resize(np.array(self.extremes, self.dtype), (count, *self.row_shape))
        if self.names:
            return Named(values, tuple(self.names))
        return values


class _Classes(NamedTuple):
    """The summary of a y of classes.

    Attributes:
        declared: For a pandas categorical, its categories and whether they are ordered.
        counted, uncounted: The distinct classes of the rows that count, and of the others.
    """

    row_shape: list[int]
    declared: list[Any] | None
    counted: list[Any]
    uncounted: list[Any]

    @classmethod
    def of(cls, y: Data, is_counted: np.ndarray, known: labels.Labels | None) -> "_Classes":
        """Checks that each row that counts has a class, and one of the known ones if any are."""
        cells, is_missing = labels.cells_of(y)
        cells = cells.ravel()
        is_missing = is_missing.ravel()
        is_wrong = is_missing & is_counted
        if is_wrong.any():
            raise ValueError(f"y has no class at row {is_wrong.argmax()}. {checks.LEAVE_OUT}")
        if known is not None and is_counted.any():
            known.encode(y, is_counted)
        dtype = labels.dtype_of(y)
        declared = None
        if hasattr(dtype, "categories"):
            declared = [list(labels.Labels.of(dtype.categories).values), bool(dtype.ordered)]
        counted = _distinct(cells[is_counted].tolist())
        uncounted = _distinct(cells[~is_counted & ~is_missing].tolist())
        return cls(list(np.shape(y)[1:]), declared, counted, uncounted)

    def merged(self, other: Any, name: str) -> "_Classes":
        _require_same_columns(
            name, (self.row_shape, self.declared), (other.row_shape, other.declared)
        )
        return self._replace(
            counted=_distinct(self.counted + other.counted),
            uncounted=_distinct(self.uncounted + other.uncounted),
        )

    def rows(self, counted_rows: int) -> Data:
        """Returns so many rows of the classes that count, and then one for each of the others."""
        counted = np.resize(np.array(self.counted, object), counted_rows)
        cells = np.array([*counted, *self.uncounted], object).reshape(-1, *self.row_shape)
        if self.declared:
            return _Categorical(cells, *self.declared)
        return cells


class _Summary(NamedTuple):
    """The summary of some rows, with their number and their total weight."""

    length: int
    weight: float
    x: _Numbers
    y: _Numbers | _Classes | None

    @classmethod
    def of_answer(cls, answer: Any, has_classes: bool) -> "_Summary":
        """Returns the summary that a host has sent, whose named tuples JSON has made into lists."""
        length, weight, x, y = answer
        if has_classes:
            y = _Classes(*y)
        elif y is not None:
            y = _Numbers(*y)
        return cls(length, weight, _Numbers(*x), y)

    def merged(self, other: "_Summary") -> "_Summary":
        x = self.x.merged(other.x, "x")
        y = None
        if self.y is not None:
            y = self.y.merged(other.y, "y")
        return _Summary(self.length + other.length, self.weight + other.weight, x, y)

    def representative_rows(self) -> Piece:
        """Returns a few rows with the extremes, the classes and the total weight of all."""
        counted = 2
        uncounted = 0
        if isinstance(self.y, _Classes):
            counted = max(2, len(self.y.counted))
            uncounted = len(self.y.uncounted)
        y = None
        if self.y is not None:
            y = self.y.rows(counted)
        weights = np.repeat([self.weight / counted, 0], [counted, uncounted])
        return Piece(self.x.rows(counted + uncounted), y, weights)


def check_all_rows(
    source: Source, processes: Processes, expected: Expectations
) -> tuple[list[int], Piece]:
    """Checks every host's rows, and returns each host's number of them and representative rows."""
    lengths = []
    summaries = []
    for answer in processes.ask(lambda: _summarize_source(source, expected)):
        if answer is None:
            lengths.append(0)
        else:
            summary = _Summary.of_answer(answer, expected.has_classes)
            lengths.append(summary.length)
            summaries.append(summary)
    if not summaries:
        raise ValueError("x has no rows.")
    return lengths, functools.reduce(_Summary.merged, summaries).representative_rows()


def _summarize_source(source: Source, expected: Expectations) -> _Summary | None:
    """Checks this host's rows, and returns their summary if there are any."""
    pieces = (piece for piece in source.pieces() if piece.length)
    first = next(pieces, None)
    if first is None:
        return None
    expected = expected._replace(layout=first.naming(expected.layout))
    values_in_a_row = max(1, np.size(first.cut(0, 1).x))
    most_rows = max(1, _VALUES_AT_ONCE // values_in_a_row)

    def summarize(numbered: tuple[int, Piece]) -> _Summary:
        first_row, piece = numbered
        try:
            return _summarize_piece(piece, expected)
        except ValueError as error:
            if first_row == 0:
                raise ValueError(str(error)) from None
            raise ValueError(f"Counting from row {first_row}: {error}") from None

    short_pieces = _cut_short(itertools.chain([first], pieces), most_rows)
    return functools.reduce(_Summary.merged, map_ahead(summarize, short_pieces))


def _cut_short(pieces: Iterable[Piece], most_rows: int) -> Iterator[tuple[int, Piece]]:
    """Yields pieces of at most so many rows, each after the number of its first row."""
    rows_before = 0
    for piece in pieces:
        for start in range(0, piece.length, most_rows):
            yield rows_before + start, piece.cut(start, start + most_rows)
        rows_before += piece.length


def _summarize_piece(piece: Piece, expected: Expectations) -> _Summary:
    piece = piece.with_columns_of(expected.layout)
    numeric_y = piece.y
    if expected.has_classes:
        numeric_y = None
    x, y, weights = checks.part(piece.x, numeric_y, piece.weights)
    if weights is None:
        weights = np.ones(len(x))
    is_counted = weights > 0

    of_y: _Numbers | _Classes | None = None
    if expected.has_classes:
        of_y = _Classes.of(piece.y, is_counted, expected.layout.classes)
    elif y is not None:
        of_y = _Numbers.of(y, piece.y, is_counted)
    if expected.check is not None:
        expected.check(piece.x, piece.weights)
    of_x = _Numbers.of(x, piece.x, is_counted)
    return _Summary(len(x), float(weights.sum(dtype=float)), of_x, of_y)


def _extremes(values: np.ndarray) -> list[Any]:
    if len(values) == 0:
        return []
    return [values.min(axis=0).tolist(), values.max(axis=0).tolist()]


def _distinct(classes: list[Any]) -> list[Any]:
    """Returns the distinct classes, or enough of them for a fit to refuse them as too many."""
    return list(dict.fromkeys(classes))[: labels.MOST_CLASSES + 1]


def _require_same_columns(name: str, first: tuple[Any, Any], second: tuple[Any, Any]) -> None:
    """Raises if two pieces differ in a row's shape, or in their names or declared classes."""

    def described(row_shape: list[int], names: Any) -> str:
        text = f"rows of shape {tuple(row_shape)}"
        if names:
            text += f" with {str(names)[:200]}"
        return text

    if first != second:
        raise ValueError(
            f"Every batch and process must have the same columns in {name}, and processes must "
            f"have them in one order. One has {described(*first)}, and another "
            f"{described(*second)}."
        )


class _Categorical:
    """As much of a pandas categorical as a fit's checks look at."""

    def __init__(self, cells: np.ndarray, categories: list[Any], ordered: bool) -> None:
        self.cells = cells
        self.dtype = types.SimpleNamespace(categories=categories, ordered=ordered)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.cells, dtype, copy=copy)

    def isna(self) -> np.ndarray:
        return np.zeros(self.cells.shape, bool)
