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
from jbrnn.core.trees import PyTree
from jbrnn.genetics import marker_tests, markers, pedigrees, single_step
from jbrnn.genetics.marker_tests import Associations
from jbrnn.genetics.markers import ADDITIVE, GAUSSIAN, CentredGaussian, Reference
from jbrnn.genetics.pedigrees import Parents
from jbrnn.kernels import Given, Kernel, Linear, Related
from jbrnn.kernels.fields import HELD
from jbrnn.kernels.relationships import Relationships
from jbrnn.latent import sparse_analysis
from jbrnn.latent.reduction import PriorCovariances
from jbrnn.latent.sparse_posterior import SparsePosterior
from jbrnn.posterior import components, members
from jbrnn.runtime import compiling
from jbrnn.runtime.precision import full_precision

PEDIGREE, RELATIONSHIP = "pedigree", "relationship"
TERMS = ADDITIVE, GAUSSIAN, PEDIGREE, RELATIONSHIP
# The rates of exponential priors on a term's share of all variance. At the first, half of it has to
# bring 1 in log-likelihood, as a parameter does in AIC. The second's mean is the usual blend of 5%.
_GAUSSIAN_RATE, _PEDIGREE_RATE = 2.0, 20.0

_MOST_IN_A_MATRIX = 5000  # Animals, unless at least half of them are genotyped.

Matrix: TypeAlias = Array | Relationships


class Relatives(Given):
    """For predictions alone: `matrix` is between new subjects and a model's own, (k, N)."""

    diagonal: Any = dataclasses.field(default=None, metadata=HELD, repr=False)

    def check_subjects(self, x: np.ndarray, is_counted: np.ndarray | bool) -> None:
        return None

    def covariance_diagonal(self, a: Array) -> Array:
        return self.diagonal[self.subject_numbers(a)]

    def subject_numbers(self, a: Array) -> Array:
        return a[:, 0].astype(jnp.int32)


class GenomicModel(NamedTuple):
    """As it is saved. The `reference` has the genotypes of the first animals.

    Beside a model with a Gaussian term, `additive` is GBLUP of the same records. It is saved
    without the matrices that the model has too.
    """

    model: Model
    reference: Reference
    additive: Model | None = None

    @classmethod
    def of(cls, model: Model, reference: Reference, additive: Model | None) -> "GenomicModel":
        if additive is None or are_operators(matrices_of(model)):
            return cls(model, reference, additive)
        shared = dict.fromkeys(matrices_of(model), jax.device_put(np.zeros((0, 0), model.dtype)))
        return cls(model, reference, with_kernels(additive, given(shared, _animal_column(model))))

    def whole_additive(self) -> Model | None:
        """Returns `additive` with all of its matrices."""
        if are_operators(matrices_of(self.model)):
            return self.additive
        shared = given(matrices_of(self.model), _animal_column(self.model))
        return self.additive and with_kernels(self.additive, shared)

    def on_markers(self) -> Model:
        """With the markers' columns in place of the animal's number, if no term needs that."""
        model, reference = self.model, jax.device_get(self.reference)
        assert model.latent is not None
        if has_pedigree(matrices_of(model)) or RELATIONSHIP in matrices_of(model):
            return model
        z = np.nan_to_num(packed_calls.unpacked(reference.calls).T - reference.center[None])
        first, dtype = _animal_column(model), model.dtype
        own, mean = range(first, first + z.shape[1]), reference.base @ reference.similarity
        base = z[reference.base > 0] / (length := reference.norm / reference.decay**0.5)
        kernels = {
            ADDITIVE: Linear(columns=own, column_means=0 * z[0], row_norm=reference.norm),
            GAUSSIAN: CentredGaussian(base, length, mean, columns=own),
        }

        def widened(old: Any, new: np.ndarray) -> Array:
            new = np.broadcast_to(new.astype(dtype), (*old.shape[:-1], new.shape[-1]))
            return jax.device_put(np.concatenate([np.asarray(old)[..., :-1], new], axis=-1))

        ones = np.ones_like(reference.center)
        units = Scaling(
            reference.offset + reference.scale * reference.center, reference.scale * ones
        )
        x = widened(model.latent.x, z[np.asarray(model.latent.x)[..., -1].astype(int)])
        model = with_kernels(model, trees.cast(kernels, dtype))
        assert model.latent is not None
        return dataclasses.replace(
            model,
            x_scaling=jax.tree.map(widened, model.x_scaling, units),
            input_range=jax.tree.map(
                widened, model.input_range, Scaling(1 - reference.center, ones)
            ),
            latent=dataclasses.replace(model.latent, x=x),
            layout=dataclasses.replace(
                model.layout, columns=(*(model.columns or ())[:-1], *reference.names)
            ),
        )


def is_large(animals: int, genotyped: int) -> bool:
    """Returns whether a herd with a pedigree takes the single-step method without any matrix."""
    return animals > max(_MOST_IN_A_MATRIX, 2 * genotyped)


