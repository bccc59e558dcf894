"""Predicts each training row from a fit, and an encoder, that have not seen its fold."""

import concurrent.futures
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jbrnn import genetics
from jbrnn.core import padding
from jbrnn.genetics.herds import matrices_of
from jbrnn.pipeline import scores
from jbrnn.pipeline.design import Design
from jbrnn.pipeline.folds import Folds
from jbrnn.pipeline.predictions import Predictions
from jbrnn.pipeline.scores import Scores
from jbrnn.pipeline.table_model import TableModel

T = TypeVar("T")


class Fit(NamedTuple):
    """What is kept of one fold's fit."""

    predictions: Predictions
    status: np.ndarray


class Outcome(NamedTuple):
    """The predictions of all training rows, and their scores: together and by fold."""

    predictions: Predictions
    pooled: dict[str, Scores]
    by_fold: dict[str, Scores]


@dataclasses.dataclass(frozen=True)
class CrossValidation:
    """One fit for each fold of rows. A mixed model of several traits has as many again.

    Those leave out single cells, so that a trait is also predicted from its animal's others.
    """

    design: Design
    folds: Folds
    seed: int
    level: float

    def __post_init__(self) -> None:
        n = len(self.folds.by_row)
        if n - np.bincount(self.folds.by_row).max() < 2:
            raise ValueError(f"Every fold must leave at least 2 of the {n} rows to fit on.")

    @property
    def hides_cells(self) -> bool:
        return self.design.encoder.is_mixed and self.design.y.shape[1] > 1

    def __len__(self) -> int:
        return len(self.folds.labels) * (2 if self.hides_cells else 1)

    def fits(self, devices: int = 1) -> Iterator[Fit]:
        """Yields each fit in turn, those without whole rows first."""
        count = len(self.folds.labels)

        def fit(i: int) -> Fit:
            return self._without_rows(i) if i < count else self._without_cells(i - count)

        return _on_devices(fit, len(self), devices)

    def by_fold(self, fits: Sequence[Fit]) -> dict[str, Scores]:
        """Returns the scores of the folds of rows that these first fits cover."""
        folds = zip(self.folds.labels, fits, strict=False)
        return {
            label: scores.of(fit.predictions, self._weights[self.folds.by_row == i])
            for i, (label, fit) in enumerate(folds)
        }

    def of_rows(self, fits: Sequence[Fit]) -> Outcome:
        """Returns what all fits show of rows that were left out whole."""
        parts = [fit.predictions for fit in fits[: len(self.folds.labels)]]
        order = np.argsort(np.argsort(self.folds.by_row, kind="stable"))
        return self._outcome(Predictions.joined(parts).at(order), self.by_fold(fits))

    def of_cells(self, fits: Sequence[Fit]) -> Outcome:
        """Returns what they show of cells whose row's other traits were known."""
        parts = [fit.predictions for fit in fits[len(self.folds.labels) :]]
        y = self.design.data.y[self.design.rows]
        by_cell = self.folds.by_cell(y.shape[1])
        predictions = parts[0]._replace(observed=y)
        by_fold = {}
        for i, (label, part) in enumerate(zip(self.folds.labels, parts, strict=True)):
            predictions = predictions.with_cells(by_cell == i, part)
            by_fold[label] = scores.of(part, self._weights)
        return self._outcome(predictions, by_fold)

    @property
    def _weights(self) -> np.ndarray:
        return self.design.data.weights[self.design.rows]

    def _outcome(self, predictions: Predictions, by_fold: dict[str, Scores]) -> Outcome:
        pooled = {"all": scores.of(predictions, self._weights)}
        if self.design.encoder.is_mixed:  # Breeders report the mean over the folds.
            pooled["mean"] = scores.mean_of(by_fold.values())
        return Outcome(predictions, pooled, by_fold)

    def _without_rows(self, fold: int) -> Fit:
        is_left_out = self.folds.by_row == fold
        design = self.design.on(self.design.rows[~is_left_out])
        rows = design.other_rows(self.design.rows[is_left_out], quietly=True)
        confounded = design.confounded()
        design = design._replace(x=_zeroed(design.x, confounded), least_rows=self._most_rows())
        if design.has_sparse_terms:
            all_rows = self.design.training_rows().x
            left_out = rows.x.copy()
            codes = slice(left_out.shape[1] - len(design.encoder.codes), None)
            left_out[:, codes] = all_rows[is_left_out, -len(design.encoder.codes) :]
            design = design._replace(left_out=left_out, least_rows=len(all_rows))
        fitted = TableModel.fit(design, seed=self.seed)
        predictions = fitted.predict(rows._replace(x=_zeroed(rows.x, confounded)), self.level)
        encoder = fitted.encoder
        model = fitted.model
        has_other_effects = encoder.fixed or encoder.absorbed or encoder.levels
        if encoder.animals and has_other_effects and not model.classes:
            x = padding.padded(rows.x, np.bincount(self.folds.by_row).max())
            values = np.array(genetics.values(model, x, list(matrices_of(model))).value)
            predictions = predictions._replace(genetic=values[: len(rows.x)].reshape(rows.y.shape))
        return Fit(predictions, np.array(model.status))

    def _without_cells(self, fold: int) -> Fit:
        """Its predictions are of all rows, with targets in this fold's cells alone."""
        rows = self.design.training_rows()
        is_hidden = self.folds.by_cell(rows.y.shape[1]) == fold
        y = self.design.data.y.copy()
        y[self.design.rows] = np.where(is_hidden, np.nan, rows.y)
        # Copies of a row may lie in different folds, so they are kept apart.
        design = self.design._replace(
            data=self.design.data._replace(y=y),
            merged=self.design.merged.as_they_are(self._weights),
            x=rows.x,
        )
        is_seen = ~np.isnan(design.y)
        x = _zeroed(rows.x, design.confounded(is_seen.any(axis=1)))
        fitted = TableModel.fit(design._replace(x=x), seed=self.seed)
        imputed = fitted.impute(rows._replace(x=x), is_seen, self._weights, self.level)
        observed = np.where(is_hidden, rows.y, np.nan)
        return Fit(imputed._replace(observed=observed), np.array(fitted.model.status))

    def _most_rows(self) -> int:
        """Returns the most distinct rows that any fold is fitted on."""
        distinct = self.design.merged.by_row
        folds = range(len(self.folds.labels))
        return max(2, *(len(np.unique(distinct[self.folds.by_row != i])) for i in folds))


def _zeroed(x: np.ndarray, features: list[int]) -> np.ndarray:
    """Returns x without the levels of fixed effects that a fold cannot tell from others."""
    if features:
        x = x.copy()
        x[:, features] = 0
    return x


def _on_devices(work: Callable[[int], T], count: int, devices: int) -> Iterator[T]:
    """Yields each result in order. Folds have their own encoders, so each device has a thread."""
    if devices == 1:
        yield from map(work, range(count))
        return

    def on_its_device(i: int) -> T:
        with jax.enable_x64(), jax.default_device(jax.local_devices()[i % devices]):
            return work(i)

    threads = [concurrent.futures.ThreadPoolExecutor(1) for _ in range(devices)]
    try:
        waiting = [
            threads[i % devices].submit(contextvars.copy_context().run, on_its_device, i)
            for i in range(count)
        ]
        yield from (future.result() for future in waiting)
    finally:
        for thread in threads:
            thread.shutdown(wait=False, cancel_futures=True)
