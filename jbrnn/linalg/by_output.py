"""Work on one large matrix for each output."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.runtime import device

T = TypeVar("T")


def each(function: Callable[..., T], *arrays: Array) -> T:
    """Maps over the leading axis of the outputs. An array with one entry serves all of them."""
    count = max(map(len, arrays))

    def of_output(index: Array | int) -> T:
        return function(*(array[index if len(array) > 1 else 0] for array in arrays))

    if count == 1:
        return jax.tree.map(lambda result: result[None], of_output(0))
    if device.on_cpu():
        return lax.map(of_output, jnp.arange(count, dtype=jnp.int32))
    in_axes = [0 if len(array) > 1 else None for array in arrays]
    arguments = [array if len(array) > 1 else array[0] for array in arrays]
    return jax.vmap(function, in_axes)(*arguments)


def times(matrices: Array, values: Array) -> Array:
    """Returns each output's matrix times its values.

    Args:
        matrices: One for each output, or one for all, (c, n, M).
        values: (q, M, ...).

    Returns:
        The products, (n, q, ...).
    """
    if len(matrices) > 1:
        return jnp.einsum("qnm,qm...->nq...", matrices, values)
    return jnp.einsum("nm,qm...->nq...", matrices[0], values)
