"""Files of new rows for a model, with their targets if they have any.

Reading them needs only the encoder, so a mistake in a test table can be found before the fit.
"""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jbrnn.pipeline import columns, new_animals
from jbrnn.pipeline.herds import Herd
from jbrnn.pipeline.new_animals import NewAnimals
from jbrnn.pipeline.predictions import Rows
from jbrnn.pipeline.training_files import Files, labels_of
from jbrnn.tables import identifiers
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.encoding import alignment, matching, matrices, targets
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.encoding.matching import Match
from jbrnn.tables.encoding.targets import Targets
from jbrnn.tables.genotypes import as_table
from jbrnn.tables.messages import note, setting
from jbrnn.tables.table import Table


class NewRows(NamedTuple):
    """Rows to predict, with what goes with them to the output.

    Attributes:
        rows: Their features and targets.
        names: The columns that name them.
        animals: Those that the last feature numbers.
    """

    rows: Rows
    names: dict[str, np.ndarray]
    animals: NewAnimals = NewAnimals()


def read(
    files: Files,
    encoder: Encoder,
    herd: Herd | None,
    wanted: Targets | None,
    *,
    ids: Sequence[str] = (),
    pedigree: pathlib.Path | None = None,
    training_records: pathlib.Path | None = None,
) -> NewRows:
    """Reads and encodes new rows.

    Args:
        files: Their tables.
        encoder, herd, wanted: The model's. Clusters have no targets.
        ids: Columns to carry to the output, besides the model's identifiers.
        pedigree: The parents of animals that the model lacks.
        training_records: Where rows without targets of their own have them.
    """
    if not (wanted or ids) and files.dialect == Dialect():
        matrix = matrices.mapped_for(files.inputs, encoder)
        if matrix is not None:
            nothing = np.empty((len(matrix), 0))
            return NewRows(Rows(matrix, nothing, nothing), {"row": np.arange(len(matrix)) + 1})
    files = files.as_for(encoder)
    expected = [*(herd.source.header if herd else ()), *encoder.header, *encoder.targets, *ids]
    labels = labels_of(encoder, wanted)
    source = files.source(expected, labels)
    first = as_table(source, rows=1)
    if not files.targets and (first.alleles or not {*encoder.targets} & {*first.names}):
        files = files._replace(targets=training_records)
    other = None
    if wanted:
        traits = wanted.names if len(wanted.classes or ()) <= 2 else None
        other = files.records(expected, labels, first, traits)

    animals = NewAnimals()
    if herd and wanted:
        records = other and _with_targets(other, wanted, [*encoder.effects, *encoder.levels])
        parents = new_animals.parents_in(pedigree, files.dialect, encoder, herd)
        source, animals = new_animals.join(source, records, encoder, herd, ids, parents)
        other = None
    table = alignment.aligned(as_table(source), encoder)
    table = table.with_gaps_in([name for name in encoder.levels if name not in table.positions])
    for name in encoder.absorbed:
        table.find(name, "fixed")

    carried = [table.find(name, "id") for name in ids if other is None or name in table.names]
    carried += [name for name in encoder.identifiers if name in table.positions]
    used = {*encoder.inputs, *encoder.codes, *encoder.noise, *(wanted.names if wanted else ())}
    naming = carried or identifiers.find(table, used)
    names = identifiers.carried(table, naming, np.arange(len(table)))
    if herd and not encoder.free:  # An animal without a record takes the fixed effects' means.
        encoder = encoder.with_impute(True)
    rows = Rows.of(encoder, table, len(wanted.names) if wanted else 0)
    if wanted:
        match = matching.match(table, other, ids or carried, wanted.names)
        rows = _with_outcomes(rows, table, match, encoder, wanted)
    if not encoder.animals:
        return NewRows(rows, names)
    rows.x[:, -1] = animals.numbers[rows.x[:, -1].astype(int)]
    return NewRows(rows, names, animals)


def _with_outcomes(
    rows: Rows, table: Table, match: Match, encoder: Encoder, wanted: Targets
) -> Rows:
    """Returns the rows with any targets and known variances that the tables have."""
    is_apart = match.table is not table
    available = set(match.table.names).difference(() if is_apart else encoder.inputs)
    if set(wanted.names) <= available:
        rows = rows._replace(y=wanted.read(match))
    elif is_apart:
        rows = rows._replace(y=wanted.read(match, _chosen(match, wanted, encoder.noise)))
    if not set(encoder.noise) <= {*table.names, *match.table.names}:
        note(f"{table.path} lacks the model's {setting('noise')}, so the intervals have its mean.")
        return rows
    is_needed = np.zeros(rows.y.shape, bool)
    return rows._replace(noise=columns.known_noise(table, match, encoder.noise, is_needed))


def _chosen(records: Match, wanted: Targets, besides: Sequence[str]) -> list[str]:
    """Returns the targets' columns in a table of its own that calls them otherwise."""
    chosen = targets.choose(records, (), own_file=True, besides=besides)
    if len(chosen) != len(wanted.names):
        path = records.table.path
        raise ValueError(f"{path} has {len(chosen)} targets, not {len(wanted.names)}.")
    return chosen


def _with_targets(records: Table, wanted: Targets, effects: Sequence[str]) -> Table:
    """Returns records under the model's names. Those of fixed or random effects need no target."""
    absent = [name for name in wanted.names if name not in records.positions]
    if len(absent) < len(wanted.names) or {*effects} & {*records.names}:
        return records.with_gaps_in(absent)
    chosen = _chosen(Match.of(records, identifiers.find(records)), wanted, ())
    renamed = dict(zip(chosen, wanted.names, strict=True))
    return dataclasses.replace(records, names=tuple(renamed.get(n, n) for n in records.names))
