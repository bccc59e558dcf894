"""Fits without scaling, with a given alpha and beta, and without a prior."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbrnn
from jbrnn import Options, Status
from jbrnn.likelihoods import Bernoulli, StudentT
from tests.cases import NEW, X, Y, error, fit, rmse, sample, truth

KEY, HELD = jax.random.key(0), Options(hold=True)
RAW = X * [1, 30, 0.1] + [0, 5, -2]
DESIGN = np.c_[RAW, np.ones(100)]


def linear(x=RAW, y=Y, **settings):
    return fit(x, y, **{"neurons": (), "standardize": False} | settings)


def coefficients(model):
    return np.r_[model.params.weights[0][:, 0], model.params.biases[0]]


@pytest.mark.parametrize("solver", ["primal", "dual"])
def test_unscaled_and_held_a_linear_model_is_ridge_regression(solver):
    for alpha, beta, penalty in [
        (0.3, 2.0, [0.15] * 4),
        (4.0, None, [4] * 4),
        ({"layer1": 5, "other": 0.01}, 1, [5, 5, 5, 0.01]),
    ]:
        model = linear(y=Y / 10, alpha=alpha, beta=beta, solver=solver, options=HELD)
        ridge = np.linalg.solve(DESIGN.T @ DESIGN + np.diag(penalty), DESIGN.T @ Y / 10)
        np.testing.assert_allclose(coefficients(model), ridge, 1e-7)
        np.testing.assert_allclose(jbrnn.predict(model, RAW), DESIGN @ ridge, atol=1e-9)
        assert (model.status, model.beta) == (Status.CONVERGED, beta or 1)


@pytest.mark.parametrize(
    ("standardize", "unit"), [(True, 1), (False, 1), (False, 1e4), (False, 1e-6)]
)
def test_without_a_prior_it_is_least_squares(standardize, unit):
    model = linear(y=Y * unit, prior="none", standardize=standardize)
    best, (squares,), *_ = np.linalg.lstsq(DESIGN, Y * unit)
    leverages = np.sum(DESIGN * np.linalg.pinv(DESIGN).T, axis=1)
    p = jbrnn.predictive(model, RAW)
    np.testing.assert_allclose(p.mean, DESIGN @ best, atol=1e-8 * unit)
    np.testing.assert_allclose(p.std**2, squares / 96 * (1 + leverages), 1e-7)
    log_likelihood = -50 * np.log(2 * np.pi * squares / 96) - 48
    np.testing.assert_allclose(model.log_evidence, log_likelihood - 2 * np.log(100))
    assert (model.status, model.alpha, round(float(model.gamma), 6)) == (1, {"shared": 0}, 4)
    assert "none" in jbrnn.summary(model)


def test_without_a_prior_a_constant_input_collinear_ones_and_too_few_rows_still_fit():
    constant = linear(RAW * [1, 1, 0], prior="none", standardize=True)
    assert (constant.status, round(float(constant.gamma), 6)) == (Status.CONVERGED, 3)
    collinear = linear(np.c_[X, X[:, 0], X[:, 0] + X[:, 1], 3 * X[:, :2]], prior="none")
    assert collinear.gamma == pytest.approx(4, abs=0.04)
    x, y = sample(rows=10, inputs=20)
    wide = linear(x, y, prior="none")
    assert wide.status == Status.INTERPOLATING
    assert rmse(jbrnn.predict(wide, x), y) < 1e-6
    assert np.isfinite(jbrnn.predictive(wide, x / 2).std).all()


def test_a_fit_can_go_on_with_a_prior_or_without():
    free = jbrnn.fit(KEY, X, Y, start=fit(), prior="none")
    assert free.rmse < fit().rmse
    assert error(jbrnn.fit(KEY, X, Y, start=free, prior="layer")) < 0.12


@pytest.mark.parametrize("unit", [1e-5, 1, 1e5])
def test_unscaled_the_evidence_still_finds_the_penalty(unit):
    y = unit * (X @ [1, -2, 0] + Y / 5)
    model, scaled = linear(X, y), linear(X, y, standardize=True)
    assert model.status == Status.CONVERGED
    assert rmse(*(jbrnn.predict(each, NEW) for each in (model, scaled))) < 0.01 * unit


@pytest.mark.parametrize("likelihood", [None, StudentT()], ids=str)
def test_unscaled_noise_about_a_level_is_still_no_signal(likelihood):
    y = 3 + np.random.default_rng(0).normal(size=100)
    assert linear(np.zeros((100, 3)), y, likelihood=likelihood).status == Status.NO_SIGNAL


RESIDUAL = jbrnn.Network(
    lambda key, x: jnp.ones(2), lambda w, x: w[0] * jnp.exp(-w[1] * x[:, 0]) - x[:, 1]
)


@pytest.mark.parametrize(
    "settings", [{}, {"prior": "none"}, {"alpha": 1e-12, "options": HELD}], ids=str
)
def test_unscaled_a_target_of_zeros_is_fitted_like_any_other(settings):
    x = np.c_[X[:, 0], 3 * np.exp(-X[:, 0] / 2)]
    model = jbrnn.fit(KEY, x, np.zeros(100), network=RESIDUAL, standardize=False, **settings)
    assert model.status == Status.CONVERGED
    np.testing.assert_allclose(model.params, [3, 0.5], 1e-8)


def test_unscaled_the_built_in_network_converges_on_a_constant():
    for value in 0, 2.5:
        model = fit(y=np.full(100, float(value)), standardize=False)
        assert model.status == Status.CONVERGED
        np.testing.assert_allclose(jbrnn.predict(model, NEW), value, atol=1e-4)


def test_range_maps_the_data_onto_minus_one_to_one():
    model = fit(RAW, standardize="range")
    for scaled in model.x_scaling.apply(RAW), model.y_scaling.apply(Y):
        np.testing.assert_allclose(abs(np.array([scaled.min(axis=0), scaled.max(axis=0)])), 1)
    assert rmse(jbrnn.predict(model, RAW), truth(X)) < 0.1


def test_alpha_and_beta_are_where_a_fit_starts_and_override_a_models():
    model = fit(alpha={"other": 0.7}, beta=3)
    first = jax.tree.map(lambda a: a[0], model.history)
    chex.assert_trees_all_close(
        (first.alpha, first.beta), ({"layer1": fit().history.alpha["layer1"][0], "other": 0.7}, 3)
    )
    assert model.beta != 3
    again = jbrnn.fit(KEY, X, Y, start=model, beta=9, options=HELD)
    chex.assert_trees_all_close((again.alpha, again.beta), (model.alpha, 9))
    assert fit(alpha={"other": jnp.array(-1.0)}, beta=3).status == Status.NUMERICAL_FAILURE


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        (r"alpha must be one number in \(0, inf\)", {"alpha": 0}),
        (r"beta must be one number", {"beta": np.nan}),
        (r"groups \('layer1', 'other'\), not 'shared'", {"alpha": {"shared": 1}}),
        (r"alpha\['layer1'\] must have shape \(\)", {"alpha": [1, 2]}),
        (r"beta must have shape \(\)", {"beta": [1, 2]}),
        ("has no alpha", {"alpha": 1, "prior": "none"}),
        ("Bernoulli has no beta", {"beta": 1, "y": Y > 0, "likelihood": Bernoulli()}),
        ("standardize must be", {"standardize": "yes"}),
        ("standardize must be", {"standardize": None}),
    ],
)
def test_bad_settings_are_refused(message, settings):
    with pytest.raises(ValueError, match=message):
        fit(**settings)


def test_a_start_keeps_its_scaling():
    with pytest.raises(ValueError, match="its own network, likelihood, members and scaling"):
        jbrnn.fit(KEY, X, Y, start=fit(), standardize=False)
    again = jbrnn.fit(KEY, RAW, Y, start=linear(), standardize=False)
    np.testing.assert_array_equal(again.x_scaling, [[0] * 3, [1] * 3])