def are_operators(by_term: Mapping[str, Matrix]) -> bool:
    return any(isinstance(matrix, Relationships) for matrix in by_term.values())


def has_pedigree(by_term: Mapping[str, Matrix]) -> bool:
    return PEDIGREE in by_term or are_operators(by_term)


def matrices(
    animals: Sequence[str],
    of_markers: Mapping[str, Array],
    parents: Parents | None,
    relationship: tuple[Sequence[str], np.ndarray] | None,
) -> dict[str, Matrix]:
    """Returns each term's matrix for all the animals, of which the genotyped come first."""
    of_some = {name: (np.arange(len(matrix)), matrix) for name, matrix in of_markers.items()}
    if relationship is not None:
        names, matrix = relationship
        places = {name: i for i, name in enumerate(animals)}
        of_some[RELATIONSHIP] = np.array([places[name] for name in names]), jnp.asarray(matrix)
    most = max((len(have) for have, _ in of_some.values()), default=0)
    if parents is not None and (not of_some or is_large(len(animals), most)):
        operator = pedigrees.of_numbers(pedigrees.numbered(animals, parents), animals)
        by_term = {name: single_step.with_genotypes(operator, *of_some[name]) for name in of_some}
        return {**by_term} or {PEDIGREE: jax.device_put(operator)}

    related = None if parents is None else jnp.asarray(pedigrees.matrix(animals, parents))

    def for_all(have: np.ndarray, matrix: Array) -> Array:
        matrix = single_step.on_the_base(matrix, have, related)
        return single_step.extended(matrix, have, related, len(animals))

    each: dict[str, Matrix] = {name: for_all(*of_some[name]) for name in of_markers}
    if related is not None:
        each[PEDIGREE] = related
    if relationship is not None:
        each[RELATIONSHIP] = for_all(*of_some[RELATIONSHIP])
    return each


def given(
    matrices: Mapping[str, Matrix], column: int, *, is_single_step: bool = False
) -> dict[str, Kernel]:
    """Returns the terms, with priors on the shares that the likelihood hardly determines.

    Among animals that are hardly related, the Gaussian term is all but the noise, and its prior
    leaves that variance to the noise. In the single-step method the markers' terms are all but the
    pedigree's, and its prior leaves that variance to the markers.
    """
    rates = {GAUSSIAN: _GAUSSIAN_RATE} if ADDITIVE in matrices else {}
    if is_single_step:
        rates[PEDIGREE] = _PEDIGREE_RATE
    kind = Related if are_operators(matrices) else Given
    return {
        name: kind(a, column=column, prior_rate=rates.get(name)) for name, a in matrices.items()
    }


def matrices_of(model: Model) -> dict[str, Any]:
    """Returns the `Matrix` of each genetic term."""
    pairs = zip(model.terms.names, model.terms.kernels, strict=True)
    by_term = {name: kernel.matrix for name, kernel in pairs if isinstance(kernel, Given)}
    if model.status.ndim:
        return {name: trees.take(matrix, 0) for name, matrix in by_term.items()}
    return by_term


def with_kernels(model: Model, kernels: Mapping[str, Kernel]) -> Model:
    """With these in place of its terms of the same names, for every member."""
    assert model.latent is not None

    def for_all(kernel: Kernel) -> Kernel:
        members = model.status.shape
        return jax.tree.map(lambda a: jnp.broadcast_to(a, members + jnp.shape(a)), kernel)

    terms = model.latent.terms
    pairs = zip(terms.names, terms.kernels, strict=True)
    own = tuple(for_all(kernels[name]) if name in kernels else old for name, old in pairs)
    latent = dataclasses.replace(model.latent, terms=dataclasses.replace(terms, kernels=own))
    return dataclasses.replace(model, latent=latent)


def for_new(
    animals: Sequence[str],
    reference: Reference | None,
    new: Sequence[str],
    calls: np.ndarray | None,
    parents: Parents,
    model: Model,
) -> Model:
    """The model whose animals are `new`. Any `calls` are theirs, and `parents` add to the pedigree.

    An animal that a term knows nothing of is unrelated to all others in it.
    """
    by_term, size, known = matrices_of(model), len(animals), set(animals)
    related, everyone = by_term.get(PEDIGREE), [*animals, *(a for a in parents if a not in known)]
    if len(everyone) > size:
        wider = jnp.asarray(pedigrees.matrix(everyone, parents, np.asarray(related)))
        by_term = {
            k: single_step.extended(a, np.arange(size), wider, len(wider))
            for k, a in by_term.items()
        }
    places = {name: i for i, name in enumerate(everyone)}
    rows = np.array([places.get(name, len(everyone)) for name in new])
    found = {name: _rows_of(a, rows) for name, a in by_term.items()}
    found = {name: (cross[:, :size], diagonal) for name, (cross, diagonal) in found.items()}
    if calls is not None and reference is not None:
        shares = _shares(related, reference, size)
        for name, (cross, diagonal) in reference.with_new(calls).items():
            if name in by_term:
                shift, scale = _tuning(by_term[name], reference.base)
                found[name] = (
                    _for_all(shift + scale * cross, shares, size),
                    shift + scale * diagonal,
                )
    column = (_animal_column(model),)
    return with_kernels(
        model, {k: Relatives(a, diagonal=d, columns=column) for k, (a, d) in found.items()}
    )


