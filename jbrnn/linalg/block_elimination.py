"""The factorization C = L D L' of a sparse positive definite matrix of b x b blocks.

    D   Each pivot's diagonal block at the time of its elimination, and then the Schur complement
        that is left on the rest, which has a dense Cholesky factor.
    L   Unit lower triangular. Below a pivot p it is C_ip D_p^-1.

The blocks of Z = C^-1 within the factor's pattern follow from the last pivot to the first, by the
recurrence of Takahashi, Fagan and Chen (1973):

    Z_ip = -sum_j Z_ij L_jp,   Z_pp = D_p^-1 - sum_i L_ip' Z_ip.

`sparsity.py` says how the blocks are held. Vectors are (nodes, b, k).
"""

from collections.abc import Callable

import chex
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees
from jbrnn.core.trees import pytree
from jbrnn.linalg import batches, cholesky, panels
from jbrnn.linalg.sparsity import Pattern, Places, StepBlocks


def assembled(pattern: Pattern, places: Places, blocks: Array) -> Array:
    """Returns the array of blocks of M + M', where M is the sum of these blocks at these places."""
    chex.assert_equal_shape_prefix([blocks, places.positions], 1)
    oriented = jnp.where(places.is_transposed[:, None, None], blocks.mT, blocks)
    oriented += jnp.where(places.is_diagonal[:, None, None], blocks.mT, 0)
    zeros = jnp.zeros_like(blocks, shape=(pattern.size, *blocks.shape[1:]))
    return zeros.at[places.positions].add(oriented, mode="drop")


def selected(matrix: Array, places: Places) -> Array:
    """Returns the blocks at some places of an array of blocks, or zeros outside its pattern."""
    blocks = matrix.at[places.positions].get(mode="fill", fill_value=0)
    return jnp.where(places.is_transposed[:, None, None], blocks.mT, blocks)


