"""From Arrow's columns, which every reader gives, to a table."""

import concurrent.futures
import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jbrnn.tables import numerals
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.numerals import Numerals
from jbrnn.tables.table import Table, numbered

_BATCH = 2**18  # Cells. They are parsed as one flat array, so a wide table costs no more.
_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


def of_text(path: str, columns: Sequence[pa.ChunkedArray], style: Numerals) -> Table:
    """Parses columns of text, a batch of them in each thread."""
    n = len(columns[0])
    p = len(columns)
    values = np.empty((n, p), order="F")
    words = np.zeros(p, int)
    cells = list(columns)
    step = max(1, _BATCH // max(n, 1))

    def parse(start: int) -> None:
        batch = slice(start, start + step)
        flat = pa.concat_arrays([chunk for column in columns[batch] for chunk in _chunks(column)])
        parsed = style.parse(flat)
        values[:, batch] = parsed.values.reshape(-1, n).T
        if parsed.are_words.any():
            words[batch] = parsed.are_words.reshape(-1, n).sum(axis=1)
        if parsed.cells is not flat:
            starts = range(0, len(flat), n)
            cells[batch] = [pa.chunked_array([parsed.cells[i : i + n]]) for i in starts]

    with concurrent.futures.ThreadPoolExecutor(pa.cpu_count()) as threads:
        list(threads.map(parse, range(0, p if n else 0, step)))
    return Table(path, numbered(p), values, words, cells, style, named=False)


def of_types(
    path: str,
    names: Sequence[str],
    columns: Sequence[Any],
    dialect: Dialect,
    *,
    factors: Collection[int] = (),
    **fields: Any,
) -> Table:
    """Takes typed columns. Numbers keep their values, a duration is days, and the rest is text.

    Args:
        path, names, factors, fields: As the table has them. A factor has real gaps, so only the
            user's own marks apply to it, and NA is a category like any other.
        columns: Arrow's arrays, or NumPy's of floats.
        dialect: For the columns of text.
    """
    n = len(columns[0]) if columns else 0
    values = np.full((n, len(columns)), np.nan, order="F")
    words = np.zeros(len(columns), int)
    cells: list[pa.ChunkedArray | None] = [None] * len(columns)
    style = Numerals(dialect.decimal or ".", dialect.decimal is not None, dialect.gaps)
    of_factors = dataclasses.replace(style, missing=("", *(dialect.missing or ())))
    by_style: dict[Numerals, list[int]] = defaultdict(list)
    for j, column in enumerate(columns):
        if isinstance(column, np.ndarray):
            values[:, j] = column
            continue
        if isinstance(column, pa.Array):
            column = pa.chunked_array([column])
        kind = column.type
        if pa.types.is_duration(kind):
            values[:, j] = column.cast(pa.int64()).to_numpy() * (_SECONDS[kind.unit] / 86_400)
        elif pa.types.is_floating(kind):
            values[:, j] = column.cast(pa.float64()).to_numpy()
        elif pa.types.is_integer(kind) or pa.types.is_decimal(kind):
            values[:, j] = column.cast(pa.float64(), safe=False).to_numpy()
            cells[j] = column  # With all of its digits.
        else:
            cells[j] = _as_text(path, names[j], column)
            by_style[of_factors if j in factors else _style_of(cells[j], style)].append(j)
    _empty_marked_numbers(values, cells, dialect)
    for shared, positions in by_style.items() if n else ():
        parsed = of_text(path, [cells[j] for j in positions], shared)
        values[:, positions] = parsed.values
        words[positions] = parsed.words
        for j, column in zip(positions, parsed.cells, strict=True):
            cells[j] = column
    return Table(path, tuple(names), values, words, cells, style, factors=factors, **fields)


def of_numbers(path: str, values: np.ndarray, dialect: Dialect) -> Table:
    """Takes over an array of floats, (n, p)."""
    p = values.shape[1]
    cells: list[pa.ChunkedArray | None] = [None] * p
    _empty_marked_numbers(values, cells, dialect)
    return Table(path, numbered(p), values, np.zeros(p, int), cells, named=False)


def _empty_marked_numbers(
    values: np.ndarray, cells: list[pa.ChunkedArray | None], dialect: Dialect
) -> None:
    """Makes gaps, in place, of the numbers that are the user's marks for them."""
    marks = numerals.numbers_among(dialect.missing or ())
    if not marks:
        return
    import pyarrow.compute as pc

    is_marked = np.isin(values, marks)
    values[is_marked] = np.nan
    for j in np.flatnonzero(is_marked.any(axis=0)).tolist():
        if cells[j] is not None:
            cells[j] = pc.if_else(pa.array(is_marked[:, j]), None, cells[j])


def _as_text(path: str, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return column.cast(pa.large_string())
    except pa.ArrowException:
        raise ValueError(f"{path}: column {name!r} holds {column.type}. Remove it.") from None


def _style_of(cells: pa.ChunkedArray, otherwise: Numerals) -> Numerals:
    """Among typed columns, one of text such as 1,234.5 must show its own decimal mark."""
    if otherwise.is_certain or not numerals.holds(cells, ","):
        return otherwise
    sample = [cell.strip() for cell in cells.drop_null()[:2000].to_pylist()]
    mark = numerals.certain_mark(sample)
    if not mark or (mark == "," and numerals.could_be_lists([sample])):
        return otherwise
    return dataclasses.replace(otherwise, decimal=mark, is_certain=True)


def _chunks(column: pa.ChunkedArray) -> list[pa.Array]:
    """Returns its arrays, with offsets of 64 bits if it could hold too much text for 32."""
    return (column.cast(pa.large_string()) if len(column) > 2**21 else column).chunks
