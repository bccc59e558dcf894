"""Fits with kernel terms, against dense formulas and scikit-learn's Gaussian processes."""

import functools
import io
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn import gaussian_process
from sklearn.gaussian_process import kernels as peers

import jbrnn
from jbrnn import Status, kernels
from jbrnn.core.rows import Rows
from jbrnn.likelihoods import Bernoulli, Categorical, Ordinal, StudentT
from jbrnn.likelihoods.sites import Marginals
from tests.cases import NEW, X, Y, rmse, sample, truth
from tests.parts import Periodic, Poisson

KEY, HOLD, SOME = jax.random.key(0), jbrnn.Options(hold=True), NEW[:20]
LENGTHS = np.array([0.7, 1.5, 4.0])
FIXED = {"kernel": 1.3 * kernels.Matern52(LENGTHS), "standardize": False, "options": HOLD}
PEER = 1.3 * peers.Matern(LENGTHS, nu=2.5)
COUNTS = np.arange(100) % 3


def fit(x=X, y=Y, **settings):
    return jbrnn.fit(KEY, x, y, **settings)


@functools.cache
def fixed():
    return fit(**FIXED, beta=25.0, weights=COUNTS)


def peer(x, y):
    """A constant of large variance is a flat one."""
    process = gaussian_process.GaussianProcessRegressor(PEER + 1e6, alpha=0.02, optimizer=None)
    return process.fit(x, y)


def restricted(covariance, y):
    """REML's log-likelihood, for a constant whose prior has density 1."""
    inverse = np.linalg.inv(covariance)
    residuals, total = y - inverse.sum(axis=0) @ y / inverse.sum(), inverse.sum()
    terms = residuals @ inverse @ residuals + np.linalg.slogdet(covariance)[1] + np.log(total)
    return -(terms + (len(y) - 1) * np.log(2 * np.pi)) / 2


def test_at_fixed_parameters_it_is_scikit_learns_process_of_the_repeated_rows():
    x, y = X.repeat(COUNTS, axis=0), Y.repeat(COUNTS)
    (mean, std), p = peer(x, y).predict(SOME, return_std=True), jbrnn.predictive(fixed(), SOME)
    np.testing.assert_allclose(p.mean, mean, atol=1e-6)
    np.testing.assert_allclose(jbrnn.predict(fixed(), SOME), mean, atol=1e-6)
    np.testing.assert_allclose(p.std, np.hypot(std, 0.02**0.5), 1e-6)
    expected = restricted(PEER(x) + 0.02 * np.eye(len(x)), y)
    assert fixed().log_evidence == pytest.approx(expected, abs=1e-6)
    assert fixed().variances == pytest.approx({"kernel": 1.3, "noise": 0.02})
    assert fixed().status == Status.CONVERGED


def test_leaving_a_row_out_is_fitting_without_it():
    p = jbrnn.leave_one_out(fixed(), X, Y, weights=COUNTS)
    for row in (1, 2, 3):
        counts = np.where(np.arange(100) == row, 0, COUNTS)
        mean, std = peer(X.repeat(counts, 0), Y.repeat(counts)).predict(X[[row]], return_std=True)
        assert (p.mean[row], p.std[row]) == pytest.approx((*mean, *np.hypot(std, 0.02**0.5)), 1e-4)


def test_draws_have_the_posteriors_covariance_and_one_key_gives_one_function():
    x = np.r_[SOME[:3], SOME[:3] + 0.1, 2 * SOME[:2]]
    mean, covariance = peer(X.repeat(COUNTS, 0), Y.repeat(COUNTS)).predict(x, return_cov=True)
    drawn, std = np.array(jbrnn.draw(KEY, fixed(), x, count=1000)), covariance.diagonal() ** 0.5
    assert abs((drawn.mean(axis=0) - mean) / std).max() < 0.15
    assert abs((np.cov(drawn.T) - covariance) / np.outer(std, std)).max() < 0.2
    np.testing.assert_allclose(
        jbrnn.draw(KEY, fixed(), x[::-1], count=1000), drawn[:, ::-1], 0, 1e-9
    )


def test_predictions_have_derivatives_in_x():
    def std(x):
        return jbrnn.predictive(fixed(), x).std.sum()

    x, step = X[1:3], 1e-6 * np.ones((2, 3))  # At training rows, where a distance is 0.
    slope = jnp.sum(jax.grad(std)(jnp.array(x)))
    assert slope == pytest.approx(float(std(x + step) - std(x - step)) / 2e-6, abs=1e-6)


