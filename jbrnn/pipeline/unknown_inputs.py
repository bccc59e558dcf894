"""Predictions for rows that lack an input, or whose category the model has not learned.

An unknown category is averaged over the training categories. Its indicators' means would do for a
linear model, but they lie between the categories, where a network has seen no row. A missing number
takes its mean, and the values that it may hide widen the interval.
"""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jbrnn.brnn import Model, Predictive
from jbrnn.core.gaps import LEVELS
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.likelihoods.heteroscedastic import Heteroscedastic
from jbrnn.posterior import blocks
from jbrnn.posterior.unknown_inputs import Draws, Lacking
from jbrnn.tables.encoding import calendar
from jbrnn.tables.encoding.encoder import Encoder

_CATEGORY_DRAWS = 64
_GAP_DRAWS = 2 * LEVELS


def predictive(
    encoder: Encoder,
    model: Model,
    x: np.ndarray,
    gaps: np.ndarray,
    noise: np.ndarray | None = None,
) -> Predictive:
    """Returns `jbrnn.predictive` of encoded rows, whose `gaps` are as the encoder gives them."""
    whole = blocks.predictive(model, x, noise)
    categories, filled = _masks(encoder, model, x, gaps)
    has_category = categories.any(axis=1)
    has_gap = filled.any(axis=1)
    for rows in np.flatnonzero(has_category), np.flatnonzero(has_gap & ~has_category):
        if not len(rows):
            continue
        masks = (mask[rows] if mask[rows].any() else None for mask in (categories, filled))
        draws = Draws(
            _category_draws(encoder, _averaged(encoder), _CATEGORY_DRAWS), _fills(encoder)
        )
        known = None if noise is None else noise[rows]
        part = blocks.with_unknown_inputs(model, Lacking(x[rows], *masks), draws, known)
        for of_whole, of_part in zip(*map(jax.tree.leaves, (whole, part)), strict=True):
            of_whole[rows] = of_part
    return whole


def mean(encoder: Encoder, model: Model, x: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Returns the mean of `predictive`, without its variances where they play no part."""
    categories, filled = _masks(encoder, model, x, gaps)
    is_number = isinstance(model.likelihood, Continuous | Heteroscedastic)
    is_linear = is_number and not np.any(getattr(model.y_scaling, "ceiling", 0))
    if categories.any() or (filled.any() and not is_linear):
        return np.asarray(predictive(encoder, model, x, gaps).mean)
    return blocks.mean(model, x)


def _masks(
    encoder: Encoder, model: Model, x: np.ndarray, gaps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the features of unknown categories, and all others that were filled in, like x."""
    categories, filled = np.zeros((2, *x.shape), bool)
    averaged = _averaged(encoder) if encoder.averages or not encoder.impute else {}
    for name, known in averaged.items():
        indicators, for_gaps = np.split(np.array(encoder.positions[name], int), [len(known)])
        is_unknown = (x[:, indicators] % 1).any(axis=1) & ~x[:, for_gaps].any(axis=1)
        categories[:, indicators] = is_unknown[:, None]
    if encoder.spreads is None:  # A saved model may not know what its gaps can hide.
        return categories, filled
    for position in np.flatnonzero(gaps.any(axis=0)).tolist():
        name = encoder.inputs[position]
        # Where gaps were common, the classes' probabilities for such rows have been learned.
        if not (model.classes and name in encoder.indicators):
            filled[:, encoder.positions[name]] = gaps[:, position, None]
    for name in set(encoder.fixed).intersection(encoder.categories):
        levels = encoder.positions[name]
        filled[:, levels] = (x[:, levels] % 1).any(axis=1, keepdims=True)
    return categories, filled & ~categories


def _averaged(encoder: Encoder) -> dict[str, Sequence[str]]:
    """A fixed effect is linear, so its means will do for the prediction."""
    return {name: known for name, known in encoder.categories.items() if name not in encoder.fixed}


def _category_draws(
    encoder: Encoder, categories: Mapping[str, Sequence[str]], count: int
) -> np.ndarray:
    """Returns a Latin hypercube of categories, (count, features), with exactly their means."""
    means = np.array(encoder.means)
    generator = np.random.default_rng(0)
    draws = np.zeros((count, len(means)))
    for name, known in categories.items():
        indicators = encoder.positions[name][: len(known)]
        quantiles = (generator.permutation(count) + 0.5) / count
        codes = np.searchsorted(np.cumsum(means[indicators]), quantiles)
        draws[:, indicators] = codes[:, None] == np.arange(len(indicators))
    return draws - draws.mean(axis=0) + means


def _fills(encoder: Encoder) -> np.ndarray:
    """Returns a Latin hypercube of rows without gaps, (_GAP_DRAWS, features)."""
    draws = _category_draws(encoder, encoder.categories, _GAP_DRAWS)
    generator = np.random.default_rng(1)
    spreads = encoder.spreads or {}
    for name in filter(spreads.__contains__, encoder.numeric):
        levels = np.resize(spreads[name], _GAP_DRAWS)
        draws[:, encoder.positions[name][0]] += generator.permutation(levels)
    for name, cycles in encoder.cycles.items():
        days, *others = encoder.positions[name]
        # Steps of the golden ratio of a week spread the draws over the weekdays and the hours.
        shifted = draws[:, days] + 7 * (np.arange(_GAP_DRAWS) * 0.618034 % 1)
        parts = calendar.features(shifted, cycles)
        draws[:, others[: parts.shape[1]]] = parts
    for name in encoder.indicators:
        draws[:, encoder.positions[name][-1]] = 0
    return draws
