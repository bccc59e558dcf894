"""Pedigrees: their checks, and their relationships as an operator or as a matrix."""

import graphlib
import itertools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jbrnn.genetics import inbreeding
from jbrnn.kernels.relationships import Relationships
from jbrnn.runtime import device

Parents: TypeAlias = Mapping[Any, tuple[Any, Any]]  # Each animal's, with None for an unknown one.

_MOST_SELFED = 2  # Offspring of a parent without a row. With more it may be a mark for "unknown".


def relationships(
    animals: Iterable[Hashable], sires: Iterable[Hashable], dams: Iterable[Hashable]
) -> tuple[list[Any], Relationships]:
    """Returns the additive relationships, with inbreeding, for `kernels.Related`, without a matrix.

    Args:
        animals, sires, dams: A name in each for every animal, (n,), in any order. An unknown parent
            is None or NaN, or 0 or "" unless an animal is called so. A parent that is not among the
            animals is a founder.

    Returns:
        The names of the animals and then of those other parents, and their relationships in that
        order. Those have each animal's coefficient of `inbreeding`.

    Raises:
        ValueError: For an animal that is its own ancestor, or that has two pairs of parents.

    >>> names, related = relationships(["calf", "cow"], ["bull", "bull"], ["cow", None])
    >>> names, related.inbreeding.tolist()
    (['calf', 'cow', 'bull'], [0.25, 0.0, 0.0])
    """
    parents = parents_of(animals, sires, dams)
    return list(parents), of_numbers(numbered(list(parents), parents), list(parents))


def pedigree(
    animals: Iterable[Hashable], sires: Iterable[Hashable], dams: Iterable[Hashable]
) -> tuple[list[Any], np.ndarray]:
    """Returns the additive relationship matrix A, with inbreeding, for `kernels.Given`.

    Args:
        animals, sires, dams: As in `relationships`.

    Returns:
        The names of the animals and then of any other parents, and A in that order, (N, N).

    >>> names, matrix = pedigree(["calf", "bull"], ["bull", None], ["cow", None])
    >>> names, matrix[0].tolist()
    (['calf', 'bull', 'cow'], [1.0, 0.5, 0.5])
    """
    parents = parents_of(animals, sires, dams)
    return list(parents), matrix(list(parents), parents)


def parents_of(
    animals: Iterable[Any], sires: Iterable[Any], dams: Iterable[Any], known: Collection[Any] = ()
) -> Parents:
    """Checks a pedigree, and adds the parents that it does not list. The `known` need no row."""
    animals = _with_none_for_nan(animals)
    sires = _with_none_for_nan(sires)
    dams = _with_none_for_nan(dams)
    if not len(animals) == len(sires) == len(dams) or None in animals:
        raise ValueError("A pedigree needs an animal, a sire and a dam in every row.")
    without_a_row = {*sires, *dams}.difference(animals, [None])
    marks_for_unknown = {name for name in without_a_row if not _plain_name(name)}
    without_a_row -= marks_for_unknown

    parents: dict[Any, tuple[Any, Any]] = {}
    for animal, *written in zip(animals, sires, dams, strict=True):
        sire, dam = (None if name in marks_for_unknown else name for name in written)
        if parents.setdefault(animal, (sire, dam)) != (sire, dam):
            raise listed_twice(animal)
    all_parents = itertools.chain.from_iterable(parents.values())
    founders = list(dict.fromkeys(name for name in all_parents if name in without_a_row))
    require_distinct_names(animals, founders)
    selfed = (sire for sire, dam in parents.values() if sire == dam and sire in without_a_row)
    require_no_mark(sire for sire in selfed if sire not in known)
    parents |= dict.fromkeys(founders, (None, None))
    generations(numbered(list(parents), parents), list(parents))  # It refuses a loop.
    return parents


def listed_twice(animal: Any) -> ValueError:
    """Returns the error for an animal whose rows contradict each other."""
    return ValueError(f"The pedigree has {animal!r} twice, with different parents.")


def require_distinct_names(
    animals: Iterable[Any], unlisted: Sequence[Any], remedy: str = " If not, give the parent a row."
) -> None:
    """Refuses a parent without a row whose name is an animal's, but for how it is written."""
    if not len(unlisted):
        return
    listed = {_plain_name(name): name for name in animals}
    for parent in unlisted:
        if _plain_name(parent) in listed:
            raise ValueError(
                f"The pedigree has the parent {parent!r} and the animal "
                f"{listed[_plain_name(parent)]!r}. If they are one, write them alike.{remedy}"
            )


def require_known_names(known: Collection[Any], parents: Parents) -> None:
    """Refuses a founder of a further pedigree that is a known animal, but for how it is written."""
    founders = [name for name, pair in parents.items() if pair == (None, None)]
    strangers = [name for name in founders if name not in known]
    require_distinct_names(known, strangers, remedy=" If not, rename the new one.")


