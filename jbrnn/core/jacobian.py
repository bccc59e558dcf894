"""The Jacobian of a network's outputs, with each dense layer's part left as two factors."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import device
from jbrnn.core.trees import pytree, static


def row_products(inputs: Array, slopes: Array) -> Array:
    """Each row's and output's Kronecker product: (n, p) and (n, q, s) give (n, q, p s)."""
    products = inputs[:, None, :, None] * slopes[:, :, None, :]
    return products.reshape(*slopes.shape[:2], inputs.shape[1] * slopes.shape[2])


def stacked(a: Array) -> Array:
    """(n, q, k) as (n q, k): one row for each output of each row."""
    return a.reshape(a.shape[0] * a.shape[1], a.shape[2])


def inner(a: Array, b: Array) -> Array:
    """Each row's products between its outputs: two (n, q, k) give (n, q, q)."""
    return jnp.sum(a[:, :, None] * b[:, None], axis=-1)


@pytree
class Block:
    """Some columns of J, for n rows and q outputs.

    The derivative with respect to a dense layer's weight (i, k) is the layer's input i times the
    output's slope at neuron k, so those n q p s numbers are held as n (p + q s). Columns of no
    known structure have no `inputs`, and are their own `slopes`.
    """

    slopes: Array  # (n, q, s)
    inputs: Array | None = None  # (n, p)
    first: bool = static(default=False)  # The inputs are the data's, whatever the weights are.

    @property
    def size(self) -> int:
        return self.slopes.shape[2] * (1 if self.inputs is None else self.inputs.shape[1])

    def dense(self) -> Array:
        return self.slopes if self.inputs is None else row_products(self.inputs, self.slopes)

    def times(self, vector: Array) -> Array:
        if self.inputs is None:
            return (stacked(self.slopes) @ vector).reshape(self.slopes.shape[:2])
        moved = self.inputs @ vector.reshape(self.inputs.shape[1], -1)
        return jnp.sum(moved[:, None] * self.slopes, axis=2)

    def transpose_times(self, values: Array) -> Array:
        if self.inputs is None:
            return values.ravel() @ stacked(self.slopes)
        # The barriers keep XLA from transposing the large operand in place of the small one.
        pooled = lax.optimization_barrier(jnp.sum(self.slopes * values[:, :, None], axis=1).T)
        return lax.optimization_barrier(pooled @ self.inputs).T.ravel()

    def over(self, precision: Array) -> "Block":
        """Divides the columns by a precision, which in a layer may depend only on the input."""
        if self.inputs is None:
            return Block(slopes=self.slopes / precision[None, None])
        by_input = precision[:: self.slopes.shape[2]]
        return dataclasses.replace(self, inputs=self.inputs / by_input[None])

    def kernel(self, other: "Block", input_gram: Array | None = None) -> Array:
        """This block times the other's transpose. For a layer that is (X X') * (D D')."""
        kernel = stacked(self.slopes) @ stacked(other.slopes).T
        if self.inputs is None or other.inputs is None:
            return kernel
        gram = self.inputs @ other.inputs.T if input_gram is None else input_gram
        q = self.slopes.shape[1]
        return gram.repeat(q, axis=0).repeat(q, axis=1) * kernel

    def kernel_by_row(self, other: "Block") -> Array:
        """The (q, q) blocks on the diagonal of `kernel`."""
        kernel = inner(self.slopes, other.slopes)
        if self.inputs is None or other.inputs is None:
            return kernel
        return jnp.sum(self.inputs * other.inputs, axis=1)[:, None, None] * kernel


class Jacobian(NamedTuple):
    """J, of shape (n, q, m), as blocks of columns in the order of the flat parameters."""

    blocks: tuple[Block, ...]

    @property
    def shape(self) -> tuple[int, int, int]:
        n, q, _ = self.blocks[0].slopes.shape
        return n, q, sum(block.size for block in self.blocks)

    def split(self, vector: Array) -> list[tuple[Block, Array]]:
        """Each block with its share of a vector of m numbers."""
        ends = list(itertools.accumulate(block.size for block in self.blocks))
        return list(zip(self.blocks, jnp.split(vector, ends[:-1]), strict=True))

    def mix(self, function: Callable[[Array], Array]) -> "Jacobian":
        """Applies a linear map of each row's outputs, given as a function of (n, q, k) arrays."""
        return Jacobian(
            tuple(
                dataclasses.replace(block, slopes=function(block.slopes)) for block in self.blocks
            )
        )

    def times(self, vector: Array) -> Array:
        """J vector, (n, q)."""
        first, *others = (block.times(part) for block, part in self.split(vector))
        return sum(others, first)

    def transpose_times(self, values: Array) -> Array:
        """J' values, (m,)."""
        return jnp.concatenate([block.transpose_times(values) for block in self.blocks])

    def dense(self) -> Array:
        return jnp.concatenate([block.dense() for block in self.blocks], axis=2)

    def column_squares(self) -> Array:
        """The diagonal of J'J."""
        squared = jax.tree.map(jnp.square, self)
        return squared.transpose_times(jnp.ones_like(self.blocks[0].slopes[:, :, 0]))

    def unfactored(self) -> "Jacobian":
        """J as one block of no structure, whose columns can each take any precision."""
        size = math.prod(self.shape) * self.blocks[0].slopes.dtype.itemsize
        remedy = "Use fewer neurons, or one damping and one alpha for each layer."
        device.require_memory(2 * size, f"A whole Jacobian of shape {self.shape}", remedy)
        return Jacobian((Block(slopes=self.dense()),))
