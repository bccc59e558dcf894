"""Clusters of a table's rows, for the command and for the estimator."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jbrnn import xcm
from jbrnn.core import padding
from jbrnn.core.checks import Named
from jbrnn.runtime import compiling
from jbrnn.runtime.progress import Progress
from jbrnn.tables.encoding import distinct, learning
from jbrnn.tables.encoding.distinct import Merged
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.table import Table
from jbrnn.xcm import blocks


class Points(NamedTuple):
    """The n rows to cluster.

    Attributes:
        encoder: What has made their features.
        x: Those, (n, p). A row of weight 0 that cannot be encoded has NaN.
        weights: How many times each counts, or None for once.
        merged: The distinct ones among those that count. A large array is taken as it is.
    """

    encoder: Encoder
    x: Any
    weights: np.ndarray | None
    merged: Merged | None = None

    @classmethod
    def of(
        cls, table: Table, encoder: Encoder, weights: np.ndarray, *, standardize: bool = False
    ) -> "Points":
        """Learns an encoder that knows only what each input is. It adds no feature of its own."""
        counted = np.flatnonzero(weights > 0)
        if not len(counted):
            raise ValueError(f"{table.path} has no row of a weight above 0.")
        encoder = learning.from_rows(
            encoder, table, counted, weights[counted], indicate=False, cycles=False
        )
        raw = encoder.raw(table, counted)
        learning.review(encoder, table, counted)
        merged = distinct.merged(raw, np.zeros((len(raw), 1)), weights[counted])
        encoder = encoder.with_means(raw[merged.firsts], merged.weights)
        if standardize:
            encoder = _standardized(encoder, encoder.finished(raw[merged.firsts]), merged.weights)
        if len(counted) == len(table):
            return cls(encoder, encoder.finished(raw), weights, merged)
        x = np.full((len(table), raw.shape[1]), np.nan)
        x[counted] = encoder.finished(raw)
        others = _usable(table, encoder, np.flatnonzero(weights == 0))
        x[others] = encoder.finished(encoder.with_impute(True).raw(table, others))
        return cls(encoder, x, weights, merged)


@dataclasses.dataclass(frozen=True)
class TableClusters:
    """Clusters, with the encoder that makes their features from a table."""

    clusters: xcm.Clusters
    encoder: Encoder

    @classmethod
    def fit(
        cls,
        points: Points,
        k: int,
        *,
        seed: int,
        metric: str,
        options: xcm.Options,
        progress: Progress = False,
        devices: int = 1,
    ) -> Self:
        """Clusters the points, in NumPy arrays. A row that can have no cluster gets the label k."""
        run: Any = xcm.fit
        if devices > 1:
            from jbrnn import distributed

            run = functools.partial(distributed.cluster, devices=devices)
        run = functools.partial(
            run, compiling.key(seed), k=k, metric=metric, options=options, progress=progress
        )
        names = points.encoder.features
        if points.merged is None or points.weights is None:
            x = Named(points.x, names) if isinstance(points.x, np.ndarray) else points.x
            return cls(jax.device_get(run(x, weights=points.weights)), points.encoder)
        counted = np.flatnonzero(points.weights > 0)
        x = Named(points.x[counted[points.merged.firsts]], names)
        x, weights = padding.table(x, points.merged.weights, k)
        clusters = jax.device_get(run(x, weights=weights))
        labels = np.full(len(points.x), k, np.int32)
        labels[counted] = clusters.labels[points.merged.by_row]
        others = np.flatnonzero(points.weights == 0)
        others = others[np.isfinite(points.x[others]).all(axis=1)]
        if metric == "cosine":
            others = others[points.x[others].any(axis=1)]
        if len(others):
            labels[others] = blocks.labels(clusters, points.x[others])
        return cls(dataclasses.replace(clusters, labels=labels), points.encoder)

    @property
    def centers(self) -> np.ndarray:
        """The centres in the table's units."""
        centers = np.array(self.clusters.centers)
        if self.encoder.scales is None:
            return centers
        return centers * np.array(self.encoder.scales) + np.array(self.encoder.means)


def _standardized(encoder: Encoder, x: np.ndarray, weights: np.ndarray) -> Encoder:
    deviations = np.sqrt(weights @ (x - np.array(encoder.means)) ** 2 / weights.sum())
    return dataclasses.replace(encoder, scales=np.where(deviations > 0, deviations, 1).tolist())


def _usable(table: Table, encoder: Encoder, rows: np.ndarray) -> np.ndarray:
    """Returns those of these rows that have no infinity, and no gap that would be refused."""
    is_usable = ~np.isinf(table.values[rows]).any(axis=1)
    if not encoder.impute:
        is_usable &= ~encoder.gaps(table, rows).any(axis=1)
    return rows[is_usable]
