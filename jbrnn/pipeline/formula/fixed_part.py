"""A formula's fixed effects, as the engine takes them.

The columns of narrow terms become x's fixed columns, after a change of basis that makes them
orthonormal. A wide term is a code and a value in each row, and the sparse form absorbs it.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular

from jbrnn.pipeline.formula import coding, estimability
from jbrnn.pipeline.formula.coding import CodedTerm, Entries
from jbrnn.pipeline.formula.estimability import Estimable
from jbrnn.pipeline.formula.syntax import Terms, name_of
from jbrnn.pipeline.formula.variables import Variables
from jbrnn.tables.messages import listed, note, setting

_MOST_COLUMNS_WITHOUT_REML = 1000


class FixedPart(NamedTuple):
    """The fixed effects.

    Attributes:
        terms: With their estimable columns alone.
        scales: For a term that is absorbed, what its values are divided by. Otherwise None.
        center, basis: The narrow terms' columns X become (X - center) basis.
        dropped: The names of the columns that follow from others.
    """

    has_intercept: bool
    terms: tuple[CodedTerm, ...]
    scales: tuple[float | None, ...]
    center: np.ndarray
    basis: np.ndarray
    dropped: tuple[str, ...]

    @classmethod
    def of(
        cls,
        terms: Terms,
        factors: Collection[str],
        variables: Variables,
        frame: pd.DataFrame,
        *,
        reml: bool,
    ) -> tuple["FixedPart", list[Entries], Estimable]:
        """Codes the training rows, and also returns their entries."""
        n = len(frame)
        coded = coding.coded(terms, factors, variables, frame)
        estimable = estimability.of([entries for _, entries in coded], terms.has_intercept, n)
        kept = []
        all_entries = []
        dropped: list[str] = []
        for (term, entries), is_kept in zip(coded, estimable.is_kept, strict=True):
            if not term.size:
                dropped.append(name_of(term.term))
            elif not is_kept.all():
                dropped += np.array(term.names(variables), object)[~is_kept].tolist()
            if is_kept.any():
                kept.append(term.keeping(is_kept))
                columns = coding.renumbered(entries.columns, is_kept)
                all_entries.append(Entries(columns, entries.values, kept[-1].size))
        if dropped:
            note(f"Dropped {listed(dropped)} from the fixed effects, whose others explain them.")
        _require_room(sum(term.size for term in kept) + terms.has_intercept, n, reml=reml)

        scales = tuple(
            _root_mean_square(each.values) if reml and each.size > estimability.WIDE else None
            for each in all_entries
        )
        narrow = _narrow(all_entries, scales, n)
        center = narrow.mean(axis=0) * terms.has_intercept
        basis = whitening(narrow - center)
        part = cls(terms.has_intercept, tuple(kept), scales, center, basis, tuple(dropped))
        return part, all_entries, estimable

    @property
    def absorbed(self) -> list[tuple[CodedTerm, float]]:
        """The wide terms, with their scales."""
        pairs = zip(self.terms, self.scales, strict=True)
        return [(term, scale) for term, scale in pairs if scale is not None]

    def entries(self, variables: Variables, frame: pd.DataFrame) -> list[Entries]:
        return [term.entries(variables, frame) for term in self.terms]

    def columns(self, entries: list[Entries], n: int) -> list[np.ndarray]:
        """Returns the narrow terms' columns of x, and then a code and a value for each wide one."""
        columns = list(((_narrow(entries, self.scales, n) - self.center) @ self.basis).T)
        for each, scale in zip(entries, self.scales, strict=True):
            if scale is not None:
                columns += [each.columns, each.values / scale]
        return columns


def whitening(columns: np.ndarray) -> np.ndarray:
    """Returns the upper triangular T for which the columns times T have the identity's moments."""
    if not columns.shape[1]:
        return np.zeros((0, 0))
    upper = np.linalg.qr(columns / np.sqrt(len(columns)), mode="r")
    upper *= np.sign(np.diagonal(upper))[:, None]
    return solve_triangular(upper, np.eye(len(upper)))


def _narrow(entries: list[Entries], scales: tuple[float | None, ...], n: int) -> np.ndarray:
    parts = [each.dense() for each, scale in zip(entries, scales, strict=True) if scale is None]
    return np.hstack([np.zeros((n, 0)), *parts])


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _require_room(columns: int, n: int, *, reml: bool) -> None:
    if columns >= n:
        raise ValueError(
            f"The {columns:,} fixed effects fit all {n:,} records exactly, and leave nothing to "
            "estimate a variance from. Leave a term out, or make it random."
        )
    if not reml and columns > _MOST_COLUMNS_WITHOUT_REML:
        raise ValueError(
            f"Maximum likelihood takes up to {_MOST_COLUMNS_WITHOUT_REML:,} fixed effects, not "
            f"{columns:,}. Leave out {setting('reml', False)}."
        )
