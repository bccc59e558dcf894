"""The command and the estimators give the same predictions for the same table and seed.

The tables differ in their values and kinds of column, but keep their widths and so compile once.
"""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import jbrnn
from jbrnn import kernels
from jbrnn.likelihoods import Poisson
from jbrnn.sklearn import XCM, BRNNClassifier, BRNNOrdinal, BRNNRegressor
from tests.cases import compilations

pytestmark = pytest.mark.filterwarnings("ignore")

GRADES = ["low", "mid", "high"]
slow = pytest.mark.slow


def untidy(seed, rows):
    """Returns inputs with an identifier, gaps, rare categories and copies, y and the weights."""
    rng = np.random.default_rng(seed)
    rain, days = rng.uniform(-1, 1, rows), 7 * rng.integers(40, size=rows)
    soil = rng.choice(["clay", "sand", "loam"], rows).astype(object)
    soil[:4] = rng.choice(["peat", "silt", "marl"], 4)
    y = np.sin(3 * rain) + (soil == "clay") + days / 300 + rng.normal(0, 0.2, rows)
    frame = pd.DataFrame(
        {
            "rain": np.where(rng.random(rows) < rng.choice([0.01, 0.2]), np.nan, rain.round(3)),
            "soil": soil,
            "sown": (np.datetime64("2021-01-01") + days).astype(str),
            "cost": [f"{cost} kg" for cost in rng.integers(1, 50, rows)],
            "y": y.round(3),
            "w": rng.integers(4, size=rows) + (np.arange(rows) < 4),
        }
    )
    frame = pd.concat([frame, frame.sample(rng.integers(20), random_state=seed)], ignore_index=True)
    frame.insert(0, "plot_id", rng.permutation(len(frame)))
    return frame


MODELS = [
    ("", BRNNRegressor()),
    ("--neurons 3", BRNNRegressor(neurons=3)),
    ("--order low,mid,high --neurons 0", BRNNOrdinal((), order=GRADES)),
    pytest.param("--likelihood classes", BRNNClassifier(), marks=slow),
    pytest.param("--kernel matern52", BRNNRegressor(kernel=kernels.Matern52()), marks=slow),
    pytest.param("--kernel none --members 2", BRNNRegressor(kernel=None, members=2), marks=slow),
    pytest.param("--likelihood student --neurons 2", BRNNRegressor(2, nu=4), marks=slow),
]


@pytest.mark.parametrize(("flags", "estimator"), MODELS)
@pytest.mark.parametrize("table", range(4))
def test_a_fit_predicts_the_same(run, flags, estimator, table):
    rows, seed = np.random.default_rng(table).integers([80, 0], [200, 2**32])
    frame, new = untidy(table, rows), untidy(table + 1, 30).drop(columns=["y", "w"])
    are_classes = not isinstance(estimator, BRNNRegressor)
    if are_classes:
        frame["y"] = np.array(GRADES)[np.digitize(frame.y, [0.3, 1.2])]
    frame.sample(frac=1, random_state=0).to_csv("t.csv", index=False)
    new.to_csv("new.csv", index=False)
    assert run(f"fit t.csv --target y --weights w --seed {seed} --out m.npz {flags}").status == 0
    command = run("predict m.npz new.csv --json").json["predictions"]
    estimator.set_params(random_state=seed).fit(frame.drop(columns=["y", "w"]), frame.y, frame.w)
    if are_classes:
        by_command = [command[f"p_{label}"] for label in estimator.classes_]
        np.testing.assert_allclose(by_command, estimator.predict_proba(new).T, 1e-14)
    else:
        by_command = [command["predicted"], command["sd"]]
        np.testing.assert_array_equal(by_command, estimator.predict(new, return_std=True))


def test_counts_with_an_exposure_predict_the_same(run):
    frame = untidy(0, 100).assign(years=lambda table: 1 + table.w).drop(columns="w")
    frame["y"] = np.random.default_rng(0).poisson(frame.years * np.exp(frame.y))
    frame.to_csv("t.csv", index=False)
    run(
        "fit t.csv --target y --likelihood poisson --exposure years --neurons 0 --predictions p.csv"
    )
    estimator = BRNNRegressor((), likelihood=Poisson(exposure="years"), random_state=0)
    predicted = estimator.fit(inputs := frame.drop(columns="y"), frame.y).predict(inputs)
    np.testing.assert_allclose(pd.read_csv("p.csv").predicted, predicted, 1e-12)


