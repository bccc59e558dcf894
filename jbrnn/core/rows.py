"""Work over rows. Whatever a fit learns from its data passes through this module."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


class Rows(NamedTuple):
    """Inputs (n, p), targets (n,), and how many times each row counts (n,)."""

    x: Array
    y: Array
    weights: Array


def total(term: Callable[[Rows], T], rows: Rows, *, chunk: int | None = None) -> T:
    """Adds up `term` over chunks of at most `chunk` rows. It must ignore rows of weight 0.

    The last chunk overlaps the one before, with the shared rows at weight 0, because padding
    would copy the data.
    """
    n = len(rows.weights)
    count, size = _split(n, chunk or n)
    if count == 1:
        return term(rows)

    @jax.jit  # So that `term` is traced once, for its shapes and for the loop.
    def part(index: Array) -> T:
        start = jnp.minimum(index * size, n - size)
        x, y, weights = (lax.dynamic_slice_in_dim(a, start, size) for a in rows)
        fresh = start + jnp.arange(size, dtype=start.dtype) >= index * size
        return term(Rows(x, y, jnp.where(fresh, weights, 0)))

    indices = jnp.arange(count, dtype=jnp.int32)
    zeros = jax.tree.map(jnp.zeros_like, part(indices[0]))
    return lax.scan(lambda sums, i: (jax.tree.map(jnp.add, sums, part(i)), None), zeros, indices)[0]


def each(value: Callable[[Array], Array], x: Array, *, chunk: int) -> Array:
    """One number for each row of x, computed at most `chunk` rows at a time."""
    n = len(x)
    if n <= chunk:
        return value(x)
    count, size = _split(n, chunk)
    starts = jnp.minimum(jnp.arange(count) * size, n - size)
    parts = lax.map(lambda start: value(lax.dynamic_slice_in_dim(x, start, size)), starts)
    return jnp.concatenate([parts[:-1].ravel(), parts[-1, count * size - n :]])


def count(weights: Array) -> Array:
    """The number of rows, with each counted as often as its weight says."""
    return jnp.sum(weights)


def every(condition: Array) -> Array:
    """Whether a condition holds in all rows."""
    return jnp.all(condition)


def mask(values: Array, weights: Array, fill: float = 0.0) -> Array:
    """Replaces the rows of weight 0, whatever they hold."""
    return jnp.where(lax.broadcast_in_dim(weights > 0, values.shape, (0,)), values, fill)


def mean(values: Array, weights: Array) -> Array:
    """Each column's weighted mean."""
    return weights @ mask(values, weights) / count(weights)


def extremes(values: Array, weights: Array) -> tuple[Array, Array]:
    """Each column's minimum and maximum over the rows that count."""
    return mask(values, weights, jnp.inf).min(0), mask(values, weights, -jnp.inf).max(0)


def _split(n: int, most: int) -> tuple[int, int]:
    """The number and size of the fewest equal chunks that cover n rows."""
    count = -(-n // most)
    return count, -(-n // count)
