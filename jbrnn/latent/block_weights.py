"""The weights from which the local form computes a mean in each block, without its factors."""

from typing import NamedTuple

from jax import Array

from jbrnn.latent import partial_independence
from jbrnn.latent.inducing import ByRow
from jbrnn.latent.partial_independence import PartiallyIndependent, Solved
from jbrnn.runtime import device


class BlockWeights(NamedTuple):
    """What gives the means of k columns in a block.

    Attributes:
        of_rows: The weights of the covariances with the block's own rows, (n, q, k).
        of_inducing_rows: Those of the covariances with the inducing rows, (B, q, M, k).
    """

    of_rows: Array
    of_inducing_rows: Array

    @classmethod
    def of(cls, factorization: PartiallyIndependent, solved: Solved, x: Array) -> "BlockWeights":
        """The inducing rows bring only what the other blocks show."""
        basis = factorization.basis

        def of_block(members: Array) -> Array:
            block = ByRow(partial_independence.inputs_of(members, x), None)
            weights = partial_independence.of_members(members, solved.by_row)
            of_this_block = basis.whitened(basis.cross_transpose_times(block, weights))
            return basis.kernel_weights(solved.v - of_this_block)

        members = factorization.tree.members
        working = 64 * members.shape[1] * basis.whitening[:, 0].size * x.dtype.itemsize
        return cls(solved.by_row, device.batch(of_block, members, bytes_each=working))