def test_clusters_are_the_same(run):
    frame = untidy(0, 100).drop(columns="y")
    frame.to_csv("t.csv", index=False)
    report = run("cluster t.csv -k 3 --weights w --quick --seed 5 --out labels.csv --json").json
    estimator = XCM(3, quick=True, random_state=5).fit(frame.drop(columns="w"), None, frame.w)
    np.testing.assert_array_equal(report["centers"], estimator.cluster_centers_)
    np.testing.assert_array_equal(pd.read_csv("labels.csv").cluster, estimator.labels_)


def with_rare_categories(common, fold):
    """Each of five folds holds another number of categories that no other fold has."""
    rng = np.random.default_rng(common)
    shop = rng.integers(common, size=len(fold)).astype(str).astype(object)
    for i in range(5):
        shop[np.flatnonzero(fold == i)[:i]] = [f"rare {i} {j}" for j in range(i)]
    rain = rng.uniform(-1, 1, len(fold))
    frame = pd.DataFrame(
        {"shop": "s" + shop, "rain": rain, "wet": np.resize(["a", "b"], len(fold))}
    )
    return frame, np.sin(3 * rain) + (shop == "0") + rng.normal(0, 0.1, len(fold))


@pytest.mark.parametrize(
    ("common", "flags", "estimator"),
    [
        (3, "--neurons 0", BRNNRegressor(())),
        (35, "--neurons 0", BRNNRegressor(())),
        pytest.param(3, "", BRNNRegressor(), marks=slow),
        pytest.param(35, "", BRNNRegressor(), marks=slow),
    ],
)
@pytest.mark.usefixtures("programs_stay")
def test_folds_whose_rare_categories_differ_share_their_programs(run, common, flags, estimator):
    fold = np.arange(200) % 5
    frame, y = with_rare_categories(common, fold)
    estimator.set_params(random_state=0).fit(frame[fold != 4], y[fold != 4])
    for rows in frame[fold == 4], frame[fold != 4]:  # With unknown categories, and without.
        estimator.predict(rows)
    with compilations() as seen:
        predicted = cross_val_predict(estimator, frame, y, cv=PredefinedSplit(fold))
    assert not seen
    frame.assign(y=y, fold=fold).to_csv("t.csv", index=False)
    run(f"cv t.csv --target y --folds fold --out p.csv {flags}")
    np.testing.assert_allclose(pd.read_csv("p.csv").predicted, predicted, atol=1e-9)


def test_spare_features_change_no_linear_fit(monkeypatch):
    frame, y = with_rare_categories(3, np.arange(200) % 5)
    padded = BRNNRegressor((), random_state=0).fit(frame, y)
    monkeypatch.setattr("jbrnn.tables.encoding.spare_features._RARE", 0)
    plain = BRNNRegressor((), random_state=0).fit(frame, y)
    assert (len(padded.means_), len(plain.means_)) == (17, 16)
    np.testing.assert_allclose(padded.predict(frame, True), plain.predict(frame, True), atol=1e-3)


@pytest.mark.parametrize("common", [3, 35])
def test_spare_features_are_not_reported_as_inputs(run, common):
    frame, y = with_rare_categories(common, np.arange(200) % 5)
    model = BRNNRegressor((), prior="input", random_state=0).fit(frame, y).model_
    features = 1 + frame.shop.nunique() + 2
    assert len(model.columns) > features
    assert f"200 rows, {features} inputs" in jbrnn.summary(model)
    assert "spare" not in jbrnn.summary(model)
    assert len(jbrnn.plot.relevance(model, top=100).patches) == features
    frame.assign(y=y).to_csv("t.csv", index=False)
    assert "spare" not in run("fit t.csv --target y --neurons 0 --prior input").out
