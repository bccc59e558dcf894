"""The algebra of the partially independent conditional (Snelson and Ghahramani, 2007).

The covariance is what M inducing rows explain, and within each block of b rows all of the rest:

    K ~ Phi Phi' + blocks of (K - Phi Phi'),   Phi as in `inducing.py`.

For one block, with R as the root of its sites' precision and E as that rest,

    I + R E R = L L',   W = L^-1,   A = W R Phi.

The weights v of Phi have the posterior precision P = I + the sum of all A'A, whose inverse is C'C.
By Woodbury's identity,

    V^-1 = R W' (I - A C'C A') W R.

Each output takes about n (b + M)^2 operations, and keeps n (b + M) numbers. The blocks meet only in
sums, so shards take a share of them each.
"""

from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import axes, numerics
from jbrnn.core.axes import Axis
from jbrnn.core.trees import pytree
from jbrnn.latent.block_tree import BlockTree
from jbrnn.latent.inducing import Basis, ByRow
from jbrnn.linalg import by_output
from jbrnn.runtime import device

_LEAST_NUGGET = 1e-10  # As a fraction of K's diagonal. E is a difference that is rounded as much.
_MATRICES_OF_A_BLOCK = 64  # With these in mind, a GPU takes its blocks in several batches.


class Block(NamedTuple):
    """One block's factors.

    Attributes:
        inverse_factors: Each output's W, (q, b, b).
        loadings: Each output's A, (q, b, M).
        log_det: The sum of their log|I + R E R|.
    """

    inverse_factors: Array
    loadings: Array
    log_det: Array

    @classmethod
    def of(cls, basis: Basis, x: Array, features: Array, scales: Array) -> "Block":
        """Factorizes rows, (b, p), with their Phi', (c, M, b), and their R, (b, q)."""
        terms = basis.terms
        of_rows = terms.features(x)
        covariances = terms.total(terms.matrices(of_rows, of_rows))

        def with_rest(covariance: Array, features: Array) -> tuple[Array, Array]:
            diagonal = jnp.diagonal(covariance)
            nugget = linalg.jitter(diagonal) + _LEAST_NUGGET * diagonal
            return covariance - features.T @ features, nugget

        def of_output(rest: Array, nugget: Array, features: Array, scale: Array) -> "Block":
            signal = scale[:, None] * rest * scale[None]
            inverse = linalg.invert(signal, jnp.ones_like(scale), scale**2 * nugget)
            loadings = linalg.triangle_times(inverse.inverse_factor, scale[:, None] * features.T)
            return Block(inverse.inverse_factor, loadings, inverse.log_det)

        rests, nuggets = by_output.each(with_rest, covariances, features)
        block = by_output.each(of_output, rests, nuggets, features, scales.T)
        return block._replace(log_det=block.log_det.sum())


class Solved(NamedTuple):
    """V^-1 times some columns, (n, q, k), and the weights v that fit those columns, (q, M, k)."""

    by_row: Array
    v: Array


