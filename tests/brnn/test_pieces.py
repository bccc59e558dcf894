"""`objective`, `init`, `step` and `finish`, and what a fit reports."""

import pickle

import chex
import jax
import numpy as np
import pytest
import scipy.stats
from jax.flatten_util import ravel_pytree

import jbrnn
from jbrnn import Status, brnn
from tests.cases import LINEAR, NEW, X, Y, compilations, fit, sample


def run(state):
    records = []
    while state.status == Status.RUNNING:
        state, record = brnn.step(state)
        records.append(record)
    return state, jax.tree.map(lambda *a: np.stack(a), *records)


def test_stepping_by_hand_is_the_fit():
    state, history = run(brnn.init(jax.random.key(0), X, Y, neurons=4))
    by_hand, model = brnn.finish(state, history=history), fit()
    assert (by_hand.epochs, by_hand.status) == (model.epochs, model.status)
    np.testing.assert_allclose(jbrnn.predict(by_hand, NEW), jbrnn.predict(model, NEW), atol=1e-5)
    np.testing.assert_allclose(history.rmse, model.history.rmse[: model.epochs], rtol=1e-5)
    np.testing.assert_array_equal(history.trials[:20], model.history.trials[:20])
    jax.tree.map(np.testing.assert_array_equal, brnn.step(state)[0], state)


def test_a_state_resumes_after_a_trip_to_the_host():
    state = brnn.step(brnn.init(jax.random.key(0), X, Y, neurons=4))[0]
    assert brnn.finish(state).status == Status.EPOCH_LIMIT
    with pytest.raises(ValueError, match="step returns a pair"):
        brnn.step(brnn.step(state))
    resumed = jax.device_put(jax.device_get(state))
    np.testing.assert_array_equal(run(resumed)[1].rmse, run(state)[1].rmse)


def test_without_the_occam_term_a_fit_ends_at_a_minimum_of_f_and_mackays_fixed_point():
    model = fit(options=jbrnn.Options(occam=0, patience=400))
    x, y = model.x_scaling.apply(X), model.y_scaling.apply(Y)
    gradient = jax.grad(brnn.objective)(model.params, x, y, alpha=model.alpha, beta=model.beta)
    assert abs(ravel_pytree(gradient)[0]).max() < 1e-3
    penalty = brnn.objective(model.params, x, y, alpha=model.alpha, beta=0)
    misfit = brnn.objective(model.params, x, y, alpha=0, beta=model.beta)
    np.testing.assert_allclose([2 * penalty, 2 * misfit], [model.gamma, 100 - model.gamma], 1e-3)


def test_the_objective_names_the_groups_that_it_wants():
    with pytest.raises(ValueError, match=r"groups \('layer1', 'other'\)"):
        brnn.objective(fit().params, X, Y, alpha={"layer1": 1}, beta=1)
    with pytest.raises(ValueError, match="their network"):
        brnn.objective(np.ones(3), X, Y, alpha=1, beta=1)


def test_the_history_ends_level_at_the_model():
    model = fit()
    history, last = model.history, int(model.epochs) - 1
    assert all(a.shape == (1000,) and (a[last:] == a[last]).all() for a in jax.tree.leaves(history))
    assert history.beta[last] == model.beta
    assert history.alpha["layer1"][last] == model.alpha["layer1"]
    np.testing.assert_allclose(history.rmse[last], model.rmse)
    assert history.log_evidence[0] < history.log_evidence[last] - 50


def test_options_move_the_start_and_the_stop():
    model = fit(options=jbrnn.Options(warmup=9, patience=4, tolerance=1e9))
    assert (model.history.beta[:9] == 1).all()
    assert model.history.beta[9] != 1
    assert model.epochs == 9 + 1 + 4


def test_the_summary_says_why_the_fit_stopped():
    text = jbrnn.summary(fit())
    assert all(part in text for part in ("4 tanh neurons, 21 parameters", "100 rows", "converged"))
    cut_short = fit(options=jbrnn.Options(epochs=3))
    assert (cut_short.status, cut_short.epochs) == (Status.EPOCH_LIMIT, 3)
    assert "more epochs" in " ".join(jbrnn.summary(cut_short).split())
    assert all(status.advice for status in Status)


def test_intervals_and_densities_are_a_normals():
    p, y = jbrnn.predictive(fit(), NEW), NEW[:, 0]
    normal = scipy.stats.norm(np.asarray(p.mean), np.asarray(p.std))
    np.testing.assert_allclose(p.interval(0.8), normal.interval(0.8))
    np.testing.assert_allclose(p.log_prob(y), normal.logpdf(y))
    with pytest.raises(ValueError, match=r"level must be one number in \(0, 1\)"):
        p.interval(95)
    with pytest.raises(ValueError, match=r"shape \(500,\)"):
        p.log_prob(y[:, None])


