"""PLINK's genotypes: a .bed file with its .bim and .fam, or the text of its additive recoding."""

import dataclasses
import os
import pathlib
import re
from collections.abc import Collection, Sequence

import numpy as np

from jbrnn.core.packed_calls import MISSING, STEPS
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.genotypes import Genotypes, Marker
from jbrnn.tables.io import genotype_files, text
from jbrnn.tables.io.genotype_files import number_or_gap
from jbrnn.tables.limits import require_bytes
from jbrnn.tables.messages import note, setting
from jbrnn.tables.table import Table

PHENOTYPES = "phenotype", "PHENOTYPE"  # The trait's name from a .fam, and in a .raw.
RAW_HEADER = re.compile(r"#?FID\s+IID\s+PAT\s+MAT\s+SEX\s+PHENOTYPE\s")

_COUNTED = re.compile(r".+_([^_(]+)(?:\(/(.+)\))?")  # A .raw file's name: m1_A, or m1_A(/G).
_FIRST_TRAIT = 5  # Of a .fam file's columns.


def bed(path: str, dialect: Dialect, expected: Collection[str]) -> Genotypes:
    """Counts each marker's first allele. A .fam may have further traits, as GEMMA's has."""
    if text.is_packed(path):
        raise ValueError(f"{path} is packed. Unpack it, beside its .bim and .fam.")
    file = pathlib.Path(path)
    fam = _rows(file.with_suffix(".fam"), dialect, range(6, 2**31))
    bim = _rows(file.with_suffix(".bim"), dialect, (6, 5))
    calls = _calls(path, len(fam), len(bim))
    columns = list(zip(*fam, strict=True))
    samples: dict = {"FID": columns[0], "IID": columns[1]}
    for number, cells in enumerate(columns[_FIRST_TRAIT:], 1):
        name = PHENOTYPES[0] if number == 1 else f"{PHENOTYPES[0]}{number}"
        samples[name] = _phenotypes(path, cells)
    markers = [Marker(row[1], "/".join(row[-2:]), row[0], number_or_gap(row[-3])) for row in bim]
    is_negative = [marker.position < 0 for marker in markers]
    genotypes = genotype_files.genotypes(path, samples, markers, calls)
    return genotypes.without(is_negative, "with a negative position, as PLINK does", expected)


def raw(path: str, dialect: Dialect, expected: Collection[str]) -> Genotypes:
    """A marker keeps its name as it is written, with the counted allele at its end."""
    lines = (pair for pair in enumerate(text.lines(path, dialect), 1) if pair[1].strip())
    header = next(lines)[1].removeprefix("#").split()
    descriptions = []
    dosages = genotype_files.Dosages(path)
    for number, line in lines:
        *description, rest = line.split(None, 6)
        try:
            counts = np.loadtxt([rest.replace("NA", "nan")], ndmin=1, comments=None)
        except ValueError:
            problem = "has a genotype that is no number or NA"
            raise ValueError(f"{path}, line {number} {problem}.") from None
        width = len(description) + len(counts)
        if width != len(header):
            raise ValueError(
                f"{path}, line {number} has {width:,} cells, and the header {len(header):,}."
            )
        dosages.add(counts, f"line {number}")
        descriptions.append(description)
    samples: dict = {name: [row[j] for row in descriptions] for j, name in enumerate(header[:6])}
    samples[PHENOTYPES[1]] = _phenotypes(path, samples[PHENOTYPES[1]])
    markers = [Marker(name, _alleles_in(name)) for name in header[6:]]
    genotypes = genotype_files.genotypes(path, samples, markers, dosages.packed().T.copy())
    is_dominance = [marker.alleles == "HET/?" for marker in markers]
    return genotypes.without(is_dominance, "that code dominance", expected)


def with_unknown_cases(table: Table, names: Sequence[str]) -> Table:
    """Makes each 0 in a trait of cases and controls a gap, if the table is laid out as PLINK's."""
    is_plinks = not table.named or table.names[:2] in (("FID", "IID"), ("#FID", "IID"))
    if len(table.names) < 3 or not is_plinks:
        return table
    values = table.values.copy()
    cells = list(table.cells)
    for name in names:
        if _is_case_control(table.column(name)) and not table.has_words(name):
            note(
                f"{table.path}: {name!r} is taken for 1 and 2 of controls and cases, so 0 is a "
                f"gap, as in PLINK. For three classes, pass {setting('likelihood', 'ordinal')}."
            )
            values[table.column(name) == 0, table.positions[name]] = np.nan
            cells[table.positions[name]] = None
    return dataclasses.replace(table, values=values, cells=cells)


def _calls(path: str, samples: int, markers: int) -> np.ndarray:
    import bed_reader

    require_bytes(path, samples * markers)
    with open(path, "rb") as stream:
        if stream.read(3) != b"\x6c\x1b\x01":
            raise ValueError(f"{path} is not a PLINK 1 .bed file. Write one with plink --make-bed.")
    if os.path.getsize(path) != 3 + markers * -(-samples // 4):
        raise ValueError(
            f"{path} does not have the size of the {samples:,} samples in its .fam and the "
            f"{markers:,} markers in its .bim. It is cut short, or they do not belong together."
        )
    calls = np.empty((markers, samples), np.uint8)
    step = max(1, 2**24 // samples)
    with bed_reader.open_bed(pathlib.Path(path), iid_count=samples, sid_count=markers) as source:
        for start in range(0, markers, step):
            block = source.read(np.s_[:, start : start + step], dtype="int8").T
            calls[start : start + step] = np.where(block < 0, MISSING, block.view("u1") * STEPS)
    return calls


def _rows(path: pathlib.Path, dialect: Dialect, widths: Sequence[int]) -> list[list[str]]:
    """Returns the cells of each line. All must have the first one's width, which is among these."""
    content = text.decoded(str(path), dialect).utf8.decode()
    rows = [line.split() for line in content.splitlines()]
    if not any(rows):
        raise ValueError(f"{path} is empty.")
    width = len(next(filter(None, rows)))
    if width not in widths:
        width = widths[0]
    for number, row in enumerate(rows, 1):
        if len(row) not in (0, width):
            raise ValueError(f"{path}, line {number} has {len(row)} cells, and PLINK has {width}.")
    return [row for row in rows if row]


def _alleles_in(name: str) -> str:
    match = _COUNTED.fullmatch(name)
    return f"{match[1]}/{match[2] or '?'}" if match else "?/?"


def _phenotypes(path: str, cells: Sequence[str]) -> np.ndarray:
    """Reads a trait as PLINK does: -9 and words are gaps, and so is 0 among controls and cases."""
    values = np.array(list(map(number_or_gap, cells)))
    values[values == -9] = np.nan
    if _is_case_control(values):
        note(
            f"{path}: the phenotypes are 1 and 2 of controls and cases, so 0 is a gap, as in PLINK."
        )
        values[values == 0] = np.nan
    return values


def _is_case_control(values: np.ndarray) -> bool:
    """Returns whether it is such a trait with a 0 in it. One of 0 and 1 alone has no gaps."""
    return set(values[~np.isnan(values)].tolist()) in ({0, 1, 2}, {0, 2})
