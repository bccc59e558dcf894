"""A formula's random terms, as the engine takes them.

All bars of one grouping make one term, whose covariance has a block for each bar. Groupings that
share a pedigree and a key, as an animal and its dam do, make one term with one block. Within a bar
the coefficients are taken in an orthonormal basis, so that a covariate's origin and units do not
affect the steps.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from jbrnn.kernels.groupings import NO_EFFECT
from jbrnn.networks import fixed
from jbrnn.pipeline.formula import coding, fixed_part, kinship, levels
from jbrnn.pipeline.formula.coding import CodedTerm
from jbrnn.pipeline.formula.kinship import Kinship
from jbrnn.pipeline.formula.levels import GAP, NEW, Cells
from jbrnn.pipeline.formula.syntax import Bar, Term, name_of
from jbrnn.pipeline.formula.variables import Variables
from jbrnn.tables.messages import listed, note, setting

RESIDUAL = "residual"
_MOST_COEFFICIENTS = 16

Key: TypeAlias = str | tuple[str, ...]


class Grouping(NamedTuple):
    """One grouping's coefficients.

    Attributes:
        cells: Its levels, unless they are a pedigree's animals.
        terms: Those of all its bars, each intercept among them.
        blocks: How many coefficients are correlated in each block.
        basis: A row's covariates Z become Z basis.
    """

    factors: Term
    cells: Cells | None
    terms: tuple[CodedTerm, ...]
    blocks: tuple[int, ...]
    basis: np.ndarray

    @property
    def name(self) -> str:
        return name_of(self.factors)

    @property
    def width(self) -> int:
        return len(self.basis)

    @property
    def has_covariates(self) -> bool:
        return any(term.term for term in self.terms)

    def coefficients(self, variables: Variables) -> list[str]:
        return [name for term in self.terms for name in term.names(variables)]

    def covariates(self, variables: Variables, frame: pd.DataFrame) -> np.ndarray:
        """Returns Z basis, (n, width)."""
        if not self.has_covariates:
            return np.ones((len(frame), 1))
        return (
            np.hstack([term.entries(variables, frame).dense() for term in self.terms]) @ self.basis
        )


class RandomTerm(NamedTuple):
    """One of the engine's terms: one grouping, or several that share their animals."""

    groupings: tuple[Grouping, ...]
    kinship: Kinship | None

    @property
    def key(self) -> Key:
        names = tuple(grouping.name for grouping in self.groupings)
        return names[0] if len(names) == 1 else names

    @property
    def blocks(self) -> tuple[int, ...]:
        if len(self.groupings) > 1:
            return (sum(grouping.width for grouping in self.groupings),)
        return self.groupings[0].blocks

    @property
    def basis(self) -> np.ndarray:
        return block_diag(*(grouping.basis for grouping in self.groupings))

    def labels(self, variables: Variables) -> pd.Index:
        """Returns the levels' names."""
        if self.kinship is not None:
            return self.kinship.animals
        (grouping,) = self.groupings
        assert grouping.cells is not None
        return grouping.cells.labels([variables.levels[each.name] for each in grouping.factors])

    def codes(self, grouping: Grouping, variables: Variables, frame: pd.DataFrame) -> np.ndarray:
        """Returns each row's level, or GAP or NEW. The mark for an unknown animal is a gap."""
        if self.kinship is None:
            assert grouping.cells is not None
            by_factor = [variables.codes(each, frame) for each in grouping.factors]
            return grouping.cells.codes(by_factor, len(frame))
        codes, names = levels.coded(variables.values(grouping.factors[0], frame))
        places = levels.positions(self.kinship.animals, names)
        places[(places == NEW) & kinship.is_unknown(names)] = GAP
        return np.append(places, GAP)[codes]

    def codes_in_x(self, variables: Variables, frame: pd.DataFrame) -> list[np.ndarray]:
        """Returns each grouping's codes for any rows. An unknown dam has no effect."""
        in_x = []
        for i, grouping in enumerate(self.groupings):
            codes = self.codes(grouping, variables, frame)
            is_new = (codes == NEW) | ((codes == GAP) & (i == 0))
            if self.kinship is not None and np.any(codes == NEW):
                strangers = variables.values(grouping.factors[0], frame)[codes == NEW].unique()
                note(
                    f"{listed(strangers, 3)} are not in the model's pedigree, and count as "
                    f"unrelated to all. For their parents, see {setting('pedigree')}."
                )
            in_x.append(np.where(is_new, new_level(i), np.maximum(codes, NO_EFFECT)))
        return in_x


def new_level(grouping: int) -> float:
    """Returns the code in x of a level that the fit has not seen. A term's groupings differ."""
    return -1.5 - grouping


