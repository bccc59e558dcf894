"""Dense layers, with their Jacobian written out."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core.trees import PyTree
from jbrnn.linalg.jacobian import Block, Jacobian, identities, row_products
from jbrnn.networks.network import Label
from jbrnn.networks.starts import nguyen_widrow

Activation: TypeAlias = str | Callable[[Array], Array]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "softplus": jax.nn.softplus,
    "elu": jax.nn.elu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "sin": jnp.sin,
}


class Layers(NamedTuple):
    """A dense network's parameters, in scaled units. Layer l is `a @ weights[l] + biases[l]`.

    With one hidden layer the shapes are (p, s) and (s, q) for the weights, and (s,) and (q,) for
    the biases. A network without an output bias, such as R's, has one bias fewer.
    """

    weights: tuple[PyTree, ...]
    biases: tuple[PyTree, ...]


@dataclasses.dataclass(frozen=True)
class Dense:
    """The built-in network. With no hidden layer it is linear."""

    neurons: tuple[int, ...]
    outputs: int = 1
    activation: Activation = "tanh"
    output_bias: bool = True

    def __str__(self) -> str:
        if not self.neurons:
            return "a linear model"
        name = getattr(self.activation, "__name__", self.activation)
        sizes = " then ".join(map(str, self.neurons))
        return f"{sizes} {name} neuron{'s' * (self.neurons != (1,))}"

    def size(self, inputs: int) -> int:
        """Returns how many parameters it has."""
        layers = itertools.pairwise((inputs, *self.neurons, self.outputs))
        return sum((a + 1) * b for a, b in layers) - self.outputs * (not self.output_bias)

    def init(self, key: Array, varying: Array, order: Array | None = None) -> Layers:
        """Returns Nguyen and Widrow's start. The default `order` is a layer's count of inputs."""
        weights = []
        biases = []
        for size in self.neurons or (self.outputs,):
            of_layer = jnp.sum(varying) if order is None else order
            layer, bias, outgoing = nguyen_widrow(key, varying, size, of_layer)
            weights.append(layer)
            biases.append(bias)
            key = jax.random.fold_in(key, size)
            varying = jnp.ones_like(bias)
        zeros = (jnp.zeros(self.outputs, varying.dtype),) * self.output_bias
        if not self.neurons:
            return Layers(tuple(weights), zeros)
        last = outgoing[:, None]
        if self.outputs > 1:
            last = jax.random.uniform(key, (len(last), self.outputs), last.dtype, -0.5, 0.5)
        start = Layers((*weights, last), (*biases, *zeros))
        if self.activation == "sigmoid":
            return _for_sigmoids(start)
        return start

    def apply(self, params: Layers, x: Array) -> Array:
        return self._forward(params, x)[0]

    def linearize(self, params: Layers, x: Array) -> tuple[Array, Jacobian]:
        """Backpropagation gives the outputs' sensitivities to each layer's sums."""
        outputs, inputs, derivatives = self._forward(params, x)
        sensitivities = [identities(x, self.outputs)]
        for weights, derivative in zip(params.weights[:0:-1], derivatives[::-1], strict=True):
            passed = weights.T[None] if len(sensitivities) == 1 else sensitivities[0] @ weights.T
            sensitivities.insert(0, passed * derivative[:, None])
        blocks = [
            Block(inputs=of_layer, sensitivities=sensitivities[i], is_first=i == 0)
            for i, of_layer in enumerate(inputs)
        ]
        explicit = sensitivities[: len(params.biases)]
        if self.neurons:  # The output layer is too small to gain from its factors.
            explicit.insert(0, row_products(inputs[-1], blocks.pop().sensitivities))
        if explicit:
            blocks.append(Block(sensitivities=jnp.concatenate(explicit, axis=2)))
        return outputs, Jacobian(tuple(blocks))

    def labels(self, params: Layers, inputs: int | None) -> Layers:
        names = [f"layer{i + 1}" for i in range(max(len(self.neurons), 1))]
        first = Label(names[0], None if inputs is None else 0)
        other = Label("other")
        weights = (first, *map(Label, names[1:]), other)
        return Layers(weights[: len(params.weights)], (other,) * len(params.biases))

    def occam(self, params: Layers, effective: Layers) -> Layers:
        """Holds the scale of each layer's weights w against that of an earlier layer's, B.

        Growing w by a factor k while B shrinks by k leaves a nearly linear network as it was and
        lowers F, but raises log|H| / 2 by (gamma_B - gamma_w) log k. Steps on F alone slide that
        way for ever. This precision on w has the same gradient, and so gives the slide an end.
        """
        gammas = [jnp.sum(a) for a in effective.weights]
        earlier = itertools.accumulate(gammas, jnp.maximum)

        def precision(w: Array, gamma: Array, most: Array) -> Array:
            size = jnp.maximum(jnp.sum(w**2), jnp.finfo(w.dtype).eps)
            return jnp.zeros_like(w) + (most - gamma) / size

        zeros = jax.tree.map(jnp.zeros_like, params)
        precisions = tuple(map(precision, params.weights, gammas, earlier))
        return zeros._replace(weights=(zeros.weights[0], *precisions[1:]))

    def _forward(self, params: Layers, x: Array) -> tuple[Array, list[Array], list[Array]]:
        """Returns the outputs, each layer's inputs, and each hidden layer's derivatives."""
        activation = self.activation
        if isinstance(activation, str):
            activation = ACTIVATIONS[activation]
        inputs = [x]
        derivatives = []
        for weights, biases in zip(params.weights[:-1], params.biases, strict=False):
            sums = inputs[-1] @ weights + biases[None]
            hidden, derivative = jax.jvp(activation, (sums,), (jnp.ones_like(sums),))
            inputs.append(hidden)
            derivatives.append(derivative)
        outputs = inputs[-1] @ params.weights[-1]
        if self.output_bias:
            outputs += params.biases[-1][None]
        return outputs, inputs, derivatives


def _for_sigmoids(tanh: Layers) -> Layers:
    """Returns the same function, by tanh(z) = 2 sigmoid(2 z) - 1. Deep ones else start too flat."""
    weights = [tanh.weights[0], *(2 * w for w in tanh.weights[1:])]
    later = zip(tanh.weights[1:], tanh.biases[1:], strict=False)
    biases = [tanh.biases[0], *(b - w.sum(axis=0) for w, b in later)]
    for hidden in range(len(weights) - 1):
        weights[hidden] = 2 * weights[hidden]
        biases[hidden] = 2 * biases[hidden]
    return Layers(tuple(weights), tuple(biases))
