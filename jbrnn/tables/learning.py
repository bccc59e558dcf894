"""Learns an encoder: what each column is from the whole table, and the rest from training rows."""

import collections
import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from jbrnn.networks import fixed as effects
from jbrnn.tables import calendar, dates, identifiers, meaning
from jbrnn.tables.encoder import Encoder, Impute
from jbrnn.tables.messages import listed, note
from jbrnn.tables.table import Table, note_look_alikes

MOST_CATEGORIES = 5000

_COMMON_SHARE, _COMMON_ROWS = 0.05, 5  # With fewer gaps, an indicator has too little to learn from.


def kinds(
    table: Table,
    *,
    named: Sequence[str] = (),
    others: Collection[str] = (),
    categorical: Collection[str] = (),
    fixed: Sequence[str] = (),
    has_terms: bool = False,
    impute: Impute,
    find_identifiers: bool = True,
) -> Encoder:
    """Takes every column as an input that is neither an identifier nor among the others.

    `named` are identifiers for certain. The encoder has no categories and no means yet. A model
    that `has_terms` besides needs no input.
    """
    found = identifiers.find(table, [*others, *categorical, *fixed]) if find_identifiers else []
    times = {name for name in found if table.is_text(name) and dates.found_in(table, name)}
    alleles = dict(zip(table.names, table.alleles or (), strict=False))
    left_out = {*named, *set(found) - times, *others, *(a for a in alleles if not alleles[a])}
    inputs = [name for name in table.names if name not in left_out or name in fixed]
    if not inputs and not has_terms:
        raise ValueError(
            f"{table.path} has no column left for the inputs, among {listed(table.names)}."
            + table.advice(" If that is not how it should be read, see --sep.")
        )
    encoder = Encoder(table.names, table.named, inputs, list(dict.fromkeys([*named, *found])))
    encoder = dataclasses.replace(encoder, missing=table.missing, fixed=fixed)
    if table.alleles:
        if any(alleles[name] for name in categorical):
            raise ValueError("--categorical does not apply to markers.")
        encoder = dataclasses.replace(encoder, alleles=[alleles[name] for name in inputs])
        inputs, impute = [name for name in inputs if not alleles[name]], bool(impute)
    identifiers.note_a_count(table, inputs)
    asked = meaning.Meaning(is_category=True)
    meant = {name: asked if name in categorical else meaning.of(table, name) for name in inputs}
    for name in inputs[:50]:
        if not any(meant[name]) and (code := meaning.code_in(table, name)):
            remedy = table.advice("name it in --categorical", "convert it to a category")
            note(f"{table.path}: {name!r} has {code}, and is read as numbers. For codes, {remedy}.")
    return dataclasses.replace(
        encoder,
        impute=impute,
        categories={name: () for name, one in meant.items() if one.is_category},
        dates={name: dates.order_of(table, name) for name, one in meant.items() if one.is_date},
        units={name: one.unit for name, one in meant.items() if one.unit},
        booleans=[name for name, one in meant.items() if one.is_boolean],
    )


def learn(
    encoder: Encoder, table: Table, rows: np.ndarray, weights: np.ndarray, *, plain: bool = False
) -> tuple[Encoder, np.ndarray]:
    """From what `kinds` gave to the whole encoder, with the features of its training rows.

    A `plain` one, as for clusters, has no features besides the columns' own.
    """
    encoder = from_rows(encoder, table, rows, weights, indicate=not plain, cycles=not plain)
    raw = encoder.raw(table, rows)
    review(encoder, table, rows)
    encoder = encoder.with_means(raw, weights)
    if not plain:
        encoder = encoder.with_spreads(raw)
    require_estimable(encoder, table, x := encoder.finished(raw))
    return encoder, x


def from_rows(
    encoder: Encoder,
    table: Table,
    rows: np.ndarray,
    weights: np.ndarray,
    *,
    indicate: bool = True,
    cycles: bool = True,
) -> Encoder:
    """Adds the categories, the dates' `cycles`, and the features that `indicate` common gaps.

    `weights` are those of the rows. Their scale plays no part.
    """
    weights = weights / weights[weights > 0].min()
    categories = {name: _categories(table, name, rows, weights) for name in encoder.categories}
    encoder = dataclasses.replace(
        encoder,
        categories=categories,
        cycles=_cycles(encoder, table, rows) if cycles else {},
        indicators=(),
        averages=bool(categories),
    )
    if encoder.impute != "auto":
        return encoder
    missing, total = encoder.gaps(table, rows), weights.sum()
    holed = np.flatnonzero(missing.any(axis=0)).tolist()
    empty = [encoder.inputs[j] for j in holed if missing[weights > 0, j].all()]
    least = max(_COMMON_SHARE * total, _COMMON_ROWS)
    common = [encoder.inputs[j] for j in holed if least <= weights @ missing[:, j]]
    common = [name for name in common if name not in empty and name not in encoder.fixed]
    return dataclasses.replace(
        encoder,
        categories={name: own for name, own in categories.items() if name not in empty},
        ignored=[*encoder.ignored, *empty],
        # On a table as wide as genotypes are, they would double the features and add only noise.
        indicators=common if indicate and len(encoder.inputs) < total else (),
    )


