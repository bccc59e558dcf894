"""Large arrays of narrow floats, such as embeddings, which a clustering takes without a table.

A table would hold them in float64, several times over.
"""

import contextlib
import pathlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbrnn.tables.encoding.encoder import Encoder, Impute

LEAST_VALUES = 2**22
_NARROW = (np.float32, np.float16, jnp.bfloat16)


def is_large(x: Any) -> bool:
    """Whether x is such an array."""
    is_array = isinstance(x, np.ndarray | jnp.ndarray) and not isinstance(x, np.ma.MaskedArray)
    return is_array and x.ndim == 2 and x.dtype in _NARROW and x.size >= LEAST_VALUES


def is_large_and_finite(x: Any) -> bool:
    """Whether x is such an array, without gaps."""
    return is_large(x) and all(np.isfinite(np.asarray(x[part])).all() for part in _parts(x))


def encoder_of(x: Any, impute: Impute, weights: np.ndarray | None = None) -> Encoder | None:
    """What leaves such an array as it is. None for anything else, and for one with gaps."""
    if not is_large(x):
        return None
    if weights is None:
        weights = np.ones(len(x))
    parts = _parts(x)
    with np.errstate(invalid="ignore"):
        means = sum(weights[part] @ np.asarray(x[part], float) for part in parts) / weights.sum()
    if np.isfinite(means).all():
        return Encoder.of_numbers(None, means, impute)
    return None


def mapped(path: pathlib.Path) -> np.ndarray | None:
    """A .npy file's array, left on the disk. The table's reader explains a file that fails."""
    if path.suffix.lower() == ".npy":
        with contextlib.suppress(OSError, ValueError, EOFError):
            return np.load(path, mmap_mode="r")
    return None


def mapped_for(path: pathlib.Path, encoder: Encoder) -> np.ndarray | None:
    """Such an array from a .npy file, if a model's encoder would leave it as it is."""
    if encoder.named or encoder.scales or encoder.missing or not encoder.is_plain:
        return None
    x = mapped(path)
    fits = x is not None and x.shape[1:] == (len(encoder.inputs),)
    return x if fits and is_large_and_finite(x) else None


def _parts(x: Any) -> list[slice]:
    size = -(-(2**20) // x.shape[1])
    return [slice(start, start + size) for start in range(0, len(x), size)]
