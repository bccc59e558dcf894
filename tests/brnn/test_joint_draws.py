"""`draw` has the posterior's covariance between rows, whatever the kernel is."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbrnn
from jbrnn import kernels

KEY = jax.random.key(0)
X = np.linspace(-1, 1, 24)[:, None]
Y = np.sin(3 * X[:, 0]) + np.random.default_rng(0).normal(0, 0.1, 24)
NEW = np.array([[0.0], [0.05], [2.5], [2.5], [2.6], [3.0], [4.0]])


class Bell(kernels.Kernel):
    def evaluate(self, a, b):
        return jnp.exp(-2 * jnp.sum((a - b) ** 2))


def bell(a, b):
    return np.exp(-2 * (a - b.T) ** 2)


@functools.cache
def held():
    kernel = 1.5 * Bell() + 0.1 * Bell() * kernels.Gaussian(0.5, hold="length")
    settings = {"beta": 50.0, "standardize": False, "options": jbrnn.Options(hold=True)}
    return jbrnn.fit(KEY, X, Y, kernel=kernel, **settings)


def test_a_users_kernel_gives_the_covariance_of_ordinary_kriging():
    def prior(a, b):
        return 1.5 * bell(a, b) + 0.1 * bell(a, b) ** 2

    bordered = np.block([[prior(X, X) + 0.01 * np.eye(24), np.ones((24, 1))], [np.ones(24), 0]])
    crosses = np.c_[prior(NEW, X), np.ones(len(NEW))]
    mean = crosses @ np.linalg.solve(bordered, np.r_[Y, 0])
    covariance = prior(NEW, NEW) - crosses @ np.linalg.solve(bordered, crosses.T)
    stds = covariance.diagonal() ** 0.5
    drawn = np.array(jbrnn.draw(KEY, held(), NEW, count=8000))
    assert abs((drawn.mean(axis=0) - mean) / stds).max() < 0.05
    assert abs((np.cov(drawn.T) - covariance) / np.outer(stds, stds)).max() < 0.06
    np.testing.assert_allclose(drawn[:, 2], drawn[:, 3], atol=1e-5)


def test_a_process_with_no_length_to_learn_is_not_called_a_mixed_model():
    assert jbrnn.summary(held()).startswith("Gaussian process")


def test_too_many_rows_for_a_joint_draw_are_refused():
    with pytest.raises(ValueError, match=r"joint draw of 1,000,000 values.*fewer rows"):
        jbrnn.draw(KEY, held(), np.zeros((10**6, 1)), count=1)


@pytest.mark.parametrize(
    ("kernel", "is_whole"),
    [
        (Bell(), False),
        (kernels.Linear() * Bell(), False),
        (kernels.Deep(Bell()), False),
        (kernels.Deep(kernels.RationalQuadratic()), True),
        (kernels.Periodic(2.0) * kernels.Given(np.eye(2), column=0), True),
    ],
)
def test_only_built_in_kernels_draw_whole_functions(kernel, is_whole):
    assert kernel.draws_whole_functions == is_whole


def test_a_built_in_kernels_draws_have_its_covariance_away_from_the_anchors():
    x = np.c_[NEW, np.arange(len(NEW)) % 3]
    singular = np.array([[4.0, 2, 0], [2, 1, 0], [0, 0, 3]])
    deep = kernels.Deep(kernels.RationalQuadratic(2.0, 0.7), neurons=3, features=2).init(KEY, x)
    product = kernels.Periodic(3.0, columns=0) * kernels.Given(singular, column=1)
    for kernel in deep, product:

        @jax.jit
        def drawn_and_matrix(x, kernel=kernel):
            a, anchors = (
                kernel.features_of(kernels.base.Inputs.as_they_are(rows)) for rows in (x, x[:1])
            )
            keys = jax.random.split(KEY, 1000)
            return jax.vmap(kernel.draw_function, (0, None, None))(keys, a, anchors), kernel(x, x)

        drawn, matrix = jax.device_get(drawn_and_matrix(x))
        stds = matrix.diagonal() ** 0.5
        assert abs((np.cov(drawn.T) - matrix) / np.outer(stds, stds)).max() < 0.2
