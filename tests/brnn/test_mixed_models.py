"""Fixed effects, repeated records, several traits and empty cells, against a dense REML."""

import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.polynomial.hermite_e import hermegauss
from scipy import optimize, special, stats

import jbrnn
from jbrnn import Status, kernels
from jbrnn.likelihoods import Bernoulli, Ordinal, StudentT
from tests.cases import NEW, X, Y, rmse, truth
from tests.parts import Poisson
from tests.reml import Dense, genomic

KEY, TIGHT = jax.random.key(0), jbrnn.Options(tolerance=1e-7)
TERMS = {"markers": kernels.Linear(), "cage": kernels.Factor(column=2)}
slow = pytest.mark.slow


def herd(animals, records, traits, gaps=0.0, terms=("markers", "cage")):
    """x has the age, the sex, the cage and 30 markers."""
    rng = np.random.default_rng(1)
    own = np.r_[np.arange(animals), rng.integers(animals, size=records - animals)]
    markers, age = rng.binomial(2, 0.3, (animals, 30))[own], rng.normal(50, 10, records)
    x = np.c_[age, own % 2, own % 13, markers]
    matrices = {"markers": genomic(markers), "cage": 1.0 * (x[:, 2:3] == x[:, 2])}
    mix = (
        rng.normal(size=(3, traits, traits)) / 5
        + np.eye(traits)
        + (traits > 1) * np.eye(traits)[:, :1]
    )
    y = (
        markers @ rng.normal(0, 0.3, (30, traits)) @ mix[0]
        + rng.normal(size=(records, traits)) @ mix[1]
    )
    y += (rng.normal(size=(13, traits)) @ mix[2])[own % 13] * ("cage" in terms)
    y = (y + 0.1 * x[:, :1] + 3 * x[:, 1:2] + 20) * 10.0 ** np.arange(traits)[None] ** 0.5
    y[rng.random(y.shape) < gaps] = np.nan
    design = np.c_[np.ones(records), x[:, :2]]
    counted = ~np.isnan(y).all(axis=1)
    matrices["markers"] = genomic(markers, counted)
    return x, y.squeeze(), Dense(y, design, {name: matrices[name] for name in terms})


@functools.cache
def fitted(*shape, rank="auto", terms=("markers", "cage")):
    x, y, dense = herd(*shape, terms=terms)
    own = TERMS if "cage" in terms else {"markers": kernels.Linear(columns=slice(3, None))}
    settings = {"kernel": own, "fixed": [0, 1], "rank": rank, "options": TIGHT}
    return jbrnn.fit(KEY, x, y, observed=~np.isnan(y), **settings), x, y, dense


CASES = {
    "one trait, repeated": ((60, 300, 1), {}),
    "traits with gaps, repeated": ((70, 260, 2, 0.3), {}),
    "one matrix, in factor form": ((80, 80, 4), {"rank": 1, "terms": ("markers",)}),
    "traits with gaps": ((100, 100, 3, 0.25), {}),
    "one matrix, repeated": ((50, 260, 2), {"terms": ("markers",)}),
    "independent, with gaps": ((70, 260, 2, 0.3), {"rank": 0}),
}
EACH = [name if i < 3 else pytest.param(name, marks=slow) for i, name in enumerate(CASES)]


def case(name):
    return fitted(*CASES[name][0], **CASES[name][1])


