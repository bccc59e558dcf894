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
            content = _with_periods_as_text(content)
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


def _with_periods_as_text(content: pa.Table) -> pa.Table:
    """Returns the table with pandas's periods as it writes them. The file only counts them."""
    for described in (content.schema.pandas_metadata or {}).get("columns", ()):
        if described["numpy_type"].startswith("period["):
            import pandas as pd

            name = described["field_name"]
            counts = content[name].combine_chunks()
            counts = getattr(counts, "storage", counts).fill_null(pd.NaT.value).to_numpy()
            periods = pd.Series(pd.arrays.PeriodArray(counts, described["numpy_type"]))
            texts = pa.array(periods.map(str, na_action="ignore"), pa.string(), from_pandas=True)
            content = content.set_column(content.column_names.index(name), name, texts)
    return content
