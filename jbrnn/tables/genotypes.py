"""Genotypes in one byte each, whatever file they came from."""

import collections
import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from jbrnn import genetics
from jbrnn.tables import columns
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.limits import require_room
from jbrnn.tables.messages import listed, note
from jbrnn.tables.table import Table

_AT_ONCE = 2**22  # Cells in floats.


class Marker(NamedTuple):
    name: str
    alleles: str = ""  # The one that is counted and the other, as in "A/G". "?" is not known.
    chromosome: str = ""
    position: float = np.nan


@dataclasses.dataclass(frozen=True)
class Genotypes:
    samples: Table  # The file's other columns.
    markers: Sequence[Marker]
    calls: np.ndarray  # (markers, samples), as `genetics.markers` packs them.
    offset: float = 0.0  # What a table's numbers are above the counts.

    @classmethod
    def of_file(
        cls, path: str, samples: dict[str, Sequence], found: Sequence[Marker], calls: np.ndarray
    ) -> "Genotypes":
        """A marker without a name of its own is named by its place and its alleles."""
        if not calls.size:
            raise ValueError(f"{path} has no genotypes.")
        cells = [a if isinstance(a, np.ndarray) else pa.array(a) for a in samples.values()]
        more = {"unit": "sample", "alleles": ("",) * len(cells)}
        table = columns.of_types(path, list(samples), cells, Dialect(), **more)
        repeats = collections.Counter(marker.name for marker in found)

        def named(one: Marker) -> Marker:
            if (repeats[one.name] == 1 and one.name != ".") or not one.chromosome:
                return one
            parts = one.chromosome, f"{one.position:.0f}", *sorted(one.alleles.split("/"))
            return one._replace(name=":".join(parts))

        return cls(table, list(map(named, found)), calls)

    @classmethod
    def of_table(cls, table: Table, names: Sequence[str], offset: float) -> "Genotypes":
        """From columns of allele counts."""
        places = np.array([table.positions[name] for name in names])
        calls, step = np.empty((len(places), len(table)), np.uint8), max(1, _AT_ONCE // len(table))
        for start in range(0, len(places), step):
            own = places[start : start + step]
            counts = table.values[:, own] - offset
            bad = abs(counts - 1) > 1
            bad |= (
                np.isnan(counts) & ~table.gaps(names[start : start + step])
                if table.words[own].any()
                else False
            )
            if bad.any():
                row, j = np.unravel_index(bad.argmax(), bad.shape)
                problem = f"is no count of alleles from {offset:g} to {offset + 2:g}."
                table.refuse(int(row), names[start + j], problem)
            calls[start : start + step] = genetics.markers.packed(counts.T)
        others = np.setdiff1d(np.arange(len(table.names)), places)
        samples = table.some([table.names[j] for j in others], np.arange(len(table)))
        return cls(samples, [Marker(name) for name in names], calls, offset)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(marker.name for marker in self.markers)

    @property
    def alleles(self) -> list[str] | None:
        return [marker.alleles for marker in self.markers] if self.markers[0].alleles else None

    def table(self, rows: int | None = None) -> Table:
        """With a column of floats for each marker, for all samples or for the first."""
        calls, own = self.calls[:, :rows], self.samples
        (p, n), first = calls.shape, len(own.names)
        require_room(own.path, n * p)
        values, step = np.empty((n, first + p)), max(1, _AT_ONCE // n)
        values[:, :first] = own.values[:n]
        for start in range(0, p, step):
            counts = genetics.markers.unpacked(calls[start : start + step])
            values[:, first + start :][:, :step] = counts.T
        return dataclasses.replace(
            own,
            names=(*own.names, *self.names),
            values=values,
            words=np.pad(own.words, (0, p)),
            cells=[*own.cells, *[None] * p],
            alleles=(*(own.alleles or ()), *(self.alleles or ())),
        )

    def of_samples(self, rows: np.ndarray) -> "Genotypes":
        samples = self.samples.some(self.samples.names, rows)
        return dataclasses.replace(self, samples=samples, calls=self.calls[:, rows])

    def keeping(self, kept: np.ndarray) -> "Genotypes":
        if kept.all():
            return self
        if not kept.any():
            raise ValueError(f"{self.samples.path} has no marker left to use.")
        own = [marker for marker, keep in zip(self.markers, kept, strict=True) if keep]
        return dataclasses.replace(self, markers=own, calls=self.calls[kept])

    def without(self, unwanted: npt.ArrayLike, why: str, besides: Collection[str]) -> "Genotypes":
        """With a note. `besides` are names to keep all the same, which a saved model has."""
        out = np.array(unwanted) & np.array([name not in besides for name in self.names])
        if out.any():
            names = listed(np.array(self.names)[out], 3)
            note(f"{self.samples.path}: left out the markers {why}: {names}.")
        return self.keeping(~out)

    def require_calls(self) -> None:
        if (gaps := genetics.markers.totals(self.calls)[1] < len(self.samples)).any():
            marker, table = int(gaps.argmax()), self.samples
            row = table.line(int(np.argmax(self.calls[marker] == genetics.markers.MISSING)))
            raise ValueError(
                f"{table.path}, {table.unit} {row}, column {self.names[marker]!r} has no value. "
                "Pass --impute to fill gaps with the training rows' means."
            )

    def passing(self, frequency: float, call_rate: float) -> np.ndarray:
        """Which markers have at least this frequency of the rarer allele, and this call rate."""
        if not (frequency or call_rate):
            return np.ones(len(self.calls), bool)
        sums, called = genetics.markers.totals(self.calls)
        rarer = np.minimum(sums, 2 * called - sums) / np.maximum(2 * called, 1)
        return (rarer >= frequency - 1e-12) & (called / len(self.samples) >= call_rate - 1e-12)


def as_table(source: Table | Genotypes, rows: int | None = None) -> Table:
    """A table as it is, or the genotypes' `table`."""
    return source.table(rows) if isinstance(source, Genotypes) else source


def counted_in(table: Table, names: Sequence[str]) -> tuple[list[str], float, bool]:
    """Those of these columns that could count alleles, their offset, and whether all are binary.

    They hold 0 to 2, or -1 to 1 as rrBLUP has them. A fifth of the cells may be imputed dosages.
    """
    places, (n, _) = np.array([table.positions[name] for name in names], int), table.values.shape
    low, high, whole = np.zeros((3, len(places)))
    for start in range(0, len(places), step := max(1, _AT_ONCE // n)):
        values, own = table.values[:, places[start : start + step]], slice(start, start + step)
        low[own], high[own] = np.fmin.reduce(values), np.fmax.reduce(values)
        whole[own] = np.mean(~(values % 1 > 0), axis=0)
    offset = -1.0 if np.sum(low == -1) > np.sum(high == 2) else 0.0
    fits = ~(low < offset) & ~(high > offset + 2) & (table.words[places] == 0)
    if not fits.any() or whole[fits].mean() < 0.8:
        return [], offset, False
    found = [name for name, keep in zip(names, fits, strict=True) if keep]
    return found, offset, not np.any(high[fits] - low[fits] > 1)


def require_counts(path: str, place: str, counts: np.ndarray) -> None:
    if (bad := abs(counts - 1) > 1.001).any():
        raise ValueError(f"{path}, {place}: {counts[bad][0]:g} is no count of alleles from 0 to 2.")
