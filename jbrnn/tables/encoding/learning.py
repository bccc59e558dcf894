"""Learns an encoder: what each column is from the whole table, and the rest from training rows."""

import collections
import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from jbrnn.tables import dates, identifiers, meaning
from jbrnn.tables.encoding import calendar
from jbrnn.tables.encoding.encoder import Encoder, Impute
from jbrnn.tables.messages import listed, note, setting
from jbrnn.tables.table import Table, note_look_alikes

MOST_CATEGORIES = 5000
MOST_INDICATORS = 2000  # Of one input, in a model that can take codes.

_MOST_FIXED_INDICATORS = 100

# With fewer gaps than this share of the rows or this many, an indicator has too little to go on.
_COMMON_SHARE = 0.05
_COMMON_ROWS = 5


def kinds(
    table: Table,
    *,
    named: Sequence[str] = (),
    others: Collection[str] = (),
    categorical: Collection[str] = (),
    kept: Sequence[str] = (),
    impute: Impute,
    find_identifiers: bool = True,
) -> Encoder:
    """Returns an encoder that knows what each input is, but has no categories and no means yet.

    Args:
        table: All rows.
        named: The columns that are identifiers for certain.
        others: The other columns that are no inputs.
        categorical: Those that hold categories, whatever their cells look like.
        kept: Those that are inputs for certain.
        impute: As in the encoder.
        find_identifiers: Whether to look for more identifiers than those named.
    """
    naming = []
    if find_identifiers:
        naming = identifiers.find(table, [*others, *categorical, *kept])
    times = {name for name in naming if table.is_text(name) and dates.are_in(table, name)}
    alleles = dict(zip(table.names, table.alleles or (), strict=False))
    beside_markers = (name for name, pair in alleles.items() if not pair)
    left_out = {*named, *set(naming) - times, *others, *beside_markers}
    inputs = [name for name in table.names if name not in left_out or name in kept]
    encoder = Encoder(
        table.names,
        table.named,
        inputs,
        identifiers=list(dict.fromkeys([*named, *naming])),
        impute=impute,
        missing=table.missing,
        code_page=table.code_page,
    )
    if table.alleles:
        if any(alleles[name] for name in categorical):
            raise ValueError(f"{setting('categorical')} does not apply to markers.")
        pairs = [alleles[name] for name in inputs]
        encoder = dataclasses.replace(encoder, alleles=pairs, impute=bool(impute))
        inputs = [name for name in inputs if not alleles[name]]
    identifiers.note_a_count(table, inputs)
    meanings = {
        name: meaning.Meaning(is_category=True) if name in categorical else meaning.of(table, name)
        for name in inputs
    }
    _note_codes(table, [name for name in inputs[:50] if not any(meanings[name])])
    return dataclasses.replace(
        encoder,
        categories={name: () for name in inputs if meanings[name].is_category},
        dates={name: dates.order_of(table, name) for name in inputs if meanings[name].is_date},
        units={name: meanings[name].unit for name in inputs if meanings[name].unit},
        booleans=[name for name in inputs if meanings[name].is_boolean],
    )


def require_inputs(encoder: Encoder, table: Table) -> None:
    if not encoder.inputs:
        remedy = table.advice(f" If that is not how it should be read, see {setting('sep')}.")
        raise ValueError(
            f"{table.path} has no column left for the inputs, among {listed(table.names)}.{remedy}"
        )


def from_rows(
    encoder: Encoder,
    table: Table,
    rows: np.ndarray,
    weights: np.ndarray,
    *,
    indicate: bool,
    cycles: bool,
) -> Encoder:
    """Adds the categories, the dates' `cycles`, and the features that `indicate` common gaps.

    `weights` are those of the rows, and are positive. Their scale plays no part.
    """
    weights = weights / weights.min()
    categories = {name: _categories(table, name, rows, weights) for name in encoder.categories}
    encoder = dataclasses.replace(
        encoder,
        categories=categories,
        cycles=_cycles(encoder, table, rows) if cycles else {},
        averages=bool(categories),
    )
    if encoder.impute != "auto":
        return encoder
    is_empty = encoder.gaps(table, rows)
    positions = np.flatnonzero(is_empty.any(axis=0)).tolist()
    with_gaps = {encoder.inputs[j]: is_empty[:, j] for j in positions}
    empty = [name for name, column in with_gaps.items() if column.all()]
    least = max(_COMMON_SHARE * weights.sum(), _COMMON_ROWS)
    common = [name for name, column in with_gaps.items() if weights @ column >= least]
    # On a table as wide as genotypes are, indicators would double the features and add only noise.
    if not indicate or len(encoder.inputs) >= weights.sum():
        common = []
    return dataclasses.replace(
        encoder,
        categories={name: known for name, known in categories.items() if name not in empty},
        ignored=empty,
        indicators=[name for name in common if name not in empty and name not in encoder.fixed],
    )