def test_intervals_cover_new_rows_and_widen_away_from_the_data():
    covered = []
    for seed in range(10):
        model, (x, y) = fit(*sample(seed), seed), sample(100 + seed, rows=500)
        low, high = jbrnn.predictive(model, x).interval(0.95)
        covered.append(np.mean((low <= y) & (y <= high)))
    assert 0.92 < np.mean(covered) < 0.98
    assert jbrnn.predictive(model, 3 * x).std.mean() > 2 * jbrnn.predictive(model, x).std.mean()


def test_new_rows_are_checked():
    model = fit()
    with pytest.raises(ValueError, match=r"shape \(n, 3\).*not \(3,\).*x\[None\]"):
        jbrnn.predict(model, NEW[0])
    with pytest.raises(ValueError, match="NaN at row 0, column 1"):
        jbrnn.predictive(model, [[0, np.nan, 0]])
    assert jbrnn.predictive(model, NEW[:0]).std.shape == (0,)
    assert np.isnan(jbrnn.predict(model, jax.device_put(np.array([[np.inf, 0, 0]]))))
    with jax.enable_x64(False), pytest.raises(ValueError, match="fitted in float64"):
        jbrnn.predict(pickle.loads(pickle.dumps(model)), NEW)


def test_predictions_can_be_differentiated_with_respect_to_x():
    model, x, step = fit(), NEW[:1], np.array([[1e-6, 0, 0]])
    slope = jax.grad(lambda x: jbrnn.predict(model, x)[0])(x)[0, 0]
    rise = jbrnn.predict(model, x + step) - jbrnn.predict(model, x - step)
    np.testing.assert_allclose(slope, rise[0] / 2e-6, rtol=1e-6)


@pytest.mark.usefixtures("programs_stay")
def test_a_states_values_are_the_models_and_can_be_replaced():
    state = brnn.step(brnn.init(jax.random.key(0), X, Y, neurons=4))[0]
    model, other = brnn.finish(state), fit()
    names = "params", "alpha", "beta", "thresholds"
    chex.assert_trees_all_equal(*([getattr(a, name) for name in names] for a in (state, model)))
    first = other.history.gamma[0], other.history.mu[0]
    chex.assert_trees_all_close((state.gamma, state.mu), first)
    changes = {name: getattr(other, name) for name in (*names, "gamma")} | {"mu": np.array(1e9)}
    with jax.transfer_guard("disallow"):
        moved = state.replace(**changes)
    chex.assert_trees_all_equal({name: getattr(moved, name) for name in changes}, changes)
    with compilations() as seen:
        after, entry = brnn.step(moved)
    assert not seen
    np.testing.assert_allclose([entry.log_evidence, entry.gamma], [other.log_evidence, other.gamma])
    chex.assert_trees_all_close(after.params, other.params, atol=1e-7)  # mu left it no room.


def test_a_loop_of_ones_own_can_set_alpha_under_scan_and_vmap():
    def ridge(alpha):
        held = jbrnn.Options(hold=True)
        state = brnn.init(jax.random.key(0), X, Y, network=LINEAR, standardize=False, options=held)
        return jax.lax.scan(
            lambda s, _: brnn.step(s.replace(alpha=alpha, beta=1)), state, length=15
        )[0]

    states = jax.vmap(ridge)(np.array([0.1, 50]))
    expected = [np.linalg.solve(X.T @ X + a * np.eye(3), X.T @ Y) for a in (0.1, 50)]
    np.testing.assert_allclose(states.params, expected, 1e-8)
    np.testing.assert_array_equal(states.alpha["other"], [0.1, 50])


def test_a_stopped_state_goes_on_once_its_status_is_replaced():
    state, history = run(brnn.init(jax.random.key(0), X, Y, neurons=4))
    assert brnn.step(state)[1].objective == history.objective[-1]
    shrunk = state.replace(params=jax.tree.map(lambda a: a * 0.9, state.params))
    assert brnn.step(shrunk)[0].epochs == state.epochs
    again, history = run(shrunk.replace(status=Status.RUNNING))
    assert history.rmse[0] > brnn.finish(state).rmse == pytest.approx(history.rmse[-1], rel=0.02)
    assert again.status == Status.CONVERGED


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("must be one of 'params'", {"epochs": 3}),
        ("structure of state.params", {"params": np.zeros(21)}),
        (r"gamma must have shape \(\)", {"gamma": np.zeros(2)}),
        ("mu must be one number", {"mu": -1}),
        ("not 'first'", {"alpha": {"first": 1}}),
    ],
)
def test_a_wrong_replacement_is_refused(message, changes):
    with pytest.raises(ValueError, match=message):
        brnn.init(jax.random.key(0), X, Y, neurons=4).replace(**changes)
