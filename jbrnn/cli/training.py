"""From files and flags to rows to fit on."""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jbrnn.cli import columns, herds
from jbrnn.cli.columns import Wanted
from jbrnn.cli.flags import Fitting
from jbrnn.cli.herds import Herd
from jbrnn.cli.roles import beside_or_own, encoder_of, holder, row_weights
from jbrnn.cli.saved import Saved
from jbrnn.likelihoods import Likelihood
from jbrnn.likelihoods.counts import Counts
from jbrnn.tables import alignment, learning, matching, meaning, plink, reading, targets
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.encoder import Encoder
from jbrnn.tables.genotypes import Genotypes, as_table
from jbrnn.tables.matching import Match
from jbrnn.tables.messages import note
from jbrnn.tables.table import Table
from jbrnn.tables.targets import Targets


class Training(NamedTuple):
    table: Table
    found: Match
    encoder: Encoder  # Unless a model is continued, it has learned nothing from the rows yet.
    targets: Targets
    likelihood: Likelihood | None  # None where a model is continued.
    y: np.ndarray  # For every row of the table, like the weights.
    weights: np.ndarray
    rows: np.ndarray  # Those to fit on.
    herd: Herd | None
    noise: np.ndarray | None  # Like y.


class _Tables(NamedTuple):
    table: Table
    found: Match
    wanted: Wanted
    animals: Sequence[str] = ()
    herd: Herd | None = None


def read(args: Fitting, *, besides: Sequence[str] = (), earlier: Saved | None = None) -> Training:
    """`besides` is more columns that are no inputs, and `earlier` a model to go on from."""
    roles, mixed, settings = args.roles, args.mixed, args.settings
    counts = roles.weights or (earlier.encoder.weights if earlier else None)
    if earlier:
        known = roles.noise or list(earlier.encoder.noise)
        roles = dataclasses.replace(roles, exposure=earlier.encoder.exposure, noise=known)
    special = [*besides, *filter(None, [counts, roles.exposure]), *(roles.noise or ())]
    asked = Wanted(
        roles,
        mixed,
        args.target or (),
        special,
        columns.marker_terms(settings, mixed),
        settings.terms != "auto" or bool(settings.kernel),
    )
    asked = columns.as_before(asked, earlier.model, earlier.encoder) if earlier else asked
    is_ordered = settings.likelihood in ("ordinal", "classes") or settings.order is not None
    table, found, asked, animals, herd = _tables(
        args.data, args.targets, args.reading.dialect, asked, earlier, is_ordered
    )
    before, apart = earlier and earlier.targets, found.table is not table
    named, (fixed, random) = asked.targets, (asked.mixed.fixed or [], asked.mixed.random or [])
    if before and not named and set(before.names) <= set(found.table.names):
        named = before.names
    names = targets.choose(found, named, own_file=apart, besides=asked.special)
    if before and len(names) != len(before.names):
        raise ValueError(f"The model has {len(before.names)} targets, not {len(names)}.")
    if twice := ({*names} & {*fixed, *random}) | ({*fixed} & {*random}):
        raise ValueError(f"{min(twice)!r} can be only one of --target, --fixed and --random.")
    wanted, likelihood = (
        (before, None)
        if before
        else targets.learn(found, names, settings.likelihood, settings.order, settings.nu)
    )
    y = wanted.read(found, names)
    known = ~np.isnan(y).all(axis=1)
    if counts and not roles.weights and counts not in (*table.names, *found.table.names):
        note(f"{table.path} lacks the model's --weights, {counts!r}, so each row counts once.")
        counts = None
    counts = asked.roles.weights or counts
    counts = counts and holder(table, found, counts).find(counts, "--weights")
    weights = row_weights(table, found, counts, known)
    if len(rows := np.flatnonzero(known & (weights > 0))) < 2:
        raise ValueError(f"A fit needs 2 rows with a target, and {table.path} has {len(rows)}.")
    if (few := np.sum(~np.isnan(y[rows]), axis=0) < 2).any():
        raise ValueError(f"{found.table.path}: {names[few.argmax()]!r} has fewer than 2 values.")
    if animals and not earlier:
        random = [*random, *herds.permanent_effect(table, rows, asked)]
    exposure, variances = asked.roles.exposure, asked.roles.noise or []
    if twice := {*names, *fixed, *random}.intersection([exposure, *variances]):
        raise ValueError(f"{min(twice)!r} has another role than --exposure or --noise.")
    if variances and len(variances) != len(names):
        raise ValueError(f"--noise needs a column for each of the {len(names)} targets.")
    noise = known_noise(table, found, variances, ~np.isnan(y) & (weights > 0)[:, None])
    if isinstance(earlier.model._likelihood if earlier else likelihood, Counts):
        _check_counts(table, found, names, y, exposure, rows)
    if earlier:
        encoder = earlier.encoder.with_impute(roles.impute)
    else:
        own = [
            table.find(name, "") for name in asked.special if holder(table, found, name) is table
        ]
        own += [*random, *(() if apart else names)]
        encoder = encoder_of(
            table,
            asked.roles,
            own,
            found.table if apart else None,
            [*fixed, *filter(None, [exposure])],
            bool(random or animals),
        )
        encoder = dataclasses.replace(
            encoder,
            targets=names,
            units={**encoder.units, **wanted.units},
            fixed=fixed,
            exposure=exposure,
        )
    levels = {
        name: learning.levels(table, name, rows, encoder.levels.get(name, ())) for name in random
    }
    encoder = dataclasses.replace(
        encoder, weights=counts, noise=variances, levels=levels, animals=animals
    )
    if wanted.classes is None and settings.likelihood == "auto" and len(np.unique(y[rows])) == 2:
        note("The target has two values. --likelihood classes gives probabilities.")
    if wanted.classes is None:
        targets.note_marks(found.table, names, y)
    return Training(table, found, encoder, wanted, likelihood, y, weights, rows, herd, noise)


