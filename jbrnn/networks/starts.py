"""Where a dense network starts: its size and its weights."""

import math

import jax
import jax.numpy as jnp
from jax import Array


def nguyen_widrow(
    key: Array, varying: Array, neurons: int, order: Array | int
) -> tuple[Array, Array, Array]:
    """Returns a layer's weights and biases, which spread the neurons' steep regions evenly.

    Each neuron's weights get the length 0.7 s^(1 / order), and the biases are spaced evenly
    within that length. A constant input gets weight 0 and uses up no random numbers, so the
    start is the one that the other inputs would get without it. The third result is an output
    weight for each neuron.
    """
    s = neurons
    dtype = varying.dtype
    draws = jax.random.uniform(key, (2 + len(varying), s), dtype, -0.5, 0.5)
    rank = jnp.cumsum(varying.astype(jnp.int32))
    directions = draws[1 + rank] * varying[:, None]
    single = rank[-1] <= 1
    length = 0.7 * s ** jnp.where(single, 1, 1 / jnp.maximum(order, 1)).astype(dtype)
    norms = jnp.maximum(jnp.linalg.norm(directions, axis=0), jnp.finfo(dtype).eps)
    weights = length * jnp.where(single, varying[:, None], directions / norms[None])
    spaced = jnp.linspace(-1, 1, s, dtype=dtype) * jnp.sign(draws[2])
    return weights, length * jnp.where(single, 2 * draws[1], spaced), draws[0]


def default_neurons(rows: int, inputs: int) -> int:
    """Returns the power of two nearest to sqrt(rows / inputs), from 4 to 32.

    Spare neurons cost time but little accuracy, so on large tables the number is halved until
    the product J'J takes no more than 3e10 multiplications.
    """
    neurons = 2 ** min(max(round(math.log2(rows / inputs) / 2), 2), 5)
    while neurons > 4 and rows * (neurons * (inputs + 2)) ** 2 > 3e10:
        neurons //= 2
    return neurons
