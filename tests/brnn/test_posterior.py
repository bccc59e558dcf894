"""The function's posterior, known noise, more rows and trained weights, against closed forms."""

import dataclasses
import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jbrnn
from jbrnn import Options, Status, kernels
from jbrnn.likelihoods import Bernoulli, Poisson
from tests.cases import LINEAR, NEW, X, Y, fit, rmse, sample, truth

KEY, HELD = jax.random.key(0), Options(hold=True)
VARIANCES = np.random.default_rng(3).uniform(0.05, 0.5, 100) ** 2
NOISY = truth(X) + np.random.default_rng(4).normal(0, VARIANCES**0.5)
PAIR = np.c_[Y, Y + NOISY + X[:, 2]]
AT = NEW[:6]


def radial(a, b):
    return np.exp(-np.sum((a[:, None] - b[None]) ** 2, axis=2) / 2)


def closed_form(prior, x, y, noise):
    """The mean and covariance at AT, for a prior covariance between rows."""
    gain = np.linalg.solve(prior(x, x) + noise, prior(x, AT)).T
    return gain @ y, prior(AT, AT) - gain @ prior(x, AT)


def matches(model, expected, atol=1e-6):
    f, (mean, covariance) = jbrnn.predictive(model, AT, noise=False), expected
    np.testing.assert_allclose(np.ravel(f.mean), mean, atol=atol)
    np.testing.assert_allclose(jbrnn.predict(model, AT), f.mean, atol=atol)
    np.testing.assert_allclose(np.ravel(f.std**2), np.diag(covariance), atol=atol)
    np.testing.assert_allclose(np.reshape(f.covariance(), covariance.shape), covariance, atol=atol)
    return f


def have_moments(draws, mean, covariance):
    draws, std = np.reshape(draws, (len(draws), -1)), np.diag(covariance) ** 0.5
    np.testing.assert_allclose((draws.mean(axis=0) - mean) / std, 0, atol=0.08)
    np.testing.assert_allclose((np.cov(draws.T) - covariance) / np.outer(std, std), 0, atol=0.12)


def reloaded(model, **code):
    jbrnn.save(file := io.BytesIO(), model)
    return jbrnn.load(io.BytesIO(file.getvalue()), **code)