def review(encoder: Encoder, table: Table, rows: np.ndarray) -> None:
    """Notes what the encoder does not learn from these training rows."""
    if not encoder.sources:
        raise ValueError(f"{table.path}: no two rows share a text in {listed(encoder.inputs)}.")
    for name, known in encoder.categories.items():
        note_look_alikes(table, name, known)
        if (count := len(set(table.labels(name)[rows]) - {""})) > len(known):
            note(
                f"{table.path}: column {name!r} has {count:,} different texts. {len(known):,} of "
                "them are common enough to be categories, and the others count as unknown."
            )
    if empty := [name for name in encoder.ignored if name not in encoder.identifiers]:
        note(f"{table.path}: left out {listed(empty)}, where no training row has a value.")
    encoder.note_gaps(table, rows)


def union(encoders: Sequence[Encoder]) -> Encoder:
    """One with the features of all, so that the folds of a cross-validation share one shape."""
    first = encoders[0]
    names = [name for name in first.inputs if any(name in one.categories for one in encoders)]
    categories = {
        name: sorted({label for one in encoders for label in one.categories.get(name, ())})
        for name in names
    }
    indicated = {name for one in encoders for name in one.indicators}
    indicators = [name for name in first.inputs if name in indicated]
    cycles = {
        name: list(dict.fromkeys(cycle for one in encoders for cycle in one.cycles.get(name, ())))
        for name in first.dates
        if any(name in one.cycles for one in encoders)
    }
    return dataclasses.replace(
        first, categories=categories, cycles=cycles, indicators=indicators, means=None
    )


def widened(x: np.ndarray, own: Encoder, wider: Encoder) -> np.ndarray:
    """With the wider encoder's features. Those that are new are 0, and so have no effect."""
    if own.sources == wider.sources:
        return x
    places = {source: j for j, source in enumerate(own.sources)}
    return np.pad(x, ((0, 0), (0, 1)))[:, [places.get(source, -1) for source in wider.sources]]


def levels(table: Table, name: str, rows: np.ndarray, known: Sequence[str]) -> list[str]:
    """Those of a random effect, after any that a model has already."""
    cells = table.labels(name)[rows].tolist()
    if len(found := sorted(set(cells) - {""})) < 2:
        raise ValueError(f"--random: {name!r} needs 2 levels or more among the rows with a target.")
    note_look_alikes(table, name, found)
    if gaps := cells.count(""):
        note(f"{table.path}: {gaps:,} rows have no {name!r}. Each counts as a level of its own.")
    return [*dict.fromkeys([*known, *found])]


def dependent(encoder: Encoder, x: np.ndarray) -> dict[int, list[int]]:
    """The features of fixed effects that follow from others in these rows, each with those."""
    own = np.array(fixed_features(encoder), int)
    return {own[j]: own[others].tolist() for j, others in effects.dependent(x[:, own]).items()}


def fixed_features(encoder: Encoder) -> list[int]:
    return [j for name in encoder.fixed for j in encoder.positions[name]]


def require_estimable(encoder: Encoder, table: Table, x: np.ndarray) -> None:
    """Checks the fixed effects among the training rows' features."""
    for j, others in dependent(encoder, x).items():
        name, feature = encoder.sources[j][0], encoder.features[j]
        rest = dict.fromkeys(encoder.sources[i][0] for i in others)
        raise ValueError(
            f"{table.path}: the fixed effects are confounded. {feature!r} follows from "
            f"{listed(rest)}. Leave {name!r} or another out of --fixed, or make it --random."
        )
    if (count := len(fixed_features(encoder))) and count + 2 > len(x):
        raise ValueError(f"{table.path}: {count:,} fixed effects are too many for {len(x):,} rows.")
    for name in set(encoder.fixed).intersection(encoder.numeric).difference(encoder.dates):
        values = np.unique(table.column(name)[~np.isnan(table.column(name))])
        if 2 < len(values) <= min(30, len(x) / 5) and not np.any(values % 1):
            note(
                f"--fixed: {name!r} has one slope. If its numbers name levels, add --categorical "
                f"{name}."
            )


def _cycles(encoder: Encoder, table: Table, rows: np.ndarray) -> dict[str, list[str]]:
    """Returns the cycles of each column of dates that has any. A fixed effect is one slope."""
    cycles = {
        name: calendar.cycles_in(dates.local_days(table, name, order)[rows])
        for name, order in encoder.dates.items()
        if name not in encoder.fixed and name not in encoder.ignored
    }
    return {name: each for name, each in cycles.items() if each}


def _categories(table: Table, name: str, rows: np.ndarray, weights: np.ndarray) -> list[str]:
    """Returns all of a column's categories, or of texts that hardly repeat those that do."""
    counts: dict[str, float] = collections.defaultdict(float)
    for cell, weight in zip(table.labels(name)[rows].tolist(), weights.tolist(), strict=True):
        if cell and weight:
            counts[cell] += weight
    labels = sorted(counts)
    if len(labels) > max(20, 0.75 * max(weights.sum(), len(weights))):
        labels = [label for label in labels if counts[label] > 1]
    if len(labels) > MOST_CATEGORIES:
        remedy = table.advice("leave it out with --drop", "leave it out")
        raise ValueError(
            f"{table.path}: column {name!r} has {len(labels):,} categories, and at most "
            f"{MOST_CATEGORIES:,} can each get an effect. Merge the rare ones, or {remedy}."
        )
    return labels
