"""Both forms, with and without the dense layer's short cuts, against the equations in NumPy."""

import jax
import numpy as np
import pytest

import jbrnn
from jbrnn.linalg import gram
from jbrnn.networks.dense import Dense
from jbrnn.runtime import device
from tests.cases import LINEAR, NEW, X, Y, as_general, fit, sample

COUNTS = np.random.default_rng(5).integers(0, 4, 100).astype(float)


def outputs_and_jacobian(params, x):
    """Returns those of one layer of tanh neurons, with the columns in the order of `flat`."""
    (first, second), (hidden, last) = params
    activations = np.tanh(x @ first + hidden)
    by_hidden = (1 - activations**2) * second.T
    by_first = (x[:, :, None] * by_hidden[:, None]).reshape(len(x), -1)
    return activations @ second[:, 0] + last, np.c_[
        by_first, activations, by_hidden, np.ones(len(x))
    ]


def flat(params):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])


def laplace(model, x, y, weights, new):
    """The evidence, gamma, error bars and F at the model's own weights, alpha and beta."""
    model = jax.tree.map(lambda a: np.asarray(a, float), model)
    center, scale = (np.average(a, axis=0, weights=weights) for a in (x, x**2))
    xs, new_xs = ((a - center) / np.sqrt(scale - center**2) for a in (x, new))
    repeated = np.repeat(y, weights.astype(int))
    n, ys = len(repeated), (y - repeated.mean()) / repeated.std()
    theta, beta = flat(model.params), float(model.beta)
    a = np.full(len(theta), 2 * model.alpha["other"])
    a[: model.params.weights[0].size] = 2 * model.alpha["layer1"]
    outputs, j = outputs_and_jacobian(model.params, xs)
    _, new_j = outputs_and_jacobian(model.params, new_xs)
    hessian = 2 * beta * j.T @ (weights[:, None] * j) + np.diag(a)
    f = beta * weights @ (ys - outputs) ** 2 + a @ theta**2 / 2
    evidence = -f - np.linalg.slogdet(hessian / a)[1] / 2 + n / 2 * np.log(beta / np.pi)
    variance = 1 / (2 * beta) + np.sum(new_j * np.linalg.solve(hessian, new_j.T).T, axis=1)
    gamma = len(a) - a @ np.diag(np.linalg.inv(hessian))
    return evidence - n * np.log(repeated.std()), gamma, repeated.std() * np.sqrt(variance), f


def check_posterior(model, x, y, weights, new):
    scaled = model.x_scaling.apply(x), model.y_scaling.apply(y)
    settings = {"alpha": model.alpha, "beta": model.beta, "weights": weights}
    f = jbrnn.brnn.objective(model.params, *scaled, **settings)
    found = model.log_evidence, model.gamma, jbrnn.predictive(model, new).std, f
    for pair in zip(found, laplace(model, x, y, weights, new), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-8)


@pytest.mark.parametrize(
    ("rows", "inputs", "noise"), [(100, 3, 0.1), (1000, 3, 0.02), (50, 100, 0)]
)
def test_float32_gives_the_evidence_to_within_a_few_units(rows, inputs, noise):
    x, y = sample(0, rows, inputs, noise)
    if inputs > rows:  # Few directions and no noise, so that beta grows as far as it can.
        y = x @ x[:3].sum(axis=0)
    model = fit(x.astype("float32"), y.astype("float32"))
    evidence, _, std, _ = laplace(model, x, y, np.ones(rows), x[:10] / 2)
    assert abs(float(model.log_evidence) - evidence) < 8
    np.testing.assert_allclose(jbrnn.predictive(model, x[:10] / 2).std, std, rtol=0.05)


@pytest.mark.parametrize("solver", ["primal", "dual"])
def test_the_posterior_is_laplaces(solver):
    check_posterior(fit(weights=COUNTS, solver=solver), X, Y, COUNTS, NEW)


@pytest.mark.parametrize(("neurons", "method"), [(6, gram.Pairs), (4, gram.Quarters)])
def test_the_tuned_primal_paths_give_the_duals_fit(monkeypatch, neurons, method):
    def choose(factors, _):
        sizes = [factor.shape[-1] for factor in factors]
        return method(*sizes) if sizes[1] == neurons else gram.Plain(*sizes)  # That is ridge's.

    monkeypatch.setattr(gram, "choose", choose)
    monkeypatch.setattr(device, "chunk_rows", lambda size: 40)
    x, y = sample(inputs=9)
    settings = {"neurons": neurons, "weights": COUNTS, "options": jbrnn.Options(epochs=12)}
    primal, dual = (fit(x, y, solver=solver, **settings) for solver in ("primal", "dual"))
    np.testing.assert_allclose(*(flat(m.params) for m in (primal, dual)), atol=1e-8)
    check_posterior(primal, x, y, COUNTS, sample(seed=1, inputs=9)[0])


