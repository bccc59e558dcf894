import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jbrnn.networks.additive import Additive, Part
from jbrnn.networks.dense import ACTIVATIONS, Dense
from jbrnn.networks.network import General
from jbrnn.networks.starts import default_neurons
from tests.cases import X, as_general

NETWORKS = [
    Dense((5,)),
    Dense((5,), output_bias=False),
    Dense((), 2),
    Dense((4, 2, 3), 2, lambda z: z * jnp.tanh(z)),
    *(Dense((3, 4), 2, name) for name in ACTIVATIONS),
    Additive(
        (
            Part("a", (2, 0), Dense((3, 2), 2, output_bias=False)),
            Part("b", (1, 2), Dense((), 2, output_bias=False)),
        )
    ),
    General(as_general(Dense((3, 2), 2)), 2),
]


@pytest.mark.parametrize("network", NETWORKS, ids=str)
def test_the_jacobian_is_jacfwds(network):
    @jax.jit
    def pairs(x):
        params = jax.tree.map(lambda a: a + 0.1, network.init(jax.random.key(0), jnp.ones(3)))
        (theta, unravel), values = ravel_pytree(params), x[:, : network.outputs]
        expected = jax.jacfwd(lambda theta: network.apply(unravel(theta), x))(theta)
        outputs, jacobian = network.linearize(params, x)
        return [
            (outputs, network.apply(params, x)),
            (jacobian.dense(), expected),
            (jacobian.times(theta), expected @ theta),
            (jacobian.transpose_times(values), jnp.tensordot(values, expected)),
        ]

    for pair in pairs(X[:7]):
        np.testing.assert_allclose(*pair, atol=1e-14)


def test_the_start_is_nguyen_and_widrows():
    (inputs, outputs), (biases, _) = Dense((8,)).init(jax.random.key(0), jnp.ones(3))
    length = 0.7 * 8 ** (1 / 3)
    np.testing.assert_allclose(np.linalg.norm(inputs, axis=0), length)
    np.testing.assert_allclose(biases, np.linspace(-length, length, 8) * np.sign(inputs[0]))
    assert abs(outputs).max() < 0.5

    (inputs, _), (biases, _) = Dense((8,)).init(jax.random.key(0), jnp.ones(1))
    np.testing.assert_allclose(inputs, 0.7 * 8)
    assert 1 < abs(biases).max() < 0.7 * 8


@pytest.mark.parametrize(
    ("rows", "inputs", "neurons"),
    [(2, 50_000, 4), (640, 10, 8), (7000, 8, 32), (10**6, 10, 8), (463_715, 90, 4)],
)
def test_the_default_size_follows_the_shapes(rows, inputs, neurons):
    assert default_neurons(rows, inputs) == neurons


def test_sigmoids_start_as_the_same_function_as_tanh():
    networks = (Dense((4, 3), 2, name) for name in ("tanh", "sigmoid"))
    np.testing.assert_allclose(
        *(n.apply(n.init(jax.random.key(0), jnp.ones(3)), X) for n in networks)
    )
