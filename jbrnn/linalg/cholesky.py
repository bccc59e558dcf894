"""The Cholesky factorization M + D = L L', and what follows from it.

    M   A symmetric positive semi-definite matrix, (n, n).
    D   A positive diagonal, which is passed as a vector, (n,).
    L   The lower triangular factor. The inverse of M + D is L^-T L^-1.

A factorization that fails is NaN, and so is everything that is computed from it.
"""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

from jbrnn.core import trees
from jbrnn.linalg.lapack import unbatched_on_cpu
from jbrnn.runtime import device
from jbrnn.runtime.precision import full_precision

_MOST_JITTER = 4**5  # The largest multiple of the usual jitter that float32 retries with.
_MOST_PANELS = 8  # Of a whole inverse.


class CholeskyInverse(NamedTuple):
    """The inverse of M + D. Parts that go unused cost nothing.

    Attributes:
        inverse_factor: L^-1, (n, n).
        leverages: The diagonal of (M + D)^-1 M, (n,). Each is from 0 to 1.
        log_det: log|M + D| - log|D|.
    """

    inverse_factor: Array
    leverages: Array
    log_det: Array


def jitter(diagonal: Array) -> Array:
    """Returns what to add to a Gram matrix's diagonal, so that rounding leaves it definite."""
    return 4 * math.sqrt(len(diagonal)) * jnp.finfo(diagonal.dtype).eps * diagonal


def jitter_beside_identity(diagonal: Array) -> Array:
    """Returns the `jitter` for I + M, towards which the identity itself counts.

    In a Gaussian process any more would pass for noise, and raise the evidence of a large variance.
    A little remains, for the retries to multiply.
    """
    needed = jitter(diagonal)
    return jnp.maximum(needed - 1, needed / 256)


def solve(matrix: Array, diagonal: Array, rhs: Array, *, shares_factor: bool = False) -> Array:
    """Returns (M + D)^-1 rhs, for a vector or for columns.

    With `shares_factor`, the right-hand side stays out of the factorization, so that XLA can share
    that with another call.
    """

    def factorize_and_solve(matrix: Array, diagonal: Array, rhs: Array) -> Array:
        return cho_solve((_factor(matrix, diagonal), True), rhs)

    if not device.on_cpu() and not shares_factor:
        return _solve_by_bordering(matrix, diagonal, rhs)
    return unbatched_on_cpu(factorize_and_solve)(matrix, diagonal, rhs)


def quadratic_form(matrix: Array, diagonal: Array, columns: Array) -> tuple[Array, Array]:
    """Returns y' (M + D)^-1 y for each column y, and log|M + D|."""

    def evaluate(matrix: Array, diagonal: Array, columns: Array) -> tuple[Array, Array]:
        factor = _factor(matrix, diagonal)
        whitened = solve_triangular(factor, columns, lower=True)
        log_det = 2 * jnp.sum(jnp.log(jnp.diagonal(factor)))
        return jnp.sum(whitened**2, axis=0), log_det

    return unbatched_on_cpu(evaluate)(matrix, diagonal, columns)


def quadratic_forms(matrix: Array, ridges: Array, columns: Array) -> tuple[Array, Array]:
    """Returns `quadratic_form` for D = r I with each ridge r, on a leading axis.

    The columns border the matrix, so that each ridge takes a factorization and little else.
    """
    n = len(matrix)
    bordered = _bordered(matrix, columns)

    def evaluate(bordered: Array, ridge: Array) -> tuple[Array, Array]:
        positions = jnp.arange(n)
        total = bordered.at[positions, positions].add(ridge, unique_indices=True)
        factor, _ = cho_factor(total.T, lower=True)
        log_det = 2 * jnp.sum(jnp.log(jnp.diagonal(factor)[:n]))
        return jnp.sum(factor[n:, :n] ** 2, axis=1), log_det

    return device.batch(functools.partial(unbatched_on_cpu(evaluate), bordered), ridges)


