"""What each column of a table is, and how the inputs among them become numbers."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jbrnn.cli.tables import Table, plink
from jbrnn.cli.tables.table import IDENTIFIER, listed, note_look_alikes, numbered, require_room
from jbrnn.core import gaps

MOST_CATEGORIES = 1000

_ENDS_IN_ID = re.compile(r".*([ _.-][iI][dD]|[a-z]I[dD])")
_QUANTITY = re.compile(r"[$€£] ?-?[\d.,]+|-?[\d.,]+ ?[%$€£]|-?\d+[.,]\d+ ?\D{0,4}|-?\d+ [a-z]{1,3}")


@dataclasses.dataclass(frozen=True)
class Encoding:
    """What was learned from the training table. A model file keeps it among its notes."""

    header: Sequence[str]  # All of that table's columns.
    named: bool
    inputs: Sequence[str]
    identifiers: Sequence[str] = ()
    targets: Sequence[str] = ()
    weights: str | None = None
    categories: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    alleles: Sequence[str] | None = None  # Of each input.
    impute: bool = False
    means: Sequence[float] | None = None  # Of each feature, like the next.
    scales: Sequence[float] | None = None  # What it is divided by, after its mean is taken off.

    @property
    def features(self) -> tuple[str, ...]:
        """The model's columns: the inputs that are numbers, and then one for each category."""
        indicators = (f"{name}={one}" for name, own in self.categories.items() for one in own)
        return (*self._numeric, *indicators)

    def aligned(self, table: Table) -> Table:
        """Another table with these inputs: by name if both have names, and else by position."""
        if self.named and table.named:
            if absent := [name for name in self.inputs if name not in table.positions]:
                raise ValueError(f"{table.path} lacks columns of the model: {listed(absent)}.")
            return table
        without = [name for name in self.header if name not in self.targets]
        for names in (self.header, without, self.inputs):
            if len(names) == len(table.names):
                return self._renamed(table, names)
        carried, inputs = set(identifiers(table)), iter(self.inputs)
        if len(table.names) - len(carried) != len(self.inputs):
            raise ValueError(
                f"{table.path} has {len(table.names):,} columns, and the model has "
                f"{len(self.inputs):,} inputs. Without headers they are matched by position."
            )
        names = [f"id{j + 1}" if a in carried else next(inputs) for j, a in enumerate(table.names)]
        return self._renamed(table, names)

    def raw(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """The features of some rows, with NaN for gaps if they may be filled in."""
        require_room(table.path, len(rows) * len(self.features))
        x = table.numbers(self._numeric, rows, "For categories, name the column in --categorical.")
        if self.alleles and table.alleles:
            flipped = self._flipped(table)
            x[:, flipped] = 2 - x[:, flipped]
        if self.categories:
            x = np.hstack([x, *(self._indicators(table, rows, name) for name in self.categories)])
        if not self.impute and (missing := np.isnan(x)).any():
            row, j = np.unravel_index(missing.argmax(), x.shape)
            source = [*self._numeric, *(a for a, own in self.categories.items() for _ in own)][j]
            remedy = "Pass --impute to fill gaps with the training rows' means."
            if missing[:, j].all() and self.means is None:
                remedy = "Nor has any other training row, so name the column in --drop."
            raise ValueError(f"{table.place(rows[row], source)} has no value. {remedy}")
        return x

    def learned(self, x: np.ndarray, weights: np.ndarray) -> "Encoding":
        return dataclasses.replace(self, means=gaps.means(x, weights).tolist())

    def finished(self, x: np.ndarray) -> np.ndarray:
        """From `raw` to what the model takes."""
        x = gaps.fill(x, np.array(self.means))
        return x if self.scales is None else (x - np.array(self.means)) / np.array(self.scales)

    def gaps_in(self, x: np.ndarray) -> int:
        """How many cells were empty. A gap among categories is NaN in each of their indicators."""
        widths = [len(own) for own in self.categories.values()]
        lasts = len(self._numeric) - 1 + np.cumsum(widths, dtype=int)
        return int(np.isnan(x[:, : len(self._numeric)]).sum() + np.isnan(x[:, lasts]).sum())

    def record(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def _numeric(self) -> list[str]:
        return [name for name in self.inputs if name not in self.categories]

    def _renamed(self, table: Table, names: Sequence[str]) -> Table:
        if table.named:
            own = dict(zip(names, table.names, strict=True))
            targets = listed(own[name] for name in self.targets if name in own)
            warnings.warn(
                f"{table.path}: the model has no column names, so by position its inputs are "
                f"{listed(own[name] for name in self.inputs)}"
                + (f" and its target is {targets}." if targets else "."),
                stacklevel=1,
            )
        return dataclasses.replace(table, names=tuple(names), named=True)

    def _indicators(self, table: Table, rows: np.ndarray, name: str) -> np.ndarray:
        known, cells = self.categories[name], table.labels(name)[rows]
        codes = codes_of(cells, known)
        if len(unseen := np.flatnonzero(np.isnan(codes) & (cells != ""))):
            raise ValueError(
                f"{table.place(rows[unseen[0]], name)}: the category {cells[unseen[0]]!r} was not "
                f"seen in training, which had {listed(known)}."
            )
        return np.where(np.isnan(codes)[:, None], np.nan, codes[:, None] == np.arange(len(known)))

    def _flipped(self, table: Table) -> np.ndarray:
        """The markers at which this file counts the other allele. PLINK writes 0 for none."""
        assert self.alleles is not None
        assert table.alleles is not None

        def agree(ours: list[str], theirs: list[str]) -> bool:
            return all(a == b or {a, b} & {"0", "."} for a, b in zip(ours, theirs, strict=False))

        flipped = np.zeros(len(self.inputs), bool)
        for j, (name, pair) in enumerate(zip(self.inputs, self.alleles, strict=True)):
            if (given := table.alleles[table.positions[name]]) != pair:
                ours, theirs = pair.split("/"), given.split("/")
                flipped[j] = ours[0] == theirs[1] or ours[1] == theirs[0]
                if not agree(ours, theirs[::-1] if flipped[j] else theirs):
                    raise ValueError(
                        f"{table.path}: marker {name!r} has the alleles {given}, and the model's "
                        f"were {pair}. Put both files on one strand."
                    )
        return flipped


def codes_of(cells: np.ndarray, known: Sequence[str]) -> np.ndarray:
    """Each cell's position among the known labels, or NaN."""
    positions = {label: float(i) for i, label in enumerate(known)}
    return np.array([positions.get(cell, np.nan) for cell in cells], float)


def is_text(table: Table, name: str) -> bool:
    """Whether words outnumber numbers. A few words among numbers are mistakes."""
    j = table.positions[name]
    return bool(table.words[j] and table.words[j] > np.sum(~np.isnan(table.values[:, j])))


def identifiers(table: Table, besides: Collection[str] = ()) -> list[str]:
    """The columns that name the rows: by their header, or as text that never repeats."""
    if table.alleles:
        return list(plink.FROM_FAM[:2])

    def names_rows(name: str) -> bool:
        text = is_text(table, name)
        titled = IDENTIFIER.fullmatch(name) or _ENDS_IN_ID.fullmatch(name)
        if not text and not titled:
            return False
        cells = table.text(table.positions[name])
        if (not text and np.nansum(table.values[:, table.positions[name]] % 1)) or _measures(cells):
            return False
        filled = cells[cells != ""]
        distinct = len(set(filled)) == len(filled) >= (1 if titled else max(3, len(cells) / 2))
        return distinct or name.lower() in ("id", "fid", "iid")

    return [name for name in table.names if name not in besides and names_rows(name)]


def learn(
    table: Table,
    rows: np.ndarray,
    *,
    carried: Sequence[str],
    others: Collection[str],
    categorical: Collection[str],
    impute: bool,
) -> Encoding:
    """Takes every column that is neither carried nor among the others as an input."""
    left_out = {*carried, *others, *(plink.FROM_FAM if table.alleles else ())}
    if not (inputs := [name for name in table.names if name not in left_out]):
        raise ValueError(
            f"{table.path} has no column left for the inputs, among {listed(table.names)}. If "
            "that is not how it should be read, see --sep."
        )
    categories = {
        name: _categories(table, rows, name, asked=name in categorical)
        for name in inputs
        if name in categorical or is_text(table, name)
    }
    if table.alleles and categories:
        raise ValueError("--categorical does not apply to PLINK's markers.")
    return Encoding(
        header=table.names,
        named=table.named,
        inputs=inputs,
        identifiers=carried,
        categories=categories,
        alleles=table.alleles and [table.alleles[table.positions[name]] for name in inputs],
        impute=impute or table.alleles is not None,
    )


def of_arrays(names: Sequence[str] | None, means: np.ndarray | None, count: int) -> Encoding:
    """For a model that was fitted in Python, whose inputs are all numbers."""
    inputs = names or numbered(count)
    return Encoding(inputs, bool(names), inputs, means=None if means is None else means.tolist())


def _categories(table: Table, rows: np.ndarray, name: str, *, asked: bool) -> list[str]:
    cells = table.labels(name)[rows]
    found, row = sorted(set(cells) - {""}), int(np.argmax(cells != ""))
    if not found:
        raise ValueError(f"{table.place(rows[0], name)}: no training row has a value. --drop it.")
    if not asked and _measures(cells):
        raise ValueError(
            f"{table.place(rows[row], name)}: {table.text(table.positions[name])[rows[row]]!r} is "
            "not a plain number. Remove its unit, see --decimal, or name it in --categorical."
        )
    if len(found) > MOST_CATEGORIES or (not asked and len(found) > max(20, 0.75 * len(rows))):
        raise ValueError(
            f"{table.path}: column {name!r} has {len(found):,} different texts. Name it in --id or "
            f"--drop, or, for up to {MOST_CATEGORIES:,} categories, in --categorical."
        )
    note_look_alikes(table, name, found)
    return found


def _measures(cells: np.ndarray) -> bool:
    """Whether they are mostly numbers with a unit or a foreign mark, which are no categories."""
    some = [cell for cell in cells[:200] if cell]
    return sum(bool(_QUANTITY.fullmatch(cell)) for cell in some) > len(some) / 2
