"""A model whose genetic terms are `Given` or `Related`. x's last column numbers the animals.

A pedigree alone is always an operator. Beside genotypes, a small herd has a matrix for each term,
the pedigree's among them. A large herd has one operator H for each term of the markers.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn import Model
from jbrnn.core import packed_calls, trees
from jbrnn.core.scaling import Scaling
from jbrnn.genetics import pedigrees, single_step
from jbrnn.genetics.markers import ADDITIVE, GAUSSIAN, CentredGaussian, Reference
from jbrnn.genetics.pedigrees import Parents
from jbrnn.kernels import Given, Kernel, Linear, Related
from jbrnn.kernels.relationships import Relationships

PEDIGREE = "pedigree"
RELATIONSHIP = "relationship"
TERMS = ADDITIVE, GAUSSIAN, PEDIGREE, RELATIONSHIP
# The rates of exponential priors on a term's share of all variance. At the first, half of it has to
# bring 1 in log-likelihood, as a parameter does in AIC. The second's mean is the usual blend of 5%.
_GAUSSIAN_RATE = 2.0
_PEDIGREE_RATE = 20.0

_MOST_IN_A_MATRIX = 5000  # Animals, unless at least half of them are genotyped.

Matrix: TypeAlias = Array | Relationships


class _OfSome(NamedTuple):
    """A matrix between some of the animals, and their numbers."""

    have: np.ndarray
    matrix: Array


class GenomicModel(NamedTuple):
    """A herd's model as it is saved. The `reference` has the genotypes of the first animals.

    Beside a model with a Gaussian term, `additive` is GBLUP of the same records. It is saved
    without the matrices that the model has too.
    """

    model: Model
    reference: Reference
    additive: Model | None = None

    @classmethod
    def of(cls, model: Model, reference: Reference, additive: Model | None) -> "GenomicModel":
        """Returns what to save, with empty matrices in `additive` for those that it shares."""
        if additive is None or are_operators(matrices_of(model)):
            return cls(model, reference, additive)
        empty = jax.device_put(np.zeros((0, 0), model.dtype))
        placeholders = given(dict.fromkeys(matrices_of(model), empty), animal_column(model))
        return cls(model, reference, with_kernels(additive, placeholders))

    def whole_additive(self) -> Model | None:
        """Returns `additive` with all of its matrices."""
        if self.additive is None or are_operators(matrices_of(self.model)):
            return self.additive
        shared = given(matrices_of(self.model), animal_column(self.model))
        return with_kernels(self.additive, shared)

    def on_markers(self) -> Model:
        """Returns the model that takes the markers' columns in place of the animal's number.

        A model with a pedigree or a given relationship needs that number, and stays as it is.
        """
        by_term = matrices_of(self.model)
        if has_pedigree(by_term) or RELATIONSHIP in by_term:
            return self.model
        reference = jax.device_get(self.reference)
        counts = np.nan_to_num(packed_calls.unpacked(reference.calls).T - reference.center[None])
        kernels = _kernels_on_counts(reference, counts, animal_column(self.model))
        model = with_kernels(self.model, trees.cast(kernels, self.model.dtype))
        assert model.latent is not None

        def in_place_of_last_column(old: Any, new: np.ndarray) -> Array:
            new = np.broadcast_to(new.astype(model.dtype), (*old.shape[:-1], new.shape[-1]))
            return jax.device_put(np.concatenate([np.asarray(old)[..., :-1], new], axis=-1))

        ones = np.ones_like(reference.center)
        mean_in_source = reference.offset + reference.scale * reference.center
        to_centred_counts = Scaling(mean_in_source, reference.scale * ones)
        range_of_counts = Scaling(1 - reference.center, ones)
        animals = np.asarray(model.latent.x)[..., -1].astype(int)
        x = in_place_of_last_column(model.latent.x, counts[animals])
        other_columns = (model.columns or ())[:-1]
        return dataclasses.replace(
            model,
            x_scaling=jax.tree.map(in_place_of_last_column, model.x_scaling, to_centred_counts),
            input_range=jax.tree.map(in_place_of_last_column, model.input_range, range_of_counts),
            latent=dataclasses.replace(model.latent, x=x),
            layout=dataclasses.replace(model.layout, columns=(*other_columns, *reference.names)),
        )


def is_large(animals: int, genotyped: int) -> bool:
    """Returns whether a herd with a pedigree takes the single-step method without any matrix."""
    return animals > max(_MOST_IN_A_MATRIX, 2 * genotyped)


def are_operators(by_term: Mapping[str, Matrix]) -> bool:
    """Returns whether the terms are `Relationships`, which form no matrix."""
    return any(isinstance(matrix, Relationships) for matrix in by_term.values())


def has_pedigree(by_term: Mapping[str, Matrix]) -> bool:
    """Returns whether a pedigree is one of the terms, or lies under them."""
    return PEDIGREE in by_term or are_operators(by_term)


def matrices(
    animals: Sequence[str],
    of_markers: Mapping[str, Array],
    parents: Parents | None,
    relationship: tuple[Sequence[str], np.ndarray] | None,
) -> dict[str, Matrix]:
    """Returns each term's matrix for all the animals, of which the genotyped come first."""
    of_some = {name: _OfSome(np.arange(len(matrix)), matrix) for name, matrix in of_markers.items()}
    if relationship is not None:
        names, matrix = relationship
        places = {name: i for i, name in enumerate(animals)}
        numbers = np.array([places[name] for name in names])
        of_some[RELATIONSHIP] = _OfSome(numbers, jnp.asarray(matrix))

    pedigree = None
    if parents is not None:
        most_covered = max((len(term.have) for term in of_some.values()), default=0)
        if not of_some or is_large(len(animals), most_covered):
            return _operators(animals, parents, of_some)
        pedigree = jnp.asarray(pedigrees.matrix(animals, parents))

    def for_all(term: _OfSome) -> Array:
        tuned = single_step.on_the_base(term.matrix, term.have, pedigree)
        return single_step.extended(tuned, term.have, pedigree, len(animals))

    by_term: dict[str, Matrix] = {name: for_all(of_some[name]) for name in of_markers}
    if pedigree is not None:
        by_term[PEDIGREE] = pedigree
    if relationship is not None:
        by_term[RELATIONSHIP] = for_all(of_some[RELATIONSHIP])
    return by_term


