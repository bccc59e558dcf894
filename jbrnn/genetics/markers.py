"""Kernels from genotypes that stay in one byte each. Only a block of markers is in floats."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import linalg
from jbrnn.core import columns
from jbrnn.core.packed_calls import MISSING, STEPS, totals
from jbrnn.core.trees import PyTree, pytree, static
from jbrnn.kernels.base import Inputs, Kernel
from jbrnn.kernels.distances import squared_distances
from jbrnn.kernels.fields import HELD
from jbrnn.runtime import compiling, device

ADDITIVE = "additive"
GAUSSIAN = "gaussian"

_BLOCK = 2048  # Markers.
_DECAY = 0.75  # So the Gaussian kernel is 0.22 for two animals at the usual distance.


class Covariances(NamedTuple):
    """A kernel between k animals and n others, (k, n), and each of the k's with itself, (k,)."""

    cross: Array
    diagonal: Array


@pytree
class Reference:
    """The genotyped animals. Both kernels are centred on the base, where their diagonal averages 1.

    For counts z, less `center` and over `norm`, the additive kernel is z z'. The Gaussian one is
    exp(-decay |a - b|^2) before its centring, without which a constant would count as genetic.

    Attributes:
        calls: The packed counts, (markers, n).
        center: Each marker's mean count, which a missing call takes, (markers,).
        norm: The root of the base's mean sum of squared, centred counts.
        base: Each animal's weight in the base, which is equal for its members and else 0, (n,).
        squares: Each animal's |z|^2, (n,).
        similarity: Each animal's mean Gaussian kernel with the base, before the centring, (n,).
        names: The markers'.
        offset, scale: The source's numbers are `offset` plus `scale` times a count.
    """

    calls: np.ndarray
    center: np.ndarray
    norm: Array
    base: Array
    squares: Array
    similarity: Array
    names: tuple[str, ...] = static()
    offset: float = static(default=0.0)
    scale: float = static(default=1.0)
    decay: float = static(default=_DECAY)

    @classmethod
    def of(
        cls,
        calls: np.ndarray,
        is_in_base: np.ndarray,
        names: tuple[str, ...],
        offset: float,
        scale: float = 1.0,
    ) -> tuple["Reference", dict[str, Array]]:
        """Returns the reference of these animals, and the two kernels between them by name."""
        n = calls.shape[1]
        device.require_memory(32 * n * n, f"A kernel on {n:,} animals", "Use fewer of them.")
        center = _mean_counts(calls, is_in_base)
        folded_gram = jnp.zeros((n, n))
        for block in blocks(calls, center):
            folded_gram = _add_gram(folded_gram, *block)
        base = jnp.asarray(is_in_base / is_in_base.sum())
        norm, squares, similarity, kernels = _from_gram(folded_gram, base)
        if not norm > 0:
            raise ValueError("No marker varies among the animals that have records.")
        reference = cls(
            calls=calls,
            center=center,
            norm=norm,
            base=base,
            squares=squares,
            similarity=similarity,
            names=names,
            offset=offset,
            scale=scale,
        )
        return reference, kernels

    def with_new(self, calls: np.ndarray) -> dict[str, Covariances]:
        """Returns each kernel between new animals, whose calls are (markers, k), and these."""
        count = calls.shape[1]
        products = Covariances(jnp.zeros((count, self.calls.shape[1])), jnp.zeros(count))
        of_new = blocks(calls, self.center)
        of_reference = blocks(self.calls, self.center)
        for (new_calls, center), (reference_calls, _) in zip(of_new, of_reference, strict=True):
            products = _add_products(products, new_calls, reference_calls, center)
        return _kernels(products, self.norm, self.base, self.squares, self.similarity, self.decay)

    def by_marker(self, of_block: Callable[[Any, Any], Sequence[Array]]) -> list[np.ndarray]:
        """Maps each of the `blocks` to some arrays by marker, and returns those for all markers."""
        results = [of_block(*block) for block in blocks(self.calls, self.center)]
        return [np.concatenate(parts)[: len(self.calls)] for parts in zip(*results, strict=True)]


