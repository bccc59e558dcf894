"""A sparse positive definite matrix with a dense border, and its Cholesky factorization.

    H = [C   B]     C is sparse, in nodes of b unknowns, and `block_elimination.py` factorizes it.
        [B'  G]     B and G belong to s more unknowns, which may touch all others.

With the Schur complement S = G - B' C^-1 B and Y = C^-1 B, the inverse is

    H^-1 = [C^-1  0]  +  [-Y] S^-1 [-Y'  I].
           [0     0]     [ I]
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees
from jbrnn.core.trees import pytree
from jbrnn.linalg import batches, cholesky
from jbrnn.linalg.block_elimination import Elimination
from jbrnn.linalg.jacobian import stacked
from jbrnn.linalg.sparsity import Pattern
from jbrnn.runtime.precision import full_precision

_STRETCH = 64
_MOST_JITTER = 8**6  # As a multiple of the first.


def column_products(first: Array, second: Array) -> Array:
    """Returns first' second, over their first two axes.

    A product of a few long columns adds its terms in turn, and equal terms all round the same way.
    So it is taken over short stretches, whose results are added as a tree.
    """
    first = stacked(first)
    second = stacked(second)
    stretch = _stretch(len(first), second.shape[1])
    count = -(-len(first) // stretch)

    def in_stretches(columns: Array) -> Array:
        padded = jnp.pad(columns, ((0, count * stretch - len(columns)), (0, 0)))
        return padded.reshape(count, stretch, columns.shape[1])

    return jnp.sum(in_stretches(first).mT @ in_stretches(second), axis=0)


def _stretch(length: int, width: int) -> int:
    """Returns a stretch's length. One that divides the columns' saves a padded copy of them."""
    least = max(_STRETCH, 2 * width)  # The results are then smaller than the columns.
    divisors = (stretch for stretch in range(least, 2 * least) if length % stretch == 0)
    return next(divisors, least)


class Parts(NamedTuple):
    """r vectors, as their parts in the nodes, (nodes, b, r), and in the border, (s, r)."""

    nodes: Array
    border: Array


class Bordered(NamedTuple):
    """H, as C's array of blocks and its own last s columns, which are B above G."""

    blocks: Array
    columns: Parts

    def diagonal(self, pattern: Pattern) -> Parts:
        """Returns the diagonal, as one vector."""
        of_nodes = jnp.diagonal(self.blocks[pattern.diagonal_positions()], axis1=1, axis2=2)
        return Parts(of_nodes[:, :, None], jnp.diagonal(self.columns.border)[:, None])

    def plus_diagonal(self, pattern: Pattern, diagonal: Parts) -> "Bordered":
        """Adds one vector to the diagonal."""
        added = batches.diagonal_matrices(diagonal.nodes[:, :, 0])
        blocks = self.blocks.at[pattern.diagonal_positions()].add(added, unique_indices=True)
        corner = self.columns.border + jnp.diag(diagonal.border[:, 0])
        return Bordered(blocks, self.columns._replace(border=corner))


class SelectedInverse(NamedTuple):
    """H^-1, as the blocks of C^-1 within the pattern and a factor U of the remainder U U'."""

    blocks: Array
    factor: Parts

    def diagonal(self, pattern: Pattern) -> Parts:
        """Returns the diagonal, as one vector."""
        given_border = jnp.diagonal(self.blocks[pattern.diagonal_positions()], axis1=1, axis2=2)
        of_nodes, of_border = (jnp.sum(part**2, axis=-1, keepdims=True) for part in self.factor)
        return Parts(given_border[:, :, None] + of_nodes, of_border)

    def corner(self) -> Array:
        """Returns S^-1."""
        return self.factor.border @ self.factor.border.T


