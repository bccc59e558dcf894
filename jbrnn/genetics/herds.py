"""A model whose genetic terms are `Given` matrices, with the animal's number as x's last column."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn import Model
from jbrnn.core import packed_calls, trees
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import PyTree
from jbrnn.genetics import markers, pedigrees, single_step
from jbrnn.genetics.markers import ADDITIVE, GAUSSIAN, CentredGaussian, Reference
from jbrnn.genetics.pedigrees import Parents
from jbrnn.kernels import Given, Kernel, Linear
from jbrnn.kernels.fields import HELD
from jbrnn.latent.reduction import PriorCovariances
from jbrnn.posterior import components, members
from jbrnn.runtime import compiling
from jbrnn.runtime.precision import full_precision

PEDIGREE, RELATIONSHIP = "pedigree", "relationship"
TERMS = ADDITIVE, GAUSSIAN, PEDIGREE, RELATIONSHIP
# The rates of exponential priors on a term's share of all variance. At the first, half of it has to
# bring 1 in log-likelihood, as a parameter does in AIC. The second's mean is the usual blend of 5%.
_GAUSSIAN_RATE, _PEDIGREE_RATE = 2.0, 20.0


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
        if additive is None:
            return cls(model, reference)
        shared = dict.fromkeys(matrices_of(model), jax.device_put(np.zeros((0, 0), model.dtype)))
        return cls(model, reference, with_kernels(additive, given(shared, _animal_column(model))))

    def whole_additive(self) -> Model | None:
        """Returns `additive` with all of its matrices."""
        shared = given(matrices_of(self.model), _animal_column(self.model))
        return self.additive and with_kernels(self.additive, shared)

    def on_markers(self) -> Model:
        """With the markers' columns in place of the animal's number, if no term needs that."""
        model, reference = self.model, jax.device_get(self.reference)
        assert model.latent is not None
        if not set(matrices_of(model)) <= {ADDITIVE, GAUSSIAN}:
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


def matrices(
    animals: Sequence[str],
    of_markers: Mapping[str, Array],
    parents: Parents | None,
    relationship: tuple[Sequence[str], np.ndarray] | None,
) -> dict[str, Array]:
    """Each term's matrix for all the animals, of which the genotyped come first."""
    related = None if parents is None else jnp.asarray(pedigrees.matrix(animals, parents))

    def for_all(matrix: Array, have: np.ndarray) -> Array:
        matrix = single_step.on_the_base(matrix, have, related)
        return single_step.extended(matrix, have, related, len(animals))

    each = {name: for_all(matrix, np.arange(len(matrix))) for name, matrix in of_markers.items()}
    if related is not None:
        each[PEDIGREE] = related
    if relationship is not None:
        names, matrix = relationship
        places = {name: i for i, name in enumerate(animals)}
        each[RELATIONSHIP] = for_all(jnp.asarray(matrix), np.array([places[a] for a in names]))
    return each


def given(
    matrices: Mapping[str, Array], column: int, *, is_single_step: bool = False
) -> dict[str, Kernel]:
    """Returns the terms, with priors on the shares that the likelihood hardly determines.

    Among animals that are hardly related, the Gaussian term is all but the noise, and its prior
    leaves that variance to the noise. In the single-step method the markers' terms are all but the
    pedigree's, and its prior leaves that variance to the markers.
    """
    rates = {GAUSSIAN: _GAUSSIAN_RATE} if ADDITIVE in matrices else {}
    if is_single_step:
        rates[PEDIGREE] = _PEDIGREE_RATE
    return {
        name: Given(a, column=column, prior_rate=rates.get(name)) for name, a in matrices.items()
    }


def matrices_of(model: Model) -> dict[str, Array]:
    pairs = zip(model.terms.names, model.terms.kernels, strict=True)
    first = (0,) * model.status.ndim
    return {name: kernel.matrix[first] for name, kernel in pairs if isinstance(kernel, Given)}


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
    own, size, known = matrices_of(model), len(animals), set(animals)
    related, everyone = own.get(PEDIGREE), [*animals, *(a for a in parents if a not in known)]
    if len(everyone) > size:
        wider = jnp.asarray(pedigrees.matrix(everyone, parents, np.asarray(related)))
        own = {
            k: single_step.extended(a, np.arange(size), wider, len(wider)) for k, a in own.items()
        }
    places = {name: i for i, name in enumerate(everyone)}
    rows = np.array([places.get(name, len(everyone)) for name in new])
    found = {name: _rows_of(a, rows) for name, a in own.items()}
    found = {name: (cross[:, :size], diagonal) for name, (cross, diagonal) in found.items()}
    if calls is not None and reference is not None:
        shares = _shares(related, reference, size)
        for name, (cross, diagonal) in reference.with_new(calls).items():
            if name in own:
                shift, scale = _tuning(own[name], reference.base)
                found[name] = (
                    _for_all(shift + scale * cross, shares, size),
                    shift + scale * diagonal,
                )
    column = (_animal_column(model),)
    return with_kernels(
        model, {k: Relatives(a, diagonal=d, columns=column) for k, (a, d) in found.items()}
    )


def marker_effects(model: Model, reference: Reference) -> tuple[np.ndarray, np.ndarray]:
    """What one more of each marker's counted allele adds in the additive term, and its error."""
    by_term = matrices_of(model)
    member = members.first(model)
    shares = _shares(by_term.get(PEDIGREE), reference, len(by_term[ADDITIVE]))
    norm = reference.norm / _tuning(by_term[ADDITIVE], reference.base)[1] ** 0.5
    by_block = [
        _effects(member, shares, norm, *block)
        for block in markers.blocks(reference.calls, reference.center)
    ]
    mean, variance = (
        np.concatenate(parts)[: len(reference.calls)] for parts in zip(*by_block, strict=True)
    )
    return mean, np.sqrt(variance)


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
    assert member.latent is not None
    latent = member.latent.only(ADDITIVE).apart_from_rows()
    cross = _for_all(
        markers.centred(calls, center) / norm**2, shares, len(matrices_of(member)[ADDITIVE])
    )
    cross = cross[:, latent.x[:, -1].astype(jnp.int32)]
    return components.in_units(
        member, latent.given(PriorCovariances([cross], [0 * center + norm**-2]))
    )
