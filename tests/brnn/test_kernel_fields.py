"""Fits of kernels with signed, held and many fields, in their own units and with no intercept."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jbrnn
from jbrnn import kernels
from tests.cases import rmse, sample
from tests.parts import Projection

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)


def ridge(x):
    return np.sin(3 * (x[:, 0] - x[:, 1]))


class Mixed(kernels.Kernel):
    """A field of each kind."""

    signed: dict = kernels.field(positive=False, prior_sd=0.5)
    width: float = kernels.field(2.0, prior_sd=0.3)
    order: jax.Array = kernels.field(np.array([2, 0, 1]), learned=False)

    def evaluate(self, a, b):
        differences = (a - b)[self.order]
        projected = differences[0] * self.signed["first"] + differences[1:] @ self.signed["rest"][0]
        return jnp.exp(-(projected**2) - jnp.sum(differences**2) / self.width**2)


@pytest.mark.parametrize("columns", [3, 40], ids=["each with a matrix", "in bulk"])
def test_a_fit_ends_at_the_maximum_of_the_evidence_times_the_priors(columns):
    x, y = sample(rows=80, inputs=columns, function=ridge)
    if columns == 3:
        kernel = Mixed({"first": 0.3, "rest": [np.array([0.5, 0.2])]})
    else:
        kernel = Projection(np.eye(columns)[:, :1] - np.eye(columns)[:, 1:2] / 2)
    options = jbrnn.Options(tolerance=1e-10)
    model = jbrnn.fit(KEY, x, y, kernel=kernel, standardize=False, intercept=False, options=options)
    fitted = model.kernel["kernel"]

    def log_posterior(variance, noise, fields):
        changed = fitted.replace(variance=variance, **fields)
        evidence = jbrnn.log_evidence(changed, x, y, noise=noise)
        if columns > 3:
            return evidence - jnp.sum(changed.w**2) / 2, evidence
        squares = jnp.sum(ravel_pytree(changed.signed)[0] ** 2) / 0.5**2
        return evidence - (squares + jnp.log(changed.width / 2) ** 2 / 0.3**2) / 2, evidence

    names = ("w",) if columns > 3 else ("signed", "width")
    point = fitted.variance, model.variances["noise"], {a: getattr(fitted, a) for a in names}
    gradient, evidence = jax.jit(jax.grad(log_posterior, (0, 1, 2), has_aux=True))(*point)
    assert model.status == jbrnn.Status.CONVERGED
    np.testing.assert_allclose(model.log_evidence, evidence, 1e-8)
    np.testing.assert_allclose(ravel_pytree(gradient)[0] * ravel_pytree(point)[0], 0, atol=5e-3)
    if columns == 3:
        np.testing.assert_array_equal(fitted.order, [2, 0, 1], strict=True)
        assert fitted.signed["rest"][0].prod() < 0


def test_only_the_smallest_fields_cost_a_matrix_each():
    few = Mixed({"first": 0.3, "rest": [np.ones(30)]})
    many = Mixed({"first": 0.3, "rest": [np.ones(31)]})
    counts = [(k.parameter_count(), k.parameter_count(bulk=True)) for k in (few, many, few * many)]
    assert counts == [(32, 0), (1, 32), (33, 32)]


def test_a_deep_kernel_finds_a_direction_that_lengths_cannot():
    def oblique(x):
        return np.sin(2 * x.sum(axis=1))

    x, y = (np.float32(a) for a in sample(rows=200, inputs=5, function=oblique))
    new = np.float32(sample(1, 300, 5)[0])
    model = jbrnn.fit(KEY, x, y, kernel=kernels.Deep(kernels.Matern52(), neurons=8, features=2))
    assert model.log_evidence.dtype == np.float32
    assert rmse(jbrnn.predict(model, new), oblique(new)) < 0.2  # Matern52(ard=True) has 0.46.


def test_a_period_is_in_the_columns_own_units_and_carries_on():
    def season(x):
        return np.exp(np.sin(2 * np.pi * x[:, 0] / 365.25)) + x[:, 1]

    x = np.c_[730_000 + RNG.uniform(0, 1500, 80), RNG.uniform(-1, 1, 80)]
    y = season(x) + RNG.normal(0, 0.05, 80)
    terms = {"year": kernels.Periodic(340, columns=[0]), "rest": kernels.Gaussian(columns=[1])}
    model = jbrnn.fit(KEY, x, y, kernel=terms, standardize="robust")
    assert model.kernel["year"].period == pytest.approx(365.25, abs=1)
    later = x + np.array([1500, 0])
    assert rmse(jbrnn.predict(model, later), season(later)) < 0.1


def test_whole_numbers_reach_a_kernel_in_its_own_units_exactly():
    x = np.float32(np.c_[RNG.integers(0, 7, 50), RNG.integers(1990, 2030, 50), np.full(50, 3)])
    state = jbrnn.brnn.init(KEY, x, x[:, 0], kernel=kernels.Gaussian(1.0, scaled=False))
    training = state._fit.setup.training
    np.testing.assert_array_equal(training.x_scaling.invert(training.rows.x), x)


def test_without_an_intercept_the_process_returns_to_zero_and_every_level_has_an_effect():
    x, y = sample(rows=30, inputs=2)
    levels = np.eye(2)[np.arange(30) % 2]
    y += levels @ [5, 9]
    kernel = kernels.Gaussian(0.5, scaled=False, hold="length")
    model = jbrnn.fit(KEY, np.c_[x, levels], y, kernel=kernel, fixed=[2, 3], intercept=False)
    covariance = model.variances["kernel"] * kernel(x, x) + model.variances["noise"] * np.eye(30)
    solved = np.linalg.solve(covariance, levels)
    effects = np.linalg.solve(levels.T @ solved, y @ solved)
    far = np.c_[np.full((3, 2), 50), [0, 1, 0], [0, 0, 1]]
    assert model.kernel["kernel"].length == 0.5
    np.testing.assert_allclose(jbrnn.predict(model, far), [0, *effects], 1e-6, 1e-9)


@pytest.mark.parametrize("settings", [{}, {"kernel": "auto"}, {"fixed": [0], "neurons": 2}])
def test_a_network_keeps_its_intercept(settings):
    with pytest.raises(ValueError, match="biases of its own"):
        jbrnn.fit(KEY, *sample(), intercept=False, **settings)
