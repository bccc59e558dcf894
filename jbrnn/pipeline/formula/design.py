"""A formula's columns of x and its kernel terms.

x has the fixed columns, then a code and a value for each absorbed term, then each grouping's code
and any covariates, and last the site, the weight and the exposure.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jbrnn.kernels.base import Kernel
from jbrnn.kernels.groupings import NO_EFFECT, FixedLevels, RandomEffects, Residuals, Slot
from jbrnn.pipeline.formula import levels
from jbrnn.pipeline.formula.coding import Entries
from jbrnn.pipeline.formula.fixed_part import FixedPart
from jbrnn.pipeline.formula.random_part import RESIDUAL, Key, RandomTerm, new_level
from jbrnn.pipeline.formula.response import Response
from jbrnn.pipeline.formula.syntax import Formula
from jbrnn.pipeline.formula.variables import Variables, only


class Rows(NamedTuple):
    """Encoded rows.

    Attributes:
        x: The engine's inputs, with NaN where a predictor has a gap.
        offsets: What is added to a normal response's mean.
    """

    x: np.ndarray
    offsets: np.ndarray

    @property
    def sites(self) -> np.ndarray:
        """Each row's site, which is negative where it is not known."""
        return self.x[:, -3].astype(int)

    @property
    def weights(self) -> np.ndarray:
        return self.x[:, -2]


@dataclasses.dataclass(frozen=True)
class Design:
    """All that was learned from the training rows, but for the fit itself.

    Attributes:
        site, weights: The columns that say which noise a row has, if any do.
        site_levels, site_counts: The sites, and their numbers of records.
        records: How many rows were fitted.
        held: The keys of the covariances that were given.
    """

    formula: Formula
    response: Response
    variables: Variables
    fixed: FixedPart
    random: tuple[RandomTerm, ...]
    site: str | None
    weights: str | None
    site_levels: pd.Index
    site_counts: np.ndarray
    records: int
    held: tuple[Key, ...]
    reml: bool

    def rows(self, data: pd.DataFrame, *, has_levels: bool = True) -> Rows:
        """Encodes new rows. Without levels, each is of new levels in all groupings."""
        variables = self.formula.predictors + self.formula.groupings * has_levels
        names = [name for variable in variables for name in variable.columns]
        optional = [
            name for name in (self.site, self.weights) if name in list(map(str, data.columns))
        ]
        frame = only(data, [*names, *map(str, optional)])
        if has_levels:
            codes = [term.codes_in_x(self.variables, frame) for term in self.random]
        else:
            codes = [
                [np.full(len(frame), new_level(i)) for i in range(len(term.groupings))]
                for term in self.random
            ]
        return self.encoded(frame, self.fixed.entries(self.variables, frame), codes)

    def encoded(
        self, frame: pd.DataFrame, entries: list[Entries], codes: list[list[np.ndarray]]
    ) -> Rows:
        """Returns the rows that have these entries of the fixed terms and these levels."""
        n = len(frame)
        columns = self.fixed.columns(entries, n)
        for term, of_term in zip(self.random, codes, strict=True):
            for grouping, of_grouping in zip(term.groupings, of_term, strict=True):
                columns.append(of_grouping)
                if grouping.has_covariates:
                    columns += list(grouping.covariates(self.variables, frame).T)
        if self._lacks_groupings:
            columns.append(np.full(n, NO_EFFECT))

        sites = np.zeros(n) if self.site is None else np.full(n, levels.NEW)
        if self.site in frame:
            sites = levels.codes_among(self.site_levels, frame[self.site])
        weights = np.ones(n)
        if self.weights in frame and self.response.is_normal:
            weights = np.nan_to_num(weights_in(frame, str(self.weights)), nan=1)
        offsets = np.zeros(n)
        for variable in self.formula.offsets:
            offsets += self.variables.numbers(variable, frame)
        exposure = np.exp(offsets) if self.response.is_count else np.ones(n)
        x = np.array([*columns, sites, weights, exposure], float).T
        return Rows(x, offsets * self.response.is_normal)

    def kernels(self, held: Mapping[Key, np.ndarray]) -> dict[str, Kernel]:
        """Returns the terms, with these covariances of the formula's own coefficients held."""
        q = len(self.response.traits)
        positions = itertools.count(len(self.fixed.basis))
        absorbed = [Slot(next(positions), next(positions)) for _ in self.fixed.absorbed]
        kernels: dict[str, Kernel] = {}
        for t, term in enumerate(self.random):
            slots = []
            for grouping in term.groupings:
                level = next(positions)
                for _ in range(grouping.width):
                    slots.append(Slot(level, next(positions) if grouping.has_covariates else None))
            covariance: Any = None
            if term.key in held:
                to_basis = np.kron(np.linalg.inv(term.basis), np.eye(q))
                covariance = to_basis @ held[term.key] @ to_basis.T
            kernels[term_name(t)] = RandomEffects(
                slots=tuple(slots),
                blocks=term.blocks,
                covariance=covariance,
                relationships=term.kinship and term.kinship.related,
                columns=[j for slot in slots for j in slot if j is not None],
                variance=1.0,
            )
        if self._lacks_groupings:  # The equations need some unknowns, if only idle ones.
            absorbed.append(Slot(next(positions)))
        kernels[RESIDUAL] = Residuals(
            sites=len(self.site_counts),
            reml=self.reml,
            covariance=held.get(RESIDUAL),
            columns=[next(positions), next(positions)],
            variance=1.0,
        )
        for i, slot in enumerate(absorbed):
            kernels[f"absorbed {i}"] = FixedLevels(slot=slot, columns=slot.level)
        return kernels

    @property
    def _lacks_groupings(self) -> bool:
        return not (self.random or self.fixed.absorbed)


def term_name(position: int) -> str:
    """Returns the engine's name for a random term, which no column can take."""
    return f"random {position}"


def weights_in(frame: pd.DataFrame, name: str) -> np.ndarray:
    """Returns a column of weights, with NaN for gaps."""
    weights = pd.to_numeric(frame[name], errors="coerce").to_numpy(float, na_value=np.nan)
    is_wrong = ~((weights >= 0) & (weights < np.inf)) & frame[name].notna().to_numpy()
    if is_wrong.any():
        row = int(is_wrong.argmax())
        raise ValueError(
            f"The weight in row {frame.index[row] + 1} is {frame[name].iloc[row]}, and must be a "
            "number from 0 up."
        )
    return weights
