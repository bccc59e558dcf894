import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jbrnn.networks.dense import Dense, default_neurons
from jbrnn.networks.network import General
from tests.cases import X, as_general


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("output_bias", [False, True])
def test_the_jacobian_is_jacfwds(output_bias, hidden):
    dense, x = Dense(5, output_bias), jnp.asarray(X[:7])
    network = General(as_general(dense)) if hidden else dense
    params = jax.tree.map(lambda a: a + 0.1, dense.init(jax.random.key(0), jnp.ones(3)))
    theta, unravel = ravel_pytree(params)
    expected = jax.jacfwd(lambda theta: dense.apply(unravel(theta), x))(theta)
    jacobian = network.linearize(params, x)[1]
    np.testing.assert_allclose(jacobian.dense(), expected, atol=1e-14)
    np.testing.assert_allclose(jacobian.times(theta), expected @ theta)
    np.testing.assert_allclose(jacobian.transpose_times(x[:, 0]), x[:, 0] @ expected)


def test_the_start_is_nguyen_and_widrows():
    (inputs, outputs), (biases, _) = Dense(8).init(jax.random.key(0), jnp.ones(3))
    length = 0.7 * 8 ** (1 / 3)
    np.testing.assert_allclose(np.linalg.norm(inputs, axis=0), length)
    np.testing.assert_allclose(biases, np.linspace(-length, length, 8) * np.sign(inputs[0]))
    assert abs(outputs).max() < 0.5

    (inputs, _), (biases, _) = Dense(8).init(jax.random.key(0), jnp.ones(1))
    np.testing.assert_allclose(inputs, 0.7 * 8)
    assert 1 < abs(biases).max() < 0.7 * 8


@pytest.mark.parametrize(
    ("rows", "inputs", "neurons"),
    [(2, 50_000, 4), (640, 10, 8), (7000, 8, 32), (10**6, 10, 8), (463_715, 90, 4)],
)
def test_the_default_size_follows_the_shapes(rows, inputs, neurons):
    assert default_neurons(rows, inputs) == neurons
