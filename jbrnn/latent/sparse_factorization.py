"""V's factorization by way of Henderson's equations, and the exact one by block elimination.

With S = C^-1, which is the effects' posterior covariance, a random grouping of L levels has

    tr(V^-1 dK) = <L G^-1 - G^-1 (sum over levels a, b of A^-1[a, b] S[a, b]) G^-1, dG>,

and a row has the leverage R (W S W') R'. Both need S only where C itself has a block.
"""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import rows, trees
from jbrnn.latent.henderson import Equations
from jbrnn.latent.interface import Derivatives, Factorization, KernelTraces
from jbrnn.latent.sparse_design import Design, Grouping
from jbrnn.latent.sparse_terms import SparseDerivatives
from jbrnn.linalg import batches, block_diagonal, block_elimination
from jbrnn.linalg.block_elimination import Elimination
from jbrnn.linalg.low_rank import LowRank
from jbrnn.linalg.sparsity import Pattern, Places

_ROWS_TO_SOLVE_FOR = 64  # At once, where a pattern lacks their pairs of levels.


class HendersonFactorization(Factorization):
    """What both ways to solve the equations share. Covariances are given the mean's weights."""

    equations: Equations

    is_exact: ClassVar[bool] = True

    @property
    def share_of_error(self) -> float:
        """A bound on the variances' Monte Carlo errors, as a share of their standard errors."""
        return 0.0

    @abc.abstractmethod
    def solve_equations(self, rhs: Array) -> Array:
        """Returns C^-1 rhs."""

    @abc.abstractmethod
    def term_traces(self) -> list[Array]:
        """Returns each random grouping's matrix M with tr(V^-1 dK) = <M, dG>."""

    @abc.abstractmethod
    def row_covariances(self, design: Design) -> Array:
        """Returns the posterior covariance of each row of W u, (n, q, q)."""

    @abc.abstractmethod
    def level_covariances(self, grouping: Grouping) -> Array:
        """Returns the posterior covariance of each level's effects, (L, k q, k q)."""

    @abc.abstractmethod
    def describe(self) -> str:
        """Returns what a summary calls the form."""

    def effects_for(self, columns: Array) -> Array:
        """Returns the effects that fit these columns best."""
        return self.solve_equations(self.equations.right_hand_sides(columns))

    def solve(self, rhs: Array) -> Array:
        return self.equations.weights(rhs, self.effects_for(rhs))

    def gram(self, columns: Array) -> Array:
        return self.equations.gram(columns, self.effects_for(columns))

    def between_rows(self, design: Design) -> Array:
        """Returns W S W' for some rows, (n, q, n, q), by a solve for each row and output."""
        n = design.values.shape[1]
        q = self.equations.outputs
        identity = jnp.eye(n * q, dtype=design.values.dtype).reshape(n, q, n * q)
        zeros = jnp.zeros_like(identity, shape=(self.equations.layout.nodes, q, n * q))
        solved = self.solve_equations(design.add_transposed(zeros, identity))
        return design.times(solved).reshape(n, q, n, q)

    def trace_with(self, derivatives: Derivatives, correction: LowRank) -> KernelTraces:
        assert isinstance(derivatives, SparseDerivatives)
        corrections = self.corrections(correction.left, correction.right)
        return derivatives.traces(list(map(jnp.subtract, self.term_traces(), corrections)))

    def corrections(self, left: Array, right: Array) -> list[Array]:
        """Returns each random grouping's matrix M with tr(left right' dK) = <M, dG>."""
        of_left = self.equations.totals(left)
        of_right = self.equations.totals(right)
        return [
            jnp.einsum("lac,lbc->ab", each.of(of_left), prior.structure_times(each.of(of_right)))
            for each, prior in self.equations.random()
        ]


class Eliminated(HendersonFactorization):
    """The exact factorization.

    Attributes:
        inverse: The blocks of S within the elimination's pattern.
        places: Where those of `henderson.pairs` lie in it.
    """

    elimination: Elimination
    inverse: Array
    places: tuple[Places, ...]

    @classmethod
    def of(
        cls, sites: object, equations: Equations, pattern: Pattern, places: tuple[Places, ...]
    ) -> "Eliminated":
        all_places = jax.tree.map(lambda *parts: jnp.concatenate(parts), *places)
        matrix = block_elimination.assembled(pattern, all_places, equations.blocks())
        elimination = Elimination.of(pattern, matrix)
        return cls(sites, equations, elimination, elimination.selected_inverse(), places)

    def describe(self) -> str:
        return "Henderson's sparse equations, solved exactly"

    def solve_equations(self, rhs: Array) -> Array:
        return _solved(self.elimination, rhs)

    def log_det(self) -> Array:
        return self.elimination.log_det + self.equations.log_normalizer()

    def leverages(self) -> Array:
        covariances = self._of_rows(self.equations.design, self.places[0])
        factors = self.sites.sqrt_precision
        if factors.ndim == 2:
            return factors**2 * block_diagonal.diagonal(covariances)
        return batches.product_each(batches.product_each(factors, covariances), factors.mT)

    def term_traces(self) -> list[Array]:
        traces = []
        for (grouping, prior), places in zip(
            self.equations.random(), self.places[1:], strict=False
        ):
            entries, _ = prior.entries()
            half = jnp.tensordot(entries.values, self._between_levels(grouping, places), 1)
            expected = prior.inverse @ (half + half.T) @ prior.inverse
            traces.append(grouping.levels * prior.inverse - expected)
        return traces

    def row_covariances(self, design: Design) -> Array:
        """A row whose levels have no block in the pattern takes a solve."""
        pattern = self.elimination.pattern
        places = pattern.places(*design.pairs())
        covariances = self._of_rows(design, places)
        if len(design.nodes) == 1 or not pattern.pivots:
            return covariances
        weights = design.pair_weights()
        is_lacking = (places.positions.reshape(weights.shape) == pattern.size) & (weights != 0)

        def by_solving(chosen: Array) -> Array:
            some = jax.tree.map(lambda by_slot: by_slot[:, chosen], design)
            return jnp.einsum("iaib->iab", self.between_rows(some))

        return rows.redone(covariances, is_lacking.any(axis=0), by_solving, _ROWS_TO_SOLVE_FOR)

    def level_covariances(self, grouping: Grouping) -> Array:
        levels = jnp.arange(grouping.levels, dtype=jnp.int32)
        return self.between_levels(grouping, levels, levels)

    def between_levels(self, grouping: Grouping, first: Array, second: Array) -> Array:
        """Returns S for pairs of levels that have a block in C, (pairs, k q, k q)."""
        places = self.elimination.pattern.places(*grouping.pairs_of_nodes(first, second))
        return self._between_levels(grouping, places)

    def _between_levels(self, grouping: Grouping, places: Places) -> Array:
        k = grouping.width
        q = self.equations.outputs
        blocks = block_elimination.selected(self.inverse, places).reshape(-1, k, k, q, q)
        return blocks.swapaxes(2, 3).reshape(-1, k * q, k * q)

    def _of_rows(self, design: Design, places: Places) -> Array:
        weights = design.pair_weights()
        blocks = block_elimination.selected(self.inverse, places)
        blocks = blocks.reshape(*weights.shape, *blocks.shape[1:])
        half = trees.total(w[:, None, None] * each for w, each in zip(weights, blocks, strict=True))
        return half + half.mT


_solved = jax.jit(Elimination.solve)  # So that a round traces it once for each shape.
