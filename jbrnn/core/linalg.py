"""Cholesky factors and what follows from them. A failed factor is NaN, and so is its result."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

from jbrnn.core import device
from jbrnn.core.trees import varying_like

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
    return 4 * math.sqrt(len(diagonal)) * jnp.finfo(diagonal.dtype).eps * diagonal


def solve(matrix: Array, diagonal: Array, vector: Array, *, again: bool = False) -> Array:
    """(matrix + diag(diagonal))^-1 vector, or columns, where the sum is positive definite.

    `again` keeps the vector out of the factorization, so that XLA can share that with another call.
    """

    def single(matrix: Array, diagonal: Array, vector: Array) -> Array:
        return cho_solve((_factor(matrix, diagonal), True), vector)

    if not device.on_cpu() and not again:
        return _solve_by_bordering(matrix, diagonal, vector)
    return unbatched_on_cpu(single)(matrix, diagonal, vector)


def quadratic_form(matrix: Array, diagonal: Array, columns: Array) -> tuple[Array, Array]:
    """Each column's y' C^-1 y, and log|C|, for C = matrix + diag(diagonal)."""

    def single(matrix: Array, diagonal: Array, columns: Array) -> tuple[Array, Array]:
        factor = _factor(matrix, diagonal)
        half = solve_triangular(factor, columns, lower=True)
        return jnp.sum(half**2, axis=0), 2 * jnp.sum(jnp.log(jnp.diagonal(factor)))

    return unbatched_on_cpu(single)(matrix, diagonal, columns)


class Inverse(NamedTuple):
    """The inverse of a matrix with a diagonal added, L L'. Parts that go unused cost nothing."""

    root: Array  # L^-1, so that the inverse is root' root.
    shares: Array  # The matrix's part in each direction, against what was added: from 0 to 1.
    log_det: Array  # log(|matrix + diag(diagonal)| / |diag(diagonal)|)


def invert(matrix: Array, diagonal: Array, jitter: Array) -> Inverse:
    """Inverts matrix + diag(diagonal + jitter). float32 gets more jitter where it needs it."""
    return _invert(matrix, diagonal, jitter)[0]


def inverse_root(matrix: Array, diagonal: Array) -> Array:
    """`invert`'s root, for a Gram matrix."""
    return invert(matrix, diagonal, jitter(abs(jnp.diagonal(matrix)))).root


@jax.custom_jvp
def _invert(matrix: Array, diagonal: Array, jitter: Array) -> tuple[Inverse, Array]:
    """The inverse, and all that was added to the diagonal."""

    def single(matrix: Array, diagonal: Array, jitter: Array) -> tuple[Inverse, Array]:
        if matrix.dtype == jnp.float32:
            factor, jitter = _factor_with_retries(matrix, diagonal, jitter)
        else:
            factor = _factor(matrix, diagonal + jitter)
        root = _invert_by_panels(factor) if device.on_cpu() else _invert_by_doubling(factor)
        variances = jnp.sum(root**2, axis=0)
        # The jitter is taken back out of the determinant, to first order.
        kept = jnp.maximum(1 - jitter * variances, diagonal / (diagonal + jitter))
        return Inverse(
            root=root,
            shares=1 - (diagonal + jitter) * variances,
            log_det=jnp.sum(jnp.log(kept * jnp.diagonal(factor) ** 2 / diagonal)),
        ), diagonal + jitter

    return unbatched_on_cpu(single)(matrix, diagonal, jitter)


@_invert.defjvp
@full_precision
def _invert_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple:
    """By products alone, since JAX cannot reverse the retries. The jitter counts as constant."""
    (inverse, added), (matrix, diagonal, _) = _invert(*primals), tangents
    root = inverse.root
    change = root @ (matrix + jnp.diag(diagonal)) @ root.T
    moved = -(jnp.tril(change) - jnp.diag(jnp.diagonal(change)) / 2) @ root
    shares = -2 * added * jnp.sum(root * moved, axis=0) - diagonal * jnp.sum(root**2, axis=0)
    log_det = jnp.trace(change) - jnp.sum(diagonal / primals[1])
    return (inverse, added), (Inverse(moved, shares, log_det), diagonal)


def eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """A positive semi-definite matrix's eigenvalues, and its eigenvectors as columns."""
    values, vectors = unbatched_on_cpu(lambda a: tuple(jnp.linalg.eigh(a)))(matrix)
    return jnp.maximum(values, 0), vectors


def triangle_times(lower: Array, values: Array) -> Array:
    """lower @ values for a triangular matrix, without most of its zeros."""
    return jnp.concatenate([lower[a:b, :b] @ values[:b] for a, b in _panels(len(lower))])


def folded_gram(matrix: Array, *, triangular: bool = False) -> Array:
    """matrix' matrix, with its blocks above the diagonal added to those below, to save their work.

    `unfolded` undoes that, which a sum of its products with a symmetric matrix does not need. A
    lower `triangular` matrix saves more.
    """

    def panel(a: int, b: int) -> Array:
        own = matrix[a * triangular :]
        block = own[:, a:b].T @ own[:, :b]
        return jnp.pad(jnp.hstack([2 * block[:, :a], block[:, a:]]), ((0, 0), (0, n - b)))

    n = matrix.shape[1]
    return jnp.concatenate([panel(a, b) for a, b in _panels(n)])


def wide_gram(matrix: Array) -> Array:
    """matrix matrix'. Of a wide matrix's, only the blocks up to the diagonal are computed."""
    if matrix.shape[1] < len(matrix):
        return matrix @ matrix.T
    parts = list(enumerate(matrix[a:b] for a, b in _panels(len(matrix))))
    lower = {(i, j): a @ b.T for i, a in parts for j, b in parts[: i + 1]}
    return jnp.block(
        [[lower[i, j] if j <= i else lower[j, i].T for j, _ in parts] for i, _ in parts]
    )


def unfolded(folded: Array) -> Array:
    return (folded + folded.mT) / 2