def test_the_general_forms_take_the_same_steps_as_the_short_cuts():
    settings = {"prior": "shared", "options": jbrnn.Options(epochs=15, occam=0)}
    general = {"neurons": None, "network": as_general(Dense((4,)))}
    tuned, *others = (
        fit(solver=solver, **settings, **network)
        for network in ({}, general)
        for solver in ("primal", "dual")
    )
    for other in others:
        np.testing.assert_allclose(*(flat(m.params) for m in (tuned, other)), atol=1e-8)
        np.testing.assert_allclose(*(m.history.log_evidence for m in (tuned, other)), rtol=1e-8)
        np.testing.assert_allclose(*(jbrnn.predictive(m, NEW).std for m in (tuned, other)), 1e-7)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-7), ("float32", 3e-3)])
@pytest.mark.parametrize(("rows", "inputs"), [(60, 5), (30, 45)], ids=["primal", "dual"])
def test_a_linear_model_gives_the_closed_forms(rows, inputs, dtype, tolerance):
    """Bayesian linear regression as a Gaussian process, which shares no formula with the fit."""
    x, y = sample(3, rows, 8, noise=1.0, function=lambda x: x.sum(axis=1))
    x = x @ sample(5, 8, inputs)[0]  # Of low rank, so that the wide case cannot interpolate.
    new = sample(4, 10, inputs)[0]
    model = fit(x.astype(dtype), y.astype(dtype), neurons=None, network=LINEAR)
    xs, new_xs = ((a - x.mean(0)) / x.std(0) for a in (x, new))
    (alpha,) = map(float, model.alpha.values())
    signal, noise = y.var() / (2 * alpha), y.var() / (2 * float(model.beta))
    covariance, cross = signal * xs @ xs.T + noise * np.eye(rows), signal * new_xs @ xs.T
    solved = np.linalg.solve(covariance, y - y.mean())
    evidence = -((y - y.mean()) @ solved + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
    explained = np.sum(cross * np.linalg.solve(covariance, cross.T).T, axis=1)
    p = jbrnn.predictive(model, new)
    assert model.status == jbrnn.Status.CONVERGED
    np.testing.assert_allclose(model.log_evidence, evidence, rtol=tolerance)
    np.testing.assert_allclose(p.mean, y.mean() + cross @ solved, atol=tolerance)
    variance = noise + signal * np.sum(new_xs**2, axis=1) - explained
    np.testing.assert_allclose(p.std**2, variance, rtol=tolerance)


def test_a_linear_models_alpha_and_beta_are_scikit_learns():
    from sklearn.linear_model import BayesianRidge

    x, y = sample(3, 60, 5, noise=1.0, function=lambda x: x.sum(axis=1))
    model = fit(x, y, neurons=None, network=LINEAR)
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0.0)
    peer = BayesianRidge(tol=1e-14, fit_intercept=False, **flat)
    peer.fit((x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std())
    np.testing.assert_allclose(2 * model.alpha["other"], peer.lambda_, rtol=1e-6)
    np.testing.assert_allclose(2 * model.beta, peer.alpha_, rtol=1e-6)


def test_the_dual_holds_neither_j_nor_a_square_of_the_parameters():
    rows, inputs, neurons = 40, 50_000, 16
    x, y = (jax.ShapeDtypeStruct(shape, float) for shape in ((rows, inputs), (rows,)))
    program = jax.jit(lambda x, y: jbrnn.predictive(fit(x, y, neurons=neurons), x)).lower(x, y)
    half_of_j, for_ridge = 8 * rows * inputs * neurons / 2, 8 * rows * inputs
    assert program.compile().memory_analysis().temp_size_in_bytes < half_of_j + for_ridge


def test_the_primal_never_holds_j_whole():
    rows, inputs, neurons = 4_000_000, 10, 16
    x, y = (jax.ShapeDtypeStruct(shape, float) for shape in ((rows, inputs), (rows,)))
    program = jax.jit(lambda x, y: jbrnn.predictive(fit(x, y, neurons=neurons), x)).lower(x, y)
    assert program.compile().memory_analysis().temp_size_in_bytes < 8 * rows * inputs * neurons / 2
