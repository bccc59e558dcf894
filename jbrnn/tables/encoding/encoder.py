"""How a table's inputs become the numbers that a model takes, which are its features."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jbrnn.core import gaps, padding
from jbrnn.tables import dates, meaning, units
from jbrnn.tables.encoding import alleles, calendar, percentages
from jbrnn.tables.limits import require_room
from jbrnn.tables.messages import listed, note, setting
from jbrnn.tables.table import Table, codes_of, numbered

Impute: TypeAlias = bool | Literal["auto"]

ANIMAL = "the animal's number"  # A column that a table of records gets.
SPARE = "spare feature"

# A record has these entries even where they are empty.
_ALWAYS_RECORDED = (
    *("header", "named", "inputs", "identifiers", "targets", "weights", "categories", "alleles"),
    *("impute", "means", "scales", "code_page"),
)
_NEW_LEVEL = -0.5  # No training row has this code.


class Source(NamedTuple):
    """What a feature stands for.

    Attributes:
        column: The input, or SPARE.
        part: None for its number, "" for its gaps, a category or a part of the calendar, or the
            number of a spare feature, which is always 0.
    """

    column: str
    part: str | int | None = None

    @property
    def is_spare(self) -> bool:
        return isinstance(self.part, int)

    @property
    def name(self) -> str:
        if self.part is None:
            return self.column
        if isinstance(self.part, int):
            spare = padding.spare_name(self.part)
            return spare if self.column == SPARE else f"{self.column}={spare}"
        if self.part:
            return f"{self.column}={self.part}"
        return f"{self.column} is missing"


@dataclasses.dataclass(frozen=True)
class Encoder:
    """What was learned from the training rows. A model file keeps it among its notes.

    Attributes:
        header: All of the training table's columns.
        named: Whether those names are the table's own.
        inputs, identifiers, targets, weights: The columns of each role.
        categories: Those of each input that has any.
        alleles: Of each input, where they are markers.
        impute: "auto" fills gaps with a note, True without one, and False refuses them.
        means: Of each feature.
        scales: What each feature is divided by after its mean is taken off, if it is scaled.
        dates: The order of day and month in each input of dates.
        units: Of the inputs and the targets that have one.
        booleans: The inputs of truth values.
        indicators: The inputs whose gaps have a feature of their own.
        ignored: The inputs that keep their place, and are always 0.
        averages: Whether a gap among categories is predicted as an unknown category.
        missing: The user's own marks for gaps, which hold for new tables too.
        fixed: The inputs that are fixed effects. The first category of each has no feature.
        levels: Those of each random effect.
        absorbed: Those of a fixed effect that has too many for a feature each. It is no input.
        coded: The categories of each input that has too many for a feature each.
        animals: Those that ANIMAL numbers.
        exposure: The input that counts are in proportion to.
        noise: The columns of the targets' known variances.
        cycles: Those of the calendar, for each input of dates.
        spreads: For a column of numbers, a few equally likely values. Those of an input are less
            its mean.
        spare_categories: How many spare features follow an input's categories.
        spare: How many follow all inputs.
        code_page: The training file's encoding, unless that was Unicode.
    """

    header: Sequence[str]
    named: bool
    inputs: Sequence[str]
    identifiers: Sequence[str] = ()
    targets: Sequence[str] = ()
    weights: str | None = None
    categories: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    alleles: Sequence[str] | None = None
    impute: Impute = False
    means: Sequence[float] | None = None
    scales: Sequence[float] | None = None
    dates: Mapping[str, str] = dataclasses.field(default_factory=dict)
    units: Mapping[str, str] = dataclasses.field(default_factory=dict)
    booleans: Sequence[str] = ()
    indicators: Sequence[str] = ()
    ignored: Sequence[str] = ()
    averages: bool = False
    missing: Sequence[str] = ()
    fixed: Sequence[str] = ()
    levels: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    absorbed: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    coded: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    animals: Sequence[str] = ()
    exposure: str | None = None
    noise: Sequence[str] = ()
    cycles: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    spreads: Mapping[str, Sequence[float]] | None = None
    spare_categories: Mapping[str, int] = dataclasses.field(default_factory=dict)
    spare: int = 0
    code_page: str | None = None

    @classmethod
    def of_numbers(
        cls, names: Sequence[str] | None, means: np.ndarray, impute: Impute
    ) -> "Encoder":
        """Returns the encoder of a model that was fitted on an array."""
        inputs = names or numbered(len(means))
        return cls(inputs, bool(names), inputs, impute=impute, means=means.tolist())

    @functools.cached_property
    def numeric(self) -> list[str]:
        """The inputs that are one feature each. They come first."""
        return [
            name for name in self.inputs if name not in self.categories and name not in self.coded
        ]

    @functools.cached_property
    def sources(self) -> list[Source]:
        """What each feature stands for."""
        sources = [Source(name) for name in self.numeric]
        for name in self.categories:
            sources += [Source(name, category) for category in self._indicated(name)]
            sources += [Source(name, i + 1) for i in range(self.spare_categories.get(name, 0))]
        for name, cycles in self.cycles.items():
            sources += [Source(name, part) for part in calendar.names(cycles)]
        sources += [Source(name, "") for name in self.indicators]
        sources += [Source(SPARE, i + 1) for i in range(self.spare)]
        return sources + [Source(name) for name in self.codes]

    @property
    def features(self) -> tuple[str, ...]:
        """The features' names."""
        return tuple(source.name for source in self.sources)

    @functools.cached_property
    def positions(self) -> dict[str, list[int]]:
        """The features of each input."""
        positions: dict[str, list[int]] = {name: [] for name in (*self.inputs, *self.codes)}
        for j, source in enumerate(self.sources):
            positions.setdefault(source.column, []).append(j)
        return positions

    @property
    def codes(self) -> list[str]:
        """The columns whose one feature numbers a level or an animal. They come last."""
        return [*self.coded, *self.absorbed, *self.levels, *[ANIMAL] * bool(self.animals)]

    @property
    def is_mixed(self) -> bool:
        """Whether the user has asked for random effects."""
        return bool(self.levels or self.animals)

    @property
    def labels(self) -> dict[str, Sequence[str]]:
        """The categories or the levels of each column that has any."""
        return {**self.categories, **self.coded, **self.absorbed, **self.levels}

    @property
    def effects(self) -> list[str]:
        """The columns that belong to a record: the fixed effects and the exposure."""
        return [*self.fixed, *self.absorbed, *filter(None, [self.exposure])]

    @property
    def free(self) -> list[int]:
        """The features that are neither codes nor those of `effects`."""
        effects = set(self.effects)
        uncoded = self.sources[: len(self.sources) - len(self.codes)]
        return [j for j, source in enumerate(uncoded) if source.column not in effects]

    @property
    def fixed_features(self) -> list[int]:
        return [j for name in self.fixed for j in self.positions[name]]

    @property
    def markers(self) -> dict[str, str]:
        """The alleles of each input, or "" if it has none."""
        return dict(zip(self.inputs, self.alleles or [""] * len(self.inputs), strict=True))

    @property
    def is_plain(self) -> bool:
        """Whether each column is a number, and is its own feature."""
        converted = self.labels or self.dates or self.units or self.booleans or self.indicators
        return not converted and len(self.inputs) == len(self.header)

    def encode(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """Returns what the model takes for these rows, with notes on what had to be filled in."""
        x = self.finished(self.raw(table, rows))
        self.note_gaps(table, rows)
        self._note_new_categories(table, rows)
        self._note_other_units(table, rows)
        return x

    def raw(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """Returns the features of some rows, with NaN for gaps and for unknown categories."""
        require_room(table.path, len(rows) * len(self.sources))
        if not self.impute:
            self._refuse_gaps(table, rows)
        parts = [self._numbers(table, rows)]
        for name, known in self.categories.items():
            codes = codes_of(table.labels(name)[rows], known)[:, None]
            indicated = np.arange(len(known) - len(self._indicated(name)), len(known))
            parts.append(np.where(np.isnan(codes), np.nan, codes == indicated))
            parts.append(np.zeros((len(rows), self.spare_categories.get(name, 0))))
        for name, cycles in self.cycles.items():
            days = dates.local_days(table, name, self.dates[name])[rows]
            parts.append(calendar.features(days, cycles))
        if self.indicators:
            parts.append(table.gaps(self.indicators)[rows])
        if self.spare:
            parts.append(np.zeros((len(rows), self.spare)))
        for name, known in {**self.coded, **self.absorbed, **self.levels}.items():
            codes = codes_of(table.labels(name)[rows], known)
            # In training, each gap is a level of its own, and in a fixed effect all share one.
            unknown: Any = -1 - rows
            if name in self.absorbed:
                codes -= 1  # The first level is the reference.
                unknown = len(known) - 1
            unknown = unknown if self.means is None else _NEW_LEVEL
            parts.append(np.where(np.isnan(codes), unknown, codes)[:, None])
        if self.animals:
            parts.append(table.column(ANIMAL)[rows, None])
        return np.hstack(parts) if len(parts) > 1 else parts[0]

    def finished(self, raw: np.ndarray) -> np.ndarray:
        """Returns what the model takes, from what `raw` gave."""
        means = np.array(self.means)
        x = gaps.fill(raw, means)
        return x if self.scales is None else (x - means) / np.array(self.scales)

    def with_means(self, raw: np.ndarray, weights: np.ndarray) -> "Encoder":
        means = gaps.means(gaps.without_wild_values(raw), weights)
        return dataclasses.replace(self, means=means.tolist())

    def with_spreads(self, raw: np.ndarray) -> "Encoder":
        """Returns the encoder with the values that a gap in each input of numbers may hide."""
        spreads = gaps.spreads(gaps.without_wild_values(raw[:, : len(self.numeric)]))
        by_input = dict(zip(self.numeric, spreads.T.tolist(), strict=True))
        return dataclasses.replace(self, spreads={**(self.spreads or {}), **by_input})

    def with_impute(self, impute: Impute | None) -> "Encoder":
        if impute in (None, self.impute):
            return self
        return dataclasses.replace(self, impute=impute)

    def gaps(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """Returns which cells are empty, (rows, inputs)."""
        is_empty = table.gaps(self.inputs)[rows]
        is_empty[:, [self.inputs.index(name) for name in self.ignored]] = False
        return is_empty

    def note_gaps(self, table: Table, rows: np.ndarray) -> None:
        if self.impute != "auto":
            return
        counts = self.gaps(table, rows).sum(axis=0)
        if counts.any():
            names = listed(itertools.compress(self.inputs, counts), 4)
            filled = "1 gap" if counts.sum() == 1 else f"{counts.sum():,} gaps"
            note(f"{table.path}: filled {filled} in {names} from the training rows.")

    def record(self) -> dict[str, Any]:
        """Returns plain values, from which `Encoder(**record)` makes the encoder again."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        record = {name: each for name, each in values.items() if each or name in _ALWAYS_RECORDED}
        return record if self.spreads is None else record | {"spreads": self.spreads}

    def _indicated(self, name: str) -> Sequence[str]:
        """Returns the categories that have a feature."""
        if name in self.fixed:
            return self.categories[name][1:]
        return self.categories[name]

    def _refuse_gaps(self, table: Table, rows: np.ndarray) -> None:
        is_empty = self.gaps(table, rows)
        if is_empty.any():
            row, j = divmod(int(is_empty.argmax()), len(self.inputs))
            remedy = table.advice(
                f". Pass {setting('impute', True)} to fill gaps with the training rows' means.",
                f" (NaN). Fill it in, or pass {setting('impute', 'auto')} for the training mean.",
            )
            raise ValueError(f"{table.place(rows[row], self.inputs[j])} has no value{remedy}")

    def _numbers(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """Returns the features of the `numeric` inputs. A whole table of numbers is not copied."""
        positions = np.array([table.positions[name] for name in self.numeric], int)
        with_words = (table.names[j] for j in positions[table.words[positions] > 0])
        converted = {*self.dates, *self.ignored, *self.units, *with_words}
        converted.intersection_update(self.numeric)
        is_whole = all(map(np.array_equal, (rows, positions), map(np.arange, table.values.shape)))
        if is_whole and not converted and not self.alleles:
            x = table.values
        else:
            x = table.values[np.ix_(rows, positions)]
        for name in sorted(converted, key=self.positions.__getitem__):
            x[:, self.positions[name][0]] = self._converted(table, name)[rows]
        is_infinite = np.isinf(x)
        if is_infinite.any():
            row, j = np.unravel_index(is_infinite.argmax(), x.shape)
            place = table.place(rows[row], self.numeric[j])
            raise ValueError(f"{place} is infinite. Correct or empty it.")
        if self.alleles and table.alleles and self.means is not None:
            markers = self.markers
            trained = alleles.Counted({name: markers[name] for name in self.numeric}, self.means)
            given = [table.alleles[j] for j in positions]
            is_flipped = alleles.flipped(table.path, trained, given, lambda j: x[:, j])
            x[:, is_flipped] = 2 - x[:, is_flipped]
        return x

    def _converted(self, table: Table, name: str) -> np.ndarray:
        if name in self.ignored:
            return np.zeros(len(table))
        if name in self.dates:
            return dates.days(table, name, self.dates[name])
        unit = self.units.get(name, "")
        if self.means is None:
            return meaning.numbers(table, name, unit, meaning.for_categories())
        usual = self.means[self.positions[name][0]] + np.array((self.spreads or {}).get(name, [0]))
        return percentages.as_trained(table, name, meaning.numbers(table, name, unit), unit, usual)

    def _note_new_categories(self, table: Table, rows: np.ndarray) -> None:
        def note_unseen(name: str, known: Sequence[str], treatment: str) -> None:
            unseen = sorted(set(table.labels(name)[rows]) - {"", *known})
            if unseen:
                note(
                    f"{table.path}: column {name!r} has {listed(unseen, 4)}, which the model has "
                    f"not learned. Each is predicted as {treatment}."
                )

        for name, known in {**self.categories, **self.coded, **self.absorbed}.items():
            if known:
                note_unseen(name, known, "an unknown category")
        if not self.animals:  # In a herd, each new animal is a new level.
            for name, known in self.levels.items():
                note_unseen(name, known, "a new level, with an effect of 0")

    def _note_other_units(self, table: Table, rows: np.ndarray) -> None:
        """Notes a unit that only one of the two tables names. `percentages` has dealt with %."""
        converted = {*self.units, *self.dates, *self.ignored}
        for name in filter(table.has_words, self.numeric):
            unit = None if name in converted else units.of(table, name)
            if unit and unit != "%":
                note(f"{table.path}: {name!r} is in {unit!r}. The training rows named no unit.")
        for name, unit in self.units.items():
            is_bare = name in self.inputs and not table.has_words(name)
            if is_bare and unit != "%" and np.nan_to_num(table.column(name)[rows]).any():
                note(f"{table.path}: {name!r} names no unit. A 1 in it is taken for 1 {unit}.")