def test_the_learned_lengths_are_where_the_dense_evidence_and_their_prior_are_level():
    options = jbrnn.Options(tolerance=1e-9)
    model = fit(kernel=kernels.Matern52(ard=True), standardize=False, options=options)

    def posterior(logs):
        matrix = (jnp.exp(logs[3]) * kernels.Matern52(jnp.exp(logs[:3])))(X, X)
        matrix += jnp.exp(logs[4]) * np.eye(100) + 1e5
        prior = -3 * jnp.sum((logs[:3] - logs[:3].mean()) ** 2) / 2
        return jax.scipy.stats.multivariate_normal.logpdf(Y, np.zeros(100), matrix) + prior

    found = np.r_[
        model.kernel["kernel"].length, model.variances["kernel"], model.variances["noise"]
    ]
    assert abs(jax.jit(jax.grad(posterior))(np.log(found))).max() < 5e-3
    assert model.relevance.argsort().tolist() == [2, 1, 0]


def test_a_mixed_model_has_remls_variances_and_its_components():
    rng = np.random.default_rng(1)
    markers, cage, animal = rng.binomial(2, 0.3, (60, 20)), np.arange(60) % 6, np.arange(60) // 2
    related = 0.6 ** abs(np.subtract.outer(np.arange(31), np.arange(31)))
    centred = markers - markers.mean(axis=0)
    matrices = {
        "markers": centred @ centred.T / centred.var(axis=0).sum(),
        "cage": 1.0 * (cage[:, None] == cage),
        "pedigree": related[np.ix_(animal, animal)],
        "noise": np.eye(60),
    }
    y = 50 + rng.multivariate_normal(np.zeros(60), 4 * sum(matrices.values()))
    terms = {"markers": kernels.Linear(), "cage": kernels.Factor(column=20)}
    terms["pedigree"] = kernels.Given(related, column=21)
    model = fit(x := np.c_[markers, 100 + cage, animal], y, kernel=terms)

    def total(variances):
        return np.tensordot(variances, list(matrices.values()), 1)

    best = optimize.minimize(lambda t: -restricted(total(np.exp(t)), y), np.ones(4), tol=1e-8)
    found = [model.variances[name] for name in matrices]
    np.testing.assert_allclose(found, np.exp(best.x), 5e-3)
    inverse, parts = np.linalg.inv(total(found) + 1e7), jbrnn.components(model, x)
    for name, (mean, variance) in parts.items():
        own = model.variances[name] * matrices[name]
        np.testing.assert_allclose(mean, own @ inverse @ y, atol=1e-4)
        np.testing.assert_allclose(variance, np.diag(own - own @ inverse @ own), 1e-5)
    assert set(parts) == set(terms)
    assert np.ptp(jbrnn.predict(model, x) - sum(part.mean for part in parts.values())) < 1e-9
    with pytest.raises(ValueError, match="subjects 0 to 30, but x holds 31 at row 0"):
        jbrnn.predict(model, x[:1] + np.eye(22)[21] * 31)


def test_a_linear_kernel_is_a_linear_network_and_beside_one_their_priors_add():
    held = {"beta": 3.0, "options": HOLD, "neurons": ()}
    alone = fit(alpha={"layer1": 1.0, "other": 0.5}, **held)
    both = fit(alpha={"layer1": 2.0, "other": 0.5}, kernel=0.75 * kernels.Linear(), **held)
    for name in ("mean", "std"):
        found, expected = (getattr(jbrnn.predictive(m, SOME), name) for m in (both, alone))
        np.testing.assert_allclose(found, expected, 1e-6)
    np.testing.assert_allclose(*((m.log_evidence, m.gamma) for m in (both, alone)), 1e-6)


def test_with_all_rows_as_inducing_rows_it_is_the_exact_model():
    y = np.c_[Y, X[:, 2] - Y]
    settings = FIXED | {"beta": np.array([25.0, 5]), "neurons": (), "alpha": 2.0, "rank": 0}
    models = [fit(y=y, inducing=inducing, **settings) for inducing in (False, 100)]
    exact, found = (jbrnn.predictive(model, SOME) for model in models)
    np.testing.assert_allclose(found.mean, exact.mean, atol=1e-5)
    np.testing.assert_allclose(found.std, exact.std, 1e-4)
    assert models[1].log_evidence == pytest.approx(float(models[0].log_evidence), abs=1e-3)
    np.testing.assert_allclose(models[1].variances["noise"], np.diag([0.02, 0.1]))


