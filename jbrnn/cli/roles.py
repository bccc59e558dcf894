"""From the flags that give columns a role to the encoder and the rows' weights."""

from collections.abc import Sequence

import numpy as np

from jbrnn.cli.flags import InputRoles
from jbrnn.tables import learning, meaning
from jbrnn.tables.encoder import Encoder, Impute
from jbrnn.tables.matching import Match
from jbrnn.tables.table import Table


def encoder_of(
    table: Table,
    roles: InputRoles,
    others: Sequence[str],
    beside: Table | None = None,
    fixed: Sequence[str] = (),
    has_terms: bool = False,
) -> Encoder:
    def named(given: Sequence[str] | None, flag: str) -> list[str]:
        split = (part for one in given or () for part in parts(table, one))
        return [table.find(name, flag) for name in split]

    ids = [
        name
        for name in roles.id or ()
        if name in table.positions or not beside or name not in beside.positions
    ]
    ids, categorical = named(ids, "--id"), named(roles.categorical, "--categorical")
    others = [*others, *named(roles.drop, "--drop")]
    impute: Impute = "auto" if roles.impute is None else roles.impute
    return learning.kinds(
        table,
        named=ids,
        others=others,
        categorical=categorical,
        fixed=fixed,
        has_terms=has_terms,
        impute=impute,
    )


def row_weights(table: Table, found: Match, name: str | None, needed: np.ndarray) -> np.ndarray:
    if name is None:
        return np.ones(len(table))
    source = beside_or_own(table, found, name)
    name = source.table.find(name, "--weights")
    weights = source.spread(meaning.finite_numbers(source.table, name))
    if (bad := ~(weights >= 0) & needed).any():
        place = source.table.place(source.rows[bad.argmax()], name)
        raise ValueError(f"{place}: a weight counts its row, so it cannot be negative or missing.")
    return np.nan_to_num(weights)


def beside_or_own(table: Table, found: Match, name: str) -> Match:
    """Where a column that is neither input nor target is: the targets' table, or the inputs'."""
    return Match(table, np.arange(len(table))) if holder(table, found, name) is table else found


def holder(table: Table, found: Match, name: str) -> Table:
    return found.table if name in found.table.positions else table


def parts(table: Table, given: str) -> list[str]:
    return [given] if given in table.positions else [name.strip() for name in given.split(",")]
