"""Bad input is refused at the entry point, with the argument, the place and the remedy."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jbrnn
from jbrnn.core import checks
from tests.cases import LINEAR, X, Y, fit


def changed(values, index, value):
    copy = np.array(values, dtype=object if isinstance(value, str | None) else float)
    copy[index] = value
    return copy


def frame(values):
    return pd.DataFrame(values, columns=["a", "b", "c"])


def network(init=LINEAR.init, apply=LINEAR.apply):
    return {"neurons": None, "network": jbrnn.Network(init, apply)}


BAD = {
    r"at least 2 rows.*\(0, 3\).*\(0,\)": {"x": X[:0], "y": Y[:0]},
    r"at least 2 rows.*\(1, 3\).*\(1,\)": {"x": X[:1], "y": Y[:1]},
    r"same number of rows.*\(100, 3\).*\(99,\)": {"y": Y[:99]},
    r"x must have shape.*\(100, 0\)": {"x": X[:, :0]},
    r"x must have shape.*\(100, 3, 1\)": {"x": X[..., None]},
    r"y must have shape.*\(100, 3, 1\)": {"y": X[..., None]},
    r"x holds NaN at row 7, column 2\. Fill": {"x": changed(X, (7, 2), np.nan)},
    r"x holds infinity at row 7, column 1 \('b'\)": {"x": frame(changed(X, (7, 1), -np.inf))},
    r"x holds NaN at row 3, column 0": {"x": changed(X, (3, 0), None)},
    r"x holds NaN at row 0, column 0 \(and in 299 more": {"x": np.ma.masked_less(X, 9)},
    r"y holds NaN at row 4\..*`weights`": {"y": changed(Y, 4, np.nan)},
    r"x holds 'n/a' at row 2, column 2 \('c'\)": {"x": frame(changed(X, (2, 2), "n/a"))},
    r"real numbers, not of complex": {"y": Y * 1j},
    r"rows of x must all have the same length": {"x": [[1, 2], [3]], "y": [1, 2]},
    r"x is sparse": {"x": scipy.sparse.csr_array(X)},
    r"weights are counts.*Row 5 has weight -1": {"weights": changed(np.ones(100), 5, -1)},
    r"weights are counts.*Row 5 has weight nan": {"weights": changed(np.ones(100), 5, np.nan)},
    r"weights are counts.*add up to 1;": {"weights": np.full(100, 0.01)},
    r"weights must have shape \(100,\)": {"weights": np.ones(99)},
    r"neurons must be a Python integer.*not 0": {"neurons": 0},
    r"neurons must be a Python integer.*not 2.5": {"neurons": 2.5},
    r"prior must be one of 'layer', 'shared'": {"prior": "layers"},
    r"solver must be one of": {"solver": "fast"},
    r"not both": {"network": LINEAR},
    r"network must be a jbrnn.Network": {"neurons": None, "network": LINEAR.apply},
    r"one output for each row.*it gave \(1, 3\)": network(apply=lambda w, x: x * w[None]),
    r"floating-point arrays": network(init=lambda key, x: {"count": 3}),
    r"options must be a jbrnn.Options": {"options": {"epochs": 5}},
    r"epochs must be a Python integer": {"options": jbrnn.Options(epochs=0)},
    r"epochs can be at most 1,000,000": {"options": jbrnn.Options(epochs=10**9)},
    r"tolerance must be one number": {"options": jbrnn.Options(tolerance=float("nan"))},
    r"occam must be one number in \[0, 1\]": {"options": jbrnn.Options(occam=2)},
    r'primal form.*5,000,001 parameters needs.*GB.*solver="auto"': {
        "neurons": 10**6,
        "solver": "primal",
    },
    r"iterative form for 500,000 rows.*GB.*fewer neurons": {
        "x": np.arange(500_000.0),
        "y": np.arange(500_000.0),
        "neurons": 10**8,
    },
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused(message):
    with pytest.raises(ValueError, match=message):
        fit(**BAD[message])


@pytest.mark.parametrize("key", [0, None, X, "many"])
def test_the_key_must_be_one_key(key):
    key = jax.random.split(jax.random.key(0)) if isinstance(key, str) else key
    with pytest.raises(ValueError, match=r"jax\.random\.key\(0\)"):
        jbrnn.fit(key, X, Y)


def test_a_misspelt_or_positional_setting_is_an_error():
    with pytest.raises(TypeError, match="neuron"):
        fit(neuron=4)
    with pytest.raises(TypeError, match="positional"):
        jbrnn.fit(jax.random.key(0), X, Y, 4)
    with pytest.raises(TypeError, match="epoch"):
        jbrnn.Options(epoch=4)


@pytest.mark.parametrize(
    ("x", "y", "place"),
    [
        (X + np.array([0, 1e9, 0]), Y, "column 1 of x"),
        (X, Y + 1e9, "in y"),
        (X * 1e39, Y, "column 0 of x"),
        (X, Y * 1e-44, "in y"),
        (np.arange(100) + 2**40, Y, "column 0 of x"),
    ],
)
def test_what_float32_cannot_hold_asks_for_x64(x, y, place):
    with jax.enable_x64(False), pytest.raises(ValueError, match=f"{place}.*Enable x64"):
        fit(x, y)


def test_weights_on_the_device_do_not_hide_what_float32_cannot_hold():
    y, weights = changed(Y, 0, np.nan), jax.device_put(np.arange(100) > 0)
    with jax.enable_x64(False):
        assert checks.table(X, y, weights).y.shape == (100,)
        with pytest.raises(ValueError, match="Enable x64"):
            checks.table(X, y + 1e9, weights)


@pytest.mark.parametrize("column", [np.full(100, 1e9 + 0.1), np.arange(100) + 1e6, X[:, 0] * 1e6])
def test_what_float32_can_hold_is_let_in(column):
    with jax.enable_x64(False):
        np.testing.assert_allclose(checks.table(column, Y, None).x, column, rtol=1e-7)


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        ("f4", "f4", "f4"),
        ("f4", "i8", "f4"),
        ("f2", "?", "f4"),
        ("f4", "f8", "f8"),
        ("i1", "?", "f8"),
    ],
)
def test_the_widest_float_sets_the_precision(x, y, expected):
    assert checks.table(X.astype(x), Y.astype(y), np.ones(100)).dtype == expected
