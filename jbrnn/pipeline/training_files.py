"""From files and their columns' roles to a dataset."""

import dataclasses
import pathlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jbrnn.genetics.herds import PEDIGREE, RELATIONSHIP, are_operators, has_pedigree, matrices_of
from jbrnn.likelihoods import Likelihood
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.counts import Counts
from jbrnn.pipeline import columns, dataset, herds, markers
from jbrnn.pipeline.dataset import Dataset
from jbrnn.pipeline.herds import Joined, Request
from jbrnn.pipeline.recipe import Recipe
from jbrnn.pipeline.roles import Breeding, Roles
from jbrnn.pipeline.table_model import TableModel
from jbrnn.tables import meaning
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.encoding import alignment, learning, matching, targets
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.encoding.matching import Match
from jbrnn.tables.encoding.targets import Targets
from jbrnn.tables.genotypes import Genotypes, as_table
from jbrnn.tables.io import plink, reading
from jbrnn.tables.messages import note, setting
from jbrnn.tables.table import Table


class Files(NamedTuple):
    """A table of inputs or genotypes, any table of its targets, and how they are written."""

    inputs: pathlib.Path
    targets: pathlib.Path | None
    dialect: Dialect

    def as_for(self, encoder: Encoder) -> "Files":
        """Returns them with the marks for gaps and the code page that a model's files had."""
        dialect = self.dialect.with_missing(encoder.missing).with_code_page(encoder.code_page)
        return self._replace(dialect=dialect)

    def source(
        self, expected: Sequence[str], labels: Mapping[str, Sequence[str]]
    ) -> Table | Genotypes:
        """Reads the first file, in which a model's `labels` stay text."""

        def read(dialect: Dialect) -> Table | Genotypes:
            return reading.source(self.inputs, dialect, expected)

        return reading.keeping_labels(read, self.dialect, labels)

    def records(
        self,
        expected: Sequence[str],
        labels: Mapping[str, Sequence[str]],
        beside: Table,
        traits: Sequence[str] | None,
    ) -> Table | None:
        """Reads any second file. Beside genotypes, one that is laid out as PLINK's has its marks.

        `traits` are the columns that may be of cases and controls: any if it is empty.
        """
        path = self.targets
        if path is None:
            return None

        def read(dialect: Dialect) -> Table:
            return reading.table(path, dialect, expected)

        dialect = self.dialect.with_code_page(beside.code_page)
        table = reading.keeping_labels(read, dialect, labels)
        if table.alleles and not beside.alleles and not {*(traits or ())} <= {*table.names}:
            raise ValueError(f"{path} holds genotypes, which come before the table of records.")
        if not beside.alleles:
            return table
        if np.any(table.values == -9):
            if table.named and "IID" not in table.names:
                note(f"{path}: -9 is taken as a number. For a gap, {setting('missing', '-9')}.")
            else:
                note(f"{path}: -9 is taken as a gap, as in PLINK.")
                table = reading.keeping_labels(read, dialect.with_missing(["-9"]), labels)
        if traits is None:
            return table
        named = [name for name in traits if name in table.positions]
        return plink.with_unknown_cases(table, named or table.names[2:])


def labels_of(encoder: Encoder, wanted: Targets | None) -> dict[str, Sequence[str]]:
    """Returns the categories, the levels and the classes that a model knows, by column."""
    classes = {wanted.names[0]: wanted.classes} if wanted and wanted.classes else {}
    return {**encoder.labels, **classes}


