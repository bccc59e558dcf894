"""A model's answers for some rows: their scores, and the columns that are written."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jbrnn
from jbrnn.brnn.posterior import blocks
from jbrnn.cli import writing
from jbrnn.tables import unknown
from jbrnn.tables.encoder import Encoder
from jbrnn.tables.messages import note
from jbrnn.tables.targets import Targets


class Predictions(NamedTuple):
    """Arrays (n, targets), in which a class is its position. `probs` is (n, classes)."""

    observed: np.ndarray
    predicted: np.ndarray
    sd: np.ndarray | None
    lower: np.ndarray | None
    upper: np.ndarray | None
    probs: np.ndarray | None
    outside: np.ndarray | None = None  # (n,)
    genetic: np.ndarray | None = None  # The part of `predicted` that the genetic terms give.

    @classmethod
    def of(
        cls,
        model: jbrnn.Model,
        encoder: Encoder,
        x: np.ndarray,
        gaps: np.ndarray,
        y: np.ndarray,
        level: float,
        noise: np.ndarray | None = None,
    ) -> "Predictions":
        """A row whose known `noise` is NaN takes the training rows' mean."""
        if noise is not None:
            usual = np.reshape(
                jax.device_get(model).variances["noise"], (-1, *2 * noise.shape[1:])
            ).mean(axis=0)
            noise = np.where(np.isnan(noise), np.diagonal(usual), noise)
        return cls._of(unknown.predictive(encoder, model, x, gaps, noise), model, y, level)

    @classmethod
    def imputed(
        cls,
        model: jbrnn.Model,
        x: np.ndarray,
        y: np.ndarray,
        seen: np.ndarray,
        weights: np.ndarray,
        level: float,
    ) -> "Predictions":
        """For the training rows' cells that the fit has not `seen`."""
        return cls._of(jbrnn.impute(model, x, y, observed=seen, weights=weights), model, y, level)

    @classmethod
    def _of(
        cls, p: jbrnn.Predictive, model: jbrnn.Model, y: np.ndarray, level: float
    ) -> "Predictions":
        mean = np.array(p.mean).reshape(len(y), -1)
        outside = None if p.outside is None else np.array(p.outside)
        if not model.classes:
            spread = (np.array(a).reshape(mean.shape) for a in (p.std, *blocks.interval(p, level)))
            return cls(y, mean, *spread, None, outside)  # type: ignore[call-arg]
        best, lower, upper = mean.argmax(axis=1, keepdims=True), None, None
        if model.thresholds.size:
            classes = model._layout.classes
            assert classes is not None
            lower, upper = (
                np.array(classes.encode(np.array(a)))[:, None] for a in blocks.interval(p, level)
            )
        return cls(y, best, None, lower, upper, mean, outside)

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def at(self, rows: np.ndarray) -> "Predictions":
        return jax.tree.map(lambda a: a[rows], self)

    def with_cells(self, cells: np.ndarray, other: "Predictions") -> "Predictions":
        """With the other's answers in these cells."""
        own = jax.tree.map(lambda a, b: np.where(cells, b, a), self[1:5], other[1:5])
        return self._replace(predicted=own[0], sd=own[1], lower=own[2], upper=own[3])

    def scores(self, weights: np.ndarray | None = None) -> dict[str, Any]:
        """Over the cells that have a target. Several targets give a list of each score."""
        known = np.flatnonzero(~np.isnan(self.observed).all(axis=1))
        if not len(known):
            return {}
        y, guess, _, lower, upper, probs, _, genetic = self.at(known)
        seen = ~np.isnan(y)
        counts = seen * (1.0 if weights is None else weights[known, None])

        def mean(values: np.ndarray) -> np.ndarray:
            return np.sum(counts * np.where(seen, values, 0), axis=0) / counts.sum(axis=0)

        def correlation(*pair: np.ndarray) -> np.ndarray:
            a, b = ((v - mean(v)) / (np.fmax.reduce(v) - np.fmin.reduce(v)) for v in pair)
            return mean(a * b) / np.sqrt(mean(a**2) * mean(b**2))

        with np.errstate(all="ignore"):  # A constant has no correlation.
            if probs is None:
                found = {
                    "rmse": np.sqrt(mean((y - guess) ** 2)),
                    "correlation": correlation(y, guess),
                }
                if genetic is not None:
                    found["adjusted_correlation"] = correlation(y - guess + genetic, genetic)
            else:
                own = np.take_along_axis(probs, y.astype(int), axis=1)
                found = {"accuracy": mean(y == guess), "log_loss": -mean(np.log(own))}
            if lower is not None and upper is not None:
                found["coverage"] = mean((lower <= y) & (y <= upper))
        rows = len(known) if seen.all() else seen.sum(axis=0).tolist()
        return {"rows": rows} | {name: a.squeeze().tolist() for name, a in found.items()}

    def columns(self, targets: Targets) -> dict[str, np.ndarray]:
        """If any row lies outside the training rows, a last column marks it."""
        if self.outside is None or not self.outside.any():
            return self._answers(targets)
        note(
            f"{self.outside.sum():,} of {len(self.outside):,} rows lie outside the training rows' "
            "range, where the model promises little. The column outside marks them with 1."
        )
        return self._answers(targets) | {"outside": self.outside.astype(int)}

    def _answers(self, targets: Targets) -> dict[str, np.ndarray]:
        fields = {name: a for name, a in zip(self._fields[:5], self, strict=False) if a is not None}
        if np.isnan(self.observed).all():
            del fields["observed"]
        if targets.classes is not None and self.probs is not None:
            labels = np.array([*targets.classes, ""], object)
            named = {
                k: labels[np.nan_to_num(a[:, 0], nan=-1).astype(int)] for k, a in fields.items()
            }
            return named | {
                f"p_{one}": a for one, a in zip(targets.classes, self.probs.T, strict=True)
            }
        return writing.by_target(fields, targets.names)
