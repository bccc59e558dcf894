"""One table for a mixed model, with a row for each record and for each animal that has none."""

import collections
import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jbrnn.tables import identifiers, matching
from jbrnn.tables.encoder import ANIMAL
from jbrnn.tables.genotypes import Genotypes
from jbrnn.tables.messages import listed, note
from jbrnn.tables.table import Table


class Names(NamedTuple):
    """The animal of each row of the inputs' table, and of each of the records'."""

    inputs: list[str]
    records: list[str]
    columns: Sequence[str]  # Those that name the animals: in the inputs' table, if it has any.
    keys: Sequence[str] = ()  # Those of the records' table that name its rows.
    how: str = ""


def apart(x: Table, y: Table | None, *, has_inputs: bool) -> Table:
    """x with names that y lacks. Two tables without headers would both have a column1."""
    if y is None or x.named or y.named:
        return x
    if has_inputs:
        raise ValueError(f"For a mixed model, {x.path} or {y.path} needs a header.")
    own = tuple(f"id{j + 1}" for j in range(len(x.names)))
    return dataclasses.replace(
        x, names=own, places=lambda row, _: f"{x.path}, {x.unit} {x.line(row)}"
    )


def names(
    x: Table,
    y: Table | None,
    given: Sequence[str],
    besides: Collection[str],
    relatives: Collection[str],
) -> Names:
    """`given` is --id, `besides` has columns of other uses, and `relatives` are animals by name."""
    if y is not None and (pair := matching.keys(x, y, given, besides, repeats=True)):
        ours, theirs = matching.names_of(x, pair.ours), matching.names_of(y, pair.theirs)
        if not set(theirs) & {*ours, *relatives} - {""}:
            raise matching.unrelated(x, y, pair)
        return Names(ours, theirs, pair.ours, pair.all, listed(pair.theirs))
    found = matching.match(x, y, given, besides)
    for table in (x,) if y is None else (x, y):
        if own := _naming(table, given, besides, relatives):
            cells = matching.names_of(table, own)
            return Names(cells, cells, own, found.keys, found.how)
    if relatives:
        raise ValueError(
            f"No column of {found.table.path} has animals such as {listed([*relatives][:3])}. "
            "Name the animals' column with --id."
        )
    cells = [str(i + 1) for i in range(len(x))]
    return Names(cells, cells, (), found.keys, found.how)


class Records(NamedTuple):
    table: Table  # Its first column is ANIMAL.
    animals: list[str]  # Those of the inputs' table first.
    genotypes: Genotypes | None  # Of those, once each.


def join(
    x: Table,
    y: Table | None,
    found: Names,
    genotypes: Genotypes | None,
    relatives: Sequence[str],
    files: Sequence[str],
) -> Records:
    """`genotypes` go with the rows of x. A record's animal must be in one of the `files`.

    Those are any of the `relatives`, and x's own if it is the first of them.
    """
    own = [name or f"row {i + 1}" for i, name in enumerate(found.inputs)]
    firsts = {name: i for i, name in reversed([*enumerate(own)])}
    is_paired, origins = found.inputs == found.records, np.array([firsts[name] for name in own])
    repeats = np.flatnonzero(origins != np.arange(len(x)))
    calls = genotypes.calls if genotypes else np.zeros((0, len(x)))
    differ = not np.array_equal(calls[:, repeats], calls[:, origins[repeats]])
    if differ and is_paired and not relatives:  # The names are then only labels.
        own = [str(i + 1) for i in range(len(x))]
        firsts = {name: i for i, name in enumerate(own)}
    elif len(repeats) and (differ or not is_paired):
        _refuse_twice(x, own)
    animals, cells = [*dict.fromkeys([*own, *relatives])], own if is_paired else found.records
    known = {*relatives, *(own if files[0] == x.path else ())}
    y_rows = _of_known_animals(y or x, cells, known, files, strict=bool(relatives))
    places = {name: i for i, name in enumerate(animals)}
    numbers = np.array([places[cells[i]] for i in y_rows], int)
    numbers = np.r_[numbers, np.setdiff1d(np.arange(len(animals)), numbers)]
    x_rows = np.array([firsts.get(name, -1) for name in animals])[numbers]
    if is_paired:
        x_rows[: len(y_rows)] = y_rows
    y_rows = np.pad(y_rows, (0, len(numbers) - len(y_rows)), constant_values=-1)
    order = np.arange(len(numbers)) if is_paired else np.argsort(numbers, kind="stable")
    key = found.columns[-1] if found.columns else None
    table = _side_by_side(x, x_rows[order], y, y_rows[order], key, animals, numbers[order])
    if genotypes and len(firsts) < len(x):
        genotypes = genotypes.of_samples(np.sort([*firsts.values()]))
    return Records(table, animals, genotypes)


