"""A user's function in a form to compile, with each argument traced or else part of its key."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jbrnn.core.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Call:
    """A user's function, with those of its arguments that are compiled in."""

    function: Callable[..., PyTree]
    structure: Any
    classes: tuple[type, ...]  # Those of the nodes in the parameters, the rows and `args`.
    fixed: tuple[Any, ...]  # For each leaf of `args`: None, or its type and itself.
    captured: Hashable  # What it reads from outside. A change there compiles it again.

    def __call__(self, params: PyTree, row: PyTree, traced: list[Array]) -> PyTree:
        given = iter(traced)
        leaves = [next(given) if leaf is None else leaf[1] for leaf in self.fixed]
        args = jax.tree.unflatten(self.structure, leaves)
        return self.function(params, *([] if row is None else [row]), *args)


@dataclasses.dataclass(frozen=True)
class _Converted:
    """A call that takes the traced values of its closure as arguments too."""

    call: Callable[..., PyTree]

    def __call__(self, params: PyTree, row: PyTree, traced: tuple[Any, Any]) -> PyTree:
        return self.call(params, row, traced[0], *traced[1])


class Args(NamedTuple):
    """The further arguments: the traced ones with their names, and the rest as in `Call`."""

    traced: list[Any]
    names: list[str]
    structure: Any
    fixed: tuple[Any, ...]

    @classmethod
    def of(cls, args: tuple[Any, ...]) -> "Args":
        leaves, structure = jax.tree.flatten_with_path(args)
        traced = [(path, leaf) for path, leaf in leaves if _is_traced(leaf)]
        return cls(
            traced=[as_array(leaf) for _, leaf in traced],
            names=["args" + jax.tree_util.keystr(path) for path, _ in traced],
            structure=structure,
            fixed=tuple(None if _is_traced(leaf) else _hashable(leaf) for _, leaf in leaves),
        )


def by_identity(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """An object that holds arrays cannot be a key of JAX's cache, so it is compiled each time."""
    try:
        hash(function)
    except TypeError:
        return lambda *arguments: function(*arguments)
    return function


def closed(call: Call, start: PyTree, row: PyTree, traced: PyTree) -> tuple[Any, PyTree]:
    """Under a transform, whatever the function closes over becomes an argument, as `args` are."""
    converted, closure = jax.closure_convert(call, start, row, traced)
    return (_Converted(converted), (traced, closure)) if closure else (call, traced)


def _is_traced(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OUSM":
        raise ValueError(f"args holds an array of {leaf.dtype}. Pass only the columns of numbers.")
    is_array = hasattr(leaf, "__array__") or isinstance(leaf, Array)
    return is_array or isinstance(leaf, float | complex)


def as_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, Array) else np.asarray(leaf)


def _hashable(leaf: Any) -> tuple[type, Any]:
    try:
        hash(leaf)
    except TypeError:
        raise ValueError(
            f"args holds a {type(leaf).__name__}: neither an array nor hashable."
        ) from None
    return type(leaf), leaf
