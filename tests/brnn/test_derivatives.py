"""`jax.grad` through a fit, against fitting again on changed data."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from jax.flatten_util import ravel_pytree

import jbrnn
from jbrnn.likelihoods import Ordinal
from tests.cases import NEW, X, Y, fit

KEY = jax.random.key(0)
COUNTS = 1 + np.arange(100.0) % 2
DATA = X, Y, COUNTS
NUDGES = [np.random.default_rng(i).standard_normal(a.shape) for i, a in enumerate(DATA)]


def differences(function, data, nudges, step=2e-4):
    """The function's slope along each nudge."""

    def at(index, reach):
        return function(*(a + reach * (i == index) * nudges[i] for i, a in enumerate(data)))

    return [(at(i, step) - at(i, -step)) / (2 * step) for i in range(len(data))]


def along(gradients, nudges):
    return [np.vdot(*pair) for pair in zip(gradients, nudges, strict=True)]


def test_the_gradient_is_that_of_minimising_f_again():
    """SciPy finds the new minimum, with new scaling and with alpha and beta as they were."""

    def prediction(x, y, weights):
        model = fit(x, y, weights=weights, options=jbrnn.Options(occam=0, patience=400))
        return jbrnn.predict(model, NEW[:5]).sum(), model

    gradients, model = jax.grad(prediction, (0, 1, 2), has_aux=True)(*DATA)
    theta, unravel = ravel_pytree(model.params)

    @jax.jit
    @jax.grad
    def gradient(theta, x, y, weights):
        fixed = {"alpha": model.alpha, "beta": model.beta, "weights": weights}
        return jbrnn.brnn.objective(unravel(theta), x, y, **fixed)

    def again(x, y, weights):
        def units(a):
            center = np.average(a, 0, weights)
            return type(model.x_scaling)(center, np.average((a - center) ** 2, 0, weights) ** 0.5)

        scaled = units(x).apply(x), units(y).apply(y), weights
        params = unravel(scipy.optimize.root(gradient, theta, scaled, tol=1e-13).x)
        moved = dataclasses.replace(model, params=params, x_scaling=units(x), y_scaling=units(y))
        return jbrnn.predict(moved, NEW[:5]).sum()

    np.testing.assert_allclose(
        along(gradients, NUDGES), differences(again, DATA, NUDGES), rtol=2e-3
    )
    np.testing.assert_allclose(gradients[1].sum(), 5, rtol=1e-6)  # Raising all y raises all five.


@pytest.mark.parametrize(
    ("y", "settings"),
    [(Y, {}), (np.digitize(Y, [0, 0.8]), {"likelihood": Ordinal(3), "solver": "dual"})],
    ids=["gaussian", "ordinal"],
)
def test_densities_and_the_evidence_follow_a_held_refit(y, settings):
    start, held = fit(y=y, weights=COUNTS, **settings), jbrnn.Options(hold=True)
    x, weights = X.copy(), COUNTS.copy()
    x[0], weights[0] = np.nan, 0
    nudges = NUDGES[0], NUDGES[2] * (weights > 0)

    def score(x, weights):
        solver = settings.get("solver", "auto")
        model = jbrnn.fit(KEY, x, y, weights=weights, start=start, options=held, solver=solver)
        return jbrnn.predictive(model, NEW[:5]).log_prob(y[:5]).sum() + model.log_evidence

    gradients = jax.grad(score, (0, 1))(x, weights)
    np.testing.assert_allclose(
        along(gradients, nudges), differences(score, (x, weights), nudges), 2e-3
    )
    assert not jnp.any(gradients[0][0])
    assert gradients[1][0] == 0
