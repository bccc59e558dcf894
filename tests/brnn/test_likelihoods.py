"""Classes, ordered classes, heavy tails and several outputs, through whole fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy
from sklearn.linear_model import LogisticRegression

import jbrnn
from jbrnn import Status
from jbrnn.likelihoods import Bernoulli, Categorical, Ordinal, StudentT
from jbrnn.posterior import outputs
from tests.cases import NEW, X, Y, error, fit, rmse, sample, truth

EXACT = {"neurons": (), "options": jbrnn.Options(patience=100)}
LATENT = X @ [2, -1, 0] + 0.7 + np.random.default_rng(1).standard_normal(100)
GRADES = np.digitize(LATENT, [0, 1.5])
SCALED = (X - X.mean(axis=0)) / X.std(axis=0)


def ordinal(y=GRADES, likelihood=None, **settings):
    return fit(y=y, likelihood=likelihood or Ordinal(3), **EXACT | settings)


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [pytest.param(Bernoulli(), GRADES > 0, marks=pytest.mark.slow), (Categorical(3), GRADES)],
)
def test_a_linear_network_is_penalised_logistic_regression(likelihood, y, optimized):
    model = fit(y=y, likelihood=likelihood, prior="shared", **EXACT)
    peer = LogisticRegression(C=0.5 / float(model.alpha["shared"]), fit_intercept=False, tol=1e-12)
    peer.fit(np.column_stack([SCALED, np.ones(100)]), y)
    found = np.vstack([*model.params.weights, *model.params.biases])
    np.testing.assert_allclose(found, peer.coef_.T, atol=1e-5)
    np.testing.assert_allclose(2 * model.alpha["shared"] * np.sum(found**2), model.gamma, 1e-6)

    # The probabilities are means over the posterior, which many draws must also give.
    p, draws = (
        jbrnn.predictive(model, NEW),
        jbrnn.draw(jax.random.key(1), model, NEW[:9], count=40_000),
    )
    np.testing.assert_allclose(p.probs[:9], draws.mean(axis=0), atol=2e-3)
    np.testing.assert_allclose(p.std[:9], draws.std(axis=0), atol=3e-3)
    np.testing.assert_array_equal(p.mean, p.probs)
    predicted = np.asarray(jbrnn.predict(model, NEW))
    assert predicted.dtype.kind == y.dtype.kind
    np.testing.assert_allclose(p.log_prob(predicted), np.log(p.probs.max(axis=1)))
    with pytest.raises(ValueError, match="Only ordered classes"):
        p.interval()


@pytest.mark.parametrize("solver", ["auto", "dual"])
def test_a_linear_network_is_penalised_probit_regression(solver):
    model = ordinal(solver=solver)

    def objective(free):
        edges, f = np.r_[-np.inf, free[3:], np.inf], SCALED @ free[:3]
        cdf = scipy.special.ndtr
        penalty = float(model.alpha["layer1"]) * free[:3] @ free[:3]
        return penalty - np.log(cdf(edges[GRADES + 1] - f) - cdf(edges[GRADES] - f)).sum()

    with np.errstate(all="ignore"):  # It may try thresholds out of order.
        peer = scipy.optimize.minimize(objective, [1, 0, 0, -1, 1], jac="3-point", tol=1e-9)
    found = np.r_[model.params.weights[0][:, 0], model.thresholds]
    np.testing.assert_allclose(found, peer.x, atol=1e-5)
    settings = {"alpha": model.alpha, "thresholds": model.thresholds, "likelihood": Ordinal(3)}
    np.testing.assert_allclose(
        jbrnn.brnn.objective(model.params, SCALED, GRADES, **settings), peer.fun
    )


def test_the_posterior_of_classes_is_centred_on_its_true_mean_and_not_its_mode():
    y = X @ [2, -1, 0] + 0.2 * np.random.default_rng(1).standard_normal(100) > 0
    model = fit(y=y, likelihood=Bernoulli(), prior="shared", **EXACT)
    mode = np.vstack([*model.params.weights, *model.params.biases])[:, 0]
    drawn = jbrnn.draw_params(jax.random.key(1), model, count=40_000)
    drawn = np.hstack([drawn.weights[0][:, :, 0], drawn.biases[0]])
    # Importance sampling from a wider distribution gives the exact posterior's mean.
    wide = scipy.stats.multivariate_t(mode, 2 * np.cov(drawn.T), df=5, seed=0)
    trials = wide.rvs(50_000)
    signed = np.column_stack([SCALED, np.ones(100)]) * np.where(y, 1, -1)[:, None]
    logs = scipy.special.log_expit(trials @ signed.T).sum(axis=1)
    logs -= float(model.alpha["shared"]) * np.sum(trials**2, axis=1)
    mean = scipy.special.softmax(logs - wide.logpdf(trials)) @ trials
    assert np.linalg.norm(drawn.mean(axis=0) - mean) < 0.25 * np.linalg.norm(mode - mean)


def test_ordinal_probabilities_are_the_closed_form():
    model = ordinal()
    f, variance, _ = outputs.at(model, NEW)
    below = scipy.special.ndtr((model.thresholds[None] - f) / np.sqrt(1 + variance[:, 0]))
    p = jbrnn.predictive(model, NEW)
    np.testing.assert_allclose(p.probs, np.diff(below, prepend=0, append=1), atol=1e-9)
    np.testing.assert_array_equal(p.interval(0.8), [(below < q).sum(axis=1) for q in (0.1, 0.9)])


WORDS = np.array(["low", "mid", "high"])


@pytest.mark.parametrize(
    ("y", "likelihood"),
    [
        (10 * GRADES + 10, Ordinal(3)),
        (GRADES + 1.0, Ordinal()),
        (GRADES / 2, Ordinal()),
        (np.array(["8", "9", "10"])[GRADES].tolist(), Ordinal(3)),
        (pd.Series(pd.Categorical(WORDS[GRADES], WORDS, ordered=True)), Ordinal()),
        (WORDS[GRADES], Ordinal(labels=WORDS)),
        (jnp.asarray(GRADES), Ordinal(3)),
        (jnp.asarray(9 - GRADES), Ordinal(labels=[9, 8, 7])),
    ],
)
def test_any_labels_give_the_same_fit_and_come_back(y, likelihood):
    model, plain = ordinal(y, likelihood), ordinal()
    names = np.array([np.asarray(y)[np.argmax(k == GRADES)] for k in range(3)])
    assert list(model.classes) == names.tolist()
    assert np.array(jbrnn.predict(model, X)).tolist() == names[jbrnn.predict(plain, X)].tolist()
    expected = jbrnn.predictive(plain, X).log_prob(GRADES)
    np.testing.assert_allclose(jbrnn.predictive(model, X).log_prob(y), expected)
    assert repr(model.classes[0]) in jbrnn.summary(model)


@pytest.mark.parametrize("y", [WORDS[GRADES], pd.Series(WORDS[GRADES], dtype="category")])
def test_words_in_no_known_order_are_refused(y):
    with pytest.raises(ValueError, match=r"'high', 'low', 'mid'.* as Ordinal\(labels="):
        ordinal(y)


def test_bins_from_pandas_keep_their_order_and_gaps_have_no_probability():
    bins = pd.cut(pd.Series(LATENT + 9), [0, 9, 10.5, 20])
    np.testing.assert_array_equal(ordinal(bins).thresholds, ordinal().thresholds)
    layout = jbrnn.brnn.data.outcome(X, bins.to_frame(), None, Ordinal())[2]
    assert layout.classes.values == ("(0.0, 9.0]", "(9.0, 10.5]", "(10.5, 20.0]")
    logs = jbrnn.predictive(ordinal(bins), X).log_prob(bins.mask(bins.index == 3))
    assert np.flatnonzero(np.isnan(logs)).tolist() == [3]


@pytest.mark.parametrize("absent", [0, 1, 2])
def test_a_class_without_rows_gets_a_small_probability(absent):
    model = ordinal(10 * GRADES + 10, weights=absent != GRADES)
    p = jbrnn.predictive(model, X)
    assert model.status == Status.CONVERGED
    assert 0.001 < p.probs[absent != GRADES, absent].mean() < 0.03
    assert np.isfinite(p.log_prob(10 * GRADES + 10)).all()


@pytest.mark.parametrize("likelihood", [Ordinal(2), Bernoulli()], ids=str)
def test_rare_and_separable_classes_in_float32(likelihood):
    x, new = X.astype("float32"), NEW.astype("float32")
    rare = fit(x, np.arange(100) % 20 == 7, likelihood=likelihood)
    assert 0.04 < jbrnn.predictive(rare, new).probs[:, 1].mean() < 0.065
    assert (
        fit(np.ones_like(x), np.arange(100) < 30, likelihood=likelihood).status == Status.NO_SIGNAL
    )
    for seed in range(5):
        apart = fit(x + (seed % 2 * np.sign(x)), x[:, 0] > 0, seed, likelihood=likelihood)
        p = jbrnn.predictive(apart, 100 * new)
        assert all(np.isfinite(a).all() for a in jax.tree.leaves((apart, p)))
        assert np.mean(jbrnn.predict(apart, new) == (new[:, 0] > 0)) > 0.9
        assert apart.status == Status.CONVERGED


def test_a_label_on_the_device_that_is_no_class_ends_in_a_status():
    model = ordinal(jnp.asarray(GRADES + 1))
    assert model.status == Status.BAD_LABELS
    assert np.isnan(jbrnn.predictive(model, X).probs).all()
    assert not np.isin(jbrnn.predict(model, X), range(3)).any()


@pytest.mark.parametrize("times", [100, 1e9])
def test_student_t_fits_as_if_a_wild_y_were_absent(times):
    for seed in range(5):
        x, y = sample(seed)
        wild = np.arange(100) == np.argmax(y)
        robust, absent = (
            fit(x, np.where(wild, times * y, y), seed, likelihood=StudentT(), weights=weights)
            for weights in (np.ones(100), 1.0 - wild)
        )
        assert error(robust) < 1.25 * error(absent) < 0.2
        assert robust.status == Status.CONVERGED


def test_student_t_predicts_its_noise_plus_the_posteriors_variance():
    model = fit(likelihood=StudentT(), weights=np.ones(100))
    p = jbrnn.predictive(model, 2 * NEW[:3])
    noise = scipy.stats.t(4, scale=float(model.y_scaling.scale / np.sqrt(2 * model.beta)))
    z = np.linspace(-9, 9, 4001)[:, None]
    f = np.array(p.mean) + z * np.sqrt(np.array(p.std) ** 2 - noise.var())
    shares = scipy.special.softmax(-(z[:, 0] ** 2) / 2)
    low, high = map(np.array, p.interval(0.9))
    np.testing.assert_allclose(
        [shares @ noise.cdf(low - f), shares @ noise.sf(high - f)], 0.05, 1e-5
    )
    y = np.array(p.mean) + np.array([0, 1, 50])
    np.testing.assert_allclose(p.log_prob(y), np.log(shares @ noise.pdf(y - f)), atol=1e-4)
    r2 = np.array(model.y_scaling.apply(Y) - model.y_scaling.apply(jbrnn.predict(model, X))) ** 2
    robust = np.sum(5 * r2 / (4 + 2 * float(model.beta) * r2))
    np.testing.assert_allclose(model.beta, (100 - model.gamma) / (2 * robust), rtol=0.01)


def test_each_output_has_its_own_noise_and_units():
    def both(x):
        return np.column_stack([truth(x), 1e3 * (x[:, 2] + np.sin(3 * x[:, 0]))])

    x = sample(rows=200)[0]
    y = both(x) + np.random.default_rng(1).normal(0, [0.03, 400], (200, 2))
    model = fit(x, pd.DataFrame(y, columns=["u", "v"]), neurons=(6, 5), activation="gelu")
    p = jbrnn.predictive(model, NEW)
    np.testing.assert_allclose(model.y_scaling.scale / np.sqrt(2 * model.beta), [0.03, 400], 0.15)
    assert {a.shape for a in (p.mean, p.std, *p.interval(), p.log_prob(p.mean))} == {(500, 2)}
    assert rmse(p.mean[:, 0], truth(NEW)) < 0.03
    assert rmse(p.mean[:, 1], both(NEW)[:, 1]) < 200
    np.testing.assert_allclose(np.mean((jbrnn.predict(model, x) - y) ** 2, 0), model.rmse**2)
    swapped = pd.DataFrame(both(NEW)[:, ::-1], columns=["v", "u"])
    np.testing.assert_array_equal(p.log_prob(swapped), p.log_prob(both(NEW)))
    assert model.history.beta.shape == (1000, 2)
    assert "6 then 5 gelu neurons" in jbrnn.summary(model)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"3 distinct values.*takes 2 classes", lambda: ordinal(likelihood=Bernoulli())),
        (r"100 distinct values.*takes 3", lambda: ordinal(Y)),
        (r"2 distinct values.*labels=", lambda: ordinal(10 + 10 * (GRADES > 0))),
        (
            r"no class at row 0.*`weights`",
            lambda: ordinal([np.nan, *WORDS[GRADES][1:]], Categorical()),
        ),
        (r"no class at row 1.*`weights`", lambda: ordinal([0, None, *GRADES[2:]])),
        (
            r"'high' at row \d+.*not among",
            lambda: ordinal(WORDS[GRADES], Ordinal(labels=WORDS[:2])),
        ),
        (r"pass a likelihood for classes", lambda: fit(y=WORDS[GRADES])),
        (r"argmax", lambda: ordinal(np.eye(3)[GRADES])),
        (r"needs the number of classes", lambda: ordinal(jnp.asarray(GRADES), Ordinal())),
        (r"as in Bernoulli\(\)", lambda: ordinal(likelihood=Bernoulli)),
        (r"k must be a Python integer of at least 2", lambda: Categorical(1)),
        (r"k can be at most 100", lambda: Categorical(101)),
        (r"labels must be distinct", lambda: Ordinal(labels="aab")),
        (r"nu must be", lambda: StudentT(0)),
    ],
)
def test_bad_classes_are_refused(message, call):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_warning_names_the_callers_line():
    start = fit(neurons=())
    with pytest.warns(UserWarning, match="same model") as caught:
        jbrnn.cross_validate(jax.random.key(0), X, Y, folds=2, start=start)
    assert [each.filename for each in caught] == [__file__]
