"""What a saved result gives away of the data that it was fitted on."""

from typing import Any

import numpy as np

from jbrnn.brnn import Model, Selection
from jbrnn.genetics.herds import GenomicModel
from jbrnn.lm.covariance import UpdatedCovariance
from jbrnn.lm.dual import DualCovariance
from jbrnn.posterior import members
from jbrnn.storage.formulas import FormulaRecord, SavedAsFormula


def training_data(result: Any) -> str | None:
    """Returns in words the training data that can be read from a result, if there is any."""
    if isinstance(result, GenomicModel):
        animals = result.reference.calls.shape[1]
        return f"the genotypes of {animals:,} animals and the training records"
    if isinstance(result, FormulaRecord | SavedAsFormula):
        return "the training records and any pedigree"
    if isinstance(result, Selection):
        return training_data(result.model)
    if not isinstance(result, Model):
        return None
    if result.latent is not None and not result.latent.keeps_rows:
        return "some of the training rows"
    covariances = [result.covariance]
    if result.ridge is not None and np.any(members.choices_of_ridge(result)):
        covariances.append(result.ridge.covariance)
    if result.latent is not None or any(isinstance(each, DualCovariance) for each in covariances):
        return "the training rows"
    if any(isinstance(each, UpdatedCovariance) for each in covariances):
        return "the rows that were added"
    return None
