"""Turns results into JSON with arrays beside it, and back.

`kinds.py` defines records. A value's *path* is the keys and positions that lead to it from the
result, as in "params/weights/0", and an array is saved under its path. Reading builds only objects
of the listed kinds and of the classes that the user has registered, so a file cannot run any code.
"""

import dataclasses
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from jbrnn.core.parts import Part
from jbrnn.posterior.model import Model
from jbrnn.storage import kinds, latent_terms, models
from jbrnn.storage.archive import Refusal, users_code
from jbrnn.storage.kinds import Record

P = TypeVar("P", bound=type)

_FLOATS = {name: np.dtype(name) for name in ("float32", "float64")}
_DTYPES_OF_ZEROS = _FLOATS | {"int32": np.dtype("int32")}

_registered: dict[str, type] = {}


class Contents(Protocol):
    """Supplies what a file's JSON only refers to."""

    def array(self, name: str) -> Any:
        """Returns the array that was saved under this path."""

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """Returns an array of zeros that was saved as its shape."""

    def dtype(self, saved: np.dtype) -> np.dtype:
        """Returns the dtype that floats of the saved dtype are loaded in."""

    def code(self, name: str) -> Any:
        """Returns the user's "network" or "activation"."""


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


def encode(value: Any) -> tuple[Any, dict[str, np.ndarray]]:
    """Returns a value as JSON that `decode` reads, and the value's arrays by their paths."""
    encoder = _Encoder(is_for_a_file=True)
    return encoder.encode(value, ""), encoder.arrays


def describe(value: Any) -> Any:
    """Returns JSON that tells a value without arrays from others, but cannot be decoded.

    A part need not be registered for this, and a function counts by its name.
    """
    return _Encoder(is_for_a_file=False).encode(value, "")


def decode(encoded: Any, contents: Contents) -> Any:
    """Undoes `encode`."""

    def decode_entries(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: decode(entry, contents) for key, entry in entries.items()}

    if isinstance(encoded, list):
        return tuple(decode(item, contents) for item in encoded)
    if not isinstance(encoded, dict):
        return encoded
    kind = encoded["kind"]
    match kind:
        case "array":
            return contents.array(encoded["name"])
        case "code":
            return contents.code(encoded["name"])
        case "complex":
            real, imaginary = decode(encoded["parts"], contents)
            return jax.lax.complex(real, imaginary)
        case "zeros":
            return contents.zeros(tuple(encoded["shape"]), _DTYPES_OF_ZEROS[encoded["dtype"]])
        case "dtype":
            return contents.dtype(_FLOATS[encoded["name"]])
        case "dict":
            keys = decode(encoded["keys"], contents)
            values = decode(encoded["values"], contents)
            return dict(zip(keys, values, strict=True))
        case "list":
            return list(decode(encoded["values"], contents))
        case "Registered":
            return _registered_object(encoded["name"], decode_entries(encoded["fields"]))
    if kind in kinds.TABLE:
        return kinds.value_of(Record(kind, decode_entries(encoded)))
    if kind in models.KINDS:
        return models.model_of(Record(kind, decode_entries(encoded)))
    if kind in latent_terms.KINDS:  # It stays a record, until its model is built.
        return Record(kind, decode_entries(encoded))
    raise Refusal("it is damaged, or holds a kind of result from a newer release.")


@dataclasses.dataclass
class _Encoder:
    """Encodes a value and all that it holds, and collects the arrays."""

    is_for_a_file: bool
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def encode(self, value: Any, path: str) -> Any:
        record = _record_of(value)
        if record is not None:
            return {"kind": record.kind, **self._encode_entries(record.entries, path)}
        if self._is_of_users_class(value, path):
            return self._encode_users_object(value, path)
        if isinstance(value, jax.Array | np.ndarray):
            return self._encode_array(np.asarray(jax.device_get(value)), path)
        if isinstance(value, jax.ShapeDtypeStruct):
            return {"kind": "zeros", "shape": value.shape, "dtype": value.dtype.name}
        if isinstance(value, np.dtype):
            return {"kind": "dtype", "name": value.name}
        if isinstance(value, dict):  # Its values go by position, since a key may not suit a path.
            values = self._encode_items(value.values(), path)
            keys = [self.encode(key, _joined(path, "key")) for key in value]
            return {"kind": "dict", "keys": keys, "values": values}
        if isinstance(value, list) and self.is_for_a_file:
            return {"kind": "list", "values": self._encode_items(value, path)}
        if isinstance(value, tuple | list):
            return self._encode_items(value, path)
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if not self.is_for_a_file:
            return getattr(value, "__name__", type(value).__name__)
        if _is_path_of_code(path):
            return {"kind": "code", "name": _last_key(path)}
        raise ValueError(f"{path} is a {type(value).__name__}, which cannot be saved.")

    def _encode_entries(self, entries: dict[str, Any], path: str) -> dict[str, Any]:
        return {key: self.encode(entry, _joined(path, key)) for key, entry in entries.items()}

    def _encode_items(self, items: Any, path: str) -> list[Any]:
        return [self.encode(item, _joined(path, index)) for index, item in enumerate(items)]

    def _encode_array(self, array: np.ndarray, path: str) -> dict[str, Any]:
        if np.iscomplexobj(array):
            parts = np.stack([array.real, array.imag])
            return {"kind": "complex", "parts": self._encode_array(parts, _joined(path, "parts"))}
        self.arrays[path] = array
        return {"kind": "array", "name": path}

    def _is_of_users_class(self, value: Any, path: str) -> bool:
        """Returns whether a value that has no kind is kept as its class's name and its fields."""
        if isinstance(value, Part):
            return True
        if not self.is_for_a_file or _is_path_of_code(path):
            return False
        cls = type(value)
        return _has_fields(cls) and not cls.__module__.startswith("jbrnn.")

    def _encode_users_object(self, value: Any, path: str) -> dict[str, Any]:
        cls = type(value)
        if self.is_for_a_file and not _is_registered(cls):
            raise ValueError(f"To save this, first call jbrnn.storage.register({cls.__name__}).")
        fields = self._encode_entries(kinds.entries_of_registered(value), path)
        return {"kind": "Registered", "name": cls.__name__, "fields": fields}


def _record_of(value: Any) -> Record | None:
    """Returns the record of a value of any built-in kind."""
    if isinstance(value, Record):
        return value
    if isinstance(value, Model):
        return models.record_of(value)
    return kinds.record_of(value)


def _has_fields(cls: type) -> bool:
    """Returns whether a class is a dataclass or a named tuple."""
    return dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def _is_registered(cls: type) -> bool:
    """Classes are compared by name, since a notebook may define the same one again."""
    registered = _registered.get(cls.__name__)
    return registered is not None and registered.__qualname__ == cls.__qualname__


def _registered_object(name: str, entries: dict[str, Any]) -> Any:
    cls = _registered.get(name)
    if cls is None:
        raise Refusal(f"it has a {name} of your own. Call jbrnn.storage.register({name}).")
    field_of_key = {key: field for field, key in kinds.keys_of_class(cls).items()}
    fields = {field_of_key.get(key, key): value for key, value in entries.items()}
    with users_code(name):
        return cls(**fields)


def _joined(path: str, key: str | int) -> str:
    return f"{path}/{key}".lstrip("/")


def _last_key(path: str) -> str:
    return path.rpartition("/")[2]


def _is_path_of_code(path: str) -> bool:
    """Returns whether a path leads to a mean's network or activation, or to a kernel's network."""
    key = _last_key(path)
    if "network/" in path and key in ("network", "activation"):
        return True
    return "kernels/" in path and key == "network"
