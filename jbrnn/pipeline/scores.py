"""How well predictions agree with the targets that are known."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from jbrnn.pipeline.predictions import Predictions

Scores: TypeAlias = dict[str, Any]  # By name, a number or a list with one for each target.


def of(predictions: Predictions, weights: np.ndarray | None = None) -> Scores:
    """Returns the scores over the cells that have a target, or none if no cell has."""
    rows = np.flatnonzero(~np.isnan(predictions.observed).all(axis=1))
    if not len(rows):
        return {}
    known = predictions.at(rows)
    y = known.observed
    is_seen = ~np.isnan(y)
    counts = is_seen * (1.0 if weights is None else weights[rows, None])

    def mean(values: np.ndarray) -> np.ndarray:
        return np.sum(counts * np.where(is_seen, values, 0), axis=0) / counts.sum(axis=0)

    def centred(values: np.ndarray) -> np.ndarray:
        """Dividing by the range keeps the squares of huge numbers finite."""
        return (values - mean(values)) / (np.fmax.reduce(values) - np.fmin.reduce(values))

    def correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        first = centred(first)
        second = centred(second)
        return mean(first * second) / np.sqrt(mean(first**2) * mean(second**2))

    scores = {}
    with np.errstate(all="ignore"):  # A constant has no correlation.
        if known.probs is None:
            scores["rmse"] = np.sqrt(mean((y - known.predicted) ** 2))
            scores["correlation"] = correlation(y, known.predicted)
        else:
            scores["accuracy"] = mean(y == known.predicted)
            scores["log_loss"] = -mean(np.log(np.take_along_axis(known.probs, y.astype(int), 1)))
        if known.genetic is not None:
            adjusted = y - known.predicted + known.genetic
            scores["adjusted_correlation"] = correlation(adjusted, known.genetic)
        if known.lower is not None and known.upper is not None:
            scores["coverage"] = mean((known.lower <= y) & (y <= known.upper))
    count = len(rows) if is_seen.all() else is_seen.sum(axis=0).tolist()
    return {"rows": count} | {name: values.squeeze().tolist() for name, values in scores.items()}


def mean_of(folds: Iterable[Scores]) -> Scores:
    """Returns each score's mean over the folds that have it, and the sum of their rows."""
    scored = [scores for scores in folds if scores]
    means = {}
    for name in scored[0]:
        values = np.array(np.broadcast_arrays(*(scores[name] for scores in scored)))
        total = np.nansum(values, axis=0)
        count = np.sum(~np.isnan(values), axis=0)
        means[name] = (total if name == "rows" else total / np.where(count, count, np.nan)).tolist()
    return means
