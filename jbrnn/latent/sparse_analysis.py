"""The host's part of the sparse form: the groupings' levels, and any elimination order."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jbrnn.core import padding, trees
from jbrnn.kernels.effects import Factor
from jbrnn.kernels.groupings import Slot
from jbrnn.kernels.relationships import Unrelated
from jbrnn.kernels.terms import Terms
from jbrnn.latent import sparse_terms
from jbrnn.latent.sparse import Sparse
from jbrnn.latent.sparse_design import Grouping, Layout
from jbrnn.latent.sparse_iteration import Iterated, SampledErrors
from jbrnn.latent.sparse_posterior import SparsePosterior
from jbrnn.likelihoods.sites import AnySites
from jbrnn.linalg import elimination_order
from jbrnn.linalg.elimination_order import Budget
from jbrnn.linalg.sparsity import Pattern
from jbrnn.runtime import compiling, device, tuning

_LEAST_LEVELS = 32  # Levels are filled up, so that small problems share a compilation.


class _Quick(NamedTuple):
    """Up to where elimination is about as quick as conjugate gradients, for one output.

    Attributes:
        relatives: The most animals with a record or a descendant's record for which it is tried.
    """

    budget: Budget
    relatives: int


_CPU = _Quick(Budget(rest=4000, updates=10**7), relatives=50_000)
_GPU = _Quick(Budget(rest=12_000, updates=10**7), relatives=50_000)


def layout_of(terms: Terms, x: np.ndarray) -> Layout:
    """Returns the groupings of these terms, for the rows that count."""
    of_terms = [(t, sparse_terms.slots_of(kernel)) for t, kernel in enumerate(terms.kernels)]
    wanted: list[tuple[int | None, tuple[Slot, ...]]] = [each for each in of_terms if each[1]]
    wanted += [(None, (slot,)) for slot in terms.absorbed]
    groupings: list[Grouping] = []
    all_codes: list[Any] = []
    first_node = 0
    first_slot = 0
    for term, slots in wanted:
        kernel = None if term is None else terms.kernels[term]
        relationships = None if kernel is None else sparse_terms.relationships_of(kernel)
        codes = None
        if relationships is not None:
            levels = relationships.size
        elif isinstance(kernel, Factor):
            codes = np.unique(x[:, slots[0].level])
            levels = padding.rounded_up(len(codes), _LEAST_LEVELS)
            codes = np.pad(codes, (0, levels - len(codes)), constant_values=np.inf)
        else:
            last_level = int(max(x[:, slot.level].max() for slot in slots))
            levels = padding.rounded_up(last_level + 1, _LEAST_LEVELS)
        groupings.append(Grouping(term, slots, levels, first_node, first_slot))
        all_codes.append(codes)
        first_node = groupings[-1].end_node
        first_slot += len(slots)
    return Layout(groupings=tuple(groupings), codes=tuple(all_codes))


def pattern_of(
    terms: Terms, layout: Layout, x: np.ndarray, outputs: int, *, at_any_cost: bool
) -> Pattern | None:
    """Returns the pattern of an exact factorization, if that is quick or else if it can be held."""
    quick = _CPU if device.on_cpu() else _GPU
    budget = Budget(quick.budget.rest // outputs, quick.budget.updates // outputs**2)
    if at_any_cost:
        budget = Budget.of_memory(outputs)

    design = layout.design(x)
    pairs = []
    for a, b in design.slot_pairs():
        if a != b:
            is_pair = (design.values[a] != 0) & (design.values[b] != 0)
            pairs.append((design.nodes[a][is_pair], design.nodes[b][is_pair]))
    kept = [np.zeros(0, int)]
    for grouping in layout.groupings:
        structure = sparse_terms.structure_of(terms, grouping)
        levels = np.arange(grouping.levels)
        pairs.append(grouping.pairs_of_nodes(levels, levels))
        if isinstance(structure, Unrelated):
            continue
        parents = np.asarray(jax.device_get(structure.parents))
        recorded = (design.only([grouping]).nodes - grouping.first_node) // grouping.width
        if not at_any_cost and _are_too_many(parents, np.asarray(recorded), quick.relatives):
            return None
        for first, second in (levels, parents[:, 0]), (levels, parents[:, 1]), parents.T:
            are_known = np.maximum(first, second) < grouping.levels
            pairs.append(grouping.pairs_of_nodes(first[are_known], second[are_known]))
        if structure.genotyped is not None:
            genotyped = np.asarray(jax.device_get(structure.genotyped.animals))
            kept.append(grouping.pairs_of_nodes(genotyped, genotyped)[0])
    in_rest = np.unique(np.concatenate(kept))
    if len(in_rest) > budget.rest:
        return None
    first, second = map(np.concatenate, zip(*pairs, strict=True))
    order = elimination_order.find(layout.nodes, first, second, in_rest, budget)
    return None if order is None else Pattern.of(order)


class Fitted(NamedTuple):
    """All that a posterior follows from. An ensemble's arrays have a leading axis.

    Attributes:
        x, sites, columns: Those of the scaled training rows, as the posterior has them.
        solutions, errors: Those of a Monte Carlo fit, which would take long to find again.
    """

    terms: Terms
    x: Array
    sites: AnySites
    columns: Array
    solutions: Array | None = None
    errors: SampledErrors | None = None


def for_other_terms(posterior: SparsePosterior, terms: Terms) -> SparsePosterior:
    """Returns the posterior of the same rows under other terms, as when a pedigree has grown."""
    factorization = posterior.factorization
    form = Sparse(
        factorization.is_exact, distinct=posterior.distinct, flat_precision=posterior.flat_precision
    )
    if isinstance(factorization, Iterated):
        form = form.replace(draws=factorization.draws)
    return posterior_of(form, Fitted(terms, posterior.x, factorization.sites, posterior.columns))


def posterior_of(form: Sparse, fitted: Fitted, layout: Layout | None = None) -> SparsePosterior:
    """Sets up the equations again, with any layout that they had, and solves them."""
    first, layout = trees.take((fitted, layout), 0) if fitted.x.ndim > 2 else (fitted, layout)
    x, factors, layout = jax.device_get((first.x, first.sites.sqrt_precision, layout))
    counted = x[factors.reshape(len(x), -1).any(axis=1)]
    layout = layout or layout_of(first.terms, counted)
    pattern = None
    if form.exact:
        outputs = first.columns.shape[1]
        pattern = pattern_of(first.terms, layout, counted, outputs, at_any_cost=True)
        if pattern is None:
            raise ValueError("This model's equations are too large for this device. Use another.")
    form, fitted = jax.device_put((form.replace(layout=layout, pattern=pattern), fitted))
    return _posterior(form, fitted, compiling.key(0))


@compiling.program(tuning=tuning.NETWORKS)
def _posterior(form: Sparse, fitted: Fitted, key: Array) -> SparsePosterior:
    def of_member(member: Fitted) -> SparsePosterior:
        terms, x, sites, columns, solutions, errors = member
        factorization = form.for_rows(terms, x).factorize(terms, sites, None)
        if solutions is not None:
            factorization = factorization.replace(errors=errors)
        else:
            solutions = factorization.effects_for(columns)
            if isinstance(factorization, Iterated):
                factorization = factorization.with_errors(key)
        return form.posterior(terms, x, factorization, columns, solutions)

    if fitted.x.ndim > 2:
        return jax.lax.map(of_member, fitted)
    return of_member(fitted)


def _are_too_many(parents: np.ndarray, recorded: np.ndarray, most: int) -> bool:
    """Returns whether the recorded animals and their ancestors are more than so many."""
    is_reached = np.arange(len(parents) + 1) == len(parents)
    animals = recorded.ravel()
    while len(animals) and is_reached.sum() <= most:
        before = is_reached.copy()
        is_reached[animals] = True
        animals = parents[(is_reached & ~before)[:-1]].ravel()
    return is_reached.sum() > most