def invert(matrix: Array, diagonal: Array, jitter: Array) -> CholeskyInverse:
    """Inverts M + D + diag(jitter). In float32 it takes more jitter where it needs it."""
    inverse, _ = _invert(matrix, diagonal, jitter)
    return inverse


def inverse_factor(matrix: Array, diagonal: Array) -> Array:
    """Returns L^-1 for a Gram matrix M, with the jitter that such a matrix needs."""
    return invert(matrix, diagonal, jitter(abs(jnp.diagonal(matrix)))).inverse_factor


@jax.custom_jvp
def plain_inverse_factor(matrix: Array) -> tuple[Array, Array]:
    """Returns L^-1 and log|M| for M alone, with no jitter to hide a failure."""

    def evaluate(matrix: Array) -> tuple[Array, Array]:
        factor = _factor(matrix, jnp.zeros_like(matrix[0]))
        return _invert_triangle(jnp.tril(factor)), 2 * jnp.sum(jnp.log(jnp.diagonal(factor)))

    return unbatched_on_cpu(evaluate)(matrix)


@plain_inverse_factor.defjvp
@full_precision
def _plain_inverse_factor_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple:
    inverted, log_det = plain_inverse_factor(*primals)
    return (inverted, log_det), _changes(inverted, *tangents)


