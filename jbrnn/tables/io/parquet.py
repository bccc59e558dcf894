"""Parquet files, by Arrow."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.parquet

from jbrnn.tables import limits
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import columns, text
from jbrnn.tables.messages import blaming
from jbrnn.tables.table import Table


def read(path: str, dialect: Dialect, expected: Collection[str]) -> Table:
    source = pa.py_buffer(text.content(path, is_text=False)) if text.is_packed(path) else path
    with blaming(path, "a Parquet file"):
        file = pyarrow.parquet.ParquetFile(source)
    with file:
        limits.require_room(path, file.metadata.num_rows * file.metadata.num_columns)
        with blaming(path, "a Parquet file"):
            content = file.read()
            factors = _categories(content.schema)
    return columns.of_types(path, content.column_names, content.columns, dialect, factors=factors)


def _categories(schema: pa.Schema) -> set[int]:
    """Returns the columns of categories. Of those that are numbers, only pandas's note tells."""
    described = (schema.pandas_metadata or {}).get("columns", ())
    names = {each["field_name"] for each in described if each["pandas_type"] == "categorical"}
    return {
        j
        for j, field in enumerate(schema)
        if pa.types.is_dictionary(field.type) or field.name in names
    }
