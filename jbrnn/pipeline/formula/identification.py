"""Refuses a covariance that the data cannot tell from the others, before any fit.

V is linear in the covariances' entries. REML can tell them apart exactly if their matrices M dV M
are linearly independent, where M takes out the fixed effects. Products with random vectors show
whether they are.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jbrnn.networks import fixed
from jbrnn.pipeline.formula.random_part import RandomTerm
from jbrnn.tables.messages import setting

_NUMBERS = 20_000  # About so many rows of products are compared, and those of at least one vector.
_MOST_VECTORS = 8
_VANISHED = 1e-7


class Slots(NamedTuple):
    """A term's coefficients in each row: their levels, or a negative code, and their covariates."""

    term: RandomTerm
    levels: list[np.ndarray]
    covariates: list[np.ndarray]


def require(
    learned: list[Slots], noise: np.ndarray | None, residuals: Callable[[np.ndarray], np.ndarray]
) -> None:
    """Checks the terms whose covariances are learned.

    Args:
        noise: Each row's share of a noise that the terms must differ from, if there is one.
        residuals: Multiplies columns by M.
    """
    if not learned:
        return
    n = len(learned[0].levels[0])
    count = min(-(-_NUMBERS // n), _MOST_VECTORS)
    vectors = residuals(np.random.default_rng(0).standard_normal((n, count)))
    products = [] if noise is None else [("the residual", noise[:, None] * vectors)]
    for slots in learned:
        name = " and ".join(f"{grouping.name!r}" for grouping in slots.term.groupings)
        products += [(name, product) for product in _products(slots, vectors)]

    columns = []
    for name, product in products:
        columns.append(residuals(product).ravel())
        if np.linalg.norm(columns[-1]) <= _VANISHED * np.linalg.norm(product):
            raise ValueError(
                f"The data cannot identify the variance of {name}: the fixed effects take up all "
                "differences between its levels, or it has only one. Leave out one of the two."
            )
    names = [name for name, _ in products]
    for j, others in fixed.dependent(np.column_stack(columns), intercept=False).items():
        rivals = [name for name in dict.fromkeys(names[i] for i in others) if name != names[j]]
        if rivals:
            cause = f"from that of {' and '.join(rivals)}"
        else:
            cause = "of one coefficient from another's"
        if rivals == ["the residual"]:
            cause += ", since its levels have too few records each"
        raise ValueError(
            f"The data cannot tell the variance of {names[j]} {cause}. Leave out a term, or hold a "
            f"variance with {setting('variances')}."
        )


def _products(slots: Slots, vectors: np.ndarray) -> Iterator[np.ndarray]:
    """Yields dV times the vectors, for each entry of the term's covariance."""
    size = 1 + max(int(levels.max()) for levels in slots.levels)
    if slots.term.kinship is not None:
        size = len(slots.term.kinship.animals)
    covariates = [
        np.where(levels >= 0, values, 0)[:, None]
        for levels, values in zip(slots.levels, slots.covariates, strict=True)
    ]
    spread = []
    for levels, values in zip(slots.levels, covariates, strict=True):
        totals = [np.bincount(np.maximum(levels, 0), each, size) for each in (values * vectors).T]
        spread.append(_related(slots.term, np.column_stack(totals)))

    ends = np.cumsum([0, *slots.term.blocks])
    for start, end in itertools.pairwise(ends):
        for a, b in itertools.combinations_with_replacement(range(start, end), 2):
            of_first = covariates[a] * spread[b][slots.levels[a]]
            yield of_first + covariates[b] * spread[a][slots.levels[b]]


def _related(term: RandomTerm, totals: np.ndarray) -> np.ndarray:
    """Returns the product with a matrix that relates the same levels as the term's own does."""
    if term.kinship is None:
        return totals
    related = term.kinship.related
    parents = np.asarray(related.parents)
    cohorts = [cohort[cohort < related.size] for cohort in np.asarray(related.cohorts)]
    values = np.pad(totals, ((0, 1), (0, 0)))
    if related.genotyped is not None:  # Markers relate all of the genotyped.
        genotyped = np.asarray(related.genotyped.animals)
        values[genotyped] += np.roll(values[genotyped], 1, axis=0)
    for column in values.T:
        for cohort in reversed(cohorts):
            np.add.at(column, parents[cohort].ravel(), np.repeat(column[cohort] / 2, 2))
        column[:-1] *= np.asarray(related.mendelian)
        column[-1] = 0
        for cohort in cohorts:
            column[cohort] += (column[parents[cohort, 0]] + column[parents[cohort, 1]]) / 2
    return values[:-1]
