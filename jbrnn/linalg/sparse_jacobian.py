"""A Jacobian J whose rows each touch a few nodes of b parameters, and s that all rows share.

n, q   The numbers of rows, and of residuals in a row.
k      How many nodes a row touches.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.linalg import batches, block_elimination
from jbrnn.linalg.bordered import Bordered, Parts, SelectedInverse
from jbrnn.linalg.jacobian import stacked
from jbrnn.linalg.sparsity import Pattern, Places


class Footprint(NamedTuple):
    """The nodes that each row touches, (n, k), and the places of all its pairs of them."""

    nodes: Array
    places: Places

    @classmethod
    def of(cls, pattern: Pattern, nodes: Array) -> "Footprint":
        later, earlier = np.tril_indices(nodes.shape[1])
        return cls(nodes, pattern.places(nodes[:, later].ravel(), nodes[:, earlier].ravel()))


class SparseJacobian(NamedTuple):
    """J for some rows.

    Attributes:
        blocks: Each row's derivatives in its nodes, (n, k, q, b).
        border: Its derivatives in the shared parameters, (n, q, s).
    """

    footprint: Footprint
    blocks: Array
    border: Array

    def scaled(self, factors: Array) -> "SparseJacobian":
        """Multiplies each of a row's q residuals by a factor."""
        blocks = self.blocks * factors[None, None, :, None]
        return self._replace(blocks=blocks, border=self.border * factors[None, :, None])

    def times(self, vectors: Parts) -> Array:
        """Returns J times r vectors, (n, q, r)."""
        of_rows = vectors.nodes[self.footprint.nodes]
        return _products(self.blocks, of_rows).sum(axis=1) + self._border_times(vectors.border)

    def transpose_times(self, values: Array, nodes: int) -> Parts:
        """Returns J' times values, (n, q, r), for a matrix of so many nodes."""
        n, k, _, b = self.blocks.shape
        r = values.shape[2]
        products = _products(self.blocks.mT, values[:, None]).reshape(n * k, b, r)
        zeros = jnp.zeros_like(products, shape=(nodes, b, r))
        by_node = zeros.at[self.footprint.nodes.ravel()].add(products, mode="promise_in_bounds")
        return Parts(by_node, stacked(self.border).T @ stacked(values))

    def column_squares(self, nodes: int) -> Parts:
        """Returns each column's sum of squares, as one vector."""
        squared = self._replace(blocks=self.blocks**2, border=self.border**2)
        ones = jnp.ones_like(self.border, shape=(*self.border.shape[:2], 1))
        return squared.transpose_times(ones, nodes)

    def gram(self, pattern: Pattern) -> Bordered:
        """Returns J'J."""
        n, k, _, b = self.blocks.shape
        later, earlier = np.tril_indices(k)
        products = _products(self.blocks[:, later].mT, self.blocks[:, earlier])
        halves = np.where(later == earlier, 0.5, 1).astype(products.dtype)
        products = (halves[None, :, None, None] * products).reshape(n * len(later), b, b)
        blocks = block_elimination.assembled(pattern, self.footprint.places, products)
        return Bordered(blocks, self.transpose_times(self.border, pattern.nodes))

    def leverages(self, inverse: SelectedInverse) -> Array:
        """Returns the diagonal of J H^-1 J', (n, q)."""
        n, k, _, b = self.blocks.shape
        later, earlier = np.tril_indices(k)
        between = block_elimination.selected(inverse.blocks, self.footprint.places)
        lefts = _products(self.blocks[:, later], between.reshape(n, len(later), b, b))
        by_pair = jnp.sum(lefts * self.blocks[:, earlier], axis=3)
        counts = np.where(later == earlier, 1, 2).astype(by_pair.dtype)
        of_nodes = jnp.sum(counts[None, :, None] * by_pair, axis=1)
        return of_nodes + jnp.sum(self.times(inverse.factor) ** 2, axis=2)

    def _border_times(self, vectors: Array) -> Array:
        n, q, _ = self.border.shape
        return (stacked(self.border) @ vectors).reshape(n, q, vectors.shape[1])


def _products(first: Array, second: Array) -> Array:
    """Returns the products of matrices with two leading axes, which may broadcast."""
    n, k, rows, inner = first.shape
    columns = second.shape[3]
    second = jnp.broadcast_to(second, (n, k, inner, columns)).reshape(n * k, inner, columns)
    products = batches.product_each(first.reshape(n * k, rows, inner), second)
    return products.reshape(n, k, rows, columns)
