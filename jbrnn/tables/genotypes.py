"""Genotypes in one byte each, whatever file they came from."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from jbrnn.core import packed_calls
from jbrnn.tables.limits import require_room
from jbrnn.tables.messages import listed, note, setting
from jbrnn.tables.table import Table

PLOIDIES = 2, 4, 6

_AT_ONCE = 2**22  # Cells in floats.
_NEARLY_ALL = 0.9  # Of a table's columns.
_MISSING_CODES = 5, 9, 99, 999, -9, -99, -999, -1, 3  # What programs write for a missing call.


class Marker(NamedTuple):
    name: str
    alleles: str = ""  # The one that is counted and the other, as in "A/G". "?" is not known.
    chromosome: str = ""
    position: float = np.nan


class Coding(NamedTuple):
    """How a plain table writes genotypes: as offset + scale * count, for a count from 0 to 2.

    `missing` is a number that stands for a missing call.
    """

    offset: float = 0.0
    scale: float = 1.0
    missing: float | None = None


class Counts(NamedTuple):
    """The columns of a plain table that could count alleles.

    Attributes:
        names: Of those columns.
        coding: That of all of them.
        is_binary: Whether none has more than two values, as indicators have.
        is_usual: Whether they are a diploid's whole counts. Ratings could pass for the others.
    """

    names: list[str]
    coding: Coding
    is_binary: bool
    is_usual: bool


@dataclasses.dataclass(frozen=True)
class Genotypes:
    samples: Table  # The file's other columns.
    markers: Sequence[Marker]
    calls: np.ndarray  # (markers, samples), as `packed_calls` has them.
    coding: Coding = dataclasses.field(default_factory=Coding)

    @classmethod
    def of_table(cls, table: Table, names: Sequence[str], coding: Coding) -> "Genotypes":
        """Packs these columns of allele counts."""
        positions = np.array([table.positions[name] for name in names])
        calls = np.empty((len(positions), len(table)), np.uint8)
        for block in _blocks(len(positions), len(table)):
            values = table.values[:, positions[block]]
            counts = (_without(values, coding.missing) - coding.offset) / coding.scale
            is_bad = abs(counts - 1) > 1
            if table.words[positions[block]].any():
                is_bad |= np.isnan(values) & ~table.gaps(names[block])
            if is_bad.any():
                row, j = np.unravel_index(is_bad.argmax(), is_bad.shape)
                most = coding.offset + 2 * coding.scale
                problem = f"is no count of alleles from {coding.offset:g} to {most:g}."
                table.refuse(int(row), names[block][j], problem)
            calls[block] = packed_calls.packed(counts.T)
        others = np.setdiff1d(np.arange(len(table.names)), positions)
        samples = table.some([table.names[j] for j in others], np.arange(len(table)))
        return cls(samples, [Marker(name) for name in names], calls, coding)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(marker.name for marker in self.markers)

    @property
    def alleles(self) -> list[str] | None:
        if self.markers[0].alleles:
            return [marker.alleles for marker in self.markers]
        return None

    def table(self, rows: int | None = None) -> Table:
        """Returns a table with a column of floats for each marker, of all samples or the first."""
        calls = self.calls[:, :rows]
        count, n = calls.shape
        samples = self.samples
        require_room(samples.path, n * count)
        values = np.empty((n, len(samples.names) + count))
        of_samples, of_markers = np.split(values, [len(samples.names)], axis=1)
        of_samples[:] = samples.values[:n]
        for block in _blocks(count, n):
            of_markers[:, block] = packed_calls.unpacked(calls[block]).T
        return dataclasses.replace(
            samples,
            names=(*samples.names, *self.names),
            values=values,
            words=np.pad(samples.words, (0, count)),
            cells=[*samples.cells, *[None] * count],
            alleles=(*(samples.alleles or ()), *(self.alleles or ())),
        )

    def of_samples(self, rows: np.ndarray) -> "Genotypes":
        samples = self.samples.some(self.samples.names, rows)
        return dataclasses.replace(self, samples=samples, calls=self.calls[:, rows])

    def keeping(self, is_kept: np.ndarray) -> "Genotypes":
        if is_kept.all():
            return self
        if not is_kept.any():
            raise ValueError(f"{self.samples.path} has no marker left to use.")
        kept = list(itertools.compress(self.markers, is_kept))
        return dataclasses.replace(self, markers=kept, calls=self.calls[is_kept])

    def without(self, unwanted: npt.ArrayLike, why: str, besides: Collection[str]) -> "Genotypes":
        """Leaves markers out, with a note. `besides` has those of a saved model, which stay."""
        is_out = np.array(unwanted) & np.array([name not in besides for name in self.names])
        if is_out.any():
            names = listed(np.array(self.names)[is_out], 3)
            note(f"{self.samples.path}: left out the markers {why}: {names}.")
        return self.keeping(~is_out)

    def require_calls(self) -> None:
        """Refuses a missing call."""
        has_gap = packed_calls.totals(self.calls)[1] < len(self.samples)
        if has_gap.any():
            marker = int(has_gap.argmax())
            row = int(np.argmax(self.calls[marker] == packed_calls.MISSING))
            raise ValueError(
                f"{self.samples.row_place(row)}, column {self.names[marker]!r} has no value. Pass "
                f"{setting('impute', True)} to fill gaps with the training rows' means."
            )

    def passing(self, frequency: float, call_rate: float) -> np.ndarray:
        """Returns which markers have this frequency of the rarer allele and this call rate."""
        if not (frequency or call_rate):
            return np.ones(len(self.calls), bool)
        sums, called = packed_calls.totals(self.calls)
        rarer = np.minimum(sums, 2 * called - sums) / np.maximum(2 * called, 1)
        return (rarer >= frequency - 1e-12) & (called / len(self.samples) >= call_rate - 1e-12)


def as_table(source: Table | Genotypes, rows: int | None = None) -> Table:
    """Returns a table as it is, or the genotypes' `table`."""
    return source.table(rows) if isinstance(source, Genotypes) else source


