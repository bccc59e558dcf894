"""Genotypes in one byte each, (markers, animals). They are in hundredths, so dosages fit too."""

import numpy as np

STEPS = 100  # In one allele.
MISSING = 255

_BLOCK = 2048  # Markers


def packed(counts: np.ndarray) -> np.ndarray:
    """Returns the bytes for counts from 0 to 2, which have NaN for a missing call."""
    return np.where(np.isnan(counts), MISSING, np.rint(counts * STEPS)).astype(np.uint8)


def unpacked(calls: np.ndarray) -> np.ndarray:
    """Undoes `packed`."""
    return np.where(calls == MISSING, np.nan, calls / STEPS)


def of_other_allele(calls: np.ndarray) -> np.ndarray:
    """Returns the calls as counts of each marker's other allele."""
    return np.where(calls == MISSING, calls, 2 * STEPS - calls)


def totals(calls: np.ndarray, mask: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Returns each marker's sum of counts over the animals in `mask`, and how many have a call."""
    sums, called = np.zeros((2, len(calls)))
    animals = calls.shape[1] if mask is None else np.count_nonzero(mask)
    for start in range(0, len(calls), _BLOCK):
        markers = slice(start, start + _BLOCK)
        # Zeroing the other animals is ten times quicker than indexing these.
        block = calls[markers] if mask is None else calls[markers] * mask
        missing = np.count_nonzero(block == MISSING, axis=1)
        sums[markers] = (block.sum(axis=1, dtype=np.int64) - MISSING * missing) / STEPS
        called[markers] = animals - missing
    return sums, called


def gaps(calls: np.ndarray) -> np.ndarray:
    """Returns how many calls each animal lacks."""
    parts = np.array_split(calls, 1 + len(calls) // _BLOCK)
    return np.sum([np.count_nonzero(part == MISSING, axis=0) for part in parts], axis=0)
