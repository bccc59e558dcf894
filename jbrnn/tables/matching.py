"""Pairs the rows of a table of inputs with those of a table of targets."""

import collections
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jbrnn.tables import identifiers
from jbrnn.tables.messages import listed, note
from jbrnn.tables.table import Table


class Match(NamedTuple):
    """The table that holds the targets, which may be that of the inputs."""

    table: Table
    rows: np.ndarray  # For each row of inputs, its row here, or -1.
    keys: Sequence[str] = ()  # The columns here that name the rows.
    how: str = ""  # What two tables were matched by, for the report.

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From this table's rows to the inputs', with NaN where there is none."""
        found = values[self.rows].astype(float)
        found[self.rows < 0] = np.nan
        return found


class Keys(NamedTuple):
    """The columns that two tables are matched by."""

    ours: list[str]
    theirs: list[str]
    all: list[str]  # Those of the second table that name its rows.


def match(x: Table, y: Table | None, given: Sequence[str], besides: Collection[str]) -> Match:
    """By identifier if both have one, and otherwise by position. `given` is --id."""
    if y is None:
        return Match(x, np.arange(len(x)))
    if pair := keys(x, y, given, besides):
        return Match(y, _by_identifier(x, y, pair), pair.all, listed(pair.theirs))
    theirs = _identifiers(y, given, besides)
    _refuse_a_key(x, y, besides=[*besides, *theirs])
    if len(x) != len(y):
        raise ValueError(
            f"{x.path} has {len(x):,} rows and {y.path} has {len(y):,}. They are matched by "
            "position, so write NA for a missing target, or give both an identifier column."
            + " If a first line of numbers names the columns, pass --header."
            * (abs(len(x) - len(y)) == 1 and not (x.named and y.named))
        )
    return Match(y, np.arange(len(x)), theirs, "position")


def keys(
    x: Table, y: Table, given: Sequence[str], besides: Collection[str], *, repeats: bool = False
) -> Keys | None:
    """With `repeats`, the second table may name an animal in several rows."""
    ours, theirs = _identifiers(x, given, ()), _identifiers(y, given, besides)
    if x.alleles:
        pair = _plink_keys(x, y, given)
        family = y.names[:1] if not y.named and y.positions[pair[1][-1]] == 1 else ()
        return Keys(*pair, [*theirs, *family, *pair[1]])
    pairs = [pair for pair in itertools.product(ours, theirs) if _tells(x, y, *pair)]
    if repeats:
        more = [
            name
            for name in y.names[:50]
            if name in ours or y.is_text(name) or identifiers.TITLE.fullmatch(name)
        ]
        pairs += [
            pair
            for pair in itertools.product(ours, [*theirs, *more])
            if _names_animals(x, y, *pair, theirs)
        ]
    if not pairs:
        return None
    a, b = max(pairs, key=lambda pair: _shared(x, y, *pair))
    return Keys([a], [b], [*theirs, b])


def names_of(table: Table, columns: Sequence[str]) -> list[str]:
    return [" ".join(cells).strip() for cells in zip(*map(table.labels, columns), strict=True)]


def unrelated(x: Table, y: Table, pair: Keys) -> ValueError:
    ours, theirs = names_of(x, pair.ours)[:3], names_of(y, pair.theirs)[:3]
    return ValueError(
        f"{x.path} and {y.path} share no identifier: {pair.ours[-1]!r} has {listed(ours)} and "
        f"{pair.theirs[-1]!r} has {listed(theirs)}. Names must agree exactly, with any "
        "zeros or family in front. If that is the wrong column, name the right one with --id."
    )


def _identifiers(table: Table, given: Sequence[str], besides: Collection[str]) -> list[str]:
    return [name for name in given if name in table.positions] or identifiers.find(table, besides)


def _tells(x: Table, y: Table, ours: str, theirs: str) -> bool:
    """Whether two identifiers say more than position. Row numbers do if they are the same ones."""
    if identifiers.counts_rows(x, ours) or identifiers.counts_rows(y, theirs):
        return len(x) == len(y) == _shared(x, y, ours, theirs)
    return True


def _names_animals(
    x: Table, y: Table, ours: str, theirs: str, identifying: Collection[str]
) -> bool:
    """Animals are often numbered in a row, and R writes their names as it writes row numbers."""
    if _numbers_rows(y, theirs):
        return False
    if 2 * _shared(x, y, ours, theirs) > len(set(y.labels(theirs))):
        return True
    return (
        theirs in identifying
        and not _numbers_rows(x, ours)
        and not identifiers.counts_rows(y, theirs)
    )


def _numbers_rows(table: Table, name: str) -> bool:
    return identifiers.counts_rows(table, name) and table.text(name)[0] in ("0", "1")


def _refuse_a_key(x: Table, y: Table, besides: Collection[str]) -> None:
    """Stops at a column of both tables that would pair their rows otherwise than by position."""
    for name in y.names if x.named and y.named else ():
        if name in x.positions and name not in besides:
            ours, theirs = (table.labels(name).tolist() for table in (x, y))
            distinct = len(set(ours)) == len(x) and len(set(theirs)) == len(y)
            if distinct and ours != theirs and 2 * _shared(x, y, name, name) > min(len(x), len(y)):
                raise ValueError(
                    f"{x.path} and {y.path} both have {name!r}, on different rows. Pass --id "
                    f"{name} to match the rows by it, or rename one to match them by position."
                )


def _shared(x: Table, y: Table, ours: str, theirs: str) -> int:
    return len(set(x.labels(ours)) & set(y.labels(theirs)) - {""})


def _plink_keys(x: Table, y: Table, given: Sequence[str]) -> tuple[list[str], list[str]]:
    """The individual's identifier, and the family's too where that alone repeats."""
    by_title = {name.upper(): name for name in y.names}
    named = [name for name in given if name in y.positions]
    # Without a header, PLINK's tables begin with the family and then the individual.
    leading = y.names[:50] if y.named else y.names[1::-1] if len(y.names) > 2 else y.names
    guessed = max(leading, key=lambda name: _shared(x, y, "IID", name))
    own = named[-1] if named else by_title.get("IID", guessed)
    family = by_title.get("FID", y.names[0])
    if len(set(x.labels("IID"))) < len(x) and family != own and "FID" in x.positions:
        return ["FID", "IID"], [family, own]
    return ["IID"], [own]


def _by_identifier(x: Table, y: Table, pair: Keys) -> np.ndarray:
    wanted, present = names_of(x, pair.ours), names_of(y, pair.theirs)
    if not set(wanted) & set(present) - {""}:
        raise unrelated(x, y, pair)
    if wanted == present and (not x.alleles or len(set(wanted)) == len(wanted)):
        return np.arange(len(x))
    for table, names in (y, present), *([(x, wanted)] if x.alleles else []):
        name, count = collections.Counter(filter(None, names)).most_common(1)[0]
        if count > 1:
            lines = [table.line(i) for i, other in enumerate(names) if other == name]
            raise ValueError(
                f"{table.path} has {name!r} twice, at {table.unit}s {lines[0]} and {lines[1]}. "
                "Keep one row for each, such as their mean."
            )
    if spare := sorted(set(present) - set(wanted) - {""}):
        note(f"{y.path} has rows that {x.path} lacks: {listed(spare, 3)}.")
    places = {name: i for i, name in enumerate(present) if name}
    return np.array([places.get(name, -1) for name in wanted])
