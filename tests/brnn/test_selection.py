"""Ensembles, cross-validation, leaving one out and choosing a size."""

import jax
import numpy as np
import pytest
import scipy

import jbrnn
from jbrnn.likelihoods import Categorical, StudentT
from jbrnn.runtime import device
from tests.cases import LINEAR, NEW, X, Y, compilations, fit, rmse, sample

KEY = jax.random.key(0)
SHORT = jbrnn.Options(patience=5, tolerance=1e9)  # Stops before rounding can part two fits.


def test_an_ensemble_is_the_mixture_of_independent_fits():
    model = fit(members=3, options=SHORT)
    alone = [jbrnn.fit(key, X, Y, neurons=4, options=SHORT) for key in jax.random.split(KEY, 3)]
    np.testing.assert_allclose(model.log_evidence, [m.log_evidence for m in alone], rtol=1e-7)
    assert {len(a) for a in jax.tree.leaves(model)} == {3}
    parts = [jbrnn.predictive(m, NEW) for m in alone]
    means, stds = np.array([(p.mean, p.std) for p in parts]).transpose(1, 0, 2)
    normals, p = scipy.stats.norm(means, stds), jbrnn.predictive(model, NEW)
    for pair in [
        (jbrnn.predict(model, NEW), means.mean(axis=0)),
        (p.mean, means.mean(axis=0)),
        (p.std**2, means.var(axis=0) + np.mean(stds**2, axis=0)),
        (p.log_prob(NEW[:, 0]), np.log(normals.pdf(NEW[:, 0]).mean(axis=0))),
        (normals.cdf(p.interval(0.9)[0]).mean(axis=0), 0.05),
        (normals.cdf(p.interval(0.9)[1]).mean(axis=0), 0.95),
        (jbrnn.predict(jax.tree.map(lambda a: a[1], model), NEW), means[1]),
    ]:
        np.testing.assert_allclose(*pair, rtol=1e-6, atol=1e-6)
    assert "3 converged" in jbrnn.summary(model)
    draws = jbrnn.draw(KEY, model, NEW[:5], count=3001)
    np.testing.assert_allclose(draws[1::3].mean(axis=0), means[1, :5], atol=0.02)


@pytest.mark.usefixtures("programs_stay")
def test_each_fold_is_the_fit_without_it_and_compiles_once():
    names, x = np.array(["b", "a", "c"]), X.copy()
    folds = names[np.digitize(np.arange(100), [20, 55])]
    x[:, 2] = np.where(
        folds == "b", 1e3 * x[:, 2], 7
    )  # Constant without that fold, and wild in it.
    weights = np.arange(100.0) % 4
    settings = {"neurons": 4, "options": SHORT}
    result = jbrnn.cross_validate(KEY, x, Y, folds=folds, weights=weights, **settings)
    assert result.labels == ("a", "b", "c")
    for index, name in enumerate(result.labels):
        test = folds == name
        p = jbrnn.predictive(jbrnn.fit(KEY, x, Y, weights=weights * ~test, **settings), x)
        truth, guess, counts = Y[test], np.array(p.mean)[test], weights[test].astype(int)
        truth, guess = np.repeat(truth, counts), np.repeat(guess, counts)
        for pair in [
            (result.predictions[test], p.mean[test]),
            (result.predictive.std[test], p.std[test]),
            (result.scores["rmse"][index], rmse(truth, guess)),
            (result.scores["correlation"][index], np.corrcoef(truth, guess)[0, 1]),
            (result.scores["log_loss"][index], -np.average(p.log_prob(Y)[test], weights=counts)),
            (result.folds[test], index),
        ]:
            np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-6)
    with compilations() as seen, jax.transfer_guard("disallow"):
        jbrnn.cross_validate(KEY, X, -Y, folds=folds[::-1], weights=weights, neurons=4)
    assert not seen


def test_random_folds_share_out_each_class():
    y = np.array(["rare", "some", "most"])[np.digitize(np.argsort(np.argsort(X[:, 0])), [6, 30])]
    settings = {"folds": 3, "likelihood": Categorical(), "neurons": (), "members": 2}
    result = jbrnn.cross_validate(KEY, X, y, **settings)
    assert np.bincount(result.folds[y == "rare"]).tolist() == [2, 2, 2]
    assert sorted(np.bincount(result.folds)) == [33, 33, 34]
    assert result.status.shape == (3, 2)
    right = [np.mean((result.predictions == y)[np.array(result.folds) == i]) for i in range(3)]
    np.testing.assert_allclose(result.scores["accuracy"], right)
    assert min(right) > 0.8
    assert (jbrnn.cross_validate(jax.random.key(1), X, y, **settings).folds != result.folds).any()