def close(found, expected, tolerance):
    """To a share of each trait's largest value."""
    unit = np.abs(expected).max(axis=0)
    np.testing.assert_allclose(np.array(found) / unit, expected / unit, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", EACH[:2])
def test_vast_fixed_effects_leave_the_variances_as_they_are(name):
    model, x, y, _ = case(name)
    moved = (y.T + 1e7 * (x[:, 0] / 10 + x[:, 1])).T
    settings = {"kernel": TERMS, "fixed": [0, 1], "options": TIGHT}
    vast = jbrnn.fit(KEY, x, moved, observed=~np.isnan(y), **settings)
    assert vast.status == Status.CONVERGED
    for term, variance in model.variances.items():
        np.testing.assert_allclose(vast.variances[term], variance, atol=2e-3 * np.max(variance))


@pytest.mark.parametrize("name", EACH)
def test_the_variances_are_remls_and_the_components_are_blups(name):
    model, x, _, dense = case(name)
    best, found = dense.fit(CASES[name][1].get("rank")), jax.device_get(model.variances)
    assert model.status == Status.CONVERGED
    assert dense.projection(found)[3] == pytest.approx(dense.projection(best)[3], abs=1e-4)
    unit = np.outer(*[np.nanstd(dense.y, axis=0)] * 2).squeeze()
    for term in best:
        np.testing.assert_allclose(found[term] / unit, best[term] / unit, atol=1e-3)
    parts = jbrnn.components(model, x)
    for term in set(best) - {"noise"}:
        for ours, theirs in zip(parts[term], dense.blup(found, term), strict=True):
            close(ours, theirs, 1e-5)
    constant = np.array(jbrnn.predict(model, x) - sum(part.mean for part in parts.values()))
    assert np.ptp(constant, axis=0).max() < 1e-7


@pytest.mark.parametrize("name", EACH)
def test_effects_are_generalized_least_squares_and_ridge_weights(name):
    model, x, _, dense = case(name)
    found, variances = jbrnn.effects(model), jax.device_get(model.variances)
    p, effects, spread, _ = dense.projection(variances)
    close(found.mean[:2], effects.reshape(3, -1)[1:].squeeze(), 1e-6)
    close(found.std[:2], np.sqrt(np.diag(spread)).reshape(3, -1)[1:].squeeze(), 1e-5)
    assert not np.any([found.mean[2], found.std[2]])
    markers = x[:, 3:] - x[~np.isnan(dense.y).all(axis=1), 3:].mean(axis=0)
    prior = (
        np.atleast_2d(variances["markers"]) * dense.kernels["markers"][0, 0] / sum(markers[0] ** 2)
    )
    cross = np.kron(markers.T, prior)[:, dense.seen]
    close(found.mean[3:], (cross @ p @ dense.values).reshape(30, -1).squeeze(), 1e-6)
    variance = np.tile(np.diag(prior), 30) - np.sum(cross @ p * cross, axis=1)
    close(found.std[3:], np.sqrt(variance).reshape(30, -1).squeeze(), 1e-5)


@pytest.mark.parametrize("name", list(CASES)[:2])
def test_standard_errors_are_the_inverse_average_informations(name):
    model, *_, dense = case(name)
    covariance, entries = dense.sampling_covariance(jax.device_get(model.variances))
    found = [np.atleast_2d(model.variance_errors[term])[a, b] for term, a, b in entries]
    np.testing.assert_allclose(found, np.sqrt(np.diag(covariance)), 1e-4)
    assert len(model.latent.x) < 80


def test_imputing_is_conditioning_on_the_observed_cells():
    model, x, y, dense = case("traits with gaps, repeated")
    p, (mean, std) = (
        jbrnn.impute(model, x, y, observed=~np.isnan(y)),
        dense.conditional(model.variances),
    )
    close(p.mean, mean, 1e-7)
    close(p.std, std, 1e-5)


def test_imputing_for_a_new_row_and_leaving_one_out_are_conditioning_too():
    model, x, y, dense = case("traits with gaps, repeated")
    empty, whole = np.isnan(y).all(axis=1).argmax(), (~np.isnan(y)).all(axis=1).argmax()
    known = y.copy()
    known[empty, 0] = np.nanmax(y[:, 0])
    weights = ~np.isnan(y).all(axis=1)
    p = jbrnn.impute(model, x, known, observed=~np.isnan(known), weights=weights)
    expected = Dense(known, dense.design, dense.kernels).conditional(model.variances)
    assert (p.mean[empty, 1], p.std[empty, 1]) == pytest.approx(
        [a[empty, 1] for a in expected], 1e-5
    )
    p, without = jbrnn.leave_one_out(model, x, y, observed=~np.isnan(y)), y.copy()
    without[whole] = np.nan
    expected = Dense(without, dense.design, dense.kernels).conditional(model.variances)
    np.testing.assert_allclose([p.mean[whole], p.std[whole]], [a[whole] for a in expected], 1e-5)


@pytest.mark.parametrize("name", ["traits with gaps, repeated", "one matrix, in factor form"])
def test_draws_of_correlated_traits_have_the_posteriors_spread(name):
    model, x, *_ = case(name)
    jbrnn.save(file := io.BytesIO(), model)
    p, noise = jbrnn.predictive(model, x[:5]), np.diag(model.variances["noise"])
    drawn = np.array(jbrnn.draw(KEY, jbrnn.load(io.BytesIO(file.getvalue())), x[:5], count=1000))
    np.testing.assert_allclose(drawn.std(axis=0), np.sqrt(np.array(p.std) ** 2 - noise), 0.1)


@slow
def test_a_product_with_a_length_and_a_warm_start():
    x, y, dense = herd(90, 90, 2, 0.2)
    terms = {"smooth": kernels.Gaussian(), "by sex": kernels.Linear() * kernels.Factor(column=1)}
    settings = {"observed": ~np.isnan(y), "options": TIGHT}
    model = jbrnn.fit(KEY, x, y, kernel=terms | {"cage": TERMS["cage"]}, fixed=[0], **settings)
    squares = np.sum((x[:, None, 3:] - x[None, :, 3:]) ** 2, axis=2)

    def reference(factor):
        own = {"by sex": dense.kernels["markers"] * (x[:, 1:2] == x[:, 1])}
        own["smooth"] = np.exp(
            -squares / (2 * (factor * float(model.kernel["smooth"].length)) ** 2)
        )
        return Dense(y, dense.design[:, :2], own | {"cage": dense.kernels["cage"]})

    found = [reference(a).projection(model.variances)[3] for a in (0.98, 1, 1.02)]
    assert found[1] > max(found[0], found[2]) - 1e-5
    assert found[1] == pytest.approx(reference(1).projection(reference(1).fit())[3], abs=1e-3)
    again = jbrnn.fit(
        KEY, x, y, start=model, observed=~np.isnan(y), options=jbrnn.Options(hold=True)
    )
    np.testing.assert_allclose(jbrnn.predict(again, x), jbrnn.predict(model, x), 1e-7)


def test_fixed_effects_alone_are_least_squares():
    model = jbrnn.fit(KEY, frame := pd.DataFrame(X, columns=list("abc")), Y, fixed=list(frame))
    design = np.c_[np.ones(100), X]
    slopes, squares = np.linalg.lstsq(design, Y)[:2]
    errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * squares / 96)
    np.testing.assert_allclose(jbrnn.effects(model), [slopes[1:], errors[1:]], 1e-5)


