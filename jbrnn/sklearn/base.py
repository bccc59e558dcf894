"""What the estimators share: input, float64, seeds and pickling."""

import io
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jbrnn import storage
from jbrnn.core import checks, gaps
from jbrnn.core.checks import Data
from jbrnn.core.status import Status
from jbrnn.sklearn import rows
from jbrnn.storage import code

T = TypeVar("T")

NUMBERS = {"dtype": np.float64, "ensure_all_finite": False}  # Checked later, with the weights.


class Estimator(BaseEstimator):
    """Its fitted result is `model_`, with NumPy arrays, so that it keeps float64 without x64."""

    impute: bool
    random_state: Any
    model_: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = bool(self.impute)
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __getstate__(self) -> dict[str, Any]:
        """The model travels in the format of `jbrnn.save`, which later releases read."""
        state = dict(super().__getstate__())
        if "model_" in state:
            storage.save(file := io.BytesIO(), self.model_)
            state["model_"] = file.getvalue(), code.own(getattr(self.model_, "_network", None))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "model_" in state:
            saved, own = state["model_"]
            with jax.enable_x64():
                state = state | {"model_": jax.device_get(storage.load(io.BytesIO(saved), **own))}
        super().__setstate__(state)

    def _fit(
        self, fit: Callable[..., Any], x: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> None:
        """Calls `fit(key, x, y, weights)` on the rows as `rows` arranges them."""
        self.__dict__.pop("model_", None)
        checks.check_finite("X", self._filled(x, 0), self._names, self._remedy, weights > 0)
        x, y, weights = rows.canonical(x, y, weights)
        self.means_ = gaps.means(x, weights)
        x, n = self._filled(x, self.means_), rows.size(max(len(x), self._fewest_rows), x.shape[1])
        x, y, weights = rows.padded(x, n), rows.padded(y, n), np.pad(weights, (0, n - len(y)))
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        with jax.enable_x64():
            named = x if self._names is None else checks.Named(x, self._names)
            self.model_ = jax.device_get(fit(jax.random.key(int(seed)), named, y, weights))
        for status in map(Status, np.unique(self.model_.status)):
            if status not in (Status.CONVERGED, Status.EARLY_STOP):
                warnings.warn(f"{status.name}: {status.advice}", ConvergenceWarning, stacklevel=3)

    def _new_rows(self, x: Data) -> np.ndarray:
        check_is_fitted(self)
        x = self._filled(validate_data(self, x, reset=False, **NUMBERS), self.means_)
        checks.check_finite("X", x, self._names, self._remedy)
        return x

    def _at(self, function: Callable[[Any, np.ndarray], T], x: np.ndarray) -> T:
        """`function(model, x)` as NumPy arrays, for rows that have been checked."""
        with jax.enable_x64():
            found = function(self.model_, rows.padded(x, rows.size(*x.shape)))
            return jax.tree.map(lambda a: np.array(a)[: len(x)], found)

    def _filled(self, x: np.ndarray, values: Any) -> np.ndarray:
        return gaps.fill(x, values) if self.impute else x

    @property
    def _fewest_rows(self) -> int:
        return 2

    @property
    def _names(self) -> checks.Names:
        names = getattr(self, "feature_names_in_", None)
        return None if names is None else tuple(names)

    @property
    def _remedy(self) -> str:
        return "Fill it in, or for NaN pass impute=True, which takes the training rows' mean."


def row_weights(sample_weight: Data | None, n: int) -> np.ndarray:
    weights = np.asarray(1.0 if sample_weight is None else sample_weight)
    weights = np.full(n, weights) if weights.ndim == 0 else weights
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (n,):
        raise ValueError(f"sample_weight must have shape ({n},), one a row, not {weights.shape}.")
    if (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight counts rows: no weight is negative, and not all are zero.")
    return weights
