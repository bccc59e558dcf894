"""scikit-learn estimators. They work in float64 and leave JAX's settings as they are."""

from jbrnn.runtime import extras

extras.require("sklearn", "sklearn", "jbrnn.sklearn")

from jbrnn.sklearn.clusters import XCM  # noqa: E402
from jbrnn.sklearn.networks import BRNNClassifier, BRNNOrdinal, BRNNRegressor  # noqa: E402

__all__ = ["XCM", "BRNNClassifier", "BRNNOrdinal", "BRNNRegressor"]
