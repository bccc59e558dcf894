"""Missing inputs on the host, for the entry points that offer to fill them in."""

import numpy as np


def means(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each column's weighted mean over the values that it has, or 0 if it has none."""
    # Sums are taken from a column's first value, so that a constant's mean is exactly itself.
    (origin, sums, counts), step = np.zeros((3, x.shape[1])), max(1, 2**22 // x.shape[1])
    for start in range(0, len(x), step):
        part, own = x[start : start + step], weights[start : start + step]
        known = np.isfinite(part) & (own > 0)[:, None]
        origin = np.where(counts > 0, origin, _first(part, known))
        sums += own @ np.where(known, part - origin, 0)
        counts += own @ known
    return origin + sums / np.where(counts > 0, counts, 1)


def fill(x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """x with each NaN replaced by its column's value. It is copied only if it has any."""
    missing = np.isnan(x)
    return np.where(missing, values, x) if missing.any() else x


def _first(x: np.ndarray, known: np.ndarray) -> np.ndarray:
    return np.where(known.any(axis=0), x[known.argmax(axis=0), np.arange(x.shape[1])], 0)
