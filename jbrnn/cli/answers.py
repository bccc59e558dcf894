"""The columns that are written for a model's predictions, its animals and its effects."""

import pathlib
from collections.abc import Mapping

import numpy as np

from jbrnn.cli import writing
from jbrnn.cli.flags import Ranks
from jbrnn.pipeline import breeding_values
from jbrnn.pipeline.breeding_values import Effects
from jbrnn.pipeline.new_animals import NewAnimals
from jbrnn.pipeline.predictions import Predictions
from jbrnn.pipeline.table_model import TableModel
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.encoding.targets import Targets
from jbrnn.tables.messages import listed, note


def of_rows(predictions: Predictions, targets: Targets) -> dict[str, np.ndarray]:
    """Returns the predictions' columns. If any row lies outside, a last one marks it."""
    fields = {name: getattr(predictions, name) for name in ("predicted", "sd", "lower", "upper")}
    if not np.isnan(predictions.observed).all():
        fields = {"observed": predictions.observed} | fields
    fields = {name: values for name, values in fields.items() if values is not None}
    if targets.classes is None or predictions.probs is None:
        columns = writing.by_target(fields, targets.names)
    else:
        labels = np.array([*targets.classes, ""], object)
        columns = {
            name: labels[np.nan_to_num(codes[:, 0], nan=-1).astype(int)]
            for name, codes in fields.items()
        }
        probabilities = zip(targets.classes, predictions.probs.T, strict=True)
        columns |= {f"p_{label}": column for label, column in probabilities}
    is_outside = predictions.outside
    if is_outside is not None and is_outside.any():
        note(
            f"{is_outside.sum():,} of {len(is_outside):,} rows lie outside the training rows' "
            "range, where the model promises little. Written predictions mark them as outside."
        )
        columns["outside"] = is_outside.astype(int)
    return columns


def of_animals(fitted: TableModel, animals: NewAnimals, ranks: Ranks) -> dict[str, np.ndarray]:
    """Returns columns with a row for each of these animals, or none."""
    columns = breeding_values.of_animals(fitted, animals.numbers, lowest_first=ranks.lowest_first)
    return writing.by_target(columns, fitted.targets.names)


def by_row(
    of_animals: Mapping[str, np.ndarray], animals: NewAnimals, x: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns each animal's values for the rows whose last feature is its number."""
    if not of_animals:
        return {}
    order = np.argsort(animals.numbers)
    positions = order[np.searchsorted(animals.numbers[order], x[:, -1].astype(int))]
    return {name: values[positions] for name, values in of_animals.items()}


def ranked_term(ranks: Ranks, encoder: Encoder) -> str | None:
    """Returns the random effect to rank, or None for the animals."""
    if not encoder.is_mixed:
        raise ValueError(
            "--ranking needs genetic terms or a random effect: genotypes without --neurons, "
            "--pedigree, --relationship, --random or --formula."
        )
    if ranks.ranking_of is None:
        return None if encoder.animals else next(iter(encoder.levels))
    if ranks.ranking_of not in encoder.levels:
        raise ValueError(
            f"--ranking-of: {ranks.ranking_of!r} is not among the random effects, which are "
            f"{listed(encoder.levels) or 'only the animals'}."
        )
    return ranks.ranking_of


def write_ranking(
    ranks: Ranks, fitted: TableModel, animals: NewAnimals, columns: Mapping[str, np.ndarray]
) -> None:
    """Writes these columns of some animals, or a random effect's levels. The best comes first."""
    assert ranks.ranking is not None
    encoder = fitted.encoder
    title = ranked_term(ranks, encoder)
    names = animals.names
    if title is not None:
        names, values = breeding_values.of_random_term(
            fitted, title, lowest_first=ranks.lowest_first
        )
        columns = writing.by_target(values, fitted.targets.names)
    elif not columns:
        raise ValueError("--ranking: classes without an order have no best. See --order.")
    order = np.argsort(next(values for name, values in columns.items() if name.endswith("rank")))
    ranked = {name: values[order] for name, values in columns.items()}
    writing.table(
        ranks.ranking, {title or _animals(encoder): np.array(names, object)[order]}, ranked
    )


def write_values(path: pathlib.Path, fitted: TableModel, ranks: Ranks) -> None:
    """Writes the animals' breeding values, and then every level of every random effect."""
    encoder = fitted.encoder
    parts = []
    for column in [*[None] * bool(encoder.animals), *encoder.levels]:
        levels, values = breeding_values.of_random_term(
            fitted, column, lowest_first=ranks.lowest_first
        )
        term = np.full(len(levels), column or "breeding value", object)
        names = {"term": term, "level": np.array(levels, object)}
        parts.append(names | writing.by_target(values, fitted.targets.names))
    writing.table(path, {name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


def _animals(encoder: Encoder) -> str:
    return encoder.identifiers[-1] if encoder.identifiers else "row"


def write_effects(path: pathlib.Path, effects: Effects, targets: Targets) -> None:
    """Classes in no order have an effect each."""
    if targets.classes and effects.mean.shape[1] > 1:
        traits = targets.classes
    else:
        traits = targets.names
    columns = {"effect": effects.mean, "sd": effects.std}
    if effects.z is not None and effects.p is not None:
        columns |= {"z": effects.z, "p": effects.p}
    writing.table(path, effects.names, writing.by_target(columns, traits))
