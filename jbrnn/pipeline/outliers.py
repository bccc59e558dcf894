"""Wild targets, such as a mistyped one, which under normal noise would decide a whole fit."""

import numpy as np

from jbrnn.core import gaps
from jbrnn.likelihoods import StudentT
from jbrnn.tables.messages import note, setting

_EXTREME = 3.0  # In an input's standard deviations.
_MOST_EXAMINED = 32  # Wild rows whose neighbours are looked for.


def noise_for(x: np.ndarray, y: np.ndarray) -> StudentT | None:
    """Returns Student's t, with a note, if y has wild values that the features do not explain.

    Args:
        x: The features of the rows that count, (n, p).
        y: Their targets, (n,) or (n, outputs), with NaN in any empty cells.
    """
    for column in y.reshape(len(y), -1).T:
        is_wild = _wild(column)
        if is_wild.any() and not _is_explained(x, is_wild):
            note(
                f"The target has values far from all others, such as {column[is_wild][0]:g}, so "
                f"its noise is taken to be Student's t, which discounts them. If they belong in "
                f"the mean, pass {setting('likelihood', 'gaussian')}."
            )
            return StudentT()
    return None


def _wild(y: np.ndarray) -> np.ndarray:
    """The long tail of a positive y is not wild if the logarithm draws it in."""
    is_wild = gaps.wild(y)
    if is_wild.any() and np.nanmin(y) > 0:
        return is_wild & gaps.wild(np.log(y))
    return is_wild


def _is_explained(x: np.ndarray, is_wild: np.ndarray) -> bool:
    """Returns whether these rows have an extreme of some input to themselves, or lie together."""
    deviations = x.std(axis=0)
    z = (x - x.mean(axis=0)) / np.where(deviations > 0, deviations, 1)
    is_extreme = abs(z) > _EXTREME
    if np.any(2 * is_extreme[is_wild].sum(axis=0) > is_extreme.sum(axis=0)):
        return True
    rows = np.flatnonzero(is_wild)[:_MOST_EXAMINED]
    distances = np.sum(z**2, axis=1)[None] - 2 * z[rows] @ z.T
    distances[np.arange(len(rows)), rows] = np.inf
    return bool(is_wild[distances.argmin(axis=1)].mean() > 1 / 4)
