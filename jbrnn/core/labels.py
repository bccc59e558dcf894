"""Class labels: from what users call their classes to the numbers 0 to k - 1, and back."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks
from jbrnn.core.checks import Data, Values
from jbrnn.runtime import compiling

MOST_CLASSES = 100


@dataclasses.dataclass(frozen=True)
class Labels:
    """The classes, in order."""

    values: tuple[Any, ...]
    kind: str  # NumPy's letter for their type, without which (False, True) would equal (0, 1).

    @classmethod
    def of(cls, values: Iterable[Any]) -> "Labels":
        array = _plain(np.array(list(values), object))
        if array.dtype.kind == "f" and all(abs(array) < 2**31) and all(array == np.round(array)):
            array = array.astype(int)
        return cls(tuple(array.tolist()), array.dtype.kind)

    @property
    def on_device(self) -> bool:
        """Whether a JAX array can hold them as they are."""
        if self.kind == "U":
            return False
        array = np.array(self.values)
        return all(array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) == array)

    def encode(self, y: Data, weights: Data | None = None, *, gaps: bool = False) -> Values:
        """Returns each row's class as a number, or -1.

        On the host, no class is an error unless the row has weight 0, or is empty under `gaps`.
        """
        if isinstance(y, Array):
            if not self.on_device:
                raise ValueError(f"y is a JAX array, which cannot hold the classes {self}.")
            return _encode(y, self)
        cells, missing = cells_of(y)
        codes = self.codes(cells, missing)
        counted = _counted(weights, len(cells)) & ~(gaps & missing.ravel())
        bad = np.flatnonzero((codes < 0).ravel() & counted)
        if len(bad) and not isinstance(weights, Array):
            if missing.flat[bad[0]]:
                raise ValueError(f"y has no class at row {bad[0]}. {checks.LEAVE_OUT}")
            raise ValueError(
                f"y holds {cells.flat[bad[0]].item()!r} at row {bad[0]}, which is not among the "
                f"classes {self}."
            )
        return codes

    def codes(self, cells: np.ndarray, missing: np.ndarray) -> np.ndarray:
        """Returns `encode` without its checks, for what `cells_of` gives."""
        known = np.array(self.values)
        if "U" in (cells.dtype.kind, self.kind):
            cells = cells.astype(str)
            known = known.astype(str)
        order = np.argsort(known)
        codes = order[np.searchsorted(known[order], cells).clip(max=len(known) - 1)]
        return np.where((known[codes] == cells) & ~missing, codes, -1).astype(np.int32)

    def decode(self, codes: Values) -> Values:
        """Returns the classes' own labels. Text comes back as a NumPy array.

        No class gives empty text, NaN, the least integer or False.
        """
        if self.on_device:
            return _decode(codes, self)
        if isinstance(codes, jax.core.Tracer):
            raise ValueError(
                f"A traced function cannot return the classes {self}. Use predictive(...).probs."
            )
        return np.array([*self.values, "" if self.kind == "U" else np.nan])[jax.device_get(codes)]

    def __str__(self) -> str:
        return ", ".join(map(repr, self.values[:12])) + ", ..." * (len(self.values) > 12)


def find(y: Data, weights: Data | None, k: int | None, *, ordered: bool) -> Labels:
    """Returns the classes of y: a pandas categorical's own, or else its sorted distinct values.

    Where y has fewer than k, and they are among 0 to k - 1 or 1 to k, the classes are those.
    """
    if isinstance(y, Array):
        if k is None:
            raise ValueError("y is a JAX array, so the likelihood needs the number of classes.")
        return Labels.of((False, True) if y.dtype == bool and k == 2 else range(k))
    cells, missing = (a.ravel() for a in cells_of(y))
    present = Labels.of(np.unique(cells[~missing & _counted(weights, len(cells))]))
    dtype = dtype_of(y)
    declared = Labels.of(dtype.categories) if hasattr(dtype, "categories") else None
    options = [present, Labels.of(np.unique(cells[~missing]))]
    if declared is not None:
        options.insert(0, declared)
    if present.kind == "b":
        options.insert(1, Labels.of((False, True)))
    elif k is not None and present.kind != "U":
        options[1:1] = [Labels.of(range(k)), Labels.of(range(1, k + 1))]
    for labels in options:
        size = len(labels.values)
        fits = 2 <= size <= MOST_CLASSES if k is None else size == k
        if fits and set(present.values) <= set(labels.values):
            if declared is not None:
                labels = Labels.of(value for value in declared.values if value in labels.values)
            in_doubt = ordered and labels.kind == "U" and not getattr(dtype, "ordered", False)
            if in_doubt:
                return Labels.of(by_value(labels.values, "Ordinal(labels=[...])"))
            return labels
    wanted = f"2 to {MOST_CLASSES}" if k is None else k
    raise ValueError(
        f"y has {len(present.values):,} distinct values ({present}), but the likelihood takes "
        f"{wanted} classes. If a class has no rows, name them all with its `labels=`."
    )


def dtype_of(y: Data) -> Any:
    """Returns the type of an array, of a series or of a data frame's first column."""
    if hasattr(y, "iloc") and y.ndim == 2:
        return y.dtypes.iloc[0]
    return getattr(y, "dtype", None)


