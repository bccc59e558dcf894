"""Reads the columns that have a role: the inputs' kinds, the weights and the known variances."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from jbrnn.pipeline.roles import Roles
from jbrnn.tables import meaning
from jbrnn.tables.encoding import learning
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.encoding.matching import Match
from jbrnn.tables.table import Table


def inputs_of(
    table: Table, roles: Roles, others: Collection[str] = (), *, find_identifiers: bool = True
) -> Encoder:
    """Returns an encoder that knows what each input is. `others` are no inputs either.

    The roles are by name, and may also name columns of another table.
    """

    def present(names: Sequence[str]) -> list[str]:
        return [name for name in names if name in table.positions]

    encoder = learning.kinds(
        table,
        named=present(roles.identifiers),
        others=[*others, *roles.dropped],
        categorical=present(roles.categorical),
        kept=[*roles.fixed, *filter(None, [roles.exposure])],
        impute="auto" if roles.impute is None else roles.impute,
        find_identifiers=find_identifiers,
    )
    return dataclasses.replace(encoder, fixed=roles.fixed, exposure=roles.exposure)


def holding(name: str, table: Table, records: Match) -> Match:
    """Returns the table that has a column which is neither input nor target."""
    return records if name in records.table.positions else Match.of(table)


def row_weights(table: Table, records: Match, name: str | None, needed: np.ndarray) -> np.ndarray:
    """Returns each row's weight, which those that are `needed` must have."""
    if name is None:
        return np.ones(len(table))
    source = holding(name, table, records)
    weights = source.spread(meaning.finite_numbers(source.table, name))
    is_bad = ~(weights >= 0) & needed
    if is_bad.any():
        place = source.table.place(source.rows[is_bad.argmax()], name)
        raise ValueError(f"{place}: a weight counts its row, so it cannot be negative or missing.")
    return np.nan_to_num(weights)


def known_noise(
    table: Table, records: Match, names: Sequence[str], needed: np.ndarray
) -> np.ndarray | None:
    """Returns the known variances, (n, q), with NaN where one is neither given nor `needed`."""
    columns = []
    for name, is_needed in zip(names, needed.T, strict=False):
        source = holding(name, table, records)
        variances = source.spread(meaning.finite_numbers(source.table, name))
        is_bad = (variances < 0) | (np.isnan(variances) & is_needed)
        if is_bad.any():
            place = source.table.place(source.rows[is_bad.argmax()], name)
            raise ValueError(f"{place}: a known variance cannot be negative or missing.")
        columns.append(variances)
    return np.column_stack(columns) if columns else None
