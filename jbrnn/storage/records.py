"""Between results and JSON with arrays beside it. Only listed and registered kinds can be built."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jbrnn.core.parts import Part
from jbrnn.posterior.model import Model
from jbrnn.storage import kinds, models, processes
from jbrnn.storage.archive import Refusal, users_code
from jbrnn.storage.kinds import Record

P = TypeVar("P", bound=type)

_DTYPES = {name: np.dtype(name) for name in ("float32", "float64")}
_CODE = ("network", "activation")  # The keys that may hold a user's functions.

_registered: dict[str, type] = {}


def register(cls: P) -> P:
    """Lets `save` and `load` take a model with a part of your own. It can be a decorator.

    A file keeps the class's name and its fields, which may be numbers, text, arrays, tuples,
    lists and dicts. It holds no code, so register the class again before loading.

    Args:
        cls: A subclass of `Kernel`, `Likelihood`, `Prior`, `lm.Covariance` or
            `latent.Factorization`. The other parts leave nothing in a model, and need no
            registering. Or a named tuple or dataclass that such a part's field or x holds.

    Returns:
        The same class.
    """
    if not isinstance(cls, type) or not _has_fields(cls):
        raise ValueError(
            f"register takes a class of your own, such as a Likelihood's, not {cls!r}."
        )
    _registered[cls.__name__] = cls
    return cls


def encode(value: Any, arrays: dict[str, np.ndarray], path: str = "", *, load: bool = True) -> Any:
    """Returns the value as JSON. Its arrays are added to `arrays`, named by where they are.

    Without `load` it only has to tell values apart, so any part and any function will do.
    """

    def within(part: Any, step: object) -> Any:
        return encode(part, arrays, f"{path}/{step}".lstrip("/"), load=load)

    cls = type(value)
    record = _record_of(value)
    if record is not None:
        entries = {key: within(content, key) for key, content in record.entries.items()}
        return {"kind": record.kind, **entries}
    is_users = _has_fields(cls) and not cls.__module__.startswith("jbrnn.")
    if isinstance(value, Part) or (is_users and load and not _is_code(path)):
        if load and cls.__qualname__ != getattr(_registered.get(cls.__name__), "__qualname__", ""):
            raise ValueError(f"To save this, first call jbrnn.storage.register({cls.__name__}).")
        entries = kinds.entries_of_registered(value)
        fields = {key: within(content, key) for key, content in entries.items()}
        return {"kind": "Registered", "name": cls.__name__, "fields": fields}
    if isinstance(value, jax.Array | np.ndarray) and np.iscomplexobj(value):
        parts = np.asarray(jax.device_get(value))
        return {"kind": "complex", "parts": within(np.stack([parts.real, parts.imag]), "parts")}
    if isinstance(value, jax.Array | np.ndarray):
        arrays[path] = np.asarray(jax.device_get(value))
        return {"kind": "array", "name": path}
    if isinstance(value, jax.ShapeDtypeStruct):
        return {"kind": "zeros", "shape": value.shape, "dtype": value.dtype.name}
    if isinstance(value, np.dtype):
        return {"kind": "dtype", "name": value.name}
    if isinstance(value, dict):  # By position, since a user's key may not suit a file's name.
        values = [within(part, i) for i, part in enumerate(value.values())]
        return {"kind": "dict", "keys": [within(key, "key") for key in value], "values": values}
    if isinstance(value, tuple) or (isinstance(value, list) and not load):
        return [within(part, i) for i, part in enumerate(value)]
    if isinstance(value, list):
        return {"kind": "list", "values": [within(part, i) for i, part in enumerate(value)]}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if not load:
        return getattr(value, "__name__", cls.__name__)
    if _is_code(path):
        return {"kind": "code", "name": path.rpartition("/")[2]}
    raise ValueError(f"{path} is a {cls.__name__}, which cannot be saved.")


def decode(encoded: Any, outside: Callable[[str, Any], Any]) -> Any:
    """Undoes `encode`. `outside(kind, name)` gives the arrays, the dtype and the user's code."""
    if isinstance(encoded, list):
        return tuple(decode(part, outside) for part in encoded)
    if not isinstance(encoded, dict):
        return encoded
    match encoded["kind"]:
        case "array" | "code" as kind:
            return outside(kind, encoded["name"])
        case "complex":
            return jax.lax.complex(*decode(encoded["parts"], outside))
        case "zeros":
            dtype = np.dtype("int32") if encoded["dtype"] == "int32" else _DTYPES[encoded["dtype"]]
            return outside("zeros", jax.ShapeDtypeStruct(encoded["shape"], dtype))
        case "dtype":
            return outside("dtype", _DTYPES[encoded["name"]])
        case "dict":
            keys = decode(encoded["keys"], outside)
            return dict(zip(keys, decode(encoded["values"], outside), strict=True))
        case "list":
            return list(decode(encoded["values"], outside))
        case "Registered":
            return _registered_part(encoded["name"], _decoded_entries(encoded["fields"], outside))
        case kind if kind in kinds.TABLE:
            return kinds.value_of(Record(kind, _decoded_entries(encoded, outside)))
        case kind if kind in models.MODELS:
            return models.model_of(Record(kind, _decoded_entries(encoded, outside)))
        case kind if kind in processes.KINDS:
            return Record(kind, _decoded_entries(encoded, outside))
    raise Refusal("it is damaged, or holds a kind of result from a newer release.")


def _has_fields(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def _is_code(path: str) -> bool:
    """Returns whether a place is that of the functions of a mean's network or of a kernel's."""
    _, _, name = path.rpartition("/")
    return (name in _CODE and "network/" in path) or (name == "network" and "kernels/" in path)


def _record_of(value: Any) -> Record | None:
    if isinstance(value, Record):
        return value
    if isinstance(value, Model):
        return models.record_of(value)
    return kinds.record_of(value)


def _decoded_entries(encoded: dict[str, Any], outside: Callable[[str, Any], Any]) -> dict[str, Any]:
    return {key: decode(part, outside) for key, part in encoded.items()}


def _registered_part(name: str, entries: dict[str, Any]) -> Any:
    cls = _registered.get(name)
    if cls is None:
        raise Refusal(f"it has a {name} of your own. Call jbrnn.storage.register({name}).")
    fields = {key: field for field, key in kinds.keys_of_class(cls).items()}
    with users_code(name):
        return cls(**{fields.get(key, key): value for key, value in entries.items()})
