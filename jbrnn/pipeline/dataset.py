"""A table with all that a fit needs to know of its rows."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jbrnn.core import gaps
from jbrnn.likelihoods import Bernoulli, Categorical, Likelihood, Ordinal
from jbrnn.likelihoods.classes import Classes
from jbrnn.pipeline.herds import Herd
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.encoding.matching import Match
from jbrnn.tables.encoding.targets import Targets
from jbrnn.tables.table import Table, label


class Dataset(NamedTuple):
    """A table of n rows, with q targets.

    Attributes:
        table: Its inputs.
        encoder: What each column is. Only that of a model to be continued has learned more.
        y: (n, q), with NaN where there is none. A class is its position.
        weights: How many times each row counts, (n,).
        likelihood: None for numbers whose noise is ours to choose. That of classes has the labels.
        noise: The targets' known variances, like y.
        records: The table that the targets were read from, if they were.
        herd: What a model with genetic terms needs besides.
        y_is_column: Whether a single target is to stay a column.
    """

    table: Table
    encoder: Encoder
    y: np.ndarray
    weights: np.ndarray
    likelihood: Likelihood | None = None
    noise: np.ndarray | None = None
    records: Match | None = None
    herd: Herd | None = None
    y_is_column: bool = False

    @property
    def rows(self) -> np.ndarray:
        """The rows to fit on."""
        return np.flatnonzero(~np.isnan(self.y).all(axis=1) & (self.weights > 0))

    @property
    def targets(self) -> Targets:
        """The columns that y was read from, as new rows must have them."""
        classes = None
        if isinstance(self.likelihood, Classes):
            classes = [label(str(each)) for each in self.likelihood.labels or ()]
        return Targets(self.encoder.targets, classes).as_learned(self.encoder)


def with_targets(encoder: Encoder, targets: Targets, y: np.ndarray) -> Encoder:
    """Returns the encoder with what new rows' targets are read by, given the training rows'."""
    spreads = {}
    if targets.classes is None:
        usual = gaps.means(y, np.ones(len(y))) + gaps.spreads(y)
        spreads = dict(zip(targets.names, usual.T.tolist(), strict=True))
    # A target in a table of its own may share an input's name.
    spreads = {name: each for name, each in spreads.items() if name not in encoder.inputs}
    units = {**encoder.units, **targets.units}
    return dataclasses.replace(encoder, targets=targets.names, units=units, spreads=spreads)


def for_classes(labels: Sequence[object], *, ordered: bool) -> Likelihood:
    if ordered:
        return Ordinal(labels=labels)
    if len(labels) == 2:
        return Bernoulli(labels=labels)
    return Categorical(labels=labels)
