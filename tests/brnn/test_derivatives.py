"""`jax.grad` through a fit, against fitting again on changed data."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from jax.flatten_util import ravel_pytree

import jbrnn
from jbrnn.likelihoods import Ordinal
from tests.cases import NEW, X, Y, fit

KEY, HELD = jax.random.key(0), jbrnn.Options(hold=True)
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
    """SciPy finds the new minimum, with the scaling, alpha and beta as they were."""

    start = fit(weights=COUNTS, options=jbrnn.Options(occam=0))

    def prediction(x, y, weights):
        model = jbrnn.fit(KEY, x, y, weights=weights, start=start, options=HELD)
        return jbrnn.predict(model, NEW[:5]).sum(), model

    gradients, model = jax.grad(prediction, (0, 1, 2), has_aux=True)(*DATA)
    theta, unravel = ravel_pytree(model.params)

    @jax.jit
    @jax.grad
    def gradient(theta, x, y, weights):
        fixed = {"alpha": model.alpha, "beta": model.beta, "weights": weights}
        return jbrnn.brnn.objective(unravel(theta), x, y, **fixed)

    def again(x, y, weights):
        scaled = model.x_scaling.apply(x), model.y_scaling.apply(y), weights
        params = unravel(scipy.optimize.root(gradient, theta, scaled, tol=1e-13).x)
        return jbrnn.predict(dataclasses.replace(model, params=params), NEW[:5]).sum()

    np.testing.assert_allclose(
        along(gradients, NUDGES), differences(again, DATA, NUDGES), rtol=2e-3
    )


@pytest.mark.parametrize(
    ("y", "settings"),
    [
        (Y, {}),
        pytest.param(
            np.digitize(Y, [0, 0.8]),
            {"likelihood": Ordinal(3), "solver": "dual"},
            marks=pytest.mark.slow,
        ),
    ],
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


def test_derivatives_in_alpha_and_beta_are_those_of_ridge_regression():
    design, new = np.c_[X, np.ones(100)], np.r_[NEW[0], 1]

    def ours(alpha, beta):
        model = fit(neurons=(), standardize=False, alpha=alpha, beta=beta, options=HELD)
        p = jbrnn.predictive(model, NEW[:1])
        return jnp.hstack([p.mean, p.std, model.log_evidence, model.gamma, model.alpha["other"]])

    def closed_form(alpha, beta):
        inverse = jnp.linalg.inv(2 * beta * design.T @ design + 2 * alpha * jnp.eye(4))
        covariance = design @ design.T / (2 * alpha) + jnp.eye(100) / (2 * beta)
        evidence = jax.scipy.stats.multivariate_normal.logpdf(Y, 0 * Y, covariance)
        mean, variance = 2 * beta * new @ inverse @ design.T @ Y, new @ inverse @ new + 0.5 / beta
        return jnp.hstack([mean, variance**0.5, evidence, 4 - 2 * alpha * inverse.trace(), alpha])

    expected = jax.jit(jax.jacfwd(closed_form, (0, 1)))(3.0, 2.0)
    for derivative in jax.jacfwd, jax.jacrev:
        chex.assert_trees_all_close(derivative(ours, (0, 1))(3.0, 2.0), expected, rtol=1e-7)


def continued(start, options, scale):
    alpha = jax.tree.map(lambda a: scale * a, start.alpha)
    model = jbrnn.fit(KEY, X, Y, start=dataclasses.replace(start, alpha=alpha), options=options)
    return jbrnn.predict(model, NEW[:5]).sum()


@pytest.mark.parametrize("members", [1, 2])
def test_a_starting_models_alpha_has_a_derivative_if_it_is_held(members):
    prediction = functools.partial(continued, fit(members=members), HELD)
    np.testing.assert_allclose(
        jax.grad(prediction)(1.0), differences(prediction, [1.0], [1], 1e-2), 2e-3
    )


def test_a_validation_score_has_a_derivative_in_alpha():
    def score(alpha):
        found = jbrnn.cross_validate(KEY, X, Y, folds=2, neurons=(), alpha=alpha, options=HELD)
        return found.scores["log_loss"].sum()

    np.testing.assert_allclose(jax.grad(score)(9.0), differences(score, [9.0], [1]), 1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: continued(fit(), jbrnn.Options(), a),
        lambda a: fit(alpha=a).rmse,
        lambda a: fit(beta=a).rmse,
        jax.jit(lambda a: fit(alpha={"other": a}).rmse),
        lambda a: jbrnn.cross_validate(KEY, X, Y, alpha=a).gamma[0],
        lambda a: fit(options=jbrnn.Options(occam=a, hold=True)).rmse,
        lambda a: fit(options=jbrnn.Options(damping=jbrnn.lm.Nielsen(mu=a))).rmse,
        lambda a: jbrnn.compat.brnn(KEY, X, Y, mu=a).rmse,
    ],
)
def test_a_derivative_that_is_not_supported_raises(function):
    for derivative in jax.grad, jax.jacfwd:
        with pytest.raises(ValueError, match="There is no derivative in"):
            derivative(function)(1.0)


def test_where_hold_is_traced_such_a_derivative_is_nan():
    slope = jax.jit(jax.grad(lambda a, options: fit(neurons=(), alpha=a, options=options).rmse))
    assert np.isnan(slope(1.0, jbrnn.Options()))
    assert slope(1.0, HELD) > 0


@pytest.mark.parametrize(
    "function",
    [
        lambda y: jbrnn.predict(fit(y=y), NEW[:1])[0],
        jax.jit(lambda y: fit(y=y).beta),
        lambda y: fit(y=y, validation=(X, Y), options=HELD).rmse,
        lambda y: jbrnn.cross_validate(KEY, X, y).gamma[0],
        lambda y: jbrnn.compat.brnn(KEY, X, y).rmse,
    ],
    ids=["prediction", "beta", "early stop", "folds", "R"],
)
def test_a_fit_that_ends_at_no_minimum_has_no_derivative_in_its_rows(function):
    for derivative in jax.grad, jax.jacfwd:
        with pytest.raises(ValueError, match="hold=True"):
            derivative(function)(Y)


def test_the_scaling_has_its_part_in_a_derivative_and_the_history_has_none():
    def held(y):
        return fit(y=y, neurons=(), options=HELD)

    slopes = jax.grad(lambda y: jbrnn.predict(held(y), NEW[:5]).sum())(Y)
    np.testing.assert_allclose(slopes.sum(), 5)  # Raising all y raises all five.
    with pytest.raises(ValueError, match="history has no derivative"):
        jax.grad(lambda y: held(y).history.rmse[-1])(Y)


def test_steps_by_hand_have_the_forward_derivative_of_those_very_steps():
    def evidence(y):
        state = jbrnn.brnn.init(KEY, X, y, neurons=4)
        return jbrnn.brnn.finish(jbrnn.brnn.step(jbrnn.brnn.step(state)[0])[0]).log_evidence

    found = jax.jvp(evidence, (Y,), (NUDGES[1],))[1]
    np.testing.assert_allclose(found, differences(evidence, [Y], NUDGES[1:], 1e-6), 1e-6)
    with pytest.raises(ValueError, match=r"Reverse-mode|Linearization failed"):
        jax.grad(evidence)(Y)
