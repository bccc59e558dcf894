"""Every form of fit gives finite results, and intervals or probabilities that hold.

The sizes at which the form changes are scaled down, so that 250 and 380 rows lie on either side.
The tables of one form differ only in their values, and so share a compilation.
"""

import itertools

import numpy as np
import pytest
from scipy import special

import jbrnn
from jbrnn import kernels
from jbrnn.brnn import plan
from jbrnn.sklearn import BRNNClassifier, BRNNRegressor
from tests.cases import rmse

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # The notes on gaps.

NEW_ROWS = 1000
OWN = {"kernel": kernels.Matern52(ard=True)}


def tables(rows):
    """Yields a random function with and without each of noise, weights and gaps.

    The gaps are rare in the training rows, and common in the new ones that follow them.
    """
    for seed, (noise, is_weighted, has_gaps) in enumerate(itertools.product([0, 1], repeat=3)):
        rng = np.random.default_rng(seed)
        x = rng.uniform(-1, 1, (rows + NEW_ROWS, 3))
        slope, frequency = rng.uniform(1, 2, 2)
        f = slope * x[:, 0] + np.sin(frequency * x[:, 1]) + x[:, 0] * x[:, 2] / 2
        weights = rng.lognormal(0, 0.5, rows) if is_weighted else np.ones(rows)
        if has_gaps:
            x[rng.choice(rows, 4), 0] = x[rows + NEW_ROWS // 2 :, 0] = np.nan
        name = f"noise {noise}, weights {is_weighted}, gaps {has_gaps}"
        yield name, rng, x, f, noise, weights / weights.mean()


def is_sound(model):
    results = model.log_evidence, model.gamma, model.beta, model.rmse
    return np.isfinite(results).all() and model.status != jbrnn.Status.NUMERICAL_FAILURE


@pytest.mark.parametrize(
    ("settings", "unit", "rows", "form"),
    [
        ({"neurons": 16}, 512, 250, "primal"),
        pytest.param({"neurons": 52}, 512, 250, "dual", marks=pytest.mark.slow),
        ({}, 96, 250, "the exact kernel"),
        ({}, 96, 380, "4 local blocks"),
        (OWN, 30, 250, "the exact kernel"),
        pytest.param(OWN, 30, 380, "local blocks", marks=pytest.mark.slow),
    ],
    ids=["primal", "dual", "automatic", "automatic, blocks", "own", "own, blocks"],
)
def test_intervals_cover(monkeypatch, settings, unit, rows, form):
    monkeypatch.setattr(plan, "_UNIT", unit)
    # The noise alone needs 0.78. Blocks this small take more of the filled gaps' errors for noise.
    widest = 1.4 if "blocks" in form else 1.2
    for name, rng, x, f, noise, weights in tables(rows):
        y = f + noise * rng.normal(0, 0.2, len(f))
        model = BRNNRegressor(random_state=0, **settings).fit(x[:rows], y[:rows], weights)
        assert form in jbrnn.summary(model.model_)
        assert is_sound(model.model_), name
        low, high = model.predict_interval(x[rows:])
        is_covered = (low <= y[rows:]) & (y[rows:] <= high)
        complete, last = np.split(is_covered, 2)
        assert min(complete.mean(), last.mean()) > 0.87, name
        assert np.mean((high - low)[: NEW_ROWS // 2]) < widest, name


def test_a_steep_function_without_noise_has_narrow_intervals_that_cover_in_blocks(monkeypatch):
    """test_untidy_tables.py has the same on thousands of rows, as a slow test."""
    monkeypatch.setattr(plan, "_UNIT", 96)
    x = np.random.default_rng(0).uniform(size=(380 + NEW_ROWS, 3))
    y = 30 * x[:, 0] * (2 + x[:, 1]) - 25 * np.log(x[:, 2] + 0.2) * x[:, 1]
    model = BRNNRegressor(random_state=0).fit(x[:380], y[:380])
    assert "4 local blocks" in jbrnn.summary(model.model_)
    assert model.model_.status == jbrnn.Status.CONVERGED
    mean, _ = model.predict(x[380:], return_std=True)
    assert rmse(mean, y[380:]) < 0.05
    low, high = model.predict_interval(x[380:])
    assert np.mean((low <= y[380:]) & (y[380:] <= high)) > 0.87
    assert np.mean(high - low) < 0.2


@pytest.mark.parametrize(
    ("rows", "form"),
    [(250, "the exact kernel"), pytest.param(380, "4 local blocks", marks=pytest.mark.slow)],
)
def test_probabilities_are_calibrated(monkeypatch, rows, form):
    monkeypatch.setattr(plan, "_UNIT", 96)
    for name, rng, x, f, noise, weights in tables(rows):
        y = rng.binomial(1, special.expit(2 * f) if noise else 1.0 * (f > 0))
        model = BRNNClassifier(random_state=0).fit(x[:rows], y[:rows], weights)
        assert form in jbrnn.summary(model.model_)
        assert is_sound(model.model_), name
        probs = model.predict_proba(x[rows:])
        is_right = probs.argmax(axis=1) == y[rows:]
        halves = zip(np.split(probs.max(axis=1), 2), np.split(is_right, 2), strict=True)
        for confidence, accuracy in halves:
            assert confidence.mean() == pytest.approx(accuracy.mean(), abs=0.1), name
        assert is_right[: NEW_ROWS // 2].mean() > (0.72 if noise else 0.93), name
