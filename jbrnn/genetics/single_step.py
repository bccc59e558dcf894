"""The single-step method: a covariance between some animals, carried along a pedigree to all.

The genomic matrix G is first moved to the pedigree's base: it is scaled and shifted to the mean and
the mean diagonal of A22, the pedigree's matrix among the same animals. Otherwise their mean value
would be that of the founders, which selection contradicts.

Here `have` numbers the animals that a matrix is between, such as the genotyped ones.

A small herd gets H itself, as a matrix. A large one gets the operator of `Relationships`, whose
inverse needs G to be regular, so there a twentieth of A22 is blended in.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import linalg
from jbrnn.core import rows
from jbrnn.genetics import pedigrees
from jbrnn.kernels.relationships import Genotyped, Relationships
from jbrnn.linalg import cholesky
from jbrnn.runtime import compiling, device, tuning
from jbrnn.runtime.precision import full_precision

BLEND = 0.05

_BYTES_PER_PAIR = 120  # Of genotyped animals, at the peak of a fit.


def tuning_of(genomic: Array, expected: Array) -> tuple[Array, Array]:
    """Returns the scale and the shift that give G the mean and the mean diagonal of A22."""
    wanted = jnp.diagonal(expected).mean() - expected.mean()
    present = jnp.diagonal(genomic).mean() - genomic.mean()
    scale = wanted / jnp.where(present > 0, present, wanted)
    # A negative shift could leave it indefinite.
    return scale, jnp.maximum(expected.mean() - scale * genomic.mean(), 0)


def with_genotypes(
    related: Relationships, animals: np.ndarray, genomic: Array, like: Genotyped | None = None
) -> Relationships:
    """Returns H as an operator. G is tuned afresh, or `like` that of some of the animals."""
    count = len(animals)
    subject = f"The single-step method for {count:,} genotyped animals"
    device.require_memory(_BYTES_PER_PAIR * count**2, subject, "Use fewer genotypes.")
    related = jax.device_put(dataclasses.replace(related, genotyped=None))
    tuned = None
    if like is not None:
        tuned = (like.scale, like.shift)
    genotyped = _genotyped(related, jax.device_put(animals.astype(np.int32)), genomic, tuned)
    return dataclasses.replace(related, genotyped=genotyped)


def with_more(related: Relationships, animals: Any, more: np.ndarray) -> Relationships:
    """Returns `pedigrees.with_more`, with the genotypes of the same animals as before."""
    wider = jax.device_put(pedigrees.with_more(related, animals, more))
    if related.genotyped is None:
        return wider
    return dataclasses.replace(wider, genotyped=_for_more_animals(wider, related.genotyped))


@compiling.program()
def regression(related: Array, have: Array) -> Array:
    """Computes A_.2 A22^-1, the regression of all animals' values on those of some, (N, some)."""
    among = related[have][:, have]
    coefficients = linalg.solve(among, linalg.jitter(jnp.diagonal(among)), related[have]).T
    return coefficients.at[have].set(jnp.eye(len(have), dtype=coefficients.dtype))


def regression_on_genotyped(related: Array | None, genotyped: int) -> Array | None:
    """Returns the `regression` on the first animals, or None without a pedigree or any others."""
    if related is None or genotyped == len(related):
        return None
    return regression(related, np.arange(genotyped))


@full_precision
def with_all_animals(covariances: Array, coefficients: Array | None, size: int) -> Array:
    """Carries covariances with the genotyped animals, (k, genotyped), over to all, (k, size).

    Without the `coefficients` of a regression, the other animals are unrelated.
    """
    if coefficients is None:
        return jnp.pad(covariances, ((0, 0), (0, size - covariances.shape[1])))
    return covariances @ coefficients.T


@compiling.program()
def tuning_in(matrix: Array, base: Array) -> tuple[Array, Array]:
    """Recovers the scale and the shift that moved a kernel of markers to the pedigree's base.

    Before, its mean over the reference's `base` was 0, and its mean diagonal there was 1.
    """
    genotyped = matrix[: len(base), : len(base)]
    shift = base @ genotyped @ base
    return base @ jnp.diagonal(genotyped) - shift, shift


def on_the_base(matrix: Array, have: np.ndarray, related: Array | None) -> Array:
    """Returns a covariance between the animals `have`, moved to the base of the matrix A."""
    if related is None or len(have) in (1, len(related)):
        return matrix
    return _tuned(matrix, have, related)


