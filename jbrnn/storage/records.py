"""Between results and JSON with arrays beside it. Only the kinds listed here can be built.

The kinds' names and their fields' names are the file format. Changing one needs a new version
and a migration, and the samples in tests/storage say so. Adding a kind needs neither.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jbrnn import baselines, brnn, upscale, xcm
from jbrnn.brnn import distributions, dual, model, primal, priors
from jbrnn.brnn.likelihoods import classes, numbers
from jbrnn.core import jacobian, labels, scaling
from jbrnn.networks import additive, dense, network
from jbrnn.storage.archive import Refusal

KINDS: dict[str, Any] = {
    "Model": brnn.Model,
    "History": brnn.History,
    "Layout": model.Layout,
    "Labels": labels.Labels,
    "Scaling": scaling.Scaling,
    "Dense": dense.Dense,
    "Layers": dense.Layers,
    "Additive": additive.Additive,
    "Part": additive.Part,
    "Parts": additive.Parts,
    "Custom": network.General,
    "Prior": priors.Prior,
    "Run": priors.Run,
    "Gaussian": numbers.Gaussian,
    "StudentT": numbers.StudentT,
    "Bernoulli": classes.Bernoulli,
    "Categorical": classes.Categorical,
    "Ordinal": classes.Ordinal,
    "Primal": primal.PrimalCovariance,
    "Dual": dual.DualCovariance,
    "Jacobian": jacobian.Jacobian,
    "Block": jacobian.Block,
    "Normal": brnn.Predictive,
    "Mixture": distributions.Mixture,
    "Probabilities": distributions.Probabilities,
    "CrossValidation": brnn.CrossValidation,
    "Selection": brnn.Selection,
    "Clusters": xcm.Clusters,
    "Stages": xcm.History,
    "Backprop": baselines.Backprop,
    "Descent": baselines.History,
    "Perceptron": baselines.Perceptron,
    "Competitive": baselines.Competitive,
    "Filters": upscale.Filters,
}
_NAMES = {kind: name for name, kind in KINDS.items()}
_DTYPES = {name: np.dtype(name) for name in ("float32", "float64")}


def encode(value: Any, arrays: dict[str, np.ndarray], path: str = "") -> Any:
    """The value as JSON. Its arrays are added to `arrays`, named by where they are."""

    def within(part: Any, step: object) -> Any:
        return encode(part, arrays, f"{path}/{step}".lstrip("/"))

    if type(value) in _NAMES:
        fields = _fields(type(value)).items()
        return {"kind": _NAMES[type(value)]} | {n: within(getattr(value, f), n) for n, f in fields}
    if isinstance(value, jax.Array | np.ndarray):
        arrays[path] = np.asarray(jax.device_get(value))
        return {"kind": "array", "name": path}
    if isinstance(value, np.dtype):
        return {"kind": "dtype", "name": value.name}
    if isinstance(value, dict):  # By position, since a user's key may not suit a file's name.
        values = [within(part, i) for i, part in enumerate(value.values())]
        return {"kind": "dict", "keys": list(value), "values": values}
    if isinstance(value, tuple):
        return [within(part, i) for i, part in enumerate(value)]
    if isinstance(value, network.Network) or callable(value):
        return {"kind": "code", "name": "activation" if callable(value) else "network"}
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        return value.item() if isinstance(value, np.generic) else value
    raise ValueError(f"{path} is a {type(value).__name__}, which cannot be saved.")


def decode(record: Any, outside: Callable[[str, Any], Any]) -> Any:
    """Undoes `encode`. `outside(kind, name)` gives the arrays, the dtype and the user's code."""
    if isinstance(record, list):
        return tuple(decode(part, outside) for part in record)
    if not isinstance(record, dict):
        return record
    match record["kind"]:
        case "array" | "code" as kind:
            return outside(kind, record["name"])
        case "dtype":
            return outside("dtype", _DTYPES[record["name"]])
        case "dict":
            return dict(zip(record["keys"], decode(record["values"], outside), strict=True))
    if (kind := KINDS.get(record["kind"])) is None:
        raise Refusal("it is damaged, or holds a kind of result from a newer release.")
    return kind(**{f: decode(record[name], outside) for name, f in _fields(kind).items()})


def _fields(kind: Any) -> dict[str, str]:
    """The attributes by their names in a file, where "kind" is taken."""
    names = kind._fields if issubclass(kind, tuple) else [f.name for f in dataclasses.fields(kind)]
    return {"type" if name == "kind" else name.lstrip("_"): name for name in names}
