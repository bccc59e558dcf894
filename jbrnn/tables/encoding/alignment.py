"""Finds a model's inputs in another table."""

import dataclasses
import itertools
from collections.abc import Sequence

from jbrnn.tables import identifiers
from jbrnn.tables.encoding import alleles
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.messages import listed, note
from jbrnn.tables.table import Table


def aligned(table: Table, encoder: Encoder) -> Table:
    """Returns the table under the model's names: by name if both have names, else by position."""
    if encoder.named and table.named:
        if encoder.alleles:
            table = _with_markers(table, encoder)
        absent = [name for name in encoder.inputs if name not in table.positions]
        if absent:
            raise ValueError(f"{table.path} lacks columns of the model: {listed(absent)}.")
        return table
    without_targets = [name for name in encoder.header if name not in encoder.targets]
    for names in (encoder.header, without_targets, encoder.inputs):
        if len(names) == len(table.names):
            return _renamed(table, names, encoder)
    carried = set(identifiers.find(table))
    if len(table.names) - len(carried) != len(encoder.inputs):
        raise ValueError(
            f"{table.path} has {len(table.names):,} columns, and the model has "
            f"{len(encoder.inputs):,} inputs. Without headers they are matched by position."
        )
    inputs = iter(encoder.inputs)
    names = [f"id{j}" if name in carried else next(inputs) for j, name in enumerate(table.names, 1)]
    return _renamed(table, names, encoder)


def _with_markers(table: Table, encoder: Encoder) -> Table:
    """Returns the table with the model's names for its markers, and gaps for a few absent ones."""
    wanted = {name: pair for name, pair in encoder.markers.items() if pair}
    positions = alleles.positions_of(table.path, table.names, table.alleles, wanted)
    names = list(table.names)
    for name, j in zip(wanted, positions.tolist(), strict=True):
        if j >= 0:
            names[j] = name
    table = dataclasses.replace(table, names=tuple(names))
    return table.with_gaps_in(list(itertools.compress(wanted, positions < 0)))


def _renamed(table: Table, names: Sequence[str], encoder: Encoder) -> Table:
    if table.named:
        written = dict(zip(names, table.names, strict=True))
        inputs = listed(written[name] for name in encoder.inputs)
        targets = listed(written[name] for name in encoder.targets if name in written)
        ending = f" and its target is {targets}." if targets else "."
        note(
            f"{table.path}: the model has no column names, so by position its inputs are "
            f"{inputs}{ending}"
        )
    return dataclasses.replace(table, names=tuple(names), named=True)
