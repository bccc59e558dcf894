"""Between results and JSON with arrays beside it. Only listed and registered kinds can be built.

The table of kinds and keys is the file format. A field can be renamed, by changing what follows
its key. Changing a key needs a new version and a migration, and the samples in tests/storage say
so. Adding a kind or an optional key needs neither.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jbrnn import baselines, brnn, kernels, likelihoods, priors, upscale, xcm
from jbrnn.brnn import model, process, variance_profile
from jbrnn.brnn.posterior import distributions
from jbrnn.core import jacobian, labels, scaling, warping
from jbrnn.core.parts import Part
from jbrnn.genetics import herds, markers
from jbrnn.kernels import terms
from jbrnn.lm import dual, iterative, linearization, primal
from jbrnn.networks import additive, constant, dense, fixed, network, subset
from jbrnn.priors import partition
from jbrnn.storage.archive import Refusal, users_code

P = TypeVar("P", bound=type)

# Each kind's class and keys. "key=field" is a key whose field has another name, and "?" marks one
# that is left out where the field has its default.
_MODEL = (
    "params alpha beta gamma log_evidence epochs status history rmse x_scaling y_scaling "
    "relevance thresholds pull=_occam shift=_shift count=_count covariance=_covariance "
    "dtype=_dtype network=_network likelihood=_likelihood prior=_prior members=_members "
    "layout=_layout standardize?=_standardize range?=_range pattern?=_pattern"
)
_NORMAL, _LENGTHS = "mean std outside? layout=_layout", "columns variance? length ard"
_PROCESS = (
    "terms x weights coupling root calibration offset beta share noise spread missed errors? "
    "profile?"
)
_TABLE: dict[str, tuple[Any, str]] = {
    # A kind of its own, which a release without kernels refuses and does not read in part.
    "KernelModel": (brnn.Model, f"{_MODEL} process=_process"),
    "Model": (brnn.Model, f"{_MODEL} process?=_process"),
    "Process": (process.Process, _PROCESS),
    "VarianceProfile": (
        variance_profile.VarianceProfile,
        "inputs means heights constant known columns",
    ),
    "CoupledProcess": (process.CoupledProcess, f"{_PROCESS} correlation mixing gains"),
    "Terms": (terms.Terms, "kernels variances correlations? names automatic beside_effects? rank?"),
    "LinearKernel": (kernels.Linear, "columns variance? center=_center norm=_norm"),
    "GaussianKernel": (kernels.Gaussian, _LENGTHS),
    "Matern52Kernel": (kernels.Matern52, _LENGTHS),
    "LaplaceKernel": (kernels.Laplace, _LENGTHS),
    "PiecewiseKernel": (kernels.Piecewise, f"{_LENGTHS} pieces knots=_knots heights=_heights"),
    "FactorKernel": (kernels.Factor, "columns variance?"),
    "GivenKernel": (kernels.Given, "columns variance? matrix rate?=_rate"),
    "ProductKernel": (kernels.Product, "columns? variance? parts"),
    "GenomicModel": (herds.GenomicModel, "model reference additive?"),
    "Reference": (
        markers.Reference,
        "calls center norm base squares similarity names offset scale? decay",
    ),
    "CentredGaussianKernel": (markers.CentredGaussian, "columns variance? base norm mean"),
    "Warped": (warping.Warped, "center scale inner outer"),
    "Logged": (warping.Logged, "center scale ceiling"),
    "Constant": (constant.Constant, "outputs"),
    "Fixed": (fixed.Fixed, "network columns"),
    "WithEffects": (fixed.WithEffects, "network effects"),
    "Broad": (priors.base.Broad, ""),
    "History": (brnn.History, "objective rmse log_evidence alpha beta gamma mu trials validation"),
    "Layout": (model.Layout, "columns y_is_column classes outputs"),
    "Labels": (labels.Labels, "values type=kind"),
    "Scaling": (scaling.Scaling, "center scale"),
    "Dense": (dense.Dense, "neurons outputs activation output_bias"),
    "Layers": (dense.Layers, "weights biases"),
    "Additive": (additive.Additive, "parts output_bias"),
    "Part": (additive.Part, "name columns network"),
    "Parts": (additive.Parts, "groups bias"),
    "Custom": (network.General, "network outputs"),
    "Subset": (subset.Subset, "network outputs chosen"),
    "Prior": (partition.Partition, "runs prior?"),
    "Run": (partition.Run, "name shape axes"),
    "Flat": (priors.Flat, ""),
    "Gaussian": (likelihoods.Gaussian, ""),
    "StudentT": (likelihoods.StudentT, "nu"),
    "Bernoulli": (likelihoods.Bernoulli, "k labels"),
    "Categorical": (likelihoods.Categorical, "k labels"),
    "Ordinal": (likelihoods.Ordinal, "k labels"),
    "Poisson": (likelihoods.Poisson, "exposure"),
    "NegativeBinomial": (likelihoods.NegativeBinomial, "exposure"),
    "Heteroscedastic": (likelihoods.Heteroscedastic, ""),
    "Sampled": (iterative.SampledCovariance, "root"),
    "Updated": (linearization.Updated, "base whitened gain root"),
    "Primal": (primal.PrimalCovariance, "root"),
    "Dual": (dual.DualCovariance, "root jacobian precision"),
    "Jacobian": (jacobian.Jacobian, "blocks"),
    "Block": (jacobian.Block, "slopes inputs first"),
    "Normal": (brnn.Predictive, _NORMAL),
    "Exponentiated": (distributions.Exponentiated, f"{_NORMAL} logs=_logs ceiling=_ceiling"),
    "Mixture": (
        distributions.Mixture,
        f"{_NORMAL} centers=_centers doubts=_stds scales=_scales noise=_noise",
    ),
    "Counted": (distributions.Counted, f"{_NORMAL} means=_means sizes=_sizes"),
    "Compound": (
        distributions.Compound,
        f"{_NORMAL} outputs=_outputs roots=_roots betas=_betas "
        "likelihood=_likelihood targets=_targets",
    ),
    "Probabilities": (
        distributions.Probabilities,
        f"{_NORMAL} logs=_logs ordered=_ordered",
    ),
    "CrossValidation": (brnn.CrossValidation, "predictive scores folds status epochs gamma labels"),
    "Selection": (brnn.Selection, "model scores"),
    "Clusters": (
        xcm.Clusters,
        "centers labels inertia sizes status history rounds columns metric? dtype=_dtype",
    ),
    "Stages": (xcm.History, "epsilon tau gamma objective inertia evaluations"),
    "Backprop": (
        baselines.Backprop,
        "params slope rate loss missed epochs status history x_scaling y_scaling columns "
        "network=_network dtype=_dtype",
    ),
    "Descent": (baselines.History, "loss missed"),
    "Perceptron": (
        baselines.Perceptron,
        "weights threshold missed epochs status columns dtype=_dtype",
    ),
    "Competitive": (
        baselines.Competitive,
        "centers labels inertia sizes epochs status columns dtype=_dtype",
    ),
    "Filters": (upscale.Filters, "weights counts shrinkage rmse status window"),
}
_NAMES = {cls: name for name, (cls, _) in _TABLE.items()}
_DTYPES = {name: np.dtype(name) for name in ("float32", "float64")}
_CODE = ("network", "activation")  # The keys that may hold a user's functions.

_registered: dict[str, type] = {}


def register(cls: P) -> P:
    """Lets `save` and `load` take a model with a part of your own. It can be a decorator.

    A file keeps the class's name and its fields, which may be numbers, text, arrays, tuples and
    dicts. It holds no code, so register the class again before loading.

    Args:
        cls: A subclass of `Kernel`, `Likelihood`, `Prior` or `lm.Covariance`. The other parts
            leave nothing in a model, and need no registering.

    Returns:
        The same class.
    """
    if not isinstance(cls, type) or not issubclass(cls, Part):
        raise ValueError(
            f"register takes a class of your own, such as a Likelihood's, not {cls!r}."
        )
    _registered[cls.__name__] = cls
    return cls


def keys(kind: str) -> dict[str, str]:
    """The attributes of one of the table's kinds, by their keys."""
    entries = (entry.partition("=") for entry in _TABLE[kind][1].split())
    return {key: field or key.removesuffix("?") for key, _, field in entries}


