"""Bayesian regularized neural networks and clustering in JAX, each fit one compiled program."""

from jbrnn import brnn, compat, xcm
from jbrnn.brnn import Model, Options, Predictive, fit, predict, predictive, summary
from jbrnn.core.status import Status
from jbrnn.networks.network import Network

__version__ = "0.1.0"

__all__ = [
    "Model",
    "Network",
    "Options",
    "Predictive",
    "Status",
    "brnn",
    "compat",
    "fit",
    "predict",
    "predictive",
    "summary",
    "xcm",
]
