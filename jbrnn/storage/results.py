"""Saving and loading any fitted result."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jbrnn import baselines, upscale
from jbrnn.baselines.results import Baseline
from jbrnn.brnn import CrossValidation, Model, Predictive, Selection
from jbrnn.genetics.herds import GenomicModel
from jbrnn.likelihoods.base import Likelihood
from jbrnn.likelihoods.predictive.compound import Compound
from jbrnn.lsq.solution import Solution
from jbrnn.networks import modules
from jbrnn.networks.network import Network
from jbrnn.posterior import distribution
from jbrnn.posterior.function import Function
from jbrnn.runtime import cache, device
from jbrnn.storage import archive, code, privacy, records
from jbrnn.storage.archive import File, Refusal
from jbrnn.storage.code import Fitted
from jbrnn.storage.formulas import FormulaRecord, SavedAsFormula
from jbrnn.upscale import blocks
from jbrnn.xcm import Clusters

Result = (
    Model
    | Clusters
    | Selection
    | CrossValidation
    | Predictive
    | Baseline
    | upscale.Filters
    | GenomicModel
    | FormulaRecord
    | Solution
)


def save(
    path: File, result: Result | SavedAsFormula, *, notes: Mapping[str, Any] | None = None
) -> None:
    """Writes a result to one file, without pickle. An interrupted write leaves the old file.

    A file that holds training rows or genotypes can be read by its owner alone.

    Args:
        path: Where to, by custom with the ending .npz. Or an open binary file.
        result: What `fit`, `select`, `cross_validate`, `predictive`, `least_squares`,
            `mixed.fit`, `xcm.fit`, `upscale.fit` or a baseline returned.
        notes: Anything of your own that JSON can hold. `jbrnn.storage.notes` reads it back.

    Returns:
        Nothing.
    """
    if isinstance(result, SavedAsFormula):
        result = result.as_record()
    if not isinstance(result, Result):
        raise ValueError(
            f"save(path, result) takes the result of a fit, not a {type(result).__name__}. For "
            "an estimator, pass its model_; for a State, pass finish(state)."
        )
    if isinstance(result, Function):
        raise ValueError("The function's posterior is the model's, at some rows. Save the model.")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result)):
        raise ValueError("A file cannot be written under jit, vmap or grad. Save the result after.")
    try:
        notes = json.loads(json.dumps(dict(notes or {})))
    except (TypeError, ValueError) as error:
        raise ValueError(f"notes must be a dict of what JSON can hold: {error}.") from None
    arrays: dict[str, np.ndarray] = {}
    record = records.encode(_with_model(result, code.flattened), arrays)
    if (model := _model_in(result)) is not None and (outputs := code.probe(model)) is not None:
        arrays["probe"] = outputs
    if (outputs := _likelihood_probe(result)) is not None:
        arrays["likelihood_probe"] = outputs
    if (outputs := code.probe_kernels(model)) is not None:
        arrays["kernel_probe"] = outputs
    manifest = {"result": record, "probe": "probe" in arrays, "notes": notes}
    archive.write(path, manifest, arrays, private=privacy.training_data(result) is not None)
    if model is not None:
        cache.remember(_outline(model))


def load(
    path: File,
    *,
    dtype: DTypeLike | None = None,
    network: Network | None = None,
    activation: Callable[[Array], Array] | None = None,
) -> Any:
    """Reads what `save` wrote, in this release or an earlier one. It runs no code from the file.

    Args:
        path: A file's path, or an open binary file.
        dtype: float32 or float64, to convert to. Without x64, a float64 result needs it.
        network, activation: The model's own, if they were not built in. Files hold no code.

    Returns:
        The result that was saved.

    Raises:
        ValueError: For a file that is damaged, foreign, too large or from a newer release. An error
            in your own network or registered part comes out as it is.

    >>> import io
    >>> from jbrnn import xcm
    >>> clusters = xcm.fit(jax.random.key(0), [[0, 1], [1, 3], [6, 0], [8, 0]], 2)
    >>> file = io.BytesIO()
    >>> save(file, clusters)
    >>> float(load(io.BytesIO(file.getvalue())).inertia)
    4.5
    """
    result = read(path, dtype, network, activation)
    return result.on_markers() if isinstance(result, GenomicModel) else result


def read(
    path: File,
    dtype: DTypeLike | None = None,
    network: Network | None = None,
    activation: Callable[[Array], Array] | None = None,
) -> Any:
    """`load`, but the command's model of genotypes stays as it was saved."""
    if dtype is not None and (dtype := np.dtype(dtype)) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {dtype}.")
    network = modules.as_network(network)
    if network is not None and not isinstance(network, Network):
        raise ValueError(f"network must be a jbrnn.Network(init, apply), not {network!r}.")
    given = {"network": network, "activation": activation}

    def working(saved: np.dtype) -> np.dtype:
        wanted = saved if dtype is None else np.dtype(dtype)
        if jax.dtypes.canonicalize_dtype(wanted) != wanted:
            raise Refusal(
                'float64 needs jax.config.update("jax_enable_x64", True). Call that first, or '
                'pass dtype="float32" to round the result.'
            )
        return wanted

    def outside(kind: str, name: Any) -> Any:
        if kind == "dtype":
            return working(name)
        if kind == "code":
            if given[name] is None:
                raise Refusal(f"its {name} is your own. Pass it again, as load(path, {name}=...).")
            return given[name]
        if kind == "zeros":
            return _zeros(name.shape, working(name.dtype) if _is_float(name) else name.dtype)
        array = file.array(name)
        if name == "scores" and file.manifest["result"]["kind"] == "Selection":
            return array  # They are the host's.
        array = _cast(array, working(array.dtype)) if _is_float(array) else array
        return array if name in ("reference/calls", "reference/center") else jax.device_put(array)

    with archive.reading(path) as file:
        if "checkpoint" in file.manifest:
            raise Refusal("it is a checkpoint. For its result, run the fit that wrote it again.")
        if file.manifest["result"]["kind"] == "MixedModel":
            dtype = None  # Its calls turn float64 on for themselves.
            with jax.enable_x64(), cache.enabled():
                return records.decode(file.manifest["result"], outside).restored()
        result = _with_model(records.decode(file.manifest["result"], outside), code.restored)
        if not isinstance(result, Result):
            raise ValueError("it holds no result")
        if (model := _model_in(result)) is not None and file.manifest["probe"]:
            code.verify(model, file.array("probe"))
        outputs = _likelihood_probe(result, archive.users_code("likelihood"))
        if outputs is not None and not code.same(outputs, file.array("likelihood_probe")):
            raise Refusal("the likelihood registered is not the one that it was fitted with.")
        with archive.users_code("kernel"):
            outputs = code.probe_kernels(model)
        if outputs is not None and not code.same(outputs, file.array("kernel_probe")):
            raise Refusal(
                "the kernel registered is not the one that it was fitted with, or a Deep kernel's "
                "network is not."
            )
        _try_out(model or result)
        return result


