"""All of a user's functions together as an `lm.Problem`."""

import dataclasses
import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import lm
from jbrnn.core import trees
from jbrnn.core.axes import Axis
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree, static
from jbrnn.linalg.sparse_jacobian import Footprint
from jbrnn.lm.damping import rounding
from jbrnn.lm.sparse import SparseResiduals, Structure
from jbrnn.lsq import blocks
from jbrnn.lsq.blocks import Cut, Read
from jbrnn.lsq.term import Function, Term


@trees.pytree
class Sparsity:
    """Which blocks the rows touch.

    Attributes:
        reads: Those of each function.
        footprints: Those of each function's rows, once the device has found them.
    """

    structure: Structure
    cut: Cut = static()
    reads: tuple[tuple[Read, ...], ...] = static()
    footprints: tuple[Footprint, ...] = ()


class Sum(lm.Problem):
    """All functions' residuals. Its `rows`, `args` and `variances` are each term's.

    Attributes:
        keys: The user's for the functions, if they came in a dict.
        indexed: The entries of the parameters that have an index.
    """

    rows: tuple[Rows, ...]  # type: ignore[assignment]
    args: tuple[PyTree, ...]
    scale: Array
    bounds: tuple[Array, Array] | None
    variances: tuple[Array, ...] | None
    sparsity: Sparsity | None
    functions: tuple[Function, ...] = static()
    keys: tuple[Hashable, ...] | None = static()
    indexed: frozenset[Hashable] = static()

    def loss(self, params: Array) -> lm.Loss:
        return functools.reduce(trees.add, (term.loss(params) for term in self.row_sets))

    def size(self, params: Array) -> int:
        return sum(term.size(params) for term in self.row_sets)

    def with_footprints(self) -> "Sum":
        """Returns the problem with the places of its rows' blocks, which all steps share."""
        if self.sparsity is None:
            return self
        footprints = []
        for reads, part in zip(self.sparsity.reads, self.rows, strict=True):
            nodes = blocks.nodes_of_rows(reads, part.x.index, len(part.weights))
            nodes = jnp.clip(nodes, 0, self.sparsity.cut.nodes - 1)
            footprints.append(Footprint.of(self.sparsity.structure.pattern, nodes))
        sparsity = dataclasses.replace(self.sparsity, footprints=tuple(footprints))
        return self.replace(sparsity=sparsity)

    def sparse_residuals(self, params: Array) -> tuple[Structure, list[SparseResiduals]]:
        sparsity = self.sparsity
        assert sparsity is not None
        by_set = zip(self.row_sets, sparsity.reads, sparsity.footprints, strict=True)
        sets = [
            term.by_blocks(params, sparsity.structure, sparsity.cut, reads, footprint)
            for term, reads, footprint in by_set
        ]
        return sparsity.structure, sets

    def objective_size(self, linearization: lm.Linearization) -> Array:
        """The cost, without what outliers add to a robust one."""
        return linearization.loss.aux

    def objective_rounding(self, linearization: lm.Linearization) -> Array:
        """A residual is a difference, and has the rounding of the values that cancel in it."""
        params, cost = linearization.params, linearization.loss.value
        values = jnp.sqrt(linearization.diagonal() @ params**2 / self.size(params))
        return rounding(cost) + rounding(values * jnp.sqrt(cost))

    def by_key(self, of_terms: list[PyTree]) -> PyTree:
        """Returns a value for each function, in the form in which the functions were given."""
        if self.keys is None:
            return of_terms[0]
        return dict(zip(self.keys, of_terms, strict=True))

    def shared_positions(self) -> np.ndarray:
        """Returns where the parameters without an index are among the flat ones."""
        unravel = self.functions[0].unravel
        is_shared = np.ones(unravel.size, bool)
        for name in self.indexed:
            for view in jax.tree.leaves(unravel(is_shared)[name]):  # type: ignore[arg-type]
                view[...] = False
        return np.flatnonzero(is_shared)

    @property
    def learns_noise(self) -> bool:
        return any(any(function.learned) for function in self.functions)

    @property
    def row_sets(self) -> tuple[Term, ...]:
        shared = len(self.shared_positions())
        variances = self.variances or (None,) * len(self.rows)
        by_set = zip(self.rows, self.args, variances, self.functions, strict=True)
        return tuple(
            Term(part, args, self.scale, its_variances, function, shared)
            for part, args, its_variances, function in by_set
        )

    @property
    def split_axis(self) -> Axis | None:
        return next((part.axis for part in self.rows if part.axis is not None), None)

    @property
    def parameter_bounds(self) -> tuple[Array, Array] | None:
        return self.bounds
