"""HapMap's text: a line for each marker, with 11 cells about it and then a call for each sample."""

import csv
import re
from collections.abc import Collection

import numpy as np

from jbrnn.core.packed_calls import MISSING, STEPS
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.genotypes import Genotypes, Marker
from jbrnn.tables.io import genotype_files, text
from jbrnn.tables.limits import require_bytes

HEADER = re.compile(r'"?rs[#.]?"?([\t ,;])"?alleles', re.IGNORECASE)

_FIRST_CALL = 11
_IUPAC = {"R": "AG", "Y": "CT", "S": "CG", "W": "AT", "K": "GT", "M": "AC", "0": "+-"}


def read(path: str, dialect: Dialect, expected: Collection[str]) -> Genotypes:
    """Counts each marker's second allele, from calls such as AG, A/G or IUPAC's R."""
    start = HEADER.match(text.start(path))
    assert start is not None
    lines = (line.strip() for line in text.lines(path, dialect))
    reader = csv.reader(lines, delimiter=start[1], skipinitialspace=True)
    header = next(reader)
    markers: list[Marker] = []
    calls: list[np.ndarray] = []
    is_multiallelic = []
    for cells in filter(None, reader):
        place = f"{path}, line {reader.line_num}"
        if len(cells) != len(header):
            raise ValueError(f"{place} has {len(cells):,} cells, and the header {len(header):,}.")
        require_bytes(path, len(calls) * len(header))
        name, declared, chromosome, position = cells[:4]
        pairs = {cell: _pair(cell, declared, place) for cell in set(cells[_FIRST_CALL:])}
        seen = sorted({allele for pair in pairs.values() for allele in pair})
        listed = re.findall("[ACGT+-]", declared.upper().replace("NA", ""))
        other, counted, *_ = *dict.fromkeys([*listed, *seen]), ".", "."
        codes = {
            cell: pair.count(counted) * STEPS if pair else MISSING for cell, pair in pairs.items()
        }
        calls.append(np.fromiter(map(codes.__getitem__, cells[_FIRST_CALL:]), np.uint8))
        alleles = f"{counted}/{other}"
        markers.append(Marker(name, alleles, chromosome, genotype_files.number_or_gap(position)))
        is_multiallelic.append(not set(seen) <= {other, counted})
    samples = header[_FIRST_CALL:]
    genotypes = genotype_files.genotypes(path, {"IID": samples}, markers, np.array(calls))
    return genotypes.without(is_multiallelic, "of more than two alleles", ())


def _pair(cell: str, declared: str, place: str) -> str:
    """Returns a call's two alleles, or "" if it is missing. A dash is an allele where declared."""
    pair = cell.upper().replace("/", "")
    is_missing = pair in ("", "00") or set(pair) & set("NX?.")
    if is_missing or (set(pair) & set("-0") and "-" not in declared):
        return ""
    if len(pair) == 1:
        pair = _IUPAC.get(pair, 2 * pair)
    if len(pair) != 2 or not set(pair) <= set("ACGT+-"):
        raise ValueError(f"{place}: {cell!r} is no call such as AG, R or NN.")
    return pair