GAPS = np.random.default_rng(0).random((100, 2)) < 0.3
BOTH = np.c_[Y + 5 * X[:, 2], 100 * (Y - X[:, 2])]  # The same noise in both.


@pytest.mark.parametrize(
    "settings",
    [
        {"neurons": 4},
        pytest.param({"neurons": 4, "likelihood": StudentT(), "members": 2}, marks=slow),
        pytest.param({"neurons": 4, "solver": "dual"}, marks=slow),
        pytest.param({"kernel": "auto", "standardize": "robust"}, marks=slow),
        pytest.param({"kernel": kernels.Gaussian(ard=True), "neurons": 2}, marks=slow),
        pytest.param({"kernel": kernels.Gaussian(ard=True), "inducing": 50, "rank": 0}, marks=slow),
    ],
    ids=str,
)
def test_empty_cells_may_hold_anything_and_fixed_effects_join_any_model(settings):
    first, second = (
        jbrnn.fit(KEY, X, np.where(GAPS, junk, BOTH), observed=~GAPS, fixed=[2], **settings)
        for junk in (np.nan, 1e30)
    )
    np.testing.assert_array_equal(jbrnn.predict(first, NEW), jbrnn.predict(second, NEW))
    expected = np.c_[truth(NEW) + 5 * NEW[:, 2], 100 * (truth(NEW) - NEW[:, 2])]
    assert rmse(np.array(jbrnn.predict(first, NEW)) / [1, 100], expected / [1, 100]) < 0.12
    np.testing.assert_allclose(jbrnn.effects(first).mean[2], [5, -100], 0.08)
    half = GAPS & ~GAPS[:, ::-1]
    imputed = jbrnn.impute(first, X, BOTH, observed=~GAPS).mean
    errors = [
        ((np.array(a) - BOTH) / [1, 100])[half].std() for a in (imputed, jbrnn.predict(first, X))
    ]
    assert errors[0] < 0.85 * errors[1]
    assert "1 fixed effect" in jbrnn.summary(first)


def test_a_linear_network_with_empty_cells_is_a_ridge_regression_for_each_column():
    held = {"alpha": 0.5, "beta": 2.0, "options": jbrnn.Options(hold=True), "standardize": False}
    fit = jax.jit(lambda y, seen: jbrnn.fit(KEY, X, y, observed=seen, neurons=(), **held))
    model, design, evidence = fit(np.where(GAPS, np.nan, BOTH), ~GAPS), np.c_[X, np.ones(100)], 0
    for j, seen in enumerate(~GAPS.T):
        a, y = design[seen], BOTH[seen, j]
        weights = np.linalg.solve(a.T @ a + np.eye(4) / 4, a.T @ y)
        np.testing.assert_allclose(jbrnn.effects(model).mean[:, j], weights[:3], 1e-6)
        covariance = a @ a.T + np.eye(len(a)) / 4
        evidence += stats.multivariate_normal.logpdf(y, 0 * y, covariance)
    assert model.log_evidence == pytest.approx(float(evidence), 1e-9)
    assert fit(jnp.full((100, 2), jnp.nan), ~GAPS).status == Status.NONFINITE_INPUT


