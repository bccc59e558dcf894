"""The sparse form: J'J by blocks, for rows that each touch a few of the parameters.

The parameters are cut into nodes of one size, and a border of those that any row may touch.
`linalg/bordered.py` factorizes such a matrix.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, trees
from jbrnn.core.axes import Axis
from jbrnn.core.trees import pytree, static
from jbrnn.linalg import bordered
from jbrnn.linalg.bordered import Bordered, Factorization, Parts
from jbrnn.linalg.sparse_jacobian import SparseJacobian
from jbrnn.linalg.sparsity import Pattern
from jbrnn.lm.covariance import Covariance
from jbrnn.lm.linearization import Inverse, RowSums
from jbrnn.lm.residuals import Loss

_JITTER = 16  # In roundings of the diagonal.


class Structure(NamedTuple):
    """Where the m flat parameters lie in the sparse matrix.

    Attributes:
        of_nodes: The parameters of each node, (nodes, b). One that only fills a node up is m.
        of_border: Those of the border, (s,).
        places: Each parameter's place among the entries of the nodes and then of the border, (m,).
    """

    pattern: Pattern
    of_nodes: Array
    of_border: Array
    places: Array

    def split(self, vectors: Array, fill: float = 0) -> Parts:
        """Returns the parts of a vector, (m,), or of r vectors, (m, r)."""
        vectors = vectors.reshape(len(vectors), -1)
        of_nodes = vectors.at[self.of_nodes].get(mode="fill", fill_value=fill)
        return Parts(of_nodes, vectors[self.of_border])

    def joined(self, parts: Parts) -> Array:
        """Undoes `split`, and gives (m, r)."""
        entries = parts.nodes.reshape(-1, parts.nodes.shape[2])
        return jnp.concatenate([entries, parts.border])[self.places]


class SparseResiduals(NamedTuple):
    """One set of rows: J, the residuals e, (n, q), their loss, and any axis that splits them."""

    jacobian: SparseJacobian
    rhs: Array
    loss: Loss
    axis: Axis | None

    def transpose_times(self, structure: Structure, values: Array) -> Array:
        """Returns J' times values, (n, q) or (n, q, r), for the rows of all shards."""
        parts = self.jacobian.transpose_times(jnp.atleast_3d(values), *structure.of_nodes.shape)
        return axes.add(structure.joined(parts).reshape(-1, *values.shape[2:]), self.axis)

    def column_squares(self, structure: Structure, factors: Array) -> Array:
        """Returns the diagonal of `gram`, (m,)."""
        footprint, blocks, border = self.jacobian.scaled(factors)
        squared = self._replace(jacobian=SparseJacobian(footprint, blocks**2, border**2))
        return squared.transpose_times(structure, jnp.ones_like(self.rhs))

    def gram(self, structure: Structure, factors: Array | None = None) -> Bordered:
        """Returns J'J for the rows of all shards, after any factors on the q residuals."""
        jacobian = self.jacobian if factors is None else self.jacobian.scaled(factors)
        return axes.add(jacobian.gram(structure.pattern, structure.of_nodes.shape[1]), self.axis)


def row_sums(structure: Structure, sets: Sequence[SparseResiduals]) -> RowSums:
    """Returns the sums over all sets of rows."""
    loss = trees.total(axes.add(each.loss, each.axis) for each in sets)
    scores = trees.total(each.transpose_times(structure, each.rhs) for each in sets)
    matrix = trees.total(each.gram(structure) for each in sets)
    axis = next((each.axis for each in sets if each.axis is not None), None)
    curvature = SparseCurvature(structure=structure, sets=tuple(sets), matrix=matrix, axis=axis)
    return RowSums(loss, curvature, scores[None], None)


@pytree
class SparseCurvature:
    """J'J, held by blocks, and J itself.

    Attributes:
        factorization: That for the damping of the present trial, if it has been made.
        axis: The one that any rows are split over.
    """

    structure: Structure
    sets: tuple[SparseResiduals, ...]
    matrix: Bordered
    factorization: Factorization | None = None
    axis: Axis | None = static()

    def matvec(self, vector: Array) -> Array:
        return self.times(vector[:, None])[:, 0]

    def times(self, vectors: Array) -> Array:
        """Returns J' (J vectors), (m, r), which does not have the rounding of J'J."""
        parts = self.structure.split(vectors)
        return trees.total(
            each.transpose_times(self.structure, each.jacobian.times(parts)) for each in self.sets
        )

    def diagonal(self) -> Array:
        return self.structure.joined(self.matrix.diagonal(self.structure.pattern))[:, 0]

    def for_damping(self, added: Array) -> "SparseCurvature":
        """Returns the curvature with the factorization that all solves with this diagonal share."""
        jitter = _JITTER * jnp.finfo(added.dtype).eps * self.diagonal()
        factorization = Factorization.of(self.structure.pattern, self.plus(added + jitter))
        return dataclasses.replace(self, factorization=factorization)

    def solve(self, scores: Array, offsets: Array, precision: Array, damping: Array) -> Array:
        if self.factorization is None:
            return self.for_damping(precision + damping).solve(scores, offsets, precision, damping)
        solved = self.factorization.solve(self.structure.split((scores - offsets).T))
        # A GPU adds in no fixed order, and shards must agree to the bit to leave a loop together.
        return axes.first(self.structure.joined(solved).T, self.axis)

    def invert(self, precision: Array | None) -> Inverse:
        if precision is None:
            precision = jnp.zeros_like(self.diagonal())
        factorization, jitter = self.with_enough_jitter(precision)
        added = precision + jitter
        variances = factorization.selected_inverse().diagonal(self.structure.pattern)
        effective = 1 - added * self.structure.joined(variances)[:, 0]
        log_det = factorization.log_det - jnp.log(added).sum()
        return Inverse(SparseCovariance(self.structure, factorization), effective, log_det)

    def plus(self, diagonal: Array) -> Bordered:
        """Returns J'J + diag(diagonal), with 1 for the entries that only fill a node up."""
        return self.matrix.plus_diagonal(self.structure.pattern, self.structure.split(diagonal, 1))

    def with_enough_jitter(self, precision: Array) -> tuple[Factorization, Array]:
        """Factorizes J'J + diag(precision), and returns the jitter for its rounding too."""
        structure = self.structure
        limits = jnp.finfo(precision.dtype)
        rounding = _JITTER * limits.eps * self.diagonal()
        jitter = lax.stop_gradient(rounding + float(limits.tiny) ** 0.5)
        factorization, multiple = bordered.with_enough_jitter(
            structure.pattern, self.plus(precision), structure.split(jitter)
        )
        return factorization, multiple * jitter


class SparseCovariance(Covariance):
    """H^-1, by H's sparse factorization."""

    form_name: ClassVar[str] = "sparse"
    structure: Structure
    factorization: Factorization

    def matvec(self, vector: Array) -> Array:
        return self.structure.joined(self.factorization.solve(self.structure.split(vector)))[:, 0]

    def sample(self, key: Array) -> Array:
        dtype = self.factorization.log_det.dtype
        of_nodes, of_border = jax.random.split(key)
        normals = Parts(
            jax.random.normal(of_nodes, (*self.structure.of_nodes.shape, 1), dtype),
            jax.random.normal(of_border, (*self.structure.of_border.shape, 1), dtype),
        )
        return self.structure.joined(self.factorization.backward(normals))[:, 0]
