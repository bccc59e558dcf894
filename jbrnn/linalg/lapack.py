"""Calls to LAPACK that are safe under `vmap`."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap

from jbrnn.runtime import device

P = ParamSpec("P")
T = TypeVar("T")


def unbatched_on_cpu(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a CPU take a batch in turn.

    Batched LAPACK calls wait on XLA's thread pool, and two at once can deadlock it.
    """
    if device.on_cpu():
        return sequential_vmap(function)
    return function


def eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """Returns a positive semi-definite matrix's eigenvalues, and its eigenvectors as columns."""
    values, vectors = unbatched_on_cpu(lambda a: tuple(jnp.linalg.eigh(a)))(matrix)
    return jnp.maximum(values, 0), vectors
