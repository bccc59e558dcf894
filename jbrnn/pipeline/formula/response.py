"""A formula's left side, with the likelihood that it has."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jbrnn import likelihoods
from jbrnn.likelihoods import Likelihood
from jbrnn.pipeline.formula import levels, syntax
from jbrnn.pipeline.formula.syntax import Formula
from jbrnn.pipeline.formula.variables import Variables
from jbrnn.tables.messages import listed, setting

GAUSSIAN = "gaussian"
BINOMIAL = "binomial"
ORDINAL = "ordinal"
POISSON = "poisson"
NEGATIVE_BINOMIAL = "negative-binomial"

_BY_CLASS: dict[type, str] = {
    likelihoods.Gaussian: GAUSSIAN,
    likelihoods.Bernoulli: BINOMIAL,
    likelihoods.Ordinal: ORDINAL,
    likelihoods.Poisson: POISSON,
    likelihoods.NegativeBinomial: NEGATIVE_BINOMIAL,
}
_ALIASES = {"bernoulli": BINOMIAL, "binary": BINOMIAL, "classes": BINOMIAL}
_MOST_TRAITS = 8
_MOST_CLASSES = 50


class Response(NamedTuple):
    """What is predicted.

    Attributes:
        family: The likelihood's name.
        traits: The responses' names. Successes beside failures are one trait.
        classes: Those of a binary or an ordered trait, from the lowest.
    """

    family: str
    traits: tuple[str, ...]
    classes: tuple[Any, ...] | None = None

    @classmethod
    def of(cls, formula: Formula, likelihood: Any, frame: pd.DataFrame) -> "Response":
        """Without a likelihood, numbers are normal, and two classes or ordered ones are such."""
        traits = tuple(variable.name for variable in formula.responses)
        column = syntax.column_of(formula.responses[0].node)
        values = Variables().values(formula.responses[0], frame)
        family = _family(likelihood, values if column and len(traits) == 1 else None)
        if len(traits) > _MOST_TRAITS or len(set(traits)) < len(traits):
            raise ValueError(f"cbind takes up to {_MOST_TRAITS} different responses.")
        if family == BINOMIAL and len(traits) == 2:
            return cls(family, traits[:1], (0, 1))
        if family != GAUSSIAN and len(traits) > 1:
            raise ValueError("Several traits need normal noise. Fit the others one at a time.")
        if family not in (BINOMIAL, ORDINAL):
            return cls(family, traits)
        return cls(family, traits, _classes(traits[0], values, family, likelihood))

    @property
    def is_normal(self) -> bool:
        return self.family == GAUSSIAN

    @property
    def is_count(self) -> bool:
        return self.family in (POISSON, NEGATIVE_BINOMIAL)

    def likelihood(self, exposure: int) -> Likelihood:
        """Returns the engine's, for classes by their positions and counts with this exposure."""
        if self.family == BINOMIAL:
            return likelihoods.Bernoulli()
        if self.family == ORDINAL:
            return likelihoods.Ordinal(labels=tuple(range(len(self.classes or ()))))
        if self.family == POISSON:
            return likelihoods.Poisson(exposure=exposure)
        if self.family == NEGATIVE_BINOMIAL:
            return likelihoods.NegativeBinomial(exposure=exposure)
        return likelihoods.Gaussian()

    def read(self, formula: Formula, variables: Variables, frame: pd.DataFrame) -> np.ndarray:
        """Returns the responses, (n, responses), with NaN for gaps. A class is its position."""
        if self.classes is not None and len(formula.responses) == 1:
            values = variables.values(formula.responses[0], frame)
            codes = levels.codes_among(pd.Index(self.classes), values)
            if np.any(codes == levels.NEW):
                stranger = values[codes == levels.NEW].iloc[0]
                raise ValueError(
                    f"{self.traits[0]} has {stranger!r}, which is not among its classes."
                )
            return np.where(codes < 0, np.nan, codes)[:, None]
        y = np.column_stack([variables.numbers(each, frame) for each in formula.responses])
        if not self.is_normal and np.any(y < 0):
            row = frame.index[int(np.any(y < 0, axis=1).argmax())] + 1
            raise ValueError(f"A count cannot be negative, and row {row} has one that is.")
        return y


def _family(likelihood: Any, values: pd.Series | None) -> str:
    if likelihood is None:
        if values is None or values.dtype.kind in "iufmM":
            return GAUSSIAN
        if getattr(values.dtype, "ordered", False):
            return ORDINAL
        return BINOMIAL if values.nunique() == 2 else GAUSSIAN
    if isinstance(likelihood, str):
        family = _ALIASES.get(likelihood.lower(), likelihood.lower().replace("_", "-"))
    elif getattr(likelihood, "exposure_column", None) is not None:
        raise ValueError("Write an exposure into the formula, as in offset(log(days)).")
    else:
        family = _BY_CLASS.get(type(likelihood), "")
    if family not in _BY_CLASS.values():
        raise ValueError(
            f"A formula's likelihood is one of {listed(_BY_CLASS.values())}, "
            f"not {likelihood!s:.60}."
        )
    return family


def _classes(name: str, values: pd.Series, family: str, likelihood: Any) -> tuple[Any, ...]:
    _, classes = levels.coded(values)
    given = getattr(likelihood, "labels", None)
    is_ordered = pd.api.types.is_numeric_dtype(classes.dtype) or getattr(
        values.dtype, "ordered", False
    )
    if given is not None:
        places = levels.codes_among(classes, pd.Series(list(given), dtype=object))
        if np.sum(places >= 0) < len(classes):
            lacking = np.delete(classes, places[places >= 0])
            raise ValueError(
                f"{name} has {listed(lacking, 3)}, which the order of its classes lacks."
            )
        classes = classes[places[places >= 0]]
    elif family == ORDINAL and not is_ordered:
        raise ValueError(
            f"The classes of {name} have no order. Make the column an ordered categorical, or pass "
            f"likelihoods.Ordinal(labels=...) or the command's {setting('order')}."
        )
    most = 2 if family == BINOMIAL else _MOST_CLASSES
    if not 2 <= len(classes) <= most:
        remedy = " For counts of successes, write cbind(successes, failures)." * (
            family == BINOMIAL
        )
        wanted = "2" if family == BINOMIAL else f"2 to {most}"
        raise ValueError(
            f"{name} has {len(classes):,} different values, and needs {wanted}.{remedy}"
        )
    return tuple(classes.tolist())
