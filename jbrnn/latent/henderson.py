"""Henderson's (1975) mixed model equations, C u = W'T r, as operators on the effects u.

    C = W'T W + Q.

    W   The design of `sparse_design.py`.
    T   The sites' precision.
    Q   The prior's precision. A random grouping has A^-1 (x) G^-1, for the covariance A between its
        levels and G between the k q effects of one level. A fixed factor has next to none.

With V = W Q^-1 W' + T^-1, the solution gives V^-1 r = T (r - W u), and |I + T K| is |C| / |Q|.
"""

import math
from typing import NamedTuple, TypeAlias

import chex
import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import trees
from jbrnn.core.trees import pytree
from jbrnn.kernels.relationships import Entries, Structure, Unrelated
from jbrnn.latent import sparse_design
from jbrnn.latent.sparse_design import Design, Grouping, Layout
from jbrnn.linalg import batches, block_diagonal

# Of a trait's variance, that fixed effects must leave. The equations' floors are 0.4% of that.
LEAST_SHARE = 1e-7


class RandomPrior(NamedTuple):
    """A random grouping's prior. Its methods take and return effects by level, (L, k q, c).

    Attributes:
        structure, covariance, inverse: A, G and G^-1.
    """

    structure: Structure
    covariance: Array
    inverse: Array

    @classmethod
    def of(cls, structure: Structure, covariance: Array) -> "RandomPrior":
        """Adds enough to G's diagonal that a variance of 0 or a correlation of 1 has an inverse."""
        rounding = float(jnp.finfo(covariance.dtype).eps)
        floor = jnp.full_like(covariance[0], rounding**0.6)
        if len(covariance) > 1:
            floor += rounding**0.4 * jnp.diagonal(covariance)
        covariance += jnp.diag(floor)
        return cls(structure, covariance, batches.inverse_each(covariance[None])[0])

    def precision_times(self, effects: Array) -> Array:
        between_levels = self.structure.inverse_times(effects.reshape(len(effects), -1))
        return batches.product_each(self.inverse[None], between_levels.reshape(effects.shape))

    def structure_times(self, effects: Array) -> Array:
        """Returns the product with A alone."""
        return self.structure.times(effects.reshape(len(effects), -1)).reshape(effects.shape)

    def entries(self) -> tuple[Entries, Array]:
        """Returns the entries of A^-1, and Q's block for each, (entries, k q, k q)."""
        entries = self.structure.inverse_entries(self.inverse.dtype)
        return entries, entries.values[:, None, None] * self.inverse[None]

    def diagonal_blocks(self) -> Array:
        diagonal = self.structure.inverse_diagonal(self.inverse.dtype)
        return diagonal[:, None, None] * self.inverse[None]

    def log_normalizer(self) -> Array:
        """Returns -log|Q|."""
        of_level = batches.log_det_each(self.covariance[None])[0]
        return self.structure.size * of_level + len(self.inverse) * self.structure.log_det()

    def draws(self, key: Array, count: int) -> Array:
        """Returns effects that have the prior's covariance."""
        size = len(self.covariance)
        between_levels = self.structure.draws(key, size * count, self.covariance.dtype)
        factor = linalg.cholesky_each(self.covariance[None])
        return batches.product_each(factor, between_levels.reshape(-1, size, count))


class FlatPrior(NamedTuple):
    """A fixed factor's prior, with the methods of `RandomPrior`. It counts as a density of 1.

    Attributes:
        precision: Tiny, or 1 where the effect has no record, (L, q).
        totals: The sites' precision in each level, (L, q).
    """

    precision: Array
    totals: Array

    @classmethod
    def of(cls, totals: Array, precision: float) -> "FlatPrior":
        return cls(jnp.where(totals > 0, jnp.full_like(totals, precision), 1), totals)

    @property
    def structure(self) -> Unrelated:
        return Unrelated(self.precision.shape[-2])

    def precision_times(self, effects: Array) -> Array:
        return self.precision[:, :, None] * effects

    def entries(self) -> tuple[Entries, Array]:
        return self.structure.inverse_entries(self.precision.dtype), self.diagonal_blocks() / 2

    def diagonal_blocks(self) -> Array:
        return linalg.diagonal_matrices(self.precision)

    def log_normalizer(self) -> Array:
        return -math.log(2 * math.pi) * jnp.sign(self.totals).sum()

    def draws(self, key: Array, count: int) -> Array:
        """What the effects are changes no error, so they may as well be 0."""
        return jnp.zeros_like(self.precision, shape=(*self.precision.shape, count))


Prior: TypeAlias = RandomPrior | FlatPrior


