"""What stands in a network's place in a model of kernel terms alone."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core.jacobian import Block, Jacobian
from jbrnn.networks.dense import Layers
from jbrnn.networks.network import Label

CONSTANT = "constant"


@dataclasses.dataclass(frozen=True)
class Constant:
    """A bias for each output, and no weights."""

    outputs: int = 1

    def __str__(self) -> str:
        return "a constant"

    def init(self, key: Array, varying: Array) -> Layers:
        return Layers((), (jnp.zeros_like(varying, shape=self.outputs),))

    def apply(self, params: Layers, x: Array) -> Array:
        return jnp.zeros_like(x, shape=(len(x), 1)) + params.biases[0][None]

    def linearize(self, params: Layers, x: Array) -> tuple[Array, Jacobian]:
        unit = jnp.zeros_like(x, shape=(len(x), 1, 1)) + jnp.eye(self.outputs, dtype=x.dtype)[None]
        return self.apply(params, x), Jacobian((Block(slopes=unit),))

    def labels(self, params: Layers, inputs: int | None) -> Layers:
        return Layers((), (Label(CONSTANT),))

    def occam(self, params: Layers, effective: Layers) -> Layers:
        return jax.tree.map(jnp.zeros_like, params)
