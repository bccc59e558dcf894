"""Picks a file's reader by its ending."""

import dataclasses
import os
import pathlib
from collections.abc import Callable, Collection, Sequence

import pandas as pd

from jbrnn.core import extras
from jbrnn.tables import (
    dates,
    delimited,
    formats,
    frames,
    hapmap,
    plink,
    text,
    vcf,
    workbooks,
    workspaces,
)
from jbrnn.tables.genotypes import Genotypes
from jbrnn.tables.table import Dialect, Table

_READERS = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), workbooks.read),
    **dict.fromkeys((".parquet", ".pq"), formats.parquet),
    **dict.fromkeys((".rdata", ".rda", ".rds"), workspaces.r),
    ".mat": workspaces.matlab,
    ".npy": formats.npy,
    ".arff": formats.arff,
    ".tsp": formats.tsplib,
}
_GENOTYPES = {".bed": plink.bed, **dict.fromkeys((".vcf", ".bcf", ".bgz"), vcf.read)}
_OTHERS = {
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar", ".zst"), "is an archive. Unpack it first."),
    **dict.fromkeys((".json", ".sav", ".dta", ".sas7bdat", ".h5"), "is not read. Save it as CSV."),
    **dict.fromkeys((".ped", ".pgen"), "is not read. Convert it with plink --make-bed."),
    ".npz": "is a model or a set of arrays, not a table. The model comes first in predict.",
}


def read(
    path: str | os.PathLike[str],
    *,
    sep: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip: int = 0,
    encoding: str | None = None,
    sheet: str | None = None,
    missing: str | Sequence[str] | None = None,
    dates: str | None = None,
) -> pd.DataFrame:
    """Reads any table that the command reads. What is None is worked out from the file.

    Args:
        path: The file, whose ending says its kind.
        sep: The separator: a character, "tab", "space" or "none".
        decimal: The decimal mark, "." or ",".
        header: Whether a line names the columns.
        skip: How many lines to skip at the top.
        encoding: The text's, if it is not UTF-8, UTF-16 or Windows-1252.
        sheet: A workbook's sheet, or the objects to take from R's or MATLAB's file.
        missing: More marks for gaps, such as "-999".
        dates: "dmy", "mdy" or "ymd", for dates such as 01/02/2021.

    Returns:
        A frame of numbers without their units, dates, booleans and text, with NaN for gaps.
    """
    marks = [missing] if isinstance(missing, str | int | float) else missing or ()
    dialect = Dialect(sep, decimal, header, skip, encoding, sheet, list(map(str, marks)), dates)
    try:
        return frames.frame_of(table(path, dialect))
    except ValueError as error:
        if " --" in str(error):
            error.add_note('In Python a flag is a keyword: --decimal , is decimal=",".')
        raise


def table(path: str | os.PathLike[str], dialect: Dialect, expected: Collection[str] = ()) -> Table:
    """`expected` is any names that the header should have, which help to find it."""
    found = source(path, dialect, expected)
    return found.table() if isinstance(found, Genotypes) else found


def source(
    path: str | os.PathLike[str], dialect: Dialect, expected: Collection[str]
) -> Table | Genotypes:
    """`table`, but a file of genotypes stays in bytes."""
    if dialect.decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be . or , and not {dialect.decimal!r}.")
    if dialect.dates not in (None, *dates.ORDERS):
        raise ValueError(f"--dates must be dmy, mdy or ymd, and not {dialect.dates!r}.")
    if not isinstance(dialect.skip, int) or dialect.skip < 0:
        raise ValueError(f"--skip must be a number of lines, and not {dialect.skip!r}.")
    file, part = located(path)
    if not file.exists():
        bed = f" For PLINK files, give {file}.bed." * os.path.exists(f"{file}.bed")
        raise ValueError(f"{file} does not exist.{bed}")
    if not file.is_file():
        raise ValueError(f"{file} is a folder or a pipe, not a file.")
    if (ending := text.ending(str(file))) in _OTHERS:
        raise ValueError(f"{file} {_OTHERS[ending]}")
    names = {name for name in expected if not name.isdecimal()}
    dialect = dataclasses.replace(dialect, sheet=part or dialect.sheet)
    with extras.needing("tables", f"Reading {file}"):
        found = _reader(str(file), ending)(str(file), dialect, names)
    if isinstance(found, Genotypes):
        return found
    order, marks = dialect.dates or found.date_order, dialect.missing or ()
    return dataclasses.replace(found, path=str(path), date_order=order, missing=marks)


def _reader(path: str, ending: str) -> Callable[..., Table | Genotypes]:
    if found := _READERS.get(ending) or _GENOTYPES.get(ending):
        return found
    if hapmap.HEADER.match(start := text.start(path)):
        return hapmap.read
    return plink.raw if ending == ".raw" and plink.RAW_HEADER.match(start) else delimited.read


def located(path: str | os.PathLike[str]) -> tuple[pathlib.Path, str]:
    """The file, and the sheet or object that a name such as wheat.RData:X picks from it."""
    file, _, part = os.fspath(path).rpartition(":")
    if os.path.exists(path) or not os.path.isfile(file):
        return pathlib.Path(path).expanduser(), ""
    return pathlib.Path(file), part
