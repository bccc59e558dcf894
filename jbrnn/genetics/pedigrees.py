"""Pedigrees: their checks, and their relationships as an operator or as a matrix."""

import graphlib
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
    """The additive relationships, with inbreeding, for `kernels.Related`. No matrix is formed.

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
    """The additive relationship matrix A, with inbreeding, for `kernels.Given`.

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
    columns = [[a if a == a else None for a in column] for column in (animals, sires, dams)]
    if len({*map(len, columns)}) > 1 or None in columns[0]:
        raise ValueError("A pedigree needs an animal, a sire and a dam in every row.")
    strangers = {*columns[1], *columns[2]}.difference(columns[0], [None])
    marks = {name for name in strangers if not plainly(name)}
    columns[1:] = [[None if a in marks else a for a in column] for column in columns[1:]]
    parents: dict[Any, tuple[Any, Any]] = {}
    for animal, sire, dam in zip(*columns, strict=True):
        if parents.setdefault(animal, (sire, dam)) != (sire, dam):
            raise ValueError(f"The pedigree has {animal!r} twice, with different parents.")
    strangers -= marks
    unlisted = list(dict.fromkeys(a for pair in parents.values() for a in pair if a in strangers))
    require_distinct_names(columns[0], unlisted)
    selfed = (sire for sire, dam in parents.values() if sire == dam and sire in strangers)
    require_no_mark(sire for sire in selfed if sire not in known)
    parents |= dict.fromkeys(unlisted, (None, None))
    generations(numbered(list(parents), parents), list(parents))
    return parents


def require_distinct_names(
    animals: Iterable[Any], unlisted: Sequence[Any], remedy: str = " If not, give the parent a row."
) -> None:
    """Refuses a parent without a row whose name is an animal's, but for how it is written."""
    if not len(unlisted):
        return
    listed = {plainly(name): name for name in animals}
    for parent in unlisted:
        if plainly(parent) in listed:
            raise ValueError(
                f"The pedigree has the parent {parent!r} and the animal "
                f"{listed[plainly(parent)]!r}. If they are one, write them alike.{remedy}"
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


def plainly(name: Any) -> str:
    """Returns a name without what spreadsheets change in it."""
    return str(name).strip().removesuffix(".0").lstrip("0").casefold()


def numbered(animals: Sequence[Any], parents: Parents) -> np.ndarray:
    """Returns the animals' parents by their positions, with N for an unknown one, (N, 2)."""
    size = len(animals)
    places = {name: i for i, name in enumerate(animals)}
    numbers = [places.get(a, size) for name in animals for a in parents.get(name, (None, None))]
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
        line = " is a parent of ".join(loop if len(loop) <= 6 else [*loop[:4], "...", loop[-1]])
        raise ValueError(f"The pedigree has a loop: {line}.") from None
    raise ValueError(
        f"The pedigree has over {inbreeding.MOST_GENERATIONS:,} generations. Leave out the oldest."
    )


def matrix(animals: Sequence[Any], parents: Parents, known: np.ndarray | None = None) -> np.ndarray:
    """A, by the tabular method. `known` is that of the first animals, whose parents are ignored."""
    n = len(animals)
    room = device.host_memory() or np.inf
    if 32 * n * n > room:
        raise ValueError(
            f"A matrix of {n:,} animals needs about {32 * n * n / 1e9:,.0f} GB of memory, of "
            f"{room / 1e9:,.0f} GB. genetics.relationships and kernels.Related need no matrix."
        )
    first = 0 if known is None else len(known)
    numbers = numbered(animals, parents)
    numbers[:first] = n
    related = np.zeros((n + 1, n + 1))  # The last row is an unknown parent's.
    if known is not None:
        related[:first, :first] = known
    oldest_first = np.argsort(generations(numbers, animals), kind="stable")
    for i in oldest_first[oldest_first >= first]:
        sire, dam = numbers[i]
        related[i] = related[:, i] = (related[sire] + related[dam]) / 2
        related[i, i] = 1 + related[sire, dam] / 2
    return related[:n, :n]


def _cohorts(depths: np.ndarray) -> np.ndarray:
    """Returns the animals after the founders in rows of one length, each within a generation."""
    size = len(depths)
    counts = np.bincount(depths)[1:]
    length = max(1, -(-int(counts.sum()) // (2 * max(len(counts), 1))))
    rows = -(-counts // length)
    ordered = np.argsort(depths, kind="stable")[size - counts.sum() :]
    shifts = (np.cumsum(rows) - rows) * length - (np.cumsum(counts) - counts)
    cohorts = np.full(max(rows.sum(), 1) * length, size, np.int32)
    cohorts[np.arange(len(ordered)) + np.repeat(shifts, counts)] = ordered
    return cohorts.reshape(-1, length)
