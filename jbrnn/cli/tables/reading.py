"""Picks a file's reader by its ending."""

import os
import pathlib
from collections.abc import Collection

from jbrnn.cli.tables import delimited, formats, plink
from jbrnn.cli.tables.table import Dialect, Table

_READERS = {
    ".xlsx": formats.workbook,
    ".xlsm": formats.workbook,
    ".ods": formats.workbook,
    ".parquet": formats.parquet,
    ".pq": formats.parquet,
    ".npy": formats.npy,
    ".tsp": formats.tsplib,
    ".bed": plink.read,
}
_OTHERS = {
    **dict.fromkeys((".gz", ".zip", ".bz2", ".xz"), "is packed. Unpack it first."),
    **dict.fromkeys((".rdata", ".rda", ".rds", ".mat", ".json"), "is not read. Save it as CSV."),
    **dict.fromkeys((".ped", ".vcf", ".pgen"), "is not read. Convert it with plink --make-bed."),
    ".xls": "is an old kind of workbook. Save it as .xlsx or CSV.",
    ".npz": "is a model or a set of arrays, not a table. The model comes first in predict.",
}


def read(path: str | os.PathLike[str], dialect: Dialect, expected: Collection[str] = ()) -> Table:
    """`expected` is any names that the header should have, which help to find it."""
    file = pathlib.Path(path)
    if dialect.decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be . or , and not {dialect.decimal!r}.")
    if not file.exists():
        bed = f" For PLINK files, give {file}.bed." * os.path.exists(f"{file}.bed")
        raise ValueError(f"{file} does not exist.{bed}")
    if not file.is_file():
        raise ValueError(f"{file} is a folder or a pipe, not a file.")
    if (ending := file.suffix.lower()) in _OTHERS:
        raise ValueError(f"{file} {_OTHERS[ending]}")
    names = {name for name in expected if not name.isdecimal()}
    return _READERS.get(ending, delimited.read)(str(file), dialect, names)