def read(
    files: Files,
    roles: Roles,
    breeding: Breeding,
    recipe: Recipe,
    earlier: TableModel | None = None,
) -> Dataset:
    """Reads the rows to fit on, afresh or for an `earlier` model to go on from."""
    request = Request(
        roles, breeding, markers.terms_of(recipe, roles, breeding), not recipe.is_default
    )
    if earlier:
        files = files.as_for(earlier.encoder)
        request = _as_before(request, earlier)
    are_classes = isinstance(recipe.likelihood, str) or recipe.order is not None
    table, (records, roles, animals, herd) = _tables(files, request, earlier, are_classes)
    if earlier and not roles.weights:
        roles = dataclasses.replace(roles, weights=_earlier_weights(earlier, table, records))
    names = _target_names(records, roles, earlier, own_file=records.table is not table)
    likelihood: Likelihood | None
    if earlier:
        wanted = earlier.targets
        likelihood = _earlier_likelihood(earlier)
    else:
        wanted, likelihood = _targets(records, names, recipe)
    y = wanted.read(records, names)
    weights = columns.row_weights(table, records, roles.weights, ~np.isnan(y).all(axis=1))
    is_fitted = ~np.isnan(y) & (weights > 0)[:, None]
    rows = np.flatnonzero(is_fitted.any(axis=1))
    if len(rows) < 2:
        raise ValueError(f"A fit needs 2 rows with a target, and {table.path} has {len(rows)}.")
    for name, count in zip(names, is_fitted.sum(axis=0), strict=True):
        if count < 2:
            raise ValueError(f"{records.table.path}: {name!r} has fewer than 2 values.")
    if animals and not earlier:
        permanent = herds.permanent_effect(table, rows, roles)
        roles = dataclasses.replace(roles, random=[*roles.random, *permanent])
    noise = columns.known_noise(table, records, roles.noise, is_fitted)
    if isinstance(likelihood, Counts):
        _check_counts(table, records, names, y, roles.exposure, rows)

    if earlier:
        encoder = dataclasses.replace(earlier.encoder, targets=wanted.names)
        encoder = encoder.with_impute(roles.impute)
    else:
        encoder = _new_encoder(table, records, roles, names, has_terms=bool(animals))
        encoder = dataset.with_targets(encoder, wanted, y[rows])
    levels = {
        name: learning.levels(table, name, rows, encoder.levels.get(name, ()))
        for name in roles.random
    }
    encoder = dataclasses.replace(
        encoder, weights=roles.weights, noise=roles.noise, levels=levels, animals=animals
    )
    has_matrices = bool(herd and herd.matrices and not are_operators(herd.matrices))
    if earlier:
        encoder = _with_more_absorbed_levels(encoder, table, rows)
    elif (
        encoder.is_mixed
        and not (encoder.free or has_matrices)
        and recipe.inducing in ("auto", False)
    ):
        encoder = learning.with_absorbed_effect(encoder, table, rows)
    if wanted.classes is None:
        if recipe.likelihood is None and len(np.unique(y[rows])) == 2:
            remedy = setting("likelihood", "classes")
            note(f"The target has two values. {remedy} gives probabilities.")
        targets.note_marks(records.table, names, y)
    return Dataset(table, encoder, y, weights, likelihood, noise, records, herd)


def _with_more_absorbed_levels(encoder: Encoder, table: Table, rows: np.ndarray) -> Encoder:
    """Returns a model's encoder with the new levels of any absorbed effect, a gap among them."""
    absorbed = {
        name: list(dict.fromkeys([*known, *sorted(set(table.labels(name)[rows].tolist()))]))
        for name, known in encoder.absorbed.items()
    }
    return dataclasses.replace(encoder, absorbed=absorbed)


def _as_before(request: Request, earlier: TableModel) -> Request:
    """Returns the request with the model's own terms and roles. It needs their files again."""
    encoder = earlier.encoder
    by_term = matrices_of(earlier.model)
    genetic = [*by_term, *[PEDIGREE] * has_pedigree(by_term)]
    paths = {PEDIGREE: request.breeding.pedigree, RELATIONSHIP: request.breeding.relationship}
    for term, path in paths.items():
        if (term in genetic) != bool(path):
            problem = "needs its" if term in genetic else "has no"
            raise ValueError(f"{setting('resume')}: the model {problem} {setting(term)}.")
    roles = dataclasses.replace(
        request.roles,
        targets=request.roles.targets or (encoder.targets if genetic else ()),
        fixed=[*encoder.fixed, *encoder.absorbed],
        random=list(encoder.levels),
        exposure=encoder.exposure,
        noise=request.roles.noise or list(encoder.noise),
    )
    terms = tuple(name for name in genetic if name in markers.TERMS.values()) or None
    return Request(roles, request.breeding, terms, is_chosen=bool(terms or encoder.free))


def _tables(
    files: Files, request: Request, earlier: TableModel | None, are_classes: bool
) -> tuple[Table, Joined]:
    """Returns the table of inputs and that of targets: as they are, or joined for a mixed model."""
    given = request.roles
    expected = list(given.used)
    labels = {}
    if earlier:
        expected += (earlier.herd.source if earlier.herd else earlier.encoder).header
        expected += filter(None, [earlier.encoder.weights])
        labels = labels_of(earlier.encoder, earlier.targets)
    source = files.source(expected, labels)
    is_ordinary = earlier is not None and not earlier.herd
    if earlier and is_ordinary:
        source = alignment.aligned(as_table(source), earlier.encoder)
    first = as_table(source, rows=1)
    other = files.records(expected, labels, first, None if are_classes else given.targets)
    request = request._replace(roles=given.by_name(first, other))
    if not is_ordinary:
        source, request = _with_genotypes(source, request, has_records=other is not None)
    roles = request.roles
    has_effects = other and (roles.fixed or roles.random)
    if isinstance(source, Table) and not (request.breeding.has_relatives or has_effects):
        besides = [*roles.targets, *roles.auxiliary]
        return source, Joined(matching.match(source, other, roles.identifiers, besides), roles)
    dialect = files.dialect.with_code_page((other or first).code_page)
    joined = herds.join(source, other, request, dialect, first)
    table = joined.records.table
    if earlier:
        table = alignment.aligned(table, earlier.encoder)
    return table, joined._replace(records=joined.records._replace(table=table))