def given(
    matrices: Mapping[str, Matrix], column: int, *, is_single_step: bool = False
) -> dict[str, Kernel]:
    """Returns the terms, with priors on the shares that the likelihood hardly determines.

    Among animals that are hardly related, the Gaussian term is all but the noise, and its prior
    leaves that variance to the noise. In the single-step method the markers' terms are all but the
    pedigree's, and its prior leaves that variance to the markers.
    """
    rates = {}
    if ADDITIVE in matrices:
        rates[GAUSSIAN] = _GAUSSIAN_RATE
    if is_single_step:
        rates[PEDIGREE] = _PEDIGREE_RATE
    kind: Any = Given
    if are_operators(matrices):
        kind = Related
    return {
        name: kind(matrix, column=column, prior_rate=rates.get(name))
        for name, matrix in matrices.items()
    }


def matrices_of(model: Model) -> dict[str, Any]:
    """Returns the `Matrix` of each genetic term."""
    pairs = zip(model.terms.names, model.terms.kernels, strict=True)
    by_term = {name: kernel.matrix for name, kernel in pairs if isinstance(kernel, Given)}
    if model.status.ndim:
        return {name: trees.take(matrix, 0) for name, matrix in by_term.items()}
    return by_term


def with_kernels(model: Model, kernels: Mapping[str, Kernel]) -> Model:
    """Returns the model with these in place of its terms of the same names, in every member."""
    assert model.latent is not None

    def for_every_member(leaf: Array) -> Array:
        return jnp.broadcast_to(leaf, model.status.shape + jnp.shape(leaf))

    terms = model.latent.terms
    replaced = list(terms.kernels)
    for t, name in enumerate(terms.names):
        if name in kernels:
            replaced[t] = jax.tree.map(for_every_member, kernels[name])
    terms = dataclasses.replace(terms, kernels=tuple(replaced))
    return dataclasses.replace(model, latent=dataclasses.replace(model.latent, terms=terms))


def animal_column(model: Model) -> int:
    """Returns the column of x that numbers the animals."""
    return model.x_scaling.scale.shape[-1] - 1


def _operators(
    animals: Sequence[str], parents: Parents, of_some: Mapping[str, _OfSome]
) -> dict[str, Matrix]:
    """Returns an operator H for each term, or without any the pedigree's own."""
    pedigree = pedigrees.of_numbers(pedigrees.numbered(animals, parents), animals)
    if not of_some:
        return {PEDIGREE: jax.device_put(pedigree)}
    return {
        name: single_step.with_genotypes(pedigree, term.have, term.matrix)
        for name, term in of_some.items()
    }


def _kernels_on_counts(reference: Reference, counts: np.ndarray, first: int) -> dict[str, Kernel]:
    """Returns a reference's kernels for its centred counts, as columns of x from the `first`."""
    columns = range(first, first + counts.shape[1])
    length = reference.norm / reference.decay**0.5
    base = counts[reference.base > 0] / length
    mean = reference.base @ reference.similarity
    return {
        ADDITIVE: Linear(columns=columns, column_means=0 * counts[0], row_norm=reference.norm),
        GAUSSIAN: CentredGaussian(base, length, mean, columns=columns),
    }
