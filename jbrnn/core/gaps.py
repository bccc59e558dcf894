"""Missing inputs on the host, for the entry points that offer to fill them in."""

import numpy as np

LEVELS = 8
_MOST_ROWS = 4096
# Values are wild if they lie this many interquartile ranges from the median, are at most that share
# of their column, and multiply its deviation by more than `_SQUEEZE`.
_FAR, _WILD_SHARE, _SQUEEZE = 10.0, 0.02, 5.0


def wild(column: np.ndarray) -> np.ndarray:
    """Returns which of a column's values are so far from the rest that they swamp its moments."""
    known = column[~np.isnan(column)]
    nothing = np.zeros(len(column), bool)
    if not len(known):
        return nothing
    low, median, high = np.quantile(known, [0.25, 0.5, 0.75])
    is_far = abs(column - median) > _FAR * (high - low)
    if low == high or not 0 < is_far.sum() <= 1 + _WILD_SHARE * len(known):
        return nothing
    return is_far if known.std() > _SQUEEZE * np.nanstd(column[~is_far]) else nothing


def without_wild_values(x: np.ndarray) -> np.ndarray:
    """Returns x with gaps in place of any `wild` values. It is copied only if it has some."""
    sample = np.sort(x[:: -(-len(x) // 256)], axis=0)
    counts = np.count_nonzero(~np.isnan(sample), axis=0)
    low, high = np.take_along_axis(sample, np.stack([counts // 4, 3 * counts // 4]), axis=0)
    width = np.fmax.reduce(x, axis=0) - np.fmin.reduce(x, axis=0)
    tamed = x
    for j in np.flatnonzero((low < high) & (width > _FAR * (high - low))):
        if (is_wild := wild(x[:, j])).any():
            tamed = x.copy() if tamed is x else tamed
            tamed[is_wild, j] = np.nan
    return tamed


def means(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each column's weighted mean over the values that it has, or 0 if it has none."""
    # Sums are taken from a column's first value, so that a constant's mean is exactly itself.
    origin, sums, counts = np.zeros((3, x.shape[1]))
    step = 1 + 2**22 // max(1, x.shape[1])
    for start in range(0, len(x), step):
        part, own = x[start : start + step], weights[start : start + step]
        known = np.isfinite(part) & (own > 0)[:, None]
        origin = np.where(counts > 0, origin, _first(part, known))
        sums += own @ np.where(known, part - origin, 0)
        counts += own @ known
    return origin + sums / np.where(counts > 0, counts, 1)


def spreads(x: np.ndarray) -> np.ndarray:
    """Returns equally likely departures from each column's mean, with its variance, (LEVELS, p).

    They are the means of equal stretches of its sorted values, stretched to make up for what the
    averaging takes from the tails.
    """
    x = x[:: -(-len(x) // _MOST_ROWS)]
    counts = np.count_nonzero(~np.isnan(x), axis=0)
    ordered = np.nan_to_num(np.sort(x - means(x, np.ones(len(x))), axis=0))
    sums = np.cumsum(np.pad(ordered, ((1, 0), (0, 0))), axis=0)
    ends = np.rint(np.linspace(0, 1, LEVELS + 1)[:, None] * counts).astype(int)
    levels = np.diff(np.take_along_axis(sums, ends, axis=0), axis=0)
    levels /= np.maximum(np.diff(ends, axis=0), 1)
    wanted = np.linalg.norm(ordered, axis=0) / np.sqrt(np.maximum(counts, 1))
    reached = levels.std(axis=0)
    return (levels - levels.mean(axis=0)) * wanted / np.where(reached > 0, reached, 1)


def fill(x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """x with each NaN replaced by its column's value. It is copied only if it has any."""
    missing = np.isnan(x)
    return np.where(missing, values, x) if missing.any() else x


def _first(x: np.ndarray, known: np.ndarray) -> np.ndarray:
    return np.where(known.any(axis=0), x[known.argmax(axis=0), np.arange(x.shape[1])], 0)
