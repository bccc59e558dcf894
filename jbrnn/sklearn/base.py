"""What the estimators share: input, float64, seeds and pickling."""

import dataclasses
import io
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jbrnn import storage
from jbrnn.core import cache, checks, compiling, padding
from jbrnn.core.checks import Data
from jbrnn.core.status import Status
from jbrnn.storage import code
from jbrnn.tables import distinct, frames, identifiers, learning
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.encoder import Encoder, Impute
from jbrnn.tables.messages import listed, note
from jbrnn.tables.table import Table

T = TypeVar("T")


class Estimator(BaseEstimator):
    """Its fitted result is `model_`, with NumPy arrays, so that it keeps float64 without x64."""

    impute: Impute
    random_state: Any
    model_: Any
    _encoder: Encoder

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
        if "_encoder" in state:
            state["_encoder"] = self._encoder.record()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "model_" in state:
            saved, own = state["model_"]
            with jax.enable_x64():
                state = state | {"model_": jax.device_get(storage.load(io.BytesIO(saved), **own))}
        super().__setstate__(state)
        if "_encoder" in state:
            self._encoder = Encoder(**state["_encoder"])
        elif "means_" in state:  # An estimator that took only numbers.
            self._encoder = Encoder.of_numbers(self._header, self.means_, self.impute)

    def encode(self, X: Data) -> np.ndarray:
        """The numbers that `model_` takes for these rows, for use with the rest of jbrnn."""
        return np.array(self._new_rows(X))

    def _table(self, x: Data, *, reset: bool, fewest: int = 1) -> Table:
        """A data frame as it is, and anything else as numbers, unless the fit had other columns."""
        x = checks.with_gaps_for_masks(x)
        as_frame = frames.is_frame(x) and x.shape[0] >= fewest and x.shape[1] > 0
        if not as_frame and (reset or self._encoder.is_plain or np.ndim(x) != 2):
            settings = {"ensure_all_finite": False, "ensure_min_samples": fewest}
            x = validate_data(self, x, reset=reset, dtype=np.float64, **settings)
            count = x.shape[1]
            table = Table("X", self._header, x, np.zeros(count, int), [None] * count)
        else:
            # Older releases of scikit-learn see no names in a newer Polars frame.
            header = pd.DataFrame(columns=x.columns) if as_frame else x
            validate_data(self, header, reset=reset, skip_check_array=True)
            table = frames.table_of(
                "X", x if as_frame else pd.DataFrame(x), self._header, Dialect()
            )
        return dataclasses.replace(table, line=int, is_file=False)

    def _kinds(self, table: Table) -> Encoder:
        """A column of numbers keeps its place among the features, even if it names the rows."""
        if self.impute not in (True, False, "auto"):
            raise ValueError(f'impute must be "auto", True or False, not {self.impute!r}.')
        found = [] if self._takes_all_columns else identifiers.find(table)
        find = 0 < len(found) < len(table.names)
        encoder = learning.kinds(table, impute=self.impute, find_identifiers=find)
        if not (left_out := [name for name in encoder.identifiers if name not in encoder.inputs]):
            return encoder
        note(f"X: left out {listed(left_out)}, which names the rows and so is no input.")
        ignored = [name for name in left_out if not table.has_words(name)]
        inputs = [name for name in table.names if name in ignored or name not in left_out]
        return dataclasses.replace(encoder, inputs=inputs, ignored=ignored)

    def _fit(
        self, fit: Callable[..., Any], table: Table, y: np.ndarray, weights: np.ndarray
    ) -> None:
        """Calls `fit(key, x, y, weights)` on the rows as `distinct` arranges them."""
        self.__dict__.pop("model_", None)
        counted = np.flatnonzero(weights > 0)
        y, weights = y[counted], weights[counted]
        encoder = learning.from_rows(
            self._kinds(table),
            table,
            counted,
            weights,
            indicate=self._indicates_gaps,
            cycles=self._takes_cycles,
        )
        x = encoder.raw(table, counted)
        firsts, weights = distinct.merged(x, y, weights)
        x, y = x[firsts], y[firsts]
        learning.review(encoder, table, counted)
        self._encoder = encoder = encoder.with_means(x, weights).with_spreads(x)
        self.means_ = np.array(encoder.means)
        plain = encoder.is_plain and not hasattr(self, "feature_names_in_")
        named = checks.Named(encoder.finished(x), () if plain else encoder.features)
        named, weights = padding.table(named, weights, self._fewest_rows)
        self._run(lambda key: fit(key, named, padding.padded(y, len(named)), weights))

    def _run(self, fit: Callable[[jax.Array], Any]) -> None:
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        with jax.enable_x64(), cache.enabled():
            self.model_ = jax.device_get(fit(compiling.key(int(seed))))
        for status in map(Status, np.unique(self.model_.status)):
            if status not in (Status.CONVERGED, Status.EARLY_STOP):
                warnings.warn(f"{status.name}: {status.advice}", ConvergenceWarning, stacklevel=4)

    def _new_rows(self, x: Data) -> np.ndarray:
        return self._with_gaps(x)[0]

    def _with_gaps(self, x: Data) -> tuple[np.ndarray, np.ndarray]:
        """Returns the features of new rows, and which of their inputs were empty."""
        check_is_fitted(self)
        table = self._table(x, reset=False)
        encoder = self._encoder.with_impute(self.impute)
        rows = np.arange(len(table))
        return encoder.encode(table, rows), encoder.gaps(table, rows)

    def _at(self, function: Callable[..., T], *rows: np.ndarray) -> T:
        """`function(model, *rows)` in float64 and with the cache, for checked rows."""
        with jax.enable_x64(), cache.enabled():
            return function(self.model_, *rows)

    @property
    def _fewest_rows(self) -> int:
        return 2

    @property
    def _takes_all_columns(self) -> bool:
        return False

    @property
    def _indicates_gaps(self) -> bool:
        return False

    @property
    def _takes_cycles(self) -> bool:
        return False

    @property
    def _header(self) -> tuple[str, ...]:
        if hasattr(self, "feature_names_in_"):
            return tuple(self.feature_names_in_)
        return tuple(f"x{j}" for j in range(self.n_features_in_))


def row_weights(sample_weight: Data | None, n: int) -> np.ndarray:
    weights = np.asarray(
        1.0 if sample_weight is None else checks.with_gaps_for_masks(sample_weight)
    )
    weights = np.full(n, weights) if weights.ndim == 0 else weights
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (n,):
        raise ValueError(f"sample_weight must have shape ({n},), one a row, not {weights.shape}.")
    if (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight counts rows: no weight is negative, and not all are zero.")
    return weights