@pytree
class PartiallyIndependent:
    """The factorization.

    Attributes:
        scales: The diagonal of R, (n, q).
        members, blocks: The rows and the factors of this shard's B blocks, (B, b) and (B, ...).
        inverse_factors: Each output's C, (q, M, M).
        log_det: log|I + T K|.
        axis: That of the shards. All of them have all rows.
    """

    basis: Basis
    tree: BlockTree
    scales: Array
    members: Array
    blocks: Block
    inverse_factors: Array
    log_det: Array
    axis: Axis | None = None

    @classmethod
    def of(
        cls, basis: Basis, tree: BlockTree, x: Array, precision: Array, axis: Axis | None = None
    ) -> Self:
        """Factorizes V for scaled rows, (n, p), and their sites' precision, (n, q)."""
        chex.assert_equal_shape_prefix([x, precision], 1)
        scales = numerics.safe_sqrt(precision)
        members = axes.share(tree.members, axis, fill=len(x))
        q = precision.shape[1]

        def of_block(members: Array) -> Block:
            rows = inputs_of(members, x)
            return Block.of(
                basis, rows, basis.features(ByRow(rows, None)), of_members(members, scales)
            )

        width = members.shape[1] + len(basis.z)
        working = _MATRICES_OF_A_BLOCK * q * members.shape[1] * width * x.dtype.itemsize
        blocks = device.batch(of_block, members, bytes_each=working)

        def add_gram(total: Array, loadings: Array) -> tuple[Array, None]:
            return total + by_output.each(linalg.folded_gram, loadings), None

        if device.on_cpu():
            zeros = jnp.zeros_like(blocks.loadings, shape=(q, len(basis.z), len(basis.z)))
            grams = linalg.symmetrized(jax.lax.scan(add_gram, zeros, blocks.loadings)[0])
        else:
            grams = jnp.einsum("aqim,aqin->qmn", blocks.loadings, blocks.loadings)
        grams, log_det = axes.add((grams, blocks.log_det.sum()), axis)

        def of_output(gram: Array) -> linalg.CholeskyInverse:
            diagonal = jnp.diagonal(gram)
            jitter = linalg.jitter_beside_identity(diagonal)
            return linalg.invert(gram, jnp.ones_like(diagonal), jitter)

        inverses = by_output.each(of_output, grams)
        return cls(
            basis=basis,
            tree=tree,
            scales=scales,
            members=members,
            blocks=blocks,
            inverse_factors=inverses.inverse_factor,
            log_det=log_det + inverses.log_det.sum(),
            axis=axis,
        )

    def solve(self, rhs: Array) -> Solved:
        """Solves for right-hand sides (n, q, k)."""
        chex.assert_shape(rhs, (*self.scales.shape, None))
        factors, loadings, _ = self.blocks
        by_block = of_members(self.members, self.scales[:, :, None] * rhs).swapaxes(1, 2)
        whitened = factors @ by_block
        totals = axes.add(jnp.sum((whitened.mT @ loadings).mT, axis=0), self.axis)
        v = self.inverse_factors.mT @ (self.inverse_factors @ totals)
        remaining = whitened - loadings @ jnp.broadcast_to(v, (len(loadings), *v.shape))
        solved = self._by_row((remaining.mT @ factors).mT.swapaxes(1, 2))
        return Solved(self.scales[:, :, None] * solved, v)

    def leverages(self) -> Array:
        """Returns each site's precision times u's posterior variance, (n, q)."""

        def of_output(factor: Array, loadings: Array, of_weights: Array) -> Array:
            through_weights = linalg.triangle_times(of_weights, loadings.T) @ factor
            return jnp.sum(factor**2, axis=0) - jnp.sum(through_weights**2, axis=0)

        def of_block(factors: Array, loadings: Array) -> Array:
            return by_output.each(of_output, factors, loadings, self.inverse_factors).T

        factors, loadings, _ = self.blocks
        working = _MATRICES_OF_A_BLOCK * loadings[0].size * loadings.dtype.itemsize
        diagonals = self._by_row(device.batch(of_block, factors, loadings, bytes_each=working))
        return jnp.where(self.scales > 0, jnp.clip(1 - diagonals, 0, 1), 0)

    def _by_row(self, by_block: Array) -> Array:
        """Returns values of this shard's blocks, (B, b, ...), as those of all rows, (n, ...)."""
        zeros = jnp.zeros_like(by_block, shape=(len(self.scales), *by_block.shape[2:]))
        return axes.add(zeros.at[self.members].set(by_block, mode="drop"), self.axis)


def of_members(members: Array, values: Array) -> Array:
    """Returns the values of some blocks' rows, with zeros where a block has no row."""
    return values.at[members].get(mode="fill", fill_value=0)


def inputs_of(members: Array, x: Array) -> Array:
    """Returns some blocks' inputs, with a real row's where a block has none."""
    return x[jnp.minimum(members, len(x) - 1)]
