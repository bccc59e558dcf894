"""New rows for a model that is already set up, with their targets if they have any."""

import pathlib
from typing import NamedTuple

import numpy as np

from jbrnn.cli import training
from jbrnn.tables import alignment, identifiers, matching, reading, targets
from jbrnn.tables.encoder import Encoder
from jbrnn.tables.table import Dialect
from jbrnn.tables.targets import Targets


class Rows(NamedTuple):
    x: np.ndarray
    y: np.ndarray  # NaN where it is not known.
    names: dict[str, np.ndarray]


def read(
    data: pathlib.Path,
    own_file: pathlib.Path | None,
    dialect: Dialect,
    encoder: Encoder,
    wanted: Targets | None,
    ids: list[str] | None = None,
) -> Rows:
    dialect = dialect.with_missing(encoder.missing)
    expected = [*encoder.header, *encoder.targets, *(ids or ())]
    table = alignment.aligned(reading.table(data, dialect, expected), encoder)
    rows, used = np.arange(len(table)), {*encoder.inputs, *(wanted.names if wanted else ())}
    carried = [
        table.find(name, "--id") for name in ids or () if not own_file or name in table.names
    ]
    carried += [name for name in encoder.identifiers if name in table.positions]
    names = identifiers.carried(table, carried or identifiers.find(table, used), rows)
    x = encoder.encode(table, rows)
    y = np.full((len(x), len(wanted.names) if wanted else 0), np.nan)
    if wanted is None:
        return Rows(x, y, names)
    other = training.read_targets(own_file, dialect, expected, beside=table)
    found = matching.match(table, other, ids or carried, wanted.names)
    if set(wanted.names) <= set(found.table.names).difference(() if other else encoder.inputs):
        y = wanted.read(found)
    elif other:
        chosen = targets.choose(found, (), own_file=True, besides=())
        if len(chosen) != len(wanted.names):
            raise ValueError(f"{other.path} has {len(chosen)} targets, not {len(wanted.names)}.")
        y = wanted.read(found, chosen)
    return Rows(x, y, names)
