"""The factorization C = L D L' of a sparse positive definite matrix of b x b blocks.

    D   Each pivot's diagonal block at the time of its elimination, and then the Schur complement
        that is left on the rest.
    F   The inverse of D's Cholesky factor, so that D^-1 = F'F.
    L   Unit lower triangular. Below a pivot p it is C_ip D_p^-1.

An update is a product of the blocks C_ip F_p'. A product with D_p^-1 itself would lose all digits
to a pivot that is nearly singular, such as a point that one camera sees.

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
from jbrnn.linalg.sparsity import Pattern, Places, StepBlocks, added, at


def assembled(pattern: Pattern, places: Places, blocks: Array) -> Array:
    """Returns the array of blocks of M + M', where M is the sum of these blocks at these places."""
    chex.assert_equal_shape_prefix([blocks, places.positions], 1)
    oriented = jnp.where(places.is_transposed[:, None, None], blocks.mT, blocks)
    oriented += jnp.where(places.is_diagonal[:, None, None], blocks.mT, 0)
    zeros = jnp.zeros_like(blocks, shape=(pattern.size, *blocks.shape[1:]))
    return added(zeros, places.positions, oriented)


def selected(matrix: Array, places: Places) -> Array:
    """Returns the blocks at some places of an array of blocks, or zeros outside its pattern."""
    blocks = matrix.at[places.positions].get(mode="fill", fill_value=0)
    return jnp.where(places.is_transposed[:, None, None], blocks.mT, blocks)


@pytree
class Elimination:
    """The factorization. It is NaN if C is not positive definite.

    Attributes:
        pivot_factors: Each F_p, (pivots, b, b).
        multipliers: The blocks of L below the pivots.
        rest_factor: F for the rest, (rest b, rest b).
        log_det: log|C|.
    """

    pattern: Pattern
    pivot_factors: Array
    multipliers: Array
    rest_factor: Array
    log_det: Array

    @classmethod
    def of(cls, pattern: Pattern, matrix: Array, *, adds_jitter: bool = True) -> "Elimination":
        """Factorizes what `assembled` has returned. The rest may get the jitter that it needs."""
        chex.assert_shape(matrix, (pattern.size, None, None))

        def eliminate(matrix: Array, step: Array) -> Array:
            """Each result is written back before it is read, or a CPU would compute it again."""
            pivots = pattern.pivots_of(step)
            matrix = matrix.at[pivots].set(_factors(matrix, pivots, pattern), mode="drop")

            blocks = pattern.blocks_of(step)
            start = pattern.pivots + blocks.start
            below = lax.dynamic_slice_in_dim(matrix, start, pattern.blocks_at_once)
            whitened = batches.product_each(below, at(matrix, blocks.columns).mT)
            whitened = jnp.where(blocks.is_real[:, None, None], whitened, below)
            matrix = lax.dynamic_update_slice_in_dim(matrix, _apart(whitened), start, axis=0)

            updates = pattern.updates_of(step)
            lefts = at(matrix, pattern.pivots + updates.lefts)
            rights = at(matrix, pattern.pivots + updates.rights)
            return added(matrix, updates.targets, _apart(-batches.product_each(lefts, rights.mT)))

        matrix = _sweep(pattern, eliminate, matrix)
        pivot_factors, below, rest = jnp.split(matrix, [pattern.pivots, pattern.start_of_rest])
        multipliers = below
        if pattern.steps:
            multipliers = batches.product_each(below, at(pivot_factors, pattern.columns))
        else:
            pivot_factors = batches.inverse_factor_each(pivot_factors)
        rest_factor, of_rest = _factorized_rest(rest, pattern.rest, adds_jitter)
        of_pivots = -2 * jnp.log(jnp.diagonal(pivot_factors, axis1=1, axis2=2)).sum()
        return cls(
            pattern=pattern,
            pivot_factors=pivot_factors,
            multipliers=multipliers,
            rest_factor=rest_factor,
            log_det=of_pivots + of_rest,
        )

    def solve(self, rhs: Array) -> Array:
        """Returns C^-1 rhs."""
        return self.backward(self.forward(rhs))

    def forward(self, rhs: Array) -> Array:
        """Returns F L^-1 rhs, in the order of elimination."""
        pattern = self.pattern
        chex.assert_shape(rhs, (pattern.nodes, self.multipliers.shape[1], None))

        def substitute(x: Array, step: Array) -> Array:
            blocks = pattern.blocks_of(step)
            multipliers = _of_step(self.multipliers, blocks.start, blocks)
            products = batches.product_each(multipliers, at(x, blocks.columns))
            return added(x, blocks.rows, _apart(-products))

        x = jnp.zeros_like(rhs).at[pattern.ranks].set(rhs, unique_indices=True)
        of_pivots, of_rest = jnp.split(_sweep(pattern, substitute, x), [pattern.pivots])
        columns = of_rest.reshape(len(self.rest_factor), rhs.shape[2])
        of_rest = _apart(self.rest_factor @ columns).reshape(of_rest.shape)
        return jnp.concatenate([batches.product_each(self.pivot_factors, of_pivots), of_rest])

    def backward(self, whitened: Array) -> Array:
        """Returns L^-T F' times what is in the order of elimination."""
        pattern = self.pattern

        def substitute(x: Array, step: Array) -> Array:
            blocks = pattern.blocks_of(step)
            multipliers = _of_step(self.multipliers, blocks.start, blocks)
            products = batches.product_each(multipliers.mT, at(x, blocks.rows))
            return added(x, blocks.columns, _apart(-products))

        of_pivots, of_rest = jnp.split(whitened, [pattern.pivots])
        columns = of_rest.reshape(len(self.rest_factor), whitened.shape[2])
        of_rest = _apart(columns.T @ self.rest_factor).T.reshape(of_rest.shape)
        x = jnp.concatenate([batches.product_each(self.pivot_factors.mT, of_pivots), of_rest])
        return at(_sweep(pattern, substitute, x, reverse=True), pattern.ranks)

    def selected_inverse(self) -> Array:
        """Returns the blocks of C^-1 within the pattern, as an array of blocks."""
        pattern = self.pattern
        b = self.multipliers.shape[1]

        def recur(inverse: Array, step: Array) -> Array:
            blocks = pattern.blocks_of(step)
            targets, lefts, rights = pattern.updates_of(step)
            multipliers = _of_step(self.multipliers, blocks.start, blocks)
            is_real = targets < pattern.size
            lefts -= blocks.start
            rights -= blocks.start
            later = at(inverse, targets)
            mirrored = jnp.where((lefts == rights)[:, None, None], 0, later.mT)
            by_lefts = _apart(-batches.product_each(later, at(multipliers, rights)))
            by_rights = _apart(-batches.product_each(mirrored, at(multipliers, lefts)))
            below = jnp.zeros_like(multipliers)
            below = added(below, jnp.where(is_real, lefts, len(below)), by_lefts)
            below = added(below, jnp.where(is_real, rights, len(below)), by_rights)
            numbers = blocks.start + jnp.arange(len(below), dtype=jnp.int32)
            positions = jnp.concatenate([pattern.pivots + numbers, blocks.columns])
            changes = jnp.concatenate([below, -batches.product_each(multipliers.mT, below)])
            return added(inverse, positions, _apart(changes))

        of_pivots = batches.product_each(self.pivot_factors.mT, self.pivot_factors)
        of_rest = self.rest_factor
        if pattern.rest:
            of_rest = panels.symmetrized(panels.folded_gram(of_rest, triangular=True))
        of_rest = of_rest.reshape(pattern.rest, b, pattern.rest, b).swapaxes(1, 2)
        of_rest = of_rest.reshape(pattern.rest**2, b, b)
        parts = [of_pivots, jnp.zeros_like(self.multipliers), of_rest]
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