def encode(value: Any, arrays: dict[str, np.ndarray], path: str = "", *, load: bool = True) -> Any:
    """The value as JSON. Its arrays are added to `arrays`, named by where they are.

    Without `load` it only has to tell values apart, so any part and any function will do.
    """

    def within(part: Any, step: object) -> Any:
        return encode(part, arrays, f"{path}/{step}".lstrip("/"), load=load)

    if (kind := _NAMES.get(cls := type(value))) is not None:
        record = {"kind": (kind := "KernelModel" if getattr(value, "_process", None) else kind)}
        for key, field in keys(kind).items():
            content, default = getattr(value, field), _default(cls, field)
            if not key.endswith("?") or (
                content is not None if default is None else content != default
            ):
                record[key.removesuffix("?")] = within(content, key.removesuffix("?"))
        return record
    if isinstance(value, Part):
        if load and cls.__qualname__ != getattr(_registered.get(cls.__name__), "__qualname__", ""):
            raise ValueError(f"To save this, first call jbrnn.storage.register({cls.__name__}).")
        fields = (field.name for field in dataclasses.fields(value) if field.init)
        content = {name: within(getattr(value, name), name) for name in fields}
        return {"kind": "Registered", "name": cls.__name__, "fields": content}
    if isinstance(value, jax.Array | np.ndarray):
        arrays[path] = np.asarray(jax.device_get(value))
        return {"kind": "array", "name": path}
    if isinstance(value, np.dtype):
        return {"kind": "dtype", "name": value.name}
    if isinstance(value, dict):  # By position, since a user's key may not suit a file's name.
        values = [within(part, i) for i, part in enumerate(value.values())]
        return {"kind": "dict", "keys": list(value), "values": values}
    if isinstance(value, tuple) or (isinstance(value, list) and not load):
        return [within(part, i) for i, part in enumerate(value)]
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        return value.item() if isinstance(value, np.generic) else value
    if not load:
        return getattr(value, "__name__", cls.__name__)
    if (name := path.rpartition("/")[2]) in _CODE and "network/" in path:
        return {"kind": "code", "name": name}
    raise ValueError(f"{path} is a {cls.__name__}, which cannot be saved.")


def _default(cls: Any, field: str) -> Any:
    return cls._field_defaults.get(field) if issubclass(cls, tuple) else getattr(cls, field, None)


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
        case "Registered":
            if (cls := _registered.get(name := record["name"])) is None:
                raise Refusal(f"it has a {name} of your own. Call jbrnn.storage.register({name}).")
            fields = {key: decode(part, outside) for key, part in record["fields"].items()}
            with users_code(name):
                return cls(**fields)
        case kind if kind in _TABLE:
            found = {f: k for k, f in keys(kind).items() if k[-1] != "?" or k[:-1] in record}
            fields = {f: decode(record[k.removesuffix("?")], outside) for f, k in found.items()}
            return _TABLE[kind][0](**fields)
    raise Refusal("it is damaged, or holds a kind of result from a newer release.")
