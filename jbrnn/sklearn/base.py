"""What the estimators share: input, float64, seeds and pickling."""

import contextlib
import dataclasses
import io
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jbrnn import storage
from jbrnn.core import checks
from jbrnn.core.checks import Data
from jbrnn.core.status import Status
from jbrnn.pipeline import columns
from jbrnn.pipeline.predictions import Rows
from jbrnn.pipeline.roles import Roles
from jbrnn.runtime import cache
from jbrnn.storage import migrations, user_code
from jbrnn.tables import identifiers
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.encoding.encoder import Encoder, Impute
from jbrnn.tables.io import frames, reading
from jbrnn.tables.messages import listed, note
from jbrnn.tables.table import Table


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
            file = io.BytesIO()
            storage.save(file, self.model_)
            code = user_code.load_arguments(getattr(self.model_, "mean_function", None))
            state["model_"] = file.getvalue(), code
        if "_encoder" in state:
            state["_encoder"] = self._encoder.record()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(migrations.estimator_state(state))
        if "model_" in state:
            saved, users_code = state["model_"]
            with jax.enable_x64():
                state["model_"] = jax.device_get(storage.load(io.BytesIO(saved), **users_code))
        if "_encoder" in state:
            state["_encoder"] = Encoder(**state["_encoder"])
        super().__setstate__(state)

    def encode(self, X: Data) -> np.ndarray:
        """Returns the numbers that `model_` takes for these rows, for the rest of jbrnn."""
        return np.array(self._rows(X).x)

    def _training_table(self, x: Data, fewest: int) -> Table:
        """Forgets any earlier fit, and takes a data frame as it is and anything else as numbers."""
        self.__dict__.pop("model_", None)
        return self._table(x, reset=True, fewest=fewest)

    def _inputs(self, table: Table, exposure: str | None = None, *, keep_all: bool) -> Encoder:
        """Returns what each column is. Identifiers are left out, unless nothing else is there."""
        if self.impute not in (True, False, "auto"):
            raise ValueError(f'impute must be "auto", True or False, not {self.impute!r}.')
        has_identifiers = not keep_all and 0 < len(identifiers.find(table)) < len(table.names)
        roles = Roles(exposure=exposure, impute=self.impute)
        encoder = columns.inputs_of(table, roles, find_identifiers=has_identifiers)
        left_out = [name for name in encoder.identifiers if name not in encoder.inputs]
        if left_out:
            note(f"X: left out {listed(left_out)}, which names the rows and so is no input.")
        return encoder

    def _seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    def _keep(self, result: Any, encoder: Encoder) -> None:
        """Takes over a fit, and warns if it has not converged."""
        self._encoder = encoder
        self.means_ = np.array(encoder.means)
        self.model_ = jax.device_get(result)
        for status in map(Status, np.unique(self.model_.status)):
            if status not in (Status.CONVERGED, Status.EARLY_STOP):
                warnings.warn(f"{status.name}: {status.advice}", ConvergenceWarning, stacklevel=4)

    @property
    def _has_column_names(self) -> bool:
        """Whether the features have names worth keeping: the user's, or those of categories."""
        return hasattr(self, "feature_names_in_") or not self._encoder.is_plain

    def _rows(self, x: Data) -> Rows:
        check_is_fitted(self)
        return Rows.of(self._encoder.with_impute(self.impute), self._table(x, reset=False))

    def _table(self, x: Data, *, reset: bool, fewest: int = 1) -> Table:
        """An array of new rows may hold text if the training rows did."""
        x = checks.with_gaps_for_masks(x)
        is_frame = frames.is_frame(x) and x.shape[0] >= fewest and x.shape[1] > 0
        if not is_frame and (reset or self._encoder.is_plain or np.ndim(x) != 2):
            settings = {"ensure_all_finite": False, "ensure_min_samples": fewest}
            x = validate_data(self, x, reset=reset, dtype=np.float64, **settings)
            width = x.shape[1]
            table = Table("X", self._header, x, np.zeros(width, int), [None] * width)
        else:
            # Older releases of scikit-learn see no names in a newer Polars frame.
            header = pd.DataFrame(columns=x.columns) if is_frame else x
            validate_data(self, header, reset=reset, skip_check_array=True)
            frame = x if is_frame else pd.DataFrame(x)
            table = reading.keeping_labels(
                lambda dialect: frames.table_of("X", frame, self._header, dialect),
                Dialect(),
                {} if reset else self._encoder.labels,
            )
        return dataclasses.replace(table, line=int, is_file=False)

    @property
    def _header(self) -> tuple[str, ...]:
        if hasattr(self, "feature_names_in_"):
            return tuple(self.feature_names_in_)
        return tuple(f"x{j}" for j in range(self.n_features_in_))


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Within it, programs run in float64 and use the cache."""
    with jax.enable_x64(), cache.enabled():
        yield


def row_weights(sample_weight: Data | None, n: int) -> np.ndarray:
    if sample_weight is None:
        sample_weight = np.ones(n)
    weights = np.asarray(checks.with_gaps_for_masks(sample_weight))
    if weights.ndim == 0:
        weights = np.full(n, weights)
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (n,):
        raise ValueError(f"sample_weight must have shape ({n},), one a row, not {weights.shape}.")
    if (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight counts rows: no weight is negative, and not all are zero.")
    return weights
