"""From a pandas or Polars data frame to a table."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import columns
from jbrnn.tables.table import Table


def is_frame(value: Any) -> bool:
    """Returns whether a value is a data frame. Refuses one that has yet to be computed."""
    polars = sys.modules.get("polars")
    if polars and isinstance(value, polars.LazyFrame):
        raise ValueError("A LazyFrame has no rows yet. Call its collect() first.")
    return isinstance(value, pd.DataFrame) or bool(polars and isinstance(value, polars.DataFrame))


def table_of(path: str, frame: Any, names: Sequence[str], dialect: Dialect, **fields: Any) -> Table:
    """Returns a frame's table, under these names and with any other `fields` of a table."""
    if not isinstance(frame, pd.DataFrame):
        cells = [_of_polars(path, column) for column in frame.get_columns()]
        factors = {j for j, column in enumerate(cells) if pa.types.is_dictionary(column.type)}
        return columns.of_types(path, names, cells, dialect, factors=factors, **fields)
    if all(isinstance(kind, np.dtype) and kind.kind in "iuf" for kind in frame.dtypes):
        table = columns.of_numbers(path, np.array(frame, float), dialect)
        fields.setdefault("named", True)
        return dataclasses.replace(table, names=tuple(names), **fields)
    cells = [_of_pandas(path, column) for _, column in frame.items()]
    factors = {j for j, kind in enumerate(frame.dtypes) if _is_categorical(kind)}
    return columns.of_types(path, names, cells, dialect, factors=factors, **fields)


def _is_categorical(dtype: Any) -> bool:
    if isinstance(dtype, pd.ArrowDtype):
        return pa.types.is_dictionary(dtype.pyarrow_dtype)
    return isinstance(dtype, pd.CategoricalDtype)


def _of_polars(path: str, column: Any) -> pa.Array:
    import polars as pl

    if column.dtype == pl.Boolean:
        column = column.cast(pl.Int8)
    elif str(column.dtype).endswith("Int128"):  # Arrow has none, and text keeps every digit.
        column = column.cast(pl.String)
    elif column.dtype == pl.Object or column.dtype.is_nested():
        raise ValueError(f"{path}: column {column.name!r} holds {column.dtype}. Remove it.")
    return column.to_arrow()


def _of_pandas(path: str, column: pd.Series) -> np.ndarray | pa.Array:
    if pd.api.types.is_bool_dtype(column) or column.dtype.kind == "f":
        return column.astype(float).to_numpy()
    if column.dtype.kind == "c":
        raise ValueError(f"{path}: column {column.name!r} holds complex numbers. Remove it.")
    if not isinstance(column.dtype, pd.CategoricalDtype | pd.PeriodDtype | pd.IntervalDtype):
        try:
            return pa.array(column, from_pandas=True)
        except (pa.ArrowException, TypeError, OverflowError):  # Numbers and words are mixed.
            pass
    texts = column.astype(object).map(str, na_action="ignore")
    return pa.array(texts, pa.string(), from_pandas=True)
