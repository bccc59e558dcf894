"""What the user says that each column is for."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The command builds roles before it imports NumPy.
    from jbrnn.tables.encoding.encoder import Impute
    from jbrnn.tables.table import Table


@dataclasses.dataclass(frozen=True)
class Roles:
    """Columns by name, by position from 1 or as "last". Any others are inputs.

    Attributes:
        targets: To predict.
        identifiers: They name the rows.
        dropped: To leave out.
        categorical: Inputs that hold categories, whatever their cells look like.
        fixed, random: The effects of a mixed model.
        weights: How many times each row counts.
        exposure: What counts are in proportion to.
        noise: The known variances, one column for each target.
        folds: Each row's fold.
        impute: What becomes of gaps, or None for the default or a saved model's choice.
    """

    targets: Sequence[str] = ()
    identifiers: Sequence[str] = ()
    dropped: Sequence[str] = ()
    categorical: Sequence[str] = ()
    fixed: Sequence[str] = ()
    random: Sequence[str] = ()
    weights: str | None = None
    exposure: str | None = None
    noise: Sequence[str] = ()
    folds: str | None = None
    impute: Impute | None = None

    @property
    def auxiliary(self) -> list[str]:
        """The columns that say something of a row's target, and are none themselves."""
        return [*filter(None, [self.folds, self.weights, self.exposure]), *self.noise]

    @property
    def used(self) -> set[str]:
        """All columns that are no ordinary inputs."""
        left_out = *self.identifiers, *self.dropped
        return {*self.targets, *self.auxiliary, *left_out, *self.fixed, *self.random}

    def by_name(self, table: Table, records: Table | None = None) -> Roles:
        """Returns the roles with every column by its name, and refuses one that is not there.

        A position is in the first table, or for targets and effects in that of any `records`.
        """
        tables = [table, records] if records else [table]

        def find(given: str, role: str, default: Table) -> str:
            holder = next((each for each in (default, *tables) if given in each.positions), default)
            return holder.find(given, role)

        def find_all(given: Sequence[str], role: str, default: Table) -> list[str]:
            """One entry may list several columns, separated by commas."""
            names = []
            for entry in given:
                is_a_name = any(entry in each.positions for each in tables)
                names += [entry] if is_a_name else [part.strip() for part in entry.split(",")]
            return list(dict.fromkeys(find(name, role, default) for name in names))

        last = tables[-1]
        return dataclasses.replace(
            self,
            targets=[last.find(name, "target") for name in self.targets],
            identifiers=find_all(self.identifiers, "id", table),
            dropped=find_all(self.dropped, "drop", table),
            categorical=find_all(self.categorical, "categorical", table),
            fixed=find_all(self.fixed, "fixed", last),
            random=find_all(self.random, "random", last),
            weights=self.weights and find(self.weights, "weights", table),
            exposure=self.exposure and find(self.exposure, "exposure", table),
            noise=[find(name, "noise", last) for name in self.noise],
            folds=self.folds and find(self.folds, "folds", table),
        )


@dataclasses.dataclass(frozen=True)
class Breeding:
    """What a breeder adds.

    Attributes:
        pedigree, relationship: The files that say how the animals are related.
        maf, call_rate: The least frequency of a marker's rarer allele, and share of its calls.
        ranks: Whether the animals are to be ranked, which takes genetic terms.
    """

    pedigree: pathlib.Path | None = None
    relationship: pathlib.Path | None = None
    maf: float = 0.0
    call_rate: float = 0.0
    ranks: bool = False

    @property
    def has_relatives(self) -> bool:
        return bool(self.pedigree or self.relationship)

    @property
    def filters_markers(self) -> bool:
        return bool(self.maf or self.call_rate)
