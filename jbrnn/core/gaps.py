"""Missing inputs on the host, for the entry points that offer to fill them in."""

import numpy as np

LEVELS = 8
_MOST_ROWS = 4096
_FAR = 10.0  # Values are wild if they lie this many interquartile ranges from the median,
_WILD_FRACTION = 0.02  # are at most this fraction of their column,
_SQUEEZE = 5.0  # and multiply its deviation by more than this.


def wild(column: np.ndarray) -> np.ndarray:
    """Returns which of a column's values are so far from the rest that they swamp its moments."""
    known = column[~np.isnan(column)]
    nothing = np.zeros(len(column), bool)
    if not len(known):
        return nothing
    low, median, high = np.quantile(known, [0.25, 0.5, 0.75])
    is_far = abs(column - median) > _FAR * (high - low)
    if low == high or not 0 < is_far.sum() <= 1 + _WILD_FRACTION * len(known):
        return nothing
    return is_far & (known.std() > _SQUEEZE * np.nanstd(column[~is_far]))


def without_wild_values(x: np.ndarray) -> np.ndarray:
    """Returns x with gaps in place of any `wild` values. It is copied only if it has some."""
    sample = np.sort(x[:: -(-len(x) // 256)], axis=0)
    counts = np.count_nonzero(~np.isnan(sample), axis=0)
    low, high = np.take_along_axis(sample, np.stack([counts // 4, 3 * counts // 4]), axis=0)
    width = np.fmax.reduce(x, axis=0) - np.fmin.reduce(x, axis=0)
    tamed = x
    for j in np.flatnonzero((low < high) & (width > _FAR * (high - low))):
        is_wild = wild(x[:, j])
        if is_wild.any():
            if tamed is x:
                tamed = x.copy()
            tamed[is_wild, j] = np.nan
    return tamed


def means(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns each column's weighted mean over the values that it has, or 0 if it has none."""
    # Sums are taken from a column's first value, so that a constant's mean is exactly itself.
    origin, sums, counts = np.zeros((3, x.shape[1]))
    step = 1 + 2**22 // max(1, x.shape[1])
    for start in range(0, len(x), step):
        part = x[start : start + step]
        of_part = weights[start : start + step]
        known = np.isfinite(part) & (of_part > 0)[:, None]
        origin = np.where(counts > 0, origin, _first(part, known))
        sums += of_part @ np.where(known, part - origin, 0)
        counts += of_part @ known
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
    """Returns x with each NaN replaced by its column's value. It is copied only if it has any."""
    is_missing = np.isnan(x)
    if is_missing.any():
        return np.where(is_missing, values, x)
    return x


def _first(x: np.ndarray, known: np.ndarray) -> np.ndarray:
    return np.where(known.any(axis=0), x[known.argmax(axis=0), np.arange(x.shape[1])], 0)