def whole_inverse(matrix: Array, diagonal: Array, columns: Array) -> tuple[Array, ...]:
    """Returns `quadratic_form`'s results, then (M + D)^-1 times the columns, and that inverse.

    It adds no jitter. It takes at most one product of matrices, since under a caller's own `jit` a
    GPU spends seconds on compiling each shape of them.
    """
    n = len(matrix)
    panels = min(_MOST_PANELS, n // (250 if device.on_cpu() else 2048))

    def evaluate(matrix: Array, diagonal: Array, columns: Array) -> tuple[Array, ...]:
        factor = _factor(matrix, diagonal)
        log_det = 2 * jnp.sum(jnp.log(jnp.diagonal(factor)))
        if panels > 1:
            whitened = solve_triangular(factor, columns, lower=True)
            solved = solve_triangular(factor, whitened, lower=True, trans=1)
            inverse = _inverse_by_panels(factor, panels)
        else:
            sides = jnp.hstack([jnp.eye(n, dtype=factor.dtype), columns])
            inverted, whitened = jnp.split(solve_triangular(factor, sides, lower=True), [n], axis=1)
            solved = inverted.T @ whitened
            inverse = inverted.T @ inverted
        return jnp.sum(whitened**2, axis=0), log_det, solved, inverse

    return unbatched_on_cpu(evaluate)(matrix, diagonal, columns)


def semidefinite_cholesky(matrix: Array) -> Array:
    """Returns the factor of a matrix with entries up to 1, after adding what its rounding needs."""

    def least_jitter(matrix: Array) -> Array:
        def fails(added: Array) -> Array:
            return _has_failed(_factor(matrix, added)) & (added[0] < 1)

        return lax.while_loop(fails, lambda added: 4 * added, jitter(jnp.ones_like(matrix[0])))

    added = unbatched_on_cpu(least_jitter)(lax.stop_gradient(matrix))
    return jnp.linalg.cholesky(matrix + jnp.diag(2 * added))


def enough_jitter(matrix: Array, diagonal: Array) -> Array:
    """Returns a multiple of `diagonal` that makes a matrix safely positive definite.

    It is for a difference of Gram matrices with that diagonal, whose rounding is not known. It is
    the usual `jitter` if a quarter of that will do.
    """

    def least_jitter(matrix: Array, diagonal: Array) -> Array:
        def fails(added: Array) -> Array:
            may_grow = jnp.any(added < 16 * diagonal)
            return _has_failed(_factor(matrix, added / 4)) & may_grow

        first = trees.varying_like(jitter(diagonal), matrix)
        return lax.while_loop(fails, lambda added: 8 * added, first)

    return unbatched_on_cpu(least_jitter)(matrix, diagonal)


@jax.custom_jvp
def _invert(matrix: Array, diagonal: Array, jitter: Array) -> tuple[CholeskyInverse, Array]:
    """Returns the inverse, and all that was added to the diagonal."""

    def invert_one(matrix: Array, diagonal: Array, jitter: Array) -> tuple[CholeskyInverse, Array]:
        if matrix.dtype == jnp.float32:
            factor, jitter = _factor_with_retries(matrix, diagonal, jitter)
        else:
            factor = _factor(matrix, diagonal + jitter)
        added = diagonal + jitter
        inverted = _invert_triangle(factor)
        variances = jnp.sum(inverted**2, axis=0)
        # The jitter is taken back out of the determinant, to first order.
        correction = jnp.maximum(1 - jitter * variances, diagonal / added)
        log_det = jnp.sum(jnp.log(correction * jnp.diagonal(factor) ** 2 / diagonal))
        return CholeskyInverse(inverted, 1 - added * variances, log_det), added

    if len(matrix) == 1:
        return invert_one(matrix, diagonal, jitter)
    return unbatched_on_cpu(invert_one)(matrix, diagonal, jitter)


@_invert.defjvp
@full_precision
def _invert_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple:
    """Differentiates by products alone, with a constant jitter. JAX cannot reverse the retries."""
    _, diagonal, _ = primals
    d_matrix, d_diagonal, _ = tangents
    inverse, added = _invert(*primals)
    inverted = inverse.inverse_factor
    d_inverted, d_log_det = _changes(inverted, d_matrix + jnp.diag(d_diagonal))
    d_variances = 2 * jnp.sum(inverted * d_inverted, axis=0)
    d_leverages = -added * d_variances - d_diagonal * jnp.sum(inverted**2, axis=0)
    d_log_det -= jnp.sum(d_diagonal / diagonal)
    return (inverse, added), (CholeskyInverse(d_inverted, d_leverages, d_log_det), d_diagonal)


def _changes(inverted: Array, d_matrix: Array) -> tuple[Array, Array]:
    """Returns how L^-1 and the log-determinant change with the matrix.

    With C = L^-1 dM L^-T, the first is minus C's lower triangle, with half of its diagonal, times
    L^-1. The second is C's trace.
    """
    change = inverted @ d_matrix @ inverted.T
    return -(jnp.tril(change) - jnp.diag(jnp.diagonal(change)) / 2) @ inverted, jnp.trace(change)


def _factor(matrix: Array, diagonal: Array) -> Array:
    """Returns L. A single number, such as an intercept's precision, needs no LAPACK."""
    if len(matrix) == 1:
        return jnp.sqrt(matrix + diagonal[None])
    total = jnp.where(jnp.eye(len(matrix), dtype=bool), matrix + diagonal[None], matrix)
    # LAPACK is column-major, so the transpose of a symmetric matrix reaches it without a copy.
    factor, _ = cho_factor(total.T, lower=True)
    return factor


def _has_failed(factor: Array) -> Array:
    return jnp.isnan(factor[-1, -1])


def _factor_with_retries(matrix: Array, diagonal: Array, jitter: Array) -> tuple[Array, Array]:
    """Returns L and the jitter that it took, which grows fourfold after each failure."""

    def must_retry(attempt: tuple[Array, Array]) -> Array:
        factor, multiple = attempt
        return _has_failed(factor) & (multiple < _MOST_JITTER)

    def retry(attempt: tuple[Array, Array]) -> tuple[Array, Array]:
        _, multiple = attempt
        return _factor(matrix, diagonal + 4 * multiple * jitter), 4 * multiple

    untried = jnp.full_like(matrix, jnp.nan), jnp.full((), 1 / 4, matrix.dtype)
    untried = trees.varying_like(untried, (matrix, diagonal))
    factor, multiple = lax.while_loop(must_retry, retry, untried)
    return factor, multiple * jitter


def _bordered(matrix: Array, columns: Array) -> Array:
    """Returns the matrix with the columns y as last rows too, where its factor has L^-1 y.

    The corner only has to keep the whole positive definite.
    """
    corner = jnp.finfo(matrix.dtype).max / 4 * jnp.eye(columns.shape[1], dtype=matrix.dtype)
    return jnp.block([[matrix, columns], [columns.T, corner]])


def _solve_by_bordering(matrix: Array, diagonal: Array, rhs: Array) -> Array:
    """Factorizes the matrix with the right-hand sides as its border, which saves one solve."""
    sides = rhs.reshape(len(rhs), -1)
    k = sides.shape[1]
    factor = _factor(_bordered(matrix, sides), jnp.pad(diagonal, (0, k)))
    forward = jnp.pad(factor[-k:, :-k].T, ((0, k), (0, 0)))
    solution = solve_triangular(factor, forward, lower=True, trans=1)
    return solution[:-k].reshape(rhs.shape)


def _inverse_by_panels(factor: Array, count: int) -> Array:
    """Returns (L L')^-1. Any trailing block of it follows from the same block of L alone."""
    n = len(factor)
    panels = []
    for start, end in itertools.pairwise(n * i // count for i in range(count + 1)):
        identity = jnp.eye(n - start, end - start, dtype=factor.dtype)
        panel = cho_solve((factor[start:, start:], True), identity)
        panels.append(jnp.pad(panel, ((start, 0), (0, 0))))
    lower = jnp.hstack(panels)
    return jnp.where(jnp.tri(n, dtype=bool), lower, lower.T)


def _invert_triangle(factor: Array) -> Array:
    """Returns L^-1, by the method that suits the device."""
    if len(factor) == 1:
        return 1 / factor
    if device.on_cpu():
        return _invert_by_panels(factor)
    return _invert_by_doubling(factor)


def _invert_by_panels(factor: Array) -> Array:
    """Inverts the diagonal blocks, and finds the rest of their rows by products.

    Those run several times as fast as a triangular solve, and on all cores.
    """
    n = len(factor)
    count = min(4, -(-n // 100))
    inverse = factor[:0, :0]
    for start, end in itertools.pairwise(n * i // count for i in range(count + 1)):
        identity = jnp.eye(end - start, dtype=factor.dtype)
        diagonal_block = solve_triangular(factor[start:end, start:end], identity, lower=True)
        left_block = -diagonal_block @ (factor[start:end, :start] @ inverse)
        above = jnp.pad(inverse, ((0, 0), (0, end - start)))
        inverse = jnp.vstack([above, jnp.hstack([left_block, diagonal_block])])
    return inverse


def _invert_by_doubling(factor: Array) -> Array:
    """Inverts small diagonal blocks in one batch, and then joins neighbours by matrix products.

    A triangular solve is a long chain of small kernels on a GPU, and this takes log n steps.
    """
    n = len(factor)
    count = 2 ** max(0, math.ceil(math.log2(n / 32)))
    size = -(-n // count)
    padded = jnp.eye(count * size, dtype=factor.dtype).at[:n, :n].set(factor)

    def diagonal_blocks(count: int) -> Array:
        width = len(padded) // count
        return padded.reshape(count, width, count, width)[jnp.arange(count), :, jnp.arange(count)]

    identities = jnp.broadcast_to(jnp.eye(size, dtype=factor.dtype), (count, size, size))
    inverses = solve_triangular(diagonal_blocks(count), identities, lower=True)
    while len(inverses) > 1:
        first = inverses[::2]
        second = inverses[1::2]
        width = first.shape[1]
        corner = diagonal_blocks(len(first))[:, width:, :width]
        inverses = jnp.block([[first, jnp.zeros_like(first)], [-second @ (corner @ first), second]])
    return inverses[0, :n, :n]
