"""How a table's inputs become the numbers that a model takes, which are its features."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from jbrnn.core import gaps
from jbrnn.tables import alignment, calendar, dates, meaning, units
from jbrnn.tables.limits import require_room
from jbrnn.tables.messages import listed, note
from jbrnn.tables.table import Table, codes_of, numbered

Impute: TypeAlias = bool | Literal["auto"]
# An input, with None for its number, "" for its gaps, or a category or a part of the calendar.
Source: TypeAlias = tuple[str, str | None]

ANIMAL = "the animal's number"  # A column that a table of records gets.

_OPTIONAL = (
    *("dates", "units", "booleans", "indicators", "ignored", "averages", "missing"),
    *("fixed", "levels", "animals", "exposure", "noise", "cycles"),
)


@dataclasses.dataclass(frozen=True)
class Encoder:
    """What was learned from the training rows. A model file keeps it among its notes."""

    header: Sequence[str]  # All of that table's columns.
    named: bool
    inputs: Sequence[str]
    identifiers: Sequence[str] = ()
    targets: Sequence[str] = ()
    weights: str | None = None
    categories: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    alleles: Sequence[str] | None = None  # Of each input.
    impute: Impute = False  # "auto" fills gaps with a note, and True without one.
    means: Sequence[float] | None = None  # Of each feature, like the next.
    scales: Sequence[float] | None = None  # What it is divided by, after its mean is taken off.
    dates: Mapping[str, str] = dataclasses.field(default_factory=dict)  # With their orders.
    units: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Of the targets too.
    booleans: Sequence[str] = ()
    indicators: Sequence[str] = ()  # The inputs whose gaps have a feature of their own.
    ignored: Sequence[str] = ()  # The inputs that keep their place, and are always 0.
    averages: bool = False  # Whether a gap among categories is predicted as an unknown one.
    missing: Sequence[str] = ()  # The user's own marks for gaps, which hold for new tables too.
    fixed: Sequence[str] = ()  # Among the inputs. The first category of each has no feature.
    levels: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)  # Of --random.
    animals: Sequence[str] = ()  # Those that ANIMAL numbers.
    exposure: str | None = None  # Among the inputs.
    noise: Sequence[str] = ()  # The columns of the targets' known variances.
    cycles: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)  # Of the dates.
    # For each input of numbers, its training values less their mean, as a few equally likely ones.
    spreads: Mapping[str, Sequence[float]] | None = None

    @classmethod
    def of_numbers(
        cls, names: Sequence[str] | None, means: np.ndarray, impute: Impute
    ) -> "Encoder":
        """For a model that was fitted on an array."""
        inputs = names or numbered(len(means))
        return cls(inputs, bool(names), inputs, impute=impute, means=means.tolist())

    @functools.cached_property
    def numeric(self) -> list[str]:
        """The inputs that are one feature each. They come first."""
        return [name for name in self.inputs if name not in self.categories]

    @functools.cached_property
    def sources(self) -> list[Source]:
        """What each feature stands for."""
        return [
            *((name, None) for name in self.numeric),
            *(
                (name, one)
                for name, own in self.categories.items()
                for one in own[name in self.fixed :]
            ),
            *(
                (name, part)
                for name, cycles in self.cycles.items()
                for part in calendar.names(cycles)
            ),
            *((name, "") for name in self.indicators),
            *((name, None) for name in self.codes),
        ]

    @property
    def codes(self) -> list[str]:
        """The columns whose one feature numbers a level or an animal. They come last."""
        return [*self.levels, *[ANIMAL] * bool(self.animals)]

    @property
    def effects(self) -> list[str]:
        """The inputs that belong to a record, and are in no kernel and no network."""
        return [*self.fixed, *filter(None, [self.exposure])]

    @property
    def free(self) -> list[int]:
        """The features that are neither codes, fixed effects nor the exposure."""
        own = self.sources[: len(self.sources) - len(self.codes)]
        return [j for j, (name, _) in enumerate(own) if name not in self.effects]

    @property
    def markers(self) -> dict[str, str]:
        """The alleles of each input, or "" if it has none."""
        return dict(zip(self.inputs, self.alleles or [""] * len(self.inputs), strict=True))

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(
            name if part is None else f"{name}={part}" if part else f"{name} is missing"
            for name, part in self.sources
        )

    @property
    def is_plain(self) -> bool:
        """Whether each column is a number, and is its own feature."""
        converted = self.categories or self.dates or self.units or self.booleans or self.indicators
        return not converted and len(self.inputs) == len(self.header)

    @functools.cached_property
    def positions(self) -> dict[str, list[int]]:
        """The features of each input."""
        found: dict[str, list[int]] = {name: [] for name in (*self.inputs, *self.codes)}
        for j, (name, _) in enumerate(self.sources):
            found[name].append(j)
        return found

    def encode(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """What the model takes for these rows, with a note on whatever had to be filled in."""
        x = self.finished(self.raw(table, rows))
        self.note_gaps(table, rows)
        self._note_news(table, rows)
        return x

    def raw(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """The features of some rows, with NaN for gaps and for unknown categories."""
        require_room(table.path, len(rows) * len(self.sources))
        if not self.impute and (missing := self.gaps(table, rows)).any():
            row, j = divmod(int(missing.argmax()), len(self.inputs))
            remedy = table.advice(
                ". Pass --impute to fill gaps with the training rows' means.",
                ' (NaN). Fill it in, or pass impute="auto" for the training rows\' mean.',
            )
            raise ValueError(f"{table.place(rows[row], self.inputs[j])} has no value{remedy}")
        parts = [self._numbers(table, rows)]
        for name, known in self.categories.items():
            codes = codes_of(table.labels(name)[rows], known)[:, None]
            parts.append(
                np.where(
                    np.isnan(codes), np.nan, codes == np.arange(name in self.fixed, len(known))
                )
            )
        for name, cycles in self.cycles.items():
            days = dates.local_days(table, name, self.dates[name])[rows]
            parts.append(calendar.features(days, cycles))
        if self.indicators:
            parts.append(table.gaps(self.indicators)[rows])
        for name, known in self.levels.items():
            # A gap is a level of its own. That of a new row must be none of the training rows'.
            codes = codes_of(table.labels(name)[rows], known)
            parts.append(
                np.where(np.isnan(codes), -1 - rows if self.means is None else -0.5, codes)[:, None]
            )
        if self.animals:
            parts.append(table.column(ANIMAL)[rows, None])
        return np.hstack(parts) if len(parts) > 1 else parts[0]

    def finished(self, x: np.ndarray) -> np.ndarray:
        """From `raw` to what the model takes."""
        x = gaps.fill(x, np.array(self.means))
        return x if self.scales is None else (x - np.array(self.means)) / np.array(self.scales)

    def with_means(self, raw: np.ndarray, weights: np.ndarray) -> "Encoder":
        means = gaps.means(gaps.without_wild_values(raw), weights)
        return dataclasses.replace(self, means=means.tolist())

    def with_spreads(self, raw: np.ndarray) -> "Encoder":
        """Returns the encoder with the values that a gap in each input of numbers may hide."""
        spreads = gaps.spreads(gaps.without_wild_values(raw[:, : len(self.numeric)]))
        return dataclasses.replace(
            self, spreads=dict(zip(self.numeric, spreads.T.tolist(), strict=True))
        )

    def with_impute(self, impute: Impute | None) -> "Encoder":
        return self if impute in (None, self.impute) else dataclasses.replace(self, impute=impute)

    def gaps(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """(rows, inputs): which cells are empty."""
        missing = table.gaps(self.inputs)[rows]
        missing[:, [self.inputs.index(name) for name in self.ignored]] = False
        return missing

    def note_gaps(self, table: Table, rows: np.ndarray) -> None:
        if self.impute == "auto" and (counts := self.gaps(table, rows).sum(axis=0)).any():
            names = listed(itertools.compress(self.inputs, counts), 4)
            filled = "1 gap" if counts.sum() == 1 else f"{counts.sum():,} gaps"
            note(f"{table.path}: filled {filled} in {names} from the training rows.")

    def record(self) -> dict[str, Any]:
        """As plain values, from which `Encoder(**record)` makes it again."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if self.spreads is None:
            del fields["spreads"]
        return {name: value for name, value in fields.items() if value or name not in _OPTIONAL}

    def _numbers(self, table: Table, rows: np.ndarray) -> np.ndarray:
        places = np.array([table.positions[name] for name in self.numeric], int)
        special = {
            *self.dates,
            *self.ignored,
            *(table.names[j] for j in places[table.words[places] > 0]),
        }
        whole = all(map(np.array_equal, (rows, places), map(np.arange, table.values.shape)))
        shared = whole and not special and not self.alleles
        x = table.values if shared else table.values[np.ix_(rows, places)]
        for name in sorted(special, key=self.positions.__getitem__):
            x[:, self.positions[name][0]] = self._converted(table, name)[rows]
        if (infinite := np.isinf(x)).any():
            row, j = np.unravel_index(infinite.argmax(), x.shape)
            place = table.place(rows[row], self.numeric[j])
            raise ValueError(f"{place} is infinite. Correct or empty it.")
        if self.alleles and table.alleles:
            every, given = self.markers, [table.alleles[j] for j in places]
            flipped = alignment.flipped(
                table.path, {name: every[name] for name in self.numeric}, given
            )
            x[:, flipped] = 2 - x[:, flipped]
        return x

    def _converted(self, table: Table, name: str) -> np.ndarray:
        if name in self.ignored:
            return np.zeros(len(table))
        if name in self.dates:
            return dates.days(table, name, self.dates[name])
        remedy = "For categories, name the column in --categorical." * (self.means is None)
        return meaning.numbers(table, name, self.units.get(name, ""), remedy)

    def _note_news(self, table: Table, rows: np.ndarray) -> None:
        """Of the categories and the units that the training rows did not have."""
        for name, known in self.categories.items():
            if known and (unseen := sorted(set(table.labels(name)[rows]) - {"", *known})):
                note(
                    f"{table.path}: column {name!r} has {listed(unseen, 4)}, which the model has "
                    "not learned. Each is predicted as an unknown category."
                )
        converted = {*self.units, *self.dates, *self.ignored}
        for name in filter(table.has_words, self.numeric):
            if name not in converted and (unit := units.of(table, name)):
                note(f"{table.path}: {name!r} is in {unit!r}. The training rows named no unit.")
        for name in (name for name in self.numeric if name in self.units):
            if not table.has_words(name) and np.nan_to_num(table.column(name)[rows]).any():
                unit = self.units[name]
                note(f"{table.path}: {name!r} names no unit. A 1 in it is taken for 1 {unit}.")
