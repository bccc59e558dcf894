"""A user's own parts, against closed forms and peers, and through every call that takes a model."""

import io

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from sklearn.linear_model import GammaRegressor, PoissonRegressor

import jbrnn
from jbrnn import Options, Status, distributed, lm
from jbrnn.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood, Ordinal, StudentT
from jbrnn.priors import Group, Prior
from tests import parts
from tests.cases import NEW, X, Y, compilations, error, fit, sample, truth
from tests.parts import ConjugateGradient, Diagonal, Poisson

KEY = jax.random.key(0)
COUNTS = np.random.default_rng(0).poisson(np.exp(1 + truth(X))).astype(float)
SHORT = Options(epochs=12)
OWN = {
    "likelihood": {"likelihood": Poisson(), "options": SHORT},
    "prior": {"prior": parts.Sparse(0.1), "options": SHORT},
    "damping and stopping": {
        "options": Options(epochs=12, damping=Diagonal(mu=0.1), stopping=parts.SmallGradient())
    },
    "solver": {"solver": ConjugateGradient(tolerance=1e-12), "options": SHORT},
    "covariance": {"solver": parts.MeanField(), "options": SHORT},
}


def linear(y, **settings):
    return fit(y=y, neurons=(), standardize=False, **settings)


def coefficients(model):
    return np.r_[model.params.weights[0][:, 0], model.params.biases[0]]


@pytest.mark.parametrize("name", OWN)
def test_a_part_works_under_vmap_in_folds_and_in_files(name):
    def own(y, weights):
        return fit(y=y, weights=weights, **OWN[name])

    folds = np.arange(100) % 2
    models = jax.vmap(own, (None, 0))(COUNTS, np.array([folds, 1.0 - folds]))
    mapped = jax.vmap(jbrnn.predictive, (0, None))(models, X)
    found = jbrnn.cross_validate(KEY, X, COUNTS, folds=folds, neurons=4, **OWN[name])
    chex.assert_trees_all_close(
        (found.predictions, found.predictive.std),
        tuple(a[folds, np.arange(100)] for a in (mapped.mean, mapped.std)),
        rtol=1e-5,
    )
    assert found.scores["correlation"].min() > 0.5
    model = jax.tree.map(lambda a: a[0], models)
    np.testing.assert_allclose(jbrnn.predict(model, X), mapped.mean[0])
    for result in model, found:
        jbrnn.save(file := io.BytesIO(), result)
        chex.assert_trees_all_equal(jbrnn.load(io.BytesIO(file.getvalue())), result)
    assert "4 tanh neurons" in jbrnn.summary(model)


def test_all_parts_work_together_on_devices_and_in_a_stream():
    settings = OWN["likelihood"] | OWN["prior"] | OWN["solver"] | OWN["damping and stopping"]
    expected = fit(y=COUNTS, **settings)
    for rows in (X, COUNTS), (distributed.Stream(X, COUNTS, batch=40),):
        found = distributed.fit(KEY, *rows, neurons=4, **settings)
        chex.assert_trees_all_close(found.params, expected.params, atol=1e-7)


