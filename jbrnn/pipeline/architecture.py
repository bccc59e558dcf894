"""Which features go to which part of the model: a network, a kernel, a fixed or a random effect."""

from collections.abc import Mapping
from typing import Any

from jbrnn.auto import terms as automatic_terms
from jbrnn.auto.terms import LINEAR, SMOOTH, STEPS, Automatic
from jbrnn.brnn.model_parts import OTHER_INPUTS
from jbrnn.genetics import herds
from jbrnn.kernels import Factor, Kernel, Sum
from jbrnn.kernels.groupings import FixedLevels, Slot
from jbrnn.kernels.terms import RESERVED
from jbrnn.networks.building import Groups, columns_by_group
from jbrnn.networks.starts import default_neurons
from jbrnn.pipeline.herds import Herd
from jbrnn.pipeline.recipe import Recipe
from jbrnn.tables.encoding import spare_features
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.messages import setting

# A random effect that is called like one of these terms gets another name.
_TERMS = {*herds.TERMS, *RESERVED, LINEAR, SMOOTH, STEPS, "matern52", "laplace"}
_MOST_ROWS_FOR_KERNELS = 5120  # Beside random effects, which leave them only the dense form.


def arguments(
    recipe: Recipe, encoder: Encoder, herd: Herd | None, rows: int, is_sparse: bool
) -> dict[str, Any]:
    """Returns the arguments of `jbrnn.fit` that say what a model of that many rows is made of.

    `is_sparse` is what `has_sparse_terms` says of the whole table, so that its folds agree with it.
    """
    effects = random_effects(encoder, herd)
    parts: dict[str, Any] = {
        "neurons": recipe.neurons,
        "activation": recipe.activation,
        "network": recipe.network,
        "groups": _groups_by_features(encoder, recipe.groups),
        "fixed": encoder.fixed_features,
        "rank": recipe.rank,
    }
    if encoder.coded and not encoder.is_mixed:
        parts["rank"] = 0 if recipe.rank == "auto" else recipe.rank
    if not encoder.free and not encoder.coded:
        if recipe.neurons is not None:
            raise ValueError(
                f"No input is left for {setting('neurons')}, beside the fixed and random effects."
            )
        return parts | {"kernel": effects or None}
    if recipe.is_automatic and is_sparse:
        # Sparse equations hold no smooth kernel, so a network takes the other inputs.
        automatic = Automatic(random_effects=effects, has_shared_terms=False)
        if encoder.free and not recipe.describes_a_network:
            parts |= _network_beside_levels(encoder)
        return parts | {"kernel": automatic, "standardize": "robust"}
    if recipe.is_automatic:
        automatic = Automatic(_many_categories(encoder), effects)
        return parts | {"kernel": automatic, "standardize": "robust"}
    if recipe.kernel is not None:
        kernel = _kernel_by_features(encoder, recipe.kernel)
        return parts | {"kernel": {**kernel, **effects} if effects else kernel}
    has_network = recipe.neurons is not None or not effects
    if has_network and recipe.groups is None and recipe.takes_indicators:
        parts |= _linear_groups(encoder, recipe.neurons, rows)
    return parts | {"kernel": effects or None}


def has_sparse_terms(recipe: Recipe, encoder: Encoder, herd: Herd | None, rows: int) -> bool:
    """Returns whether the model of that many rows has only terms of levels and pedigrees."""
    has_matrices = bool(herd and herd.matrices and not herds.are_operators(herd.matrices))
    if not encoder.codes or has_matrices or recipe.inducing not in ("auto", False):
        return bool(encoder.coded)
    if recipe.is_automatic and encoder.free:
        return bool(encoder.coded) or (rows > _MOST_ROWS_FOR_KERNELS and recipe.inducing == "auto")
    return recipe.kernel is None or not encoder.free


def random_effects(encoder: Encoder, herd: Herd | None) -> dict[str, Kernel]:
    """Returns the genetic terms, and one for each column of levels."""
    terms = {}
    if herd:
        animal = len(encoder.sources) - 1
        terms = herds.given(herd.matrices, animal, is_single_step=herd.is_single_step)
    for column in encoder.levels:
        terms[term_of(column)] = Factor(column=encoder.positions[column][-1])
    for column in encoder.coded:
        terms[term_of_categories(column)] = Factor(column=encoder.positions[column][-1])
    for column in encoder.absorbed:
        (position,) = encoder.positions[column]
        terms[f"levels of {column}"] = FixedLevels(slot=Slot(position), columns=position)
    return terms


def term_of(column: str) -> str:
    """Returns the name of a random effect's term."""
    return f"random {column}" if column in _TERMS else column


def term_of_categories(column: str) -> str:
    """Returns the name of the term of an input with many categories."""
    return f"categories of {column}"


def _network_beside_levels(encoder: Encoder) -> dict[str, Any]:
    """Returns the automatic model's network, with a linear group for any many categories."""
    in_blocks = {j for features in _many_categories(encoder).values() for j in features}
    inputs = len(set(encoder.free) - in_blocks)
    neurons = automatic_terms.neurons(inputs, 1) or ()
    return {"neurons": neurons, "activation": "gelu"} | _linear_groups(encoder, neurons, 0)


def _many_categories(encoder: Encoder) -> dict[str, list[int]]:
    """Returns the features of each column of many categories, by the name of its term."""
    blocks = spare_features.Widths.of(encoder).blocks
    columns = [name for name in blocks if name not in encoder.fixed]
    return {term_of_categories(name): encoder.positions[name] for name in columns}


def _linear_groups(encoder: Encoder, neurons: Any, rows: int) -> dict[str, Any]:
    """Returns `groups` and `neurons` in which each column of many categories is a linear term.

    Such a term has one weight for each category and a penalty of its own, as a random effect has.
    In the network it would have a weight for each neuron too, and swamp the other inputs.
    """
    groups = _many_categories(encoder)
    if not groups:
        return {}
    sizes: dict[str, Any] = dict.fromkeys(groups, ())
    apart = {j for features in groups.values() for j in features}
    others = [j for j in encoder.free if j not in apart]
    if others:
        groups[OTHER_INPUTS] = others
        sizes[OTHER_INPUTS] = default_neurons(rows, len(others)) if neurons is None else neurons
    return {"groups": groups, "neurons": sizes}


def _groups_by_features(encoder: Encoder, groups: Groups | None) -> Groups | None:
    if groups is None or encoder.is_plain:
        return groups
    by_column = columns_by_group(groups, len(encoder.header), tuple(encoder.header))
    return {name: _features_of(encoder, columns) for name, columns in by_column.items()}


def _kernel_by_features(encoder: Encoder, kernel: Any) -> Any:
    if isinstance(kernel, Mapping):
        return {name: _kernel_by_features(encoder, term) for name, term in kernel.items()}
    if encoder.is_plain or not isinstance(kernel, Kernel):
        return kernel

    def moved(factor: Kernel) -> Kernel:
        if factor.columns is None:
            return factor
        columns = factor.with_column_positions(len(encoder.header), tuple(encoder.header)).columns
        return factor.replace(columns=_features_of(encoder, columns))

    return Sum(tuple(term.map_multiplicands(moved) for term in kernel.summands()))


def _features_of(encoder: Encoder, columns: tuple[int, ...]) -> list[int]:
    return [j for column in columns for j in encoder.positions[encoder.header[column]]]
