"""The single-step method: a covariance between some animals, carried along a pedigree to all.

The genomic matrix G is first moved to the pedigree's base: it is scaled and shifted to the mean and
the mean diagonal of A22, the pedigree's matrix among the same animals. Otherwise their mean value
would be that of the founders, which selection contradicts.

A small herd gets H itself, as a matrix. A large one gets the operator of `Relationships`, whose
inverse needs G to be regular, so there a twentieth of A22 is blended in.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import linalg
from jbrnn.core import rows
from jbrnn.kernels.relationships import Genotyped, Relationships
from jbrnn.linalg import cholesky
from jbrnn.runtime import compiling, device, tuning

BLEND = 0.05

_BYTES_PER_PAIR = 80  # Of genotyped animals, while the operator is made.


def tuning_of(genomic: Array, expected: Array) -> tuple[Array, Array]:
    """Returns the scale and the shift that give G the mean and the mean diagonal of A22."""
    wanted = jnp.diagonal(expected).mean() - expected.mean()
    present = jnp.diagonal(genomic).mean() - genomic.mean()
    scale = wanted / jnp.where(present > 0, present, wanted)
    # A negative shift could leave it indefinite.
    return scale, jnp.maximum(expected.mean() - scale * genomic.mean(), 0)


def with_genotypes(
    related: Relationships,
    animals: np.ndarray,
    genomic: Array,
    tuning: tuple[Array, Array] | None = None,
) -> tuple[Relationships, tuple[Array, Array]]:
    """Returns H as an operator, and the scale and the shift of G, unless those are given."""
    count = len(animals)
    subject = f"The single-step method for {count:,} genotyped animals"
    device.require_memory(_BYTES_PER_PAIR * count**2, subject, "Use fewer genotypes.")
    related = dataclasses.replace(related, genotyped=None)
    related, placed = jax.device_put((related, animals.astype(np.int32)))
    genotyped, tuning = _genotyped(related, placed, genomic, tuning)
    return dataclasses.replace(related, genotyped=genotyped), tuning


@compiling.program()
def regression(related: Array, have: Array) -> Array:
    """Returns that of all animals' values on those of some, (N, some), for the matrix A."""
    among = related[have][:, have]
    shares = linalg.solve(among, linalg.jitter(jnp.diagonal(among)), related[have]).T
    return shares.at[have].set(jnp.eye(len(have), dtype=shares.dtype))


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
    shares = regression(related, have)
    return linalg.symmetrized(related + shares @ (covariance - related[have][:, have]) @ shares.T)


@compiling.program(tuning=tuning.NETWORKS)
def _genotyped(
    related: Relationships, animals: Array, genomic: Array, given: tuple[Array, Array] | None
) -> tuple[Genotyped, tuple[Array, Array]]:
    size = related.size
    dtype = genomic.dtype
    chunk = device.chunk_rows(size * dtype.itemsize) // (4 if device.on_cpu() else 1)

    def among_genotyped(some: Array) -> Array:
        return related.pedigree_times(jax.nn.one_hot(some, size, dtype=dtype, axis=0))[animals].T

    expected = rows.each(among_genotyped, animals, chunk=chunk)
    scale, shift = tuning_of(genomic, expected) if given is None else given
    blended = (1 - BLEND) * (scale * genomic + shift) + BLEND * expected
    factor = jnp.linalg.cholesky(blended, symmetrize_input=False)
    zeros = jnp.zeros_like(blended[0])
    _, of_pedigree, _, pedigree_inverse = cholesky.whole_inverse(expected, zeros, zeros[:, None])
    _, of_markers, _, genomic_inverse = cholesky.whole_inverse(blended, zeros, zeros[:, None])

    # H - A is B (G - A22) B' for B = A_.2 A22^-1, so its diagonal adds up over G's columns.
    def add_columns(total: Array, start: Array) -> tuple[Array, None]:
        columns = start + jnp.arange(min(chunk, len(animals)), dtype=jnp.int32)
        left = pedigree_inverse.at[columns].get(mode="fill", fill_value=0).T
        right = pedigree_inverse @ (blended[columns] - expected[columns]).T
        both = jnp.zeros((size, 2 * len(columns)), dtype).at[animals].set(jnp.hstack([left, right]))
        left, right = jnp.split(related.pedigree_times(both), 2, axis=1)
        return total + jnp.sum(left * right, axis=1), None

    starts = jnp.arange(0, len(animals), chunk, dtype=jnp.int32)
    variances, _ = jax.lax.scan(add_columns, related.variances(dtype), starts)
    genotyped = Genotyped(
        animals=animals,
        factor=factor,
        pedigree_inverse=pedigree_inverse,
        correction=genomic_inverse - pedigree_inverse,
        log_det_ratio=of_markers - of_pedigree,
        variances=variances,
    )
    return genotyped, (scale, shift)
