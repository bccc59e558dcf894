"""The columns of a model matrix, by R's rules.

A factor in a term has treatment contrasts, and so no column for its first level, if the term
without it is in the model too. Otherwise it has a column for every level. Within one term, a row
has an entry in at most one column, so even very many columns take no room.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from jbrnn.pipeline.formula import levels
from jbrnn.pipeline.formula.levels import GAP, NEW, Cells
from jbrnn.pipeline.formula.syntax import Term, Terms, name_of
from jbrnn.pipeline.formula.variables import Variables

INTERCEPT = "(Intercept)"
NO_COLUMN = -1


class Entries(NamedTuple):
    """A term's entry in each row: its column or NO_COLUMN, and its value, which a gap makes NaN."""

    columns: np.ndarray
    values: np.ndarray
    size: int

    def dense(self) -> np.ndarray:
        """Returns the columns, (n, size)."""
        return np.where(self.columns[:, None] == np.arange(self.size), 1, 0) * self.values[:, None]


class CodedTerm(NamedTuple):
    """A term's columns.

    Attributes:
        is_factor: For each of its variables.
        cells: Those of its factors.
        columns: Each cell's column, or NO_COLUMN.
    """

    term: Term
    is_factor: tuple[bool, ...]
    cells: Cells
    columns: np.ndarray

    @property
    def size(self) -> int:
        return int(self.columns.max()) + 1

    def entries(self, variables: Variables, frame: pd.DataFrame) -> Entries:
        """Returns the entries of any rows, and refuses a cell that has no estimate."""
        factors = [each for each, is_one in zip(self.term, self.is_factor, strict=True) if is_one]
        cells = self.cells.codes([variables.codes(each, frame) for each in factors], len(frame))
        if np.any(cells == NEW):
            row = int(np.argmax(cells == NEW))
            level = ":".join(str(variables.values(each, frame).iloc[row]) for each in factors)
            raise ValueError(
                f"{name_of(tuple(factors))} is {level!r} in row {row + 1}, which no training row "
                "had, so it has no coefficient."
            )
        return self.entries_in(cells, variables, frame)

    def entries_in(self, cells: np.ndarray, variables: Variables, frame: pd.DataFrame) -> Entries:
        """Returns the entries of rows that lie in these cells."""
        values = np.where(cells == GAP, np.nan, 1.0)
        for variable, is_factor in zip(self.term, self.is_factor, strict=True):
            if not is_factor:
                values *= variables.numbers(variable, frame)
        return Entries(self.columns[cells], values, self.size)

    def names(self, variables: Variables) -> list[str]:
        """Returns each column's, such as "dose" or "rep[R2]:dose"."""
        if not self.term:
            return [INTERCEPT]
        by_factor = iter(self.cells.table[self.columns >= 0].T)
        parts = []
        for variable, is_factor in zip(self.term, self.is_factor, strict=True):
            if is_factor:
                labels = levels.as_text(variables.levels[variable.name])[next(by_factor)]
                parts.append([f"{variable.name}[{label}]" for label in labels])
            else:
                parts.append([variable.name] * self.size)
        return [":".join(names) for names in zip(*parts, strict=True)]

    def keeping(self, is_kept: np.ndarray) -> "CodedTerm":
        """Returns the term with these of its columns alone."""
        return self._replace(columns=renumbered(self.columns, is_kept))


def renumbered(columns: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """Returns columns by their positions among the kept ones."""
    return np.append(np.where(is_kept, np.cumsum(is_kept) - 1, NO_COLUMN), NO_COLUMN)[columns]


def coded(
    terms: Terms, factors: Collection[str], variables: Variables, frame: pd.DataFrame
) -> list[tuple[CodedTerm, Entries]]:
    """Codes some terms on the training rows, without any intercept."""
    present = set(map(frozenset, terms.terms))
    has_constant = terms.has_intercept
    results = []
    for term in terms.terms:
        is_factor = tuple(variable.name in factors for variable in term)
        of_factors = [variable for variable in term if variable.name in factors]
        cells, by_row = Cells.of([variables.codes(each, frame) for each in of_factors], len(frame))
        has_column = np.ones(len(cells.table), bool)
        for variable, codes in zip(of_factors, cells.table.T, strict=True):
            margin = frozenset(term) - {variable}
            if margin in present or (not margin and has_constant):
                has_column &= codes > 0
        has_constant |= len(term) == 1 and is_factor[0]
        columns = renumbered(np.arange(len(has_column)), has_column)
        coded_term = CodedTerm(term, is_factor, cells, columns)
        results.append((coded_term, coded_term.entries_in(by_row, variables, frame)))
    return results


def intercept() -> CodedTerm:
    return CodedTerm((), (), Cells(np.zeros((1, 0), int)), np.zeros(1, int))
