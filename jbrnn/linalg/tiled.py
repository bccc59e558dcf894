"""One solve with a matrix that is too large to be held more than once.

The matrix I + M is filled in by square tiles, on and under its diagonal alone, and factorized where
it stands. Its inverse would cost twice as much again. The last entries of that inverse's diagonal
cost next to nothing, however, since they follow from the last block of the Cholesky factor.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jbrnn.core import trees
from jbrnn.linalg import cholesky
from jbrnn.linalg.lapack import unbatched_on_cpu
from jbrnn.runtime import device

_MOST_JITTER = 16**4  # The largest multiple of the usual jitter that is tried.


class Solution(NamedTuple):
    """The results.

    Attributes:
        solved: (I + M)^-1 times the right-hand sides, (n, k).
        last_diagonal: The last entries of the diagonal of (I + M)^-1.
        log_det: log|I + M|.
        jitter: What M's diagonal has gained in all of these, (n,).
    """

    solved: Array
    last_diagonal: Array
    log_det: Array
    jitter: Array


def tile_size(n: int) -> int:
    """Returns the side of a tile: what a CPU's cache holds, or what fills a GPU."""
    count = -(-n // (512 if device.on_cpu() else 4096))
    return -(-n // count)


def solve(
    tile_at: Callable[[Array, Array], Array], diagonal: Array, rhs: Array, *, last: int
) -> Solution:
    """Solves with I + M, for a positive semi-definite M.

    Args:
        tile_at: From a first row and a first column to M's tile there, of `tile_size`.
        diagonal: That of M, (n,), which the jitter follows.
        rhs: (n, k).
        last: How many entries of the inverse's diagonal are wanted.
    """
    n = len(diagonal)
    size = tile_size(n)
    starts = np.minimum(np.arange(0, n, size), n - size).astype(np.int32)
    corners = jnp.asarray(starts[np.array(np.tril_indices(len(starts)))].T)

    def with_jitter(multiple: Array) -> Solution:
        jitter = multiple * cholesky.jitter_beside_identity(diagonal)
        added = 1 + jitter

        def fill_in(transposed: Array, corner: Array) -> tuple[Array, None]:
            # LAPACK is column-major, so it gets the transpose without a copy.
            column, row = corner
            positions = jnp.arange(size, dtype=jnp.int32)
            is_diagonal = (row + positions)[:, None] == (column + positions)[None]
            on_diagonal = lax.dynamic_slice_in_dim(added, row, size)[:, None]
            tile = tile_at(row, column) + jnp.where(is_diagonal, on_diagonal, 0)
            return lax.dynamic_update_slice(transposed, tile, (row, column)), None

        # The other triangle is never read. XLA would share zeros with a matrix of another layout.
        unread = jnp.ones_like(added, shape=(n, n))
        transposed, _ = lax.scan(fill_in, unread, corners)
        results = unbatched_on_cpu(lambda matrix, rhs: _solved(matrix.T, rhs, last))(
            transposed, rhs
        )
        return Solution(*results, jitter)

    def must_retry(attempt: tuple[Solution, Array]) -> Array:
        solution, multiple = attempt
        return jnp.isnan(solution.log_det) & (multiple <= _MOST_JITTER)

    def retry(attempt: tuple[Solution, Array]) -> tuple[Solution, Array]:
        _, multiple = attempt
        return with_jitter(multiple), 16 * multiple

    one = jnp.ones_like(diagonal, shape=())
    untried = Solution(
        jnp.zeros_like(rhs), jnp.zeros_like(diagonal[:last]), jnp.nan * one, diagonal
    )
    solution, _ = trees.loop(must_retry, retry, (untried, one))
    return solution


def _solved(lower: Array, rhs: Array, last: int) -> tuple[Array, Array, Array]:
    """Returns a `Solution`'s first three fields, from the matrix's lower triangle."""
    factor = lax.linalg.cholesky(lower, symmetrize_input=False)
    whitened = solve_triangular(factor, rhs, lower=True)
    solved = solve_triangular(factor, whitened, lower=True, trans=1)
    identity = jnp.eye(last, dtype=factor.dtype)
    last_inverse = solve_triangular(factor[-last:, -last:], identity, lower=True)
    log_det = 2 * jnp.sum(jnp.log(jnp.diagonal(factor)))
    return solved, jnp.sum(last_inverse**2, axis=0), log_det
