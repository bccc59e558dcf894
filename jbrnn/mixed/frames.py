"""A mixed model's results as data frames."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from jbrnn.pipeline.formula.coding import INTERCEPT
from jbrnn.pipeline.formula.effects import Levels
from jbrnn.pipeline.formula.response import Response
from jbrnn.pipeline.predictions import Predictions
from jbrnn.tables.messages import listed


def prefixes(coefficients: Sequence[str], traits: Sequence[str]) -> list[str]:
    """Returns a name for each coefficient of each trait. A lone one and an intercept need none."""
    of_traits = traits if len(traits) > 1 else [""]
    of_coefficients = ["" if len(coefficients) == 1 or c == INTERCEPT else c for c in coefficients]
    return ["_".join(filter(None, (t, c))) for c in of_coefficients for t in of_traits]


def of(columns: Mapping[str, np.ndarray], names: Sequence[str], index: pd.Index) -> pd.DataFrame:
    """Returns a frame of arrays (rows, names). Several names stand before their columns."""
    starts = [f"{name}_" if name and len(names) > 1 else "" for name in names]
    by_title = {
        start + title: values[:, j]
        for j, start in enumerate(starts)
        for title, values in columns.items()
    }
    return pd.DataFrame(by_title, index)


def of_levels(levels: Levels, names: Sequence[str], index: pd.Index) -> pd.DataFrame:
    columns = {
        "value": levels.values,
        "error": np.sqrt(np.maximum(levels.error_variances, 0)),
        "reliability": np.clip(1 - levels.error_variances / levels.prior_variances, 0, 1),
        "rank": _ranks(-levels.values),
    }
    return of(columns, names, index)


def ranked(frame: pd.DataFrame, by: str, *, lowest_first: bool) -> pd.DataFrame:
    """Returns a frame of levels in the order of one column of values, with its ranks that way."""
    titles = [title for title in frame.columns if title.endswith("value")]
    title = next((each for each in titles if by in ("", each, each.removesuffix("_value"))), None)
    if title is None:
        raise ValueError(f"A ranking is by one of {listed(titles)}, not by {by!r}.")
    frame = frame.copy()
    if lowest_first:
        for each in titles:
            frame[each.removesuffix("value") + "rank"] = _ranks(frame[each].to_numpy())
    return frame.sort_values(title.removesuffix("value") + "rank")


def of_predictions(predictions: Predictions, response: Response, index: pd.Index) -> pd.DataFrame:
    fields = {name: getattr(predictions, name) for name in ("predicted", "sd", "lower", "upper")}
    columns = {name: values for name, values in fields.items() if values is not None}
    if response.classes is None or predictions.probs is None:
        return of(columns, response.traits, index)
    labels = np.array([*response.classes, None], object)
    by_title = {
        name: labels[np.nan_to_num(codes[:, 0], nan=-1).astype(int)]
        for name, codes in columns.items()
    }
    probabilities = zip(response.classes, predictions.probs.T, strict=True)
    return pd.DataFrame(by_title | {f"p_{label}": each for label, each in probabilities}, index)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Returns each value's place from the lowest, along the first axis."""
    return 1 + np.argsort(np.argsort(values, axis=0, kind="stable"), axis=0)
