"""Predictions for rows whose category is not known: an average over the training categories.

The indicators' means would do for a linear model. They lie between the categories, where a network
has seen no row and may give anything.
"""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

import jbrnn
from jbrnn.brnn.posterior import prediction
from jbrnn.tables.encoder import Encoder

DRAWS = 64


def predictive(
    encoder: Encoder, model: jbrnn.Model, x: np.ndarray, noise: np.ndarray | None = None
) -> jbrnn.Predictive:
    """`jbrnn.predictive` of encoded rows. The categories' spread is part of the uncertainty."""
    found = jbrnn.predictive(model, x, noise=True if noise is None else noise)
    unknown = _features(encoder, x)
    if not len(rows := np.flatnonzero(unknown.any(axis=1))):
        return found
    padded = np.resize(rows, max(16, 1 << (len(rows) - 1).bit_length()))  # Few sizes to compile.
    known = None if noise is None else noise[padded]
    averaged = prediction.over_draws(model, x[padded], unknown[padded], _draws(encoder), known)

    def merged(whole: jax.Array, part: jax.Array) -> np.ndarray:
        (copy := np.array(whole))[rows] = np.asarray(part)[: len(rows)]
        return copy

    return jax.tree.map(merged, found, dataclasses.replace(averaged, _layout=found._layout))


def mean(encoder: Encoder, model: jbrnn.Model, x: np.ndarray) -> np.ndarray:
    if _features(encoder, x).any():
        return np.asarray(predictive(encoder, model, x).mean)
    return np.asarray(jbrnn.predict(model, x))


def _features(encoder: Encoder, x: np.ndarray) -> np.ndarray:
    """Like x: the indicators that hold means. Gaps with an indicator of their own were learned."""
    unknown = np.zeros(x.shape, bool)
    for name, known in _averaged(encoder).items() if encoder.averages or not encoder.impute else ():
        own, for_gaps = np.split(np.array(encoder.positions[name], int), [len(known)])
        between = (x[:, own] % 1).any(axis=1) & ~x[:, for_gaps].any(axis=1)
        unknown[:, own] = between[:, None]
    return unknown


def _averaged(encoder: Encoder) -> dict[str, Sequence[str]]:
    """A fixed effect is linear, so its means will do."""
    return {name: own for name, own in encoder.categories.items() if name not in encoder.fixed}


def _draws(encoder: Encoder) -> np.ndarray:
    """(DRAWS, features): a Latin hypercube of categories, shifted to have exactly their means."""
    means, generator = np.array(encoder.means), np.random.default_rng(0)
    draws = np.zeros((DRAWS, len(means)))
    for name, known in _averaged(encoder).items():
        own = encoder.positions[name][: len(known)]
        codes = np.searchsorted(np.cumsum(means[own]), (generator.permutation(DRAWS) + 0.5) / DRAWS)
        draws[:, own] = codes[:, None] == np.arange(len(own))
    return draws - draws.mean(axis=0) + means