def keys_of(given: Any, argument: str, bars: Collection[Bar]) -> dict[tuple[str, ...], Any]:
    """Checks a dict whose keys are groupings of one column, or tuples of them."""
    names = list(dict.fromkeys(name_of(bar.grouping) for bar in bars if len(bar.grouping) == 1))
    if not isinstance(given, Mapping) or not all(isinstance(key, str | tuple) for key in given):
        example = names[0] if names else "animal"
        raise ValueError(f'{argument} must be a dict by grouping, as in {{"{example}": frame}}.')
    by_key = {(key,) if isinstance(key, str) else key: value for key, value in given.items()}
    named = [name for key in by_key for name in key]
    for name in named:
        if name not in names:
            raise ValueError(
                f"{argument} is for {name!r}, but the formula has no term like (1 | {name})."
            )
        if named.count(name) > 1:
            raise ValueError(f"{argument} has {name!r} twice.")
    return by_key


def terms_of(
    bars: Collection[Bar],
    kinships: Mapping[tuple[str, ...], Kinship],
    factors: Collection[str],
    variables: Variables,
    frame: pd.DataFrame,
) -> list[tuple[RandomTerm, list[np.ndarray]]]:
    """Returns the terms in the formula's order, each with its groupings' codes for these rows."""
    by_grouping: dict[frozenset, list[Bar]] = {}
    for bar in bars:
        by_grouping.setdefault(frozenset(bar.grouping), []).append(bar)
    groupings = {}
    for same in by_grouping.values():
        grouping = _grouping(same, factors, variables, frame)
        if grouping.name == RESIDUAL:
            raise ValueError(f"A grouping cannot be called {RESIDUAL!r}. Rename its column.")
        groupings[grouping.name] = grouping

    terms = {}
    for name, grouping in groupings.items():
        key = next((key for key in kinships if name in key), (name,))
        if key not in kinships:
            by_factor = [variables.codes(each, frame) for each in grouping.factors]
            cells, codes = Cells.of(by_factor, len(frame))
            terms[key] = RandomTerm((grouping._replace(cells=cells),), None), [codes]
        elif key not in terms:
            term = RandomTerm(tuple(groupings[each] for each in key), kinships[key])
            terms[key] = term, _animals(term, variables, frame)
    return list(terms.values())


def _grouping(
    bars: list[Bar], factors: Collection[str], variables: Variables, frame: pd.DataFrame
) -> Grouping:
    blocks: list[list[CodedTerm]] = []
    for bar in bars:
        terms = [term for term, _ in coding.coded(bar.terms, factors, variables, frame)]
        terms = [coding.intercept()] * bar.terms.has_intercept + terms
        blocks += [terms] if bar.are_correlated else [[term] for term in terms]
    name = name_of(bars[0].grouping)
    sizes = tuple(sum(term.size for term in block) for block in blocks)
    all_terms = tuple(term for block in blocks for term in block)
    grouping = Grouping(bars[0].grouping, None, all_terms, sizes, np.eye(sum(sizes)))
    if grouping.width > _MOST_COEFFICIENTS:
        raise ValueError(
            f"{name} has {grouping.width:,} random coefficients, and at most {_MOST_COEFFICIENTS} "
            f"can have covariances. For one variance among them, write (1 | {name}:factor)."
        )
    coefficients = grouping.coefficients(variables)
    for coefficient in coefficients:
        if coefficients.count(coefficient) > 1:
            raise ValueError(
                f"The formula gives {name} a random {coefficient} twice. Leave it out of one term, "
                f"as in (0 + x | {name}), or copy the column under another name."
            )
    if not grouping.has_covariates:
        return grouping
    bases = []
    covariates = grouping.covariates(variables, frame)
    for part in np.split(covariates, np.cumsum(sizes)[:-1], axis=1):
        is_regular = part.shape[1] and part.any(axis=0).all()
        if not is_regular or fixed.dependent(part, intercept=False):
            raise ValueError(
                f"The data cannot identify the random coefficients of {name}: one of them is "
                "constant, or follows from the others. Leave it out."
            )
        bases.append(fixed_part.whitening(part))
    return grouping._replace(basis=block_diag(*bases))


def _animals(term: RandomTerm, variables: Variables, frame: pd.DataFrame) -> list[np.ndarray]:
    """Returns the training rows' animals, and refuses any that the pedigree lacks."""
    all_codes = []
    for i, grouping in enumerate(term.groupings):
        if len(term.groupings) > 1 and len(grouping.blocks) > 1:
            raise ValueError(
                f"{grouping.name} is correlated with another grouping, so it takes one bar."
            )
        codes = term.codes(grouping, variables, frame)
        is_lacking = codes == NEW
        if not i and np.all(codes == GAP):
            is_lacking = codes == GAP
        if is_lacking.any():
            strangers = variables.values(grouping.factors[0], frame)[is_lacking].unique()
            raise ValueError(
                f"Column {grouping.name!r} has {listed(strangers, 3)}, which its pedigree or its "
                "genotypes lack. Leave those records out, or give each animal a row in a pedigree, "
                "if need be without parents."
            )
        all_codes.append(codes)
    return all_codes
