"""Saving and loading any fitted result."""

import dataclasses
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
from jbrnn.storage import archive, privacy, probes, records, user_code
from jbrnn.storage.archive import Archive, File, Refusal
from jbrnn.storage.formulas import FormulaRecord, SavedAsFormula
from jbrnn.storage.kinds import present
from jbrnn.storage.user_code import Fitted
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

_ARRAYS_ON_THE_HOST = ("reference/calls", "reference/center")  # Of a `GenomicModel`.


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
    record, arrays = records.encode(_with_model_changed(result, user_code.flattened))
    arrays |= _probes_of(result)
    manifest = {"result": record, "probe": "probe" in arrays, "notes": notes}
    archive.write(path, manifest, arrays, private=privacy.training_data(result) is not None)
    model = _model_in(result)
    if model is not None:
        cache.remember(_outline(model))  # Loading it again then needs no trial prediction.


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
    if isinstance(result, GenomicModel):
        return result.on_markers()
    return result


def read(
    path: File,
    dtype: DTypeLike | None = None,
    network: Network | None = None,
    activation: Callable[[Array], Array] | None = None,
) -> Any:
    """Does what `load` does, but leaves the command's model of genotypes as it was saved."""
    wanted_dtype = None
    if dtype is not None:
        wanted_dtype = np.dtype(dtype)
        if wanted_dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, not {wanted_dtype}.")
    network = modules.as_network(network)
    if network is not None and not isinstance(network, Network):
        raise ValueError(f"network must be a jbrnn.Network(init, apply), not {network!r}.")
    given_code = {"network": network, "activation": activation}

    with archive.reading(path) as file:
        if "checkpoint" in file.manifest:
            raise Refusal("it is a checkpoint. For its result, run the fit that wrote it again.")
        record = file.manifest["result"]
        if record["kind"] == "MixedModel":  # Its calls turn float64 on for themselves.
            with jax.enable_x64(), cache.enabled():
                return records.decode(record, _Contents(file, None, given_code)).restored()
        result = records.decode(record, _Contents(file, wanted_dtype, given_code))
        result = _with_model_changed(result, user_code.restored)
        if not isinstance(result, Result):
            raise ValueError("it holds no result")
        _require_same_code(result, file)
        _try_a_prediction(_model_in(result) or result)
        return result


def notes(path: File) -> dict[str, Any]:
    """Returns the notes that were saved with a result.

    Args:
        path: As in `load`.

    Returns:
        What `save` got as `notes`, or an empty dict.
    """
    with archive.reading(path) as file:
        return dict(file.manifest["notes"])


@dataclasses.dataclass(frozen=True)
class _Contents:
    """The `records.Contents` of an open file, in the dtype and with the code that `load` got."""

    file: Archive
    wanted_dtype: np.dtype | None
    given_code: dict[str, Any]

    def array(self, name: str) -> np.ndarray | Array:
        array = self.file.array(name)
        if name == "scores" and self.file.manifest["result"]["kind"] == "Selection":
            return array  # They are the host's, and keep their dtype.
        if array.dtype.kind == "f":
            array = _converted(array, self.dtype(array.dtype))
        if name in _ARRAYS_ON_THE_HOST:
            return array
        return jax.device_put(array)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        if dtype.kind == "f":
            dtype = self.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        if size > min(archive.MOST_BYTES, device.host_memory() or size):
            raise ValueError("it asks for more zeros than memory holds")
        return jax.device_put(np.zeros(shape, dtype))

    def dtype(self, saved: np.dtype) -> np.dtype:
        dtype = saved
        if self.wanted_dtype is not None:
            dtype = self.wanted_dtype
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise Refusal(
                'float64 needs jax.config.update("jax_enable_x64", True). Call that first, or '
                'pass dtype="float32" to round the result.'
            )
        return dtype

    def code(self, name: str) -> Any:
        if self.given_code[name] is None:
            raise Refusal(f"its {name} is your own. Pass it again, as load(path, {name}=...).")
        return self.given_code[name]


