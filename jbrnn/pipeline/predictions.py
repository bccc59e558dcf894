"""Rows to predict, and a model's answers for them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jbrnn.brnn import Model, Predictive
from jbrnn.posterior import blocks
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.table import Table


class Rows(NamedTuple):
    """n encoded rows.

    Attributes:
        x: Their features.
        gaps: Which of their inputs were empty, (n, inputs).
        y: Their targets, (n, targets), with NaN where one is not known.
        noise: The targets' known variances, like y.
    """

    x: np.ndarray
    gaps: np.ndarray
    y: np.ndarray
    noise: np.ndarray | None = None

    @classmethod
    def of(cls, encoder: Encoder, table: Table, targets: int = 0) -> "Rows":
        """Encodes all of a table's rows, whose targets are not known."""
        rows = np.arange(len(table))
        unknown = np.full((len(table), targets), np.nan)
        return cls(encoder.encode(table, rows), encoder.gaps(table, rows), unknown)


class Predictions(NamedTuple):
    """Arrays (n, targets), in which a class is its position.

    Attributes:
        observed: The targets, with NaN where one is not known.
        predicted: The mean, or the most probable class.
        sd: The standard deviation of a new number.
        lower, upper: The interval, for numbers and ordered classes.
        probs: Each class's probability, (n, classes).
        outside: Which rows lie beyond the training rows' range, (n,).
        genetic: The part of `predicted` that the genetic terms give.
    """

    observed: np.ndarray
    predicted: np.ndarray
    sd: np.ndarray | None = None
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None
    probs: np.ndarray | None = None
    outside: np.ndarray | None = None
    genetic: np.ndarray | None = None

    @classmethod
    def of(cls, p: Predictive, model: Model, y: np.ndarray, level: float) -> "Predictions":
        def by_target(values: jax.typing.ArrayLike) -> np.ndarray:
            return np.array(values).reshape(len(y), -1)

        mean = by_target(p.mean)
        outside = None if p.outside is None else np.array(p.outside)
        labels = model.layout.classes
        if labels is None:
            lower, upper = map(by_target, blocks.interval(p, level))
            return cls(y, mean, by_target(p.std), lower, upper, outside=outside)
        predictions = cls(y, mean.argmax(axis=1, keepdims=True), probs=mean, outside=outside)
        if not model.thresholds.size:
            return predictions
        ends = blocks.interval(p, level)
        lower, upper = (by_target(labels.encode(np.array(end))) for end in ends)
        return predictions._replace(lower=lower, upper=upper)

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def at(self, rows: np.ndarray) -> "Predictions":
        return jax.tree.map(lambda values: values[rows], self)

    def with_cells(self, cells: np.ndarray, other: "Predictions") -> "Predictions":
        """Returns these predictions of numbers, with the other's in these cells."""
        names = "predicted", "sd", "lower", "upper"
        mixed = {name: np.where(cells, getattr(other, name), getattr(self, name)) for name in names}
        return self._replace(**mixed)
