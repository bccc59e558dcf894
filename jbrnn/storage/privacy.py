"""What a saved result gives away of the data that it was fitted on."""

from typing import Any

from jbrnn.brnn import Model, Selection
from jbrnn.genetics.herds import GenomicModel
from jbrnn.lm.dual import DualCovariance
from jbrnn.lm.linearization import Updated


def training_data(result: Any) -> str | None:
    """Returns in words the training data that can be read from a result, if there is any."""
    if isinstance(result, GenomicModel):
        animals = result.reference.calls.shape[1]
        return f"the genotypes of {animals:,} animals and the training records"
    if isinstance(result, Selection):
        return training_data(result.model)
    if not isinstance(result, Model):
        return None
    if result._process is not None and result._process.spread is not None:
        return "some of the training rows"
    if result._process is not None or isinstance(result._covariance, DualCovariance):
        return "the training rows"
    if isinstance(result._covariance, Updated):
        return "the rows that were added"
    return None
