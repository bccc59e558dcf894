"""R's .RData and .rds files, by rdata.

A class that rdata does not know comes out as its bare numbers, which can mean something else. So
each class that changes their meaning is converted here.
"""

import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import rdata

from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import text, workspaces
from jbrnn.tables.messages import blaming
from jbrnn.tables.table import Table, require_distinct

_SECONDS = {"secs": 1, "mins": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}
_NO_INTEGER64 = -(2**63)


def read(path: str, dialect: Dialect, expected: Collection[str]) -> Table:
    content = text.content(path, is_text=False)
    headers: dict[int, list[str]] = {}  # As they were written, for the frames that lost a name.

    def data_frame(columns: Mapping[str, Any], attributes: Mapping[str, Any]) -> pd.DataFrame:
        flat = [pair for name, column in columns.items() for pair in _spread(str(name), column)]
        frame = rdata.conversion.DEFAULT_CLASS_MAP["data.frame"](dict(flat), attributes)
        if len(columns) < len(attributes["names"]):
            headers[id(frame)] = list(map(str, attributes["names"]))
        elif frame.shape[1] < len(flat):
            headers[id(frame)] = [name for name, _ in flat]
        return frame

    classes = dict(rdata.conversion.DEFAULT_CLASS_MAP) | {
        "data.frame": data_frame,
        "Date": _date,
        "POSIXct": _posixct,
        "POSIXlt": _posixlt,
        "difftime": _difftime,
        "integer64": _integer64,
    }
    with blaming(path, "a file of R's"), warnings.catch_warnings(action="ignore"):
        parsed = rdata.parser.parse_data(content)
        converted = rdata.conversion.convert(parsed, classes, default_encoding="utf-8")
        objects = workspaces.objects(converted if isinstance(converted, dict) else {"x": converted})
    chosen = workspaces.chosen(path, objects, dialect, expected)
    for name in chosen:
        require_distinct(path, headers.get(id(objects[name.removesuffix("'")]), ()))
    return workspaces.table(path, objects, chosen, dialect)


def _spread(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    """Yields a data frame's column, or each of those of a matrix within it, as spectra are kept."""
    if getattr(column, "ndim", 1) == 1:
        yield name, column.values if hasattr(column, "to_pandas") else column
        return
    matrix = pd.DataFrame(column.to_pandas() if hasattr(column, "to_pandas") else column)
    for part, (_, values) in zip(workspaces.names_of("", matrix), matrix.items(), strict=True):
        yield f"{name}.{part}" if matrix.shape[1] > 1 else name, values.array


def _floats(values: Any) -> np.ndarray:
    """Adding 0 turns R's NA, which is a signalling NaN, into a quiet one."""
    return np.ma.filled(np.ma.asarray(values, float), np.nan) + 0.0


def _date(days: Any, attributes: Mapping[str, Any]) -> Any:
    return pd.to_datetime(_floats(days), unit="D").array


def _posixct(seconds: Any, attributes: Mapping[str, Any]) -> Any:
    """Its weekdays and hours are those of its zone."""
    moments = pd.to_datetime(_floats(seconds), unit="s", utc=True)
    return moments.tz_convert(_zone(attributes)).array


def _posixlt(fields: Mapping[str, Any], attributes: Mapping[str, Any]) -> Any:
    clock = pd.DataFrame(
        {
            "year": _floats(fields["year"]) + 1900,
            "month": _floats(fields["mon"]) + 1,
            "day": _floats(fields["mday"]),
            "hour": _floats(fields["hour"]),
            "minute": _floats(fields["min"]),
            "second": _floats(fields["sec"]),
        }
    )
    moments = pd.DatetimeIndex(pd.to_datetime(clock, errors="coerce"))
    is_summer = _floats(fields["isdst"]) > 0
    return moments.tz_localize(_zone(attributes), is_summer, nonexistent="shift_forward").array


def _zone(attributes: Mapping[str, Any]) -> str:
    return str(attributes.get("tzone", [""])[0]) or "UTC"


def _difftime(amounts: Any, attributes: Mapping[str, Any]) -> Any:
    return pd.to_timedelta(_floats(amounts) * _SECONDS[str(attributes["units"][0])], "s").array


def _integer64(doubles: Any, attributes: Mapping[str, Any]) -> Any:
    """The package bit64 keeps an integer's bits in a double."""
    integers = np.array(np.ma.getdata(doubles), np.float64).view(np.int64)
    if integers.ndim > 1:
        return np.where(integers == _NO_INTEGER64, np.nan, integers)
    return pd.arrays.IntegerArray(integers, integers == _NO_INTEGER64)
