"""A pedigree and any genotypes, from data frames."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jbrnn.core import packed_calls
from jbrnn.genetics import pedigrees, single_step
from jbrnn.genetics.markers import ADDITIVE, Reference
from jbrnn.kernels.relationships import Relationships
from jbrnn.pipeline.formula import levels, variables
from jbrnn.pipeline.formula.levels import GAP, NEW
from jbrnn.tables.genotypes import Genotypes
from jbrnn.tables.io import relatives
from jbrnn.tables.messages import listed

_UNKNOWN = pd.Index(sorted({*relatives.UNKNOWN, "NA", "N/A", "?", ".", "Unknown", "None"}), object)


class Kinship(NamedTuple):
    """Some animals and how they are related, with the genotypes of any."""

    animals: pd.Index
    related: Relationships
    reference: Reference | None = None

    @classmethod
    def of(cls, pedigree: Any, genotypes: Any) -> "Kinship":
        """Either may be None. Genotyped animals that the pedigree lacks are founders."""
        animals = pd.Index([], np.int64)
        parents = np.zeros((0, 2), np.int64)
        if pedigree is not None:
            animals, parents = _numbered(pedigree)
        if genotypes is None:
            return cls(animals, pedigrees.of_numbers(parents, animals))
        genotyped, calls, markers = _calls(genotypes)
        is_new = levels.positions(animals, genotyped) == NEW
        if pedigree is not None and is_new.all():
            raise ValueError(
                f"The pedigree has none of the genotyped, such as {listed(genotyped[:3])}."
            )
        animals, parents = _with_founders(animals, parents, genotyped[is_new])
        reference, kernels = Reference.of(calls, np.ones(len(genotyped), bool), markers, 0.0)
        related = pedigrees.of_numbers(parents, animals)
        numbers = levels.positions(animals, genotyped)
        return cls(
            animals, single_step.with_genotypes(related, numbers, kernels[ADDITIVE]), reference
        )

    def with_more(self, pedigree: Any) -> "Kinship":
        """Adds the animals of another pedigree. Those that are known keep their parents."""
        names, parents = _numbered(pedigree, self.animals)
        places = levels.positions(self.animals, names)
        is_new = places == NEW
        animals = levels.joined(self.animals, names[is_new])
        places[is_new] = np.arange(len(self.animals), len(animals))
        more = np.append(places, len(animals))[parents[is_new]]
        founders = names[is_new][np.all(more == len(animals), axis=1)]
        pedigrees.require_known_names(self.animals, dict.fromkeys(founders, (None, None)))
        related = single_step.with_more(self.related, animals, more)
        return Kinship(animals, related)


def is_unknown(labels: pd.Index) -> np.ndarray:
    """Returns which labels are the usual marks for an animal that is not known."""
    if pd.api.types.is_numeric_dtype(labels.dtype):
        return np.isin(labels, (0, -1, -9))
    return labels.isin(_UNKNOWN) | (labels.str.strip("0") == "")


def _numbered(pedigree: Any, known: pd.Index | None = None) -> tuple[pd.Index, np.ndarray]:
    """Returns all animals, with those that are only parents last, and their parents' positions."""
    frame = variables.as_frame(pedigree, "A pedigree")
    if frame.shape[1] < 3 or not len(frame):
        raise ValueError("A pedigree needs rows with three columns: the animal, its sire, its dam.")
    titles = list(map(str, frame.columns))
    columns = [frame.iloc[:, j].infer_objects() for j in relatives.trio_among(titles)]
    (of_animals, animals), *of_parents = map(levels.coded, columns)
    if np.any(of_animals == GAP):
        raise ValueError(f"The pedigree names no animal in row {np.argmax(of_animals == GAP) + 1}.")

    # An animal may be called 0 where unknown parents have another mark.
    has_other_mark = any(
        np.any(codes == GAP) or np.any(levels.positions(animals, names[is_unknown(names)]) == NEW)
        for codes, names in of_parents
    )
    listed_count = len(animals)
    by_row = []
    for codes, names in of_parents:
        is_new = levels.positions(animals, names) == NEW
        is_mark = is_unknown(names) & (is_new | (not has_other_mark))
        animals = levels.joined(animals, names[is_new & ~is_mark])
        by_row.append(
            np.append(np.where(is_mark, GAP, levels.positions(animals, names)), GAP)[codes]
        )
    unlisted = animals[listed_count:]
    if known is not None:
        unlisted = unlisted[levels.positions(known, unlisted) == NEW]
    if not pd.api.types.is_numeric_dtype(animals.dtype):
        pedigrees.require_distinct_names(animals[:listed_count], unlisted)

    trios = np.column_stack(by_row)
    sires, dams = trios.T
    selfed = animals[sires[(sires == dams) & (sires >= listed_count)]]
    pedigrees.require_no_mark(selfed[selfed.isin(unlisted)].tolist())
    parents = np.full((len(animals), 2), GAP)
    parents[of_animals] = trios
    differs = (parents[of_animals] != trios).any(axis=1)
    if differs.any():
        raise pedigrees.listed_twice(animals[of_animals[differs]].tolist()[0])
    return animals, np.where(parents == GAP, len(animals), parents)


def _with_founders(
    animals: pd.Index, parents: np.ndarray, founders: pd.Index
) -> tuple[pd.Index, np.ndarray]:
    size = len(animals) + len(founders)
    parents = np.where(parents == len(animals), size, parents)
    everyone = levels.joined(animals, founders) if len(animals) else founders
    return everyone, np.pad(parents, ((0, len(founders)), (0, 0)), constant_values=size)


class NamedGenotypes(NamedTuple):
    """Genotypes that were read from a file, with their animals' names."""

    animals: list[str]
    genotypes: Genotypes


def _calls(genotypes: Any) -> tuple[pd.Index, np.ndarray, tuple[str, ...]]:
    """Returns the animals, their packed calls and the markers' names."""
    if isinstance(genotypes, NamedGenotypes):
        names = pd.Series(genotypes.animals)
        calls = genotypes.genotypes.calls
        markers = tuple(genotypes.genotypes.names)
    else:
        frame = variables.as_frame(genotypes, "Genotypes")
        is_numeric = all(map(pd.api.types.is_numeric_dtype, frame.dtypes.unique()))
        counts = frame.to_numpy(np.float32, na_value=np.nan) if is_numeric else None
        if counts is None or not counts.size or np.any((counts < 0) | (counts > 2)):
            raise ValueError(
                "Genotypes need the animals as their index, and a column of counts from 0 to 2 for "
                "each marker. Write a missing call as NaN, not as -9 or 5, and add 1 to codes from "
                "-1 to 1."
            )
        names = frame.index.to_series()
        calls = packed_calls.packed(counts.T)
        markers = tuple(map(str, frame.columns))
    codes, distinct = levels.coded(names)
    if len(distinct) < len(codes) or len(codes) < 2:
        raise ValueError("The genotypes need two animals or more, each named and in one row alone.")
    return distinct[codes], calls, markers