def with_codes(encoder: Encoder, table: Table, rows: np.ndarray) -> Encoder:
    """Returns the encoder in which each input of very many categories is one feature of codes."""
    coded = {}
    for name in encoder.categories:
        if name not in encoder.fixed and len(table.distinct(name)[0]) > MOST_INDICATORS:
            labels = _common_labels(table, name, rows, np.ones(len(rows)))
            if len(labels) > MOST_INDICATORS:
                coded[name] = labels
    categories = {name: known for name, known in encoder.categories.items() if name not in coded}
    return dataclasses.replace(encoder, categories=categories, coded=coded)


def with_absorbed_effect(encoder: Encoder, table: Table, rows: np.ndarray) -> Encoder:
    """Returns the encoder in which the fixed effect of the most levels is codes, if it has many."""
    factors = [name for name in encoder.fixed if name in encoder.categories]
    by_name = {name: sorted(set(table.labels(name)[rows].tolist()) - {""}) for name in factors}
    name = max(by_name, key=lambda each: len(by_name[each]), default="")
    if len(by_name.get(name, ())) <= _MOST_FIXED_INDICATORS:
        return encoder
    note_look_alikes(table, name, by_name[name])
    gaps = int(table.gaps([name])[rows].sum())
    if gaps:
        note(f"{table.path}: {gaps:,} records have no {name!r}. They share a level of their own.")
    return dataclasses.replace(
        encoder,
        inputs=[each for each in encoder.inputs if each != name],
        fixed=[each for each in encoder.fixed if each != name],
        categories={each: known for each, known in encoder.categories.items() if each != name},
        absorbed={name: by_name[name]},
    )


def review(encoder: Encoder, table: Table, rows: np.ndarray) -> None:
    """Notes what the encoder does not learn from these training rows."""
    if not encoder.sources:
        raise ValueError(f"{table.path}: no two rows share a text in {listed(encoder.inputs)}.")
    for name, known in encoder.categories.items():
        note_look_alikes(table, name, known)
        count = len(set(table.labels(name)[rows]) - {""})
        if count > len(known):
            note(
                f"{table.path}: column {name!r} has {count:,} different texts. {len(known):,} of "
                "them are common enough to be categories, and the others count as unknown."
            )
    if encoder.ignored:
        empty = listed(encoder.ignored)
        note(f"{table.path}: left out {empty}, where no training row has a value.")
    encoder.note_gaps(table, rows)


def levels(table: Table, name: str, rows: np.ndarray, known: Sequence[str]) -> list[str]:
    """Returns those of a random effect, after any that a model has already."""
    cells = table.labels(name)[rows].tolist()
    present = sorted(set(cells) - {""})
    if len(present) < 2:
        raise ValueError(
            f"{setting('random')}: {name!r} needs 2 levels or more among the rows with a target."
        )
    note_look_alikes(table, name, present)
    gaps = cells.count("")
    if gaps:
        note(f"{table.path}: {gaps:,} rows have no {name!r}. Each counts as a level of its own.")
    return list(dict.fromkeys([*known, *present]))


def _note_codes(table: Table, numeric: Sequence[str]) -> None:
    remedy = table.advice(f"name it in {setting('categorical')}", "convert it to a category")
    for name in numeric:
        code = meaning.code_in(table, name)
        if code:
            note(f"{table.path}: {name!r} has {code}, and is read as numbers. For codes, {remedy}.")


def _cycles(encoder: Encoder, table: Table, rows: np.ndarray) -> dict[str, list[str]]:
    """Returns the cycles of each column of dates that has any. A fixed effect is one slope."""
    cycles = {
        name: calendar.cycles_in(dates.local_days(table, name, order)[rows])
        for name, order in encoder.dates.items()
        if name not in encoder.fixed
    }
    return {name: each for name, each in cycles.items() if each}


def _common_labels(table: Table, name: str, rows: np.ndarray, weights: np.ndarray) -> list[str]:
    """Returns all of a column's categories, or of texts that hardly repeat those that do."""
    counts: dict[str, float] = collections.defaultdict(float)
    for cell, weight in zip(table.labels(name)[rows].tolist(), weights.tolist(), strict=True):
        if cell:
            counts[cell] += weight
    labels = sorted(counts)
    if len(labels) > max(20, 0.75 * weights.sum()):
        labels = [label for label in labels if counts[label] > 1]
    return labels


def _categories(table: Table, name: str, rows: np.ndarray, weights: np.ndarray) -> list[str]:
    labels = _common_labels(table, name, rows, weights)
    if len(labels) > MOST_CATEGORIES:
        remedy = table.advice(f"leave it out with {setting('drop')}", "leave it out")
        raise ValueError(
            f"{table.path}: column {name!r} has {len(labels):,} categories, and at most "
            f"{MOST_CATEGORIES:,} can each get an effect in this model. Take the automatic one, "
            f"merge the rare ones, or {remedy}."
        )
    return labels
