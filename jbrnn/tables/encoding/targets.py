"""What is to be predicted: numbers, or classes as their positions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jbrnn.core.labels import MOST_CLASSES
from jbrnn.tables import meaning
from jbrnn.tables.encoding import percentages
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.encoding.matching import Match
from jbrnn.tables.io import plink
from jbrnn.tables.messages import listed, note, setting
from jbrnn.tables.table import Table, codes_of, label, note_look_alikes


@dataclasses.dataclass(frozen=True)
class Targets:
    """The columns to predict.

    Attributes:
        names: Of the columns.
        classes: Their text, in order, if the one column holds classes.
        units: Of the columns that have one.
        usual: Some equally likely training values of each column, once a model has been fitted.
    """

    names: Sequence[str]
    classes: Sequence[str] | None = None
    units: Mapping[str, str] = dataclasses.field(default_factory=dict)
    usual: Mapping[str, Sequence[float]] | None = None

    @classmethod
    def of_numbers(cls, table: Table, names: Sequence[str]) -> "Targets":
        units = {name: meaning.of(table, name).unit for name in names}
        return cls(names, None, {name: unit for name, unit in units.items() if unit})

    @classmethod
    def of_classes(
        cls, records: Match, names: Sequence[str], order: Sequence[str] | None, *, ordered: bool
    ) -> "Targets":
        """Takes the classes in the user's `order`, or else those of the matched rows, sorted."""
        table = records.table
        if len(names) > 1:
            raise ValueError(
                f"Classes are fitted one column at a time, not {listed(names)} together."
            )
        (name,) = names
        if order is None:
            present = set(table.labels(name)[records.rows[records.rows >= 0]]) - {""}
            classes = _sorted(present, table, name, ordered=ordered)
        else:
            classes = [label(each.strip()) for each in order]
        if len(set(classes) - {""}) < len(classes):
            example = setting("order", "low,medium,high")
            raise ValueError(f"{setting('order')} must list each class once, as in {example}.")
        if not 2 <= len(classes) <= MOST_CLASSES:
            raise ValueError(
                f"{table.path}: column {name!r} needs 2 to {MOST_CLASSES} classes, and has "
                f"{len(classes):,}: {listed(classes, 4)}. If these are numbers, write them plainly."
            )
        if len(classes) == len(table) > 10:
            raise ValueError(f"{table.path}: no two rows share a class in {name!r}.")
        note_look_alikes(table, name, classes)
        return cls(names, classes)

    def as_learned(self, encoder: Encoder) -> "Targets":
        """Returns them for new rows, with the training rows' units and sizes."""
        spreads = encoder.spreads or {}
        names = set(self.names).intersection(spreads).difference(encoder.inputs)
        usual = {name: spreads[name] for name in names}
        return dataclasses.replace(self, units=encoder.units, usual=usual)

    @property
    def labels(self) -> list[Any]:
        """The classes as a model holds them: as numbers, if that loses nothing."""
        assert self.classes is not None
        for kind in (int, float):
            try:
                values = [kind(text) for text in self.classes]
            except ValueError:
                continue
            are_small = all(abs(value) < 2**31 for value in values)
            if are_small and [label(str(value)) for value in values] == list(self.classes):
                return values
        return list(self.classes)

    def read(self, records: Match, names: Sequence[str] | None = None) -> np.ndarray:
        """Returns (n, targets) for the rows of the inputs, with NaN where there is none.

        `names` are the targets' columns in this table, if it calls them otherwise.
        """
        table = records.table
        names = names or self.names
        if self.classes is None:
            columns = [self._numbers(table, *pair) for pair in zip(names, self.names, strict=True)]
            return records.spread(np.column_stack(columns))
        cells = table.labels(names[0])
        codes = codes_of(cells, self.classes)
        is_unknown = (np.isnan(codes) & (cells != ""))[records.rows] & (records.rows >= 0)
        if is_unknown.any():
            row = records.rows[is_unknown.argmax()]
            raise ValueError(
                f"{table.place(row, names[0])}: {cells[row]!r} is not among the classes "
                f"{listed(self.classes)}."
            )
        return records.spread(codes[:, None])

    def _numbers(self, table: Table, column: str, target: str) -> np.ndarray:
        unit = self.units.get(target, "")
        remedy = f"For classes, see {setting('likelihood')}."
        values = meaning.finite_numbers(table, column, unit, remedy)
        if self.usual is None:
            return values
        usual = np.array(self.usual[target]) if target in self.usual else None
        return percentages.as_trained(table, column, values, unit, usual)


def choose(
    records: Match, given: Sequence[str], *, own_file: bool, besides: Sequence[str]
) -> list[str]:
    """Returns the columns that the user names, or those that the table leaves no doubt about.

    Args:
        records: The table that holds the targets.
        given: The user's names or positions.
        own_file: Whether that table is another than the inputs'.
        besides: Its columns that have other roles.
    """
    table = records.table
    if given:
        return list(dict.fromkeys(table.find(name, "target") for name in given))
    if table.alleles:
        traits = [name for name in plink.PHENOTYPES if name in table.positions]
        if not traits:
            raise ValueError(f"{table.path} has no traits. Give a table of records after it.")
        return traits
    free = [name for name in table.names if name not in (*records.keys, *besides)]
    if own_file and len(table.names) == 1:
        return list(table.names)
    if own_file and len(free) == 1:
        return free
    if own_file and free and not table.named and not records.keys:
        _refuse_decimal_commas(table)
        return free
    if table.named:
        choices = listed(free)
    else:
        choices = f"a position from 1 to {len(table.names)}, or last"
    raise ValueError(
        f"Say which column of {table.path} to predict, with {setting('target')}: {choices}."
    )


def are_text(table: Table, names: Sequence[str]) -> bool:
    """Returns whether any of these columns holds words or declared categories."""
    meanings = {name: meaning.of(table, name) for name in names}
    return any(
        kind.is_category or (table.is_text(name) and not kind.unit)
        for name, kind in meanings.items()
    )


def note_marks(table: Table, names: Sequence[str], y: np.ndarray) -> None:
    """Notes a number that marks gaps by custom, among values that are otherwise never negative."""
    for name, column in zip(names, y.T, strict=True):
        negative = np.unique(column[column < 0])
        if len(negative) == 1 and negative[0] in (-99, -999, -9999):
            mark = f"{negative[0]:g}"
            remedy = setting("missing", mark)
            note(f"{table.path}: {mark} in {name!r} is taken as a number. For a gap, {remedy}.")


def _sorted(present: set[str], table: Table, name: str, *, ordered: bool) -> list[str]:
    try:
        return sorted(present, key=float)
    except ValueError:
        if ordered and len(present) > 2:
            raise ValueError(
                f"{table.path}: the classes of {name!r} are words, {listed(sorted(present))}. Give "
                f"them from lowest to highest, as in {setting('order', 'low,medium,high')}."
            ) from None
        return sorted(present)


def _refuse_decimal_commas(table: Table) -> None:
    are_whole = not np.any(table.values % 1) and np.all(table.values[:, -1] >= 0)
    if len(table.names) == 2 and table.unit == "line" and are_whole:
        raise ValueError(
            f"{table.path} could be two columns, or one with decimal commas. Pass "
            f"{setting('decimal', ',')} for one, or {setting('target', 1)} {setting('target', 2)} "
            "for two."
        )
