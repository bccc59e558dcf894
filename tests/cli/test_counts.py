"""Counts, varying noise and known variances, at the command line and in the estimator."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import jbrnn
from jbrnn.likelihoods import Heteroscedastic, NegativeBinomial, Poisson
from jbrnn.sklearn import BRNNRegressor
from tests.cases import X, Y, fit, rmse, truth

GENERATOR = np.random.default_rng(2)
YEARS, VARIANCES = GENERATOR.uniform(5, 50, 100), GENERATOR.uniform(0.01, 0.4, 100) ** 2
FRAME = pd.DataFrame({"a": X[:, 0], "years": YEARS, "b": X[:, 1], "c": X[:, 2]})
COUNTS = GENERATOR.poisson(YEARS * np.exp(truth(X)))
NOISY = truth(X) + GENERATOR.normal(0, VARIANCES**0.5)


def written(path):
    return pd.read_csv(path)[["predicted", "sd", "lower", "upper"]].T


def moments(p):
    return [p.mean, p.std, *p.interval()]


@pytest.mark.parametrize(
    ("flags", "likelihood"),
    [
        ("poisson --exposure years", Poisson(exposure=1)),
        pytest.param(
            "negative-binomial --exposure 2", NegativeBinomial(exposure=1), marks=pytest.mark.slow
        ),
        ("heteroscedastic", Heteroscedastic()),
    ],
)
def test_the_command_gives_the_librarys_numbers(run, flags, likelihood):
    FRAME.assign(y=COUNTS).to_csv("t.csv", index=False)
    assert (
        run(
            f"fit t.csv --target y --neurons 4 --out m.npz --plot p.png --likelihood {flags}"
        ).status
        == 0
    )
    assert run("predict m.npz t.csv --out p.csv").status == 0
    expected = jbrnn.predictive(fit(FRAME, COUNTS, likelihood=likelihood), FRAME)
    np.testing.assert_allclose(written("p.csv"), moments(expected), rtol=1e-5)


def test_counts_beside_a_random_effect_and_in_folds(run):
    herds = np.arange(100) % 10
    counts = np.random.default_rng(0).poisson(YEARS * np.exp(herds / 5))
    pd.DataFrame({"herd": herds, "years": YEARS, "y": counts}).to_csv("t.csv", index=False)
    flags = "t.csv --target y --likelihood poisson --exposure years --random herd --json"
    report = run(f"cv {flags} --folds 2 --out p.csv").json
    assert report["data"]["exposure"] == "years"
    assert rmse(np.log(written("p.csv").iloc[0] / YEARS), herds / 5) < 0.1


def test_known_variances_reach_the_fit_and_the_intervals(run):
    table = FRAME.drop(columns="years").assign(y=NOISY, v=VARIANCES)
    table.to_csv("t.csv", index=False)
    table.drop(columns="v").to_csv("new.csv", index=False)
    line = "fit t.csv --target y --noise v --neurons 4 --out m.npz --predictions p.csv --json"
    assert run(line).json["data"]["inputs"] == ["a", "b", "c"]
    model = fit(X, NOISY, noise=VARIANCES)
    own = moments(jbrnn.predictive(model, X, noise=VARIANCES))
    np.testing.assert_allclose(written("p.csv"), own, atol=1e-6)
    assert run("predict m.npz t.csv --out q.csv").status == 0
    np.testing.assert_allclose(written("q.csv"), own, atol=1e-6)
    assert "lacks the model's --noise" in run("predict m.npz new.csv --out r.csv").err
    np.testing.assert_allclose(written("r.csv"), moments(jbrnn.predictive(model, X)), atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target a --likelihood poisson", "line 3, column 'a': a count cannot be negative"),
        ("--target y --likelihood poisson --exposure a", "line 3, column 'a': a row with a count"),
        ("--target y --exposure years", "goes with --likelihood poisson"),
        ("--target y --likelihood poisson --exposure y", "another role"),
        ("--target y --noise a", "line 3, column 'a': a known variance"),
        ("--target y --noise years --noise a", "each of the 1 targets"),
        ("--target y --noise years --likelihood student", "normal noise"),
    ],
)
def test_a_mistake_is_named_with_its_place(run, flags, message):
    FRAME.assign(y=COUNTS).to_csv("t.csv", index=False)
    outcome = run(f"fit t.csv {flags}")
    assert outcome.status
    assert message in " ".join(outcome.err.split())


def test_the_estimator_takes_an_exposure_among_mixed_columns():
    frame = FRAME.assign(c=np.where(X[:, 2] > 0, "up", "down"))[["c", "a", "years", "b"]]
    model = BRNNRegressor(4, likelihood=Poisson(exposure="years"), random_state=0).fit(
        frame, COUNTS
    )
    model = pickle.loads(pickle.dumps(model))
    assert rmse(np.log(model.predict(frame) / YEARS), truth(X)) < 0.12
    doubled = frame.assign(years=2 * YEARS)
    np.testing.assert_allclose(model.predict(doubled), 2 * model.predict(frame))
    assert not np.any(np.array(model.predict_interval(frame)) % 1)
    with pytest.raises(ValueError, match="exposure is nan at row 3"):
        model.fit(frame.assign(years=np.where(np.arange(100) == 3, np.nan, YEARS)), COUNTS)
    with pytest.raises(ValueError, match=r"y is -.* at row 1"):
        BRNNRegressor(likelihood="poisson").fit(X, X[:, 0])
    with pytest.raises(ValueError, match="'negative-binomial'"):
        BRNNRegressor(likelihood="counts").fit(X, Y)


def test_the_estimator_keeps_each_rows_variance_with_it():
    model = BRNNRegressor((), random_state=0).fit(X, NOISY, noise=VARIANCES)
    expected = jbrnn.fit(jax.random.key(0), X, NOISY, neurons=(), noise=VARIANCES)
    np.testing.assert_allclose(model.predict(X), jbrnn.predict(expected, X), atol=1e-3)
