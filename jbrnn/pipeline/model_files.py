"""Model files that hold a table's model or clusters: a result, with its encoder in the notes."""

import pathlib
from typing import Any

import numpy as np

from jbrnn import storage, xcm
from jbrnn.brnn import Model, Selection
from jbrnn.genetics.herds import GenomicModel, matrices_of
from jbrnn.pipeline.herds import Herd
from jbrnn.pipeline.table_clusters import TableClusters
from jbrnn.pipeline.table_model import TableModel
from jbrnn.storage import migrations, privacy, results
from jbrnn.storage.formulas import SavedAsFormula
from jbrnn.tables.encoding.encoder import Encoder


def save(path: pathlib.Path, fitted: TableModel | TableClusters) -> str | None:
    """Writes a model file, and returns in words what it holds of the training data."""
    notes = {"table": fitted.encoder.record()}
    result: Any = fitted.model if isinstance(fitted, TableModel) else fitted.clusters
    if isinstance(fitted, TableModel) and fitted.herd:
        notes = {"table": fitted.herd.source.record(), "records": fitted.encoder.record()}
        if fitted.herd.reference:
            result = GenomicModel.of(result, fitted.herd.reference, fitted.additive)
    storage.save(path, result, notes=notes)
    return privacy.training_data(result)


def load(path: pathlib.Path) -> TableModel | TableClusters | SavedAsFormula:
    """Reads a model file. One without an encoder takes the numbers that it was fitted on."""
    saved = results.read(path)
    if isinstance(saved, SavedAsFormula):
        return saved
    result = saved.model if isinstance(saved, GenomicModel | Selection) else saved
    if not isinstance(result, Model | xcm.Clusters):
        raise ValueError(
            f"{path} holds a {type(result).__name__}, which cannot predict a table's rows. Pass "
            "what fit or cluster wrote. Filters go to jbrnn upscale apply."
        )
    means = _training_means(result)
    notes = storage.notes(path)
    record = notes.get("table")
    if isinstance(record, dict) and {"header", "named", "inputs"} <= set(record):
        encoder = _encoder(path, record)
    else:
        impute: Any = "auto" if np.isfinite(means).all() else False
        encoder = Encoder.of_numbers(result.columns, means, impute)
    herd = None
    # Loaded in Python and saved again, a model of genotypes has the markers as its inputs.
    is_genomic = isinstance(saved, GenomicModel)
    if isinstance(result, Model) and "records" in notes and (is_genomic or encoder.means is None):
        herd = Herd(encoder, saved.reference if is_genomic else None, matrices_of(result))
        encoder = _encoder(path, notes["records"])
    if not len(encoder.sources) == np.size(encoder.means or ()) == len(means):
        raise _damaged(path)
    if isinstance(result, xcm.Clusters):
        return TableClusters(result, encoder)
    return TableModel(result, encoder, herd, saved.whole_additive() if is_genomic else None)


def _training_means(result: Model | xcm.Clusters) -> np.ndarray:
    """Returns each feature's mean, or NaN for a model that was not scaled and so kept none."""
    if isinstance(result, xcm.Clusters):
        return np.average(np.array(result.centers), axis=0, weights=np.array(result.sizes))
    centers = np.array(result.x_scaling.center)
    means = centers.reshape(-1, centers.shape[-1])[0]
    return means if result.standardize else np.full_like(means, np.nan)


def _encoder(path: pathlib.Path, record: Any) -> Encoder:
    try:
        encoder = Encoder(**migrations.encoder_record(record))
        _ = np.array(encoder.means or (), float), encoder.features  # Both fail on wrong types.
    except (TypeError, ValueError, AttributeError):
        raise _damaged(path) from None
    return encoder


def _damaged(path: pathlib.Path) -> ValueError:
    return ValueError(f"Cannot load {path}: its note on the table's columns is damaged.")
