"""Pedigrees and relationship matrices."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jbrnn.genetics import pedigrees
from jbrnn.genetics.pedigrees import Parents
from jbrnn.tables import meaning
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import reading
from jbrnn.tables.messages import listed, note
from jbrnn.tables.table import Table, label

UNKNOWN = {"", "0", "-1", "-9", "*", "-", "unknown", "none"}
_SIRE = re.compile(r"(id.?)?(sire|father|pat|male|parent.?1|par1|p1)(.?id)?", re.IGNORECASE)
_DAM = re.compile(r"(id.?)?(dam|mother|mat|female|parent.?2|par2|p2)(.?id)?", re.IGNORECASE)
_ANIMAL = re.compile(
    r"(animal|individual|ind|progeny|line|genotype|name|i?id)(.?id)?", re.IGNORECASE
)
_FRACTION = re.compile(r"-?0\.\d+")
_ROUNDING = 0.01  # The most that a matrix's diagonal is raised by, as a share of its mean.


class Relationship(NamedTuple):
    animals: list[str]
    matrix: np.ndarray


class _Layout(NamedTuple):
    """Where a table has its pedigree."""

    columns: list[str]  # Those of the animal, the sire and the dam.
    first_row: int
    family: str | None  # PLINK's column, within which the animals are named.


def pedigree(
    path: os.PathLike[str], dialect: Dialect, known: Collection[str], *, by_family: bool = False
) -> Parents:
    """Reads each animal's parents.

    Args:
        path, dialect: The file, and how the user's other tables are written.
        known: Some animals, whose names are no header.
        by_family: Whether the animals elsewhere have their family in front of their names. Those of
            a .fam get it too if they would otherwise share a name.
    """
    table = _pedigree_table(path, _plain(dialect))
    layout = _layout(table, known, is_fam=os.fspath(path).lower().endswith(".fam"))
    animals, sires, dams = (table.labels(name)[layout.first_row :] for name in layout.columns)
    unknown = _marks_for_unknown(animals, [*sires, *dams])
    prefixes = np.full(len(animals), "", object)
    if layout.family:
        families = table.labels(layout.family)[layout.first_row :]
        if by_family or len({*zip(families, animals, strict=True)}) > len(set(animals)):
            prefixes = families + " "
    trios = []
    for i, (prefix, *names) in enumerate(zip(prefixes, animals, sires, dams, strict=True)):
        animal, *parents = (None if name.lower() in unknown else prefix + name for name in names)
        if animal:
            trios.append((animal, *parents))
        elif any(parents):
            place = table.place(layout.first_row + i, layout.columns[0])
            raise ValueError(f"{place} has parents, but names no animal.")
    if not trios:
        raise ValueError(f"{table.path} names no animal.")
    animals, sires, dams = zip(*trios, strict=True)
    try:
        return pedigrees.parents_of(animals, sires, dams, known)
    except ValueError as error:
        raise ValueError(f"{table.path}: {error}") from None


def relationship(path: os.PathLike[str], dialect: Dialect) -> Relationship:
    """Reads a square matrix that has the animals' names above it, beside it or both."""
    table = None
    with contextlib.suppress(ValueError):  # Numbers that repeat cannot be a header.
        table = reading.table(path, dataclasses.replace(_plain(dialect), header=True))
    if table is None or len(table.names) - len(table) not in (0, 1):
        table = reading.table(path, dataclasses.replace(_plain(dialect), header=False))
    has_row_names = len(table.names) == len(table) + 1
    columns = table.names[has_row_names:]
    above = [label(name) for name in columns]
    names = table.labels(table.names[0]).tolist() if has_row_names else above
    is_named = (has_row_names or table.named) and not any(map(_FRACTION.fullmatch, names))
    if len(columns) != len(table) or not is_named:
        raise ValueError(
            f"{table.path} is no relationship matrix, which is square, with the animals' names in "
            "its header, its first column or both."
        )
    if len(set(names)) < len(names):
        raise ValueError(f"{table.path} has {max(names, key=names.count)!r} in two rows.")
    for name in columns:
        is_finite = np.isfinite(meaning.numbers(table, name))
        if not is_finite.all():
            raise ValueError(f"{table.place(int(is_finite.argmin()), name)} has no value.")
    matrix = table.values[:, has_row_names:]
    if set(above) == set(names):
        positions = {name: j for j, name in enumerate(above)}
        matrix = matrix[:, [positions[name] for name in names]]
    elif table.named and set(above) & set(names):
        lacking = listed(set(names) - set(above), 3)
        raise ValueError(f"{table.path} has rows without a column: {lacking}.")
    return Relationship(names, _as_covariance(table.path, names, matrix))


