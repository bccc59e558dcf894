"""Squared distances between all rows of two sets.

One product gives |a|^2 + |b|^2 - 2 a'b, whose rounding grows with the rows' norms. In float32 that
swamps the distances between neighbours once the rows lie many lengths from their centre. Such rows
take their differences column by column, as rows of few columns always do.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees
from jbrnn.runtime.precision import full_precision

_MOST_UNROLLED = 3  # Columns whose differences are written out.
_LARGEST_NORM = 1e3  # A squared one. Beyond it, a float32 product rounds a distance by over 1e-4.


def squared_distances(a: Array, b: Array) -> Array:
    """Returns them, (n, m), for rows of any shape. What is within a product's rounding is 0."""
    a = a.reshape(len(a), -1)
    b = b.reshape(len(b), -1)
    if a.shape[1] <= _MOST_UNROLLED:
        return trees.total((a[:, j, None] - b[None, :, j]) ** 2 for j in range(a.shape[1]))
    center = lax.stop_gradient(b.mean(axis=0, keepdims=True))
    return _between_centered(a - center, b - center)


@jax.custom_jvp
def _between_centered(a: Array, b: Array) -> Array:
    def by_product() -> Array:
        norms = jnp.sum(a**2, axis=1)[:, None] + jnp.sum(b**2, axis=1)[None]
        squares = norms - 2 * (a @ b.T)
        return jnp.where(squares <= 8 * jnp.finfo(a.dtype).eps * norms, 0, squares)

    return _by_either_way(a, b, by_product, lambda: _by_columns(a, b, a, b))


@_between_centered.defjvp
@full_precision
def _between_centered_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple:
    """This ignores what was set to 0, since second derivatives are not 0 between equal rows."""
    a, b = primals
    da, db = tangents

    def by_product() -> Array:
        of_norms = jnp.sum(a * da, axis=1)[:, None] + jnp.sum(b * db, axis=1)[None]
        return of_norms - da @ b.T - a @ db.T

    half = _by_either_way(a, b, by_product, lambda: _by_columns(a, b, da, db))
    return _between_centered(a, b), 2 * half


def _by_either_way(
    a: Array, b: Array, by_product: Callable[[], Array], by_columns: Callable[[], Array]
) -> Array:
    if a.dtype != jnp.float32:
        return by_product()
    a, b = lax.stop_gradient((a, b))
    largest_norms = [jnp.sum(rows**2, axis=1).max(initial=0) for rows in (a, b)]
    are_far = jnp.minimum(*largest_norms) > _LARGEST_NORM
    return lax.cond(trees.in_any(are_far), by_columns, by_product)


def _by_columns(a: Array, b: Array, c: Array, d: Array) -> Array:
    """Returns (a_i - b_j)'(c_i - d_j) for all pairs, without a matrix for each column."""

    @jax.checkpoint
    def add_column(total: Array, column: tuple[Array, ...]) -> tuple[Array, None]:
        of_a, of_b, of_c, of_d = column
        return total + (of_a[:, None] - of_b[None]) * (of_c[:, None] - of_d[None]), None

    zeros = trees.varying_like(jnp.zeros((len(a), len(b)), a.dtype), (a, b))
    total, _ = lax.scan(add_column, zeros, (a.T, b.T, c.T, d.T))
    return total
