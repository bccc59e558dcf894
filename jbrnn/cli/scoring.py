"""New rows for a model that is already set up, with their targets if they have any."""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jbrnn.cli import candidates, training
from jbrnn.cli.herds import Herd
from jbrnn.genetics.pedigrees import Parents
from jbrnn.tables import alignment, identifiers, matching, matrices, reading, targets
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.encoder import Encoder
from jbrnn.tables.genotypes import as_table
from jbrnn.tables.messages import note
from jbrnn.tables.table import Table
from jbrnn.tables.targets import Targets


class Rows(NamedTuple):
    x: np.ndarray
    gaps: np.ndarray  # Which of the inputs were empty.
    y: np.ndarray  # NaN where it is not known.
    names: dict[str, np.ndarray]
    animals: Sequence[str] = ()  # Those that x's last column numbers,
    prepare: Any = None  # and what makes a model take them.
    noise: np.ndarray | None = None  # y's known variances.

    def taken_by(self, model: Any) -> Any:
        return self.prepare(model) if self.prepare else model


def read(
    data: pathlib.Path,
    own_file: pathlib.Path | None,
    dialect: Dialect,
    encoder: Encoder,
    herd: Herd | None,
    wanted: Targets | None,
    ids: list[str] | None = None,
    parents: Parents | None = None,
    records: pathlib.Path | None = None,
) -> Rows:
    """It does not need the model itself, so it can come before the fit.

    Genotypes without a file of targets of their own take those of the training `records`.
    """
    as_it_is = not (wanted or ids) and dialect == Dialect()
    if as_it_is and (matrix := matrices.mapped_for(data, encoder)) is not None:
        nothing = np.empty((len(matrix), 0))
        return Rows(matrix, nothing, nothing, {"row": np.arange(1, len(matrix) + 1)})
    dialect = dialect.with_missing(encoder.missing)
    expected = [
        *(herd.source.header if herd else ()),
        *encoder.header,
        *encoder.targets,
        *(ids or ()),
    ]
    source, prepare = reading.source(data, dialect, expected), None
    animals: Sequence[str] = ()
    header = as_table(source, rows=1)
    own_file = own_file or (
        records if header.alleles or not {*encoder.targets} & {*header.names} else None
    )
    traits = wanted.names if wanted and len(wanted.classes or ()) <= 2 else None
    other = training.read_targets(own_file if wanted else None, dialect, expected, header, traits)
    if herd:
        assert wanted is not None
        other = other and _with_targets(other, wanted, [*encoder.effects, *encoder.levels])
        source, animals, prepare = candidates.read(
            source, other, encoder, herd, ids or (), parents or {}
        )
        other = own_file = None
    table = alignment.aligned(as_table(source), encoder)
    table = table.with_gaps_in([name for name in encoder.levels if name not in table.positions])
    rows, used = (
        np.arange(len(table)),
        {*encoder.inputs, *encoder.codes, *encoder.noise, *(wanted.names if wanted else ())},
    )
    carried = [
        table.find(name, "--id") for name in ids or () if not own_file or name in table.names
    ]
    carried += [name for name in encoder.identifiers if name in table.positions]
    names = identifiers.carried(table, carried or identifiers.find(table, used), rows)
    x = encoder.with_impute(True if herd and not encoder.free else None).encode(table, rows)
    y = np.full((len(x), len(wanted.names) if wanted else 0), np.nan)
    noise = None
    if wanted is not None:
        found = matching.match(table, other, ids or carried, wanted.names)
        if set(wanted.names) <= set(found.table.names).difference(() if other else encoder.inputs):
            y = wanted.read(found)
        elif other:
            y = wanted.read(found, _chosen(found, wanted, encoder.noise))
        if {*encoder.noise} <= {*table.names, *found.table.names}:
            noise = training.known_noise(table, found, encoder.noise, np.zeros(y.shape, bool))
        else:
            note(f"{table.path} lacks the model's --noise, so the intervals have its mean.")
    gaps = encoder.gaps(table, rows)
    return Rows(x, gaps, y, names, animals if encoder.animals else (), prepare, noise)


def _chosen(found: matching.Match, wanted: Targets, besides: Sequence[str]) -> list[str]:
    chosen = targets.choose(found, (), own_file=True, besides=besides)
    if len(chosen) != len(wanted.names):
        raise ValueError(f"{found.table.path} has {len(chosen)} targets, not {len(wanted.names)}.")
    return chosen


def _with_targets(records: Table, wanted: Targets, effects: Sequence[str]) -> Table:
    """Under the model's names. Records of fixed or random effects need none of the targets."""
    absent = [name for name in wanted.names if name not in records.positions]
    if len(absent) < len(wanted.names) or {*effects} & {*records.names}:
        return records.with_gaps_in(absent)
    found = matching.Match(records, np.arange(len(records)), identifiers.find(records))
    names = dict(zip(_chosen(found, wanted, ()), wanted.names, strict=True))
    return dataclasses.replace(records, names=tuple(names.get(a, a) for a in records.names))