@pytree
class Factorization:
    """H's factorization. It is NaN if H is not positive definite.

    Attributes:
        elimination: That of C.
        whitened: B after the elimination's forward substitution, (nodes, b, s).
        corner_factor: The inverse of S's Cholesky factor.
        log_det: log|H|.
    """

    elimination: Elimination
    whitened: Array
    corner_factor: Array
    log_det: Array

    @classmethod
    def of(cls, pattern: Pattern, matrix: Bordered) -> "Factorization":
        elimination = Elimination.of(pattern, matrix.blocks, adds_jitter=False)
        whitened, corner_factor = matrix.columns
        log_det = elimination.log_det
        if len(corner_factor):
            whitened = elimination.forward(matrix.columns.nodes)
            complement = matrix.columns.border - column_products(whitened, whitened)
            corner_factor, of_corner = cholesky.plain_inverse_factor(complement)
            log_det += of_corner
        return cls(
            elimination=elimination, whitened=whitened, corner_factor=corner_factor, log_det=log_det
        )

    def solve(self, rhs: Parts) -> Parts:
        """Returns H^-1 rhs."""
        of_nodes = self.elimination.forward(rhs.nodes)
        reduced = rhs.border - column_products(self.whitened, of_nodes)
        return self.backward(Parts(of_nodes, self.corner_factor @ reduced))

    def backward(self, whitened: Parts) -> Parts:
        """Returns the backward substitution, which gives white noise the covariance H^-1."""
        of_border = self.corner_factor.T @ whitened.border
        explained = (stacked(self.whitened) @ of_border).reshape(whitened.nodes.shape)
        return Parts(self.elimination.backward(whitened.nodes - explained), of_border)

    def selected_inverse(self) -> SelectedInverse:
        """Returns all of H^-1 that the variances and the leverages need."""
        s = len(self.corner_factor)
        factor = Parts(jnp.zeros_like(self.whitened), jnp.eye(s, dtype=self.whitened.dtype))
        if s:
            factor = self.backward(factor)
        return SelectedInverse(self.elimination.selected_inverse(), factor)


def with_enough_jitter(
    pattern: Pattern, matrix: Bordered, jitter: Parts
) -> tuple[Factorization, Array]:
    """Factorizes H plus a multiple of a diagonal, which grows eightfold after each failure.

    Returns:
        The factorization, and that multiple. For a derivative, it is a constant.
    """
    factors, multiple = _retried(pattern, matrix, jitter)
    return _with_pattern(factors, pattern), multiple


def _with_pattern(factorization: Factorization, pattern: Any) -> Factorization:
    elimination = dataclasses.replace(factorization.elimination, pattern=pattern)
    return dataclasses.replace(factorization, elimination=elimination)


def _factors(pattern: Pattern, matrix: Bordered, jitter: Parts, multiple: Array) -> Factorization:
    """Returns the factorization without its pattern, which a loop would copy."""
    added = Parts(multiple * jitter.nodes, multiple * jitter.border)
    return _with_pattern(Factorization.of(pattern, matrix.plus_diagonal(pattern, added)), None)


@jax.custom_jvp
def _retried(pattern: Pattern, matrix: Bordered, jitter: Parts) -> tuple[Factorization, Array]:
    @jax.jit  # So that it is traced once, for its shapes and for the loop.
    def attempt(multiple: Array) -> Factorization:
        return _factors(pattern, matrix, jitter, multiple)

    def must_try(last: tuple[Factorization, Array]) -> Array:
        factors, multiple = last
        return (multiple < 1) | (~jnp.isfinite(factors.log_det) & (multiple < _MOST_JITTER))

    def retry(last: tuple[Factorization, Array]) -> tuple[Factorization, Array]:
        _, multiple = last
        return attempt(8 * multiple), 8 * multiple

    untried = trees.varying_like(jnp.full((), 1 / 8, matrix.blocks.dtype), (matrix, jitter))
    return trees.loop(must_try, retry, (trees.zeros_like_result(attempt, untried), untried))


@_retried.defjvp
@full_precision
def _retried_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple:
    """JAX cannot reverse the retries, so the last attempt is differentiated alone."""
    pattern, matrix, jitter = primals
    _, multiple = _retried(*lax.stop_gradient(primals))
    factors, changes = jax.jvp(
        lambda matrix: _factors(pattern, matrix, jitter, multiple), [matrix], [tangents[1]]
    )
    return (factors, multiple), (changes, jnp.zeros_like(multiple))