def _refuse_twice(table: Table, cells: Sequence[str]) -> None:
    name = collections.Counter(cells).most_common(1)[0][0]
    first, second, *_ = (table.line(i) for i, other in enumerate(cells) if other == name)
    raise ValueError(
        f"{table.path} has {name!r} twice, at {table.unit}s {first} and {second}. Keep one of them."
    )


def _of_known_animals(
    y: Table, cells: Sequence[str], known: Collection[str], files: Sequence[str], *, strict: bool
) -> np.ndarray:
    """The records whose animal is in one of these files. Unless `strict`, others get a note."""
    is_known = np.array([name in known for name in cells])
    strangers = list(dict.fromkeys(name for name in cells if name not in known))
    if strict and strangers:
        row, more = (
            int(is_known.argmin()),
            f", nor {len(strangers) - 1:,} more" * (len(strangers) > 1),
        )
        what = f"the animal {cells[row]!r} is in no other file: not in {' or '.join(files)}{more}"
        raise ValueError(
            f"{y.path}, {y.unit} {y.line(row)}: {what if cells[row] else 'no animal is named'}."
        )
    if strangers:
        note(f"{y.path} has rows that {' and '.join(files)} lacks: {listed(strangers, 3)}.")
    return np.flatnonzero(is_known)


def _side_by_side(
    x: Table,
    x_rows: np.ndarray,
    y: Table | None,
    y_rows: np.ndarray,
    key: str | None,
    animals: Sequence[str],
    numbers: np.ndarray,
) -> Table:
    """These rows of both tables side by side, with gaps for -1, after the animals' `numbers`.

    The column `key` gets their names where it has none. Of two columns with one name, y's counts.
    """
    own = [name for name in x.names if y is None or name not in y.positions or name in ("FID", key)]
    parts = [x.some(own, x_rows)]
    parts += [] if y is None else [y.some([name for name in y.names if name not in own], y_rows)]
    cells = [None, *(column for part in parts for column in part.cells)]
    words, values = (
        np.r_[0, *(part.words for part in parts)],
        np.column_stack([numbers, *(part.values for part in parts)]),
    )
    every = (ANIMAL, *(name for part in parts for name in part.names))
    if key is not None:
        written = next(part for part in parts if key in part.positions).text(key)
        cells[every.index(key)] = pa.chunked_array(
            [np.where(written == "", np.array(animals, object)[numbers], written)]
        )

    def place(row: int, name: str) -> str:
        table, rows = (x, x_rows) if y is None or name in own else (y, y_rows)
        if rows[row] < 0 or name not in table.positions:
            return f"{table.path}, animal {animals[numbers[row]]!r}, column {name!r}"
        return table.place(rows[row], name)

    alleles = [a for part in parts for a in part.alleles or [""] * len(part.names)]
    return dataclasses.replace(
        x if y is None else y,
        names=every,
        values=values,
        words=words,
        cells=cells,
        named=True,
        row_names=False,
        factors={every.index(part.names[j]) for part in parts for j in part.factors},
        alleles=("", *alleles) if any(alleles) else None,
        places=place,
    )


def _naming(
    table: Table, given: Sequence[str], besides: Collection[str], relatives: Collection[str]
) -> list[str]:
    """The columns that name a table's animals."""
    if table.alleles:
        has_twins = len(set(table.labels("IID"))) < len(table) and "FID" in table.positions
        return ["FID", "IID"] if has_twins else ["IID"]
    asked = [name for name in given if name in table.positions]
    if not relatives:
        return (asked or identifiers.find(table, besides))[-1:]
    shared = {
        name: len({*table.labels(name)}.intersection(relatives))
        for name in asked or table.names[:50]
        if asked or name not in besides
    }
    best = max(shared, key=shared.__getitem__, default="")
    return [best] if best and (asked or shared[best]) else []
