"""PLINK's binary genotypes: a .bed file, with the .bim and .fam beside it."""

import collections
import os
import pathlib
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from jbrnn.tables.limits import require_room
from jbrnn.tables.table import Dialect, Table

FROM_FAM = ("FID", "IID", "phenotype")


def read(path: str, dialect: Dialect, expected: Collection[str]) -> Table:
    """The columns of FROM_FAM, and then how many of its first allele each marker has."""
    import bed_reader

    bed = pathlib.Path(path)
    fam, bim = (_six_columns(bed.with_suffix(ending)) for ending in (".fam", ".bim"))
    n, p = len(fam), len(bim)
    require_room(path, n * p)
    with open(path, "rb") as file:
        if file.read(3) != b"\x6c\x1b\x01":
            raise ValueError(f"{path} is not a PLINK 1 .bed file. Write one with --make-bed.")
    if os.path.getsize(path) != 3 + p * -(-n // 4):
        raise ValueError(
            f"{path} does not have the size of the {n:,} samples in its .fam and the {p:,} markers "
            "in its .bim. It is cut short, or they do not belong together."
        )
    values, step = np.full((n, len(FROM_FAM) + p), np.nan), max(1, 2**22 // n)
    with bed_reader.open_bed(bed, iid_count=n, sid_count=p) as source:
        for start in range(0, p, step):
            block = source.read(np.s_[:, start : start + step], dtype="float32")
            values[:, len(FROM_FAM) + start :][:, :step] = block
    values[:, 2] = [_phenotype(row[5]) for row in fam]
    identifiers = [pa.chunked_array([[row[j] for row in fam]]) for j in (0, 1)]
    repeats = collections.Counter(row[1] for row in bim)
    names = [
        name if repeats[name] == 1 and name != "." else ":".join([chromosome, base, *sorted(pair)])
        for chromosome, name, _, base, *pair in bim
    ]
    return Table(
        path,
        (*FROM_FAM, *names),
        values=values,
        words=np.r_[n, n, np.zeros(p + 1, int)],
        cells=[*identifiers, *[None] * (p + 1)],
        unit="sample",
        alleles=("",) * len(FROM_FAM) + tuple(f"{row[4]}/{row[5]}" for row in bim),
    )


def _six_columns(path: pathlib.Path) -> list[list[str]]:
    if not path.is_file():
        raise ValueError(f"{path} is missing. A .bed file needs its .bim and .fam beside it.")
    rows = [line.split() for line in path.read_text("utf-8-sig", "replace").splitlines()]
    if bad := next((i for i, row in enumerate(rows, 1) if len(row) not in (0, 6)), None):
        raise ValueError(f"{path}, line {bad} has {len(rows[bad - 1])} cells, and PLINK has 6.")
    if not any(rows):
        raise ValueError(f"{path} is empty.")
    return [row for row in rows if row]


def _phenotype(cell: str) -> float:
    """As PLINK reads it: -9 and words are gaps."""
    try:
        return np.nan if float(cell) == -9 else float(cell)
    except ValueError:
        return np.nan