def by_value(classes: Sequence[Any], argument: str) -> list[Any]:
    """Returns ordered classes from the lowest, or refuses words that nobody has put in order.

    Words that are not in the alphabet's order were listed so by the user. The order of two classes
    changes no probability.
    """
    try:
        return sorted(classes, key=float)
    except ValueError:
        if len(classes) > 2 and list(classes) == sorted(classes):
            raise ValueError(
                f"The ordered classes are words: {Labels.of(classes)}. Pass them from lowest to "
                f"highest, as {argument}."
            ) from None
        return list(classes)


def cells_of(y: Data) -> tuple[np.ndarray, np.ndarray]:
    """Returns y as numbers or as text, and where it is missing."""
    cells = np.asarray(y)
    if cells.dtype.kind in "US" and not isinstance(y, np.ndarray):
        cells = np.array(y, object)  # NumPy would turn a NaN among text into "nan".
    if cells.ndim == 0 or cells.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"y must hold one class for each row, (n,), not have shape {cells.shape}. For "
            "indicator columns, pass y.argmax(axis=1)."
        )
    missing = np.array(y.isna() if hasattr(y, "isna") else np.ma.getmaskarray(np.ma.array(y)))
    filled = cells[~missing]
    missing[~missing] = (filled != filled) | (
        filled.dtype == object and np.equal(filled, np.array(None))
    )
    known = _plain(cells[~missing])
    cells = np.zeros(cells.shape, known.dtype)
    cells[~missing] = known
    return cells, missing


def _plain(values: np.ndarray) -> np.ndarray:
    """Returns any array as booleans, numbers or text."""
    if values.dtype == object:
        values = np.array(values.tolist())
    if values.dtype.kind in "biuf":
        return values
    return values.astype(str)


def _counted(weights: Data | None, n: int) -> np.ndarray:
    """Returns which rows count, as far as the host knows. Bad weights are reported elsewhere."""
    if weights is not None:
        values = checks.as_numbers("weights", weights)
        if isinstance(values, np.ndarray) and values.shape == (n,) and (values > 0).any():
            return values > 0
    return np.ones(n, bool)


@compiling.program("labels")
def _encode(y: Array, labels: Labels) -> Array:
    whole = labels.kind != "f" and not jnp.issubdtype(y.dtype, jnp.floating)
    dtype = jax.dtypes.canonicalize_dtype(int) if whole else checks.working_dtype(y)
    matches = jnp.stack([y.astype(dtype) == np.array(value, dtype) for value in labels.values])
    return jnp.where(matches.any(axis=0), jax.lax.argmax(matches, 0, jnp.int32), -1)


@compiling.program("labels")
def _decode(codes: Array, labels: Labels) -> Array:
    no_class = False if labels.kind == "b" else None
    chosen = jnp.array(labels.values).at[codes]
    return chosen.get(mode="fill", fill_value=no_class, wrap_negative_indices=False)