@pytree
class Elimination:
    """The factorization.

    Attributes:
        pivot_inverses: Each D_p^-1, (pivots, b, b).
        multipliers: The blocks of L below the pivots.
        rest_factor: The inverse of the Schur complement's Cholesky factor, (rest b, rest b).
        log_det: log|C|. It is NaN if C is not positive definite.
    """

    pattern: Pattern
    pivot_inverses: Array
    multipliers: Array
    rest_factor: Array
    log_det: Array

    @classmethod
    def of(cls, pattern: Pattern, matrix: Array) -> "Elimination":
        """Factorizes what `assembled` has returned."""
        chex.assert_shape(matrix, (pattern.size, None, None))

        def eliminate(matrix: Array, step: Array) -> Array:
            blocks = pattern.blocks_of(step)
            updates = pattern.updates_of(step)
            below = _of_step(matrix, pattern.pivots + blocks.start, blocks)
            pivots = matrix[jnp.where(blocks.is_real, blocks.columns, 0)]
            multipliers = batches.product_each(below, batches.inverse_each(pivots))
            # So that the compiler reads the matrix first, and then updates it in place.
            multipliers, below = lax.optimization_barrier((multipliers, below))
            products = batches.product_each(multipliers[updates.lefts], below[updates.rights].mT)
            return matrix.at[updates.targets].add(-products, mode="drop")

        matrix = _sweep(pattern, eliminate, matrix)
        pivots, below, rest = jnp.split(matrix, [pattern.pivots, pattern.start_of_rest])
        pivot_inverses = batches.inverse_each(pivots)
        multipliers = below
        if pattern.steps:
            multipliers = batches.product_each(below, pivot_inverses[pattern.columns])
        rest_factor, of_rest = _factorized_rest(rest, pattern.rest)
        log_det = batches.log_det_each(pivots).sum() + of_rest
        return cls(
            pattern=pattern,
            pivot_inverses=pivot_inverses,
            multipliers=multipliers,
            rest_factor=rest_factor,
            log_det=log_det,
        )

    def solve(self, rhs: Array) -> Array:
        """Returns C^-1 rhs."""
        pattern = self.pattern
        chex.assert_shape(rhs, (pattern.nodes, self.multipliers.shape[1], None))

        def forward(x: Array, step: Array) -> Array:
            blocks = pattern.blocks_of(step)
            multipliers = _of_step(self.multipliers, blocks.start, blocks)
            products = batches.product_each(multipliers, x[blocks.columns])
            return x.at[blocks.rows].add(-lax.optimization_barrier(products))

        def backward(x: Array, step: Array) -> Array:
            blocks = pattern.blocks_of(step)
            multipliers = _of_step(self.multipliers, blocks.start, blocks)
            products = batches.product_each(multipliers.mT, x[blocks.rows])
            return x.at[blocks.columns].add(-lax.optimization_barrier(products))

        x = jnp.zeros_like(rhs).at[pattern.ranks].set(rhs, unique_indices=True)
        of_pivots, of_rest = jnp.split(_sweep(pattern, forward, x), [pattern.pivots])
        whitened = self.rest_factor @ of_rest.reshape(len(self.rest_factor), -1)
        of_rest = (whitened.T @ self.rest_factor).T.reshape(of_rest.shape)
        x = jnp.concatenate([batches.product_each(self.pivot_inverses, of_pivots), of_rest])
        return _sweep(pattern, backward, x, reverse=True)[pattern.ranks]

    def selected_inverse(self) -> Array:
        """Returns the blocks of C^-1 within the pattern, as an array of blocks."""
        pattern = self.pattern
        b = self.multipliers.shape[1]

        def recur(inverse: Array, step: Array) -> Array:
            blocks = pattern.blocks_of(step)
            targets, lefts, rights = pattern.updates_of(step)
            multipliers = _of_step(self.multipliers, blocks.start, blocks)
            later = inverse.at[targets].get(mode="fill", fill_value=0)
            mirrored = jnp.where((lefts == rights)[:, None, None], 0, later.mT)
            below = jnp.zeros_like(multipliers)
            below = below.at[lefts].add(-batches.product_each(later, multipliers[rights]))
            below = below.at[rights].add(-batches.product_each(mirrored, multipliers[lefts]))
            numbers = blocks.start + jnp.arange(len(below), dtype=jnp.int32)
            positions = jnp.concatenate([pattern.pivots + numbers, blocks.columns])
            changes = jnp.concatenate([below, -batches.product_each(multipliers.mT, below)])
            return inverse.at[positions].add(lax.optimization_barrier(changes))

        of_rest = panels.symmetrized(panels.folded_gram(self.rest_factor, triangular=True))
        of_rest = of_rest.reshape(pattern.rest, b, pattern.rest, b).swapaxes(1, 2)
        parts = [self.pivot_inverses, jnp.zeros_like(self.multipliers), of_rest.reshape(-1, b, b)]
        return _sweep(pattern, recur, jnp.concatenate(parts), reverse=True)


def _sweep(
    pattern: Pattern, step: Callable[[Array, Array], Array], first: Array, *, reverse: bool = False
) -> Array:
    """Applies all of a pattern's steps in turn."""
    if not pattern.steps:
        return first
    numbers = jnp.arange(pattern.steps, dtype=jnp.int32)
    first = trees.varying_like(first, pattern)
    last, _ = lax.scan(lambda state, i: (step(state, i), None), first, numbers, reverse=reverse)
    return last


def _of_step(values: Array, start: Array, blocks: StepBlocks) -> Array:
    """Returns a step's blocks from this position on, with zeros for those that only fill it up."""
    sliced = lax.dynamic_slice_in_dim(values, start, len(blocks.is_real))
    return jnp.where(blocks.is_real[:, None, None], sliced, 0)


def _factorized_rest(blocks: Array, nodes: int) -> tuple[Array, Array]:
    """Returns the inverse factor and the log-determinant, from the blocks of a lower triangle."""
    b = blocks.shape[1]
    lower = blocks.reshape(nodes, nodes, b, b).swapaxes(1, 2).reshape(nodes * b, nodes * b)
    matrix = jnp.tril(lower) + jnp.tril(lower, -1).T
    rounding = jnp.finfo(matrix.dtype).eps * lax.stop_gradient(jnp.diagonal(matrix))
    inverse = cholesky.invert(matrix, rounding, rounding)
    return inverse.inverse_factor, inverse.log_det + jnp.log(rounding).sum()
