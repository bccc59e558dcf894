"""A Jacobian J whose rows each touch a few nodes of b parameters, and s that all rows share.

n, q   The numbers of rows, and of residuals in a row.
k      How many nodes a row touches.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import rows, trees
from jbrnn.linalg import batches, sparsity
from jbrnn.linalg.bordered import Bordered, Parts, SelectedInverse, column_products
from jbrnn.linalg.jacobian import stacked
from jbrnn.linalg.sparsity import Pattern


class Footprint(NamedTuple):
    """Where some rows lie in the sparse matrix.

    Attributes:
        nodes: Those that each row touches, (n, k).
        positions: The block of each ordered pair of them, (n, k, k). It is beyond the end for a
            pair above the diagonal, whose block is not held.
    """

    nodes: Array
    positions: Array

    @classmethod
    def of(cls, pattern: Pattern, nodes: Array) -> "Footprint":
        places = pattern.places(*jnp.broadcast_arrays(nodes[:, :, None], nodes[:, None]))
        return cls(nodes, jnp.where(places.is_transposed, pattern.size, places.positions))


class SparseJacobian(NamedTuple):
    """J for some rows.

    Attributes:
        blocks: Each row's derivatives in its nodes, (n, q, k b).
        border: Its derivatives in the shared parameters, (n, q, s).
    """

    footprint: Footprint
    blocks: Array
    border: Array

    def scaled(self, factors: Array) -> "SparseJacobian":
        """Multiplies each of a row's q residuals by a factor."""
        factors = factors[None, :, None]
        return self._replace(blocks=factors * self.blocks, border=factors * self.border)

    def times(self, vectors: Parts) -> Array:
        """Returns J times r vectors, (n, q, r)."""
        n, q, width = self.blocks.shape
        r = vectors.border.shape[1]
        of_rows = vectors.nodes[self.footprint.nodes].reshape(n, width, r)
        of_border = (stacked(self.border) @ vectors.border).reshape(n, q, r)
        return batches.product_each(self.blocks, of_rows) + of_border

    def transpose_times(self, values: Array, nodes: int, b: int) -> Parts:
        """Returns J' times values, (n, q, r), for a matrix of so many nodes."""
        touched = self.footprint.nodes.ravel()
        r = values.shape[2]
        products = batches.product_each(self.blocks.mT, values).reshape(len(touched), b, r)
        zeros = jnp.zeros_like(products, shape=(nodes, b, r))
        by_node = sparsity.added(zeros, touched, products)
        return Parts(by_node, column_products(self.border, values))

    def gram(self, pattern: Pattern, b: int) -> Bordered:
        """Returns J'J. The rows' products are made for a chunk at a time."""
        n, k = self.footprint.nodes.shape
        size = self._rows_at_once()

        def add_chunk(number: Array, matrix: Array) -> Array:
            start = jnp.minimum(number * size, n - size)
            blocks = lax.dynamic_slice_in_dim(self.blocks, start, size)
            positions = lax.dynamic_slice_in_dim(self.footprint.positions, start, size)
            is_new = start + jnp.arange(size, dtype=start.dtype) >= number * size
            positions = jnp.where(is_new[:, None, None], positions, pattern.size)
            products = batches.product_each(blocks.mT, blocks).reshape(size, k, b, k, b)
            return sparsity.added(
                matrix, positions.ravel(), products.swapaxes(2, 3).reshape(-1, b, b)
            )

        matrix = jnp.zeros_like(self.blocks, shape=(pattern.size, b, b))
        if k:
            matrix = trees.varying_like(matrix, (self, pattern))
            matrix = lax.fori_loop(0, -(-n // size), add_chunk, matrix)
        return Bordered(matrix, self.transpose_times(self.border, pattern.nodes, b))

    def leverages(self, inverse: SelectedInverse) -> Array:
        """Returns the diagonal of J H^-1 J', (n, q)."""

        def of_chunk(part: SparseJacobian) -> Array:
            n, _, width = part.blocks.shape
            nodes, positions = part.footprint
            held = inverse.blocks.at[positions].get(mode="fill", fill_value=0)
            # A block below the diagonal counts for the one above it too.
            held = jnp.where((nodes[:, :, None] == nodes[:, None])[..., None, None], held, 2 * held)
            lefts = batches.product_each(part.blocks, held.swapaxes(2, 3).reshape(n, width, width))
            of_nodes = jnp.sum(lefts * part.blocks, axis=2)
            return of_nodes + jnp.sum(part.times(inverse.factor) ** 2, axis=2)

        return rows.each(of_chunk, self, chunk=self._rows_at_once())

    def _rows_at_once(self) -> int:
        n, _, width = self.blocks.shape
        return min(max(sparsity.numbers_at_once() // max(width**2, 1), 1), n)
