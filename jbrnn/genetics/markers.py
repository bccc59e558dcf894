"""Kernels from genotypes that stay in one byte each. Only a block of markers is in floats."""

import dataclasses
from collections.abc import Iterator
from typing import Any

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

ADDITIVE, GAUSSIAN = "additive", "gaussian"
_BLOCK = 2048
_DECAY = 0.75  # So the Gaussian kernel is 0.22 for two animals at the usual distance.


@pytree
class Reference:
    """The genotyped animals. Both kernels are centred on the base, where their diagonal averages 1.

    For counts z, less `center` and over `norm`, the additive kernel is z z'. The Gaussian one is
    exp(-decay |a - b|^2) before its centring, without which a constant would count as genetic.
    """

    calls: np.ndarray
    center: np.ndarray  # Each marker's mean count, which a missing call takes.
    norm: Array
    base: Array  # Each animal's share in the base: equal for its members, and else 0.
    squares: Array  # Each animal's |z|^2,
    similarity: Array  # and its mean Gaussian kernel with the base.
    names: tuple[str, ...] = static()
    offset: float = static(default=0.0)  # The source's numbers are this plus `scale` times a count.
    scale: float = static(default=1.0)
    decay: float = static(default=_DECAY)

    @classmethod
    def of(
        cls,
        calls: np.ndarray,
        base: np.ndarray,
        names: tuple[str, ...],
        offset: float,
        scale: float = 1.0,
    ) -> tuple["Reference", dict[str, Array]]:
        """With the animals' two kernels. `base` is a mask."""
        n = calls.shape[1]
        device.require_memory(32 * n * n, f"A kernel on {n:,} animals", "Use fewer of them.")
        sums, called = totals(calls, base)
        uncalled = called == 0  # In the base. These markers are centred on all animals.
        sums[uncalled], called[uncalled] = totals(calls[uncalled])
        center = sums / np.maximum(called, 1)
        gram = jnp.zeros((n, n))
        for block in blocks(calls, center):
            gram = _add_gram(gram, *block)
        shares = jnp.asarray(base / base.sum())
        *found, kernels = _summaries(gram, shares)
        if not found[0] > 0:
            raise ValueError("No marker varies among the animals that have records.")
        own: dict[str, Any] = dict(zip(("norm", "squares", "similarity"), found, strict=True))
        return cls(
            calls=calls, center=center, base=shares, names=names, offset=offset, scale=scale, **own
        ), kernels

    def with_new(self, calls: np.ndarray) -> dict[str, tuple[Array, Array]]:
        """Each kernel between new animals and these, (k, n), and the new ones' diagonal."""
        sums = jnp.zeros((calls.shape[1], self.calls.shape[1])), jnp.zeros(calls.shape[1])
        each = zip(blocks(calls, self.center), blocks(self.calls, self.center), strict=True)
        for (new, center), (own, _) in each:
            sums = _add_products(sums, new, own, center)
        return _kernels(*sums, self.norm, self.base, self.squares, self.similarity, self.decay)


class CentredGaussian(Kernel):
    """A `Reference`'s Gaussian kernel, on columns of centred counts."""

    base: Array = dataclasses.field(repr=False, metadata=HELD)  # Its animals, over the norm.
    norm: Array = dataclasses.field(repr=False, metadata=HELD)
    mean: Array = dataclasses.field(repr=False, metadata=HELD)  # Between them, before the centring.

    def evaluate(self, a: Array, b: Array) -> Array:
        return self.covariance_matrix(
            self._with_similarity(a[None]), self._with_similarity(b[None])
        )[0, 0]

    def features_of(self, x: Inputs) -> Array:
        return self._with_similarity(columns.take(x.affine, self.columns))

    def covariance_matrix(self, a: Array, b: Array, pairs: PyTree = None) -> Array:
        plain = jnp.exp(-squared_distances(a[:, 1:], b[:, 1:]))
        return _centred(plain, a[:, :1], b[:, :1].T, self.mean)

    def covariance_diagonal(self, a: Array) -> Array:
        return _centred(1.0, a[:, 0], a[:, 0], self.mean)

    def _with_similarity(self, x: Array) -> Array:
        z = x / self.norm
        return jnp.column_stack([jnp.exp(-squared_distances(z, self.base)).mean(axis=1), z])


def blocks(calls: np.ndarray, center: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """All of one size. The last is filled up with missing calls."""
    size = -(-len(calls) // -(-len(calls) // _BLOCK))
    for start in range(0, len(calls), size):
        own, spare = slice(start, start + size), max(0, start + size - len(calls))
        block = np.pad(calls[own], ((0, spare), (0, 0)), constant_values=MISSING)
        yield block, np.pad(center[own], (0, spare))


def centred(calls: Array, center: Array) -> Array:
    return jnp.where(calls == MISSING, 0, calls.astype(center.dtype) / STEPS - center[:, None])


@compiling.program(donate=["total"])
def _add_gram(total: Array, calls: Array, center: Array) -> Array:
    return total + linalg.folded_gram(centred(calls, center))


@compiling.program(donate=["sums"])
def _add_products(
    sums: tuple[Array, Array], a: Array, b: Array, center: Array
) -> tuple[Array, Array]:
    a, b = centred(a, center), centred(b, center)
    return sums[0] + a.T @ b, sums[1] + jnp.sum(a**2, axis=0)


@compiling.program()
def _summaries(folded: Array, base: Array) -> tuple[Array, Array, Array, dict[str, Array]]:
    gram, diagonal = linalg.symmetrized(folded), jnp.diagonal(folded)
    norm, squares = jnp.sqrt(base @ diagonal), diagonal / (base @ diagonal)
    similarity = jnp.exp(_DECAY * (2 * gram / norm**2 - squares[:, None] - squares[None])) @ base
    found = _kernels(gram, diagonal, norm, base, squares, similarity, _DECAY)
    return norm, squares, similarity, {name: pair[0] for name, pair in found.items()}


@compiling.program()
def _kernels(
    products: Array,
    own: Array,
    norm: Array,
    base: Array,
    squares: Array,
    similarity: Array,
    decay: float,
) -> dict[str, tuple[Array, Array]]:
    products, own, mean = products / norm**2, own / norm**2, base @ similarity
    plain = jnp.exp(decay * (2 * products - own[:, None] - squares[None]))
    near = plain @ base
    gaussian = (
        _centred(plain, near[:, None], similarity[None], mean),
        _centred(1.0, near, near, mean),
    )
    return {ADDITIVE: (products, own), GAUSSIAN: gaussian}


def _centred(plain: Array | float, a: Array, b: Array, mean: Array) -> Array:
    return (plain - a - b + mean) / (1 - mean)
