"""A formula's predictions for the rows of a data frame."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jbrnn.brnn import Model
from jbrnn.latent import sparse_analysis
from jbrnn.pipeline.formula import effects
from jbrnn.pipeline.formula.components import Components
from jbrnn.pipeline.formula.design import Design, Rows
from jbrnn.pipeline.formula.random_part import keys_of
from jbrnn.pipeline.formula.variables import only
from jbrnn.pipeline.predictions import Predictions
from jbrnn.posterior import blocks


class Fitted(NamedTuple):
    """A design with the engine's model."""

    design: Design
    model: Model

    def with_more_animals(self, pedigree: Any) -> "Fitted":
        """Returns the same fit with more animals in its pedigrees, which have no records."""
        terms = list(self.design.random)
        kernels: list[Any] = list(self.model.terms.kernels)
        for key, frame in keys_of(pedigree, "pedigree", self.design.formula.bars).items():
            t = next(t for t, term in enumerate(terms) if key[0] in np.ravel(term.key))
            kinship = terms[t].kinship
            if kinship is None:
                raise ValueError(
                    f"pedigree adds to a model's own, and {key[0]!r} was fitted without."
                )
            kinship = kinship.with_more(frame)
            terms[t] = terms[t]._replace(kinship=kinship)
            kernels[t] = kernels[t].replace(relationships=kinship.related)
        new_terms = dataclasses.replace(self.model.terms, kernels=tuple(kernels))
        latent = sparse_analysis.for_other_terms(effects.posterior_of(self.model), new_terms)
        design = dataclasses.replace(self.design, random=tuple(terms))
        return Fitted(design, dataclasses.replace(self.model, latent=latent))

    def mean(self, rows: Rows) -> np.ndarray:
        """Returns y's mean or each class's probability, (n, c), with NaN for a row with a gap."""
        x, is_whole = _without_gaps(rows)
        mean = np.reshape(blocks.mean(self.model, x), (len(x), -1)) + rows.offsets[:, None]
        return np.where(is_whole[:, None], mean, np.nan)

    def predictions(self, rows: Rows, level: float) -> Predictions:
        """Returns the distribution of a new record in each row."""
        x, is_whole = _without_gaps(rows)
        traits = len(self.design.response.traits)
        predicted = blocks.predictive(self.model, x, self._noise(rows))
        unknown = np.full((len(x), traits), np.nan)
        predictions = Predictions.of(predicted, self.model, unknown, level)

        def finished(name: str) -> np.ndarray | None:
            values = getattr(predictions, name)
            if values is None:
                return None
            shift = rows.offsets[:, None] * (name != "sd")
            return np.where(is_whole[:, None], values + shift, np.nan)

        names = "predicted", "sd", "lower", "upper", "probs"
        return Predictions(unknown, **{name: finished(name) for name in names})  # type: ignore[arg-type]

    def observed(self, frame: pd.DataFrame) -> np.ndarray:
        """Returns the responses of some rows, (n, q), with NaN where they have none."""
        design = self.design
        traits = len(design.response.traits)
        names = [name for variable in design.formula.responses for name in variable.columns]
        if len(design.formula.responses) > traits or not set(names) <= set(map(str, frame.columns)):
            return np.full((len(frame), traits), np.nan)
        return design.response.read(design.formula, design.variables, only(frame, names))

    def _noise(self, rows: Rows) -> np.ndarray | None:
        """Returns each row's residual variances. An unknown site has the records' mean."""
        if not self.design.response.is_normal:
            return None
        by_site = np.diagonal(Components.of(self.design, self.model).residual[..., 0], 0, 1, 2)
        usual = np.average(by_site, axis=0, weights=self.design.site_counts)
        variances = np.where(rows.sites[:, None] >= 0, by_site[np.maximum(rows.sites, 0)], usual)
        return variances / np.where(rows.weights > 0, rows.weights, 1)[:, None]


def _without_gaps(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Returns x with ones in the place of any gaps, and which rows had none."""
    if not len(rows.x):
        raise ValueError("The data has no rows to predict.")
    is_finite = np.isfinite(rows.x)
    return np.where(is_finite, rows.x, 1), is_finite.all(axis=1) & np.isfinite(rows.offsets)
