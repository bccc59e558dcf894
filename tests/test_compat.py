import jax
import numpy as np
import pytest

import jbrnn
from jbrnn import Status, compat
from tests.cases import fit, reference, sample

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


@pytest.mark.parametrize("solver", ["primal", "dual"])
def test_rs_extended_results_are_reproduced(solver):
    r = reference("extended")
    settings = dict(zip(("neurons1", "neurons2"), r["neurons"], strict=True), theta=r["theta0"])
    model = compat.brnn_extended(
        jax.random.key(0), r["x"], r["y"], r["z"], solver=solver, **settings
    )
    last, both = r["fits"][-1], np.column_stack([r["x"], r["z"]])
    assert model.epochs == last["epochs"]
    np.testing.assert_allclose(compat.coef(model), last["theta"], atol=1e-8, rtol=0)
    np.testing.assert_allclose(jbrnn.predict(model, both), last["fitted"], atol=1e-8)
    for shorter in r["fits"]:
        then = jax.tree.map(lambda a, last=shorter["epochs"] - 1: a[last], model.history)
        found = then.alpha["x"], then.alpha["z"], then.beta
        np.testing.assert_allclose(found, [*shorter["alpha"], shorter["beta"]], 1e-8)


def test_the_ordinal_preset_recovers_the_thresholds():
    x, latent = sample(rows=3000, noise=1, function=lambda x: 2 * np.tanh(2 * x[:, 0] - x[:, 1]))
    y = 1 + np.digitize(latent, [-1, 0.5, 3.1])
    model = compat.brnn_ordinal(jax.random.key(0), x, y)
    assert (model.status, model.classes) == (Status.CONVERGED, (1, 2, 3, 4))
    np.testing.assert_allclose(np.diff(model.thresholds), [1.5, 2.6], atol=0.15)
    shares = jbrnn.predictive(model, x).probs.mean(axis=0)
    np.testing.assert_allclose(shares, np.bincount(y)[1:] / 3000, rtol=0.05)
    assert compat.coef(model).shape == (10,)
