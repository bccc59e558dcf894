"""A simulated dairy population, with a pedigree, repeated records and any genotypes."""

from typing import NamedTuple

import numpy as np
import pandas as pd

VARIANCES = {"animal": 0.3, "cow": 0.15, "residual": 0.55}
FORMULA = "milk ~ herd_year + (1 | animal) + (1 | cow)"

_YEARS = 10


class Population(NamedTuple):
    pedigree: pd.DataFrame
    records: pd.DataFrame
    values: np.ndarray  # The true breeding values.


def population(size: int, seed: int) -> Population:
    """Ten yearly cohorts, whose parents are of the last two. One bull in 25 becomes a sire.

    Each cow has one to three records in one herd, of which there is one for 50 animals of a cohort.
    """
    rng = np.random.default_rng(seed)
    cohort = size // _YEARS
    size = cohort * _YEARS
    is_cow = np.arange(size) % 2 == 1
    parents = np.zeros((size, 2), int)
    values = np.append(0, rng.normal(0, VARIANCES["animal"] ** 0.5, size))  # By number, from 1.
    for year in range(1, _YEARS):
        adults = np.arange(max(0, year - 2) * cohort, year * cohort)
        sires = rng.choice(adults[~is_cow[adults]], max(50, cohort // 100))
        born = np.arange(year * cohort, (year + 1) * cohort)
        parents[born, 0] = 1 + rng.choice(sires, cohort)
        parents[born, 1] = 1 + rng.choice(adults[is_cow[adults]], cohort)
        values[1 + born] = values[parents[born]].mean(axis=1) + values[1 + born] / np.sqrt(2)

    cows = np.flatnonzero(is_cow)
    cow, lactation = np.nonzero(np.arange(3) < rng.integers(1, 4, (len(cows), 1)))
    herd = rng.integers(max(2, cohort // 50), size=len(cows))[cow]
    herd_year = pd.Categorical(100 * herd + cows[cow] // cohort + lactation)
    milk = values[1 + cows[cow]] + rng.normal(size=len(herd_year.categories))[herd_year.codes]
    milk += rng.normal(0, VARIANCES["cow"] ** 0.5, len(cows))[cow]
    milk += rng.normal(0, VARIANCES["residual"] ** 0.5, len(cow))
    numbers = 1 + cows[cow]
    return Population(
        pd.DataFrame({"animal": 1 + np.arange(size), "sire": parents[:, 0], "dam": parents[:, 1]}),
        pd.DataFrame({"animal": numbers, "cow": numbers, "herd_year": herd_year, "milk": milk}),
        values[1:],
    )


def genotypes(pedigree: pd.DataFrame, count: int, markers: int, seed: int) -> pd.DataFrame:
    """The allele counts of the youngest animals. The markers are unlinked, and have no effect."""
    rng = np.random.default_rng(seed)
    parents = pedigree[["sire", "dam"]].to_numpy() - 1
    words = -(-markers // 8)

    def bits(*shape: int) -> np.ndarray:
        return np.frombuffer(rng.bytes(int(np.prod(shape)) * words), np.uint8).reshape(
            *shape, words
        )

    needed = np.zeros(len(parents), bool)
    needed[-count:] = True
    cohorts = np.array_split(np.arange(len(parents)), _YEARS)
    for born in reversed(cohorts[1:]):
        needed[parents[born[needed[born]]]] = True
    places = np.cumsum(needed) - 1
    strands = bits(int(needed.sum()), 2).copy()
    for born in (each[needed[each]] for each in cohorts[1:]):
        of_parents = strands[places[parents[born]]]
        choice = bits(len(born), 2)
        strands[places[born]] = of_parents[:, :, 0] & choice | of_parents[:, :, 1] & ~choice
    alleles = np.unpackbits(strands[-count:], axis=2, count=markers)
    return pd.DataFrame(alleles[:, 0] + alleles[:, 1], pedigree.animal[-count:], copy=False)
