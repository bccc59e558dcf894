"""The marginals of a sparse H^-1, which is never formed.

What is inverted is H + E, where the diagonal E only covers H's rounding. Its inverse Z is needed
only where H has a block, for the variances and the leverages. The sandwich Z M Z is the derivative
of Z when H changes by -M.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import lm
from jbrnn.core import axes, numerics, trees
from jbrnn.linalg.bordered import Bordered, Factorization, Parts, SelectedInverse
from jbrnn.lm import bounds
from jbrnn.lm.sparse import SparseCurvature
from jbrnn.lsq import inverses, resolution
from jbrnn.lsq.inverses import Marginals
from jbrnn.lsq.problem import Sum
from jbrnn.lsq.resolution import Resolution


class SparseInverse(NamedTuple):
    """Z at some parameters.

    Attributes:
        matrix, jitter: H + E, with any fixed parameters held, and E's diagonal.
        selected: The part of Z that is needed.
    """

    problem: Sum
    linearization: lm.Linearization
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
        return cls(problem, linearization, matrix, jitter, is_free, factorization, selected)

    @property
    def curvature(self) -> SparseCurvature:
        assert isinstance(self.linearization.curvature, SparseCurvature)
        return self.linearization.curvature

    @property
    def rank(self) -> Array:
        effective = 1 - self.jitter * self._marginals_of(self.selected).variances
        return jnp.round(self.is_free @ effective)

    def times(self, vectors: Array) -> Array:
        structure = self.curvature.structure
        return structure.joined(self.factorization.solve(structure.split(vectors)))

    def gram_times(self, vectors: Array) -> Array:
        return self.curvature.times(vectors)

    def leverages(self) -> list[Array]:
        return [
            axes.add(each.jacobian.leverages(self.selected).sum(axis=0), each.axis)
            for each in self.curvature.sets
        ]

    def column_squares(self, number: int, is_chosen: Array) -> Array:
        factors = is_chosen.astype(self.jitter.dtype)
        return self.curvature.sets[number].column_squares(self.curvature.structure, factors)

    def resolution(self) -> Resolution:
        held = lax.stop_gradient(self)
        structure = held.curvature.structure
        factorization = held.factorization
        in_nodes = structure.of_nodes.size
        noise = resolution.white_noise(in_nodes + len(structure.of_border), self.jitter.dtype)
        of_nodes, of_border = jnp.split(trees.varying_like(noise, factorization), [in_nodes])
        white = Parts(of_nodes.reshape(*structure.of_nodes.shape, -1), of_border)
        draws = structure.joined(factorization.backward(white))
        return resolution.of_inverse(draws, held.gram_times, held.times)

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
        shared = self.problem.shared_positions()
        in_border = structure.places[shared] - structure.of_nodes.size
        marginals = marginals._replace(covariance=marginals.covariance[in_border][:, in_border])
        return marginals.scaled(self.is_free * self.resolution().inflation, shared)
