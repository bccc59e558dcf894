"""Warm starts, validation rows and draws from the posterior."""

import jax
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree

import jbrnn
from jbrnn import Status
from tests.cases import NEW, X, Y, error, fit, sample

KEY = jax.random.key(0)


def test_a_warm_start_goes_on_where_a_model_stopped():
    model = fit(pd.DataFrame(X, columns=list("abc")))
    x, y = sample(1)
    resumed = jbrnn.fit(KEY, pd.DataFrame(x[:, ::-1], columns=list("cba")), y, start=model)
    assert resumed.history.rmse[0] < 0.15 < 0.3 < fit(x, y).history.rmse[0]
    assert resumed.history.beta[0] == model.beta != resumed.beta
    np.testing.assert_array_equal(resumed.x_scaling, model.x_scaling)
    assert error(resumed) < 0.12
    assert resumed.columns == ("a", "b", "c")


def test_a_warm_start_learns_an_input_that_was_constant_under_another_prior():
    blind = fit(X * [1, 0, 1])
    model = jbrnn.fit(KEY, X, Y, start=blind, prior="input")
    np.testing.assert_allclose(model.history.alpha["layer1"][0], blind.alpha["layer1"])
    assert error(model) < 0.15 < 0.25 < error(blind)


def test_validation_keeps_its_best_epoch_and_stops():
    x, y = sample(1, rows=40, function=lambda x: x[:, 0])  # Soon fitted worse, as the fit bends.
    options = jbrnn.Options(patience=8, warmup=0, tolerance=0)
    model = fit(validation=(x, y), options=options)
    losses = np.array(model.history.validation[: model.epochs])
    assert (model.status, len(losses)) == (Status.EARLY_STOP, losses.argmin() + 1 + 8)
    np.testing.assert_allclose(model.rmse, model.history.rmse[losses.argmin()])
    variance = model.y_scaling.scale**2 / (2 * model.beta)
    squares = np.mean((jbrnn.predict(model, x) - y) ** 2)
    np.testing.assert_allclose(
        losses.min(), (squares / variance + np.log(2 * np.pi * variance)) / 2
    )
    unsound = fit(validation=(x, jax.device_put(y * np.nan)))
    assert unsound.status == Status.NONFINITE_INPUT


@pytest.mark.parametrize("solver", ["primal", "dual"])
def test_draws_have_the_posteriors_mean_and_covariance(solver):
    model, count = fit(solver=solver, weights=np.ones(100)), 20_000
    p, draws = (
        jbrnn.predictive(model, 2 * NEW[:4]),
        jbrnn.draw(KEY, model, 2 * NEW[:4], count=count),
    )
    std = np.sqrt(p.std**2 - model.y_scaling.scale**2 / (2 * model.beta))
    np.testing.assert_allclose((draws.mean(axis=0) - p.mean) / std, 0, atol=0.03)
    np.testing.assert_allclose(draws.std(axis=0), std, rtol=0.03)

    theta, unravel = ravel_pytree(model.params)
    j = jax.jacfwd(lambda t: model.mean_function.apply(unravel(t), model.x_scaling.apply(X))[:, 0])(
        theta
    )
    a = np.where(np.arange(21) < 12, model.alpha["layer1"], model.alpha["other"])
    root = np.linalg.cholesky(2 * model.beta * j.T @ j + np.diag(2 * a))
    weights = jax.vmap(lambda p: ravel_pytree(p)[0])(jbrnn.draw_params(KEY, model, count=count))
    white = (np.array(weights) - np.array(theta)) @ root
    np.testing.assert_allclose(white.T @ white / count, np.eye(21), atol=0.04)


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("start must be the result of a fit", {"start": 3}),
        ("Leave those arguments out", {"start": fit, "neurons": 8}),
        (r"must have 3 and 1 columns", {"start": fit, "x": X[:, :2]}),
        (r"validation must be \(x, y\)", {"validation": X}),
        (r"In validation: y holds NaN", {"validation": (X, Y * np.nan)}),
    ],
)
def test_bad_settings_are_refused(message, settings):
    settings = {name: value() if callable(value) else value for name, value in settings.items()}
    with pytest.raises(ValueError, match=message):
        fit(**{"neurons": None} | settings)
