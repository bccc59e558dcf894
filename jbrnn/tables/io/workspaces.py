"""One table from the named vectors, matrices and data frames in a file of R's or MATLAB's."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from jbrnn.tables import limits
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import frames
from jbrnn.tables.messages import listed, note, setting
from jbrnn.tables.table import Table, numbered

Objects: TypeAlias = Mapping[str, Any]  # Series and frames, by name.


def objects(variables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the vectors as series and the matrices as frames, also those within lists."""
    result: dict[str, Any] = {}
    for name, value in variables.items():
        if hasattr(value, "toarray"):
            value = value.toarray()
        # One of MATLAB's classes, such as a table, which only it can read.
        is_opaque = bool(getattr(getattr(value, "dtype", None), "names", None))
        if isinstance(value, Mapping):
            result |= objects(value, f"{prefix}{name}.")
        elif isinstance(value, pd.DataFrame) and len(value) > 1:
            result[f"{prefix}{name}"] = value
        elif getattr(value, "ndim", 0) in (1, 2) and len(value) > 1 and not is_opaque:
            values = value.to_pandas() if hasattr(value, "to_pandas") else value
            result[f"{prefix}{name}"] = (pd.Series if values.ndim == 1 else pd.DataFrame)(values)
    return result


def chosen(
    path: str,
    objects: Objects,
    dialect: Dialect,
    expected: Collection[str],
    *,
    by_columns: bool = False,
) -> list[str]:
    """Returns the objects that the user has named, or those that leave no doubt.

    `by_columns` allows a matrix with a column for each sample, as `trainbr` takes them. A name
    that ends in an apostrophe asks for the transpose.
    """
    if not objects:
        raise ValueError(
            f"{path} has no data frame, matrix or vector that can be read. Save as CSV."
        )
    if dialect.sheet:
        names = [name.strip() for name in dialect.sheet.split(",")]
    else:
        names = _obvious(objects, expected, by_columns)
    if not names or not all(name.removesuffix("'") in objects for name in names):
        raise ValueError(
            f"{path} has {_shapes(objects)}. Pick with {setting('sheet')}, or as in "
            f"{path}:{next(iter(objects))}."
        )
    if not dialect.sheet and len(objects) > 1:
        note(f"{path}: read {listed(names)}. {setting('sheet')} picks among {_shapes(objects)}.")
    return names


def table(
    path: str,
    objects: Objects,
    chosen: Sequence[str],
    dialect: Dialect,
    *,
    by_columns: bool = False,
) -> Table:
    """Returns the chosen objects side by side, after a column of any names that their rows have."""
    parts = {name: _oriented(path, name, objects, by_columns) for name in chosen}
    if len({len(part) for part in parts.values()}) > 1:
        raise ValueError(
            f"{path}: {listed(chosen)} have unlike numbers of rows. It has {_shapes(objects)}."
        )
    row_names = [part.index for part in parts.values() if not _is_count(part.index)]
    if not all(index.equals(row_names[0]) for index in row_names):
        raise ValueError(f"{path}: {listed(chosen)} name their rows differently. Give them apart.")
    frame = pd.concat([part.reset_index(drop=True) for part in parts.values()], axis=1)
    names = [each for name in chosen for each in names_of(name.removesuffix("'"), parts[name])]
    first = parts[chosen[0]]
    is_named = len(parts) > 1 or first.ndim == 1 or not _is_count(first.columns)
    if row_names and "row" not in names:
        frame = pd.concat([pd.Series(row_names[0].astype(str)), frame], axis=1)
        names = ["row", *names]
        is_named = True
    limits.require_room(path, frame.size)
    _require_single_values(path, frame, names)
    return frames.table_of(
        path,
        frame,
        names if is_named else numbered(len(names)),
        dialect,
        named=is_named,
        row_names=bool(row_names) and names[0] == "row",
    )


def names_of(name: str, part: Any) -> list[str]:
    """Returns the names of an object's columns."""
    if part.ndim == 1:
        return [name]
    if _is_count(part.columns):
        return [f"{name}{j + 1}" for j in range(part.shape[1])]
    return list(map(str, part.columns))


def _shapes(objects: Objects) -> str:
    names = list(objects)[:12]
    return ", ".join(f"{name} ({' x '.join(map(str, objects[name].shape))})" for name in names)


def _obvious(objects: Objects, expected: Collection[str], by_columns: bool) -> list[str]:
    """Returns the table with an expected column, or the only one with the vectors as long."""
    tables = [name for name, values in objects.items() if values.ndim == 2]
    for name in tables:
        if any(column in expected for column in objects[name].columns):
            return [name]
    if len(tables) > 1:
        return []
    vectors = [name for name, values in objects.items() if values.ndim == 1]
    if tables:
        only = objects[tables[0]]
        lengths = only.shape if by_columns else only.shape[:1]
        vectors = [name for name in vectors if len(objects[name]) in lengths]
        if len(set(only.dtypes)) > 1:  # A data frame stands alone.
            vectors = [name for name in vectors if name in expected]
    if len({len(objects[name]) for name in vectors}) < 2:
        return tables + vectors
    return []


def _oriented(path: str, name: str, objects: Objects, by_columns: bool) -> Any:
    """A matrix is transposed if asked, or if other objects match its columns and not its rows."""
    if name not in objects:
        return objects[name.removesuffix("'")].T
    values = objects[name]
    if values.ndim == 1 or not by_columns:
        return values
    rows, columns = values.shape
    shapes = [other.shape for other_name, other in objects.items() if other_name != name]
    if all(shape[0] != rows for shape in shapes) and any(shape[-1] == columns for shape in shapes):
        note(f"{path}: each column of {name!r} is taken as a row, as trainbr has them.")
        return values.T
    if columns > rows:
        transposed = setting("sheet", f"{name}'")
        note(f"{path}: {name!r} has {rows:,} rows. To use its columns: {transposed}")
    return values


def _require_single_values(path: str, frame: pd.DataFrame, names: Sequence[str]) -> None:
    """Refuses a list or a cell array that holds vectors, whose text would pass for categories."""
    for j in np.flatnonzero(frame.dtypes == np.dtype(object)).tolist():
        if any(isinstance(cell, np.ndarray | list | dict) for cell in frame.iloc[:, j]):
            raise ValueError(f"{path}: column {names[j]!r} holds lists or arrays. Remove it.")


def _is_count(index: pd.Index) -> bool:
    return isinstance(index, pd.RangeIndex) or index.equals(pd.RangeIndex(1, len(index) + 1))
