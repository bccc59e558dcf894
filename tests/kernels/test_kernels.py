"""Kernels as functions, apart from any fit."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.gaussian_process import kernels as peers

from jbrnn import kernels
from jbrnn.core import warping
from jbrnn.kernels.base import Inputs
from jbrnn.kernels.terms import Terms
from tests.parts import Periodic, Projection, Wrapped

RNG = np.random.default_rng(0)
X = np.c_[RNG.normal(size=(12, 5)), np.arange(12) % 3]
LENGTHS, FIVE = np.array([0.5, 1, 2, 3, 4]), slice(5)
RELATED = np.array([[1, 0.5, 0], [0.5, 1, 0.25], [0, 0.25, 1.2]])
ALL = {
    "lengths": kernels.Matern52(LENGTHS) + kernels.Laplace(LENGTHS) + kernels.Gaussian(LENGTHS),
    "one": kernels.Matern52(2.0) + kernels.Laplace(1.5, columns=[0, 1]) + Periodic(columns=0),
    "steps": kernels.Piecewise(ard=True, pieces=3),
    "product": kernels.Gaussian(2.0) * Periodic(columns=[1]) * kernels.Factor(column=5),
    "more": kernels.RationalQuadratic(LENGTHS, 0.7) + kernels.Matern32(2.0, hold="length"),
    "season": kernels.Periodic([2.0, 3], columns=[0, 1]) + Projection(X[:5, :1]),
    "deep": kernels.Deep(kernels.Matern32(ard=True), neurons=3, features=2),
    "effects": kernels.Linear() + kernels.Given(RELATED, column=5),
}


def started(outputs):
    terms, x = jax.tree.map(jnp.asarray, Terms.of(ALL, 6, None)), Inputs.as_they_are(X)
    terms = terms.map_multiplicands(lambda kernel: kernel.with_random_start(jax.random.key(0), x))
    terms = terms.map_multiplicands(lambda kernel: kernel.started_on(x, jnp.ones(12)))
    variances = jnp.array(RNG.uniform(0.5, 2, (len(terms.kernels), outputs)))
    terms = dataclasses.replace(terms, variances=variances)
    return terms, terms.features(X)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (kernels.Gaussian(LENGTHS), peers.RBF(LENGTHS)),
        (kernels.Matern52(1.5), peers.Matern(1.5, nu=2.5)),
        (kernels.Matern32(LENGTHS), peers.Matern(LENGTHS, nu=1.5)),
        (kernels.RationalQuadratic(1.5, 0.7), peers.RationalQuadratic(1.5, 0.7)),
        (kernels.Laplace(list(LENGTHS)), peers.Matern(LENGTHS, nu=0.5)),
        (
            np.float64(2) * (kernels.Linear() + 3 * kernels.Gaussian(2.0)) * kernels.Laplace(),
            2 * (peers.DotProduct(0) + 3 * peers.RBF(2)) * peers.Matern(nu=0.5),
        ),
    ],
)
def test_values_are_scikit_learns_also_far_from_zero(ours, theirs):
    a, b = X[:, FIVE], X[4:, FIVE]
    np.testing.assert_allclose(ours(a, b), theirs(a, b), 1e-12, 1e-12)
    if theirs.is_stationary():
        np.testing.assert_allclose(ours(a + 1e6, b + 1e6), theirs(a, b), atol=1e-8)


def test_the_periodic_kernel_is_scikit_learns_in_each_column():
    first, second = (peers.ExpSineSquared(0.8, p)(X[:, [j]]) for j, p in enumerate([1.3, 2]))
    ours = kernels.Periodic([1.3, 2], 0.8, columns=[0, 1])(X + 1e6, X + 1e6)
    np.testing.assert_allclose(ours, first * second, atol=1e-8)


@pytest.mark.parametrize("columns", [2, 5])
@pytest.mark.parametrize(
    ("kernel", "curvature"),
    [(kernels.Gaussian(2.0), 1), (kernels.Matern52(2.0), 5 / 3), (kernels.Matern32(2.0), 3)],
)
def test_the_covariance_of_gradients_is_right_between_equal_rows(kernel, curvature, columns):
    mixed = jax.jit(jax.jacfwd(jax.grad(kernel.evaluate), 1))(X[0, :columns], X[0, :columns])
    np.testing.assert_allclose(mixed, curvature / 4 * np.eye(columns), atol=1e-12)


def test_a_kernel_inside_another_keeps_its_columns_and_has_its_variance_learned():
    inner = 5.0 * kernels.Matern52(2.0, columns=[0, 3])
    np.testing.assert_allclose(Wrapped(inner)(X, X), inner(X, X), 1e-12)
    np.testing.assert_allclose(np.ravel(Wrapped(inner).flat_parameters()), np.log([2, 5]))


def test_columns_may_be_positions_a_slice_or_a_mask():
    for columns in ([0, 1], slice(2), np.arange(6) < 2, (-6, 1)):
        np.testing.assert_allclose(kernels.Linear(columns=columns)(X, X), X[:, :2] @ X[:, :2].T)
    terms = Terms.of(kernels.Linear() + kernels.Factor(column="f"), 6, tuple("abcdef"))
    assert [k.columns for k in terms.kernels] == [(0, 1, 2, 3, 4), (5,)]


def test_derivative_products_are_those_of_automatic_differentiation():
    terms, features = started(1)
    vectors = RNG.normal(size=(12, 2))
    mask = RNG.normal(size=(12, 12))

    @jax.jit
    def both(kernel, a):
        def product(logs):
            return (kernel.with_parameters(logs).covariance_matrix(a, a) * mask) @ vectors

        logs = jnp.concatenate([jnp.zeros(0), *kernel.flat_parameters()])
        ours = kernel.derivative_products(a, kernel.reusable_pairs(a), mask, jnp.array(vectors))
        return ours, jax.jacfwd(product)(logs)

    for kernel, a in zip(terms.kernels, features, strict=True):
        np.testing.assert_allclose(*both(kernel, a), 1e-9, 1e-11)


def test_draws_have_each_terms_covariance():
    (terms, a), keys = started(1), jax.random.split(jax.random.key(0), 800)
    for kernel, own in zip(terms.kernels, a, strict=True):
        drawn = jax.jit(jax.vmap(kernel.draw_function, (0, None, None)))(keys, own, own)
        matrix = np.array(kernel.covariance_matrix(own, own))
        unit = np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
        assert abs((drawn.T @ drawn / len(keys) - matrix) / unit).max() < 0.2, kernel


def test_a_piecewise_distance_is_the_share_of_rows_between_whatever_the_tails():
    x = np.exp(np.arange(9.0))[:, None]
    kernel = kernels.Piecewise(1.0).started_on(Inputs.as_they_are(x), jnp.ones(9))
    np.testing.assert_allclose(-2 * np.log(kernel(x[:1], x))[0], 2 * np.arange(9) / 9, atol=1e-12)


def test_robust_scaling_follows_its_formula_and_counts_weights_as_repeats():
    long = np.exp(1.5 * np.random.default_rng(0).normal(size=40))
    x, weights = np.c_[long, np.arange(40) % 3, np.arange(40) < 4], np.arange(40) % 4
    units = jax.jit(warping.robust)(np.where(weights[:, None], x, np.nan), weights.astype(float))
    x = x.repeat(weights, axis=0)
    low, median, high = np.percentile(x[:, 0], [25, 50, 75])
    z = 2 * np.arcsinh((x[:, 0] - median) / max((high - low) / 1.35, x[:, 0].std() / 4) / 2)
    expected = np.c_[(z - z.mean()) / z.std(), x[:, 1:] - x[:, 1:].mean(axis=0)]
    np.testing.assert_allclose(units.apply(x), expected, atol=1e-12)
    np.testing.assert_allclose(units.invert(expected), x, atol=1e-10)
    np.testing.assert_allclose([*units], [x.mean(axis=0), [x[:, 0].std(), 1, 1]])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: kernels.Gaussian, "must be a Kernel"),
        (lambda: kernels.Gaussian(-1.0), "length must be positive, and holds -1"),
        (lambda: kernels.Periodic(jnp.array([-1.0])), "may have any sign"),
        (lambda: Projection({"w": [np.inf]}), "Projection's w must be finite"),
        (lambda: Projection(np.sin), "no number or array"),
        (lambda: kernels.Periodic(2.0, hold="phase"), r"its fields \['length', 'period'\]"),
        (lambda: kernels.field(prior_sd=0), "prior_sd must be one number"),
        (lambda: kernels.field(learned=False, prior_sd=1), "has no prior"),
        (lambda: kernels.Deep(kernels.Gaussian() + kernels.Linear()), "Add two Deep kernels"),
        (lambda: Wrapped(kernels.Matern52(1.0, ard=True)), "one for each column"),
        (lambda: Wrapped(kernels.Periodic(2.0) + kernels.Linear()), "needs scaled=False"),
        (lambda: kernels.Sum((kernels.Gaussian(),), hold="length"), "to the parts of a Sum"),
        (lambda: kernels.Deep(hold="params"), "Pass params too"),
        (lambda: Projection(np.ones((2, 2)))(X, X), "Projection.evaluate got rows of shape"),
        (lambda: kernels.Deep(neurons=0), "neurons must be"),
        (lambda: kernels.Linear() * (0 * kernels.Laplace()), "variance must be"),
        (lambda: kernels.Linear(columns=[6]), "6 columns"),
        (lambda: {"noise": kernels.Linear()}, "names other than"),
        (kernels.Factor, "needs its column"),
        (lambda: kernels.Given(RELATED[:2], column=5), "square"),
        (lambda: kernels.Given(np.tril(RELATED), column=5), r"not symmetric: \[0, 1\]"),
        (lambda: kernels.Given(RELATED - np.eye(3), column=5), "least eigenvalue"),
    ],
)
def test_a_wrong_kernel_is_named(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        Terms.of(make(), 6, None)
