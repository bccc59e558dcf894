"""One hidden layer of tanh neurons, with its Jacobian written out."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core.jacobian import Jacobian
from jbrnn.core.trees import PyTree


class Layers(NamedTuple):
    """f(x) = tanh(x @ weights[0] + biases[0]) @ weights[1] + biases[1], in scaled units.

    The shapes are (p, s) and (s, 1) for the weights, and (s,) and (1,) for the biases. R's
    network has no output bias, and so only `biases[0]`.
    """

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]


@dataclasses.dataclass(frozen=True)
class Dense:
    """The built-in network."""

    neurons: int
    output_bias: bool = True

    @classmethod
    def of(cls, params: Layers) -> "Dense":
        """The network that these parameters belong to."""
        if not isinstance(params, Layers):
            raise ValueError("params are not the built-in network's. Pass their network as well.")
        return cls(len(params.biases[0]), output_bias=len(params.biases) > 1)

    def __str__(self) -> str:
        return f"{self.neurons} tanh neuron{'s' * (self.neurons > 1)}"

    def init(self, key: Array, varying: Array) -> Layers:
        return nguyen_widrow(self, key, varying, root=jnp.sum(varying))

    def apply(self, params: Layers, x: Array) -> Array:
        return self._forward(params, x)[0]

    def linearize(self, params: Layers, x: Array) -> tuple[Array, Jacobian]:
        outputs, hidden = self._forward(params, x)
        slopes = params.weights[1].T * (1 - hidden**2)
        ones = jnp.ones_like(x, shape=(len(x), int(self.output_bias)))
        return outputs, Jacobian(x, slopes, jnp.concatenate([hidden, slopes, ones], axis=1))

    def layers(self, params: Layers) -> PyTree:
        return ("layer1", "other"), ("other",) * len(params.biases)

    def occam(self, params: Layers, effective: Layers) -> Layers:
        """Holds the scale of the output weights w against that of the input weights B.

        Growing w by a factor k while B shrinks by k leaves a nearly linear network as it was and
        lowers F, but raises log|H| / 2 by (gamma_B - gamma_w) log k. Steps on F alone slide that
        way for ever. This precision on w has the same slope, and so gives the slide an end.
        """
        gamma_b, gamma_w = map(jnp.sum, effective.weights)
        w = params.weights[1]
        size = jnp.maximum(jnp.sum(w**2), jnp.finfo(w.dtype).eps)
        pull = jnp.zeros_like(w) + jnp.maximum(gamma_b - gamma_w, 0) / size
        zeros = jax.tree.map(jnp.zeros_like, params)
        return zeros._replace(weights=(zeros.weights[0], pull))

    def _forward(self, params: Layers, x: Array) -> tuple[Array, Array]:
        hidden = jnp.tanh(x @ params.weights[0] + params.biases[0][None])
        outputs = hidden @ params.weights[1][:, 0]
        return (outputs + params.biases[1] if self.output_bias else outputs), hidden


def nguyen_widrow(network: Dense, key: Array, varying: Array, root: Array | int) -> Layers:
    """Starting weights that spread the neurons' steep regions over the inputs.

    Each neuron's weights get the length 0.7 s^(1 / root), and the biases are spaced evenly
    within that length. A constant input gets weight 0 and uses up no random numbers, so the
    start is the one that the other inputs would get without it.
    """
    s, dtype = network.neurons, varying.dtype
    draws = jax.random.uniform(key, (2 + len(varying), s), dtype, -0.5, 0.5)
    rank = jnp.cumsum(varying.astype(jnp.int32))
    directions = draws[1 + rank] * varying[:, None]
    single = rank[-1] <= 1
    length = 0.7 * s ** jnp.where(single, 1, 1 / jnp.maximum(root, 1)).astype(dtype)
    norms = jnp.maximum(jnp.linalg.norm(directions, axis=0), jnp.finfo(dtype).eps)
    weights = length * jnp.where(single, varying[:, None], directions / norms[None])
    spaced = jnp.linspace(-1, 1, s, dtype=dtype) * jnp.sign(draws[2])
    biases = length * jnp.where(single, 2 * draws[1], spaced)
    return Layers(
        (weights, draws[0, :, None]), (biases, jnp.zeros(1, dtype))[: 1 + network.output_bias]
    )


def default_neurons(rows: int, inputs: int) -> int:
    """The power of two nearest to sqrt(rows / inputs), from 4 to 32.

    Spare neurons cost time but little accuracy, so on large tables the number is halved until
    the product J'J takes no more than 3e10 multiplications.
    """
    neurons = 2 ** min(max(round(math.log2(rows / inputs) / 2), 2), 5)
    while neurons > 4 and rows * (neurons * (inputs + 2)) ** 2 > 3e10:
        neurons //= 2
    return neurons
