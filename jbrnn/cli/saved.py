"""Model files as the commands use them: a result, with how to read a table for it."""

import pathlib

import numpy as np

import jbrnn
from jbrnn.tables.encoder import Encoder
from jbrnn.xcm import Clusters


def save(path: pathlib.Path, result: jbrnn.Model | Clusters, encoder: Encoder) -> None:
    jbrnn.save(path, result, notes={"table": encoder.record()})


def load(path: pathlib.Path) -> tuple[jbrnn.Model | Clusters, Encoder]:
    result = jbrnn.load(path)
    result = result.model if isinstance(result, jbrnn.Selection) else result
    if isinstance(result, Clusters):
        count = result.centers.shape[-1]
        means = np.array(result.sizes @ result.centers / result.sizes.sum())
    elif isinstance(result, jbrnn.Model):
        count = result.x_scaling.center.shape[-1]
        means = np.array(result.x_scaling.center).reshape(-1, count)[0]
        means = means if result._standardize else means * np.nan  # Unscaled, it keeps no means.
    else:
        raise ValueError(
            f"{path} holds a {type(result).__name__}, which cannot predict new rows at the command "
            "line. Pass what fit or cluster wrote. Filters go to jbrnn upscale apply."
        )
    record = jbrnn.storage.notes(path).get("table")
    if not isinstance(record, dict) or not {"header", "named", "inputs"} <= set(record):
        return result, Encoder.of_numbers(
            result.columns, means, np.isfinite(means).all().item() and "auto"
        )
    try:
        encoder = Encoder(**record)
        valid = len(encoder.features) == np.array(encoder.means, float).size == count
    except (TypeError, ValueError, AttributeError):
        valid = False
    if not valid:
        raise ValueError(f"Cannot load {path}: its note on the table's columns is damaged.")
    return result, encoder