@pytree
class Equations:
    """The equations.

    Attributes:
        precision: T, as `linalg.block_diagonal` holds it.
        priors: One for each of the layout's groupings.
    """

    layout: Layout
    design: Design
    precision: Array
    priors: tuple[Prior, ...]

    @property
    def outputs(self) -> int:
        """q"""
        return self.precision.shape[1]

    def with_priors(self) -> list[tuple[Grouping, Prior]]:
        return list(zip(self.layout.groupings, self.priors, strict=True))

    def random(self) -> list[tuple[Grouping, RandomPrior]]:
        """Returns the groupings that are terms, with their priors."""
        return [(each, p) for each, p in self.with_priors() if isinstance(p, RandomPrior)]

    def weighted(self, by_row: Array) -> Array:
        """Returns T times values by row."""
        if self.precision.ndim == 2:
            return block_diagonal.times(self.precision, by_row)
        return batches.product_each(self.precision, by_row)

    def totals(self, by_row: Array) -> Array:
        """Returns W' times values by row."""
        zeros = jnp.zeros_like(by_row, shape=(self.layout.nodes, *by_row.shape[1:]))
        return self.design.add_transposed(zeros, by_row)

    def right_hand_sides(self, columns: Array) -> Array:
        """Returns W'T columns."""
        return self.totals(self.weighted(columns))

    def prior_times(self, effects: Array) -> Array:
        """Returns Q effects."""
        products = [prior.precision_times(each.of(effects)) for each, prior in self.with_priors()]
        return sparse_design.joined(products, self.outputs)

    def times(self, effects: Array) -> Array:
        """Returns C effects."""
        chex.assert_shape(effects, (self.layout.nodes, self.outputs, None))
        by_row = self.weighted(self.design.times(effects))
        return self.design.add_transposed(self.prior_times(effects), by_row)

    def weights(self, columns: Array, solutions: Array) -> Array:
        """Returns V^-1 columns, from the solutions of their equations."""
        return self.weighted(columns - self.design.times(solutions))

    def gram(self, columns: Array, solutions: Array) -> Array:
        """Returns columns' V^-1 columns as a sum of squares, in which nothing cancels.

        The solutions minimise that sum, so their errors enter it only squared.
        """
        residuals = columns - self.design.times(solutions)
        of_rows = jnp.tensordot(residuals, self.weighted(residuals), ((0, 1), (0, 1)))
        of_prior = jnp.tensordot(solutions, self.prior_times(solutions), ((0, 1), (0, 1)))
        return linalg.symmetrized(of_rows + of_prior)

    def log_normalizer(self) -> Array:
        """Returns what log|I + T K| has besides log|C|."""
        return trees.total(prior.log_normalizer() for prior in self.priors)

    def blocks(self) -> Array:
        """Returns q x q blocks M with C = M + M', for the pairs of nodes that `pairs` lists."""
        q = self.outputs
        precision = block_diagonal.full(self.precision)
        blocks = [self.design.pair_weights()[:, :, None, None] * precision[None]]
        for grouping, prior in self.with_priors():
            _, by_entry = prior.entries()
            blocks.append(by_entry.reshape(-1, grouping.width, q, grouping.width, q).swapaxes(2, 3))
        return jnp.concatenate([part.reshape(-1, q, q) for part in blocks])

    def diagonal_blocks(self) -> list[Array]:
        """Returns C's block for each level, as (L, k q, k q) for each grouping."""
        q = self.outputs
        nodes, values, _ = self.design
        precision = block_diagonal.full(self.precision)
        by_grouping = []
        for grouping, prior in self.with_priors():
            k = grouping.width
            slots = slice(grouping.first_slot, grouping.first_slot + k)
            levels = (nodes[slots] - grouping.first_node) // k
            blocks = prior.diagonal_blocks().reshape(-1, k, q, k, q)
            for j in range(k):
                products = jnp.where(levels == levels[j][None], values[slots], 0).T
                products *= values[slots][j][:, None]
                by_row = products[:, None, :, None] * precision[:, :, None]
                blocks = blocks.at[levels[j], j].add(by_row)
            by_grouping.append(blocks.reshape(-1, k * q, k * q))
        return by_grouping


def pairs(layout: Layout, design: Design, structures: list[Structure]) -> list[tuple[Array, Array]]:
    """Returns the pairs of nodes that have a block in C: the rows', and then each prior's."""
    listed = [design.pairs()]
    for grouping, structure in zip(layout.groupings, structures, strict=True):
        entries = structure.inverse_entries(design.values.dtype)
        listed.append(grouping.pairs_of_nodes(entries.rows, entries.columns))
    return listed
