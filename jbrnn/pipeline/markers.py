"""Whether a table's columns are genotypes, and whether the markers are terms or inputs."""

from collections.abc import Mapping

import numpy as np

from jbrnn.genetics.markers import ADDITIVE, GAUSSIAN
from jbrnn.pipeline.recipe import Recipe
from jbrnn.pipeline.roles import Breeding, Roles
from jbrnn.tables import genotypes, identifiers
from jbrnn.tables.genotypes import Genotypes
from jbrnn.tables.messages import listed, note, setting
from jbrnn.tables.table import Table

TERMS = {"linear": ADDITIVE, "gaussian": GAUSSIAN}  # By the names of a recipe's kernels.

_FEWEST = 20  # Columns of counts that make a plain table one of genotypes.
_FEWEST_IN_DOUBT = 100  # Those that could as well be indicators or ratings.


def terms_of(recipe: Recipe, roles: Roles, breeding: Breeding) -> tuple[str, ...] | None:
    """Returns the terms of any genotypes, or None if the markers are inputs like any others."""
    if recipe.describes_a_network:
        return None
    if recipe.is_default:
        return tuple(TERMS.values())
    if recipe.kernel is None:
        return () if breeding.has_relatives or roles.random else None
    if isinstance(recipe.kernel, Mapping) and set(recipe.kernel) <= set(TERMS):
        return tuple(TERMS[name] for name in recipe.kernel)
    return None


def in_table(
    table: Table,
    roles: Roles,
    breeding: Breeding,
    terms: tuple[str, ...] | None,
    *,
    is_chosen: bool,
    has_records: bool,
) -> Genotypes | None:
    """Returns a table's genotypes, if its inputs are nearly all counts of alleles.

    Args:
        table, roles, breeding, terms: The table, and what was asked for.
        is_chosen: Whether the user has said what to do with the inputs.
        has_records: Whether the targets are in a table of their own.
    """
    has_effects = bool(roles.fixed or roles.random or breeding.has_relatives)
    fewest = 1 if breeding.has_relatives and is_chosen else _FEWEST
    are_small = np.mean(abs(table.values[:50]) > genotypes.PLOIDIES[-1], axis=0) < 0.5
    if are_small.sum() < fewest:
        return None
    left_out = {*roles.used, *identifiers.find(table, roles.used)}
    inputs = [name for name in table.names if name not in left_out]
    counts = genotypes.counts_in(table, inputs)
    if counts is None:
        return None
    is_a_breeders = breeding != Breeding() or bool(terms and is_chosen)
    if not counts.is_usual:
        is_in_doubt = not (is_a_breeders or (has_effects and has_records))
    else:
        is_in_doubt = counts.is_binary and not (is_a_breeders or has_effects)
    if len(counts.names) < max(_FEWEST_IN_DOUBT if is_in_doubt else fewest, 0.9 * len(inputs)):
        return None
    if len(counts.names) == len(inputs) or has_effects:
        if terms is not None:
            genotypes.review_coding(table.path, counts.coding)
        return Genotypes.of_table(table, counts.names, counts.coding)
    if terms and len(counts.names) >= _FEWEST_IN_DOUBT:
        others = listed(sorted(set(inputs).difference(counts.names)), 4)
        note(
            f"{table.path} looks like genotypes beside {others}. For a mixed model, name those in "
            f"{setting('fixed')}, {setting('random')} or {setting('drop')}."
        )
    return None


def filtered(whole: Genotypes, roles: Roles, breeding: Breeding) -> Genotypes:
    """Returns the genotypes without the markers that are dropped, too rare or too often missing."""
    is_passing = whole.passing(breeding.maf, breeding.call_rate)
    if not is_passing.all():
        counts = f"{np.sum(~is_passing):,} of {len(is_passing):,}"
        note(f"{whole.samples.path}: the filters leave out {counts} markers.")
    return whole.keeping(is_passing & ~np.isin(whole.names, list(roles.dropped)))