def counts_in(table: Table, names: Sequence[str]) -> Counts | None:
    """Returns those of these columns that could count alleles, if any could.

    They run from 0 to the ploidy or to 1, or from -1 to 1 as rrBLUP has them. They are whole or
    in halves, apart from a fifth of the cells, which may be imputed dosages.
    """
    positions = np.array([table.positions[name] for name in names], int)
    low, high = _extremes(table, positions)
    missing = _missing_code(table, positions, low, high)
    if missing is not None:
        low, high = _extremes(table, positions, missing)
    whole, halves = np.zeros((2, len(positions)))
    for block in _blocks(len(positions), len(table)):
        with np.errstate(invalid="ignore"):
            fractions = table.values[:, positions[block]] % 1
        whole[block] = np.mean(~(fractions > 0), axis=0)
        halves[block] = np.mean(fractions == 0.5, axis=0)
    coding = _coding(low, high, has_halves=bool(np.sum(halves) > 0.05 * len(halves)))
    coding = coding._replace(missing=missing)
    could_count = ~(low < coding.offset) & ~(high > coding.offset + 2 * coding.scale)
    could_count &= table.words[positions] == 0
    if not could_count.any() or np.mean((whole + halves)[could_count]) < 0.8:
        return None
    return Counts(
        list(itertools.compress(names, could_count)),
        coding,
        is_binary=not np.any((high - low)[could_count] > 1),
        is_usual=coding.scale == 1 and missing is None and whole[could_count].mean() >= 0.8,
    )


def missing_code(table: Table, names: Sequence[str]) -> float | None:
    """Returns the number, such as 5 or -9, that alone lies outside these columns' counts."""
    positions = np.array([table.positions[name] for name in names], int)
    return _missing_code(table, positions, *_extremes(table, positions))


def review_coding(path: str, coding: Coding) -> None:
    """Names a coding that is not the usual one. Refuses a 3, which could also be a count."""
    if coding.missing == 3:
        raise ValueError(
            f"{path} looks like genotypes from 0 to 2, but also holds 3. If that marks a missing "
            f"call, write NA or 5 instead. For other data, pass {setting('kernel', 'auto')}."
        )
    if coding.missing is not None:
        note(f"{path}: {coding.missing:g} among the genotypes is taken for a missing call.")
    if coding.scale != 1:
        note(f"{path}: the genotypes are taken to run from 0 to {2 * coding.scale:g}.")


def _extremes(
    table: Table, positions: np.ndarray, code: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each column's least and greatest number, apart from a code for missing calls."""
    low, high = np.zeros((2, len(positions)))
    for block in _blocks(len(positions), len(table)):
        values = _without(table.values[:, positions[block]], code)
        low[block] = np.fmin.reduce(values)
        high[block] = np.fmax.reduce(values)
    return low, high


def _missing_code(
    table: Table, positions: np.ndarray, low: np.ndarray, high: np.ndarray
) -> float | None:
    """Returns the first code among the columns' extremes without which they are a diploid's."""
    for code in _MISSING_CODES:
        holds_code = (low == code) | (high == code)
        if code == -1:  # It is a count where the counts end at 1.
            holds_code &= high == 2
        fewest = 3 if code == 3 else 1  # A column from 0 to 3 could well be a covariate.
        if holds_code.sum() < fewest:
            continue
        least, greatest = _extremes(table, positions, code)
        are_counts = ~(least < -1) & ~(greatest > 2)
        are_genotypes = are_counts.mean() >= _NEARLY_ALL and np.mean(least <= 0) > 0.5
        if are_genotypes and np.sum(holds_code & are_counts) >= fewest:
            return code
    return None


def _without(values: np.ndarray, code: float | None) -> np.ndarray:
    return values if code is None else np.where(values == code, np.nan, values)


def _coding(low: np.ndarray, high: np.ndarray, *, has_halves: bool) -> Coding:
    """Returns the narrowest coding that holds nearly all columns, from their extremes."""
    if np.sum(low == -1) > np.sum(high == 2):
        return Coding(offset=-1.0)
    # Ratings begin at 1, whereas most markers have an animal without the counted allele.
    has_zeros = 2 * np.sum(low == 0) > len(low)
    for most in (1, *PLOIDIES) if has_halves else PLOIDIES:
        if has_zeros and np.sum(~(high > most)) >= _NEARLY_ALL * len(high):
            return Coding(scale=most / 2)
    return Coding()


def _blocks(markers: int, samples: int) -> list[slice]:
    size = max(1, _AT_ONCE // samples)
    return [slice(start, start + size) for start in range(0, markers, size)]
