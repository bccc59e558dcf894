"""J'J for a chunk of rows, with its symmetries left out and filled in after the last chunk.

The entry for a dense layer's weights (i, k) and (j, l) is the sum over rows of x_i x_j d_k d_l,
which swapping i with j, or k with l, leaves as it is. The methods here differ in how much of that
they use, and in how much they must write to memory for it. Several outputs add their d_k d_l.
"""

import abc
import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.linalg.jacobian import row_products, stacked
from jbrnn.runtime import device


class Factors(NamedTuple):
    """J = [inputs (x) sensitivities, rest] by row. Without a dense layer, p and s are 0."""

    inputs: Array  # (n, p)
    sensitivities: Array  # (n, q, s)
    rest: Array  # (n, q, m - p s)


@dataclasses.dataclass(frozen=True)
class Gram(abc.ABC):
    """A method for J'J, for a layer of p inputs and s neurons, and so many other columns."""

    p: int
    s: int
    rest: int

    def row_width(self) -> int:
        """Returns about how many numbers `parts` works with for each row and output."""
        return self.p * self.s + self.rest

    @abc.abstractmethod
    def parts(self, factors: Factors) -> list[Array]:
        """Returns the distinct parts of J'J. They add up over chunks."""

    def parts_by_output(self, factors: Factors) -> list[Array]:
        """Returns the parts of each output's own J'J, along a first axis."""

        def of_output(sensitivities: Array, rest: Array) -> list[Array]:
            return self.parts(Factors(factors.inputs, sensitivities[:, None], rest[:, None]))

        return jax.vmap(of_output, 1)(factors.sensitivities, factors.rest)

    @abc.abstractmethod
    def assemble(self, parts: list[Array]) -> Array:
        """Returns J'J whole."""


def choose(factors: Factors, by_output: bool) -> Gram:
    """Returns the fastest method for factors of these shapes on this device."""
    n, q, rest = factors.rest.shape
    p = factors.inputs.shape[1]
    s = factors.sensitivities.shape[2]
    shared = 1 if by_output else q  # How many outputs can share one product of pairs.
    if p >= 16 and shared >= (3 if device.on_cpu() else 6):
        return Pairs(p, s, rest)
    if device.on_cpu() and p >= 24 and s >= 6:
        return Pairs(p, s, rest)
    # Nine products in place of one pay only once there is enough work to hide their overhead.
    if min(p, s) >= 2 and p * s >= 256 and (device.on_cpu() or n >= 30_000):
        return Quarters(p, s, rest)
    return Plain(p, s, rest)


class Plain(Gram):
    """One product, with no symmetry used."""

    def parts(self, factors: Factors) -> list[Array]:
        x, d, rest = factors
        (dense,) = _split_k(jnp.concatenate([row_products(x, d), rest], axis=2))
        m = self.row_width()
        return [_product(dense, dense)[:m, :m]]

    def assemble(self, parts: list[Array]) -> Array:
        return parts[0]


