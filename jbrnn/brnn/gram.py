"""J'J for a chunk of rows, with its symmetries left out and filled in after the last chunk."""

import dataclasses
import itertools
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core import device
from jbrnn.core.jacobian import Jacobian, row_products


class Gram(Protocol):
    def row_width(self) -> int:
        """About how many numbers `parts` works with for each row."""

    def parts(self, jacobian: Jacobian) -> list[Array]:
        """The distinct parts of J'J. They add up over chunks."""

    def assemble(self, parts: list[Array]) -> Array:
        """J'J, whole."""


def choose(jacobian: Jacobian) -> Gram:
    """The faster method for a Jacobian of these shapes on the default device."""
    p, s, rest = (factor.shape[1] for factor in jacobian)
    if device.on_cpu() and min(p, s) >= 4 and p * s >= 128:
        return Pairs(p, s, rest)
    return Panels(p, s, rest, count=max(1, min(4, p, p * s // 180)))


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Uses both of a dense layer's symmetries, for a quarter of the arithmetic.

    The entry for weights (i, k) and (j, l) is the sum over rows of (x_i x_j) (d_k d_l). So one
    product, of the pairs i <= j with the pairs k <= l, holds them all. The pairs have to be
    written out, which a CPU does within its cache and a GPU only through its main memory.
    """

    p: int
    s: int
    rest: int

    def row_width(self) -> int:
        return (self.p**2 + self.s**2) // 2 + min(self.p, self.rest) * self.s

    def parts(self, jacobian: Jacobian) -> list[Array]:
        x, d, rest = jacobian
        if self.p <= self.rest:  # Write out the narrower of the two products.
            cross = row_products(x, d).T @ rest
        else:
            cross = (x.T @ row_products(d, rest)).reshape(self.p * self.s, self.rest)
        return [_pairs(x) @ _pairs(d).T, cross, rest.T @ rest]

    def assemble(self, parts: list[Array]) -> Array:
        pairs, cross, corner = parts
        layer = pairs[:, _pair_index(self.s)][_pair_index(self.p)].transpose(0, 2, 1, 3)
        return jnp.block([[layer.reshape(len(cross), len(cross)), cross], [cross.T, corner]])


def _pairs(a: Array) -> Array:
    """The products of columns i <= j, as rows: each is then one pass over contiguous memory."""
    columns = lax.optimization_barrier(a.T)
    i, j = np.triu_indices(len(columns))
    return columns[i] * columns[j]


def _pair_index(size: int) -> Array:
    """Where `_pairs` puts the product of columns i and j, for every i and j."""
    i, j = jnp.indices((size, size), dtype=jnp.int32)
    low, high = jnp.minimum(i, j), jnp.maximum(i, j)
    return low * size - low * (low + 1) // 2 + high


@dataclasses.dataclass(frozen=True)
class Panels:
    """Writes out the chunk's J in `count` panels of columns, and multiplies each pair once."""

    p: int
    s: int
    rest: int
    count: int

    def row_width(self) -> int:
        return self.p * self.s + self.rest

    def parts(self, jacobian: Jacobian) -> list[Array]:
        x, d, rest = jacobian
        inputs = -(-self.row_width() // (max(self.s, 1) * self.count))
        *starts, last = range(0, inputs * self.count, inputs)
        panels = [row_products(x[:, start : start + inputs], d) for start in starts]
        panels.append(Jacobian(x[:, last:], d, rest).dense())
        return [a.T @ b for a, b in itertools.combinations_with_replacement(panels, 2)]

    def assemble(self, parts: list[Array]) -> Array:
        order = range(self.count)
        upper = dict(zip(itertools.combinations_with_replacement(order, 2), parts, strict=True))
        return jnp.block([[upper[a, b] if a <= b else upper[b, a].T for b in order] for a in order])
