"""`log_evidence` against the dense formula and JAX's own derivatives of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats

import jbrnn
from jbrnn import kernels
from tests.cases import sample
from tests.parts import Projection

X, Y = sample(rows=12, inputs=5)
W = np.random.default_rng(1).normal(size=(5, 2))
NOISES = np.linspace(0.1, 0.3, 12)


def by_formula(point):
    """Every kernel is written out, with the distances of a row from itself kept out of the root."""
    x, y, noise, mean, (variance, lengths, period, w) = point
    differences = x[:, None] - x[None]
    identity = jnp.eye(len(x))
    s = jnp.sqrt(5 * jnp.sum((differences / lengths[None, None]) ** 2, axis=2) + identity)
    s *= 1 - identity
    matern = (1 + s + s**2 / 3) * jnp.exp(-s)
    periodic = jnp.exp(-2 * jnp.sin(jnp.pi * differences[:, :, 0] / period) ** 2)
    projected = jnp.exp(-jnp.sum((differences @ w) ** 2, axis=2))
    covariance = variance * matern + periodic * projected + jnp.diag(noise)
    return jax.scipy.stats.multivariate_normal.logpdf(y, jnp.full(len(y), mean), covariance)


def ours(point):
    x, y, noise, mean, (variance, lengths, period, w) = point
    kernel = variance * kernels.Matern52(lengths)
    kernel += kernels.Periodic(period, columns=[0]) * Projection(w)
    return jbrnn.log_evidence(kernel, x, y, noise=noise, mean=mean)


POINT = X, Y, NOISES, 0.2, (2.0, np.linspace(0.5, 2, 5), 0.7, W)


def test_the_value_and_three_orders_of_derivatives_are_the_dense_formulas():
    flat, unravel = ravel_pytree(POINT)
    direction = np.random.default_rng(2).normal(size=len(flat))

    def derivatives(function):
        gradient = jax.grad(lambda at: function(unravel(at)))
        second = jax.grad(lambda at: gradient(at) @ direction)
        return function(POINT), gradient(flat), *jax.jvp(second, [flat], [direction])

    actual, expected = (jax.jit(derivatives, static_argnums=0)(f) for f in (ours, by_formula))
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, 1e-7, 1e-8)


def test_gradients_under_pmap_and_vmap_in_float32():
    single = jax.tree.map(np.float32, POINT)
    batch = jax.tree.map(lambda a: np.broadcast_to(a, (1, 2, *np.shape(a))), single)
    value, gradient = jax.pmap(jax.vmap(jax.value_and_grad(ours)))(batch)
    assert value.dtype == np.float32
    expected = jax.jit(jax.grad(by_formula))(POINT)
    for a, b in zip(jax.tree.leaves(gradient), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a[0, 1], b, 1e-3, 1e-4)


@pytest.mark.parametrize("noise", [NOISES, np.c_[NOISES, 2 * NOISES]])
def test_outputs_are_independent_and_columns_may_have_names(noise):
    kernel = 3 * kernels.Gaussian(0.7, columns=["a", "c"])
    both = np.c_[Y, X[:, 4]]
    matrix = 3 * kernels.Gaussian(0.7)(X[:, [0, 2]], X[:, [0, 2]])
    by_column = np.broadcast_to(noise.reshape(12, -1), both.shape).T
    expected = sum(
        stats.multivariate_normal(X[:, 1], matrix + np.diag(variances)).logpdf(y)
        for y, variances in zip(both.T, by_column, strict=True)
    )
    frame = pd.DataFrame(X, columns=list("abcde"))
    with jax.transfer_guard("disallow"):
        value = jbrnn.log_evidence(kernel, frame, both, noise=noise, mean=X[:, 1])
    np.testing.assert_allclose(value, expected, 1e-12)


def test_in_float32_columns_of_zeros_change_nothing_across_a_thousand_lengths():
    times = np.float32(np.repeat([0, 500, 1000], 4) + X[:, 0])

    def evidence(length, columns):
        x = np.pad(times[:, None], ((0, 0), (0, columns - 1)))
        return jbrnn.log_evidence(kernels.Matern52(length), x, np.float32(Y), noise=0.01)

    one, four = (jax.value_and_grad(evidence)(np.float32(1), columns) for columns in (1, 4))
    np.testing.assert_allclose(four, one, 1e-3)


def test_a_failure_is_not_a_number():
    evidence = jax.jit(lambda x, noise: jbrnn.log_evidence(kernels.Linear(), x, Y, noise=noise))
    assert np.isfinite(evidence(X, 0.1))
    assert np.isnan(evidence(X, -1e-9))
    assert np.isnan(evidence(0 * X, 0.0))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"noise": -0.1}, "not negative"),
        ({"noise": NOISES[:5]}, "noise must have shape"),
        ({"mean": np.nan}, "mean holds NaN"),
        ({"y": Y[:5]}, "same number of rows"),
        ({"kernel": "auto"}, "must be a Kernel"),
        ({"kernel": kernels.Matern32([1, 2])}, "length must have shape"),
        ({"kernel": kernels.Deep()}, "no weights yet"),
        ({"x": np.zeros(10**6), "y": np.zeros(10**6)}, "GB of memory"),
    ],
)
def test_bad_arguments_are_named(changes, words):
    with pytest.raises(ValueError, match=words):
        jbrnn.log_evidence(**{"kernel": kernels.Gaussian(), "x": X, "y": Y, "noise": 1} | changes)
