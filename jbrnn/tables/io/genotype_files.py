"""What the readers of genotypes share: dosages of any ploidy, and names for the markers."""

import collections
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from jbrnn.core import packed_calls
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.genotypes import PLOIDIES, Genotypes, Marker
from jbrnn.tables.io import columns
from jbrnn.tables.limits import require_bytes


class Dosages:
    """Packs a file's dosages a line at a time, before its ploidy is known.

    Each line is packed for the least ploidy that holds it, and in the end for the file's.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._lines: list[np.ndarray] = []
        self._ploidies: list[int] = []

    def add(self, dosages: np.ndarray, place: str) -> None:
        require_bytes(self._path, len(self._lines) * len(dosages))
        is_bad = (dosages < -0.001) | (dosages > PLOIDIES[-1] + 0.001)
        if is_bad.any():
            raise ValueError(
                f"{self._path}, {place}: {dosages[is_bad][0]:g} is no count of alleles."
            )
        ploidy = next(most for most in PLOIDIES if not np.any(dosages > most + 0.001))
        self._lines.append(packed_calls.packed(2 * dosages / ploidy))
        self._ploidies.append(ploidy)

    def packed(self) -> np.ndarray:
        """Returns the lines as counts from 0 to 2, (lines, dosages)."""
        ploidy = max(self._ploidies, default=2)
        # A line or two above 2 are a diploid's mistakes, and must not halve all the others.
        if ploidy > 2 and 10 * self._ploidies.count(ploidy) < len(self._lines):
            raise ValueError(
                f"{self._path} has a few dosages above {ploidy - 2}, and so no one ploidy. The "
                f"first is in its line of genotypes number {self._ploidies.index(ploidy) + 1:,}."
            )
        for i, of_line in enumerate(self._ploidies):
            if of_line != ploidy:
                self._lines[i] = packed_calls.packed(
                    packed_calls.unpacked(self._lines[i]) * of_line / ploidy
                )
        return np.array(self._lines)


def genotypes(
    path: str, samples: dict[str, Sequence], markers: Sequence[Marker], calls: np.ndarray
) -> Genotypes:
    """Returns a file's genotypes. `samples` has its other columns, by name."""
    if not calls.size:
        raise ValueError(f"{path} has no genotypes.")
    cells = [each if isinstance(each, np.ndarray) else pa.array(each) for each in samples.values()]
    no_alleles = ("",) * len(cells)
    table = columns.of_types(path, [*samples], cells, Dialect(), unit="sample", alleles=no_alleles)
    counts = collections.Counter(marker.name for marker in markers)
    named = [
        _named_by_place(marker) if marker.name == "." or counts[marker.name] > 1 else marker
        for marker in markers
    ]
    return Genotypes(table, named, calls)


def number_or_gap(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return np.nan


def _named_by_place(marker: Marker) -> Marker:
    """Names a marker by its place and its alleles, whichever of them the file counts.

    An insertion and a deletion can have the same two alleles, so their names keep the order.
    """
    if not marker.chromosome:
        return marker
    counted, _, other = marker.alleles.partition("/")
    is_indel = len(counted) != len(other)
    if is_indel:
        alleles = f"{other}>{counted}"
    else:
        alleles = ":".join(sorted([counted, other]))
    return marker._replace(name=f"{marker.chromosome}:{marker.position:.0f}:{alleles}")