class CentredGaussian(Kernel):
    """A `Reference`'s Gaussian kernel, on columns of centred counts.

    A row's features are its mean kernel with the base, and then its counts over the norm.

    Attributes:
        base: The base animals' centred counts over the norm, (animals, markers).
        norm: The kernel's length.
        mean: The mean kernel between the base animals, before the centring.
    """

    base: Array = dataclasses.field(repr=False, metadata=HELD)
    norm: Array = dataclasses.field(repr=False, metadata=HELD)
    mean: Array = dataclasses.field(repr=False, metadata=HELD)

    def evaluate(self, a: Array, b: Array) -> Array:
        features_a = self._with_similarity(a[None])
        features_b = self._with_similarity(b[None])
        return self.covariance_matrix(features_a, features_b)[0, 0]

    def features_of(self, x: Inputs) -> Array:
        return self._with_similarity(columns.take(x.affine, self.columns))

    def covariance_matrix(self, a: Array, b: Array, pairs: PyTree = None) -> Array:
        uncentred = jnp.exp(-squared_distances(a[:, 1:], b[:, 1:]))
        return _on_the_base(uncentred, a[:, :1], b[:, :1].T, self.mean)

    def covariance_diagonal(self, a: Array) -> Array:
        return _on_the_base(1.0, a[:, 0], a[:, 0], self.mean)

    def _with_similarity(self, x: Array) -> Array:
        z = x / self.norm
        similarity = jnp.exp(-squared_distances(z, self.base)).mean(axis=1)
        return jnp.column_stack([similarity, z])


def blocks(calls: np.ndarray, center: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the markers' calls and centres in blocks of one size, so that one program serves.

    The last block is filled up with missing calls.
    """
    block_count = math.ceil(len(calls) / _BLOCK)
    size = math.ceil(len(calls) / block_count)
    for start in range(0, len(calls), size):
        markers = slice(start, start + size)
        padding = max(0, start + size - len(calls))
        block = np.pad(calls[markers], ((0, padding), (0, 0)), constant_values=MISSING)
        yield block, np.pad(center[markers], (0, padding))


def centred(calls: Array, center: Array) -> Array:
    """Unpacks calls, (markers, n), into counts less each marker's centre. A missing call is 0."""
    chex.assert_shape(center, (len(calls),))
    return jnp.where(calls == MISSING, 0, calls.astype(center.dtype) / STEPS - center[:, None])


def _mean_counts(calls: np.ndarray, is_in_base: np.ndarray) -> np.ndarray:
    """Returns each marker's mean in the base, or among all animals if the base has no call."""
    sums, called = totals(calls, is_in_base)
    is_uncalled = called == 0
    sums[is_uncalled], called[is_uncalled] = totals(calls[is_uncalled])
    return sums / np.maximum(called, 1)


@compiling.program(donate=["total"])
def _add_gram(total: Array, calls: Array, center: Array) -> Array:
    return total + linalg.folded_gram(centred(calls, center))


@compiling.program(donate=["sums"])
def _add_products(
    sums: Covariances, new_calls: Array, reference_calls: Array, center: Array
) -> Covariances:
    new = centred(new_calls, center)
    return Covariances(
        cross=sums.cross + new.T @ centred(reference_calls, center),
        diagonal=sums.diagonal + jnp.sum(new**2, axis=0),
    )


@compiling.program()
def _from_gram(folded_gram: Array, base: Array) -> tuple[Array, Array, Array, dict[str, Array]]:
    """Computes a reference's `norm`, `squares` and `similarity`, and its kernels."""
    gram = linalg.symmetrized(folded_gram)
    diagonal = jnp.diagonal(folded_gram)
    norm = jnp.sqrt(base @ diagonal)
    squares = diagonal / (base @ diagonal)
    similarity = _gaussian(gram / norm**2, squares, squares, _DECAY) @ base
    kernels = _kernels(Covariances(gram, diagonal), norm, base, squares, similarity, _DECAY)
    return norm, squares, similarity, {name: kernel.cross for name, kernel in kernels.items()}


@compiling.program()
def _kernels(
    products: Covariances, norm: Array, base: Array, squares: Array, similarity: Array, decay: float
) -> dict[str, Covariances]:
    """Computes both kernels from the products of some animals' centred counts with a reference's.

    The other arguments are that reference's fields.
    """
    additive = Covariances(products.cross / norm**2, products.diagonal / norm**2)
    uncentred = _gaussian(additive.cross, additive.diagonal, squares, decay)
    new_similarity = uncentred @ base
    mean = base @ similarity
    gaussian = Covariances(
        cross=_on_the_base(uncentred, new_similarity[:, None], similarity[None], mean),
        diagonal=_on_the_base(1.0, new_similarity, new_similarity, mean),
    )
    return {ADDITIVE: additive, GAUSSIAN: gaussian}


def _gaussian(products: Array, squares_a: Array, squares_b: Array, decay: float) -> Array:
    """Computes exp(-decay |a - b|^2) from a'b, |a|^2 and |b|^2."""
    return jnp.exp(decay * (2 * products - squares_a[:, None] - squares_b[None]))


def _on_the_base(
    kernel: Array | float, similarity_a: Array, similarity_b: Array, mean: Array
) -> Array:
    """Centres a kernel on the base, and scales it to a mean diagonal of 1 there."""
    return (kernel - similarity_a - similarity_b + mean) / (1 - mean)
