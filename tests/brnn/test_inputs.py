"""Awkward data that has a right answer. What must be refused is in core/test_checks.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jbrnn
from jbrnn import Status
from tests.cases import NEW, X, Y, error, fit, rmse, sample, truth

BOTH = pytest.mark.parametrize("dtype", ["float64", "float32"])
SHORT = jbrnn.Options(patience=2, tolerance=1e9)  # Stops before rounding can part two fits.


def assert_same_fit(a, new_a, b, new_b, unit=1.0, offset=0.0, tolerance=1e-6):
    p, q = jbrnn.predictive(a, new_a), jbrnn.predictive(b, new_b)
    np.testing.assert_allclose((np.asarray(p.mean) - offset) / unit, q.mean, atol=tolerance)
    np.testing.assert_allclose(p.std / unit, q.std, atol=tolerance)
    np.testing.assert_allclose(a.gamma, b.gamma, rtol=tolerance)


@BOTH
def test_the_base_case_is_learned_and_converges(dtype):
    models = [fit(*(a.astype(dtype) for a in sample(seed)), seed) for seed in range(10)]
    assert np.median([error(model) for model in models]) < 0.09
    assert all(model.status == Status.CONVERGED for model in models)
    assert {a.dtype.name for a in jax.tree.leaves(models[0])} == {dtype, "int32"}


@pytest.mark.parametrize("only_where_it_counts", [False, True])
def test_a_constant_column_is_as_if_absent(only_where_it_counts):
    weights = np.arange(100) >= 10
    x = np.insert(X, 1, 7.7, axis=1)
    x[:10, 1] += only_where_it_counts
    model = fit(x, weights=weights, options=SHORT)
    absent = fit(weights=weights, options=SHORT)
    assert_same_fit(model, np.insert(NEW, 1, -3, axis=1), absent, NEW)
    np.testing.assert_allclose(model.log_evidence, absent.log_evidence)
    assert "column 1 (ignored)" in jbrnn.summary(model)


@BOTH
@pytest.mark.parametrize("value", [0.0, 3.5, -1e9])
def test_constant_y_is_predicted(dtype, value):
    model = fit(X.astype(dtype), np.full(100, value, dtype))
    p = jbrnn.predictive(model, NEW)
    np.testing.assert_allclose(p.mean, value, atol=1e-12)
    assert np.isfinite([model.log_evidence, *p.std, *p.log_prob(p.mean)]).all()
    assert model.status == Status.NO_SIGNAL


def test_constant_x_predicts_the_mean():
    model = fit(np.ones_like(X))
    np.testing.assert_allclose(jbrnn.predict(model, NEW), Y.mean(), atol=1e-6)
    assert model.status == Status.NO_SIGNAL


@pytest.mark.parametrize("solver", ["primal", "dual"])
def test_weights_are_counts_and_a_row_of_weight_0_may_hold_anything(solver):
    counts = np.tile([0, 1, 2, 1], 25)
    x, y = X.copy(), Y.copy()
    x[0], x[4, 1], x[8], y[12], y[16] = np.nan, np.inf, 1e300, np.nan, -1e300
    weighted = fit(x, y, weights=counts, solver=solver, options=SHORT)
    repeated = fit(np.repeat(X, counts, axis=0), np.repeat(Y, counts), options=SHORT)
    assert_same_fit(weighted, NEW, repeated, NEW)
    np.testing.assert_allclose(weighted.log_evidence, repeated.log_evidence)


@BOTH
@pytest.mark.parametrize("rows", [21, 5, 2])
def test_as_many_rows_as_parameters_or_far_fewer(rows, dtype):
    for seed in range(15):
        x, y = sample(seed, rows)
        model = fit(x.astype(dtype), y.astype(dtype), seed)
        p = jbrnn.predictive(model, NEW)
        assert int(model.status) in (Status.CONVERGED, Status.NO_SIGNAL, Status.INTERPOLATING)
        assert np.isfinite([model.log_evidence, *p.std]).all()
        assert rmse(p.mean, truth(NEW)) < 2.5 * truth(NEW).std()


@pytest.mark.parametrize(("rows", "inputs"), [(100, 1), (50, 100)])
def test_pure_noise_predicts_about_the_mean_and_says_so(rows, inputs):
    spreads, statuses = [], []
    for seed in range(10):
        x, y = sample(seed, rows, inputs, noise=1, function=lambda x: 0)
        model = fit(x, y, seed)
        new = np.random.default_rng(0).uniform(-1, 1, (100, inputs))
        spreads.append(rmse(jbrnn.predict(model, new), y.mean()))
        statuses.append(int(model.status))
        assert (model.status == Status.NO_SIGNAL) == (model.gamma < 0.5)
    assert np.median(spreads) < 0.02
    assert max(spreads) < 0.5
    assert statuses.count(Status.NO_SIGNAL) > 5


@BOTH
def test_noiseless_data_is_fitted_closely_and_converges(dtype):
    def network(x):
        return 2 * np.tanh(x[:, 0] - x[:, 1] / 2) + np.tanh(2 * x[:, 2] + 0.3)

    for seed in range(5):
        x, y = sample(seed, noise=0, function=network)
        model = fit(x.astype(dtype), y.astype(dtype), seed)
        assert rmse(jbrnn.predict(model, NEW), network(NEW)) < 1e-3 * y.std()
        assert model.status == Status.CONVERGED


def test_an_interaction_among_irrelevant_inputs_is_found():
    x, y = sample(0, 600, 10, function=lambda x: x[:, 0] * x[:, 1])
    model = fit(x[:400], y[:400], neurons=None)
    assert rmse(jbrnn.predict(model, x[400:]), y[400:]) < 0.5 * y.std()


def test_wide_linear_data_is_fitted_as_well_as_by_ridge():
    from experiments.peers import ridge

    generator = np.random.default_rng(0)
    # Markers in families, as in a breeding population.
    families = generator.uniform(size=(20, 400))[generator.integers(0, 20, 650)]
    x = generator.binomial(2, families).astype(float)
    signal = x @ generator.standard_normal(400)
    y = signal + signal.std() * generator.standard_normal(650)
    model = fit(x[:150], y[:150], neurons=None)
    peer = rmse(ridge(x[:150], y[:150], x[150:]), y[150:])
    assert rmse(jbrnn.predict(model, x[150:]), y[150:]) < 1.02 * peer < 0.95 * y.std()
    assert model.status == Status.CONVERGED


@pytest.mark.parametrize(("unit", "offset"), [(1e-3, 0), (1e6, 0), (1, 1e9)])
def test_other_units_give_the_same_fit(unit, offset):
    def moved(x):
        return x * [unit, 1, 1] + [offset, 0, 0]

    model, plain = fit(moved(X), Y * unit + offset), fit()
    assert_same_fit(model, moved(NEW), plain, NEW, unit, offset, tolerance=1e-3)
    np.testing.assert_allclose(
        model.log_evidence + 100 * np.log(unit), plain.log_evidence, atol=0.01
    )


@pytest.mark.parametrize("column", [0, 2])
@pytest.mark.parametrize(
    "model", [{}, {"neurons": None, "kernel": jbrnn.kernels.Matern52()}], ids=["network", "kernel"]
)
def test_one_huge_x_hides_neither_its_own_input_nor_the_others(model, column):
    errors = []
    for seed in range(5):
        x, y = sample(seed)
        x[np.argmax(x[:, column]), column] *= 1000
        errors.append(error(fit(x, y, seed, **model)))
    assert np.median(errors) < 0.15


def test_a_rare_alleles_carriers_are_not_wild():
    x = X.copy()
    x[:, 2] = np.r_[1, np.full(10, 0.01), np.zeros(89)]  # Ten calls have taken the mean.
    np.testing.assert_allclose(fit(x).x_scaling.scale, x.std(axis=0))


@pytest.mark.parametrize(
    "form",
    [np.ndarray.tolist, pd.DataFrame, jnp.asarray, np.asfortranarray, lambda a: a.astype(object)],
)
def test_any_container_gives_the_same_fit(form):
    found = jbrnn.predict(fit(form(X), pd.Series(Y)), form(NEW))
    np.testing.assert_allclose(found, jbrnn.predict(fit(), NEW), atol=1e-9)


def test_integers_and_booleans_are_numbers():
    x, y = np.round(10 * X).astype(int), Y > 0
    mixed = pd.DataFrame({"a": x[:, 0], "b": x[:, 1] > 0, "c": X[:, 2]})
    for inputs in (x, x > 0, mixed):
        floats = np.asarray(inputs, float)
        expected = jbrnn.predict(fit(floats, y.astype(float)), floats)
        np.testing.assert_allclose(jbrnn.predict(fit(inputs, y), inputs), expected, atol=1e-9)


def test_predictions_have_the_shape_of_y():
    column, flat = fit(X[:, 0], Y[:, None]), fit(X[:, :1], Y)
    p = jbrnn.predictive(column, NEW[:, 0])
    results = jbrnn.predict(column, NEW[:, :1]), p.mean, p.std, *p.interval(), p.log_prob(p.mean)
    assert {a.shape for a in results} == {(500, 1)}
    np.testing.assert_allclose(p.mean[:, 0], jbrnn.predict(flat, NEW[:, 0]), atol=1e-6)


def test_named_columns_are_matched_by_name():
    train, new = (pd.DataFrame(x, columns=["a", "b", "c"]) for x in (X, NEW))
    model = fit(train)
    assert model.columns == ("a", "b", "c")
    shuffled = new[["c", "a", "b"]].assign(label="text")
    np.testing.assert_array_equal(jbrnn.predict(model, shuffled), jbrnn.predict(model, NEW))
    with pytest.raises(ValueError, match=r"lacks columns.*'b'"):
        jbrnn.predict(model, new.rename(columns={"b": "B"}))
    assert "'c' (ignored)" in jbrnn.summary(fit(train.assign(c=1)))


def test_any_labels_are_names_and_repeated_ones_are_refused():
    numbered = pd.DataFrame(NEW, columns=[101, 205, 307])
    model = fit(pd.DataFrame(X, columns=numbered.columns))
    expected = jbrnn.predict(model, NEW)
    np.testing.assert_array_equal(jbrnn.predict(model, numbered[[307, 101, 205]]), expected)
    np.testing.assert_array_equal(jbrnn.predict(model, pd.DataFrame(NEW)), expected)
    np.testing.assert_array_equal(jbrnn.predict(fit(), pd.DataFrame(NEW)[[2, 0, 1]]), expected)
    np.testing.assert_array_equal(model.x_scaling.apply(numbered), model.x_scaling.apply(NEW))
    with pytest.raises(ValueError, match="repeated names"):
        jbrnn.predict(model, numbered[[307, 101, 205, 101]])


def test_pandas_missing_values_may_stand_in_rows_of_weight_0():
    x, weights = pd.DataFrame(X).convert_dtypes(), np.arange(100) > 0
    x.iloc[0, 1] = pd.NA
    assert fit(x, weights=weights).log_evidence == fit(weights=weights).log_evidence


def test_training_rows_as_new_rows_give_the_fitted_values():
    model = fit()
    np.testing.assert_allclose(rmse(jbrnn.predict(model, X), Y), model.rmse)
    np.testing.assert_allclose(jbrnn.predict(model, X[:1]), jbrnn.predict(model, X)[:1])


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [
        ("x", np.nan, Status.NONFINITE_INPUT),
        ("x", np.inf, Status.NONFINITE_INPUT),
        ("y", np.nan, Status.NONFINITE_INPUT),
        ("weights", -1, Status.BAD_WEIGHTS),
        ("weights", np.inf, Status.BAD_WEIGHTS),
        ("weights", 0.5, Status.BAD_WEIGHTS),
    ],
)
def test_bad_values_on_the_device_end_in_a_status(name, value, status):
    weights = np.arange(100) < (2 if value == 0.5 else 100)
    arrays = {"x": jnp.asarray(X), "y": jnp.asarray(Y), "weights": jnp.asarray(weights, float)}
    model = fit(**arrays | {name: arrays[name].at[1].set(value)})
    assert (model.status, model.epochs) == (status, 0)
    assert np.isnan(jbrnn.predict(model, NEW)).all()
    assert status.advice[:30] in jbrnn.summary(model)


def test_a_network_that_gives_nan_ends_in_a_status():
    broken = jbrnn.Network(lambda key, x: -jnp.ones(3), lambda w, x: x @ jnp.sqrt(w))
    assert fit(neurons=None, network=broken).status == Status.NUMERICAL_FAILURE