def _with_genotypes(
    source: Table | Genotypes, request: Request, *, has_records: bool
) -> tuple[Table | Genotypes, Request]:
    """Returns genotypes if their markers are to be terms, and else a table, after any filters."""
    roles, breeding, terms, is_chosen = request
    if isinstance(source, Genotypes):
        genotypes = markers.filtered(source, roles, breeding)
        is_a_column = roles.used.intersection(genotypes.names)  # Such as a fixed effect.
        if terms is None or is_a_column:
            return genotypes.table(), request._replace(terms=None)
        return genotypes, request
    whole = markers.in_table(
        source, roles, breeding, terms, is_chosen=is_chosen, has_records=has_records
    )
    if whole is None:
        if breeding.filters_markers:
            filters = f"{setting('maf')} and {setting('call_rate')}"
            raise ValueError(f"{filters} are for genotypes, and {source.path} has none.")
        return source, request
    genotypes = markers.filtered(whole, roles, breeding)
    if terms is not None and (has_records or roles.targets):
        return genotypes, request
    dropped = [*roles.dropped, *set(whole.names).difference(genotypes.names)]
    return source, request._replace(roles=dataclasses.replace(roles, dropped=dropped))


def _earlier_weights(earlier: TableModel, table: Table, records: Match) -> str | None:
    name = earlier.encoder.weights
    if name and name not in (*table.names, *records.table.names):
        lacks = f"{table.path} lacks the model's {setting('weights')}, {name!r}"
        note(f"{lacks}, so each row counts once.")
        return None
    return name


def _earlier_likelihood(earlier: TableModel) -> Likelihood:
    likelihood = earlier.model.likelihood
    if isinstance(likelihood, Classes):
        return likelihood.replace(labels=earlier.model.classes)
    return likelihood


def _target_names(
    records: Match, roles: Roles, earlier: TableModel | None, *, own_file: bool
) -> list[str]:
    """Returns the targets' columns, and refuses one that has two roles."""
    given = roles.targets
    before = earlier.targets.names if earlier else ()
    if not given and set(before) <= set(records.table.names):
        given = before
    names = targets.choose(records, given, own_file=own_file, besides=roles.auxiliary)
    if earlier and len(names) != len(before):
        raise ValueError(f"The model has {len(before)} targets, not {len(names)}.")
    effects = {*roles.fixed, *roles.random}
    twice = effects.intersection(names) | set(roles.fixed).intersection(roles.random)
    if twice:
        choices = f"{setting('target')}, {setting('fixed')} and {setting('random')}"
        raise ValueError(f"{min(twice)!r} can be only one of {choices}.")
    twice = {*names, *effects}.intersection([roles.exposure, *roles.noise])
    if twice:
        choices = f"{setting('exposure')} or {setting('noise')}"
        raise ValueError(f"{min(twice)!r} has another role than {choices}.")
    if roles.noise and len(roles.noise) != len(names):
        raise ValueError(f"{setting('noise')} needs a column for each of the {len(names)} targets.")
    return names


def _targets(
    records: Match, names: Sequence[str], recipe: Recipe
) -> tuple[Targets, Likelihood | None]:
    """Text is classes and numbers are numbers, unless the recipe says otherwise."""
    kind = recipe.likelihood
    if recipe.order is not None and kind not in (None, "ordinal"):
        raise ValueError(f"{setting('order')} is for ordered classes. Leave out the likelihood.")
    is_ordered = kind == "ordinal" or recipe.order is not None
    is_text = kind is None and targets.are_text(records.table, names)
    if not (isinstance(kind, str) or is_ordered or is_text):
        return Targets.of_numbers(records.table, names), kind
    classes = Targets.of_classes(records, names, recipe.order, ordered=is_ordered)
    return classes, dataset.for_classes(classes.labels, ordered=is_ordered)


def _new_encoder(
    table: Table, records: Match, roles: Roles, names: Sequence[str], *, has_terms: bool
) -> Encoder:
    """A column of the targets' own table does not keep an input of the same name out."""
    others = [*roles.random]
    if records.table is table:
        others += [*names, *roles.auxiliary]
    else:
        others += [name for name in roles.auxiliary if name not in records.table.positions]
    encoder = columns.inputs_of(table, roles, others)
    if not (has_terms or roles.random):
        learning.require_inputs(encoder, table)
    return encoder


def _check_counts(
    table: Table,
    records: Match,
    names: Sequence[str],
    y: np.ndarray,
    exposure: str | None,
    rows: np.ndarray,
) -> None:
    for row, j in np.argwhere(y[rows] < 0)[:1]:
        place = records.table.place(records.rows[rows[row]], names[j])
        remedy = f"For a gap, see {setting('missing')}."
        raise ValueError(f"{place}: a count cannot be negative. {remedy}")
    if exposure is None:
        return
    if exposure not in table.positions:
        raise ValueError(
            f"{setting('exposure')}: {exposure!r} must be beside the inputs, in {table.path}."
        )
    unit = meaning.of(table, exposure).unit
    is_positive = meaning.finite_numbers(table, exposure, unit)[rows] > 0
    if not is_positive.all():
        place = table.place(rows[is_positive.argmin()], exposure)
        raise ValueError(f"{place}: a row with a count needs a positive exposure.")