SHARED = {"standardize": False, "options": HELD, "neurons": None, "beta": 10.0}
RADIAL = {"kernel": kernels.Gaussian(length=1.0, variance=2.0)}
FORMS = {
    "primal": ({"network": LINEAR, "alpha": 2.0}, lambda a, b: a @ b.T / 4),
    "dual": ({"network": LINEAR, "alpha": 2.0, "solver": "dual"}, lambda a, b: a @ b.T / 4),
    "kernel": (
        {"network": LINEAR, "alpha": 2.0, **RADIAL},
        lambda a, b: a @ b.T / 4 + 2 * radial(a, b),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_more_rows_give_the_posterior_of_all(form):
    settings, prior = FORMS[form]
    model = fit(X[:20], Y[:20], **SHARED, **settings)
    offset = Y[:20].mean() * (form == "kernel")

    def expected(n):
        noise = np.r_[np.full(20, 0.05), 0.05 / 3, VARIANCES[21:]][:n]
        mean, covariance = closed_form(prior, X[:n], Y[:n] - offset, np.diag(noise))
        return mean + offset, covariance

    f = matches(model, expected(20))
    have_moments(f.sample(KEY, 4000), *expected(20))
    np.testing.assert_allclose(jbrnn.predictive(model, AT).std ** 2, f.std**2 + 0.05)
    model = jbrnn.condition(model, X[20:21], Y[20:21], weights=[3])
    model = jbrnn.condition(model, X[21:60], Y[21:60], noise=VARIANCES[21:60])
    model = reloaded(model, network=LINEAR)
    matches(model, expected(60))
    have_moments(jbrnn.draw(KEY, model, AT, count=4000), *expected(60))
    parts = jbrnn.components(model, AT).values()
    np.testing.assert_allclose(
        offset + sum(part.mean for part in parts), expected(60)[0], atol=1e-6
    )


def test_inducing_rows_that_stand_for_all_take_more_rows_as_the_exact_kernel_does():
    x, y = X[:, :1], Y
    at = NEW[:6, :1]
    exact, model = (
        jbrnn.condition(fit(x[:40], y[:40], **SHARED, **RADIAL, inducing=count), x[40:], y[40:])
        for count in (False, 20)
    )
    ours, theirs = (jbrnn.predictive(each, at, noise=False) for each in (model, exact))
    np.testing.assert_allclose(ours.mean, theirs.mean, atol=1e-3)
    np.testing.assert_allclose(ours.covariance(), theirs.covariance(), atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel": kernels.Linear()},
        pytest.param({"kernel": kernels.Linear() + kernels.Gaussian()}, marks=pytest.mark.slow),
        pytest.param({"kernel": kernels.Linear(), "rank": 0}, marks=pytest.mark.slow),
    ],
)
def test_several_outputs_take_more_cells(settings):
    model = fit(X[:60], PAIR[:60], neurons=None, **settings)
    both = jbrnn.predictive(model, np.r_[AT, X[60:64]], noise=False)
    mean, covariance = np.ravel(both.mean), np.reshape(both.covariance(), (20, 20))
    noise, seen = np.kron(np.eye(4), model.variances["noise"]), np.arange(8) != 3
    known = 12 + np.flatnonzero(seen)
    total = covariance[np.ix_(known, known)] + noise[np.ix_(seen, seen)]
    gain = np.linalg.solve(total, covariance[known, :12]).T
    expected = (
        mean[:12] + gain @ (PAIR[60:64].ravel()[seen] - mean[known]),
        covariance[:12, :12] - gain @ covariance[known, :12],
    )
    y = np.where(seen.reshape(4, 2), PAIR[60:64], np.nan)
    more = jbrnn.condition(model, X[60:64], y, observed=~np.isnan(y))
    matches(more, expected)
    have_moments(jbrnn.draw(KEY, more, AT, count=4000), *expected)


@pytest.mark.parametrize("likelihood", [Poisson(), Bernoulli()], ids=str)
def test_more_counts_or_classes_come_near_a_fit_of_all(likelihood):
    x = sample(rows=400)[0]
    y = np.random.default_rng(0).poisson(np.exp(x @ [1, -1, 0.5]))
    y = y if likelihood == Poisson() else np.sign(y)
    settings = {"network": LINEAR, "alpha": 0.5, "likelihood": likelihood} | SHARED | {"beta": None}
    first, whole = (fit(x, y, weights=np.arange(400) < n, **settings) for n in (100, 400))
    models = first, jbrnn.condition(first, x[100:], y[100:]), whole
    before, after, best = (jbrnn.predictive(model, NEW, noise=False) for model in models)
    assert rmse(after.mean, best.mean) < rmse(before.mean, best.mean) / 5
    np.testing.assert_allclose(after.std, best.std, rtol=0.1)


def test_an_ensembles_function_mixes_its_members_and_has_slopes_in_x():
    model = jbrnn.condition(fit(X[:90], Y[:90], members=2), X[90:], Y[90:])
    f = jbrnn.predictive(model, AT, noise=False)
    np.testing.assert_allclose(f.mean, jbrnn.predict(model, AT))
    have_moments(draws := f.sample(KEY, 4000), np.array(f.mean), np.array(f.covariance()))
    low, high = np.array(f.interval(0.8))[:, None]
    assert np.mean((low < draws) & (draws < high)) == pytest.approx(0.8, abs=0.02)

    @jax.jit
    def best(step):
        return jbrnn.predictive(model, AT + step, noise=False).sample(KEY, 10).max(axis=1).mean()

    assert jax.grad(best)(0.0) == pytest.approx(float(best(1e-6) - best(-1e-6)) / 2e-6, rel=1e-4)
    with pytest.raises(ValueError, match="noise=False"):
        jbrnn.predictive(model, AT).covariance()
    twice = jbrnn.predictive(model, AT[[0, 0, 1, 1, 2, 2]], noise=False).sample(KEY, 4000)
    np.testing.assert_allclose(twice[:, ::2], twice[:, 1::2], atol=1e-5)


def test_bad_new_rows_are_an_error_or_a_status():
    model = fit(X[:20], Y[:20], **SHARED, **FORMS["primal"][0])
    with pytest.raises(ValueError, match="y holds NaN at row 0"):
        jbrnn.condition(model, X[:1], [np.nan])
    failed = jbrnn.condition(model, X[:1], jnp.array([np.nan]), weights=[1])
    assert failed.status == Status.NONFINITE_INPUT
    assert np.isnan(jbrnn.predict(failed, AT)).all()
    idle = jbrnn.condition(model, X[:1], [np.nan], weights=[0])
    np.testing.assert_allclose(jbrnn.predict(idle, AT), jbrnn.predict(model, AT))


@pytest.mark.parametrize("settings", [{}, {"neurons": None, "kernel": kernels.Matern52()}])
def test_without_a_signal_few_rows_leave_the_function_uncertain(settings):
    found = []
    for seed in range(8):
        y = np.random.default_rng(seed).normal(0, 3, 100)
        model = fit(X, y, weights=np.arange(100) < 10, **settings)
        f = jbrnn.predictive(model, AT, noise=False)
        assert np.median(f.std) > 0.7 * y[:10].std() / 10**0.5
        assert np.all(f.std < jbrnn.predictive(model, AT).std)
        found += [(model, f)] * bool(model.status == Status.NO_SIGNAL)
    model, f = found[0]
    have_moments(jbrnn.draw(KEY, model, AT, count=4000), np.array(f.mean), np.array(f.covariance()))


def test_the_automatic_model_doubts_a_plane_through_a_few_rows_and_conditions_as_it_predicts():
    def automatic(y, n):
        return fit(X[:40], y, neurons=None, kernel="auto", weights=np.arange(40) < n)

    for seed in range(10):
        y = np.random.default_rng(seed).normal(size=40)
        f = jbrnn.predictive(automatic(y, 4), AT, noise=False)
        assert np.median(f.std) > 0.1 * y[:4].std()
    model = automatic(Y[:40], 40)
    uniform = dataclasses.replace(model.calibration, profile=None)  # It moves no mean.
    model = dataclasses.replace(model, calibration=uniform)
    f, p = (jbrnn.predictive(model, AT, noise=noise) for noise in (False, True))
    moved = jbrnn.predict(jbrnn.condition(model, AT[:1], p.mean[:1] + 1), AT) - p.mean
    np.testing.assert_allclose(moved, f.covariance()[0] / p.std[0] ** 2, atol=1e-6)


def test_in_float32_a_noiseless_fit_has_a_true_rmse_and_true_samples():
    x, y = X.astype("f4"), truth(X).astype("f4")
    model = fit(x, y, neurons=None, kernel=kernels.Matern52(), noise=0)
    assert model.rmse == pytest.approx(rmse(jbrnn.predict(model, x), y), rel=0.3)
    f = jbrnn.predictive(model, np.r_[3 * AT, X], noise=False)
    np.testing.assert_allclose(f.sample(KEY, 4000).std(axis=0)[:6], f.std[:6], rtol=0.06)


@pytest.mark.parametrize("form", FORMS)
def test_known_variances_give_the_closed_form(form):
    settings, prior = FORMS[form]
    model = fit(X, NOISY, noise=VARIANCES, **SHARED | settings | {"beta": None})
    offset, noise = NOISY.mean() * (form == "kernel"), np.diag(VARIANCES)
    mean, covariance = closed_form(prior, X, NOISY - offset, noise)
    f = matches(model, (mean + offset, covariance))
    total = prior(X, X) + noise
    evidence = stats.multivariate_normal.logpdf(NOISY - offset, cov=total)
    assert model.log_evidence == pytest.approx(evidence)
    assert model.rmse == pytest.approx(rmse(jbrnn.predict(model, X), NOISY))
    for given, added in (True, VARIANCES.mean()), (VARIANCES[:6], VARIANCES[:6]), (0.0, 0):
        np.testing.assert_allclose(
            jbrnn.predictive(model, AT, noise=given).std ** 2, f.std**2 + added
        )
    left_out, inverse = jbrnn.leave_one_out(model, X, NOISY, noise=VARIANCES), np.linalg.inv(total)
    np.testing.assert_allclose(left_out.std**2, 1 / np.diag(inverse), rtol=1e-6)
    np.testing.assert_allclose(
        NOISY - left_out.mean, inverse @ (NOISY - offset) / np.diag(inverse), atol=1e-6
    )


def test_a_meta_analysis_learns_only_the_variance_between_studies():
    y, studies = 100 * NOISY, np.arange(100.0)
    model = fit(studies, y, neurons=None, kernel=kernels.Factor(column=0), noise=1e4 * VARIANCES)

    def restricted(between):
        weights = 1 / (between + 1e4 * VARIANCES)
        squares = weights @ (y - weights @ y / weights.sum()) ** 2
        return np.log(weights).sum() - np.log(weights.sum()) - squares

    best = max(np.geomspace(1e3, 2e4, 3000), key=restricted)
    assert model.variances["kernel"] == pytest.approx(best, rel=0.005)
    assert model.variances["noise"] == pytest.approx(1e4 * VARIANCES.mean())
    assert model.variance_errors["noise"] < 1e-5 < model.variance_errors["kernel"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"neurons": None, "kernel": "auto"}, marks=pytest.mark.slow),
        pytest.param(
            {"neurons": None, "inducing": 60, "rank": 0, **RADIAL}, marks=pytest.mark.slow
        ),
    ],
)
def test_known_variances_discount_the_noisy_cells_of_each_column(settings):
    variances = np.where(np.arange(200).reshape(100, 2) % 3, 1e-4, 4)
    y = truth(X)[:, None] + np.random.default_rng(0).normal(0, variances**0.5)
    y[5, 0] = variances[5, 0] = np.nan
    model = fit(X, y, noise=variances, observed=~np.isnan(y), **settings)
    assert rmse(jbrnn.predict(model, NEW), truth(NEW)[:, None]) < 0.12
    np.testing.assert_allclose(np.diag(model.variances["noise"]), np.nanmean(variances, axis=0))