def extended(covariance: Array, have: np.ndarray, related: Array | None, size: int) -> Array:
    """Returns H as a matrix. Without a pedigree's matrix, the other animals are unrelated."""
    if len(have) == size:
        if (np.diff(have) > 0).all():
            return covariance
        order = np.argsort(have)
        return covariance[order][:, order]
    if related is None:
        unrelated = jnp.diagonal(covariance).mean() * jnp.eye(size, dtype=covariance.dtype)
        return unrelated.at[np.ix_(have, have)].set(covariance)
    return _carried(covariance, have, related)


@compiling.program()
def _tuned(matrix: Array, have: Array, related: Array) -> Array:
    scale, shift = tuning_of(matrix, related[have][:, have])
    return scale * matrix + shift


@compiling.program()
def _carried(covariance: Array, have: Array, related: Array) -> Array:
    """Computes H = A + A_.2 A22^-1 (G - A22) A22^-1 A_2., where G is the covariance."""
    coefficients = regression(related, have)
    excess = covariance - related[have][:, have]
    return linalg.symmetrized(related + coefficients @ excess @ coefficients.T)


def _genotyped(
    related: Relationships, animals: Array, genomic: Array, tuned: tuple[Array, Array] | None
) -> Genotyped:
    """Returns what the operator H needs to know of the genotyped animals.

    Each step is a program of its own, so that only one's working matrices are held at a time.
    """
    expected, blended, scale, shift = _blended(related, animals, genomic, tuned)
    pedigree_log_det, pedigree_inverse = _inverted(expected)
    variances = _variances(related, animals, blended - expected, pedigree_inverse)
    del expected
    genomic_log_det, genomic_inverse = _inverted(blended)
    return Genotyped(
        animals=animals,
        factor=jnp.linalg.cholesky(blended, symmetrize_input=False),
        pedigree_inverse=pedigree_inverse,
        correction=genomic_inverse - pedigree_inverse,
        log_det_ratio=genomic_log_det - pedigree_log_det,
        variances=variances,
        scale=scale,
        shift=shift,
    )


@compiling.program(tuning=tuning.NETWORKS)
def _blended(
    related: Relationships, animals: Array, genomic: Array, tuned: tuple[Array, Array] | None
) -> tuple[Array, Array, Array, Array]:
    """Returns A22, and G on the pedigree's base with the scale and the shift that took it there."""
    expected = _among(related, animals)
    if tuned is None:
        tuned = tuning_of(genomic, expected)
    scale, shift = tuned
    blended = (1 - BLEND) * (scale * genomic + shift) + BLEND * expected
    return expected, blended, scale, shift


@compiling.program(tuning=tuning.NETWORKS)
def _inverted(matrix: Array) -> tuple[Array, Array]:
    """Returns the log determinant and the inverse."""
    zeros = jnp.zeros_like(matrix[0])
    _, log_det, _, inverse = cholesky.whole_inverse(matrix, zeros, zeros[:, None])
    return log_det, inverse


@compiling.program(tuning=tuning.NETWORKS)
def _for_more_animals(related: Relationships, genotyped: Genotyped) -> Genotyped:
    excess = genotyped.factor @ genotyped.factor.T - _among(related, genotyped.animals)
    variances = _variances(related, genotyped.animals, excess, genotyped.pedigree_inverse)
    return genotyped._replace(variances=variances)


def _columns_at_once(related: Relationships) -> int:
    if device.on_cpu():
        return 32
    return device.chunk_rows(8 * related.size)


def _among(related: Relationships, animals: Array) -> Array:
    """Returns A22."""

    def of_some(some: Array) -> Array:
        columns = jax.nn.one_hot(some, related.size, dtype=related.mendelian.dtype, axis=0)
        return related.pedigree_times(columns)[animals].T

    return rows.each(of_some, animals, chunk=_columns_at_once(related))


@compiling.program(tuning=tuning.NETWORKS)
def _variances(related: Relationships, animals: Array, excess: Array, inverse: Array) -> Array:
    """Returns the diagonal of H = A + A_.2 A22^-1 (G - A22) A22^-1 A_2., some columns at a time."""
    count = min(_columns_at_once(related), len(animals))
    middle = inverse @ excess @ inverse

    def add_columns(total: Array, start: Array) -> tuple[Array, None]:
        columns = start + jnp.arange(count, dtype=jnp.int32)
        left = jax.nn.one_hot(columns, len(animals), dtype=middle.dtype, axis=0)
        both = jnp.zeros((related.size, 2 * count), middle.dtype)
        both = both.at[animals].set(jnp.hstack([left, middle[columns].T]))
        left, right = jnp.split(related.pedigree_times(both), 2, axis=1)
        return total + jnp.sum(left * right, axis=1), None

    starts = jnp.arange(0, len(animals), count, dtype=jnp.int32)
    variances, _ = jax.lax.scan(add_columns, related.variances(middle.dtype), starts)
    return variances
