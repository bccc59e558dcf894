"""Scores on held-out rows."""

import numpy as np


def correlation(y: np.ndarray, predicted: np.ndarray) -> float:
    return np.corrcoef(y, predicted)[0, 1]


def rmse(y: np.ndarray, predicted: np.ndarray) -> float:
    return np.sqrt(np.mean((y - predicted) ** 2))


def coverage(y: np.ndarray, low: np.ndarray, high: np.ndarray) -> float:
    """In percent."""
    return 100 * np.mean((low <= y) & (y <= high))