@pytest.mark.parametrize("inducing", [False, pytest.param(30, marks=pytest.mark.slow)])
def test_classes_come_close_to_their_true_probabilities(inducing):
    def logits(x):
        return 3 * np.c_[np.sin(3 * x[:, 0]), x[:, 1], 0 * x[:, 0] - 0.3]

    y = np.argmax(logits(x := NEW[200:]) + np.random.default_rng(0).gumbel(size=(300, 3)), axis=1)
    model = fit(
        x, y, kernel=kernels.Gaussian(ard=True), likelihood=Categorical(), inducing=inducing
    )
    probs = special.softmax(logits(X), axis=1)
    assert stats.entropy(probs, jbrnn.predictive(model, X).probs, axis=1).mean() < 0.05
    left_out = -jbrnn.leave_one_out(model, x, y).log_prob(y).mean()
    assert 0.01 < left_out + jbrnn.predictive(model, x).log_prob(y).mean() < 0.1


def test_two_classes_have_the_evidence_and_probabilities_of_an_exact_integral():
    x, y = X[:6], np.array([0, 1, 1, 0, 1, 1])
    model = fit(x, y, likelihood=Bernoulli(), alpha=0.5, **FIXED | {"kernel": 4 * FIXED["kernel"]})
    offset, both = np.log(2), np.r_[x, SOME[:3]]
    f = np.random.default_rng(0).multivariate_normal([offset] * 9, 4 * PEER(both) + 1, 400_000)
    mass = special.expit(f[:, :6] * (2 * y - 1)).prod(axis=1)
    assert model.log_evidence - np.log(2 * np.pi) / 2 == pytest.approx(
        np.log(mass.mean()), abs=0.03
    )
    expected = mass @ special.expit(f[:, 6:]) / mass.sum()
    np.testing.assert_allclose(jbrnn.predictive(model, SOME[:3]).probs[:, 1], expected, atol=0.01)


def test_a_users_likelihood_and_kernel_reach_the_mode_and_are_saved():
    rate = np.exp(5 + 2 * np.sin(np.pi * X[:, 0] / 0.45))
    y, x = np.random.default_rng(0).poisson(rate), X[:, :1]
    model = fit(x, y, kernel=Periodic(0.905), likelihood=Poisson(), standardize=False)
    assert model.kernel["kernel"].period == pytest.approx(0.9, abs=0.002)
    u = np.array(jbrnn.components(model, x)["kernel"].mean)
    fitted = np.exp(u) * y.sum() / np.exp(u).sum()  # At the mode, the constant's score is 0.
    np.testing.assert_allclose(u, model.kernel["kernel"](x, x) @ (y - fitted), atol=0.02)
    jbrnn.save(file := io.BytesIO(), model)
    loaded = jbrnn.load(io.BytesIO(file.getvalue()))
    np.testing.assert_array_equal(jbrnn.predict(loaded, x), jbrnn.predict(model, x))


def test_ordered_classes_find_their_thresholds():
    x, latent = sample(rows=300, noise=0.5)
    y = np.digitize(latent, [-0.5, 0.5, 0.75])
    model = fit(x, y, kernel=kernels.Matern52(ard=True), likelihood=Ordinal())
    np.testing.assert_allclose(np.diff(model.thresholds), [2, 0.5], 0.25)


@pytest.mark.slow
def test_ordered_classes_that_are_nearly_separable_are_stable_on_few_inducing_rows():
    for seed in range(3):
        x, latent = sample(seed, noise=0.03)
        y = np.digitize(latent, [0, 0.8])
        model = fit(x, y, kernel=kernels.Matern52(), likelihood=Ordinal(3), inducing=30)
        assert -100 < model.log_evidence < 0
        assert np.mean(jbrnn.predict(model, NEW) == np.digitize(truth(NEW), [0, 0.8])) > 0.8


def test_students_noise_passes_outliers_by_in_float32_under_vmap():
    y = np.stack([Y + np.where(np.arange(100) % 25 == i, 1e3, 0) for i in range(2)]).astype("f4")
    settings = {"kernel": kernels.Matern52(ard=True), "likelihood": StudentT()}

    def predicted(y):
        return jbrnn.predict(fit(X.astype("f4"), y, **settings), NEW.astype("f4"))

    found = jax.jit(jax.vmap(predicted))(y)
    assert found.dtype == np.float32
    assert max(rmse(own, truth(NEW)) for own in found) < 0.09


