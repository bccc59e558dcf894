"""A herd's model for candidates: animals that it was not fitted on.

A model of matrices gets their covariances with its own animals, and a model of operators gets a
longer pedigree. No variance is estimated again.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn import Model
from jbrnn.genetics import herds, pedigrees, single_step
from jbrnn.genetics.markers import Covariances, Reference
from jbrnn.genetics.pedigrees import Parents
from jbrnn.kernels import Given
from jbrnn.kernels.fields import HELD
from jbrnn.latent import sparse_analysis
from jbrnn.latent.sparse_posterior import SparsePosterior
from jbrnn.runtime import compiling


class Relatives(Given):
    """A kernel for predictions alone, whose `matrix` is between k new subjects and a model's N.

    The new subjects' own variances are in `diagonal`, (k,).
    """

    diagonal: Any = dataclasses.field(default=None, metadata=HELD, repr=False)

    def check_subjects(self, x: np.ndarray, is_counted: np.ndarray | bool) -> None:
        return None

    def covariance_diagonal(self, a: Array) -> Array:
        return self.diagonal[self.subject_numbers(a)]

    def subject_numbers(self, a: Array) -> Array:
        return a[:, 0].astype(jnp.int32)


class MoreGenotypes(NamedTuple):
    """The numbers of newly genotyped animals, and the kernels between the old ones and those."""

    animals: np.ndarray
    kernels: Mapping[str, Array]

    @classmethod
    def of(cls, reference: Reference, animals: np.ndarray, calls: np.ndarray) -> "MoreGenotypes":
        """Computes the kernels from the new animals' calls. The base stays the reference's."""
        is_in_base = np.pad(np.asarray(reference.base) > 0, (0, len(animals)))
        all_calls = np.hstack([reference.calls, calls])
        _, kernels = Reference.of(all_calls, is_in_base, reference.names, 0.0)
        return cls(animals, kernels)


def by_matrices(
    animals: Sequence[str],
    reference: Reference | None,
    new: Sequence[str],
    calls: np.ndarray | None,
    parents: Parents,
    model: Model,
) -> Model:
    """Returns the model of matrices whose last input numbers the `new` animals.

    An animal that a term knows nothing of is unrelated to all others in it.

    Args:
        animals, reference: The model's own animals, and their genotypes.
        new, calls: The candidates, and any genotypes of theirs.
        parents: What is added to the model's pedigree.
    """
    by_term = herds.matrices_of(model)
    covariances = _by_name(by_term, animals, new, parents)
    if calls is not None and reference is not None:
        covariances |= _by_genotype(by_term, reference, calls, len(animals))
    columns = (herds.animal_column(model),)
    kernels = {
        name: Relatives(term.cross, diagonal=term.diagonal, columns=columns)
        for name, term in covariances.items()
    }
    return herds.with_kernels(model, kernels)


def by_operators(
    animals: Sequence[str], more: np.ndarray, genotypes: MoreGenotypes | None, model: Model
) -> Model:
    """Returns a model of operators for all these animals. The last have the parents `more`.

    New genotypes join the others, and the equations are solved again with the same variances.
    """
    wider = {}
    for name, related in herds.matrices_of(model).items():
        if genotypes is None or name not in genotypes.kernels:
            wider[name] = single_step.with_more(related, animals, more)
        else:
            have = np.concatenate([np.asarray(related.genotyped.animals), genotypes.animals])
            pedigree = pedigrees.with_more(related, animals, more)
            genomic = genotypes.kernels[name]
            wider[name] = single_step.with_genotypes(pedigree, have, genomic, related.genotyped)
    changed = herds.with_kernels(model, herds.given(wider, herds.animal_column(model)))
    if not isinstance(model.latent, SparsePosterior):
        return changed
    latent = sparse_analysis.for_other_terms(model.latent, changed.terms)
    return dataclasses.replace(model, latent=latent)


def _by_name(
    by_term: Mapping[str, Array], animals: Sequence[str], new: Sequence[str], parents: Parents
) -> dict[str, Covariances]:
    """Returns each term's covariances of new animals that it has, or that descend from those."""
    size = len(animals)
    everyone = list(dict.fromkeys([*animals, *parents]))
    if len(everyone) > size:
        known = np.asarray(by_term[herds.PEDIGREE])
        pedigree = jnp.asarray(pedigrees.matrix(everyone, parents, known))
        by_term = {
            name: single_step.extended(matrix, np.arange(size), pedigree, len(everyone))
            for name, matrix in by_term.items()
        }
    places = {name: i for i, name in enumerate(everyone)}
    rows = np.array([places.get(name, len(everyone)) for name in new])
    covariances = {}
    for name, matrix in by_term.items():
        cross, diagonal = _rows_of(matrix, rows)
        covariances[name] = Covariances(cross[:, :size], diagonal)
    return covariances


def _by_genotype(
    by_term: Mapping[str, Array], reference: Reference, calls: np.ndarray, size: int
) -> dict[str, Covariances]:
    """Returns the markers' terms' covariances of new animals with all `size` of the model's."""
    genotyped = reference.calls.shape[1]
    regression = single_step.regression_on_genotyped(by_term.get(herds.PEDIGREE), genotyped)
    covariances = {}
    for name, kernel in reference.with_new(calls).items():
        if name in by_term:
            scale, shift = single_step.tuning_in(by_term[name], reference.base)
            cross = single_step.with_all_animals(shift + scale * kernel.cross, regression, size)
            covariances[name] = Covariances(cross, shift + scale * kernel.diagonal)
    return covariances


@compiling.program()
def _rows_of(matrix: Array, rows: Array) -> Covariances:
    """Returns some rows of a matrix. The row after its last is an unrelated animal's."""
    diagonal = jnp.diagonal(matrix)
    return Covariances(
        cross=matrix.at[rows].get(mode="fill", fill_value=0),
        diagonal=jnp.append(diagonal, diagonal.mean())[rows],
    )