def _converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    try:
        with np.errstate(over="raise", under="ignore"):
            return array.astype(dtype, copy=False)
    except FloatingPointError:
        raise Refusal(f"it holds numbers too large for {dtype}.") from None


def _model_in(result: Any) -> Fitted | None:
    """Returns the model that a result is or holds, if it has one."""
    if isinstance(result, Selection | GenomicModel):
        result = result.model
    if isinstance(result, Fitted):
        return result
    return None


def _with_model_changed(result: Any, change: Callable[[Any], Any]) -> Any:
    """Returns the result with a change made to any model that can have a user's network."""
    if isinstance(result, Selection):
        return result._replace(model=change(result.model))
    if isinstance(result, Fitted):
        return change(result)
    return result


def _likelihood_in(result: Any) -> tuple[Likelihood, int] | None:
    """Returns any likelihood of a model or of predictions, with the number of columns in y."""
    holder = _model_in(result) or getattr(result, "predictive", result)
    if not isinstance(holder, Model | Compound):
        return None
    assert isinstance(holder.likelihood, Likelihood)
    return holder.likelihood, holder.targets


def _probes_of(result: Any) -> dict[str, np.ndarray]:
    """Returns the probes of any code of the user's, by their names in a file."""
    by_name = {}
    model = _model_in(result)
    if model is not None:
        by_name["probe"] = probes.of_network(model)
    likelihood_and_targets = _likelihood_in(result)
    if likelihood_and_targets is not None:
        by_name["likelihood_probe"] = probes.of_likelihood(*likelihood_and_targets)
    by_name["kernel_probe"] = probes.of_kernels(model)
    return present(**by_name)


def _require_same_code(result: Any, file: Archive) -> None:
    """Refuses a network, a likelihood or a kernel whose probe is not the one in the file."""
    model = _model_in(result)
    if model is not None and file.manifest["probe"]:
        probe = probes.of_network(model)
        if not probes.agree(probe, file.array("probe")):
            raise Refusal("the network or activation given is not the one that it was fitted with.")

    likelihood_and_targets = _likelihood_in(result)
    if likelihood_and_targets is not None:
        with archive.users_code("likelihood"):
            probe = probes.of_likelihood(*likelihood_and_targets)
        if probe is not None and not probes.agree(probe, file.array("likelihood_probe")):
            raise Refusal("the likelihood registered is not the one that it was fitted with.")

    with archive.users_code("kernel"):
        probe = probes.of_kernels(model)
    if probe is not None and not probes.agree(probe, file.array("kernel_probe")):
        raise Refusal(
            "the kernel registered is not the one that it was fitted with, or a Deep kernel's "
            "network is not."
        )


def _try_a_prediction(result: Result) -> None:
    """Traces a prediction, which fails if a file's arrays do not belong together."""
    if not isinstance(result, Model | Baseline | upscale.Filters):
        return
    outline = _outline(result)
    if cache.remembers(outline):
        return
    leading_axes = result.status.ndim

    def type_in_one_member(array: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape[leading_axes:], array.dtype)

    member = jax.tree.map(type_in_one_member, result)
    if isinstance(member, upscale.Filters):
        _require_filters_of_their_window(member)
    elif isinstance(member, Model):
        row = jax.ShapeDtypeStruct((1, *member.x_scaling.scale.shape), member.dtype)
        jax.eval_shape(distribution.at_rows, member, row)
    else:
        row = jax.ShapeDtypeStruct((1, baselines.prediction.inputs(member)), member.dtype)
        jax.eval_shape(baselines.prediction.at_rows, member, row)
    cache.remember(outline)


def _require_filters_of_their_window(filters: upscale.Filters) -> None:
    has_known_window = filters.window in (None, *blocks.WINDOWS)
    if not has_known_window or filters.weights.shape != (blocks.CLASSES, len(filters.taps), 4):
        raise ValueError("its filters do not fit their window")


def _outline(result: Any) -> Any:
    """Returns a result's structure, shapes and dtypes, which decide its trial prediction."""
    leaves, structure = jax.tree.flatten(result)
    return structure, [(np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves]