class Quarters(Gram):
    """Both symmetries, by halves: 9 of 16 blocks, with nothing larger than J written out.

    Each half of the inputs with each half of the neurons makes one panel of J's columns. The
    first panel also takes the rest of J, and so fewer inputs.
    """

    _BLOCKS = tuple(
        pair for pair in itertools.combinations_with_replacement(range(4), 2) if pair != (1, 2)
    )

    def _halves(self) -> tuple[tuple[int, int], tuple[int, int]]:
        inputs = max(1, (self.p - self.rest // (self.s // 2) + 1) // 2)
        return (inputs, self.p - inputs), (self.s // 2, self.s - self.s // 2)

    def parts(self, factors: Factors) -> list[Array]:
        (inputs, _), (neurons, _) = self._halves()
        x, d, rest = factors
        panels = [
            row_products(a, b)
            for a in (x[:, :inputs], x[:, inputs:])
            for b in (d[..., :neurons], d[..., neurons:])
        ]
        panels[0] = jnp.concatenate([panels[0], rest], axis=2)
        slices = _split_k(*panels)
        widths = [panel.shape[2] for panel in panels]
        return [_product(slices[u], slices[v])[: widths[u], : widths[v]] for u, v in self._BLOCKS]

    def assemble(self, parts: list[Array]) -> Array:
        stored = dict(zip(self._BLOCKS, parts, strict=True))
        inputs, neurons = self._halves()
        shapes = list(itertools.product(inputs, neurons))
        sizes = [a * b for a, b in shapes]

        def block(u: int, v: int) -> Array:
            if u > v:
                return block(v, u).transpose(2, 3, 0, 1)
            if (u, v) == (1, 2):
                return block(0, 3).transpose(0, 3, 2, 1)
            return stored[u, v][: sizes[u], : sizes[v]].reshape(*shapes[u], *shapes[v])

        def cross(v: int) -> Array:
            return stored[0, v][sizes[0] :, : sizes[v]].reshape(self.rest, *shapes[v])

        halves = ((0, 1), (2, 3))
        grid: list = [[[[block(u, v) for v in b] for b in halves] for u in a] for a in halves]
        side = jnp.block([[cross(v) for v in half] for half in halves]).reshape(self.rest, -1)
        return _joined(jnp.block(grid), side.T, stored[0, 0][sizes[0] :, sizes[0] :])


class Pairs(Gram):
    """Both symmetries in full: one product of the pairs i <= j with the pairs k <= l.

    That is a quarter of the arithmetic. But the pairs have to be written out, which a CPU does
    within its cache and a GPU only through its main memory.
    """

    def row_width(self) -> int:
        return (self.p**2 + self.s**2) // 2 + self.rest * self.s

    def parts(self, factors: Factors) -> list[Array]:
        # Transposed, so that each product of two columns is one pass over contiguous memory.
        x, d, rest = lax.optimization_barrier(tuple(factor.T for factor in factors))
        cross = x @ (d[:, None] * rest[None]).sum(axis=2).reshape(self.s * self.rest, -1).T
        rest = rest.reshape(self.rest, -1)
        return [_pairs(x) @ _pairs(d).sum(axis=1).T, cross, rest @ rest.T]

    def assemble(self, parts: list[Array]) -> Array:
        pairs, cross, corner = parts
        layer = pairs[:, _pair_index(self.s)][_pair_index(self.p)].transpose(0, 2, 1, 3)
        return _joined(layer, cross.reshape(-1, self.rest), corner)


def _joined(layer: Array, cross: Array, corner: Array) -> Array:
    return jnp.block([[layer.reshape(len(cross), len(cross)), cross], [cross.T, corner]])


def _pairs(a: Array) -> Array:
    """Returns the products of rows i <= j."""
    i, j = np.triu_indices(len(a))
    return a[i] * a[j]


def _pair_index(size: int) -> Array:
    """Returns where `_pairs` puts the product of rows i and j, for every i and j."""
    i, j = jnp.indices((size, size), dtype=jnp.int32)
    low = jnp.minimum(i, j)
    high = jnp.maximum(i, j)
    return low * size - low * (low + 1) // 2 + high


def _split_k(*panels: Array) -> list[Array]:
    """Cuts the rows into slices (split-K). A long, narrow product has too few tiles to fill a GPU.

    44 slices of 3 x 3 tiles fill an H100's 132 processors evenly; 22 took twice the time. Zeros
    round every side up to what the GPU loads at once, which is a tenth faster.
    """
    panels = tuple(map(stacked, panels))
    n = len(panels[0])
    if device.on_cpu() or n < 10_000:
        return [a[None] for a in panels]
    padded = (jnp.pad(a, ((0, -n % (44 * 16)), (0, -a.shape[1] % 32))) for a in panels)
    return [a.reshape(44, -1, a.shape[1]) for a in padded]


def _product(a: Array, b: Array) -> Array:
    return jnp.einsum("lni,lnj->lij", a, b).sum(axis=0)
