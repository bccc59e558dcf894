"""The mean function of a model without a network."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.linalg.jacobian import Jacobian, identities
from jbrnn.networks.dense import Layers
from jbrnn.networks.network import Label

CONSTANT = "constant"  # The name of its group in the prior.


@dataclasses.dataclass(frozen=True)
class Intercept:
    """A constant for each output, whose prior is flat.

    Attributes:
        is_learned: Otherwise the outputs do not depend on it, and the fit's offset is final.
    """

    outputs: int = 1
    is_learned: bool = True

    def __str__(self) -> str:
        return "a constant"

    def init(self, key: Array, varying: Array) -> Layers:
        return Layers((), (jnp.zeros_like(varying, shape=self.outputs),))

    def apply(self, params: Layers, x: Array) -> Array:
        (bias,) = params.biases
        return jnp.zeros_like(x, shape=(len(x), 1)) + float(self.is_learned) * bias[None]

    def linearize(self, params: Layers, x: Array) -> tuple[Array, Jacobian]:
        columns = float(self.is_learned) * identities(x, self.outputs)
        return self.apply(params, x), Jacobian.of(columns)

    def labels(self, params: Layers, inputs: int | None) -> Layers:
        return Layers((), (Label(CONSTANT),))

    def occam(self, params: Layers, effective: Layers) -> Layers:
        return jax.tree.map(jnp.zeros_like, params)


@dataclasses.dataclass(frozen=True)
class Zero(Intercept):
    """The mean function of `intercept=False`, which is 0 in y's own units."""

    is_learned: bool = False

    def __str__(self) -> str:
        return "no intercept"
