"""What a user's function does with its numbers, as a trace of it shows."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbrnn.core.trees import PyTree

_PRODUCTS = "mul", "square", "pow", "integer_pow", "dot_general", "reduce_prod", "cumprod"


def is_whole(values: Any) -> bool:
    return jnp.issubdtype(values.dtype, jnp.integer)


def one_row(rows: PyTree) -> PyTree:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), rows)


def indices(call: Callable[..., PyTree], start: PyTree, data: PyTree, dtype: np.dtype) -> set[int]:
    """Returns the positions of the leaves of `data` that `call(start, *data)` needs as integers."""
    if not any(map(is_whole, jax.tree.leaves(data))):
        return set()
    return _indices(call, *_outline((start, data)), len(jax.tree.leaves(start)), dtype)


def multiplies_integers(call: Callable[..., PyTree], arguments: PyTree) -> bool:
    """Returns whether `call(*arguments)` takes a product or a power of integers."""
    return _multiplies_integers(call, *_outline(arguments))


def constants(call: Callable[..., PyTree], arguments: PyTree) -> list[np.ndarray]:
    """Returns the NumPy arrays that `call(*arguments)` hands to JAX, as JAX has cast them."""
    return _constants(call, *_outline(arguments))


def result_shapes(call: Callable[..., PyTree], arguments: PyTree) -> PyTree:
    """Returns the shapes of `call(*arguments)`."""
    return _result_shapes(call, *_outline(arguments))


def blocks_read(call: Callable[..., PyTree], arguments: PyTree) -> PyTree:
    """Returns for each array of the first argument where along its first axis `call` reads it.

    That is a set of positions, or None unless the array is only cut by constant slices.
    """
    return _blocks_read(call, *_outline(arguments))


def _outline(tree: PyTree) -> tuple[Hashable, tuple[jax.ShapeDtypeStruct, ...]]:
    leaves, structure = jax.tree.flatten(tree)
    dtypes = (jax.dtypes.canonicalize_dtype(a.dtype, allow_extended_dtype=True) for a in leaves)
    return structure, tuple(map(jax.ShapeDtypeStruct, (a.shape for a in leaves), dtypes))


@functools.lru_cache(64)
def _indices(
    call: Callable[..., PyTree],
    structure: Any,
    shapes: tuple[jax.ShapeDtypeStruct, ...],
    parameters: int,
    dtype: np.dtype,
) -> set[int]:
    """Traces the function with floats for all whole numbers, and then for each in turn."""

    def takes_floats(chosen: list[int]) -> bool:
        leaves = list(shapes)
        for position in chosen:
            leaves[position] = jax.ShapeDtypeStruct(leaves[position].shape, dtype)
        start, data = jax.tree.unflatten(structure, leaves)
        try:
            with warnings.catch_warnings(action="error", category=DeprecationWarning):
                jax.eval_shape(call, start, *data)
        except (TypeError, ValueError, IndexError, DeprecationWarning):
            return False
        return True

    whole = [position for position, leaf in enumerate(shapes) if is_whole(leaf)]
    if takes_floats(whole):
        return set()
    floats: list[int] = []
    for position in whole:
        if takes_floats([*floats, position]):
            floats.append(position)
    return {position - parameters for position in whole if position not in floats}


@functools.lru_cache(64)
def _multiplies_integers(
    call: Callable[..., PyTree], structure: Any, shapes: tuple[jax.ShapeDtypeStruct, ...]
) -> bool:
    waiting: list[Any] = [jax.make_jaxpr(call)(*jax.tree.unflatten(structure, shapes))]
    while waiting:
        for step in waiting.pop().eqns:
            if step.primitive.name in _PRODUCTS and is_whole(step.outvars[0].aval):
                return True
            waiting += [part for part in jax.tree.leaves(step.params) if hasattr(part, "eqns")]
    return False


@functools.lru_cache(16)
def _constants(
    call: Callable[..., PyTree], structure: Any, shapes: tuple[jax.ShapeDtypeStruct, ...]
) -> list[np.ndarray]:
    traced = jax.make_jaxpr(call)(*jax.tree.unflatten(structure, shapes))
    literals = [getattr(variable, "val", None) for step in traced.eqns for variable in step.invars]
    every: tuple[Any, ...] = (*traced.consts, *literals)
    return [np.asarray(a) for a in every if np.ndim(a) and not isinstance(a, jax.Array)]


@functools.lru_cache(64)
def _result_shapes(
    call: Callable[..., PyTree], structure: Any, shapes: tuple[jax.ShapeDtypeStruct, ...]
) -> PyTree:
    return jax.eval_shape(call, *jax.tree.unflatten(structure, shapes))


@functools.lru_cache(64)
def _blocks_read(
    call: Callable[..., PyTree], structure: Any, shapes: tuple[jax.ShapeDtypeStruct, ...]
) -> PyTree:
    arguments = jax.tree.unflatten(structure, shapes)
    traced = jax.make_jaxpr(call)(*arguments).jaxpr
    leaves, first = jax.tree.flatten(arguments[0])
    read = [_slices_of(traced, variable) for variable in traced.invars[: len(leaves)]]
    return jax.tree.unflatten(first, read)


def _slices_of(traced: Any, variable: Any) -> frozenset[int] | None:
    """Returns the positions that a trace takes from a variable's first axis, or None for any."""
    if any(result is variable for result in traced.outvars):
        return None
    positions: frozenset[int] = frozenset()
    for step in traced.eqns:
        for number in (i for i, operand in enumerate(step.invars) if operand is variable):
            taken = None
            if step.primitive.name == "slice" and variable.aval.ndim:
                start = step.params["start_indices"][0]
                stride, *_ = step.params["strides"] or (1,)
                taken = frozenset(range(start, step.params["limit_indices"][0], stride))
            elif step.primitive.name == "jit":
                inner = getattr(step.params["jaxpr"], "jaxpr", step.params["jaxpr"])
                taken = _slices_of(inner, inner.invars[number])
            if taken is None:
                return None
            positions |= taken
    return positions