@pytest.mark.parametrize(("on_cpu", "memory", "loops"), [(1, 10**9, 1), (0, 10**9, 0), (0, 700, 1)])
def test_a_batch_runs_at_once_only_on_a_gpu_with_room(monkeypatch, on_cpu, memory, loops):
    monkeypatch.setattr(device, "on_cpu", lambda: on_cpu)
    monkeypatch.setattr(device, "memory", lambda: memory)

    def squares(a):
        return device.batch(lambda a: a * a, a, bytes_each=100)

    assert str(jax.make_jaxpr(squares)(Y[:10])).count("scan[") == loops
    np.testing.assert_array_equal(squares(Y[:10]), Y[:10] ** 2)


def test_leaving_one_out_is_exact_for_a_linear_model():
    weights = np.arange(100.0) % 3
    model = fit(neurons=None, network=LINEAR, weights=weights)
    p, held = jbrnn.leave_one_out(model, X, Y, weights=weights), jbrnn.Options(hold=True)
    with pytest.raises(ValueError, match="count as 99, and these count as 100"):
        jbrnn.leave_one_out(model, X, Y)
    for row in range(3):
        others = np.where(np.arange(100) == row, 0, weights)
        q = jbrnn.predictive(jbrnn.fit(KEY, X, Y, weights=others, start=model, options=held), X)
        np.testing.assert_allclose([p.mean[row], p.std[row]], [q.mean[row], q.std[row]], rtol=1e-7)


def test_leaving_one_out_comes_close_for_classes():
    y, held = np.digitize(Y, [0, 0.8]), jbrnn.Options(hold=True)
    model = fit(y=y, likelihood=Categorical(3), neurons=(), prior="shared")
    refits = (
        jbrnn.fit(KEY, X, y, weights=w, start=model, options=held) for w in 1 - np.eye(100)[:20]
    )
    exact = [jbrnn.predictive(m, X).log_prob(y)[row] for row, m in enumerate(refits)]
    found, inside = jbrnn.leave_one_out(model, X, y), jbrnn.predictive(model, X)
    assert rmse(found.log_prob(y)[:20], exact) < 0.15 * rmse(inside.log_prob(y)[:20], exact)


@pytest.mark.parametrize("by", ["evidence", "loo"])
def test_select_takes_a_network_only_where_the_data_bends(by):
    model, scores = jbrnn.select(KEY, X, Y, candidates=[LINEAR, 4], by=by)
    left_out = rmse(jbrnn.leave_one_out(fit(), X, Y).mean, Y)
    assert model.neurons == (4,)
    np.testing.assert_allclose(scores[1], fit().log_evidence if by == "evidence" else left_out)
    x, y = sample(function=lambda x: x @ [1, 2, -1])
    assert jbrnn.select(KEY, x, y, candidates=[LINEAR, {"neurons": 4}], by=by).model.neurons is None


@pytest.mark.parametrize(
    ("message", "call", "settings"),
    [
        ("folds must be a Python integer of at least 2", jbrnn.cross_validate, {"folds": 1}),
        ("folds can be at most 100", jbrnn.cross_validate, {"folds": 101}),
        (r"\(100,\) labels", jbrnn.cross_validate, {"folds": [0, 1]}),
        ("at least 2 of the 100 rows", jbrnn.cross_validate, {"folds": np.zeros(100)}),
        ("no label at row 99", jbrnn.cross_validate, {"folds": [*range(99), np.nan]}),
        ("at least one size", jbrnn.select, {"candidates": []}),
        ("neurons must be", jbrnn.select, {"candidates": [4, -1]}),
        ("by must be", jbrnn.select, {"candidates": [4], "by": "aic"}),
        ("set neurons themselves", jbrnn.select, {"candidates": [4], "neurons": 2}),
    ],
)
def test_bad_settings_are_refused(message, call, settings):
    with pytest.raises(ValueError, match=message):
        call(KEY, X, Y, **settings)


@pytest.mark.parametrize(
    ("y", "likelihood"),
    [(np.digitize(Y, [0, 0.8]), Categorical(3)), (Y, StudentT())],
    ids=["classes", "t"],
)
def test_a_candidate_that_brings_its_likelihood_in_a_start_is_scored_by_it(y, likelihood):
    start = fit(y=y, likelihood=likelihood, neurons=(), prior="shared")
    model, scores = jbrnn.select(KEY, X, y, candidates=[{"start": start}], by="loo")
    np.testing.assert_allclose(scores, -jbrnn.leave_one_out(model, X, y).log_prob(y).mean())
