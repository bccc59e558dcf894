"""A model's answers for some rows: their scores, and the columns that are written."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jbrnn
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

    @classmethod
    def of(
        cls, model: jbrnn.Model, encoder: Encoder, x: np.ndarray, y: np.ndarray, level: float
    ) -> "Predictions":
        p = unknown.predictive(encoder, model, x)
        mean = np.array(p.mean).reshape(len(x), -1)
        outside = None if p.outside is None else np.array(p.outside)
        if not model.classes:
            spread = (np.array(a).reshape(mean.shape) for a in (p.std, *p.interval(level)))
            return cls(y, mean, *spread, None, outside)  # type: ignore[call-arg]
        best, lower, upper = mean.argmax(axis=1, keepdims=True), None, None
        if model.thresholds.size:
            classes = model._layout.classes
            assert classes is not None
            lower, upper = (
                np.array(classes.encode(np.array(a)))[:, None] for a in p.interval(level)
            )
        return cls(y, best, None, lower, upper, mean, outside)

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def at(self, rows: np.ndarray) -> "Predictions":
        return jax.tree.map(lambda a: a[rows], self)

    def scores(self, weights: np.ndarray | None = None) -> dict[str, Any]:
        """Over the rows that have their targets. Several targets give a list of each score."""
        known = np.flatnonzero(~np.isnan(self.observed).any(axis=1))
        if not len(known):
            return {}
        y, guess, _, lower, upper, probs, _ = self.at(known)

        def mean(values: np.ndarray) -> np.ndarray:
            return np.average(values, axis=0, weights=None if weights is None else weights[known])

        with np.errstate(all="ignore"):  # A constant has no correlation.
            if probs is None:
                a, b = ((v - mean(v)) / np.ptp(v, axis=0) for v in (y, guess))
                found = {
                    "rmse": np.sqrt(mean((y - guess) ** 2)),
                    "correlation": mean(a * b) / np.sqrt(mean(a**2) * mean(b**2)),
                }
            else:
                own = np.take_along_axis(probs, y.astype(int), axis=1)
                found = {"accuracy": mean(y == guess), "log_loss": -mean(np.log(own))}
        if lower is not None and upper is not None:
            found["coverage"] = mean((lower <= y) & (y <= upper))
        return {"rows": len(known)} | {name: a.squeeze().tolist() for name, a in found.items()}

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
        prefixes = [""] if len(targets.names) == 1 else [f"{name}_" for name in targets.names]
        return {p + name: a[:, j] for j, p in enumerate(prefixes) for name, a in fields.items()}


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"--level must be between 0 and 1, such as 0.95, not {level:g}.")
