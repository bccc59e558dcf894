import jax
import numpy as np
import pytest

import jbrnn
from jbrnn import Status, compat
from tests.cases import fit, reference

TALL = reference("tall")


def preset(r=TALL, **settings):
    settings = {"neurons": r["neurons"], "theta": r["theta0"]} | settings
    return compat.brnn(jax.random.key(0), r["x"], r["y"], **settings)


def assert_as_in_r(model, r, expected):
    assert model.epochs == expected["epochs"]
    np.testing.assert_allclose(compat.coef(model), expected["theta"], atol=1e-8, rtol=0)
    np.testing.assert_allclose(jbrnn.predict(model, r["x"]), expected["fitted"], atol=1e-8)
    found = model.alpha["shared"], model.beta, model.gamma
    np.testing.assert_allclose(found, [expected[name] for name in ("alpha", "beta", "gamma")], 1e-8)


@pytest.mark.parametrize("solver", ["primal", "dual"])
@pytest.mark.parametrize("name", ["tall", "one_input", "wide"])
def test_rs_results_are_reproduced(name, solver):
    r = reference(name)
    model = preset(r, solver=solver)
    assert_as_in_r(model, r, r["fits"][-1])
    for shorter in r["fits"]:  # Each passes through the same epochs, so the history holds it.
        then = jax.tree.map(lambda a, last=shorter["epochs"] - 1: a[last], model.history)
        found = then.alpha["shared"], then.beta, then.gamma
        np.testing.assert_allclose(found, [shorter[k] for k in ("alpha", "beta", "gamma")], 1e-8)


def test_the_epoch_limit_stops_where_r_stops():
    expected = TALL["fits"][-2]
    model = preset(epochs=expected["max_epochs"])
    assert_as_in_r(model, TALL, expected)
    assert model.status == Status.EPOCH_LIMIT


def test_each_stopping_rule_acts():
    assert preset(change=1).epochs < preset().epochs < preset(change=1e-6).epochs
    flat = preset(min_grad=1e9)
    assert (flat.status, flat.epochs) == (Status.CONVERGED, 1)
    stalled = preset(mu=1e-9, mu_max=1e-8)
    assert stalled.status == Status.STALLED
    last = int(stalled.epochs) - 1
    np.testing.assert_allclose(stalled.rmse, stalled.history.rmse[last - 1])  # The last accepted.


def test_gamma_near_n_is_reported():
    assert preset(reference("wide")).status == Status.INTERPOLATING


def test_without_normalizing_the_weights_act_on_the_raw_data():
    model = preset(normalize=False, theta=None)
    w, b, *rows = np.array(compat.coef(model)).reshape(TALL["neurons"], -1).T
    expected = np.tanh(np.array(TALL["x"]) @ np.array(rows) + b) @ w
    np.testing.assert_allclose(jbrnn.predict(model, TALL["x"]), expected)


def test_the_start_takes_rs_root():
    model = preset(theta=None, mu=2, mu_max=1)  # No step is tried, so the start is returned.
    lengths = np.linalg.norm(model.params.weights[0], axis=0)
    np.testing.assert_allclose(lengths, 0.7 * TALL["neurons"] ** (1 / len(TALL["y"])))


def test_float32_comes_close():
    r = TALL | {name: np.array(TALL[name], np.float32) for name in "xy"}
    found = jbrnn.predict(preset(r), r["x"])
    np.testing.assert_allclose(found, TALL["fits"][-1]["fitted"], atol=0.01 * r["y"].std())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"theta": [0.1, 0.2]}, "theta must have shape"),
        ({"theta": np.full(len(TALL["theta0"]), np.nan)}, "theta holds NaN"),
        ({"mu_inc": 1}, "mu_inc"),
        ({"mu": 0}, "mu must"),
        ({"normalize": "no"}, "normalize"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        preset(**settings)


def test_coef_refuses_a_network_that_r_does_not_have():
    with pytest.raises(ValueError, match=r"model\.params"):
        compat.coef(fit())
