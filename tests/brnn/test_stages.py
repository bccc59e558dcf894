"""A fit that is run stage by stage, against the one program that it is under a transform."""

import jax
import numpy as np
import pytest

import jbrnn
from jbrnn import kernels, linalg
from jbrnn.inference.pilot import Pilot
from jbrnn.runtime import device
from tests.cases import NEW, X, Y, compilations

KEY = jax.random.key(0)


def process(x, y):
    return jbrnn.fit(KEY, x, y, kernel=kernels.Matern32())


@pytest.mark.usefixtures("programs_stay")
def test_the_stages_give_the_one_programs_model_without_a_transfer():
    x, y = jax.device_put((X[:37], Y[:37]))
    with compilations() as seen:
        process(x, y)
        first_call = len(seen)
        with jax.transfer_guard("disallow"):
            staged = process(x, y)
    assert len(seen) == first_call <= 3
    whole = jax.jit(process)(x, y)
    assert staged.epochs == whole.epochs
    np.testing.assert_allclose(staged.log_evidence, whole.log_evidence, rtol=1e-9)
    np.testing.assert_allclose(jbrnn.predict(staged, NEW), jbrnn.predict(whole, NEW), atol=1e-8)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_quadratic_forms_are_numpys_for_each_ridge(monkeypatch, on_cpu):
    monkeypatch.setattr(device, "on_cpu", lambda: on_cpu)
    generator = np.random.default_rng(0)
    a, y = generator.normal(size=(20, 5)), generator.normal(size=(20, 2))
    ridges = np.array([0.01, 3.0])
    squares, log_dets = jax.jit(lambda *args: linalg.quadratic_forms(*args))(a @ a.T, ridges, y)
    totals = a @ a.T + ridges[:, None, None] * np.eye(20)
    np.testing.assert_allclose(squares, np.sum(y * np.linalg.solve(totals, y[None]), axis=1))
    np.testing.assert_allclose(log_dets, np.linalg.slogdet(totals)[1])


def test_the_pilot_takes_the_grids_best_point_for_each_column():
    """One column is a slow wave with much noise, and the other a quick one with little."""
    generator = np.random.default_rng(0)
    x = np.linspace(-2, 2, 80)[:, None]
    y = np.c_[x + generator.normal(0, 1, x.shape), np.sin(12 * x)]

    def log_evidence(stretch, noise):
        covariance = np.eye(80) + np.exp(-(((x - x.T) / stretch) ** 2) / 2) / noise
        squares = np.sum(y * np.linalg.solve(covariance, y), axis=0)
        return -(80 * np.log(squares) + np.linalg.slogdet(covariance)[1]) / 2 + 3 * np.log(stretch)

    grid = np.array([(4.0**-i, noise) for i in range(4) for noise in (0.003, 0.05, 0.5, 5)])
    expected = np.array([log_evidence(*point) for point in grid])
    pilot = Pilot(kernels.Gaussian(length=1.0), x[:, :, None], None, y, np.zeros(2), np.ones(80))
    best = jax.jit(Pilot.best)(pilot)
    assert best.stretch[0] > best.stretch[1]
    np.testing.assert_allclose(np.c_[best.stretch, best.noise], grid[expected.argmax(axis=0)])
    np.testing.assert_allclose(best.log_evidence, expected.max(axis=0) / 80)