@pytest.mark.parametrize("likelihood", [Ordinal(), pytest.param(Bernoulli(), marks=slow)], ids=str)
def test_classes_have_a_liability_with_fixed_and_random_effects(likelihood):
    rng, animal = np.random.default_rng(0), np.arange(1500) % 150
    x, own = np.c_[rng.normal(size=1500), animal], rng.normal(size=150)
    noise = rng.normal(size=1500) if likelihood.ordered else rng.logistic(size=1500)
    y = np.digitize(0.8 * x[:, 0] + own[animal] + noise, [-1, 1] if likelihood.ordered else [0])
    model = jbrnn.fit(KEY, x, y, kernel=kernels.Factor(column=1), fixed=[0], likelihood=likelihood)
    cdf, (nodes, shares) = special.ndtr if likelihood.ordered else special.expit, hermegauss(30)

    def exact(point):
        """Minus the log-likelihood, with each animal's effect integrated out."""
        ends, f = np.r_[-np.inf, point[2:], np.inf], point[0] * x[:, :1] + point[1] * nodes
        each = cdf(ends[y + 1, None] - f) - cdf(ends[y, None] - f)
        return -np.log(each.reshape(10, 150, -1).prod(axis=0) @ shares).sum()

    best = optimize.minimize(exact, [1, 1, *([-1, 1] if likelihood.ordered else [0])]).x
    (slope, std), steps = best[:2], 1e-3 * np.eye(len(best))
    hessian = [
        [
            exact(best + a + b) - exact(best + a - b) - exact(best - a + b) + exact(best - a - b)
            for a in steps
        ]
        for b in steps
    ]
    error = 2 * std * np.sqrt(4e-6 * np.linalg.inv(hessian)[1, 1])
    assert model.variance_errors["kernel"] == pytest.approx(error, 0.15)
    assert model.status == Status.CONVERGED
    assert model.variances["kernel"] == pytest.approx(std**2, 0.03)
    assert jbrnn.effects(model).mean[0] == pytest.approx(slope, 0.02)


@slow
def test_folds_score_the_observed_cells_in_float32():
    x, y, _ = herd(70, 260, 2, 0.3)
    settings = {"kernel": TERMS, "fixed": [0, 1], "folds": np.arange(260) % 2}
    found = jbrnn.cross_validate(
        KEY, x.astype("f4"), y.astype("f4"), observed=~np.isnan(y), **settings
    )
    del settings["folds"]
    model = jbrnn.fit(KEY, x[1::2], y[1::2], observed=~np.isnan(y[1::2]), **settings)
    expected = np.sqrt(np.nanmean((jbrnn.predict(model, x[::2]) - y[::2]) ** 2, axis=0))
    np.testing.assert_allclose(found.scores["rmse"][0], expected, 5e-3)


@slow
def test_empty_cells_are_the_same_on_several_devices():
    y, settings = np.where(GAPS, np.nan, BOTH), {"observed": ~GAPS, "neurons": (), "fixed": [2]}
    models = [fit(KEY, X, y, **settings) for fit in (jbrnn.fit, jbrnn.distributed.fit)]
    np.testing.assert_allclose(*(jbrnn.predict(model, X) for model in models), 1e-6)


@pytest.mark.parametrize(
    ("x", "y", "settings", "words"),
    [
        (
            np.c_[X, X[:, 0] - 2 * X[:, 2] + 1],
            Y,
            {"fixed": slice(4)},
            "column 3 follows .* 0, column 2",
        ),
        (np.eye(3)[np.arange(100) % 3], Y, {"fixed": [0, 1, 2]}, "confounded"),
        (X, Y, {"fixed": [3]}, "fixed has 3"),
        (X, Y, {"fixed": [0, 1, 2], "kernel": kernels.Linear()}, "no column left"),
        (X, BOTH, {"observed": ~GAPS[:, 0]}, "y's shape"),
        (X, BOTH, {"observed": GAPS * 0.5}, "True and False"),
        (X, BOTH, {"observed": GAPS & [True, False]}, "fewer than 2 observed cells in column 1"),
        (X, np.where(GAPS, np.nan, BOTH), {}, "`observed`"),
        (X, np.where(GAPS, np.nan, BOTH), {"observed": ~GAPS[::-1]}, "holds NaN"),
        (X, 1 * GAPS, {"observed": ~GAPS, "likelihood": Poisson()}, "whole rows"),
        (X, BOTH, {"kernel": "auto", "rank": 1}, "of your own choice"),
        (X, BOTH, {"kernel": kernels.Linear(), "rank": 3}, "at most 2"),
        (X, BOTH, {"rank": 1}, "Pass a kernel"),
    ],
)
def test_what_cannot_work_says_why(x, y, settings, words):
    with pytest.raises(ValueError, match=words):
        jbrnn.fit(KEY, x, y, **settings)
