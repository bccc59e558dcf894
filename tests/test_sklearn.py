"""The estimators. Small tables of one width share a compilation, so most tests use three inputs."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import base, metrics
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import jbrnn
from jbrnn.sklearn import XCM, BRNNClassifier, BRNNOrdinal, BRNNRegressor
from jbrnn.tables.encoding import matrices
from tests.cases import LINEAR, NEW, X, Y, compilations, rmse, truth

FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
WORDS = np.array(["low", "mid", "high"])
GRADES = WORDS[np.digitize(Y, [0, 0.8])]


@pytest.fixture(autouse=True)
def without_x64():
    with jax.enable_x64(False):
        yield
        assert not jax.enable_x64.value


def regressor(**settings):
    return BRNNRegressor(**{"neurons": 4, "random_state": 0} | settings)


# The checks need a dozen compilations for each estimator.
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        BRNNRegressor(),
        pytest.param(BRNNClassifier(), marks=pytest.mark.slow),
        pytest.param(BRNNOrdinal(), marks=pytest.mark.slow),
        XCM(),
        pytest.param(BRNNRegressor(neurons=()), marks=pytest.mark.slow),
        BRNNClassifier(neurons=()),
    ],
    ids=repr,
)
def test_scikit_learns_checks(estimator):
    expected = {}
    if isinstance(estimator, BRNNOrdinal):
        expected["check_classifiers_classes"] = "Its classes are words that have no order."
    results = check_estimator(
        estimator, expected_failed_checks=expected, on_fail=None, on_skip=None
    )
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert sum(r["status"] == "passed" for r in results) > 40
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


def test_error_bars_are_float64_and_calibrated():
    model = regressor().fit(X + 1e9, Y)
    assert "100 rows" in jbrnn.summary(model.model_)
    mean, std = model.predict(NEW + 1e9, return_std=True)
    low, high = model.predict_interval(NEW + 1e9, 0.9)
    y = truth(NEW) + np.random.default_rng(0).normal(0, 0.1, len(NEW))
    assert mean.dtype == std.dtype == "float64"
    assert rmse(mean, truth(NEW)) < 0.12
    assert 0.8 < np.mean((low < y) & (y < high)) < 0.97
    np.testing.assert_allclose(high - mean, 1.644854 * std, 1e-6)


@pytest.mark.usefixtures("programs_stay")
def test_a_search_over_a_pipeline_compiles_once_and_pickles():
    regressor().fit(X, Y).predict(X)
    grid = {"brnnregressor__random_state": [0, 1], "brnnregressor__patience": [10, 20]}
    with compilations() as seen:
        search = GridSearchCV(make_pipeline(StandardScaler(), regressor()), grid, cv=3).fit(
            FRAME, Y
        )
    assert search.best_score_ > 0.9
    assert not seen
    copy = pickle.loads(pickle.dumps(search))
    np.testing.assert_array_equal(copy.predict(FRAME), search.predict(FRAME))


def test_an_estimator_with_a_custom_network_can_be_copied():
    model = BRNNRegressor(network=LINEAR).fit(X, X[:, 0] + Y / 10)
    (copy := base.clone(model)).__setstate__(model.__getstate__())
    np.testing.assert_array_equal(copy.predict(X), model.predict(X))


def test_weights_are_repeats_and_a_row_of_weight_0_may_hold_anything():
    counts = np.random.default_rng(0).integers(0, 3, 100)
    x, y = np.where(counts[:, None] > 0, X, np.nan), np.where(counts > 0, Y, np.inf)
    weighted = regressor().fit(x, y, sample_weight=counts)
    repeated = regressor().fit(X.repeat(counts, axis=0)[::-1], Y.repeat(counts)[::-1])
    np.testing.assert_array_equal(weighted.predict(NEW), repeated.predict(NEW))


def test_gaps_are_an_error_or_take_the_training_means():
    holed = FRAME.mask(np.arange(300).reshape(100, 3) % 17 == 4)
    with pytest.raises(ValueError, match=r"row 1, column 'b' has no value \(NaN\).*impute="):
        regressor(impute=False).fit(holed, Y)
    model = regressor(impute=True).fit(holed, Y)
    np.testing.assert_allclose(model.means_, holed.mean())
    np.testing.assert_allclose(
        model.predict(holed[:2]), model.predict(holed.fillna(holed.mean()))[:2]
    )
    with pytest.raises(ValueError, match="same order"):
        model.predict(FRAME[["b", "a", "c"]])


def test_pandas_and_polars_frames_are_taken_as_they_are():
    pl = pytest.importorskip("polars")
    days = pd.to_datetime(7 * np.rint(X[:, 1] * 20), unit="D")  # They go round no cycle.
    frame = pd.DataFrame(
        {
            "name": [f"p{i}" for i in range(100)],
            "wet": X[:, 2] > 0,
            "day": days,
            "a": [f"{a} kg" for a in X[:, 0]],
        }
    )
    numbers = np.column_stack([X[:, 2] > 0, 7 * np.rint(X[:, 1] * 20), X[:, 0]])
    expected = regressor().fit(numbers, Y).predict(numbers)
    for given in (frame, pl.from_pandas(frame)):
        with pytest.warns(UserWarning, match="left out 'name'"):
            model = pickle.loads(pickle.dumps(regressor().fit(given, Y)))
        np.testing.assert_array_equal(model.encode(given), numbers)
        np.testing.assert_array_equal(model.predict(given), expected)


def test_categories_have_one_importance_and_may_be_new_or_missing():
    pl = pytest.importorskip("polars")
    frame = pd.DataFrame({"soil": np.where(X[:, 1] > 0, "clay", "sand"), "noise": X[:, 2]})
    model = regressor(neurons=(), prior="input").fit(frame, 2.0 * (X[:, 1] > 0) + X[:, 0] / 10)
    np.testing.assert_allclose(model.feature_importances_, [1, 0], atol=0.02)
    new = pl.DataFrame({"soil": ["clay", "peat", None], "noise": [0.0, 0.0, None]})
    with pytest.warns(UserWarning, match="filled 2 gaps|has 'peat'") as notes:
        found = model.predict(new)
    assert len(notes) == 2
    np.testing.assert_allclose(found, [2, *[2 * np.mean(X[:, 1] > 0)] * 2], atol=0.05)


def test_a_column_of_hundreds_of_categories_is_learned():
    rng = np.random.default_rng(0)
    effects, farms, a = rng.normal(size=200), rng.integers(0, 200, 1200), rng.uniform(-1, 1, 1200)
    frame, y = pd.DataFrame({"farm": pd.Categorical(farms), "a": a}), effects[farms] + np.sin(3 * a)
    model = regressor().fit(frame[:1000], y[:1000] + rng.normal(0, 0.3, 1000))
    seen = np.isin(farms, farms[:1000]) & (np.arange(1200) >= 1000)
    assert rmse(model.predict(frame[seen]), y[seen]) < 0.2  # The best possible is about 0.15.


def test_an_order_holds_inside_wrappers_that_recode_the_labels():
    def probabilities(y, **settings):
        model = BRNNOrdinal((), random_state=0, **settings)
        return cross_val_predict(model, X, y, cv=KFold(2), method="predict_proba")

    by_number = probabilities(np.digitize(Y, [0, 0.8]))
    np.testing.assert_allclose(probabilities(GRADES, order=list(WORDS)), by_number[:, [2, 0, 1]])


def test_the_model_is_the_librarys_with_names(tmp_path):
    estimator = BRNNClassifier(neurons=(), random_state=0).fit(FRAME, GRADES)
    jbrnn.save(tmp_path / "model.npz", estimator.model_)
    with jax.enable_x64():
        labels = jbrnn.predict(jbrnn.load(tmp_path / "model.npz"), FRAME[["c", "b", "a"]])
    np.testing.assert_array_equal(labels, estimator.predict(FRAME))


def test_ordered_classes_keep_scikit_learns_sorted_columns():
    by_number = BRNNOrdinal((), random_state=0).fit(X, np.digitize(Y, [0, 0.8]))
    series = pd.Series(pd.Categorical(GRADES, WORDS, ordered=True))
    for settings, y in ({"order": list(WORDS)}, GRADES), ({}, series):
        model = BRNNOrdinal((), random_state=0, **settings).fit(X, y)
        assert (list(model.order_), list(model.classes_)) == (list(WORDS), sorted(WORDS))
        np.testing.assert_allclose(model.predict_proba(X), by_number.predict_proba(X)[:, [2, 0, 1]])
        assert metrics.log_loss(y, model.predict_proba(X)) < 0.8
    with pytest.raises(ValueError, match=r"from lowest to highest, as order=\[...\]"):
        BRNNOrdinal(()).fit(X, GRADES)
    with pytest.raises(ValueError, match="'high', which is not in order"):
        BRNNOrdinal(order=["low", "mid"]).fit(X, GRADES)


def test_a_fit_that_did_not_converge_warns():
    with pytest.warns(ConvergenceWarning, match="NO_SIGNAL"):
        regressor().fit(X, np.ones(100))


def test_xcm_is_no_worse_than_k_means():
    ours, theirs = XCM(9, random_state=0).fit(X), KMeans(9, n_init=10, random_state=0).fit(X)
    assert ours.inertia_ <= theirs.inertia_
    np.testing.assert_allclose(-ours.score(X), ours.inertia_)
    np.testing.assert_array_equal(ours.transform(X).argmin(axis=1), ours.labels_)


def test_xcm_by_cosines():
    x, weights = X.copy(), np.ones(len(X))
    x[7], weights[7] = 0, 0
    ours = XCM(4, metric="cosine", quick=True, random_state=0).fit(x, sample_weight=weights)
    cosines = cosine_similarity(rest := np.delete(x, 7, axis=0), ours.cluster_centers_)
    np.testing.assert_array_equal(ours.labels_, np.insert(cosines.argmax(axis=1), 7, -1))
    np.testing.assert_allclose(ours.transform(rest) ** 2, 2 - 2 * cosines, atol=1e-12)
    np.testing.assert_allclose(-ours.score(3 * rest), ours.inertia_)
    again = pickle.loads(pickle.dumps(ours))
    np.testing.assert_array_equal(again.memberships(rest).argmax(axis=1), cosines.argmax(axis=1))
    for call in ours.predict, ours.fit:
        with pytest.raises(ValueError, match="only zeros in row 7,"):
            call(x)


def test_xcm_takes_its_options_from_one_place():
    options = jbrnn.xcm.Options.quick(rounds=1)
    assert (ours := XCM(4, options=options).fit(X)).model_.rounds == ours.n_iter_ == 1
    with pytest.raises(ValueError, match="quick and stages exclude each other"):
        XCM(quick=True, stages=2).fit(X)


def test_xcm_takes_a_large_narrow_array_as_it_is(monkeypatch):
    monkeypatch.setattr(matrices, "LEAST_VALUES", X.size)
    x = X.astype(np.float16)
    ours = XCM(4, quick=True, random_state=0).fit(x)
    assert ours.model_.centers.dtype == np.float32
    np.testing.assert_array_equal(ours.predict(x), ours.labels_)
    np.testing.assert_array_equal(ours.predict(x[:5]), ours.labels_[:5])
    np.testing.assert_allclose(-ours.score(x), ours.inertia_, rtol=1e-6)
    x[0, 0] = np.nan
    with pytest.warns(UserWarning, match="filled 1 gap"):
        assert ours.fit(x).model_.centers.dtype == np.float64
