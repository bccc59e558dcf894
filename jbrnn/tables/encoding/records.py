"""One table for a mixed model, with a row for each record and for each animal that has none.

As in `matching`, x is the table of inputs or of genotyped samples, and y that of any records.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jbrnn.tables import identifiers
from jbrnn.tables.encoding import matching
from jbrnn.tables.encoding.encoder import ANIMAL
from jbrnn.tables.encoding.matching import FAMILY_AND_ANIMAL
from jbrnn.tables.genotypes import Genotypes
from jbrnn.tables.messages import listed, note, setting
from jbrnn.tables.table import Table


class Names(NamedTuple):
    """Whom the two tables' rows are of.

    Attributes:
        inputs, records: The animal of each row of x, and of y.
        columns: Those that name the animals: in x, if it has any.
        keys: Those of y that name its rows.
        how: What the tables were matched by.
    """

    inputs: list[str]
    records: list[str]
    columns: Sequence[str]
    keys: Sequence[str] = ()
    how: str = ""


class Records(NamedTuple):
    table: Table  # Its first column is ANIMAL.
    animals: list[str]  # Those of x first.
    genotypes: Genotypes | None  # Of those, once each.


class _Rows(NamedTuple):
    """For each row of the joined table, its animal's number and its rows in x and y, or -1."""

    animals: np.ndarray
    in_x: np.ndarray
    in_y: np.ndarray


def apart(x: Table, y: Table | None, *, has_inputs: bool) -> Table:
    """Returns x with names that y lacks. Two tables without headers would both have a column1."""
    if y is None or x.named or y.named:
        return x
    if has_inputs:
        raise ValueError(f"For a mixed model, {x.path} or {y.path} needs a header.")
    names = tuple(f"id{j + 1}" for j in range(len(x.names)))
    return dataclasses.replace(x, names=names, places=lambda row, _: x.row_place(row))


def are_named_by_family(table: Table, animals: Collection[str]) -> bool:
    """Returns whether these animals include the table's, each with its family in front."""
    if not set(FAMILY_AND_ANIMAL) <= set(table.positions):
        return False
    return any(name in animals for name in matching.names_of(table, FAMILY_AND_ANIMAL))


def names(
    x: Table,
    y: Table | None,
    given: Sequence[str],
    besides: Collection[str],
    relatives: Collection[str],
    *,
    by_family: bool,
) -> Names:
    """Finds the animal of each row.

    Args:
        x, y, given, besides: As in `matching.match`.
        relatives: The animals of a pedigree or a relationship matrix.
        by_family: Whether a name has PLINK's family in front.
    """
    if y is not None:
        shared = matching.keys(x, y, given, besides, by_family=by_family, repeats=True)
        if shared:
            in_x = matching.names_of(x, shared.in_x)
            in_y = matching.names_of(y, shared.in_y)
            if not set(in_y) & {*in_x, *relatives} - {""}:
                raise matching.unrelated(x, y, shared)
            return Names(in_x, in_y, shared.in_x, shared.all_in_y, listed(shared.in_y))
    match = matching.match(x, y, given, besides)
    for table in (x,) if y is None else (x, y):
        columns = _naming_columns(table, given, besides, relatives, by_family)
        if columns:
            animals = matching.names_of(table, columns)
            return Names(animals, animals, columns, match.keys, match.how)
    if relatives:
        raise ValueError(
            f"No column of {match.table.path} has animals such as {listed([*relatives][:3])}. "
            f"Name the animals' column with {setting('id')}."
        )
    numbers = [str(i + 1) for i in range(len(x))]
    return Names(numbers, numbers, (), match.keys, match.how)


def join(
    x: Table,
    y: Table | None,
    names: Names,
    genotypes: Genotypes | None,
    relatives: Sequence[str],
    files: Sequence[str],
) -> Records:
    """Joins each record to its animal's inputs.

    Args:
        x, y, names: The tables, and whom their rows are of.
        genotypes: Those of the rows of x.
        relatives: The animals of a pedigree or a relationship matrix.
        files: Where a record's animal must be: those of the relatives, after any of x.
    """
    is_paired = names.inputs == names.records
    in_x = _distinguished(x, names, genotypes, has_relatives=bool(relatives))
    in_y = in_x if is_paired else names.records
    first_rows = {name: i for i, name in reversed(list(enumerate(in_x)))}
    animals = list(dict.fromkeys([*in_x, *relatives]))
    known = {*relatives, *in_x} if files[0] == x.path else set(relatives)
    recorded = _of_known_animals(y or x, in_y, known, files, strict=bool(relatives))

    numbers = {name: i for i, name in enumerate(animals)}
    of_records = np.array([numbers[in_y[i]] for i in recorded], int)
    without_records = np.setdiff1d(np.arange(len(animals)), of_records)
    of_rows = np.r_[of_records, without_records]
    x_rows = np.array([first_rows.get(name, -1) for name in animals])[of_rows]
    y_rows = np.pad(recorded, (0, len(without_records)), constant_values=-1)
    if is_paired:
        x_rows[: len(recorded)] = recorded
    if is_paired:
        order = np.arange(len(of_rows))
    else:
        order = np.argsort(of_rows, kind="stable")
    rows = _Rows(of_rows[order], x_rows[order], y_rows[order])

    table = _side_by_side(x, y, rows, names.columns[-1] if names.columns else None, animals)
    if genotypes and len(first_rows) < len(x):
        genotypes = genotypes.of_samples(np.sort(list(first_rows.values())))
    return Records(table, animals, genotypes)


