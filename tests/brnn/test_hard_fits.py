"""Tables on which a network's evidence misleads. Most have one shape, and share a compilation."""

import pickle

import jax
import numpy as np
import pytest
from sklearn.linear_model import BayesianRidge

import jbrnn
from jbrnn import Status
from jbrnn.likelihoods import StudentT
from jbrnn.sklearn import BRNNClassifier, BRNNRegressor
from tests.cases import rmse, truth

KEY, N = jax.random.key(0), 250
RNG = np.random.default_rng(0)
X, NOISE = RNG.uniform(-1, 1, (1000, 3)), RNG.normal(size=1000)
CLOSE = np.c_[X[:, 0], X[:, 0] + X[:, 1] / 50, X[:, 2]]


def default(x, y, rows=slice(N)):
    return BRNNRegressor(random_state=0).fit(x[rows], y[rows])


def covered(model, x, y):
    low, high = model.predict_interval(x)
    return np.mean((low <= y) & (y <= high))


def plain_error(x, y, seed=0, **settings):
    model = jbrnn.fit(jax.random.key(seed), x[:N], y[:N], **settings)
    return rmse(jbrnn.predict(model, x[N:]), y[N:])


def ridge_error(x, y):
    return rmse(BayesianRidge().fit(x[:N], y[:N]).predict(x[N:]), y[N:])


@pytest.mark.parametrize("other", [0, 0.5])
def test_a_signal_in_the_difference_of_two_inputs_is_found(other):
    y = X[:, 1] + other * X[:, 2] + 0.1 * NOISE
    model, best = default(CLOSE, y), ridge_error(CLOSE, y)
    assert rmse(model.predict(CLOSE[N:]), y[N:]) < 1.05 * best
    assert plain_error(CLOSE, y) < 1.05 * best
    assert model.model_.log_evidence > jbrnn.fit(KEY, CLOSE[:N], y[:N], neurons=()).log_evidence - 3


def test_a_plain_network_keeps_the_weak_signal_of_many_markers():
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = rng.binomial(2, 0.4, (1000, 1000)) - 0.8
        y = x @ rng.normal(size=1000) / 22 + NOISE
        assert plain_error(x, y) < 1.01 * ridge_error(x, y)


def test_many_waves_are_followed_and_a_plain_network_says_that_it_cannot():
    y = np.sin(25 * X[:, 0])
    x = X * [1, 0, 0]
    assert rmse(default(x, y).predict(x[N:]), y[N:]) < 0.01
    assert "too small" in jbrnn.summary(jbrnn.fit(KEY, x[:N], y[:N]))
    assert "too small" not in jbrnn.summary(jbrnn.fit(KEY, X[:N], truth(X[:N]) + NOISE[:N] / 10))


def test_a_long_tailed_target_is_fitted_by_its_logarithm_and_predicted_by_its_mean():
    y = np.exp(X[:, 0] + NOISE)
    model, mean = default(X, y), np.exp(X[:, 0] + 0.5)
    assert rmse(model.predict(X), mean) < 0.3 * mean.mean()
    assert model.predict_interval(X)[0].min() > 0
    assert 0.92 < covered(model, X[N:], y[N:]) < 0.98
    assert "logarithm" in jbrnn.summary(model.model_)
    with pytest.raises(ValueError, match="not positive at row 0"):
        jbrnn.fit(KEY, X, y * 0, start=model.model_)
    grid = np.geomspace(1e-3, 1e3, 4000)
    p = jbrnn.predictive(model.model_, X[:1].repeat(4000, axis=0))
    density = np.exp(p.log_prob(grid))
    assert np.trapezoid([density, grid * density], grid) == pytest.approx(
        [1, float(p.mean[0])], 1e-3
    )
    assert "logarithm" not in jbrnn.summary(default(X, 5 + truth(X) + NOISE / 5).model_)


def test_rows_pasted_three_times_count_once():
    y = truth(X) + NOISE / 2
    once, thrice = default(X, y, slice(60)), default(X, y, np.arange(180) % 60)
    np.testing.assert_allclose(thrice.predict(X), once.predict(X), atol=0.05)
    assert covered(thrice, X[N:], y[N:]) > 0.88
    assert "60 rows, since copies" in jbrnn.summary(thrice.model_)


def test_four_exact_rows_are_reproduced():
    x, y = np.array([[0, 0, 0], [0, 1, 0], [1, 0, 0], [1, 1, 0]]), np.array([0, 1, 1, 0])
    assert rmse(default(x, y).predict(x), y) < 0.15


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_noise_and_a_constant_are_no_signal():
    assert default(X, NOISE).predict(X).std() < 0.15
    model = default(X, np.full(N, 7.0))
    np.testing.assert_allclose(model.predict(X), 7)
    assert model.model_.status == Status.NO_SIGNAL


@pytest.mark.parametrize(
    ("x", "y", "most"),
    [
        (np.c_[X[:, :2], X[:, 2] > 0.85], truth(X) + 30 * (X[:, 2] > 0.85) + NOISE / 10, 0.2),
        (X, np.where(X[:, 0] > 0.62, 8 * X[:, 0] - 5 + NOISE / 10, 0), 0.1),
    ],
    ids=["a small group", "mostly zero"],
)
def test_students_noise_does_not_take_a_real_effect_for_outliers(x, y, most):
    assert np.median([plain_error(x, y, seed, likelihood=StudentT()) for seed in range(5)]) < most
    model = BRNNRegressor(nu=4, random_state=0).fit(x[:N], y[:N])
    assert rmse(model.predict(x[N:]), y[N:]) < most


def test_the_default_ranks_inputs_marks_far_rows_and_has_a_model_like_any_other():
    y = truth(X) + NOISE / 10
    fitted = pickle.loads(pickle.dumps(default(X, y)))
    assert fitted.feature_importances_.argsort().tolist() == [2, 1, 0]
    assert fitted.outside([[0, 0, 0], [0, 1.3, 0], [-1.02, 0, 0]]).tolist() == [False, True, False]
    model = fitted.model_
    assert jbrnn.draw_params(KEY, model, count=2).weights[0].shape == (2, 3, *model.neurons)
    parts = jbrnn.components(model, X)
    assert np.ptp(fitted.predict(X) - sum(part.mean for part in parts.values())) < 1e-9
    more = jbrnn.fit(KEY, X[:400], y[:400], start=model)
    assert rmse(jbrnn.predict(more, X), truth(X)) < rmse(fitted.predict(X), truth(X)) < 0.05


def test_a_rare_class_among_long_tailed_inputs_leaves_the_classifier_stable():
    x, y = np.exp(4 * X), (X[:, 0] > 0.7) + 2 * (X[:, 1] > 0.92) * (X[:, 0] <= 0.7)
    probs = BRNNClassifier(random_state=0).fit(x[:N], y[:N]).predict_proba(x[N:])
    assert -np.log(probs[np.arange(len(probs)), y[N:]]).mean() < 0.08
