"""The relationship matrix of a pedigree, and other matrices carried along it to more animals."""

import graphlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import linalg
from jbrnn.runtime import compiling, device

Parents: TypeAlias = Mapping[Any, tuple[Any, Any]]  # Each animal's, with None for an unknown one.


def pedigree(
    animals: Iterable[Hashable], sires: Iterable[Hashable], dams: Iterable[Hashable]
) -> tuple[list[Any], np.ndarray]:
    """The additive relationship matrix A, with inbreeding, for `kernels.Given`.

    Args:
        animals, sires, dams: A name in each for every animal, (n,), in any order. An unknown parent
            is None or NaN, or 0 or "" unless an animal is called so. A parent that is not among the
            animals is a founder.

    Returns:
        The names of the animals and then of those other parents, and A in that order, (N, N).

    Raises:
        ValueError: For an animal that is its own ancestor, or that has two pairs of parents.

    >>> names, matrix = pedigree(["calf", "bull"], ["bull", None], ["cow", None])
    >>> names, matrix[0].tolist()
    (['calf', 'bull', 'cow'], [1.0, 0.5, 0.5])
    """
    parents = parents_of(animals, sires, dams)
    return list(parents), matrix(list(parents), parents)


def parents_of(animals: Iterable[Any], sires: Iterable[Any], dams: Iterable[Any]) -> Parents:
    """Checks a pedigree, and adds the parents that it does not list."""
    columns = [[a if a == a else None for a in column] for column in (animals, sires, dams)]
    if len({*map(len, columns)}) > 1 or None in columns[0]:
        raise ValueError("A pedigree needs an animal, a sire and a dam in every row.")
    found: dict[Any, tuple[Any, Any]] = {}
    listed = {_plainly(name): name for name in columns[0]}
    marks = {a for column in columns[1:] for a in column if not _plainly(a)}.difference(columns[0])
    columns[1:] = [[None if a in marks else a for a in column] for column in columns[1:]]
    for animal, sire, dam in zip(*columns, strict=True):
        if found.setdefault(animal, (sire, dam)) != (sire, dam):
            raise ValueError(f"The pedigree has {animal!r} twice, with different parents.")
    unlisted = [a for pair in found.values() for a in pair if a is not None and a not in found]
    for parent in unlisted:
        if (animal := listed.get(_plainly(parent))) is not None:
            raise ValueError(
                f"The pedigree has the parent {parent!r} and the animal {animal!r}. If they are "
                "one, write them alike. If not, give the parent a row."
            )
    found |= dict.fromkeys(unlisted, (None, None))
    _oldest_first(found)
    return found


def matrix(animals: Sequence[Any], parents: Parents, known: np.ndarray | None = None) -> np.ndarray:
    """A, by the tabular method. `known` is that of the first animals, whose parents are ignored."""
    n, first = len(animals), 0 if known is None else len(known)
    if 32 * n * n > (room := device.host_memory() or np.inf):
        raise ValueError(
            f"A pedigree of {n:,} animals needs about {32 * n * n / 1e9:,.0f} GB of memory, of "
            f"{room / 1e9:,.0f} GB. Keep the animals of interest and a few generations before them."
        )
    places, found = {name: i for i, name in enumerate(animals)}, np.zeros((n + 1, n + 1))
    found[:first, :first] = 0 if known is None else known  # The last row is an unknown parent's.
    rest = {name: parents.get(name, (None, None)) for name in animals[first:]}
    for name in filter(rest.__contains__, _oldest_first(rest)):
        i, (sire, dam) = places[name], (places.get(parent, n) for parent in rest[name])
        found[i] = found[:, i] = (found[sire] + found[dam]) / 2
        found[i, i] = 1 + found[sire, dam] / 2
    return found[:n, :n]


@compiling.program()
def regression(related: Array, have: Array) -> Array:
    """Of all animals' values on those of some, (N, some), under the relationship matrix."""
    own = related[have][:, have]
    found = linalg.solve(own, linalg.jitter(jnp.diagonal(own)), related[have]).T
    return found.at[have].set(jnp.eye(len(have), dtype=found.dtype))


def on_the_base(matrix: Array, have: np.ndarray, related: Array | None) -> Array:
    """Returns a covariance between the animals `have`, moved to the pedigree's base.

    It is scaled and shifted to the mean and the mean diagonal that the pedigree gives them.
    Otherwise their mean value would be that of the founders, which selection contradicts.
    """
    if related is None or len(have) in (1, len(related)):
        return matrix
    return _tuned(matrix, have, related)


def extended(own: Array, have: np.ndarray, related: Array | None, size: int) -> Array:
    """A covariance between the animals `have`, for all: the single-step method's H.

    The others follow their relatives as the pedigree says. Without one they are unrelated.
    """
    if len(have) == size:
        order = np.argsort(have)
        return own if (np.diff(have) > 0).all() else own[order][:, order]
    if related is None:
        return (
            (jnp.diagonal(own).mean() * jnp.eye(size, dtype=own.dtype))
            .at[np.ix_(have, have)]
            .set(own)
        )
    return _single_step(own, have, related)


@compiling.program()
def _tuned(matrix: Array, have: Array, related: Array) -> Array:
    expected = related[have][:, have]
    spreads = [jnp.diagonal(a).mean() - a.mean() for a in (expected, matrix)]
    scale = spreads[0] / jnp.where(spreads[1] > 0, spreads[1], spreads[0])
    # A negative shift could leave it indefinite.
    return scale * matrix + jnp.maximum(expected.mean() - scale * matrix.mean(), 0)


@compiling.program()
def _single_step(own: Array, have: Array, related: Array) -> Array:
    shares = regression(related, have)
    return linalg.symmetrized(related + shares @ (own - related[have][:, have]) @ shares.T)


def _plainly(name: Any) -> str:
    """Without what spreadsheets change in a name."""
    return str(name).strip().removesuffix(".0").lstrip("0").casefold()


def _oldest_first(parents: Parents) -> list[Any]:
    graph = {name: [a for a in pair if a is not None] for name, pair in parents.items()}
    try:
        return list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        loop = [repr(name) for name in error.args[1]]
        line = " is a parent of ".join(loop if len(loop) <= 6 else [*loop[:4], "...", loop[-1]])
        raise ValueError(f"The pedigree has a loop: {line}.") from None
