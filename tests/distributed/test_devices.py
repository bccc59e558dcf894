"""Ordinary arrays on several devices give what they give on one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jbrnn
from jbrnn import distributed, xcm
from jbrnn.likelihoods import Categorical
from tests.cases import NEW, compilations, sample
from tests.distributed.shared import (
    BRIEF,
    CURVE,
    GRADES,
    KEY,
    LLOYD,
    SETTINGS,
    X,
    Y,
    alone,
    assert_same,
    clusters_alone,
    devices,
)

FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
CASES = {
    "custom": (X, Y, {"neurons": None, "network": CURVE, "validation": (X[:5], Y[:5])}),
    "classes": (FRAME, GRADES, {"likelihood": Categorical()}),
    "wide": (*sample(rows=9, inputs=30), {"weights": np.arange(1, 10)}),
}


@functools.cache
def expected(case):
    x, y, settings = CASES[case]
    return jbrnn.fit(KEY, x, y, **SETTINGS | settings)


@pytest.mark.parametrize(
    ("case", "count"), [("custom", 4), ("custom", 8), ("classes", 4), ("classes", 8), ("wide", 4)]
)
def test_rows_that_do_not_divide(case, count):
    x, y, settings = CASES[case]
    actual = distributed.fit(KEY, x, y, devices=devices(count), **SETTINGS | settings)
    assert_same(actual, expected(case))
    assert actual.covariance.form_name == ("dual" if case == "wide" else "primal")


def test_the_model_is_an_ordinary_one_and_other_values_compile_nothing(programs_stay):
    model = distributed.fit(KEY, jnp.asarray(X), Y.tolist(), **SETTINGS)
    assert model.beta.devices() == {jax.devices()[0]}
    np.testing.assert_allclose(jbrnn.predict(model, NEW), jbrnn.predict(alone(), NEW), atol=1e-7)
    with compilations() as again:
        other = distributed.fit(KEY, X[::-1], -Y, **SETTINGS)
    assert not again
    assert other.log_evidence != model.log_evidence


def test_the_default_size_follows_all_rows_and_not_the_padding():
    rows = distributed.sources.Piece(*sample(rows=383), None)
    processes = distributed.processes.Processes.of(None)
    runner = distributed.network_checkpoints.NetworkRunner(processes, rows, "rows", None, 0)
    representative = runner.check_rows(distributed.row_summaries.Expectations())
    parsed, _ = distributed.networks._parse(KEY, representative, runner, {}, has_gaps=False)
    assert parsed.spec.mean_function.neurons == (8,)  # One more row would make it 16.


def test_clusters_of_rows_that_are_sketched():
    x = np.random.default_rng(0).normal(size=(4099, 2))
    actual = distributed.cluster(KEY, x, 4, options=LLOYD)
    assert_same(actual, xcm.fit(KEY, x, 4, options=LLOYD))
    few = distributed.cluster(KEY, np.resize(x[:3], x.shape), 4, options=LLOYD)
    assert few.status == jbrnn.Status.FEW_DISTINCT_ROWS
    np.testing.assert_allclose(np.sort(few.sizes), [0, 1366, 1366, 1367])


def test_starts_dealt_out():
    actual = distributed.cluster(KEY, X, 4, options=BRIEF, over="starts", devices=devices(3))
    assert_same(actual, clusters_alone())


def test_members_dealt_out():
    actual = distributed.fit(KEY, X, Y, members=3, over="members", devices=devices(2), **SETTINGS)
    assert_same(actual, jbrnn.fit(KEY, X, Y, members=3, **SETTINGS))


def test_folds_dealt_out():
    actual = distributed.cross_validate(KEY, X, Y, folds=3, devices=devices(2), **SETTINGS)
    assert_same(actual, jbrnn.cross_validate(KEY, X, Y, folds=3, **SETTINGS))


def test_traits_dealt_out_keep_the_columns_names_and_checks():
    fit = distributed.spread(jbrnn.fit, (None, None, 1), devices=devices(2))
    traits = np.column_stack([Y, X[:, 2] + Y, -Y])
    models = fit(KEY, FRAME, traits, **SETTINGS)
    for index, y in enumerate(traits.T):
        model = jax.tree.map(lambda a, i=index: a[i], models)
        assert_same(model, jbrnn.fit(KEY, FRAME, y, **SETTINGS))
    with pytest.raises(ValueError, match="x holds NaN at row 0"):
        fit(KEY, X * np.nan, traits)


def test_spread_is_vmap_under_jit_and_for_keys():
    def work(key, pair, name="sum"):
        return {name: jax.random.normal(key) + pair[0] @ pair[1]}

    arguments, in_axes = (jax.random.split(KEY, 11), (X[:11], X[11])), (0, (0, None))
    expected = jax.vmap(work, in_axes)(*arguments)
    assert_same(distributed.spread(work, (*in_axes, None))(*arguments, "sum"), expected)
    assert_same(jax.jit(distributed.spread(work, in_axes))(*arguments), expected)
    with pytest.raises(ValueError, match="one length"):
        distributed.spread(jnp.add)(X, X[:5])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"devices": 99}, "from 1 to the"),
        ({"devices": "all"}, "must be a count"),
        ({"devices": []}, "must be a count"),
        ({"over": "folds"}, "over must be one of"),
        ({"over": "members"}, "needs an ensemble"),
        ({"axis_name": "rows"}, "its own axis"),
        ({"y": None}, "needs y"),
        ({"y": Y[1:]}, "x has 49 and y has 48"),
        ({"y": np.where(Y[7] == Y, np.nan, Y)}, "y holds NaN at row 7"),
        ({"x": X[:1], "y": Y[:1]}, "at least 2 rows"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"weights": np.zeros(49)}, "add up to 0"),
        ({"weights": -np.ones(49)}, "Row 0 has weight -1"),
        ({"y": GRADES}, "not a number"),
        ({"y": GRADES, "likelihood": Categorical(labels=["low", "mid"])}, "'high' at row 0"),
        ({"y": np.zeros(49), "likelihood": Categorical()}, "1 distinct values"),
    ],
)
def test_mistakes(changes, message):
    with pytest.raises(ValueError, match=message):
        distributed.fit(KEY, **{"x": X, "y": Y} | changes)


def test_more_mistakes():
    with pytest.raises(TypeError, match="neuron"):
        distributed.fit(KEY, X, Y, neuron=3)
    with pytest.raises(ValueError, match="axis_name"):
        jax.jit(lambda: distributed.fit(KEY, X, Y))()
    with pytest.raises(ValueError, match=r"k is 50 and x has shape \(49, 3\)"):
        distributed.cluster(KEY, X, 50)
    with jax.enable_x64(False), pytest.raises(ValueError, match="float32 cannot hold"):
        distributed.fit(KEY, X + 1e9, Y)
