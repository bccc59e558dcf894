"""Whether a user's network takes x as a table of scaled floats, or as it is.

Anything but one real array of at most two axes is no table. Nor are integers that the network looks
something up by, such as tokens. Integers that it only computes with, such as counts, are a table.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core.checks import Data
from jbrnn.core.row_format import RowFormat, as_array
from jbrnn.networks.network import Network

_INDEXING = ("gather", "dynamic_slice", "dynamic_update_slice", "scatter", "scatter-add")
_FOR_CODES = (
    "eq",
    "and",
    "or",
    "xor",
    "shift_left",
    "shift_right_logical",
    "shift_right_arithmetic",
)


def as_they_are(network: Network, x: Data, n: int) -> tuple[Data, RowFormat | None]:
    """Returns x as a table or packed, with the format of any packed rows. y has n rows."""
    if _is_pytree(x, n):
        row_format = RowFormat.of(x)
        return row_format.packed(x), row_format
    if hasattr(x, "columns") or hasattr(x, "toarray"):
        return x, None
    values = as_array("x", x)
    is_table = values.ndim <= 2 and not jnp.issubdtype(values.dtype, jnp.complexfloating)
    if is_table and values.ndim and not jnp.issubdtype(values.dtype, jnp.floating):
        dtype = jax.dtypes.canonicalize_dtype(values.dtype)
        is_table = not _looks_up(network, jax.ShapeDtypeStruct((2, *values.shape[1:]), dtype))
    if is_table:
        return values, None
    row_format = RowFormat.of(values)
    return row_format.packed(values), row_format


def _is_pytree(x: Data, n: int) -> bool:
    """A plain list or tuple with an entry for each row is those rows."""
    if type(x) not in (list, tuple):
        return not jax.tree_util.all_leaves([x])
    are_arrays = all(isinstance(leaf, np.ndarray | Array) for leaf in jax.tree.leaves(x))
    return len(x) != n and are_arrays


@functools.lru_cache(64)
def _looks_up(network: Network, x: jax.ShapeDtypeStruct) -> bool:
    """Returns whether the network uses these integers as indices or as codes."""
    try:
        params = jax.eval_shape(lambda x: network.init(jax.random.key(0), x[:1]), x)
        traced = jax.make_jaxpr(lambda x, params: network.apply(params, x))(x, params)
    except (TypeError, ValueError, IndexError):  # It is written for floats, or for two axes.
        return False
    return _uses_as_codes(traced.jaxpr, {id(traced.jaxpr.invars[0])})


def _uses_as_codes(jaxpr: Any, from_x: set[int]) -> bool:
    """Follows the integers that come from x, by the identities of their variables."""
    for step in jaxpr.eqns:
        are_from_x = [id(variable) in from_x for variable in step.invars]
        if not any(are_from_x):
            continue
        name = step.primitive.name
        if name in _FOR_CODES or (name in _INDEXING and any(are_from_x[1:])):
            return True
        for inner in jax.tree.leaves(step.params):
            if hasattr(inner, "eqns"):
                body: Any = getattr(inner, "jaxpr", inner)
                passed = zip(body.invars[::-1], are_from_x[::-1], strict=False)
                if _uses_as_codes(body, {id(variable) for variable, is_x in passed if is_x}):
                    return True
        from_x |= {id(out) for out in step.outvars if jnp.issubdtype(out.aval.dtype, jnp.integer)}
    return False
