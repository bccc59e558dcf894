"""The values that a user's function reads from outside its arguments.

JAX compiles those in, and would go on using them after they have changed. So they are part of what
identifies a compiled function.
"""

import contextlib
import dis
import functools
import hashlib
import numbers
import types
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

_digests: dict[int, bytes] = {}  # Of the NumPy arrays that have been read, by their identity.


def fingerprint(read: list[Any]) -> Hashable:
    """Returns something that changes with any of a function's `values`."""
    return tuple(map(_identity, read))


def values(function: Any) -> Iterator[Any]:
    """Yields the numbers, texts and arrays in a function's globals, closure and attributes.

    The search follows the containers that hold them, and the functions and objects of the
    function's own module. What a library holds is taken to be constant.
    """
    module = getattr(getattr(function, "func", function), "__module__", None)
    waiting = [function]
    seen = set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, numbers.Number | str | np.ndarray | jax.Array):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            waiting.extend(_parts(value, module))


def _parts(value: Any, module: str | None) -> list[Any]:
    """Returns what a container, a function or an object refers to."""
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        return _read_by(value) if value.__module__ == module else []
    if hasattr(type(value), "to_numpy"):  # A data frame or a series.
        return [value.to_numpy()]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if type(value).__module__ == module or isinstance(value, types.SimpleNamespace):
        return [*getattr(value, "__dict__", {}).values(), type(value).__call__]
    return []


def _read_by(function: types.FunctionType) -> list[Any]:
    names = _global_names(function.__code__)
    read = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            read.append(cell.cell_contents)
    return read


@functools.lru_cache(256)
def _global_names(code: types.CodeType) -> list[str]:
    """Returns the globals that some code loads, with those of the functions defined in it."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _global_names(constant)
    return names


class _Same:
    """Equal to another only for the very same array, which it does not keep alive."""

    def __init__(self, array: jax.Array) -> None:
        self._array = weakref.ref(array)
        self._hash = id(array)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        array = self._array()
        return isinstance(other, _Same) and array is not None and array is other._array()


def _identity(value: Any) -> Hashable:
    """A JAX array cannot change in place, and a NumPy array can."""
    if isinstance(value, jax.Array):
        return _Same(value)
    if isinstance(value, np.ndarray):
        digest = hashlib.blake2b(value.tobytes()).digest()
        _forget_if_changed(value, digest)
        return value.shape, value.dtype, digest
    return repr(value)


def _forget_if_changed(array: np.ndarray, digest: bytes) -> None:
    """Clears JAX's caches if they may hold this array's former values, cast to 32 bits."""
    if id(array) not in _digests:
        weakref.finalize(array, _digests.pop, id(array))
    elif _digests[id(array)] != digest and not jax.enable_x64.value:
        jax.clear_caches()
    _digests[id(array)] = digest