def test_a_fit_has_derivatives_in_its_known_variances():
    @jax.jit
    def upper(factor):
        settings = {"neurons": (), "alpha": 1.0, "options": HELD}
        p = jbrnn.predictive(fit(X, NOISY, noise=VARIANCES**factor, **settings), AT)
        return p.mean[0] + p.std[0]

    assert jax.grad(upper)(1.0) == pytest.approx(float(upper(1.0001) - upper(0.9999)) / 2e-4, 1e-4)


def test_folds_keep_their_rows_variances():
    found = jbrnn.cross_validate(KEY, X, NOISY, folds=2, neurons=4, noise=VARIANCES).predictive
    assert np.all(found.std**2 > VARIANCES)
    assert np.corrcoef(found.std**2, VARIANCES)[0, 1] > 0.7


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"noise": -VARIANCES}, "noise is -0.00.* at row 0"),
        ({"noise": VARIANCES[1:]}, r"y's shape \(100,\)"),
        ({"noise": True}, "leave it out"),
        ({"noise": 1, "beta": 1}, "Leave one of them out"),
        ({"noise": 1, "likelihood": jbrnn.likelihoods.StudentT()}, "go with Gaussian"),
    ],
)
def test_bad_variances_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        fit(**settings)


def features(params, x):
    return jnp.tanh(x @ params["hidden"])


