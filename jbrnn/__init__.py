"""Bayesian regularized neural networks and clustering in JAX, each fit one compiled program."""

import importlib
from types import ModuleType

from jbrnn import (
    baselines,
    brnn,
    compat,
    distributed,
    genetics,
    kernels,
    likelihoods,
    lm,
    priors,
    storage,
    upscale,
    xcm,
)
from jbrnn.brnn import (
    CrossValidation,
    Model,
    Options,
    Predictive,
    Selection,
    components,
    condition,
    cross_validate,
    draw,
    draw_params,
    effects,
    fit,
    impute,
    laplace,
    leave_one_out,
    predict,
    predictive,
    select,
    summary,
)
from jbrnn.core.status import Status
from jbrnn.lsq.solving import Solution, least_squares
from jbrnn.networks.additive import Parts
from jbrnn.networks.dense import Layers
from jbrnn.networks.network import Network
from jbrnn.storage import load, save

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
    "Solution",
    "Status",
    "baselines",
    "brnn",
    "compat",
    "components",
    "condition",
    "cross_validate",
    "distributed",
    "draw",
    "draw_params",
    "effects",
    "fit",
    "genetics",
    "impute",
    "kernels",
    "laplace",
    "least_squares",
    "leave_one_out",
    "likelihoods",
    "lm",
    "load",
    "predict",
    "predictive",
    "priors",
    "save",
    "select",
    "storage",
    "summary",
    "upscale",
    "xcm",
]


def __getattr__(name: str) -> ModuleType:
    """These parts need their extras, so they are imported on first use."""
    if name in ("sklearn", "plot", "tables"):
        return importlib.import_module(f"jbrnn.{name}")
    raise AttributeError(f"module 'jbrnn' has no attribute {name!r}")
