"""Model files as the commands use them: a result, with how to read a table for it."""

import pathlib
from typing import Any, NamedTuple

import numpy as np

import jbrnn
from jbrnn.cli.herds import Herd
from jbrnn.genetics.herds import GenomicModel, matrices_of
from jbrnn.storage import privacy, results
from jbrnn.tables.encoder import Encoder
from jbrnn.tables.targets import Targets


class Saved(NamedTuple):
    model: Any  # A `Model`, or `Clusters`.
    encoder: Encoder
    herd: Herd | None = None
    additive: jbrnn.Model | None = None  # GBLUP, beside a model with a Gaussian term of markers.

    @property
    def targets(self) -> Targets | None:
        return Targets.of(self.model, self.encoder) if isinstance(self.model, jbrnn.Model) else None


def save(path: pathlib.Path, kept: Saved) -> str | None:
    """Writes a model file, and returns in words what it holds of the training data."""
    result, encoder, herd, additive = kept
    notes = {"table": (herd.source if herd else encoder).record()}
    notes |= {"records": encoder.record()} if herd else {}
    if herd and herd.reference:
        result = GenomicModel.of(result, herd.reference, additive)
    jbrnn.save(path, result, notes=notes)
    return privacy.training_data(result)


def load(path: pathlib.Path) -> Saved:
    result, reference, additive = results.read(path), None, None
    if isinstance(result, GenomicModel):
        reference, additive = result.reference, result.whole_additive()
        result = result.model
    result = result.model if isinstance(result, jbrnn.Selection) else result
    if isinstance(result, jbrnn.xcm.Clusters):
        count = result.centers.shape[-1]
        means = np.average(np.array(result.centers), axis=0, weights=np.array(result.sizes))
    elif isinstance(result, jbrnn.Model):
        count = result.x_scaling.center.shape[-1]
        means = np.array(result.x_scaling.center).reshape(-1, count)[0]
        means = means if result._standardize else means * np.nan  # Unscaled, it keeps no means.
    else:
        raise ValueError(
            f"{path} holds a {type(result).__name__}, which cannot predict new rows at the command "
            "line. Pass what fit or cluster wrote. Filters go to jbrnn upscale apply."
        )
    notes = jbrnn.storage.notes(path)
    record = notes.get("table")
    if not isinstance(record, dict) or not {"header", "named", "inputs"} <= set(record):
        impute: Any = np.isfinite(means).all().item() and "auto"
        return Saved(result, Encoder.of_numbers(result.columns, means, impute))
    try:
        own = Encoder(**record)
        kept = Saved(result, own)
        # Loaded in Python and saved again, a model of genotypes has the markers as its inputs.
        if "records" in notes and (reference or own.means is None):
            herd = Herd(own, reference, matrices_of(result))
            kept = Saved(result, Encoder(**notes["records"]), herd, additive)
        valid = len(kept.encoder.features) == np.array(kept.encoder.means, float).size == count
    except (TypeError, ValueError, AttributeError):
        valid = False
    if not valid:
        raise ValueError(f"Cannot load {path}: its note on the table's columns is damaged.")
    return kept
