"""Finds a model's inputs in another table."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jbrnn.tables import identifiers
from jbrnn.tables.messages import listed, note
from jbrnn.tables.table import Table

if TYPE_CHECKING:
    from jbrnn.tables.encoder import Encoder


def aligned(table: Table, encoder: "Encoder") -> Table:
    """By name if both have names, and else by position."""
    if encoder.named and table.named:
        if absent := [name for name in encoder.inputs if name not in table.positions]:
            raise ValueError(f"{table.path} lacks columns of the model: {listed(absent)}.")
        return table
    without = [name for name in encoder.header if name not in encoder.targets]
    for names in (encoder.header, without, encoder.inputs):
        if len(names) == len(table.names):
            return _renamed(table, names, encoder)
    carried, inputs = set(identifiers.find(table)), iter(encoder.inputs)
    if len(table.names) - len(carried) != len(encoder.inputs):
        raise ValueError(
            f"{table.path} has {len(table.names):,} columns, and the model has "
            f"{len(encoder.inputs):,} inputs. Without headers they are matched by position."
        )
    names = [f"id{j + 1}" if a in carried else next(inputs) for j, a in enumerate(table.names)]
    return _renamed(table, names, encoder)


def flipped(table: Table, markers: Sequence[str], alleles: Sequence[str]) -> np.ndarray:
    """The markers at which this file counts the other allele. PLINK writes 0 for none."""
    assert table.alleles is not None

    def agree(ours: list[str], theirs: list[str]) -> bool:
        return all(a == b or {a, b} & {"0", "."} for a, b in zip(ours, theirs, strict=False))

    found = np.zeros(len(markers), bool)
    for j, (name, pair) in enumerate(zip(markers, alleles, strict=True)):
        if (given := table.alleles[table.positions[name]]) != pair:
            ours, theirs = pair.split("/"), given.split("/")
            found[j] = ours[0] == theirs[1] or ours[1] == theirs[0]
            if not agree(ours, theirs[::-1] if found[j] else theirs):
                raise ValueError(
                    f"{table.path}: marker {name!r} has the alleles {given}, and the model's "
                    f"were {pair}. Put both files on one strand."
                )
    return found


def _renamed(table: Table, names: Sequence[str], encoder: "Encoder") -> Table:
    if table.named:
        own = dict(zip(names, table.names, strict=True))
        targets = listed(own[name] for name in encoder.targets if name in own)
        note(
            f"{table.path}: the model has no column names, so by position its inputs are "
            f"{listed(own[name] for name in encoder.inputs)}"
            + (f" and its target is {targets}." if targets else ".")
        )
    return dataclasses.replace(table, names=tuple(names), named=True)
