"""Clustering by hyperbolic smoothing (XCM): k-means's objective, and a better optimum of it."""

from jbrnn.xcm.entry_points import fit, memberships, objective, predict
from jbrnn.xcm.options import Options
from jbrnn.xcm.result import Clusters, History

__all__ = ["Clusters", "History", "Options", "fit", "memberships", "objective", "predict"]