def _tables(
    data: pathlib.Path,
    own_file: pathlib.Path | None,
    dialect: Dialect,
    asked: Wanted,
    earlier: Saved | None,
    is_ordered: bool,
) -> _Tables:
    """The table of inputs and that of targets: as they are, or joined for a mixed model."""
    layout = earlier and (earlier.herd.source if earlier.herd else earlier.encoder)
    expected = [*asked.used, *(layout.header if layout else ())]
    dialect = dialect.with_missing(earlier.encoder.missing) if earlier else dialect
    source = reading.source(data, dialect, expected)
    if earlier and not earlier.herd:
        source = alignment.aligned(as_table(source), earlier.encoder)
    header = as_table(source, rows=1)
    other = read_targets(own_file, dialect, expected, header, None if is_ordered else asked.targets)
    flags, asked = asked, columns.by_name(asked, header, other)
    found = None if earlier and not earlier.herd else columns.as_genotypes(source, asked)
    if found:
        found, asked = columns.filtered(found, asked, is_file=found is source)
    elif asked.mixed.maf or asked.mixed.call_rate:
        raise ValueError(f"--maf and --call-rate are for genotypes, and {header.path} has none.")
    are_terms = found and asked.terms is not None and (other or asked.targets or found is source)
    if isinstance(source, Genotypes) and not are_terms:
        assert found is not None
        source = found.table()
    if are_terms or asked.mixed.has_relatives or (other and asked.mixed.has_effects):
        joined = herds.join(found if found and are_terms else source, other, asked, dialect, header)
        table = alignment.aligned(joined.table, earlier.encoder) if earlier else joined.table
        return _Tables(table, Match(table, np.arange(len(table)), (), joined.how), *joined[1:4])
    assert isinstance(source, Table)
    match = matching.match(source, other, flags.roles.id or (), [*flags.targets, *flags.special])
    return _Tables(source, match, asked)


def read_targets(
    path: pathlib.Path | None,
    dialect: Dialect,
    expected: Sequence[str],
    beside: Table,
    traits: Sequence[str] | None,
) -> Table | None:
    """Beside genotypes, a table that is laid out as PLINK's are has PLINK's marks for gaps.

    `traits` may be of cases and controls. If they are not named, any column may be.
    """
    if path is None:
        return None
    table = reading.table(path, dialect, expected)
    if table.alleles and not beside.alleles and not {*(traits or ())} <= {*table.names}:
        raise ValueError(f"{path} holds genotypes, which come before the table of records.")
    if not beside.alleles:
        return table
    if (table.values == -9).any() and table.named and "IID" not in table.names:
        note(f"{path}: -9 is taken as a number. For a gap, --missing=-9.")
    elif (table.values == -9).any():
        note(f"{path}: -9 is taken as a gap, as in PLINK.")
        table = reading.table(path, dialect.with_missing(["-9"]), expected)
    if traits is None:
        return table
    named = [name for name in traits if name in table.positions]
    return plink.with_unknown_cases(table, named or table.names[2:])


def known_noise(
    table: Table, found: Match, names: Sequence[str], needed: np.ndarray
) -> np.ndarray | None:
    """(n, targets), with NaN where a variance is neither given nor needed."""
    each = []
    for name, wanted in zip(names, needed.T, strict=False):
        source = beside_or_own(table, found, name)
        each.append(values := source.spread(meaning.finite_numbers(source.table, name)))
        if (bad := (values < 0) | (np.isnan(values) & wanted)).any():
            place = source.table.place(source.rows[bad.argmax()], name)
            raise ValueError(f"{place}: a known variance cannot be negative or missing.")
    return np.column_stack(each) if each else None


def _check_counts(
    table: Table,
    found: Match,
    names: Sequence[str],
    y: np.ndarray,
    exposure: str | None,
    rows: np.ndarray,
) -> None:
    for row, j in np.argwhere(y[rows] < 0)[:1]:
        place = found.table.place(found.rows[rows[row]], names[j])
        raise ValueError(f"{place}: a count cannot be negative. For a gap, see --missing.")
    if exposure is None:
        return
    if exposure not in table.positions:
        raise ValueError(f"--exposure: {exposure!r} must be beside the inputs, in {table.path}.")
    unit = meaning.of(table, exposure).unit
    if (bad := ~(meaning.finite_numbers(table, exposure, unit)[rows] > 0)).any():
        place = table.place(rows[bad.argmax()], exposure)
        raise ValueError(f"{place}: a row with a count needs a positive exposure.")