def test_a_fit_is_the_same_whole_watched_and_step_by_step():
    settings = {"kernel": kernels.Gaussian(), "neurons": 2, "options": jbrnn.Options(epochs=12)}
    whole, watched = fit(**settings), fit(**settings, progress=lambda *_: None)
    state = jbrnn.brnn.init(KEY, X, Y, **settings)
    for _ in range(12):
        state, _ = jbrnn.brnn.step(state)
    for model in (watched, jbrnn.brnn.finish(state)):
        assert model.log_evidence == pytest.approx(float(whole.log_evidence), abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kernel": "rbf"}, "'auto'"),
        ({"inducing": 10}, "belong to a kernel"),
        ({"kernel": "auto", "inducing": 0}, "at least 1"),
        ({"kernel": "auto", "inducing": 10, "solver": "dual"}, "primal form"),
        ({"kernel": kernels.Linear(), "prior": "input"}, "Pass neurons too"),
        ({"kernel": kernels.Linear(), "activation": "relu"}, "needs its neurons"),
        ({"kernel": kernels.Gaussian([1, 2])}, "length"),
        ({"kernel": kernels.Given(np.eye(3), column=0)}, "subjects 0 to 2"),
    ],
)
def test_what_cannot_work_says_what_does(settings, words):
    with pytest.raises(ValueError, match=words):
        fit(**settings)


def test_an_exact_kernel_that_cannot_fit_is_refused_at_once():
    with pytest.raises(ValueError, match=r"1,000,000 rows.*Inducing rows need less"):
        fit(np.arange(10**6), np.zeros(10**6), kernel=kernels.Linear(), inducing=False)


def test_the_evidence_does_not_depend_on_the_scaling():
    x, y = np.c_[100 * X[:, 0], np.arange(100) % 5], 50 * Y + 10 * (np.arange(100) % 5)
    settings = {"kernel": kernels.Factor(column=1), "fixed": [0]}
    scaled, plain = (fit(x, y, standardize=choice, **settings) for choice in (True, False))
    assert scaled.log_evidence == pytest.approx(float(plain.log_evidence), abs=0.01)
    model = fit(y=50 * Y, kernel=kernels.Matern52())
    matrix = model.variances["kernel"] * model.kernel["kernel"].replace(variance=None)(
        *[model.x_scaling.apply(X)] * 2
    )
    expected = restricted(matrix + model.variances["noise"] * np.eye(100), 50 * Y)
    assert model.log_evidence == pytest.approx(expected, abs=1e-4)


def test_the_kernels_matrix_is_factorized_in_one_place():
    """The rounds and the final posterior share one compiled factorization."""

    def program(**settings):
        return jax.jit(lambda y: fit(y=y, kernel=kernels.Matern52(1.0), **settings)).lower(Y)

    for settings in {}, {"neurons": 2}:
        with jax.default_device(jax.devices("cpu")[0]):
            text = program(**settings).as_text()
        assert len(re.findall(r"potrf.*tensor<100x100xf64>", text)) == 1
        assert len(re.findall(r"call @_?cholesky.*tensor<100x100xf64>", text)) == 1


@pytest.mark.parametrize("variance", [2.0, 500.0])
def test_a_classs_site_is_recovered_from_its_marginal_however_wide(variance):
    """Leaving a row out needs its site. The marginal here is the cavity times the likelihood."""
    mean = 1.5 * variance**0.5
    f = mean + variance**0.5 * np.linspace(-8, 8, 20_001)
    tilted = stats.norm.pdf(f, mean, variance**0.5) * special.expit(f)
    center = np.average(f, weights=tilted)
    width = np.average((f - center) ** 2, weights=tilted)
    marginals = Marginals(jnp.array([[center]]), jnp.array([[width]]))
    data = Rows(jnp.zeros((1, 1)), jnp.array([[0.0, 1]]), jnp.ones(1))
    likelihood = Bernoulli()
    sites = jax.jit(likelihood.recovered_sites)(marginals, data, likelihood.first_noise(data))
    cavity = sites.cavity(marginals, data.weights)
    np.testing.assert_allclose(np.ravel(cavity), [mean, variance], 0.03)


def test_float32_does_not_take_its_rounding_for_the_noise():
    x, y = sample(rows=500, noise=0.02)
    model = fit(x.astype("f4"), y.astype("f4"), kernel=kernels.Matern52(ard=True))
    assert float(model.variances["noise"]) ** 0.5 == pytest.approx(0.02, rel=0.15)
    new, observed = sample(seed=1, rows=500, noise=0.02)
    low, high = np.array(jbrnn.predictive(model, new).interval(0.95))
    assert 0.9 < np.mean((low < observed) & (observed < high)) < 0.99
    # No model can do much better than the density of the noise itself.
    assert float(model.log_evidence) < stats.norm.logpdf(y - truth(x), scale=0.02).sum()
