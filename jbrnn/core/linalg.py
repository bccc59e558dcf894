"""Cholesky factors and what follows from them. A failed factor is NaN, and so is its result."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

from jbrnn.core import device

P = ParamSpec("P")
T = TypeVar("T")


def full_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Traces `function` with exact float32 products, where a GPU would otherwise use TF32."""

    @functools.wraps(function)
    def traced(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return traced


def jitter(diagonal: Array) -> Array:
    """What to add to a Gram matrix's diagonal so that its rounding cannot make it indefinite."""
    return 2 * math.sqrt(len(diagonal)) * jnp.finfo(diagonal.dtype).eps * diagonal


def add_diagonal(matrix: Array, diagonal: Array) -> Array:
    """matrix + diag(diagonal), in one fused pass."""
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix + diagonal[None], matrix)


def solve(matrix: Array, vector: Array) -> Array:
    """matrix^-1 vector, for a symmetric positive definite matrix."""
    return _unbatched_on_cpu(lambda a, b: cho_solve((_factor(a), True), b))(matrix, vector)


def inverse_factor(matrix: Array) -> tuple[Array, Array]:
    """R = L^-1, where matrix = L L' and so matrix^-1 = R'R, and the matrix's log-determinant."""
    invert = _invert_by_panels if device.on_cpu() else _invert_by_doubling
    root = _unbatched_on_cpu(lambda a: invert(_factor(a)))(matrix)
    return root, -2 * jnp.sum(jnp.log(jnp.diagonal(root)))


def _factor(matrix: Array) -> Array:
    # LAPACK is column-major, so the transpose of a symmetric matrix reaches it without a copy.
    return cho_factor(matrix.T, lower=True)[0]


def _unbatched_on_cpu(function: Callable[..., Array]) -> Callable[..., Array]:
    """Batched LAPACK calls wait on XLA's thread pool, and two at once can deadlock it."""
    return sequential_vmap(function) if device.on_cpu() else function


def _invert_by_panels(factor: Array) -> Array:
    """Solves for a few columns at a time, skipping the zeros above them: half the arithmetic."""
    n = len(factor)
    count = min(4, -(-n // 128))
    panels = []
    for start, stop in itertools.pairwise(n * i // count for i in range(count + 1)):
        unit = jnp.eye(n - start, stop - start, dtype=factor.dtype)
        panel = solve_triangular(factor[start:, start:], unit, lower=True)
        panels.append(jnp.pad(panel, ((start, 0), (0, 0))))
    return jnp.concatenate(panels, axis=1)


def _invert_by_doubling(factor: Array) -> Array:
    """Inverts small diagonal blocks in one batch, then joins neighbours by matrix products.

    A triangular solve is a long chain of small kernels on a GPU; this takes log n steps.
    """
    n = len(factor)
    count = 2 ** max(0, math.ceil(math.log2(n / 32)))
    size = -(-n // count)
    padded = jnp.eye(count * size, dtype=factor.dtype).at[:n, :n].set(factor)

    def diagonal_blocks(count: int) -> Array:
        width = len(padded) // count
        return padded.reshape(count, width, count, width)[jnp.arange(count), :, jnp.arange(count)]

    unit = jnp.broadcast_to(jnp.eye(size, dtype=factor.dtype), (count, size, size))
    blocks = solve_triangular(diagonal_blocks(count), unit, lower=True)
    while len(blocks) > 1:
        first, second = blocks[::2], blocks[1::2]
        half = first.shape[1]
        corner = diagonal_blocks(len(first))[:, half:, :half]
        blocks = jnp.block([[first, jnp.zeros_like(first)], [-second @ (corner @ first), second]])
    return blocks[0, :n, :n]