def trio_among(titles: Sequence[str]) -> tuple[int, int, int]:
    """Returns the columns that are named like animal, sire and dam, or else the first three."""
    positions = range(len(titles))
    return _named_trio(titles, positions, positions) or (0, 1, 2)


def is_title_of_animals(title: str) -> bool:
    return bool(_ANIMAL.fullmatch(title))


def is_title_of_dams(title: str) -> bool:
    return bool(_DAM.fullmatch(title))


def _named_trio(
    titles: Sequence[str], positions: Sequence[int], named: Sequence[int]
) -> tuple[int, int, int] | None:
    """Returns those columns among some positions, if the `named` ones have a sire and a dam."""
    sire = next((j for j in named if _SIRE.fullmatch(titles[j])), None)
    dam = next((j for j in named if _DAM.fullmatch(titles[j])), None)
    if sire is None or dam is None:
        return None
    others = [j for j in positions if j not in (sire, dam)] or [0]
    return next((j for j in others if _ANIMAL.fullmatch(titles[j])), others[0]), sire, dam


def _plain(dialect: Dialect) -> Dialect:
    """Returns the dialect without what describes the layout of another table."""
    return dataclasses.replace(dialect, sep=None, header=None, skip=0, sheet=None)


def _pedigree_table(path: os.PathLike[str], dialect: Dialect) -> Table:
    # Words alone do not show that spaces separate them, and R leaves a header one cell short.
    for header, sep in (False, None), (False, "space"), (True, None):
        with contextlib.suppress(ValueError):
            table = reading.table(path, dataclasses.replace(dialect, header=header, sep=sep))
            if len(table.names) >= 3:
                return table
    table = reading.table(path, dialect)
    if len(table.names) < 3:
        raise ValueError(f"{table.path} needs three columns: the animal, its sire and its dam.")
    return table


def _layout(table: Table, known: Collection[str], *, is_fam: bool) -> _Layout:
    """Takes the columns that are named like animal, sire and dam, or else the first three."""
    cells = np.array([table.labels(name) for name in table.names[:20]]).T
    titles = list(table.names[:20] if table.named else cells[0])
    is_fam |= titles[0].lstrip("#") == "FID"
    family = table.names[0] if is_fam and len(titles) > 3 else None
    has_row_names = table.row_names or (not titles[0] and len(titles) > 3)
    positions = list(range(1 if is_fam or has_row_names else 0, len(titles)))
    data = {*cells[1:].ravel(), *known, *UNKNOWN}
    named = [j for j in positions if titles[j] not in data]
    trio = _named_trio(titles, positions, named)
    if trio is not None:
        return _Layout([table.names[j] for j in trio], int(not table.named), family)
    positions = positions[:3] if len(positions) > 2 else [0, 1, 2]
    is_data = any(titles[j] in data or titles[j][-1].isdecimal() for j in positions)
    first_row = 0 if table.named or is_data else 1
    return _Layout([table.names[j] for j in positions], first_row, family)


def _marks_for_unknown(animals: Collection[str], parents: Collection[str]) -> set[str]:
    """An animal may be called 0 where unknown parents have another mark."""
    marks = UNKNOWN | {name for name in parents if not name.strip("0")}
    used = {name.lower() for name in parents} & UNKNOWN
    return marks - {"0"} if "0" in animals and used - {"0"} else marks


def _as_covariance(path: str, names: list[str], matrix: np.ndarray) -> np.ndarray:
    """Mends what rounding to a few decimals does, and refuses anything worse."""
    size = abs(np.diagonal(matrix)).mean()
    asymmetry = abs(matrix - matrix.T)
    if asymmetry.max() > 1e-3 * size:
        i, j = np.unravel_index(asymmetry.argmax(), asymmetry.shape)
        raise ValueError(
            f"{path} is not symmetric: it has {matrix[i, j]:g} for {names[i]!r} with {names[j]!r}, "
            f"and {matrix[j, i]:g} the other way round."
        )
    matrix = (matrix + matrix.T) / 2
    identity = np.eye(len(matrix))
    try:
        np.linalg.cholesky(matrix + 1e-8 * size * identity)
    except np.linalg.LinAlgError:
        least = np.linalg.eigvalsh(matrix)[0]
        if not -least < _ROUNDING * size:
            raise ValueError(
                f"{path} is not positive semi-definite: its least eigenvalue is {least:.3g}."
            ) from None
        note(f"{path}: added {-least:.2g} to the diagonal, which rounding had left too small.")
        matrix -= least * identity
    if not 0.75 < size < 1.33:
        note(
            f"{path} has a mean diagonal of {size:.3g}. Its variance and the heritability are "
            "those of an animal with a 1 there."
        )
    return matrix
