"""The experiments' data and peers, and real data where JBRNN_DATA names a folder that has it."""

import functools
import os

import jax
import numpy as np
import pytest
from sklearn.linear_model import BayesianRidge

import jbrnn
from experiments import classes, data, peers, scores, suite, tables, upscaling
from experiments.baselines import numpy_loop
from experiments.clustering import trials
from tests.cases import fit, sample

needs_data = pytest.mark.skipif(
    not os.environ.get("JBRNN_DATA"), reason="JBRNN_DATA does not name the experiments' data"
)


def test_ridge_is_scikit_learns_bayesian_ridge():
    x, y = sample(rows=220, inputs=30, noise=1, function=lambda x: x.sum(axis=1) / 4)
    scaled = (x - x[:200].mean(0)) / x[:200].std(0)
    expected = BayesianRidge().fit(scaled[:200], y[:200]).predict(scaled[200:])
    np.testing.assert_allclose(peers.ridge(x[:200], y[:200], x[200:]), expected, atol=0.02)


def test_the_kernel_alone_has_no_hidden_layer():
    recipe = tables.estimator("kernel", suite.stand_in(), 0)._recipe()
    assert (recipe.kernel, recipe.neurons) == ("auto", ())


def test_a_file_with_the_wrong_checksum_is_refused(tmp_path, monkeypatch):
    (tmp_path / "wheat.RData").write_text("something else")
    monkeypatch.setenv("JBRNN_DATA", str(tmp_path))
    with pytest.raises(ValueError, match="checksum"):
        data.path("wheat.RData")


@needs_data
def test_pcb3038_reaches_its_best_known_value():
    problem = trials.Problem.named("pcb3038:20")
    runs = trials.run(problem, trials.ours(problem, jbrnn.xcm.Options()), range(5))
    assert abs(runs.medians()[0]) < 0.05


@needs_data
def test_the_uci_splits_are_the_published_ones():
    assert data.uci("yacht").test_rows[0][:3].tolist() == [121, 115, 286]


@needs_data
def test_jersey_is_within_one_percent_of_ridge():
    ours, theirs = (
        np.mean([scores.rmse(truth, method(*rest)) for *rest, truth in data.jersey().parts()])
        for method in (lambda x, y, new: jbrnn.predict(fit(x, y), new), peers.ridge)
    )
    assert ours < 1.01 * theirs


def test_the_probit_peer_recovers_the_model_behind_its_data():
    rng, weights, thresholds = (
        np.random.default_rng(0),
        np.array([1.0, -0.5]),
        np.array([-1, 0.3, 1.5]),
    )
    x = rng.normal(size=(20_000, 2)) @ np.array([[1, 0.8], [0, 0.6]])
    y = np.searchsorted(thresholds, x @ weights + rng.normal(size=len(x)))
    found = classes.ordered_probit(x, y, penalty=1e-3)
    np.testing.assert_allclose(np.concatenate(found), np.r_[thresholds, weights], atol=0.04)


@needs_data
@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize(
    ("window", "least"), [(None, 35.3), pytest.param(5, 35.6, marks=pytest.mark.slow)]
)
def test_set5_reaches_its_targets(window, least):
    filters = jbrnn.upscale.fit(data.images("t91"), window=window)
    set5 = data.images("set5")
    assert upscaling.score(functools.partial(jbrnn.upscale.apply, filters), set5) > least
    assert upscaling.score(upscaling.bicubic, set5) == pytest.approx(33.66, abs=0.01)


def test_the_numpy_loop_that_is_timed_does_the_same_work():
    x, y = sample(function=lambda x: x[:, 0] / 4)
    y, settings = y[:, None], {"neurons": 4, "rate": 0.1, "tolerance": 0.1, "standardize": False}
    start = jbrnn.Layers((x[:3, [0, 1, 2, 0]], y[:4]), (np.zeros(4), np.zeros(1)))
    model = jbrnn.baselines.backprop(jax.random.key(0), x, y, start=start, epochs=20, **settings)
    np.testing.assert_allclose(numpy_loop(start, x, y, 0.1, 20, 30), [model.loss, model.missed])
