"""Finds the file that a path means, without reading it."""

import os
import pathlib


def located(path: str | os.PathLike[str]) -> tuple[pathlib.Path, str]:
    """The file, and the sheet or object that a name such as wheat.RData:X picks from it."""
    file, _, part = os.fspath(path).rpartition(":")
    if os.path.exists(path) or not os.path.isfile(file):
        return pathlib.Path(path).expanduser(), ""
    return pathlib.Path(file), part


def require(path: str | os.PathLike[str]) -> None:
    """Refuses a table that is not there, or lacks the files that belong to it."""
    file, _ = located(path)
    if not file.exists():
        bed = f" For PLINK files, give {file}.bed." * os.path.exists(f"{file}.bed")
        raise ValueError(f"{file} does not exist.{bed}")
    if not file.is_file():
        raise ValueError(f"{file} is a folder or a pipe, not a file.")
    for ending in (".fam", ".bim") if file.suffix.lower() == ".bed" else ():
        beside = file.with_suffix(ending)
        if not beside.is_file():
            raise ValueError(f"{beside} is missing. A .bed file needs its .bim and .fam beside it.")
