"""How kernel terms become the groupings and the priors of Henderson's equations."""

import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import trees
from jbrnn.core.trees import pytree
from jbrnn.kernels.base import Kernel
from jbrnn.kernels.effects import Factor
from jbrnn.kernels.groupings import RandomEffects, Related, Residuals, Slot
from jbrnn.kernels.relationships import Relationships, Structure, Unrelated
from jbrnn.kernels.terms import Terms
from jbrnn.latent.henderson import Equations, FlatPrior, Prior, RandomPrior
from jbrnn.latent.interface import Derivatives, KernelProducts, KernelTraces
from jbrnn.latent.sparse_design import Design, Grouping, Layout
from jbrnn.linalg import block_diagonal


def are_sparse(terms: Terms) -> bool:
    """Returns whether the sparse form can hold all of these terms."""

    def is_sparse(kernel: Kernel) -> bool:
        if type(kernel) is Factor:
            return len(kernel.columns) == 1
        return type(kernel) in (Related, RandomEffects, Residuals)

    return all(map(is_sparse, terms.kernels))


def slots_of(kernel: Kernel) -> tuple[Slot, ...]:
    """Returns where a row has its coefficients of a term."""
    if isinstance(kernel, RandomEffects):
        return kernel.slots
    if isinstance(kernel, Residuals):
        return ()
    return (Slot(kernel.columns[0]),)


def relationships_of(kernel: Kernel) -> Relationships | None:
    """Returns the covariance between a term's levels, unless they are independent."""
    if isinstance(kernel, Related):
        return kernel.matrix
    if isinstance(kernel, RandomEffects):
        return kernel.relationships
    return None


def structure_of(terms: Terms, grouping: Grouping) -> Structure:
    """Returns a grouping's A."""
    if grouping.term is not None:
        relationships = relationships_of(terms.kernels[grouping.term])
        if relationships is not None:
            return relationships
    return Unrelated(grouping.levels)


def covariance_of(terms: Terms, term: int, q: int) -> Array:
    """Returns a term's G, (k q, k q)."""
    kernel = terms.kernels[term]
    if isinstance(kernel, RandomEffects):
        return kernel.covariance
    if terms.correlations is None:
        return jnp.diag(jnp.broadcast_to(terms.variances[term], q))
    return terms.covariances[term]


def level_totals(grouping: Grouping, design: Design, by_row: Array) -> Array:
    """Returns the diagonal of X' diag(by_row) X for a fixed factor and each output, (L, q)."""
    levels = design.nodes[grouping.first_slot] - grouping.first_node
    by_row = design.values[grouping.first_slot, :, None] ** 2 * by_row
    return jnp.zeros_like(by_row, shape=(grouping.levels, by_row.shape[1])).at[levels].add(by_row)


def equations(
    terms: Terms, layout: Layout, design: Design, precision: Array, flat_precision: float
) -> Equations:
    """Returns the equations of rows whose sites have this precision."""
    q = precision.shape[1]

    def prior_of(grouping: Grouping) -> Prior:
        if grouping.term is not None:
            covariance = covariance_of(terms, grouping.term, q)
            return RandomPrior.of(structure_of(terms, grouping), covariance)
        totals = level_totals(grouping, design, block_diagonal.diagonal(precision))
        return FlatPrior.of(totals, flat_precision)

    priors = tuple(map(prior_of, layout.groupings))
    return Equations(layout=layout, design=design, precision=precision, priors=priors)


@pytree
class SparseDerivatives(Derivatives):
    """K's derivatives. A term's are Z (A (x) dG) Z', so all of them follow from A Z' vector."""

    layout: Layout
    design: Design

    def spread(self, values: Array) -> list[Array]:
        """Returns, for each term, A Z' values at the level of each of a row's slots.

        For values (n, q, c) those are (k, n, k q, c).
        """
        zeros = jnp.zeros_like(values, shape=(self.layout.nodes, *values.shape[1:]))
        totals = self.design.add_transposed(zeros, values)
        by_term = []
        for grouping in self.random_groupings:
            by_level = grouping.of(totals)
            product = structure_of(self.terms, grouping).times(by_level.reshape(len(by_level), -1))
            levels = (self.design.only([grouping]).nodes - grouping.first_node) // grouping.width
            by_term.append(product.reshape(by_level.shape)[levels])
        return by_term

    def along(self, grouping: Grouping, spread: Array, changes: Array) -> Array:
        """Returns Z (A (x) dG) Z' values, (n, q, c, d), for some changes dG, (d, k q, k q)."""
        changes = changes.reshape(len(changes), grouping.width, -1, changes.shape[2])
        values = self.design.only([grouping]).values
        return jnp.einsum("jn,djab,jnbc->nacd", values, changes, spread)

    @property
    def random_groupings(self) -> list[Grouping]:
        return [grouping for grouping in self.layout.groupings if grouping.term is not None]

    @property
    def _are_of_formula(self) -> bool:
        """Whether the kernels have matrices G of their own, which no `variances` describe."""
        return any(isinstance(kernel, Residuals) for kernel in self.terms.kernels)

    def times(self, vector: Array) -> KernelProducts:
        no_parameters = jnp.zeros_like(vector, shape=(*vector.shape, 0))
        if self._are_of_formula:
            return KernelProducts(jnp.moveaxis(no_parameters, 2, 0), no_parameters)
        spread = zip(self.design.values, self.spread(vector[:, :, None]), strict=False)
        by_term = [values[:, None] * of_term[0, :, :, 0] for values, of_term in spread]
        return KernelProducts(jnp.stack(by_term), no_parameters)

    def traces(self, by_term: list[Array]) -> KernelTraces:
        """Returns the traces, from each term's matrix M with tr(P dK) = <M, dG>.

        The terms of a formula keep those matrices, as a list.
        """
        nothing = jnp.zeros_like(self.terms.variances, shape=0)
        by_term = [linalg.symmetrized(matrix) for matrix in by_term]
        if self._are_of_formula:
            return KernelTraces(by_term, nothing, nothing)  # type: ignore[arg-type]
        matrices = jnp.stack(by_term)
        if self.terms.correlations is not None:
            return KernelTraces(matrices, nothing, nothing)
        by_output = jnp.diagonal(matrices, axis1=1, axis2=2)
        if self.terms.variances.shape[1] == 1:
            by_output = by_output.sum(axis=1, keepdims=True)
        return KernelTraces(by_output, nothing, nothing)

    def covariance_times(self, values: Array) -> Array:
        """Returns K values."""
        q = values.shape[1]
        products = []
        for grouping, spread in zip(self.random_groupings, self.spread(values), strict=True):
            assert grouping.term is not None
            covariance = covariance_of(self.terms, grouping.term, q)
            products.append(self.along(grouping, spread, covariance[None])[..., 0])
        return trees.total([jnp.zeros_like(values), *products])
