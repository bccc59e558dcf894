"""The Jacobian J of a network's outputs in its weights, (n, q, m).

The derivative in a dense layer's weight (i, k) is the layer's input i times the output's
sensitivity to neuron k. So that layer's n q p s numbers are held as two factors of n (p + q s).

    n, q, m   The numbers of rows, outputs and weights.
    p, s      The numbers of a layer's inputs and neurons.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core.trees import pytree, static
from jbrnn.runtime import device


def row_products(inputs: Array, sensitivities: Array) -> Array:
    """Returns each row's and output's Kronecker product: (n, p) and (n, q, s) give (n, q, p s)."""
    n, q, s = sensitivities.shape
    products = inputs[:, None, :, None] * sensitivities[:, :, None, :]
    return products.reshape(n, q, inputs.shape[1] * s)


def stacked(values: Array) -> Array:
    """Returns (n, q, k) as (n q, k), with one row for each output of each row."""
    n, q, k = values.shape
    return values.reshape(n * q, k)


def inner(left: Array, right: Array) -> Array:
    """Returns each row's products between its outputs, so that two (n, q, k) give (n, q, q)."""
    return jnp.sum(left[:, :, None] * right[:, None], axis=-1)


def identities(like: Array, outputs: int) -> Array:
    """Returns the outputs' Jacobian in their own biases, (n, q, q), for an array with n rows."""
    zeros = jnp.zeros_like(like, shape=(len(like), 1, 1))
    return zeros + jnp.eye(outputs, dtype=like.dtype)[None]


@pytree
class Block:
    """Some neighbouring columns of J.

    Attributes:
        sensitivities: A layer's, (n, q, s). Without `inputs`, these are the columns themselves.
        inputs: The layer's, (n, p).
        is_first: Whether the inputs are the data's, whatever the weights are.
    """

    sensitivities: Array
    inputs: Array | None = None
    is_first: bool = static(default=False)

    @property
    def size(self) -> int:
        """The number of columns."""
        if self.inputs is None:
            return self.sensitivities.shape[2]
        return self.inputs.shape[1] * self.sensitivities.shape[2]

    def dense(self) -> Array:
        """Returns the columns, (n, q, size)."""
        if self.inputs is None:
            return self.sensitivities
        return row_products(self.inputs, self.sensitivities)

    def times(self, vector: Array) -> Array:
        """Returns the columns times a vector, (n, q)."""
        if self.inputs is None:
            return (stacked(self.sensitivities) @ vector).reshape(self.sensitivities.shape[:2])
        by_neuron = self.inputs @ vector.reshape(self.inputs.shape[1], -1)
        return jnp.sum(by_neuron[:, None] * self.sensitivities, axis=2)

    def transpose_times(self, values: Array) -> Array:
        """Returns the columns' products with values (n, q), as (size,)."""
        if self.inputs is None:
            return values.ravel() @ stacked(self.sensitivities)
        by_neuron = jnp.sum(self.sensitivities * values[:, :, None], axis=1)
        # The barriers keep XLA from transposing the large operand in place of the small one.
        by_neuron = lax.optimization_barrier(by_neuron.T)
        return lax.optimization_barrier(by_neuron @ self.inputs).T.ravel()

    def divided_by(self, precision: Array) -> "Block":
        """Divides the columns by a precision, which in a layer may depend only on the input."""
        if self.inputs is None:
            return Block(sensitivities=self.sensitivities / precision[None, None])
        by_input = precision[:: self.sensitivities.shape[2]]
        return dataclasses.replace(self, inputs=self.inputs / by_input[None])

    def kernel(self, other: "Block", input_gram: Array | None = None) -> Array:
        """Returns this block times the other's transpose. For a layer that is (X X') * (D D')."""
        kernel = stacked(self.sensitivities) @ stacked(other.sensitivities).T
        if self.inputs is None or other.inputs is None:
            return kernel
        if input_gram is None:
            input_gram = self.inputs @ other.inputs.T
        q = self.sensitivities.shape[1]
        return input_gram.repeat(q, axis=0).repeat(q, axis=1) * kernel

    def kernel_by_row(self, other: "Block") -> Array:
        """Returns the blocks on the diagonal of `kernel`, (n, q, q)."""
        kernel = inner(self.sensitivities, other.sensitivities)
        if self.inputs is None or other.inputs is None:
            return kernel
        return jnp.sum(self.inputs * other.inputs, axis=1)[:, None, None] * kernel


class Jacobian(NamedTuple):
    """J as blocks of columns, in the order of the flat weights."""

    blocks: tuple[Block, ...]

    @classmethod
    def of(cls, columns: Array) -> "Jacobian":
        """Returns J for columns of no known structure, (n, q, m)."""
        chex.assert_rank(columns, 3)
        return cls((Block(sensitivities=columns),))

    @property
    def shape(self) -> tuple[int, int, int]:
        n, q, _ = self.blocks[0].sensitivities.shape
        return n, q, sum(block.size for block in self.blocks)

    def split(self, vector: Array) -> list[tuple[Block, Array]]:
        """Returns each block with its part of a vector of m numbers."""
        ends = list(itertools.accumulate(block.size for block in self.blocks))
        return list(zip(self.blocks, jnp.split(vector, ends[:-1]), strict=True))

    def mix(self, linear_map: Callable[[Array], Array]) -> "Jacobian":
        """Applies a linear map of each row's outputs, given as a function of (n, q, k) arrays."""
        blocks = (
            dataclasses.replace(block, sensitivities=linear_map(block.sensitivities))
            for block in self.blocks
        )
        return Jacobian(tuple(blocks))

    def times(self, vector: Array) -> Array:
        """Returns J vector, (n, q)."""
        first, *others = (block.times(part) for block, part in self.split(vector))
        return sum(others, first)

    def transpose_times(self, values: Array) -> Array:
        """Returns J' values, (m,)."""
        return jnp.concatenate([block.transpose_times(values) for block in self.blocks])

    def dense(self) -> Array:
        """Returns J whole, (n, q, m)."""
        return jnp.concatenate([block.dense() for block in self.blocks], axis=2)

    def column_squares(self) -> Array:
        """Returns the diagonal of J'J."""
        squared = jax.tree.map(jnp.square, self)
        return squared.transpose_times(jnp.ones_like(self.blocks[0].sensitivities[:, :, 0]))

    def unfactored(self) -> "Jacobian":
        """Returns J as one block of no structure, whose columns can each take any precision."""
        size = math.prod(self.shape) * self.blocks[0].sensitivities.dtype.itemsize
        remedy = "Use fewer neurons, or one damping and one alpha for each layer."
        device.require_memory(2 * size, f"A whole Jacobian of shape {self.shape}", remedy)
        return Jacobian.of(self.dense())
