"""The default estimators on tables that could fool them.

Most tables have four inputs and at most 256 distinct rows, and so share a compilation.
"""

import os
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import metrics
from sklearn.exceptions import ConvergenceWarning

import jbrnn
from experiments import suite
from jbrnn.brnn import plan
from jbrnn.pipeline import outliers
from jbrnn.sklearn import XCM, BRNNClassifier, BRNNRegressor
from tests.cases import rmse

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # The notes on gaps and dates.

TRAIN, NEW = slice(200), slice(200, None)
SEEDS = range(3)


def table(seed, noise=0.3):
    """Returns 4,000 rows of a line in the first input and a wave in the second."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((4000, 4))
    return x, 2 * x[:, 0] + np.sin(2 * x[:, 1]) + noise * rng.standard_normal(4000)


def labelled(seed, rows=4000, intercept=0.0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 4))
    return x, rng.binomial(1, special.expit(intercept + 1.5 * x[:, 0]))


def regressor(*data, **settings):
    return BRNNRegressor(random_state=0, **settings).fit(*data)


def classifier(*data):
    return BRNNClassifier(random_state=0).fit(*data)


def intervals(model, x, y):
    """Returns the share of y that the 95% intervals cover, and their mean width."""
    low, high = model.predict_interval(x)
    return np.mean((low <= y) & (y <= high)), np.mean(high - low)


@pytest.mark.parametrize("scale", [1e-4, 0.1, 50])
def test_only_the_ratios_of_the_weights_matter(scale):
    x, y = table(0)
    ratios = 1 + np.arange(200) % 3
    expected = regressor(x[TRAIN], y[TRAIN], ratios).predict(x[NEW], return_std=True)
    scaled = regressor(x[TRAIN], y[TRAIN], scale * ratios).predict(x[NEW], return_std=True)
    np.testing.assert_allclose(scaled, expected, atol=0.01)


def test_a_few_heavy_rows_do_not_decide_the_intervals():
    x, y = table(1)
    weights = np.where(np.arange(200) < 5, 20, 1)
    assert 0.9 < intervals(regressor(x[TRAIN], y[TRAIN], weights), x[NEW], y[NEW])[0] < 0.99


def test_labels_that_were_pasted_three_times_count_once():
    x, y = labelled(0)
    once = classifier(x[TRAIN], y[TRAIN]).predict_proba(x[NEW])
    thrice = classifier(np.tile(x[TRAIN], (3, 1)), np.tile(y[TRAIN], 3)).predict_proba(x[NEW])
    np.testing.assert_allclose(thrice, once, atol=0.01)
    assert metrics.log_loss(y[NEW], thrice) < 0.58


def test_repeats_that_arise_by_chance_count_in_full():
    """Four binary inputs have 16 cells. With 250 rows in each, their rates are known to 0.03."""
    rng = np.random.default_rng(0)
    cells = (np.arange(16)[:, None] >> np.arange(4)) % 2
    rates, cell = rng.uniform(0.05, 0.95, 16), np.arange(4000) % 16
    model = classifier(cells[cell], rng.binomial(1, rates[cell]))
    assert rmse(model.predict_proba(cells)[:, 1], rates) < 0.05


def test_weights_that_undo_a_sampling_give_the_true_rate():
    losses, rates = [], []
    for seed in SEEDS:
        x, y = labelled(seed, rows=40_000, intercept=-4)
        rows = np.concatenate([np.flatnonzero(y == label)[:100] for label in (0, 1)])
        weights = np.where(y[rows] == 1, 1, 1 / y.mean() - 1)
        p = classifier(x[rows], y[rows], weights).predict_proba(x[-4000:])[:, 1]
        losses.append(metrics.log_loss(y[-4000:], p))
        rates.append(p.mean() / y.mean())
    assert np.median(losses) < 0.16
    assert 0.6 < np.median(rates) < 1.6


def test_the_logarithm_is_taken_for_relative_noise_but_not_for_a_floor():
    errors = []
    for seed in SEEDS:
        rng, x = np.random.default_rng(100 + seed), table(seed)[0]
        amount = 50 * rng.lognormal(0.8 * x[:, 0], 0.3)
        assert regressor(x[TRAIN], amount[TRAIN]).model_.y_scaling.ceiling > 0
        y = np.maximum(amount * rng.binomial(1, special.expit(2 * x[:, 0])), 0.01)
        model = regressor(x[TRAIN], y[TRAIN])
        assert model.model_.y_scaling.ceiling == 0
        errors.append(rmse(model.predict(x[NEW]), y[NEW]))
    assert np.median(errors) < 50


def test_a_wild_new_cell_is_marked_and_a_trend_extends_for_one_range():
    x, y = table(0)
    model = regressor(x[TRAIN], y[TRAIN])
    far = x[TRAIN, 0].max() + 0.95 * np.ptp(x[TRAIN, 0])
    new = np.array([[1000, 0, 0, 0], [far, 0, 0, 0], [0, 0, 0, 0]])
    (mean, _), (low, high) = model.predict(new, return_std=True), model.predict_interval(new)
    assert abs(mean[0]) < 60
    assert low[0] < 0 < 2000 < high[0]  # It may be a typing error, or the line may go on.
    assert mean[1] == pytest.approx(2 * far, rel=0.15)
    assert model.outside(new).tolist() == [True, True, False]


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize("cells", [[999], [1e6], [-999_999, 999_999]])
def test_wild_training_cells_do_not_hide_their_input(cells, column):
    x, y = table(0, noise=0.1)
    x[: len(cells), column] = cells
    model = regressor(x[TRAIN], y[TRAIN])
    assert rmse(model.predict(x[NEW]), y[NEW]) < 0.3
    x[NEW, column] = np.nan
    assert rmse(model.predict(x[NEW]), y[NEW]) < [2.2, 0.8][column]  # What the input explains.
    assert intervals(model, x[NEW], y[NEW])[0] > 0.88


@pytest.mark.parametrize(("offset", "cells"), [(0, [999]), (50, [999]), (0, [-999] * 4)])
def test_wild_targets_do_not_decide_the_fit(offset, cells):
    x, y = table(0)
    y += offset
    y[: len(cells)] = cells
    with pytest.warns(UserWarning, match="such as -?999, so its noise is taken to be Student's t"):
        model = regressor(x[TRAIN], y[TRAIN])
    assert rmse(model.predict(x[NEW]), y[NEW]) < 0.36
    assert 0.9 < intervals(model, x[NEW], y[NEW])[0] < 0.99


def test_far_targets_that_an_input_explains_are_no_outliers():
    x, y = table(0)
    x[:, 3] = np.arange(4000) % 70 == 0
    y += 1000 * x[:, 3]
    assert rmse(regressor(x[TRAIN], y[TRAIN]).predict(x[NEW]), y[NEW]) < 0.4


def test_far_targets_that_lie_together_or_in_a_long_tail_are_no_outliers():
    rng = np.random.default_rng(0)
    x, noise = rng.uniform(size=(2000, 2)), rng.normal(size=2000)
    assert outliers.noise_for(x, noise + 1000 * (x > 0.88).all(axis=1)) is None
    assert outliers.noise_for(x, np.exp(3 * noise)) is None


def test_a_gap_in_new_rows_widens_the_interval_by_what_the_input_does():
    x, y = table(0)
    model = regressor(x[TRAIN], y[TRAIN])
    complete = intervals(model, x[NEW], y[NEW])[1]
    covered, width = intervals(model, np.where([1, 0, 0, 0], np.nan, x[NEW]), y[NEW])
    assert covered > 0.88
    assert width == pytest.approx(2 * 1.96 * np.hypot(2, 0.3), rel=0.15)
    useless = intervals(model, np.where([0, 0, 1, 0], np.nan, x[NEW]), y[NEW])[1]
    assert useless == pytest.approx(complete, rel=0.1)
    again = pickle.loads(pickle.dumps(model))
    assert intervals(again, np.where([1, 0, 0, 0], np.nan, x[NEW]), y[NEW])[1] == width


def test_a_gap_in_new_rows_makes_a_classifier_unsure():
    x, y = labelled(0, intercept=-2)
    p = classifier(x[TRAIN], y[TRAIN]).predict_proba(np.where([1, 0, 0, 0], np.nan, x[NEW]))
    assert p[:, 1].mean() == pytest.approx(y[TRAIN].mean(), abs=0.03)


@pytest.mark.parametrize("kind", ["gaps", "noisy"])
def test_the_intervals_hold_for_each_kind_of_row(kind):
    results = []
    for seed in SEEDS:
        rng, (x, y) = np.random.default_rng(100 + seed), table(seed)
        is_marked = rng.random(len(y)) < 0.18
        if kind == "gaps":  # Their indicator is the fourth feature.
            x = x[:, :3]
            x[is_marked, 0] = np.nan
        else:
            x[:, 3] = is_marked
            y += is_marked * rng.normal(0, 1.5, len(y))
        model = regressor(x[:250], y[:250])
        x, y, is_marked = x[250:], y[250:], is_marked[250:]
        marked = intervals(model, x[is_marked], y[is_marked])
        results.append([marked[0], *intervals(model, x[~is_marked], y[~is_marked])])
    marked, others, width = np.median(results, axis=0)
    assert min(marked, others) > 0.88
    assert width < 1.7


def test_a_date_gives_its_weekday():
    rng, days = np.random.default_rng(0), pd.date_range("2024-03-01", periods=260)
    y = 0.2 * np.arange(260) + 15 * (days.day_of_week >= 5) + rng.normal(0, 2, 260)
    x = pd.DataFrame({"day": days})
    assert rmse(regressor(x[TRAIN], y[TRAIN]).predict(x[NEW]), y[NEW]) < 2.6


@pytest.mark.parametrize(
    ("step", "period", "cycle"), [("7D", 365.25, "season"), ("37min", 1, "hour")]
)
def test_a_date_gives_its_season_and_a_time_its_hour(step, period, cycle):
    rng, times = np.random.default_rng(0), pd.date_range("2019-05-06", periods=260, freq=step)
    days = np.array((times - times[0]) / pd.Timedelta("1D"))
    y = 10 * np.cos(2 * np.pi * days / period) + rng.normal(size=260)
    x = pd.DataFrame({"when": times, "other": rng.normal(size=260)})
    model = regressor(x[TRAIN], y[TRAIN])
    assert model.model_.columns == ("when", "other", f"when={cycle} (sin)", f"when={cycle} (cos)")
    assert rmse(model.predict(x[NEW]), y[NEW]) < 1.3


@pytest.mark.parametrize(
    ("unit", "shops", "visits", "has_blocks"),
    [
        (32, 150, 4, False),
        pytest.param(512, 1000, 4, False, marks=pytest.mark.slow),
        pytest.param(512, 250, 8, True, marks=pytest.mark.slow),
    ],
)
def test_every_shop_gets_its_effect_in_a_large_table(
    monkeypatch, request, unit, shops, visits, has_blocks
):
    if shops * visits > 1000:
        request.getfixturevalue("optimized")
    monkeypatch.setattr(plan, "_UNIT", unit)
    rng, shop = np.random.default_rng(0), np.arange((visits + 2) * shops) % shops
    old, new = slice(visits * shops), slice(visits * shops, None)
    x = pd.DataFrame({"floor": rng.normal(size=len(shop)), "shop": shop.astype(str)})
    x["shop"] = "shop " + x.shop
    y = np.array(x.floor + rng.normal(size=shops)[shop] + rng.normal(0, 0.3, len(shop)))
    model = regressor(x[old], y[old])
    assert "inducing rows" in jbrnn.summary(model.model_)
    assert ("local blocks" in jbrnn.summary(model.model_)) == has_blocks
    means = np.reshape(y - x.floor.to_numpy(), (-1, shops))[:visits].mean(axis=0)
    by_means = rmse((x.floor + means[shop])[new], y[new])
    assert rmse(model.predict(x[new]), y[new]) < 1.05 * by_means
    assert 0.9 < intervals(model, x[new], y[new])[0] < 0.99


@pytest.mark.slow  # test_coverage.py has such a function on 380 rows, in blocks too.
@pytest.mark.usefixtures("optimized")
def test_thousands_of_rows_without_noise_have_finite_intervals_that_cover():
    x = np.random.default_rng(0).uniform(size=(3000, 4))
    y = 30 * x[:, 0] * (2 + x[:, 1]) - 25 * np.log(x[:, 2] + 0.2) * x[:, 3]
    model = regressor(x[:2000], y[:2000])
    assert model.model_.status == jbrnn.Status.CONVERGED
    assert rmse(model.predict(x[2000:]), y[2000:]) < 0.05
    covered, width = intervals(model, x[2000:], y[2000:])
    assert covered > 0.9
    assert width < 0.2


def test_more_categories_than_a_network_can_take_get_sparse_effects_or_are_refused():
    x = pd.DataFrame({"code": [f"c{i // 2}" for i in range(10_002)]})
    rng = np.random.default_rng(0)
    y = np.repeat(rng.normal(size=5001), 2) + rng.normal(size=10_002)
    with pytest.raises(ValueError, match="'code' has 5,001 categories"):
        BRNNRegressor(kernel=None).fit(x, y)
    means = y.reshape(-1, 2).mean(axis=1)
    np.testing.assert_allclose(regressor(x, y).predict(x[::2]), 2 / 3 * means, atol=0.15)


def test_a_masked_input_is_a_gap_and_any_other_masked_value_an_error():
    x, y = (a[TRAIN] for a in table(0))
    mask = np.arange(800).reshape(200, 4) % 97 == 0
    masked, with_gaps = np.ma.array(np.where(mask, -999, x), mask=mask), np.where(mask, np.nan, x)
    expected = regressor(with_gaps, y).predict(with_gaps)
    np.testing.assert_array_equal(regressor(masked, y).predict(masked), expected)
    hidden = np.ma.array(np.ones(200), mask=mask[:, 0])
    for data in (x, hidden * y), (x, y, hidden):
        with pytest.raises(ValueError, match="NaN"):
            regressor(*data)
    with pytest.raises(ValueError, match="has no value"):
        XCM(3, impute=False).fit(masked)


@pytest.mark.usefixtures("optimized")
@pytest.mark.skipif("JBRNN_DATA" not in os.environ, reason="The table is in JBRNN_DATA.")
@pytest.mark.slow
def test_a_real_table_keeps_all_of_its_distinct_rows():
    """On this table, XLA rounds two uses of a scaled value differently."""
    task = suite.load("cpu.act")
    train, test = task.splits()[0]
    model = regressor(task.x.iloc[train], task.y[train])
    assert rmse(model.predict(task.x.iloc[test]), task.y[test]) < 0.15 * task.y.std()


def test_intervals_hold_where_no_input_tells_the_rows_apart():
    """A left-out prediction is then a multiple of the row's own error."""
    y = np.random.default_rng(0).standard_normal(4000)
    x = table(0)[0]
    x[:, 1:], x[:, 0] = 0, np.arange(4000) == 0
    with pytest.warns(ConvergenceWarning, match="NO_SIGNAL"):
        model = regressor(x[TRAIN], y[TRAIN])
    assert 0.92 < intervals(model, x[NEW], y[NEW])[0] < 0.98
