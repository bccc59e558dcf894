"""The likelihoods for counts, and for noise that depends on the inputs."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import PoissonRegressor

import jbrnn
from jbrnn import Options, Status, kernels
from jbrnn.likelihoods import (
    Heteroscedastic,
    NegativeBinomial,
    Noise,
    Poisson,
    negative_binomial,
)
from tests.cases import NEW, fit, rmse, sample, truth

GENERATOR = np.random.default_rng(5)
X = sample(rows=300)[0]
YEARS = GENERATOR.uniform(1e3, 1e4, 300)
RATE = 0.01 * np.exp(truth(X))
EXPOSED = np.c_[X, YEARS]
COUNTS = GENERATOR.poisson(RATE * YEARS)
SPREAD = GENERATOR.negative_binomial(5, 5 / (5 + RATE * YEARS))
MODELS = {
    "network": {},
    "kernel": {"neurons": None, "kernel": kernels.Gaussian()},
    "automatic": pytest.param({"neurons": None, "kernel": "auto"}, marks=pytest.mark.slow),
    "inducing": pytest.param(
        {"neurons": None, "kernel": kernels.Gaussian(), "inducing": 100}, marks=pytest.mark.slow
    ),
}
each_model = pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)


def test_a_linear_model_is_a_penalised_poisson_regression():
    years, y = YEARS / 5000, np.random.default_rng(0).poisson(100 * RATE * YEARS / 5000)
    model = fit(
        np.c_[X, years],
        y,
        neurons=(),
        likelihood=Poisson(exposure=-1),
        standardize=False,
        alpha={"layer1": 20.0, "other": 1e-9},
        options=Options(hold=True),
    )
    theirs = PoissonRegressor(alpha=40 / years.sum(), tol=1e-12, solver="newton-cholesky")
    theirs.fit(X, y / years, sample_weight=years)
    np.testing.assert_allclose(model.params.weights[0][:, 0], [*theirs.coef_, 0], atol=1e-7)
    np.testing.assert_allclose(
        jbrnn.predict(model, np.c_[X, years]), years * theirs.predict(X), 1e-6
    )
    design, mean = np.c_[X, np.ones(300)], years * theirs.predict(X)
    hessian = design.T * mean @ design + np.diag(precision := [40, 40, 40, 2e-9])
    evidence = stats.poisson.logpmf(y, mean).sum() - 20 * theirs.coef_ @ theirs.coef_
    evidence -= (np.linalg.slogdet(hessian)[1] - np.log(precision).sum()) / 2
    assert model.log_evidence == pytest.approx(evidence, abs=1e-4)
    logs = jbrnn.predictive(model, np.c_[X, years], noise=False)
    np.testing.assert_allclose(logs.mean, np.log(mean), atol=1e-6)
    np.testing.assert_allclose(
        logs.covariance(), design @ np.linalg.solve(hessian, design.T), atol=1e-8
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_distributions_are_scipys_from_rare_events_to_millions(dtype):
    mean, size = (a.ravel() for a in np.meshgrid([0.01, 3, 500, 2e6], [0.7, 20, 1e5]))
    theirs = stats.nbinom(size, size / (size + mean))
    y, noise = np.floor(mean + theirs.std()), Noise(jnp.asarray(size, dtype), jnp.zeros(0))
    given, logs = jnp.asarray(y, dtype), jnp.asarray(np.log(mean), dtype)
    found = jax.jit(NegativeBinomial().log_prob)(given, logs, noise)
    np.testing.assert_allclose(found, theirs.logpmf(y), atol=1e-6 if dtype == "float64" else 0.1)
    below = jax.jit(negative_binomial.cdf)(given, jnp.asarray(mean, dtype), noise.beta)
    np.testing.assert_allclose(below, theirs.cdf(y), atol=0.005)
    if dtype == "float64":
        np.testing.assert_allclose(
            jax.jit(Poisson().log_prob)(given, logs, noise), stats.poisson.logpmf(y, mean)
        )


@each_model
def test_counts_follow_their_exposure_with_whole_intervals(settings):
    frame = pd.DataFrame(EXPOSED, columns=["a", "b", "c", "years"])
    model = fit(frame, COUNTS, likelihood=Poisson(exposure="years"), **settings)
    assert model.status == Status.CONVERGED
    assert "exposure         'years'" in jbrnn.summary(model)
    jbrnn.save(file := io.BytesIO(), model)
    model = jbrnn.load(io.BytesIO(file.getvalue()))
    new, mean = np.c_[NEW, np.full(500, 2e3)], 20 * np.exp(truth(NEW))
    p, y = jbrnn.predictive(model, new), 1.0 * np.random.default_rng(0).poisson(mean)
    assert rmse(np.log(p.mean), np.log(mean)) < 0.07
    np.testing.assert_allclose(jbrnn.predict(model, new * [1, 1, 1, 100]), 100 * p.mean)
    low, high = p.interval(0.9)
    assert 0.88 < np.mean((low <= y) & (y <= high)) < 0.96
    size = p.mean**2 / (p.std**2 - p.mean)
    theirs = stats.nbinom(size, size / (size + p.mean))
    np.testing.assert_array_equal([low, high], [theirs.ppf(0.05), theirs.ppf(0.95)])
    np.testing.assert_allclose(p.log_prob(y), theirs.logpmf(y), rtol=1e-6)
    drawn = jbrnn.draw(jax.random.key(0), model, new[:5], count=200)
    np.testing.assert_allclose(drawn.mean(axis=0), p.mean[:5], rtol=0.02)
    left_out = jbrnn.leave_one_out(model, frame, COUNTS).mean
    assert 1 < rmse(left_out, COUNTS) / model.rmse < 1.7


@each_model
def test_the_negative_binomial_finds_the_dispersion_or_its_absence(settings):
    spread, plain = (
        fit(EXPOSED, y, likelihood=NegativeBinomial(exposure=3), **settings)
        for y in (SPREAD, COUNTS)
    )
    assert 4 < spread.beta < 6.5
    assert plain.beta > 300
    assert rmse(np.log(jbrnn.predict(spread, EXPOSED)), np.log(RATE * YEARS)) < 0.17
    assert (spread.status, plain.status) == (Status.CONVERGED, Status.CONVERGED)


def test_two_columns_of_counts_have_a_dispersion_each_in_float32():
    y = np.c_[SPREAD, COUNTS].astype("f4")
    model = fit(EXPOSED.astype("f4"), y, neurons=6, likelihood=NegativeBinomial(exposure=3))
    assert 3.5 < model.beta[0] < 6.5 < 100 < model.beta[1]
    low, high = jbrnn.predictive(model, EXPOSED).interval()
    assert np.mean((low <= y) & (y <= high), axis=0).min() > 0.92


def test_impossible_counts_are_named_or_end_in_a_status():
    likelihood, first = Poisson(exposure=3), np.arange(300) == 7
    with pytest.raises(ValueError, match="y is -1 at row 7"):
        fit(EXPOSED, np.where(first, -1, COUNTS), likelihood=likelihood)
    with pytest.raises(ValueError, match="exposure is 0 at row 7"):
        fit(x := np.where(first[:, None], 0, EXPOSED), COUNTS, likelihood=likelihood)
    with pytest.raises(ValueError, match="Add the exposures to x"):
        Poisson(exposure=YEARS)
    for weights, status in (np.ones(300), Status.BAD_LABELS), (1.0 - first, Status.CONVERGED):
        model = fit(jnp.asarray(x), COUNTS, likelihood=likelihood, weights=weights)
        assert model.status == status
    none = jbrnn.predictive(model, x[7:8])
    assert [*map(float, np.ravel([none.mean, *none.interval(), none.log_prob([0])]))] == [0] * 4
    zeros = fit(EXPOSED, 0 * COUNTS, likelihood=likelihood, weights=weights)
    assert zeros.status == Status.NO_SIGNAL
    assert jbrnn.predict(zeros, EXPOSED).max() < 0.01


@each_model
def test_the_noise_follows_the_inputs(settings):
    def deviation(x):
        return 200 * np.exp(1.2 * x[:, 2])

    def drawn(x, seed):
        return 1e4 + 1e3 * truth(x) + np.random.default_rng(seed).normal(0, deviation(x))

    model = fit(X, drawn(X, 1), likelihood=Heteroscedastic(), **settings)
    p, y = jbrnn.predictive(model, NEW), drawn(NEW, 2)
    assert rmse(p.mean, 1e4 + 1e3 * truth(NEW)) < 110
    np.testing.assert_allclose(jbrnn.predict(model, NEW), p.mean)
    assert rmse(np.log(p.std), np.log(deviation(NEW))) < 0.25
    low, high = p.interval(0.9)
    for half in NEW[:, 2] < 0, NEW[:, 2] > 0:
        assert 0.83 < np.mean(((low <= y) & (y <= high))[half]) < 0.96
    best = stats.norm.logpdf(y, 1e4 + 1e3 * truth(NEW), deviation(NEW)).mean()
    assert best - 0.15 < p.log_prob(y).mean() < best
    f = jbrnn.predictive(model, NEW[:5], noise=False)
    assert f.covariance().shape == (5, 5)
    assert np.all(f.std < p.std[:5])
