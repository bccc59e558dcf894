"""Which fold each of a design's training rows is in."""

from typing import NamedTuple

import numpy as np

from jbrnn.brnn.cross_validation import deal
from jbrnn.core import padding
from jbrnn.likelihoods.classes import Classes
from jbrnn.pipeline import columns
from jbrnn.pipeline.design import Design
from jbrnn.runtime import compiling
from jbrnn.tables.encoding import distinct
from jbrnn.tables.encoding.encoder import ANIMAL
from jbrnn.tables.messages import setting


class Folds(NamedTuple):
    labels: list[str]
    by_row: np.ndarray  # Each training row's fold, as its position among the labels.

    @classmethod
    def dealt(cls, design: Design, count: int, seed: int) -> "Folds":
        """Returns the folds that `jbrnn.cross_validate` deals with this seed.

        An animal's records share one, and so do a row's copies.
        """
        data = design.data
        y = data.y[design.rows]
        if design.encoder.animals:
            units = data.table.column(ANIMAL)[design.rows]
        else:
            units = distinct.originals(design.x[design.merged.by_row], y)
        _, firsts, by_row = np.unique(units, return_index=True, return_inverse=True)
        if not 2 <= count <= len(firsts):
            kind = "animals" if design.encoder.animals else "distinct rows"
            raise ValueError(
                f"{setting('folds')} must be from 2 to the {len(firsts):,} {kind}, not {count}."
            )
        if isinstance(data.likelihood, Classes):
            strata = y[firsts, 0]
        else:
            strata = np.zeros(len(firsts))
        # Spare units, which let tables share the program, are dealt last and change nothing.
        spare = padding.size(len(strata), 1) - len(strata)
        strata = np.pad(strata, (0, spare), constant_values=np.inf)
        dealt = np.array(deal(compiling.key(seed), strata, count))
        return cls([str(i + 1) for i in range(count)], dealt[by_row])

    @classmethod
    def of_column(cls, design: Design, name: str) -> "Folds":
        assert design.data.records is not None
        source = columns.holding(name, design.data.table, design.data.records)
        name = source.table.find(name, "folds")
        rows = source.rows[design.rows]
        cells = source.table.labels(name)[rows]
        if np.any(cells == ""):
            place = source.table.place(rows[np.argmax(cells == "")], name)
            raise ValueError(f"{place} names no fold.")
        labels = sorted(set(cells), key=lambda label: (len(label), label))
        positions = {label: i for i, label in enumerate(labels)}
        return cls(labels, np.array([positions[cell] for cell in cells]))

    def by_cell(self, traits: int) -> np.ndarray:
        """Returns each cell's fold, with a row's traits as far apart as they can be."""
        count = len(self.labels)
        step = -(-count // traits)
        if len({step * j % count for j in range(traits)}) < min(traits, count):
            step = 1
        return (self.by_row[:, None] + step * np.arange(traits)[None]) % count
