"""Picks a file's reader by its ending."""

import dataclasses
import os
import pkgutil
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

from jbrnn.runtime import extras
from jbrnn.tables.dialect import MISSING, Dialect
from jbrnn.tables.genotypes import Genotypes, as_table
from jbrnn.tables.io import paths
from jbrnn.tables.table import Table

Source = TypeVar("Source", bound=Table | Genotypes)

# By module and function. A reader is imported, with its libraries, when a file needs it.
_READERS = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbooks:read"),
    **dict.fromkeys((".parquet", ".pq"), "parquet:read"),
    **dict.fromkeys((".rdata", ".rda", ".rds"), "r_objects:read"),
    **dict.fromkeys((".vcf", ".bcf", ".bgz"), "vcf:read"),
    ".mat": "matlab:read",
    ".npy": "npy:read",
    ".arff": "arff:read",
    ".tsp": "tsplib:read",
    ".bed": "plink:bed",
}
_REFUSALS = {
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar", ".zst"), "is an archive. Unpack it first."),
    **dict.fromkeys((".json", ".sav", ".dta", ".sas7bdat", ".h5"), "is not read. Save it as CSV."),
    **dict.fromkeys((".ped", ".pgen"), "is not read. Convert it with plink --make-bed."),
    ".npz": "is a model or a set of arrays, not a table. The model comes first in predict.",
}


def table(path: str | os.PathLike[str], dialect: Dialect, expected: Collection[str] = ()) -> Table:
    """Reads a file. `expected` is any names that its header should have, which help to find it."""
    return as_table(source(path, dialect, expected))


def source(
    path: str | os.PathLike[str], dialect: Dialect, expected: Collection[str]
) -> Table | Genotypes:
    """Reads a file as `table` does, but genotypes stay in one byte each."""
    dialect.check()
    paths.require(path)
    file, part = paths.located(path)
    names = {name for name in expected if not name.isdecimal()}
    dialect = dataclasses.replace(dialect, sheet=part or dialect.sheet)
    with extras.needing("tables", f"Reading {file}"):
        content = _reader(str(file))(str(file), dialect, names)
    if isinstance(content, Genotypes):
        return content
    order = dialect.dates or content.date_order
    return dataclasses.replace(
        content, path=str(path), date_order=order, missing=dialect.missing or ()
    )


def keeping_labels(
    read: Callable[[Dialect], Source], dialect: Dialect, labels: Mapping[str, Sequence[str]]
) -> Source:
    """Returns `read(dialect)`, in which these columns' labels are text even if they mark gaps.

    A model may know a category NA. Only that column has to be read without that mark, so such a
    source is read twice.
    """
    first = read(dialect)
    if not isinstance(first, Table):
        return first
    result = first
    for name in set(labels).intersection(first.names):
        marks = set(MISSING).intersection(labels[name])
        if marks:
            with warnings.catch_warnings(action="ignore"):  # The first reading gave the notes.
                second = as_table(read(dataclasses.replace(dialect, words=marks)))
            if second.names == first.names and len(second) == len(first):
                result = result.with_text_of(second, [name])  # type: ignore[assignment]
    return result


def _reader(path: str) -> Callable[..., Table | Genotypes]:
    from jbrnn.tables.io import delimited, hapmap, plink, text

    ending = text.ending(path)
    if ending in _REFUSALS:
        raise ValueError(f"{path} {_REFUSALS[ending]}")
    if ending in _READERS:
        return pkgutil.resolve_name(f"jbrnn.tables.io.{_READERS[ending]}")
    start = text.start(path)
    if hapmap.HEADER.match(start):
        return hapmap.read
    if ending == ".raw" and plink.RAW_HEADER.match(start):
        return plink.raw
    return delimited.read
