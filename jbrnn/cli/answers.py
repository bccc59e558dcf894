"""The columns that are written for a model's predictions, its animals and its effects."""

import pathlib
from collections.abc import Mapping, Sequence

import numpy as np

from jbrnn.cli import writing
from jbrnn.pipeline import breeding_values
from jbrnn.pipeline.breeding_values import Effects
from jbrnn.pipeline.herds import Herd
from jbrnn.pipeline.predictions import Predictions
from jbrnn.pipeline.table_model import TableModel
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.encoding.targets import Targets
from jbrnn.tables.messages import note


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


def of_animals(fitted: TableModel, animals: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns columns with a row for each of the model's animals, or none."""
    return writing.by_target(breeding_values.of_animals(fitted, len(animals)), fitted.targets.names)


def by_row(of_animals: Mapping[str, np.ndarray], x: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each animal's values for the rows whose last feature is its number."""
    return {name: values[x[:, -1].astype(int)] for name, values in of_animals.items()}


def require_genetic_terms(herd: Herd | None) -> None:
    if not (herd and herd.matrices):
        raise ValueError(
            "--ranking needs genetic terms: genotypes without --neurons, --pedigree or "
            "--relationship."
        )


def write_ranking(
    path: pathlib.Path, encoder: Encoder, animals: Sequence[str], columns: Mapping[str, np.ndarray]
) -> None:
    """The best of the first trait comes first."""
    if not columns:
        raise ValueError("--ranking: classes without an order have no best. See --order.")
    title = encoder.identifiers[-1] if encoder.identifiers else "row"
    order = np.argsort(next(ranks for name, ranks in columns.items() if name.endswith("rank")))
    ranked = {name: values[order] for name, values in columns.items()}
    writing.table(path, {title: np.array(animals, object)[order]}, ranked)


def write_effects(path: pathlib.Path, effects: Effects, targets: Targets) -> None:
    """Classes in no order have an effect each."""
    traits = targets.classes if targets.classes and effects.mean.shape[1] > 1 else targets.names
    columns = writing.by_target({"effect": effects.mean, "sd": effects.std}, traits)
    writing.table(path, effects.names, columns)