def apply(params, x):
    return features(params, x) @ params["last"]["kernel"]


def test_laplace_over_the_last_layer_is_bayesian_regression_at_the_best_evidence():
    params = {
        "hidden": np.random.default_rng(0).normal(size=(3, 12)),
        "last": {"kernel": np.zeros(12)},
    }
    basis = functools.partial(features, params)
    linear = fit(
        basis(X),
        Y,
        neurons=None,
        network=LINEAR,
        standardize=False,
        options=Options(tolerance=1e-12),
    )
    params["last"]["kernel"] = linear.params
    model = jbrnn.laplace(apply, params, X, Y, subset="last")
    jax.tree.map(np.testing.assert_array_equal, model.params, params)
    (alpha,), noise = map(float, model.alpha.values()), float(model.variances["noise"])

    def prior(a, b, alpha=alpha):
        return np.array(basis(a) @ basis(b).T) / (2 * alpha)

    def evidence(alpha, noise):
        return stats.multivariate_normal.logpdf(Y, cov=prior(X, X, alpha) + noise * np.eye(100))

    assert model.log_evidence == pytest.approx(evidence(alpha, noise))
    for factor in 0.98, 1.02:
        assert (
            max(evidence(factor * alpha, noise), evidence(alpha, factor * noise))
            < model.log_evidence
        )
    network = jbrnn.Network(lambda key, x: params, apply)
    more = jbrnn.condition(reloaded(model, network=network), X[:9], NOISY[:9])
    expected = closed_form(prior, np.r_[X, X[:9]], np.r_[Y, NOISY[:9]], noise * np.eye(109))
    matches(more, expected, atol=1e-4)
    drawn = jbrnn.draw_params(KEY, model, count=2)
    assert np.all(drawn["hidden"][0] == params["hidden"])
    assert np.all(drawn["last"]["kernel"][0] != linear.params)
    same = jbrnn.laplace(network, params, X, Y, subset={"hidden": False, "last": True})
    assert same.log_evidence == model.log_evidence


