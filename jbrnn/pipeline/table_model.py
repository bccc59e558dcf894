"""A fit, with what reads a table for it."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import numpy as np

from jbrnn import brnn
from jbrnn.brnn import Model, Predictive
from jbrnn.core.status import Status
from jbrnn.pipeline import fitting, unknown_inputs
from jbrnn.pipeline.design import Design
from jbrnn.pipeline.herds import Herd
from jbrnn.pipeline.predictions import Predictions, Rows
from jbrnn.runtime.progress import Progress
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.encoding.targets import Targets
from jbrnn.tables.table import label


@dataclasses.dataclass(frozen=True)
class TableModel:
    """The one model behind the command and the estimators. Its calls need x64.

    Attributes:
        model: The library's, which takes features.
        encoder: What makes those from a table.
        herd: What a model with genetic terms needs for new animals.
        additive: GBLUP of the same records, beside a model with a Gaussian term of the markers.
    """

    model: Model
    encoder: Encoder
    herd: Herd | None = None
    additive: Model | None = None

    @classmethod
    def fit(
        cls,
        design: Design,
        *,
        seed: int,
        progress: Progress = False,
        devices: int = 1,
        start: Model | None = None,
    ) -> Self:
        """Fits a design, afresh or from a `start`. Its rows' order plays no part."""
        model = fitting.fit(design, seed, progress, devices, start)
        return cls(model, design.encoder, design.data.herd)

    def with_gblup(
        self, design: Design, *, seed: int, progress: Progress = False, devices: int = 1
    ) -> Self:
        """Adds `additive` where the model's own terms do not give the breeding values."""
        if not (self.herd and self.herd.additive_matrices) or not self.has_ended:
            return self
        herd = self.herd._replace(matrices=self.herd.additive_matrices)
        additive = design._replace(data=design.data._replace(herd=herd))
        return dataclasses.replace(
            self, additive=fitting.fit(additive, seed, progress, devices, None)
        )

    @property
    def statuses(self) -> set[Status]:
        """How the fits of all members have ended."""
        models = filter(None, [self.model, self.additive])
        return {Status(code) for model in models for code in np.ravel(model.status).tolist()}

    @property
    def has_ended(self) -> bool:
        """Whether no fit has failed or been interrupted."""
        return not self.statuses & {Status.INTERRUPTED, Status.NUMERICAL_FAILURE}

    @property
    def targets(self) -> Targets:
        """The columns that it predicts. One that was fitted on arrays calls them y."""
        model = self.model
        if model.classes:
            classes = [label(str(each)) for each in model.classes]
            return Targets(self.encoder.targets or ["y"], classes)
        if model.targets > 1:
            numbered = [f"y{i + 1}" for i in range(model.targets)]
        else:
            numbered = ["y"]
        names = self.encoder.targets or model.layout.outputs or numbered
        return Targets(names).as_learned(self.encoder)

    def changed(self, change: Callable[[Model], Model] | None) -> Self:
        """Returns it with both fits changed, as they must be for new animals."""
        if change is None:
            return self
        additive = self.additive and change(self.additive)
        return dataclasses.replace(self, model=change(self.model), additive=additive)

    def mean(self, rows: Rows) -> np.ndarray:
        """Returns the mean of `predictive`, which costs less than all of it."""
        return unknown_inputs.mean(self.encoder, self.model, rows.x, rows.gaps)

    def predictive(self, rows: Rows) -> Predictive:
        """Returns the distribution of y. A known variance of NaN takes the training rows' mean."""
        noise = rows.noise
        if noise is not None:
            targets = noise.shape[1]
            usual = jax.device_get(self.model).variances["noise"].reshape(-1, targets, targets)
            noise = np.where(np.isnan(noise), np.diagonal(usual.mean(axis=0)), noise)
        return unknown_inputs.predictive(self.encoder, self.model, rows.x, rows.gaps, noise)

    def predict(self, rows: Rows, level: float) -> Predictions:
        """Returns the predictions beside the rows' targets, with intervals at this level."""
        return Predictions.of(self.predictive(rows), self.model, rows.y, level)

    def impute(
        self, rows: Rows, is_seen: np.ndarray, weights: np.ndarray, level: float
    ) -> Predictions:
        """Predicts the training rows' cells that the fit has not seen, also from their others."""
        imputed = brnn.impute(self.model, rows.x, rows.y, observed=is_seen, weights=weights)
        return Predictions.of(imputed, self.model, rows.y, level)
