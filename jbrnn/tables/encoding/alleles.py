"""Finds a model's markers in other genotypes, and which allele those count."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jbrnn.core import packed_calls
from jbrnn.tables.genotypes import Genotypes, Marker
from jbrnn.tables.messages import listed, note

_MOST_ABSENT = 0.1  # Of a model's markers.
_NO_ALLELE = {"0", ".", "?"}
_UNNAMED = "0/?"  # In a .raw file: all animals have the same allele, and it does not say which.
_PLAINLY_COMMON = 0.6  # An allele's frequency.
_MOST_GUESSED_WRONGLY = 0.01  # Of a model's markers.


class Counted(NamedTuple):
    """A model's markers: by name their alleles, the counted one first, and their mean counts."""

    alleles: Mapping[str, str]
    means: Sequence[float]


def as_trained(given: Genotypes, trained: Counted) -> Genotypes:
    """Returns the model's markers in their order, each counting the allele that it counted."""
    path = given.samples.path
    alleles = given.alleles
    positions = positions_of(path, given.names, alleles, trained.alleles)
    calls = given.calls[positions]
    calls[positions < 0] = packed_calls.MISSING
    if alleles:
        pairs = [alleles[j] if j >= 0 else "" for j in positions]
        is_flipped = flipped(path, trained, pairs, lambda j: packed_calls.unpacked(calls[j]))
        calls[is_flipped] = packed_calls.of_other_allele(calls[is_flipped])
    return dataclasses.replace(given, markers=[*map(Marker, trained.alleles)], calls=calls)


def positions_of(
    path: str, names: Sequence[str], alleles: Sequence[str] | None, wanted: Mapping[str, str]
) -> np.ndarray:
    """Returns where a file has each of a model's markers, or -1. Too many absent are refused."""
    pairs = list(zip(names, alleles or [""] * len(names), strict=True))
    by_name = {stem(*pair): j for j, pair in enumerate(pairs)}
    by_name |= {name: j for j, name in enumerate(names)}

    def position(name: str, pair: str) -> int:
        spellings = name, stem(name, pair), _with_direction(name, pair)
        return next((by_name[each] for each in spellings if each in by_name), -1)

    positions = np.array([position(name, pair) for name, pair in wanted.items()], int)
    absent = list(itertools.compress(wanted, positions < 0))
    if absent:
        counts = f"{len(absent):,} of the model's {len(wanted):,}"
        lacks = f"{path} lacks {counts} markers: {listed(absent, 3)}."
        if len(absent) > _MOST_ABSENT * len(wanted):
            raise ValueError(f"{lacks} Impute them, or fit again on the markers that both have.")
        note(f"{lacks} They take their mean.")
    return positions


def stem(name: str, alleles: str) -> str:
    """Returns a marker's name without the counted allele, which a .raw file adds to it."""
    counted, _, other = alleles.partition("/")
    return name.removesuffix(f"_{counted}" if other == "?" else f"_{counted}(/{other})")


def flipped(
    path: str, trained: Counted, given: Sequence[str], counts: Callable[[int], np.ndarray]
) -> np.ndarray:
    """Returns the markers at which a file counts the other allele than the model does.

    Args:
        path: The file, for messages.
        trained: The model's markers.
        given: Their alleles in the file, or "" where it names none.
        counts: Gives the file's counts of one of them.
    """
    is_flipped = np.zeros(len(given), bool)
    expected_mistakes = 0.0
    for j, ((name, old), new) in enumerate(zip(trained.alleles.items(), given, strict=True)):
        if not old or not new or old == new or "?/?" in (old, new):
            continue
        if _UNNAMED not in (old, new):
            is_flipped[j] = _is_swapped(path, name, old, new)
            continue
        # The allele that one side has alone is taken to be the other side's common one.
        called = counts(j)[~np.isnan(counts(j))]
        if len(called):
            frequency = (trained.means[j] if new == _UNNAMED else called.mean()) / 2
            is_flipped[j] = frequency > _PLAINLY_COMMON
        if len(called) and new == _UNNAMED:
            odds = (min(frequency, 1 - frequency) / max(frequency, 1 - frequency)) ** len(called)
            expected_mistakes += odds**2 / (1 + odds**2)
    if expected_mistakes > max(1, _MOST_GUESSED_WRONGLY * len(given)):
        raise ValueError(
            f"{path} does not say which allele its animals have at markers like m1_0, and they are "
            "too few to tell. Give their .bed file, or recode it with PLINK's include-alt."
        )
    return is_flipped


def _is_swapped(path: str, name: str, old: str, new: str) -> bool:
    """Refuses a marker whose alleles are not the model's in either order."""
    counted, other = old.split("/")
    now_counted, now_other = new.split("/")
    is_swapped = counted == now_other or other == now_counted or other == now_other == "?"
    aligned = (now_other, now_counted) if is_swapped else (now_counted, now_other)
    for pair in zip((counted, other), aligned, strict=True):
        if pair[0] != pair[1] and not _NO_ALLELE.intersection(pair):
            raise ValueError(
                f"{path}: marker {name!r} has the alleles {new}, and the model's were {old}. Put "
                "both files on one strand."
            )
    return is_swapped


def _with_direction(name: str, alleles: str) -> str:
    """Returns an indel that is named by its place and its sorted alleles as the readers name it."""
    counted, _, other = alleles.partition("/")
    ending = ":".join(sorted([counted, other]))
    if name.endswith(ending):
        return f"{name.removesuffix(ending)}{other}>{counted}"
    return name
