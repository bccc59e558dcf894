"""The marginals of a sparse H^-1, which is never formed.

What is inverted is H + E, where the diagonal E only covers H's rounding. With Z = (H + E)^-1:

- The variances and leverages need Z only where H has a block (Takahashi's recurrence).
- The sandwich Z M Z is the derivative of Z when H changes by -M.
- A direction that the residuals leave free, such as a gauge, has the variance 1 / E, which need not
  look large. Z E keeps such directions and shrinks all others, so a few products with it show which
  parameters take part in one. Their variances are multiplied by 1 / eps.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import lm
from jbrnn.core import axes, numerics, trees
from jbrnn.linalg.bordered import Bordered, Factorization, SelectedInverse
from jbrnn.lm import bounds
from jbrnn.lm.sparse import SparseCurvature
from jbrnn.lsq import inverses
from jbrnn.lsq.inverses import Marginals
from jbrnn.lsq.problem import Sum

_PROBES = 8
# The share of a variance that Z E Z E Z E Z must keep. Eight probes miss it once in ten million.
_UNDETERMINED = 0.01


class SparseInverse(NamedTuple):
    """Z at some parameters.

    Attributes:
        matrix, jitter: H + E, with any fixed parameters held, and E's diagonal.
        selected: The part of Z that is needed.
    """

    problem: Sum
    curvature: SparseCurvature
    matrix: Bordered
    jitter: Array
    is_free: Array
    factorization: Factorization
    selected: SelectedInverse

    @classmethod
    def at(cls, problem: Sum, solver: lm.Solver, params: Array) -> "SparseInverse":
        is_free = inverses.free_parameters(problem, params)
        linearization = solver.linearize(problem, params)
        curvature = linearization.curvature
        assert isinstance(curvature, SparseCurvature)
        held = lax.stop_gradient(bounds.holding(is_free == 0, linearization))
        factorization, jitter = curvature.with_enough_jitter(held)
        matrix = curvature.plus(held + jitter)
        selected = factorization.selected_inverse()
        return cls(problem, curvature, matrix, jitter, is_free, factorization, selected)

    @property
    def rank(self) -> Array:
        effective = 1 - self.jitter * self._marginals_of(self.selected).variances
        return jnp.round(self.is_free @ effective)

    def leverages(self) -> list[Array]:
        return [
            axes.add(each.jacobian.leverages(self.selected).sum(axis=0), each.axis)
            for each in self.curvature.sets
        ]

    def column_squares(self, number: int, is_chosen: Array) -> Array:
        def chosen_squares(entries: Array) -> Array:
            return jnp.where(is_chosen[None, :, None], entries**2, 0)

        return self.curvature.sets[number].column_sums(self.curvature.structure, chosen_squares)

    def marginals(self) -> Marginals:
        return self._without_jitter(self._marginals_of(self.selected))

    def sandwich(self, variances: list[Array], pooled: Array) -> Marginals:
        structure = self.curvature.structure

        def marginals_of(matrix: Bordered) -> Marginals:
            return self._marginals_of(
                Factorization.of(structure.pattern, matrix).selected_inverse()
            )

        by_set = zip(self.curvature.sets, variances, strict=True)
        middle = trees.total(each.gram(structure, numerics.safe_sqrt(v)) for each, v in by_set)
        middle = middle.plus_diagonal(structure.pattern, structure.split(pooled * self.jitter))
        _, changes = jax.jvp(marginals_of, [self.matrix], [middle])
        marginals = Marginals(jnp.maximum(-changes.variances, 0), -changes.covariance)
        return self._without_jitter(marginals)

    def _marginals_of(self, selected: SelectedInverse) -> Marginals:
        """Returns the variances of all parameters, and the covariance of the whole border."""
        structure = self.curvature.structure
        variances = structure.joined(selected.diagonal(structure.pattern))
        return Marginals(variances[:, 0], selected.corner())

    def _without_jitter(self, marginals: Marginals) -> Marginals:
        """Takes E's effect out, and keeps the covariance of the parameters without an index."""
        structure = self.curvature.structure
        factors = self.is_free * lax.stop_gradient(self)._inflation()
        shared = self.problem.shared_positions()
        in_border = structure.places[shared] - structure.of_nodes.size
        scales = jnp.sqrt(factors[shared])
        covariance = scales[:, None] * marginals.covariance[in_border][:, in_border] * scales[None]
        return Marginals(factors * marginals.variances, covariance)

    def _inflation(self) -> Array:
        """Returns each variance without E over that with it, from H^-1 = Z + Z E Z + ..."""
        structure = self.curvature.structure
        dtype = self.jitter.dtype

        def shrunk(vectors: Array, _: None) -> tuple[Array, Array]:
            solved = structure.joined(self.factorization.solve(structure.split(vectors)))
            return self.jitter[:, None] * solved, jnp.mean(solved**2, axis=1)

        signs = numerics.random_signs(jax.random.key(0), len(self.jitter), _PROBES, dtype)
        probes = trees.varying_like(jnp.sqrt(self.jitter)[:, None] * signs, self.factorization)
        _, terms = lax.scan(shrunk, probes, length=2)
        first_order, third_order = terms / self._marginals_of(self.selected).variances[None]
        return jnp.where(third_order > _UNDETERMINED, 1 / jnp.finfo(dtype).eps, 1 + first_order)