@pytest.mark.parametrize("solver", ["primal", pytest.param("dual", marks=pytest.mark.slow)])
def test_a_linear_network_with_poisson_counts_is_a_penalised_poisson_regression(solver):
    weights, y = np.arange(100.0) % 3, np.where(np.arange(100) % 3, COUNTS, np.nan)
    settings = {"likelihood": Poisson(), "alpha": 2.0, "options": Options(hold=True)}
    model, design = linear(y, weights=weights, solver=solver, **settings), np.c_[X, np.ones(100)]
    peer = PoissonRegressor(alpha=4 / 99, fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    rate = peer.fit(design, COUNTS, weights).predict(design)
    np.testing.assert_allclose(coefficients(model), peer.coef_, atol=1e-8)
    hessian = design.T @ ((weights * rate)[:, None] * design) + 4 * np.eye(4)
    evidence = weights @ scipy.stats.poisson.logpmf(COUNTS, rate) - 2 * peer.coef_ @ peer.coef_
    np.testing.assert_allclose(model.log_evidence, evidence - np.linalg.slogdet(hessian / 4)[1] / 2)

    # The rate is log-normal, which gives the moments. A fine grid gives the rest.
    variance = np.sum(design * np.linalg.solve(hessian, design.T).T, axis=1)
    p, mean = jbrnn.predictive(model, X), rate * np.exp(variance / 2)
    np.testing.assert_allclose(
        [p.mean, p.std**2], [mean, mean + mean**2 * np.expm1(variance)], 1e-6
    )
    z = np.linspace(-8, 8, 801)
    each = scipy.stats.poisson(rate * np.exp(z[:, None] * variance**0.5))
    shares = scipy.special.softmax(-(z**2) / 2)
    np.testing.assert_allclose(p.log_prob(COUNTS), np.log(shares @ each.pmf(COUNTS)), 1e-6)
    below = np.array([shares @ each.cdf(count) for count in range(60)])
    np.testing.assert_array_equal(p.interval(0.9), [(below < q).sum(axis=0) for q in (0.05, 0.95)])
    np.testing.assert_allclose(jbrnn.draw(KEY, model, X, count=4000).mean(axis=0), mean, 0.02)
    left_out = jbrnn.leave_one_out(model, X, y, weights=weights).log_prob(COUNTS)
    assert -np.inf < weights @ left_out < weights @ p.log_prob(COUNTS)


def test_a_density_with_no_value_at_0_leaves_rows_of_weight_0_out():
    y, weights = np.random.default_rng(0).gamma(5, np.exp(X[:, 0]) / 5), np.arange(100) % 2
    model = linear(y * weights, weights=weights, likelihood=parts.Gamma(), prior="none")
    peer = GammaRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(X, y, weights)
    np.testing.assert_allclose(coefficients(model), np.r_[peer.coef_, peer.intercept_], atol=1e-7)
    bad = linear(-y, weights=weights, likelihood=parts.Gamma(), prior="none")
    assert bad.status == Status.NUMERICAL_FAILURE


@pytest.mark.parametrize("y", [Y[:, None], np.c_[Y, Y]], ids=["one column", "two"])
def test_a_normal_from_its_density_alone_is_the_built_in_one(y):
    """Two equal columns have one beta between them, as a user's likelihood has."""
    settings = {"neurons": () if y.shape[1] == 2 else 4, "standardize": False, "beta": 1}
    own, built_in = (fit(y=y, likelihood=each, **settings) for each in (parts.Normal(), Gaussian()))
    np.testing.assert_allclose(own.log_evidence, built_in.log_evidence, 1e-6)
    p, q = (jbrnn.predictive(model, X) for model in (own, built_in))
    found, expected = ((a.mean, a.std, a.log_prob(y), a.interval(0.8)) for a in (p, q))
    chex.assert_trees_all_close(found, expected, atol=2e-3)


def test_a_second_output_learns_how_the_noise_varies():
    x, noise = sample(rows=600, noise=1, function=lambda x: 0)
    model = fit(x, truth(x) + noise * 0.2 * np.exp(x[:, 2]), likelihood=parts.Heteroscedastic())
    p = jbrnn.predictive(model, NEW)
    few = jax.tree.map(lambda a: a[:5], p)
    chex.assert_shape([few.mean, few.std, few.log_prob(few.mean), *few.interval()], (5,))
    assert error(model) < 0.08
    assert np.median(abs(np.log(p.std / 0.2) - NEW[:, 2])) < 0.15
    assert jbrnn.fit(KEY, x, truth(x), start=model, options=SHORT).epochs == 12


@pytest.mark.parametrize(
    "likelihood", [Gaussian(), StudentT(3), Bernoulli(), Categorical(3), Ordinal(3)], ids=str
)
def test_a_built_in_likelihoods_closed_forms_agree_with_its_density(likelihood):
    k, generator = getattr(likelihood, "k", None), np.random.default_rng(0)
    f, weights = generator.normal(size=(6, likelihood.outputs(1))), np.arange(1.0, 7)
    y = np.eye(k)[np.arange(6) % k] if k else generator.normal(size=(6, 1))
    noise = jbrnn.likelihoods.Noise(jnp.array(1.0 if k else 1.7), jnp.array([-0.3, 0.5]))
    loss, errors = likelihood.loss_of_rows(f, y, weights, noise)
    logs = jax.vmap(likelihood.log_prob, (0, 0, None))(y, f, noise).ravel()
    np.testing.assert_allclose(likelihood.log_normalizer(noise.beta, 21.0) - loss, weights @ logs)
    squares = weights @ np.sum((y - jax.vmap(likelihood.mean, (0, None))(f, noise)) ** 2, axis=1)
    np.testing.assert_allclose(errors.squared, squares / (2 if k else 1))


@pytest.mark.parametrize("form", [lm.Primal, lm.Dual])
def test_conjugate_gradients_take_the_exact_steps_with_thresholds_too(form):
    class Own(ConjugateGradient, form):
        pass

    settings = {"y": np.digitize(Y, [0, 0.8]), "likelihood": Ordinal(3), "options": SHORT}
    own, exact = fit(solver=Own(tolerance=1e-13), **settings), fit(**settings)
    chex.assert_trees_all_close(own.history, exact.history, rtol=1e-6)
    assert form.__name__.lower() in jbrnn.summary(own)


def test_a_covariance_of_ones_own_gives_the_error_bars():
    model = linear(Y, solver=parts.MeanField(), alpha=1, beta=3, options=Options(hold=True))
    variances = 1 / (6 * np.r_[np.sum(X**2, axis=0), 100] + 2)
    expected = 1 / 6 + np.c_[NEW, np.ones(500)] ** 2 @ variances
    np.testing.assert_allclose(jbrnn.predictive(model, NEW).std ** 2, expected)


def test_a_priors_update_is_the_fits():
    model = fit(prior=parts.Sparse(0.5), options=Options(occam=0, patience=200))
    squares = sum(np.sum(a**2) for a in (model.params.weights[1], *model.params.biases))
    first = model.alpha["layer1"] * (2 * model.params.weights[0] ** 2 + 0.5) - 0.5
    other = model.alpha["other"] * (2 * squares + 0.5) - 0.5
    np.testing.assert_allclose(first.sum() + other, model.gamma, 1e-3)


@pytest.mark.usefixtures("programs_stay")
def test_a_stopping_rule_has_a_state_and_sees_the_evidence():
    class Past(lm.Stopping):
        level: float

        def init(self, params):
            return jnp.zeros((), jnp.int32)

        def should_stop(self, count, info):
            count += (info.aux.log_evidence > self.level).astype(count.dtype)
            return count == 3, count

    scaled = np.array(fit().history.log_evidence) + 100 * np.log(Y.std())
    model = fit(options=Options(stopping=Past(-30)))
    assert (model.status, model.epochs) == (Status.CONVERGED, int(np.argmax(scaled > -30)) + 3)
    with compilations() as seen:
        sooner = fit(options=Options(stopping=Past(-100.5)))
    assert not seen
    assert sooner.epochs < model.epochs


def test_equal_parts_share_a_trace():
    chex.clear_trace_counter()

    class Counted(lm.Nielsen):
        init = chex.assert_max_traces(lambda self, params: None, n=1)

    for mu in 1, 2.5:
        jbrnn.brnn.init(
            KEY, X, Y, likelihood=parts.Gamma(2), options=Options(damping=Counted(mu=mu))
        )


def test_a_density_for_whole_numbers_only_gives_the_same_fit():
    own = subclass(
        Poisson, log_prob=lambda s, y, f, n: jax.scipy.stats.poisson.logpmf(y, jnp.exp(f))
    )
    models = [linear(COUNTS, weights=np.arange(100) % 3, likelihood=a) for a in (own, Poisson())]
    found, expected = ((m.log_evidence, jbrnn.predictive(m, X).std) for m in models)
    chex.assert_trees_all_close(found, expected)


@pytest.mark.parametrize("power", [1, 0.5])
def test_beta_is_learned_in_any_form_and_from_any_start(power):
    def log_prob(self, y, f, noise):
        return jnp.log(noise.beta**power / 2) - abs(y - f) * noise.beta**power

    y, laplace = (
        X[:, 0] + np.random.default_rng(0).laplace(0, 0.2, 100),
        subclass(parts.Normal, log_prob=log_prob),
    )
    for beta in 0.01, 1, 1e4:
        model = linear(y, likelihood=laplace, beta=beta)
        errors = abs(y - X @ coefficients(model)[:3] - coefficients(model)[3]).sum()
        np.testing.assert_allclose(
            model.beta**power, (100 - model.gamma / 2 / power) / errors, 0.01
        )


def test_a_distribution_function_may_be_nan_outside_its_support():
    def cdf(self, y, f, noise):
        return jax.scipy.special.gammainc(5.0, jnp.exp(jnp.log(5 * y) - f))

    y = np.random.default_rng(0).gamma(5, 1 / 5, 100)
    p = jbrnn.predictive(linear(y, likelihood=subclass(parts.Gamma, cdf=cdf)), X[:3])
    np.testing.assert_allclose(
        p.interval(0.9), scipy.stats.gamma.interval(0.9, 5, 0, p.mean / 5), 0.03
    )


def test_a_stopping_rule_can_wait_for_the_warm_up_and_starts_afresh_for_the_inputs():
    assert fit(neurons=(), options=Options(stopping=parts.SmallGradient())).beta != 1
    count = subclass(lm.Stopping, init=lambda s, _: 0, should_stop=lambda s, n, _: (n >= 19, n + 1))
    model = fit(prior="input", options=Options(stopping=count))
    assert model.epochs == 40
    assert model.alpha["layer1"][2] > 10 * model.alpha["layer1"][0]


def test_a_solver_that_steps_uphill_stalls():
    uphill = subclass(lm.Solver, solve=lambda s, a, damping: -lm.Solver.solve(s, a, damping))
    assert fit(neurons=(), solver=uphill).status == Status.STALLED


def test_a_new_default_needs_no_annotation():
    assert subclass(lm.Nielsen, mu=1e3).mu == 1e3


def subclass(base, **members):
    return type("Own", (base,), members)()


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        (r"damping must be a Damping", {"options": Options(damping=lm.Nielsen)}),
        (r"stopping must be a Stopping", {"options": Options(stopping="patience")}),
        (r"solver must be a Solver", {"solver": lm.Nielsen()}),
        (r"prior must be a Prior", {"prior": jbrnn.priors.Shared}),
        (r"increase must be", {"options": Options(damping=lm.Marquardt(increase=1))}),
        (r"must be hashable", {"likelihood": parts.Gamma(np.ones(2))}),
        (
            r"Own\.mean must have shape \(1,\)",
            {"likelihood": subclass(Poisson, mean=lambda s, f, n: f[[0, 0],])},
        ),
        (
            r"Own\.log_prob must have shape",
            {"likelihood": subclass(Poisson, log_prob=lambda s, y, f, n: f[None])},
        ),
        (r"step must have shape \(21,\)", {"solver": subclass(lm.Solver, solve=lambda s, a, d: d)}),
        (
            r"answer must have shape \(\)",
            {
                "options": Options(
                    stopping=subclass(lm.Stopping, should_stop=lambda s, a, i: (i.step > 0, a))
                )
            },
        ),
        (
            "must return a pair",
            {"options": Options(stopping=subclass(lm.Stopping, should_stop=lambda *_: True))},
        ),
        (
            "but init gave None",
            {
                "options": Options(
                    damping=subclass(Diagonal, init=lambda *_: None, scale=lambda *_: (1, 1))
                )
            },
        ),
        (
            "step must be one array",
            {"solver": subclass(lm.Solver, solve=lambda s, a, d: (a.gradient, None))},
        ),
        (r"some of its axes", {"prior": subclass(Prior, groups=lambda s, p, _: Group("a", 1))}),
        (r"other shapes", {"prior": subclass(Prior, groups=lambda s, p, _: Group("a", (0,)))}),
    ],
)
def test_a_wrong_part_is_named(message, settings):
    with pytest.raises(ValueError, match=message):
        fit(**settings)


def test_what_would_be_ignored_is_refused():
    with pytest.raises(TypeError, match="closed forms in place of log_prob"):
        subclass(Gaussian, log_prob=lambda *_: 0)
    with pytest.raises(TypeError, match=r"abstract.*mean"):
        subclass(Likelihood, log_prob=lambda *_: 0)
    with pytest.raises(AttributeError, match="Declare rate as an annotated field"):
        subclass(Poisson, __init__=lambda self: setattr(self, "rate", 1))
