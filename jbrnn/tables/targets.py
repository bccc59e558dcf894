"""What is to be predicted: numbers, or classes as their positions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jbrnn import Model, likelihoods
from jbrnn.core.labels import MOST_CLASSES
from jbrnn.likelihoods import Likelihood
from jbrnn.tables import meaning, plink
from jbrnn.tables.encoder import Encoder
from jbrnn.tables.matching import Match
from jbrnn.tables.messages import listed, note
from jbrnn.tables.table import Table, codes_of, label, note_look_alikes


@dataclasses.dataclass(frozen=True)
class Targets:
    names: Sequence[str]
    classes: Sequence[str] | None = None
    units: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, encoder: Encoder) -> "Targets":
        if model.classes:
            return cls(encoder.targets or ["y"], [label(str(one)) for one in model.classes])
        count = model._targets
        numbered = ["y"] if count == 1 else [f"y{i + 1}" for i in range(count)]
        return cls(encoder.targets or model._layout.outputs or numbered, None, encoder.units)

    @property
    def labels(self) -> np.ndarray:
        """The classes as a model holds them: numbers, if that loses nothing."""
        assert self.classes is not None
        for kind in (int, float):
            try:
                values: list[Any] = [kind(one) for one in self.classes]
            except ValueError:
                continue
            if all(abs(value) < 2**31 for value in values) and all(
                label(str(value)) == one for value, one in zip(values, self.classes, strict=True)
            ):
                return np.array(values)
        return np.array(self.classes)

    def read(self, found: Match, names: Sequence[str] | None = None) -> np.ndarray:
        """(n, targets) for the rows of the inputs, with NaN where there is none."""
        table, names = found.table, names or self.names
        if self.classes is None:
            remedy = "For classes, see --likelihood."
            columns = [
                meaning.finite_numbers(table, name, self.units.get(own, ""), remedy)
                for name, own in zip(names, self.names, strict=True)
            ]
            return found.spread(np.column_stack(columns))
        cells = table.labels(names[0])
        codes = codes_of(cells, self.classes)
        unknown = (np.isnan(codes) & (cells != ""))[found.rows] & (found.rows >= 0)
        if unknown.any():
            row = found.rows[unknown.argmax()]
            raise ValueError(
                f"{table.place(row, names[0])}: {cells[row]!r} is not among the classes "
                f"{listed(self.classes)}."
            )
        return found.spread(codes[:, None])


def choose(
    found: Match, given: Sequence[str], *, own_file: bool, besides: Sequence[str]
) -> list[str]:
    """The columns that --target names, or those that a file of targets leaves no doubt about."""
    table = found.table
    if given:
        return list(dict.fromkeys(table.find(name, "--target") for name in given))
    if table.alleles:
        if own := [name for name in plink.PHENOTYPES if name in table.positions]:
            return own
        raise ValueError(f"{table.path} has no traits. Give a table of records after it.")
    free = [name for name in table.names if name not in (*found.keys, *besides)]
    if own_file and len(table.names) == 1:
        return list(table.names)
    if own_file and (len(free) == 1 or (free and not table.named and not found.keys)):
        if len(free) > 1:
            _refuse_decimal_commas(table)
        return free
    choices = listed(free) if table.named else f"a position from 1 to {len(table.names)}, or last"
    raise ValueError(f"Say which column of {table.path} to predict, with --target: {choices}.")


def learn(
    found: Match, names: list[str], kind: str, order: str | None, nu: float
) -> tuple[Targets, Likelihood]:
    """Text is classes and numbers are numbers, unless `kind` or `order` says otherwise."""
    table = found.table
    meant = {name: meaning.of(table, name) for name in names}
    text = any(
        one.is_category or (table.is_text(name) and not one.unit) for name, one in meant.items()
    )
    numbers = Targets(names, None, {name: one.unit for name, one in meant.items() if one.unit})
    if order is not None and kind not in ("auto", "ordinal"):
        raise ValueError(f"--order is for ordered classes, not for --likelihood {kind}.")
    if kind == "auto":
        kind = "ordinal" if order is not None else "classes" if text else "gaussian"
    if kind in likelihoods.BY_NAME:
        return numbers, likelihoods.BY_NAME[kind]
    if kind == "student":
        return numbers, likelihoods.StudentT(nu)
    if len(names) > 1:
        raise ValueError(f"Classes are fitted one column at a time, not {listed(names)} together.")
    present = set(table.labels(names[0])[found.rows[found.rows >= 0]]) - {""}
    if order is None:
        classes = _sorted(present, table, names[0], ordered=kind == "ordinal")
    else:
        classes = [label(one.strip()) for one in order.split(",")]
    if len(set(classes) - {""}) < len(classes):
        raise ValueError("--order must list each class once, as in --order low,medium,high.")
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise ValueError(
            f"{table.path}: column {names[0]!r} needs 2 to {MOST_CLASSES} classes, and has "
            f"{len(classes):,}: {listed(classes, 4)}. If these are numbers, write them plainly."
        )
    if len(classes) == len(table) > 10:
        raise ValueError(f"{table.path}: no two rows share a class in {names[0]!r}.")
    note_look_alikes(table, names[0], classes)
    targets = Targets(names, classes)
    plain = likelihoods.Bernoulli if len(classes) == 2 else likelihoods.Categorical
    chosen = likelihoods.Ordinal if kind == "ordinal" else plain
    return targets, chosen(k=len(classes), labels=targets.labels.tolist())


def note_marks(table: Table, names: Sequence[str], y: np.ndarray) -> None:
    """Of a number that marks gaps by custom, among values that are otherwise never negative."""
    for name, column in zip(names, y.T, strict=True):
        negative = np.unique(column[column < 0])
        if len(negative) == 1 and negative[0] in (-99, -999, -9999):
            mark = f"{negative[0]:g}"
            note(
                f"{table.path}: {mark} in {name!r} is taken as a number. For a gap, "
                f"--missing={mark}."
            )


def _sorted(present: set[str], table: Table, name: str, *, ordered: bool) -> list[str]:
    try:
        return sorted(present, key=float)
    except ValueError:
        if ordered and len(present) > 2:
            raise ValueError(
                f"{table.path}: the classes of {name!r} are words, {listed(sorted(present))}. Give "
                "them from lowest to highest, as in --order low,medium,high."
            ) from None
        return sorted(present)


def _refuse_decimal_commas(table: Table) -> None:
    whole = not np.any(table.values % 1) and np.all(table.values[:, -1] >= 0)
    if len(table.names) == 2 and table.unit == "line" and whole:
        raise ValueError(
            f"{table.path} could be two columns, or one with decimal commas. Pass --decimal , for "
            "one, or --target 1 --target 2 for two."
        )
