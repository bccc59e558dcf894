"""Bayesian regularized neural networks and clustering in JAX, each fit one compiled program."""

from jbrnn import brnn, compat, likelihoods, xcm
from jbrnn.brnn import (
    CrossValidation,
    Model,
    Options,
    Predictive,
    Selection,
    cross_validate,
    draw,
    draw_params,
    fit,
    leave_one_out,
    predict,
    predictive,
    select,
    summary,
)
from jbrnn.core.status import Status
from jbrnn.networks.additive import Parts
from jbrnn.networks.dense import Layers
from jbrnn.networks.network import Network

__version__ = "0.1.0"

__all__ = [
    "CrossValidation",
    "Layers",
    "Model",
    "Network",
    "Options",
    "Parts",
    "Predictive",
    "Selection",
    "Status",
    "brnn",
    "compat",
    "cross_validate",
    "draw",
    "draw_params",
    "fit",
    "leave_one_out",
    "likelihoods",
    "predict",
    "predictive",
    "select",
    "summary",
    "xcm",
]