def require_no_mark(selfed: Iterable[Any]) -> None:
    """Refuses what may stand for an unknown parent, and would make all founders one family.

    Args:
        selfed: A name for each animal whose sire and dam are one, and have no row.
    """
    for parent, offspring in Counter(selfed).most_common(1):
        if offspring > _MOST_SELFED:
            raise ValueError(
                f"The pedigree has {parent!r} as both parents of {offspring:,} animals, and no row "
                "for it. If it means an unknown parent, leave those cells empty. If it was selfed, "
                "give it a row."
            )


def numbered(animals: Sequence[Any], parents: Parents) -> np.ndarray:
    """Returns the animals' parents by their positions, with N for an unknown one, (N, 2)."""
    size = len(animals)
    places = {name: i for i, name in enumerate(animals)}
    pairs = (parents.get(name, (None, None)) for name in animals)
    numbers = [places.get(parent, size) for parent in itertools.chain.from_iterable(pairs)]
    return np.array(numbers, np.int64).reshape(size, 2)


def with_more(related: Relationships, animals: Sequence[Any], more: np.ndarray) -> Relationships:
    """Returns the pedigree of all these animals, of which the last have the parents `more`."""
    known = np.array(related.parents, np.int64)
    known[known == related.size] = len(animals)
    return of_numbers(np.concatenate([known, more]), animals)


def of_numbers(parents: np.ndarray, names: Sequence[Any]) -> Relationships:
    """Returns the relationships of a `numbered` pedigree, in arrays of the host."""
    depths = generations(parents, names)
    coefficients = inbreeding.coefficients(parents, depths)
    arrays: dict[str, Any] = {
        "parents": parents.astype(np.int32),
        "inbreeding": coefficients,
        "mendelian": inbreeding.mendelian_variances(parents, coefficients),
        "cohorts": _cohorts(depths),
    }
    return Relationships(**arrays)


def generations(parents: np.ndarray, names: Sequence[Any]) -> np.ndarray:
    """Returns each animal's longest line of ancestors, and refuses a loop."""
    depths = inbreeding.generations(parents)
    unplaced = np.flatnonzero(depths < 0).tolist()
    if not unplaced:
        return depths
    try:
        graphlib.TopologicalSorter({i: parents[i].tolist() for i in unplaced}).prepare()
    except graphlib.CycleError as error:
        loop = [repr(names[i]) for i in error.args[1]]
        if len(loop) > 6:
            loop = [*loop[:4], "...", loop[-1]]
        line = " is a parent of ".join(loop)
        raise ValueError(f"The pedigree has a loop: {line}.") from None
    raise ValueError(
        f"The pedigree has over {inbreeding.MOST_GENERATIONS:,} generations. Leave out the oldest."
    )


def matrix(animals: Sequence[Any], parents: Parents, known: np.ndarray | None = None) -> np.ndarray:
    """Computes A by the tabular method, (N, N).

    `known` is the matrix among the first animals, whose parents are then ignored.
    """
    n = len(animals)
    needed = 32 * n * n
    available = device.host_memory() or np.inf
    if needed > available:
        raise ValueError(
            f"A matrix of {n:,} animals needs about {needed / 1e9:,.0f} GB of memory, of "
            f"{available / 1e9:,.0f} GB. genetics.relationships and kernels.Related need no matrix."
        )
    if known is None:
        known = np.zeros((0, 0))
    first = len(known)
    numbers = numbered(animals, parents)
    numbers[:first] = n
    related = np.zeros((n + 1, n + 1))  # The last row is an unknown parent's.
    related[:first, :first] = known
    oldest_first = np.argsort(generations(numbers, animals), kind="stable")
    for i in oldest_first[oldest_first >= first]:
        sire, dam = numbers[i]
        related[i] = related[:, i] = (related[sire] + related[dam]) / 2
        related[i, i] = 1 + related[sire, dam] / 2
    return related[:n, :n]


def _with_none_for_nan(names: Iterable[Any]) -> list[Any]:
    return [name if name == name else None for name in names]


def _plain_name(name: Any) -> str:
    """Returns a name without what spreadsheets change in it."""
    return str(name).strip().removesuffix(".0").lstrip("0").casefold()


def _cohorts(depths: np.ndarray) -> np.ndarray:
    """Returns the animals after the founders in rows of one length, each within a generation.

    A row is half as long as the mean generation. A generation's last row is filled up with N.
    """
    size = len(depths)
    by_generation = np.bincount(depths)[1:]
    descendants = int(by_generation.sum())
    length = max(1, math.ceil(descendants / (2 * max(len(by_generation), 1))))
    rows_by_generation = -(-by_generation // length)
    first_places = (np.cumsum(rows_by_generation) - rows_by_generation) * length
    first_ranks = np.cumsum(by_generation) - by_generation
    places = np.arange(descendants) + np.repeat(first_places - first_ranks, by_generation)
    cohorts = np.full(max(rows_by_generation.sum(), 1) * length, size, np.int32)
    cohorts[places] = np.argsort(depths, kind="stable")[size - descendants :]
    return cohorts.reshape(-1, length)