def _apart(values: Array) -> Array:
    """Gives values a kernel of their own on a GPU.

    Within a scatter they would be slow, and the array that they read could not change in place.
    """
    return lax.optimization_barrier(values)


def _factors(matrix: Array, pivots: Array, pattern: Pattern) -> Array:
    """Returns F for a step's pivots. Those that only fill it up repeat the first one."""
    real = jnp.where(pivots < pattern.size, pivots, pivots[0])
    return _apart(batches.inverse_factor_each(at(matrix, real)))


def _of_step(values: Array, start: Array, blocks: StepBlocks) -> Array:
    """Returns a step's blocks from this position on, with zeros for those that only fill it up."""
    sliced = lax.dynamic_slice_in_dim(values, start, len(blocks.is_real))
    return jnp.where(blocks.is_real[:, None, None], sliced, 0)


def _factorized_rest(blocks: Array, nodes: int, adds_jitter: bool) -> tuple[Array, Array]:
    """Returns the inverse factor and the log-determinant, from the blocks of a lower triangle."""
    b = blocks.shape[1]
    lower = blocks.reshape(nodes, nodes, b, b).swapaxes(1, 2).reshape(nodes * b, nodes * b)
    if not nodes:
        return lower, jnp.zeros((), lower.dtype)
    matrix = jnp.tril(lower) + jnp.tril(lower, -1).T
    if not adds_jitter:
        return cholesky.plain_inverse_factor(matrix)
    rounding = jnp.finfo(matrix.dtype).eps * lax.stop_gradient(jnp.diagonal(matrix))
    inverse = cholesky.invert(matrix, rounding, rounding)
    return inverse.inverse_factor, inverse.log_det + jnp.log(rounding).sum()
