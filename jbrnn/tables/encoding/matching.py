"""Pairs the rows of a table of inputs, x, with those of a table of targets, y."""

import collections
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jbrnn.tables import identifiers
from jbrnn.tables.messages import listed, note, setting
from jbrnn.tables.table import Table

FAMILY_AND_ANIMAL = "FID", "IID"  # PLINK's columns.


class Match(NamedTuple):
    """The table that holds the targets, which may be that of the inputs.

    Attributes:
        table: That table.
        rows: For each row of inputs, its row here, or -1.
        keys: The columns here that name the rows.
        how: What two tables were matched by, for the report.
    """

    table: Table
    rows: np.ndarray
    keys: Sequence[str] = ()
    how: str = ""

    @classmethod
    def of(cls, table: Table, keys: Sequence[str] = (), how: str = "") -> "Match":
        """Pairs each row with the one at the same position."""
        return cls(table, np.arange(len(table)), keys, how)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Returns values of this table's rows for the inputs', with NaN where there is none."""
        spread = values[self.rows].astype(float)
        spread[self.rows < 0] = np.nan
        return spread


class Keys(NamedTuple):
    """The columns that two tables are matched by, and all of y's that name its rows."""

    in_x: list[str]
    in_y: list[str]
    all_in_y: list[str]


def match(x: Table, y: Table | None, given: Sequence[str], besides: Collection[str]) -> Match:
    """Matches by identifier if both have one, and otherwise by position.

    Args:
        x, y: The tables. Without y, x holds the targets.
        given: The identifiers that the user has named.
        besides: Columns that have other roles.
    """
    if y is None:
        return Match.of(x)
    shared = keys(x, y, given, besides, by_family=has_twins(x))
    if shared:
        return Match(y, _by_identifier(x, y, shared), shared.all_in_y, listed(shared.in_y))
    naming = _identifiers(y, given, besides)
    _refuse_a_key(x, y, besides=[*besides, *naming])
    if len(x) == len(y):
        return Match.of(y, naming, "position")
    message = (
        f"{x.path} has {len(x):,} rows and {y.path} has {len(y):,}. They are matched by position, "
        "so write NA for a missing target, or give both an identifier column."
    )
    if abs(len(x) - len(y)) == 1 and not (x.named and y.named):
        message += f" If a first line of numbers names the columns, pass {setting('header', True)}."
    raise ValueError(message)


def keys(
    x: Table,
    y: Table,
    given: Sequence[str],
    besides: Collection[str],
    *,
    by_family: bool,
    repeats: bool = False,
) -> Keys | None:
    """Returns the columns that name the same things in both tables, if there are any.

    With `repeats`, y may name an animal in several rows. `by_family` is for PLINK's files.
    """
    in_x = _identifiers(x, given, ())
    in_y = _identifiers(y, given, besides)
    if x.alleles:
        ours, theirs = _plink_keys(x, y, given, by_family)
        family = y.names[:1] if not y.named and y.positions[theirs[-1]] == 1 else ()
        return Keys(ours, theirs, [*in_y, *family, *theirs])
    pairs = [pair for pair in itertools.product(in_x, in_y) if _say_more_than_position(x, y, *pair)]
    if repeats:
        repeated = [
            name
            for name in y.names[:50]
            if name in in_x or y.is_text(name) or identifiers.TITLE.fullmatch(name)
        ]
        candidates = itertools.product(in_x, [*in_y, *repeated])
        pairs += [pair for pair in candidates if _name_animals(x, y, *pair, in_y)]
    if not pairs:
        return None
    best_in_x, best_in_y = max(pairs, key=lambda pair: _shared(x, y, *pair))
    return Keys([best_in_x], [best_in_y], [*in_y, best_in_y])


def has_twins(table: Table) -> bool:
    """Returns whether PLINK's names for the animals repeat, and so need their families'."""
    has_both = set(FAMILY_AND_ANIMAL) <= set(table.positions)
    return has_both and len(set(table.labels("IID"))) < len(set(names_of(table, FAMILY_AND_ANIMAL)))


def names_of(table: Table, columns: Sequence[str]) -> list[str]:
    """Returns each row's cells in these columns, joined by spaces."""
    return [" ".join(cells).strip() for cells in zip(*map(table.labels, columns), strict=True)]


