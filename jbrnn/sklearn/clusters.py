"""Clustering by hyperbolic smoothing as an estimator."""

import dataclasses
from typing import Any, Self

import numpy as np
from jax import Array
from scipy.spatial import distance
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin

from jbrnn import xcm
from jbrnn.core import checks
from jbrnn.core.checks import Data
from jbrnn.sklearn.base import Estimator, row_weights
from jbrnn.tables.encoder import Impute

_OPTIONS = xcm.Options()


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class XCM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):
    """Stands in for `KMeans`, and finds lower sums of squares.

    Parameters:
        n_clusters: k.
        starts, stages, relocation, rounds: As in `jbrnn.xcm.Options`.
        impute: A gap in X takes its column's mean: with a warning for "auto", and without one for
            True. False makes it an error.
        random_state: A seed for the starts and the search.

    Attributes:
        cluster_centers_, labels_, inertia_: As in `KMeans`. A row of weight 0 that is not finite
            has the label -1.
        model_: The `jbrnn.xcm.Clusters`.
    """

    n_clusters: int = dataclasses.field(default=8, kw_only=False)
    starts: int = _OPTIONS.starts
    stages: int = _OPTIONS.stages
    relocation: bool = _OPTIONS.relocation
    rounds: Any = _OPTIONS.rounds
    impute: Impute = "auto"
    random_state: Any = None

    def fit(self, X: Data, y: None = None, sample_weight: Data | None = None) -> Self:
        """`sample_weight` counts rows: 2 is the row twice, and 0 leaves it out."""
        table, k = self._table(X, reset=True), checks.whole_number("n_clusters", self.n_clusters)
        if (n := len(table)) < k:
            raise ValueError(f"n_samples={n} must be at least n_clusters={k}.")
        names = ("starts", "stages", "relocation", "rounds")
        options = xcm.Options(**{name: getattr(self, name) for name in names})

        def fit(key: Array, x: Data, _: np.ndarray, weights: np.ndarray) -> xcm.Clusters:
            return xcm.fit(key, x, k, weights=weights, options=options)

        self._fit(fit, table, np.zeros(n), row_weights(sample_weight, n))
        unusable = np.isinf(table.values).any(axis=1)
        if not self.impute:
            unusable |= self._encoder.gaps(table, np.arange(n)).any(axis=1)
        x = self._encoder.finished(self._encoder.raw(table, np.flatnonzero(~unusable)))
        self.labels_ = np.full(n, -1, np.int32)
        self.labels_[~unusable] = self._at(xcm.predict, x)
        self.model_ = dataclasses.replace(self.model_, labels=self.labels_)
        self.cluster_centers_ = np.array(self.model_.centers)
        self.inertia_ = float(self.model_.inertia)
        self._n_features_out = k
        return self

    def predict(self, X: Data) -> np.ndarray:
        """Each row's nearest centre."""
        return np.asarray(self._at(xcm.predict, self._new_rows(X)))

    def transform(self, X: Data) -> np.ndarray:
        """Each row's distance to each centre."""
        return distance.cdist(self._new_rows(X), self.cluster_centers_)

    def score(self, X: Data, y: None = None, sample_weight: Data | None = None) -> float:
        """Minus the sum of squared distances from the rows to their centres."""
        x = self._new_rows(X)
        squares = np.sum((x - self.cluster_centers_[self._at(xcm.predict, x)]) ** 2, axis=1)
        return -float(row_weights(sample_weight, len(x)) @ squares)

    @property
    def _fewest_rows(self) -> int:
        return self.n_clusters