def notes(path: File) -> dict[str, Any]:
    """The notes that were saved with a result.

    Args:
        path: As in `load`.

    Returns:
        What `save` got as `notes`, or an empty dict.
    """
    with archive.reading(path) as file:
        return dict(file.manifest["notes"])


def _model_in(result: Any) -> Fitted | None:
    model = result.model if isinstance(result, Selection | GenomicModel) else result
    return model if isinstance(model, Fitted) else None


def _likelihood_probe(result: Any, context: Any = None) -> np.ndarray | None:
    holder = _model_in(result) or getattr(result, "predictive", result)
    if not isinstance(holder, Model | Compound):
        return None
    assert isinstance(holder.likelihood, Likelihood)
    with context or contextlib.nullcontext():
        return code.probe_likelihood(holder.likelihood, holder.targets)


def _with_model(result: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(result, Selection):
        return result._replace(model=change(result.model))
    return change(result) if isinstance(result, Fitted) else result


def _is_float(array: np.ndarray | jax.ShapeDtypeStruct) -> bool:
    return array.dtype.kind == "f"


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size > min(archive.MOST_BYTES, device.host_memory() or size):
        raise ValueError("it asks for more zeros than memory holds")
    return jax.device_put(np.zeros(shape, dtype))


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    try:
        with np.errstate(over="raise", under="ignore"):
            return array.astype(dtype, copy=False)
    except FloatingPointError:
        raise Refusal(f"it holds numbers too large for {dtype}.") from None


def _outline(result: Any) -> Any:
    """All that `_try_out` depends on."""
    leaves, structure = jax.tree.flatten(result)
    return structure, [(np.shape(a), getattr(a, "dtype", None)) for a in leaves]


def _try_out(result: Result) -> None:
    """Traces a prediction, which fails if the arrays do not belong together."""
    if not isinstance(result, Model | Baseline | upscale.Filters):
        return
    if cache.remembers(outline := _outline(result)):
        return
    axes = result.status.ndim
    one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[axes:], a.dtype), result)
    if isinstance(one, upscale.Filters):
        if one.window not in (None, *blocks.WINDOWS) or one.weights.shape != (
            blocks.CLASSES,
            len(one.taps),
            4,
        ):
            raise ValueError("its filters do not fit their window")
    elif isinstance(one, Model):
        row = jax.ShapeDtypeStruct((1, *one.x_scaling.scale.shape), one.dtype)
        jax.eval_shape(distribution.at_rows, one, row)
    else:
        row = jax.ShapeDtypeStruct((1, baselines.prediction.inputs(one)), one.dtype)
        jax.eval_shape(baselines.prediction.at_rows, one, row)
    cache.remember(outline)