def unrelated(x: Table, y: Table, shared: Keys) -> ValueError:
    """Returns the error for keys that have no value in common."""
    in_x = listed(names_of(x, shared.in_x)[:3])
    in_y = listed(names_of(y, shared.in_y)[:3])
    return ValueError(
        f"{x.path} and {y.path} share no identifier: {shared.in_x[-1]!r} has {in_x} and "
        f"{shared.in_y[-1]!r} has {in_y}. Names must agree exactly, with any zeros or family in "
        f"front. If that is the wrong column, name the right one with {setting('id')}."
    )


def refuse_twice(table: Table, names: Sequence[str], remedy: str) -> None:
    """Refuses a table in which two rows have the same one of these names."""
    name, count = collections.Counter(filter(None, names)).most_common(1)[0]
    if count > 1:
        first, second, *_ = (table.line(i) for i, other in enumerate(names) if other == name)
        raise ValueError(
            f"{table.path} has {name!r} twice, at {table.unit}s {first} and {second}. {remedy}"
        )


def _identifiers(table: Table, given: Sequence[str], besides: Collection[str]) -> list[str]:
    return [name for name in given if name in table.positions] or identifiers.find(table, besides)


def _say_more_than_position(x: Table, y: Table, in_x: str, in_y: str) -> bool:
    """Row numbers do so only if both tables have the same ones."""
    if identifiers.counts_rows(x, in_x) or identifiers.counts_rows(y, in_y):
        return len(x) == len(y) == _shared(x, y, in_x, in_y)
    return True


def _name_animals(x: Table, y: Table, in_x: str, in_y: str, identifying: Collection[str]) -> bool:
    """Animals are often numbered in a row, and R writes their names as it writes row numbers."""
    if _numbers_rows(y, in_y):
        return False
    if 2 * _shared(x, y, in_x, in_y) > len(set(y.labels(in_y))):
        return True
    are_counts = _numbers_rows(x, in_x) or identifiers.counts_rows(y, in_y)
    return in_y in identifying and not are_counts


def _numbers_rows(table: Table, name: str) -> bool:
    return identifiers.counts_rows(table, name) and table.text(name)[0] in ("0", "1")


def _refuse_a_key(x: Table, y: Table, besides: Collection[str]) -> None:
    """Stops at a column of both tables that would pair their rows otherwise than by position."""
    if not (x.named and y.named):
        return
    for name in y.names:
        if name not in x.positions or name in besides:
            continue
        in_x = x.labels(name).tolist()
        in_y = y.labels(name).tolist()
        are_distinct = len(set(in_x)) == len(x) and len(set(in_y)) == len(y)
        if are_distinct and in_x != in_y and 2 * _shared(x, y, name, name) > min(len(x), len(y)):
            raise ValueError(
                f"{x.path} and {y.path} both have {name!r}, on different rows. Pass "
                f"{setting('id', name)} to match the rows by it, or rename one to match them by "
                "position."
            )


def _shared(x: Table, y: Table, in_x: str, in_y: str) -> int:
    return len(set(x.labels(in_x)) & set(y.labels(in_y)) - {""})


def _plink_keys(
    x: Table, y: Table, given: Sequence[str], by_family: bool
) -> tuple[list[str], list[str]]:
    """Returns each table's column of individuals, after that of families if it is needed."""
    by_title = {name.upper().lstrip("#"): name for name in y.names}
    named = [name for name in given if name in y.positions]
    leading = y.names[:50]
    if not y.named and len(y.names) > 2:  # PLINK's tables have the family and then the individual.
        leading = y.names[1], y.names[0]
    guessed = max(leading, key=lambda name: _shared(x, y, "IID", name))
    individual = named[-1] if named else by_title.get("IID", guessed)
    family = by_title.get("FID", y.names[0])
    if by_family and family != individual and "FID" in x.positions:
        return list(FAMILY_AND_ANIMAL), [family, individual]
    return ["IID"], [individual]


def _by_identifier(x: Table, y: Table, shared: Keys) -> np.ndarray:
    wanted = names_of(x, shared.in_x)
    present = names_of(y, shared.in_y)
    if not set(wanted) & set(present) - {""}:
        raise unrelated(x, y, shared)
    if wanted == present and not x.alleles:
        return np.arange(len(x))
    remedy = "Keep one row for each, such as their mean."
    refuse_twice(y, present, remedy)
    if x.alleles:
        refuse_twice(x, wanted, remedy)
    unmatched = sorted(set(present) - set(wanted) - {""})
    if unmatched:
        note(f"{y.path} has rows that {x.path} lacks: {listed(unmatched, 3)}.")
    rows = {name: i for i, name in enumerate(present) if name}
    return np.array([rows.get(name, -1) for name in wanted])
