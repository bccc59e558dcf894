"""R's vector of weights, theta. It has each neuron's output weight, bias and input weights.

A sum of two networks has all of the first network's, and then the second's.
"""

import jax.numpy as jnp
from jax import Array

from jbrnn.networks.additive import Additive, Parts
from jbrnn.networks.dense import Dense, Layers
from jbrnn.runtime import compiling


def size(network: Dense | Additive, inputs: int) -> int:
    """Returns the length of theta, for a network on that many inputs."""
    if isinstance(network, Additive):
        return sum(size(part.network, len(part.columns)) for part in network.parts)
    return network.neurons[0] * (inputs + 2)


@compiling.program()
def flattened(params: Layers | Parts) -> Array:
    """Returns a network's parameters as theta."""
    if isinstance(params, Parts):
        return jnp.concatenate([flattened(layers) for layers in params.groups.values()])
    input_weights, output_weights = params.weights
    return jnp.column_stack([output_weights, params.biases[0], input_weights.T]).ravel()


def as_params(theta: Array, network: Dense | Additive) -> Layers | Parts:
    """Returns theta as a network's parameters."""
    if isinstance(network, Dense):
        return _layers(theta, network)
    first, second = network.parts
    of_first, of_second = jnp.split(theta, [size(first.network, len(first.columns))])
    groups = {
        first.name: _layers(of_first, first.network),
        second.name: _layers(of_second, second.network),
    }
    return Parts(groups, None)


def _layers(theta: Array, network: Dense) -> Layers:
    by_neuron = theta.reshape(network.neurons[0], -1)
    output_weights = by_neuron[:, :1]
    biases = by_neuron[:, 1]
    input_weights = by_neuron[:, 2:].T
    return Layers(weights=(input_weights, output_weights), biases=(biases,))