def with_more_animals(
    animals: Sequence[str], more: np.ndarray, genotypes: "MoreGenotypes | None", model: Model
) -> Model:
    """Returns a model of operators for all these animals. The last have the parents `more`.

    New genotypes join the others, and the equations are solved again with the same variances.
    """
    wider = {}
    for name, related in matrices_of(model).items():
        if genotypes is None or name not in genotypes.kernels:
            wider[name] = single_step.with_more(related, animals, more)
        else:
            have = np.concatenate([np.asarray(related.genotyped.animals), genotypes.animals])
            pedigree = pedigrees.with_more(related, animals, more)
            genomic = genotypes.kernels[name]
            wider[name] = single_step.with_genotypes(pedigree, have, genomic, related.genotyped)
    changed = with_kernels(model, given(wider, _animal_column(model)))
    if not isinstance(model.latent, SparsePosterior):
        return changed
    latent = sparse_analysis.for_other_terms(model.latent, changed.terms)
    return dataclasses.replace(model, latent=latent)


class MoreGenotypes(NamedTuple):
    """The numbers of newly genotyped animals, and the kernels between the old ones and those."""

    animals: np.ndarray
    kernels: Mapping[str, Array]

    @classmethod
    def of(cls, reference: Reference, animals: np.ndarray, calls: np.ndarray) -> "MoreGenotypes":
        base = np.pad(np.asarray(reference.base) > 0, (0, len(animals)))
        _, kernels = Reference.of(np.hstack([reference.calls, calls]), base, reference.names, 0.0)
        return cls(animals, kernels)


def marker_effects(model: Model, reference: Reference) -> Associations:
    """Returns what one more of each marker's counted allele adds in the additive term."""
    by_term = matrices_of(model)
    member = members.first(model)
    if isinstance(member.latent, SparsePosterior):
        (grouping,) = member.latent.groupings_of(ADDITIVE)
        return marker_tests.in_single_step(member, grouping, reference)
    if are_operators(by_term):
        raise ValueError("The markers' effects of so large a herd need the sparse form.")
    shares = _shares(by_term.get(PEDIGREE), reference, len(by_term[ADDITIVE]))
    norm = reference.norm / _tuning(by_term[ADDITIVE], reference.base)[1] ** 0.5
    by_block = [
        _effects(member, shares, norm, *block)
        for block in markers.blocks(reference.calls, reference.center)
    ]
    count = len(reference.calls)
    return Associations.of(
        *(np.concatenate(parts)[:count] for parts in zip(*by_block, strict=True))
    )


def _animal_column(model: Model) -> int:
    return model.x_scaling.scale.shape[-1] - 1


def _shares(related: Array | None, reference: Reference, size: int) -> Array | None:
    """How the genotyped animals' values carry over to all, if a pedigree says."""
    if related is None or (count := reference.calls.shape[1]) == size:
        return None
    return single_step.regression(related, np.arange(count))


@compiling.program()
def _tuning(matrix: Array, base: Array) -> tuple[Array, Array]:
    """Returns the shift and the scale that moved a kernel of markers to the pedigree's base.

    Before, its mean over the reference's base was 0, and its mean diagonal there was 1.
    """
    genotyped = matrix[: len(base), : len(base)]
    shift = base @ genotyped @ base
    return shift, base @ jnp.diagonal(genotyped) - shift


@full_precision
def _for_all(cross: Array, shares: Array | None, size: int) -> Array:
    """From covariances with the genotyped animals to those with all."""
    return (
        jnp.pad(cross, ((0, 0), (0, size - cross.shape[1]))) if shares is None else cross @ shares.T
    )


@compiling.program()
def _rows_of(matrix: Array, rows: Array) -> tuple[Array, Array]:
    diagonal = jnp.diagonal(matrix)
    own = jnp.append(diagonal, diagonal.mean())[rows]
    return matrix.at[rows].get(mode="fill", fill_value=0), own


@compiling.program()
def _effects(
    member: Model, shares: Array | None, norm: Array, calls: Array, center: Array
) -> PyTree:
    """Returns some markers' effects, with their posterior and their prior variances."""
    assert member.latent is not None
    latent = member.latent.only(ADDITIVE).apart_from_rows()
    cross = _for_all(
        markers.centred(calls, center) / norm**2, shares, len(matrices_of(member)[ADDITIVE])
    )
    cross = cross[:, latent.x[:, -1].astype(jnp.int32)]
    diagonal = 0 * center + norm**-2
    mean, variance = components.in_units(
        member, latent.given(PriorCovariances([cross], [diagonal]))
    )
    scale = member.likelihood.output_units(member.y_scaling).scale
    return mean, variance, scale**2 * latent.terms.total([diagonal]).T + 0 * mean
