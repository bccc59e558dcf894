"""The variant call format, by htslib."""

import os
from collections.abc import Collection
from typing import Any

import cyvcf2
import numpy as np

from jbrnn.tables.dialect import Dialect
from jbrnn.tables.genotypes import Genotypes, Marker
from jbrnn.tables.io import genotype_files
from jbrnn.tables.messages import blaming, note

_KIND = "a VCF file, plain or packed by gzip or bgzip"
_MISSING = -1  # htslib's number for an allele that was not called.
_FILLER = -2  # Its number for what fills up a call of a lower ploidy.


def read(path: str, dialect: Dialect, expected: Collection[str]) -> Genotypes:
    """Counts each sample's alternative allele: by its dosage, or else by its call."""
    cyvcf2.cyvcf2.set_htslib_log_level(0)  # It would print a line for each undeclared contig.
    with blaming(path, _KIND):
        source = cyvcf2.VCF(os.path.abspath(path))  # So that no name is taken for an address.
    samples = source.samples
    markers: list[Marker] = []
    dosages = genotype_files.Dosages(path)
    failed = 0
    while samples:
        with blaming(path, f"{_KIND}, after {len(markers) + failed:,} variants"):
            variant = next(source, None)
            if variant is None:
                break
            counts = _counts(variant, len(samples))
        if variant.FILTER:  # It is None for PASS and for a point.
            failed += 1
            continue
        place = f"at {variant.CHROM}:{variant.POS}"
        if "GT" in variant.FORMAT and np.any(counts > 2.001):
            raise ValueError(f"{path}, {place}: a dosage is above the ploidy of its call.")
        dosages.add(counts, place)
        alleles = f"{','.join(variant.ALT) or '.'}/{variant.REF}".upper()
        markers.append(Marker(variant.ID or ".", alleles, variant.CHROM, variant.POS))
    source.close()
    if failed and not markers:
        raise ValueError(f"{path} has no site whose FILTER is PASS or a point.")
    if failed:
        note(f"{path}: left out {failed:,} of {failed + len(markers):,} sites, by their FILTER.")
    genotypes = genotype_files.genotypes(path, {"IID": samples}, markers, dosages.packed())
    is_multiallelic = ["," in marker.alleles for marker in markers]
    return genotypes.without(is_multiallelic, "of more than two alleles", ())


def _counts(variant: Any, size: int) -> np.ndarray:
    """Where a call shows the ploidy, counts run from 0 to 2. So a haploid's counts twice."""
    dosages = _dosages(variant, size)
    if "GT" not in variant.FORMAT:
        return dosages
    alleles = variant.genotype.array()[:, :-1]
    ploidy = np.maximum(np.sum(alleles != _FILLER, axis=1), 1)
    is_called = ~(alleles == _MISSING).any(axis=1)
    calls = np.where(is_called, 2 * np.sum(alleles > 0, axis=1) / ploidy, np.nan)
    # A lone point is written for a missing call of any ploidy.
    ploidy[~is_called & (ploidy == 1)] = ploidy.max() if is_called.any() else 2
    # Some programs have already doubled a haploid's dosage.
    if np.any(dosages[ploidy == 1] > 1.001):
        ploidy[ploidy == 1] = 2
    return np.where(np.isnan(dosages), calls, 2 * dosages / ploidy)


def _dosages(variant: Any, size: int) -> np.ndarray:
    """Returns the field DS, with NaN where there is none."""
    if "DS" not in variant.FORMAT or len(variant.ALT) > 1:
        return np.full(size, np.nan)
    dosages = variant.format("DS").reshape(size, -1)[:, 0]
    if dosages.dtype.kind != "f":  # The header does not declare them as floats.
        cells = dosages.astype(str)
        dosages = np.where(np.isin(cells, (".", "", "-2147483648")), "nan", cells)
    return dosages.astype(float)