def _panels(n: int) -> list[tuple[int, int]]:
    """Stretches of a matrix that are each large enough for a product at full speed."""
    count = min(4, -(-n // (200 if device.on_cpu() else 1024)))
    return list(itertools.pairwise(n * i // count for i in range(count + 1)))


def diagonals(values: Array) -> Array:
    """A diagonal matrix for each row: (n, q) gives (n, q, q)."""
    return values[:, :, None] * jnp.eye(values.shape[1], dtype=values.dtype)[None]


def square_root(matrices: Array) -> Array:
    """Cholesky factors of many small matrices, (n, q, q), which may be singular."""
    least = jnp.finfo(matrices.dtype).eps * jnp.trace(matrices, axis1=1, axis2=2)

    def column(j: Array, done: Array) -> Array:
        left = matrices[:, :, j] - jnp.sum(done * done[:, j][:, None], axis=2)
        void = left[:, j] <= least
        scale = jnp.where(void, 0, lax.rsqrt(jnp.where(void, 1, left[:, j])))
        return done.at[:, :, j].set(left * scale[:, None])

    return lax.fori_loop(0, matrices.shape[1], column, jnp.zeros_like(matrices))


def semidefinite_root(matrix: Array) -> Array:
    """A Cholesky factor of a matrix with entries up to 1, after adding what its rounding needs."""

    def least(matrix: Array) -> Array:
        def fails(added: Array) -> Array:
            return jnp.isnan(_factor(matrix, added)[-1, -1]) & (added[0] < 1)

        return lax.while_loop(fails, lambda added: 4 * added, jitter(jnp.ones_like(matrix[0])))

    added = unbatched_on_cpu(least)(lax.stop_gradient(matrix))
    return jnp.linalg.cholesky(matrix + jnp.diag(2 * added))


def enough_jitter(matrix: Array, diagonal: Array) -> Array:
    """Returns a multiple of `diagonal` that makes a matrix safely positive definite.

    It is for a difference of Gram matrices with that diagonal, whose rounding is not known. It is
    the usual `jitter` if a quarter of that will do.
    """

    def least(matrix: Array, diagonal: Array) -> Array:
        def fails(added: Array) -> Array:
            has_room = jnp.any(added < 16 * diagonal)
            return jnp.isnan(_factor(matrix, added / 4)[-1, -1]) & has_room

        first = varying_like(jitter(diagonal), matrix)
        return lax.while_loop(fails, lambda added: 8 * added, first)

    return unbatched_on_cpu(least)(matrix, diagonal)


def solve_each(matrices: Array, sides: Array) -> Array:
    """Solves many small positive definite systems, (n, q, q) by (n, q, k), without LAPACK."""
    q = matrices.shape[1]

    def eliminate(j: Array, table: Array) -> Array:
        pivot = table[:, j] / table[:, j, j][:, None]
        return (table - table[:, :, j][:, :, None] * pivot[:, None]).at[:, j].set(pivot)

    return lax.fori_loop(0, q, eliminate, jnp.concatenate([matrices, sides], axis=2))[:, :, q:]


def _factor(matrix: Array, diagonal: Array) -> Array:
    total = jnp.where(jnp.eye(len(matrix), dtype=bool), matrix + diagonal[None], matrix)
    # LAPACK is column-major, so the transpose of a symmetric matrix reaches it without a copy.
    return cho_factor(total.T, lower=True)[0]


def _solve_by_bordering(matrix: Array, diagonal: Array, vector: Array) -> Array:
    """With the sides as its last rows, a matrix's factor has L^-1 sides there: one solve is saved.

    The corner only has to keep the whole positive definite.
    """
    sides = vector.reshape(len(vector), -1)
    k = sides.shape[1]
    corner = jnp.full(k, jnp.finfo(matrix.dtype).max / 4, matrix.dtype)
    bordered = jnp.block([[matrix, sides], [sides.T, jnp.zeros((k, k), matrix.dtype)]])
    factor = _factor(bordered, jnp.concatenate([diagonal, corner]))
    halfway = jnp.pad(factor[-k:, :-k].T, ((0, k), (0, 0)))
    return solve_triangular(factor, halfway, lower=True, trans=1)[:-k].reshape(vector.shape)


def _factor_with_retries(matrix: Array, diagonal: Array, jitter: Array) -> tuple[Array, Array]:
    def failed(carry: tuple[Array, Array]) -> Array:
        return jnp.isnan(carry[0][-1, -1]) & (carry[1] < 4**5)

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        return _factor(matrix, diagonal + 4 * carry[1] * jitter), 4 * carry[1]

    untried = jnp.full_like(matrix, jnp.nan), jnp.full((), 1 / 4, matrix.dtype)
    factor, times = lax.while_loop(failed, attempt, varying_like(untried, (matrix, diagonal)))
    return factor, times * jitter


def unbatched_on_cpu(function: Callable[P, T]) -> Callable[P, T]:
    """Batched LAPACK calls wait on XLA's thread pool, and two at once can deadlock it."""
    return sequential_vmap(function) if device.on_cpu() else function


def _invert_by_panels(factor: Array) -> Array:
    """Inverts the diagonal blocks, and finds the rest of their rows by products.

    Those run several times as fast as a triangular solve, and on all cores.
    """
    n, inverse = len(factor), factor[:0, :0]
    count = min(4, -(-n // 100))
    for a, b in itertools.pairwise(n * i // count for i in range(count + 1)):
        own = solve_triangular(factor[a:b, a:b], jnp.eye(b - a, dtype=factor.dtype), lower=True)
        rows = jnp.hstack([-own @ (factor[a:b, :a] @ inverse), own])
        inverse = jnp.vstack([jnp.pad(inverse, ((0, 0), (0, b - a))), rows])
    return inverse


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
