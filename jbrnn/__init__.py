"""Second-order fits in JAX: networks, Gaussian processes, mixed models, least squares, clusters."""

import pkgutil
from typing import TYPE_CHECKING, Any

from jbrnn.runtime import process as _process  # It notes how the source stands now.

if TYPE_CHECKING:
    from jbrnn import (
        baselines,
        brnn,
        compat,
        distributed,
        genetics,
        kernels,
        latent,
        likelihoods,
        lm,
        priors,
        storage,
        upscale,
        xcm,
    )
    from jbrnn import mixed as mixed
    from jbrnn import plot as plot
    from jbrnn import sklearn as sklearn
    from jbrnn import tables as tables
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
        log_evidence,
        predict,
        predictive,
        select,
        summary,
    )
    from jbrnn.core.status import Status
    from jbrnn.lsq.solution import Solution
    from jbrnn.lsq.solving import least_squares
    from jbrnn.networks.additive import Parts
    from jbrnn.networks.dense import Layers
    from jbrnn.networks.network import Network
    from jbrnn.storage import load, save

__version__ = "0.2.0"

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
    "latent",
    "least_squares",
    "leave_one_out",
    "likelihoods",
    "lm",
    "load",
    "log_evidence",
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

# The module of each name that is neither a subpackage nor in `jbrnn.brnn`.
_MODULES = {
    "Layers": "jbrnn.networks.dense",
    "Network": "jbrnn.networks.network",
    "Parts": "jbrnn.networks.additive",
    "Solution": "jbrnn.lsq.solution",
    "Status": "jbrnn.core.status",
    "least_squares": "jbrnn.lsq.solving",
    "load": "jbrnn.storage",
    "save": "jbrnn.storage",
}
_SUBPACKAGES = (
    *("baselines", "brnn", "compat", "distributed", "genetics", "kernels", "latent"),
    *("likelihoods", "lm", "mixed", "plot", "priors", "sklearn", "storage", "tables"),
    *("upscale", "xcm"),
)


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that the command can answer without JAX."""
    if name in _SUBPACKAGES:
        return pkgutil.resolve_name(f"jbrnn.{name}:")
    if name not in __all__:
        raise AttributeError(f"module 'jbrnn' has no attribute {name!r}")
    with _process.without_garbage_collection():
        globals()[name] = pkgutil.resolve_name(f"{_MODULES.get(name, 'jbrnn.brnn')}:{name}")
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
