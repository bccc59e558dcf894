"""`Options(mixed_precision=True)`, and the steps that only a GPU takes."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jbrnn
from jbrnn.likelihoods import Ordinal
from jbrnn.runtime import device
from tests.brnn.test_forms import check_posterior
from tests.cases import NEW, X, Y, error, fit

MIXED = jbrnn.Options(mixed_precision=True)


def test_mixed_precision_fits_as_well_and_ends_with_an_exact_posterior():
    model, exact = fit(options=MIXED), fit()
    assert model.status == jbrnn.Status.CONVERGED
    assert error(model) == pytest.approx(error(exact), rel=0.02)
    assert abs(model.history.gamma[3] - exact.history.gamma[3]) > 1e-9  # The option has an effect.
    check_posterior(model, X, Y, np.ones(len(Y)), NEW)


@pytest.mark.parametrize(
    ("y", "likelihood"),
    [(np.column_stack([Y, X[:, 0]]), None), (np.digitize(Y, [0, 1]), Ordinal())],
)
def test_mixed_precision_finds_the_minimum_to_float64s_digits(y, likelihood):
    options = jbrnn.Options(mixed_precision=True, hold=True)
    model = fit(y=y, neurons=(), likelihood=likelihood, options=options)
    scaled = model.x_scaling.apply(X), y if likelihood else model.y_scaling.apply(y)
    held = {"alpha": model.alpha, "beta": model.beta, "thresholds": model.thresholds}
    slope = jax.grad(jbrnn.brnn.objective)(model.params, *scaled, likelihood=likelihood, **held)
    assert abs(ravel_pytree(slope)[0]).max() < 1e-9


def test_mixed_precision_is_a_switch():
    with pytest.raises(ValueError, match="mixed_precision must be True or False"):
        fit(options=jbrnn.Options(mixed_precision="tf32"))


def test_a_gpus_epochs_are_a_cpus(monkeypatch):
    histories = []
    for limit, on_cpu in (1000, device.on_cpu()), (20, not device.on_cpu()):  # Each is traced anew.
        monkeypatch.setattr(device, "on_cpu", lambda on_cpu=on_cpu: on_cpu)
        histories.append(fit(options=jbrnn.Options(epochs=limit)).history)
    assert histories[0].trials[:20].max() > 1
    for first, second in zip(*map(jax.tree.leaves, histories), strict=True):
        np.testing.assert_allclose(first[:20], second, rtol=1e-7)