def _distinguished(
    x: Table, names: Names, genotypes: Genotypes | None, *, has_relatives: bool
) -> list[str]:
    """Returns the animal of each row of x. Only a table of records may name one twice."""
    animals = [name or f"row {i + 1}" for i, name in enumerate(names.inputs)]
    first_rows = {name: i for i, name in reversed(list(enumerate(animals)))}
    originals = np.array([first_rows[name] for name in animals])
    repeats = np.flatnonzero(originals != np.arange(len(x)))
    calls = genotypes.calls if genotypes else np.zeros((0, len(x)))
    differ = not np.array_equal(calls[:, repeats], calls[:, originals[repeats]])
    is_paired = names.inputs == names.records
    if differ and is_paired and not has_relatives:  # The names are then only labels.
        return [str(i + 1) for i in range(len(x))]
    if differ or not is_paired:
        matching.refuse_twice(x, animals, "Keep one of them.")
    return animals


def _of_known_animals(
    y: Table, animals: Sequence[str], known: Collection[str], files: Sequence[str], *, strict: bool
) -> np.ndarray:
    """Returns the records whose animal is known. Others are refused if `strict`, or else noted."""
    is_known = np.array([name in known for name in animals])
    strangers = list(dict.fromkeys(name for name in animals if name not in known))
    if strangers and strict:
        problem = f"the animal {strangers[0]!r} is in no other file: not in {' or '.join(files)}"
        if len(strangers) > 1:
            problem += f", nor {len(strangers) - 1:,} more"
        place = y.row_place(int(is_known.argmin()))
        raise ValueError(f"{place}: {problem if strangers[0] else 'no animal is named'}.")
    if strangers:
        note(f"{y.path} has rows that {' and '.join(files)} lacks: {listed(strangers, 3)}.")
    return np.flatnonzero(is_known)


def _side_by_side(
    x: Table, y: Table | None, rows: _Rows, key: str | None, animals: Sequence[str]
) -> Table:
    """Returns these rows of both tables after the animals' numbers.

    The column `key` gets the animals' names where it has none. Of two columns with one name, y's
    counts.
    """
    of_x = [name for name in x.names if not (y and name in y.positions) or name in ("FID", key)]
    parts = [x.some(of_x, rows.in_x)]
    if y is not None:
        parts.append(y.some([name for name in y.names if name not in of_x], rows.in_y))
    names = (ANIMAL, *(name for part in parts for name in part.names))
    cells = [None, *(column for part in parts for column in part.cells)]
    if key is not None:
        written = next(part for part in parts if key in part.positions).text(key)
        named = np.where(written == "", np.array(animals, object)[rows.animals], written)
        cells[names.index(key)] = pa.chunked_array([named])

    def place(row: int, name: str) -> str:
        table, its_rows = (x, rows.in_x) if y is None or name in of_x else (y, rows.in_y)
        if its_rows[row] < 0 or name not in table.positions:
            return f"{table.path}, animal {animals[rows.animals[row]]!r}, column {name!r}"
        return table.place(its_rows[row], name)

    alleles = [pair for part in parts for pair in part.alleles or [""] * len(part.names)]
    return dataclasses.replace(
        y or x,
        names=names,
        values=np.column_stack([rows.animals, *(part.values for part in parts)]),
        words=np.r_[0, *(part.words for part in parts)],
        cells=cells,
        named=True,
        row_names=False,
        factors={names.index(part.names[j]) for part in parts for j in part.factors},
        alleles=("", *alleles) if any(alleles) else None,
        places=place,
    )


def _naming_columns(
    table: Table,
    given: Sequence[str],
    besides: Collection[str],
    relatives: Collection[str],
    by_family: bool,
) -> list[str]:
    if by_family and set(FAMILY_AND_ANIMAL) <= set(table.positions):
        return list(FAMILY_AND_ANIMAL)
    if table.alleles:
        return ["IID"]
    asked = [name for name in given if name in table.positions]
    if not relatives:
        return (asked or identifiers.find(table, besides))[-1:]
    candidates = asked or [name for name in table.names[:50] if name not in besides]
    shared = {name: len({*table.labels(name)}.intersection(relatives)) for name in candidates}
    best = max(shared, key=shared.__getitem__, default="")
    return [best] if best and (asked or shared[best]) else []
