"""The matrix-free solver against the exact ones."""

import io

import jax
import numpy as np
import pytest

import jbrnn
from jbrnn import Options, Status, lm
from jbrnn.likelihoods import Ordinal
from jbrnn.runtime import device
from tests.cases import NEW, X, Y, fit, rmse, sample, truth


@pytest.mark.parametrize("solver", ["iterative", "qr"])
def test_on_a_small_problem_it_is_the_exact_fit(solver):
    exact, model = fit(), fit(solver=solver)
    assert (model.status, model.epochs) == (Status.CONVERGED, exact.epochs)
    np.testing.assert_allclose(model.gamma, exact.gamma, rtol=1e-4)
    np.testing.assert_allclose(model.log_evidence, exact.log_evidence, rtol=1e-4)
    ours, theirs = (jbrnn.predictive(each, NEW) for each in (model, exact))
    np.testing.assert_allclose([ours.mean, ours.std], [theirs.mean, theirs.std], atol=1e-4)


def test_beyond_its_rank_the_estimates_are_near_the_exact_values():
    x, y = sample(rows=300, inputs=60, noise=0.3, function=lambda x: x @ np.cos(np.arange(60)))
    held = {"neurons": (), "alpha": 20.0, "beta": 5.0, "options": Options(hold=True, epochs=30)}
    x *= np.geomspace(1, 0.05, 60)
    exact = fit(x, y, standardize=False, **held)
    model = fit(x, y, standardize=False, solver=lm.Iterative(rank=10, probes=32), **held)
    assert model.gamma == pytest.approx(float(exact.gamma), rel=0.04)
    assert model.log_evidence == pytest.approx(float(exact.log_evidence), abs=1)
    ours, theirs = (jbrnn.predictive(each, x, noise=False) for each in (model, exact))
    np.testing.assert_allclose(ours.mean, theirs.mean, atol=1e-5)
    assert np.mean(ours.std**2 / theirs.std**2) == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose(ours.std, theirs.std, rtol=0.4)
    jbrnn.save(file := io.BytesIO(), model)
    loaded = jbrnn.load(io.BytesIO(file.getvalue()))
    np.testing.assert_array_equal(jbrnn.predictive(loaded, x, noise=False).std, ours.std)
    with pytest.raises(ValueError, match="too rough"):
        jbrnn.condition(model, x, y)


@pytest.mark.usefixtures("optimized")
def test_intervals_cover_although_the_steps_solves_are_cut_short():
    def waves(x):
        return np.sin(x @ np.random.default_rng(5).normal(size=(8, 6))).sum(axis=1)

    x, y = sample(rows=2600, inputs=8, noise=0.1, function=waves)
    solver, options = lm.Iterative(rank=8, iterations=10), Options(epochs=45)
    model = fit(x[:600], y[:600], neurons=(24, 24), solver=solver, options=options)
    low, high = jbrnn.predictive(model, x[600:]).interval(0.95)
    assert 0.92 < np.mean((low < y[600:]) & (y[600:] < high)) < 0.98


@pytest.mark.usefixtures("optimized")
@pytest.mark.slow
def test_auto_takes_it_where_neither_matrix_fits(monkeypatch):
    x = sample(rows=200)[0].astype("f4")
    loadings = np.linspace(0.5, 2, 50)
    y = np.outer(truth(x), loadings) + np.random.default_rng(1).normal(0, 0.1, (200, 50))
    monkeypatch.setattr(device, "memory", lambda: 2e7)
    model = fit(x, y.astype("f4"), neurons=6, options=Options(epochs=25))
    assert "iterative" in jbrnn.summary(model)
    p = jbrnn.predictive(model, NEW)
    assert rmse(p.mean, np.outer(truth(NEW), loadings)) < 0.06
    assert 0.09 < np.median(p.std) < 0.13


@pytest.mark.slow
def test_ordered_classes_step_their_thresholds_too():
    grades = np.digitize(Y, [0, 0.8])
    exact, model = (fit(X, grades, likelihood=Ordinal(3), solver=a) for a in ("auto", "iterative"))
    np.testing.assert_allclose(model.thresholds, exact.thresholds, rtol=1e-3)
    ours, theirs = (jbrnn.predictive(each, NEW).probs for each in (model, exact))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_it_is_refused_beside_kernel_terms():
    with pytest.raises(ValueError, match="network alone"):
        jbrnn.fit(jax.random.key(0), X, Y, kernel="auto", solver="iterative")


@pytest.mark.parametrize("solver", ["dual", pytest.param("iterative", marks=pytest.mark.slow)])
def test_accelerated_steps_are_the_same_in_every_form(solver):
    grades, options = np.digitize(Y, [0, 0.8]), Options(epochs=3, acceleration=True)
    tight = lm.Iterative(tolerance=1e-8) if solver == "iterative" else solver
    exact, model = (
        fit(X, grades, likelihood=Ordinal(3), solver=a, options=options) for a in ("auto", tight)
    )
    np.testing.assert_allclose(model.history.objective, exact.history.objective, rtol=1e-6)
    plain = fit(X, grades, likelihood=Ordinal(3)).history.objective[:3]
    assert abs(plain - exact.history.objective).max() > 0.1