def test_laplace_leaves_a_classifiers_outputs_where_they_are():
    labels, weights = X[:, 0] > X[:, 1] / 2, np.array([9.0, -4.0, 0.5])
    settings = {"likelihood": jbrnn.likelihoods.Bernoulli()}
    model = jbrnn.laplace(LINEAR, weights, X, labels, **settings)
    f = jbrnn.predictive(model, NEW, noise=False)
    np.testing.assert_allclose(np.ravel(f.mean), NEW @ weights, atol=1e-12)
    np.testing.assert_array_equal(jbrnn.predict(model, NEW), NEW @ weights > 0)
    moved = jbrnn.laplace(LINEAR, weights, X, labels, center="mean", **settings)
    assert abs(jbrnn.predictive(moved, NEW, noise=False).mean - f.mean).max() > 0.5


def test_laplace_takes_flaxs_and_equinoxs_weights_as_they_are():
    flax, equinox = pytest.importorskip("flax.linen"), pytest.importorskip("equinox")
    module = flax.Sequential([flax.Dense(4), jnp.tanh, flax.Dense(1)])
    first, last = (fitted := fit(standardize=False).params).weights
    layers = zip(("layers_0", "layers_2"), (first, last), fitted.biases, strict=True)
    params = {"params": {name: {"kernel": w, "bias": b} for name, w, b in layers}}
    mlp = equinox.nn.MLP(3, 1, 4, 1, jnp.tanh, key=KEY)
    arrays, rest = equinox.partition(mlp, equinox.is_inexact_array)
    leaves = first.T, fitted.biases[0], last.T, fitted.biases[1]
    arrays = jax.tree.unflatten(jax.tree.structure(arrays), leaves)
    models = [
        jbrnn.laplace(module.apply, params, X, Y),
        jbrnn.laplace(lambda p, x: jax.vmap(equinox.combine(p, rest))(x), arrays, X, Y),
    ]
    ours, theirs = (jbrnn.predictive(model, NEW) for model in models)
    np.testing.assert_allclose(ours.mean, module.apply(params, NEW)[:, 0])
    np.testing.assert_allclose(ours.std, theirs.std)
    assert np.mean(abs(ours.mean - sample(99, 500)[1]) < 2 * ours.std) > 0.88
    assert [model.status for model in models] == [Status.CONVERGED] * 2
    with pytest.raises(ValueError, match=r"equinox\.partition"):
        jbrnn.laplace(apply, mlp, X, Y)
    with pytest.raises(ValueError, match="params/layers_2/kernel"):
        jbrnn.laplace(module.apply, params, X, Y, subset="last")
    with pytest.raises(ValueError, match="Save the model"):
        jbrnn.save(io.BytesIO(), jbrnn.predictive(models[0], NEW, noise=False))
