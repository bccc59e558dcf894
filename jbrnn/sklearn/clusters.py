"""Clustering by hyperbolic smoothing as an estimator."""

import dataclasses
from typing import Any, Self

import numpy as np
from scipy.spatial import distance
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.preprocessing import normalize
from sklearn.utils.validation import check_is_fitted, validate_data

from jbrnn import xcm
from jbrnn.core import checks
from jbrnn.core.checks import Data
from jbrnn.pipeline.table_clusters import Points, TableClusters
from jbrnn.sklearn.base import Estimator, row_weights, running
from jbrnn.tables.encoding import matrices
from jbrnn.tables.encoding.encoder import Encoder, Impute
from jbrnn.xcm import blocks, metrics

_OPTIONS = xcm.Options()


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class XCM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):
    """Stands in for `KMeans`, and finds lower sums of squares.

    A large array of float32, float16 or bfloat16 is fitted as it is, and anything else in float64.

    Parameters:
        n_clusters: k.
        metric: "euclidean", or "cosine" to cluster the rows' directions.
        quick: Whether to use `Options.quick()`, which takes about as long as k-means.
        starts, stages, relocation, rounds: As in `jbrnn.xcm.Options`.
        options: Any `jbrnn.xcm.Options`. It, `quick` and the four above exclude each other.
        impute: A gap in X takes its column's mean: with a warning for "auto", and without one for
            True. False makes it an error.
        random_state: A seed for the starts and the search.

    Attributes:
        cluster_centers_, labels_, inertia_: As in `KMeans`. A row of weight 0 that is not finite,
            or for cosines all zeros, has the label -1.
        n_iter_: How many rounds of relocation ran, or 1 if none did.
        model_: The `jbrnn.xcm.Clusters`.
    """

    n_clusters: int = dataclasses.field(default=8, kw_only=False)
    metric: str = "euclidean"
    quick: bool = False
    starts: int = _OPTIONS.starts
    stages: int = _OPTIONS.stages
    relocation: bool = _OPTIONS.relocation
    rounds: Any = _OPTIONS.rounds
    options: xcm.Options | None = None
    impute: Impute = "auto"
    random_state: Any = None

    def fit(self, X: Data, y: None = None, sample_weight: Data | None = None) -> Self:
        """`sample_weight` counts rows: 2 is the row twice, and 0 leaves it out."""
        k = checks.whole_number("n_clusters", self.n_clusters)
        checks.choice("metric", self.metric, metrics.NAMES)
        options = self._options
        points = self._large_array(X, sample_weight) or self._points(X, sample_weight)
        checked = np.asarray(points.x) if self.metric == "cosine" else points.x
        metrics.require_directions("X", checked, points.weights, self.metric)
        with running():
            fitted = TableClusters.fit(
                points, k, seed=self._seed(), metric=self.metric, options=options
            )
        self._keep(fitted.clusters, fitted.encoder)
        self.labels_ = np.where(self.model_.labels < k, self.model_.labels, -1)
        columns = self.model_.columns if self._has_column_names else None
        self.model_ = dataclasses.replace(self.model_, labels=self.labels_, columns=columns)
        self.cluster_centers_ = np.array(self.model_.centers, float)
        self.inertia_ = float(self.model_.inertia)
        self.n_iter_ = max(1, int(self.model_.rounds))
        self._n_features_out = k
        return self

    def predict(self, X: Data) -> np.ndarray:
        """Returns each row's nearest centre."""
        x = self._features(X)
        with running():
            return blocks.labels(self.model_, x)

    def memberships(self, X: Data, tau: float | None = None) -> np.ndarray:
        """Returns each row's share in each cluster, (n, k), as `jbrnn.xcm.memberships` does."""
        x = self._features(X)
        with running():
            return blocks.memberships(self.model_, x, tau)

    def transform(self, X: Data) -> np.ndarray:
        """Returns each row's distance to each centre. For cosines, rows are brought to length 1."""
        return distance.cdist(self._compared(self._features(X)), self.cluster_centers_)

    def score(self, X: Data, y: None = None, sample_weight: Data | None = None) -> float:
        """Returns minus the sum of squared distances from the rows to their centres."""
        x = self._features(X)
        with running():
            labels = blocks.labels(self.model_, x)
        offsets = self._compared(x) - self.cluster_centers_[labels]
        return -float(row_weights(sample_weight, len(x)) @ np.sum(offsets**2, axis=1))

    def _large_array(self, x: Data, sample_weight: Data | None) -> Points | None:
        """Takes a large array of narrow floats in its own precision and order, if it is whole."""
        if not matrices.is_large(x):
            return None
        weights = None if sample_weight is None else row_weights(sample_weight, len(x))
        encoder = matrices.encoder_of(x, self.impute, weights)
        if encoder is None:
            return None
        self.__dict__.pop("model_", None)
        validate_data(self, x, reset=True, skip_check_array=True)
        return Points(
            Encoder.of_numbers(self._header, np.array(encoder.means), self.impute), x, weights
        )

    def _points(self, x: Data, sample_weight: Data | None) -> Points:
        table = self._training_table(x, fewest=1)
        if len(table) < self.n_clusters:
            raise ValueError(
                f"n_samples={len(table)} must be at least n_clusters={self.n_clusters}."
            )
        weights = row_weights(sample_weight, len(table))
        return Points.of(table, self._inputs(table, keep_all=False), weights)

    def _features(self, x: Data) -> np.ndarray:
        check_is_fitted(self)
        if self._encoder.is_plain and matrices.is_large_and_finite(x):
            validate_data(self, x, reset=False, skip_check_array=True)
            x = np.asarray(x)
        else:
            x = self._rows(x).x
        metrics.require_directions("X", x, None, self.model_.metric)
        return x

    def _compared(self, x: np.ndarray) -> np.ndarray:
        x = np.asarray(x, float)
        if self.model_.metric == "cosine":
            return normalize(normalize(x, "max"))
        return x

    @property
    def _options(self) -> xcm.Options:
        checks.switch("quick", self.quick)
        given = {name: getattr(self, name) for name in ("starts", "stages", "relocation", "rounds")}
        chosen = [name for name, value in given.items() if value != getattr(_OPTIONS, name)][:1]
        if self.options is not None:
            chosen.insert(0, "options")
        if self.quick:
            chosen.insert(0, "quick")
        if len(chosen) > 1:
            raise ValueError(
                f"{chosen[0]} and {chosen[1]} exclude each other. Set everything in one place, as "
                "in options=jbrnn.xcm.Options.quick(stages=1)."
            )
        if self.quick:
            return xcm.Options.quick()
        return self.options or xcm.Options(**given)
