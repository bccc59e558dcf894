"""Backpropagation, against the matrix rules written out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jbrnn
from jbrnn import Status, baselines
from tests.cases import LINEAR, sample
from tests.distributed.shared import KEY, assert_same, on_shards, padded

X, Y = sample(rows=49)
CLASSES = np.eye(2)[(X[:, 0] > 0).astype(int)]
APART = X + np.outer(np.sign(X[:, 0]), [4, 0, 0])
ADAM = optax.adam(0.05)


def fit(x=X, y=CLASSES, **settings):
    return baselines.backprop(KEY, x, y, **{"neurons": 5, "epochs": 300} | settings)


def misses(model, x):
    return abs(np.asarray(baselines.predict(model, x)) - CLASSES).max(axis=1)


@pytest.mark.parametrize("block", [None, 10])
def test_one_step_is_the_matrix_rules(block):
    rng, rate, slope = np.random.default_rng(0), 0.3, 1.7
    v, w, a, b = (rng.normal(size=shape) for shape in ((3, 5), (5, 2), 5, 2))
    hidden = 1 / (1 + np.exp(-slope * (X @ v + a)))
    errors = (CLASSES - (hidden @ w + b)) / len(X)
    deltas = errors @ w.T * slope * hidden * (1 - hidden)
    expected = jbrnn.Layers(
        (v + rate * X.T @ deltas, w + rate * hidden.T @ errors),
        (a + rate * deltas.sum(axis=0), b + rate * errors.sum(axis=0)),
    )
    start = jbrnn.Layers((v, w), (a, b))
    model = fit(start=start, rate=rate, slope=slope, epochs=1, standardize=False, block=block)
    assert_same(model.params, expected, 1e-13)
    np.testing.assert_allclose(model.history.loss[0], len(X) * np.sum(errors**2) / 2)
    assert (model.epochs, model.status) == (1, Status.EPOCH_LIMIT)


@pytest.mark.parametrize("tolerance", [None, 0.3])
def test_it_stops_at_the_first_epoch_with_every_row_within_tolerance(tolerance):
    with jax.numpy_dtype_promotion("standard"):  # optax needs it.
        model = fit(APART, optimizer=ADAM, tolerance=tolerance)
    missed, epochs = np.asarray(model.history.missed), int(model.epochs)
    assert model.status == Status.CONVERGED
    assert missed[:epochs].all()
    assert not missed[epochs:].any()
    assert (tolerance or 0.1) / 2 < misses(model, APART).max() <= (tolerance or 0.1)


def test_the_defaults_descend_in_any_units_without_a_transfer_or_a_new_trace():
    with jax.transfer_guard("disallow"):
        model = fit()
        predicted = baselines.predict(model, X)
    assert (np.diff(model.history.loss) < 0).all()
    assert float(model.missed) == np.sum(misses(model, X) > 0.1) > 0
    with jax.no_tracing():
        other, steeper = fit(1e6 * X + 1e7, 50 * CLASSES - 3), fit(slope=3)
    np.testing.assert_allclose(baselines.predict(other, 1e6 * X + 1e7), 50 * predicted - 3)
    assert (other.missed, steeper.slope) == (model.missed, 3)


def test_a_linear_network_gets_the_stable_rate_and_least_squares_from_lbfgs():
    x = X @ np.array([[1, 1, 1], [0, 1, 1], [0, 0, 0.2]])
    settings = {"network": LINEAR, "neurons": None, "epochs": 30, "standardize": False}
    rate = fit(x, Y, **settings).rate
    np.testing.assert_allclose(rate, 1 / np.linalg.eigvalsh(x.T @ x / len(x))[-1], 1e-4)
    with jax.numpy_dtype_promotion("standard"):
        model = fit(x, Y, optimizer=optax.lbfgs(), **settings)
    np.testing.assert_allclose(model.params, np.linalg.lstsq(x, Y)[0], 1e-6)
    assert baselines.predict(model, x).shape == Y.shape


def test_a_sweep_of_rates_is_one_vmap_and_too_high_a_rate_is_a_status():
    with jax.enable_x64(False):
        models = jax.jit(jax.vmap(lambda rate: fit(rate=rate)))(jnp.array([0.01, 0.1, 50]))
    assert models.status.tolist() == [Status.EPOCH_LIMIT, Status.EPOCH_LIMIT, Status.DIVERGED]
    assert models.loss.dtype == "float32"
    assert models.loss[1] < models.loss[0]


def test_weights_are_repeats_and_bad_values_on_the_device_end_in_a_status():
    counts = np.resize([0, 1, 2], 49)
    counts[1] = 2
    holed = np.where(counts[:, None] == 0, np.nan, X)
    assert_same(fit(holed, weights=counts), fit(X.repeat(counts, 0), CLASSES.repeat(counts, 0)))
    broken = fit(jnp.asarray(holed))
    assert broken.status == Status.NONFINITE_INPUT
    assert np.isnan(baselines.predict(broken, X)).all()


@pytest.mark.parametrize("how", ["shard_map", "vmap"])
def test_every_shard_has_the_network_of_all_rows(how):
    def shard(x, y, weights):
        return fit(x, y, weights=weights, axis_name="rows")

    for model in on_shards(how, shard, *padded(X, CLASSES)):
        assert_same(model, fit())


def test_a_result_resumes_with_its_slope_scaling_and_columns():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    first = fit(frame, slope=3, rate=0.01)
    second = fit(frame[["c", "a", "b"]], neurons=None, start=first, rate=0.01)
    assert_same(second.params, fit(slope=3, rate=0.01, epochs=600).params)
    assert_same(fit(X + 1, 2 * CLASSES, start=first, rate=0.01).y_scaling, first.y_scaling)
    assert second.columns == first.columns


def test_a_constant_input_is_as_if_absent():
    wider = np.insert(X, 1, 5.0, axis=1)
    np.testing.assert_allclose(
        baselines.predict(fit(wider, rate=0.1), wider), baselines.predict(fit(rate=0.1), X)
    )


def test_a_constant_output_is_predicted_without_error():
    model = fit(y=np.full((49, 2), 7.0))
    assert (model.status, model.loss) == (Status.CONVERGED, 0)
    np.testing.assert_array_equal(baselines.predict(model, X), 7)
    assert misses(fit(start=model, rate=0.01), X).mean() < 0.5


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    found = baselines.predict(fit(frame), frame[["c", "a", "b"]])
    np.testing.assert_allclose(found, baselines.predict(fit(), X))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rate": 0}, "rate must be"),
        ({"rate": 0.1, "optimizer": ADAM}, "not both"),
        ({"optimizer": optax.adam}, "made by optax"),
        ({"network": LINEAR}, "not both"),
        ({"slope": -1}, "slope must be"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"epochs": 10**9}, "epochs can be at most"),
        ({"block": 0}, "block must be"),
        ({"neurons": (10**6, 10**6)}, "GB of memory"),
        ({"start": [1, 2]}, "network's structure"),
        ({"y": ["a"] * 49}, "a column of 0s and 1s"),
        ({"y": Y[:5]}, "49"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fit(**settings)


def test_the_rule_of_thumb():
    assert baselines.hidden_size(1024, 9) == (round(1024 / 11 / 10), round((1025 * 11 + 1) / 10))
    with pytest.raises(ValueError, match="rows must be"):
        baselines.hidden_size(0, 3)
