"""Formulas' fits against the dense formulas, closed forms and lme4's results."""

import functools
import os
import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import jbrnn
from jbrnn import genetics, mixed
from tests.mixed import dense, populations

TRIAL = populations.trial()
VARIETY = dense.indicators(TRIAL.variety)
BLOCK = dense.indicators(TRIAL.site + TRIAL.block.astype(str))
PEDIGREE, RECORDS, _ = populations.herd(200)
_, A = genetics.pedigree(PEDIGREE.animal, PEDIGREE.sire, PEDIGREE.dam)
ANIMAL = dense.indicators(RECORDS.animal, PEDIGREE.animal)


@functools.cache
def with_slopes():
    formula = "y ~ site + dose + (1 + dose | variety) + (1 | site:block)"
    return mixed.fit(formula, TRIAL, residual="site")


def of_slopes(variances, frame=TRIAL):
    z = np.c_[np.ones(len(frame)), frame.dose]
    variety = dense.indicators(frame.variety)
    block = dense.indicators(frame.site + frame.block.astype(str))
    v = z @ variances["variety"] @ z.T * (variety @ variety.T)
    noise = variances["residual"][frame.site].to_numpy()
    return v + variances["site:block"] * block @ block.T + np.diag(noise)


def test_correlated_slopes_nested_blocks_and_a_residual_by_site():
    model = with_slopes()
    x = dense.model_matrix(TRIAL, "site", numbers=["dose"])
    dense.assert_is_maximum(model, TRIAL.y, x, of_slopes)
    g = model.variances["variety"]
    v = of_slopes(model.variances)
    for j, prefix in enumerate(["", "dose_"]):
        cross = VARIETY.T * (g[j, 0] + g[j, 1] * TRIAL.dose.to_numpy())
        dense.assert_predicts(model.random["variety"], TRIAL.y, x, v, cross, g[j, j], prefix)
    assert model.random["site:block"].index[0] == "Ash:1"
    assert model.values("variety").equals(model.random["variety"][["value", "dose_value"]])


def test_the_variances_errors_are_the_average_informations():
    model = with_slopes()
    variances = model.variances
    p, _ = dense.projection(
        dense.model_matrix(TRIAL, "site", numbers=["dose"]), of_slopes(variances)
    )
    zeros = {key: 0 * value for key, value in variances.items()}
    changes = [
        {"variety": np.array(each)}
        for each in ([[1, 0], [0, 0]], [[0, 1], [1, 0]], [[0, 0], [0, 1]])
    ]
    changes += [{"site:block": 1}, *({"residual": zeros["residual"] + each} for each in np.eye(3))]
    directions = np.array([of_slopes(zeros | change) @ p @ TRIAL.y for change in changes])
    expected = np.sqrt(np.diagonal(np.linalg.inv(directions @ p @ directions.T / 2)))
    errors = model.variance_errors
    ours = [*errors["variety"][np.triu_indices(2)], errors["site:block"], *errors["residual"]]
    np.testing.assert_allclose(ours, expected, rtol=1e-3)
    assert model.monte_carlo_errors is None


def test_new_rows_get_the_conditional_distribution_also_in_new_levels():
    model = with_slopes()
    new = pd.DataFrame(
        {"variety": ["V03", "new", "V19"], "site": ["Oak", "Ash", "Elm"], "block": [1.0, 2, 9]},
        index=[7, 5, 6],
    ).assign(dose=[60, 140, 100])
    n = len(TRIAL)
    both = pd.concat([TRIAL, new])
    x = dense.model_matrix(both, "site", numbers=["dose"])
    v = of_slopes(model.variances, both)
    system = np.block([[v[:n, :n], x[:n]], [x[:n].T, np.zeros((4, 4))]])
    cross = np.hstack([v[n:, :n], x[n:]])
    weights = np.linalg.solve(system, cross.T).T
    predicted = model.predictive(new)
    assert predicted.index.equals(new.index)
    np.testing.assert_allclose(predicted.predicted, weights[:, :n] @ TRIAL.y, atol=1e-5)
    np.testing.assert_allclose(
        predicted.sd**2, np.diagonal(v[n:, n:] - weights @ cross.T), rtol=1e-4
    )
    np.testing.assert_allclose(model.predict(new), predicted.predicted)
    np.testing.assert_allclose(
        model.predict(new[["site", "dose"]], random=False), x[n:] @ model.fixed.estimate
    )
    assert model.predict(new.assign(dose=[np.nan, 1, 2])).isna().tolist() == [True, False, False]
    with pytest.raises(ValueError, match="site is 'Yew' in row 1, which no training row had"):
        model.predict(new.assign(site="Yew"))


def test_a_model_is_saved_pickled_and_loaded_without_x64(tmp_path):
    model = with_slopes()
    jbrnn.save(tmp_path / "model.npz", model)
    assert (tmp_path / "model.npz").stat().st_mode & 0o077 == 0
    with jax.enable_x64(False):
        for loaded in (jbrnn.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
            pd.testing.assert_frame_equal(loaded.predictive(TRIAL), model.predictive(TRIAL))
            assert loaded.summary() == model.summary()


def test_a_ranking_can_put_the_lowest_first():
    model = with_slopes()
    highest = model.ranking("variety", by="dose")
    lowest = model.ranking("variety", lowest_first=True)
    assert highest.dose_value.is_monotonic_decreasing
    assert lowest.value.is_monotonic_increasing
    assert highest.dose_rank.tolist() == lowest["rank"].tolist() == list(range(1, 21))
    with pytest.raises(ValueError, match="no random term 'site'"):
        model.ranking("site")


def test_maximum_likelihood_weights_an_offset_and_uncorrelated_slopes():
    frame = TRIAL.assign(w=1 + np.arange(len(TRIAL)) % 3, x=TRIAL.dose - 100)
    model = mixed.fit(
        "y ~ 0 + site + offset(dose / 50) + (x || variety)", frame, weights="w", reml=False
    )
    z = np.c_[np.ones(len(frame)), frame.x]

    def covariance(variances):
        v = z @ variances["variety"] @ z.T * (VARIETY @ VARIETY.T)
        return v + np.diag(variances["residual"] / frame.w)

    assert model.variances["variety"][0, 1] == 0
    x = dense.indicators(frame.site)
    dense.assert_is_maximum(model, frame.y - frame.dose / 50, x, covariance, reml=False)


def test_a_trials_heritabilities_and_a_variance_that_ends_at_zero():
    noise = np.random.default_rng(1).normal(size=len(TRIAL))
    noise -= pd.Series(noise).groupby([TRIAL.site, TRIAL.block]).transform("mean")
    frame = TRIAL.assign(z=noise + VARIETY @ np.linspace(-1, 1, 20))
    model = mixed.fit("z ~ (1 | variety) + (1 | site:block)", frame)
    variances = model.variances
    assert variances["site:block"] < 1e-7
    assert "The fit is singular: 'site:block'" in model.summary()
    total = variances["variety"] + variances["residual"]
    assert model.heritability("variety").value == pytest.approx(variances["variety"] / total)

    v = variances["variety"] * VARIETY @ VARIETY.T + variances["residual"] * np.eye(len(frame))
    p, _ = dense.projection(np.ones((len(frame), 1)), v)
    errors = variances["variety"] * np.eye(20) - variances["variety"] ** 2 * VARIETY.T @ p @ VARIETY
    differences = (np.diagonal(errors)[:, None] + np.diagonal(errors) - 2 * errors).sum() / (
        20 * 19
    )
    expected = 1 - differences / (2 * variances["variety"])
    assert model.heritability_of_means("variety") == pytest.approx(expected, abs=1e-5)


def test_without_random_terms_it_is_least_squares():
    model = mixed.fit("y ~ site + dose", TRIAL)
    x = dense.model_matrix(TRIAL, "site", numbers=["dose"])
    dense.assert_is_maximum(model, TRIAL.y, x, lambda each: each["residual"] * np.eye(len(x)))
    squares = np.linalg.lstsq(x, TRIAL.y)[1][0]
    assert model.variances["residual"] == pytest.approx(squares / (len(x) - 4), rel=1e-5)


def test_maternal_effects_beside_a_fixed_effect_of_many_levels():
    frame = RECORDS.assign(day=(np.arange(len(RECORDS)) * 7 % 45).astype(str))
    frame.loc[:5, "dam"] = 0
    formula = "weaning ~ day + age + (1 | animal) + (1 | dam) + (1 | herd)"
    model = mixed.fit(formula, frame, pedigree={("animal", "dam"): PEDIGREE})
    assert model.design.fixed.absorbed
    z = np.hstack([ANIMAL, dense.indicators(frame.dam, PEDIGREE.animal)])
    herd = dense.indicators(frame.herd)

    def covariance(variances):
        v = z @ np.kron(variances["animal", "dam"], A) @ z.T + variances["herd"] * herd @ herd.T
        return v + variances["residual"] * np.eye(len(frame))

    x = dense.model_matrix(frame, "day", numbers=["age"])
    dense.assert_is_maximum(model, frame.weaning, x, covariance)
    variances = model.variances
    g = variances["animal", "dam"]
    cross = np.kron(g[1], A) @ z.T
    dense.assert_predicts(
        model.random["dam"],
        frame.weaning,
        x,
        covariance(variances),
        cross,
        g[1, 1] * np.diagonal(A),
    )
    within_herds = g[0, 0] / (g[0, 0] + g[1, 1] + g[0, 1] + variances["residual"])
    assert model.heritability("animal", within="herd").value == pytest.approx(within_herds)


def test_two_traits_with_gaps():
    model = mixed.fit(
        "cbind(milk, fat) ~ herd + (1 | animal)", RECORDS, pedigree={"animal": PEDIGREE}
    )
    y = RECORDS[["milk", "fat"]].to_numpy().ravel()
    seen = ~np.isnan(y)

    def covariance(variances):
        v = np.kron(ANIMAL @ A @ ANIMAL.T, variances["animal"])
        return (v + np.kron(np.eye(len(RECORDS)), variances["residual"]))[np.ix_(seen, seen)]

    x = np.kron(dense.model_matrix(RECORDS, "herd"), np.eye(2))[seen]
    dense.assert_is_maximum(model, y[seen], x, covariance)
    g = model.variances["animal"]
    cross = np.kron(A @ ANIMAL.T, g[1])[:, seen]
    v = covariance(model.variances)
    dense.assert_predicts(
        model.random["animal"], y[seen], x, v, cross, g[1, 1] * np.diagonal(A), "fat_"
    )


def test_held_variances_give_blup_and_a_new_animal_its_parents_average():
    held = {"animal": 0.4, "residual": 0.6}
    model = mixed.fit(
        "milk ~ herd + (1 | animal)", RECORDS, pedigree={"animal": PEDIGREE}, variances=held
    )
    assert model.variances == pytest.approx(held)
    assert model.variance_errors == {"animal": 0, "residual": 0}
    v = 0.4 * ANIMAL @ A @ ANIMAL.T + 0.6 * np.eye(len(RECORDS))
    x = dense.model_matrix(RECORDS, "herd")
    values = model.random["animal"]
    dense.assert_predicts(values, RECORDS.milk, x, v, 0.4 * A @ ANIMAL.T, 0.4 * np.diagonal(A))

    calf = pd.DataFrame({"animal": ["calf"], "sire": [199], "dam": [200], "herd": "h0"})
    expected = model.fixed.estimate.iloc[0] + values.value[[199, 200]].mean()
    assert model.predict(calf, pedigree={"animal": calf}).item() == pytest.approx(expected)
    with pytest.warns(UserWarning, match="'calf' are not in the model's pedigree"):
        assert model.predict(calf).item() == pytest.approx(model.fixed.estimate.iloc[0])


def test_single_step_values_and_the_markers_tests():
    counts = populations.genotypes(PEDIGREE, 60)[120:]
    settings = {"pedigree": {"animal": PEDIGREE}, "genotypes": {"animal": counts}}
    model = mixed.fit("milk ~ herd + (1 | animal)", RECORDS, **settings)
    centred = (counts - counts.mean()).to_numpy()
    among = A[120:, 120:]
    scale = 0.95 * (np.diagonal(among).mean() - among.mean()) / np.mean(np.sum(centred**2, axis=1))
    shares = A[:, 120:] @ np.linalg.inv(among)
    h = A + shares @ (scale * centred @ centred.T + 0.95 * (among.mean() - among)) @ shares.T

    def covariance(variances):
        return variances["animal"] * ANIMAL @ h @ ANIMAL.T + variances["residual"] * np.eye(
            len(ANIMAL)
        )

    x = dense.model_matrix(RECORDS, "herd")
    dense.assert_is_maximum(model, RECORDS.milk, x, covariance)
    g = model.variances["animal"]
    v = covariance(model.variances)
    dense.assert_predicts(
        model.random["animal"], RECORDS.milk, x, v, g * h @ ANIMAL.T, g * np.diagonal(h)
    )
    p, _ = dense.projection(x, v)
    markers = ANIMAL @ shares @ centred
    scores = markers.T @ p @ RECORDS.milk
    np.testing.assert_allclose(model.markers["animal"].effect, g * scale * scores, atol=1e-6)
    with np.errstate(invalid="ignore"):  # A marker that does not vary has no test.
        z = scores / np.sqrt(np.diagonal(markers.T @ p @ markers))
    np.testing.assert_allclose(model.markers["animal"].z, z, atol=1e-4)


def test_monte_carlo_finds_exact_reml_within_its_error_and_the_truth_within_theirs(tmp_path):
    pedigree, records, values = populations.herd(5000, herds=100)
    formula = "milk ~ herd + age + (1 | animal)"
    exact, sampled = (
        mixed.fit(formula, records, pedigree={"animal": pedigree}, exact=each)
        for each in (None, False)
    )
    assert exact.exact
    assert "Monte Carlo error, at most" in sampled.summary()
    for name, truth in {"animal": 0.4, "residual": 0.6}.items():
        assert abs(exact.variances[name] - truth) < 3 * exact.variance_errors[name]
        assert (
            abs(sampled.variances[name] - exact.variances[name])
            < 3 * sampled.monte_carlo_errors[name]
        )
    assert (
        abs(sampled.log_likelihood - exact.log_likelihood) < 3 * sampled.log_likelihood_error < 30
    )
    differences = (sampled.random["animal"] - exact.random["animal"]).pow(2).mean() ** 0.5
    assert differences.reliability < 0.03
    assert differences.value < 0.01
    np.testing.assert_allclose(sampled.fixed.error, exact.fixed.error, rtol=0.05)
    errors = (exact.random["animal"].value - values[:, 0]) / exact.random["animal"].error
    assert errors.std() == pytest.approx(1, abs=0.06)

    jbrnn.save(tmp_path / "model.npz", sampled)
    loaded = jbrnn.load(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(loaded.random["animal"], sampled.random["animal"])


def litters(seed=0):
    """Returns 150 litters of 12, with a variance of 0.5 and a slope of 0.8 on the latent scale."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"litter": np.arange(1800) // 12, "x": rng.normal(size=1800)})
    return frame, 0.3 + 0.8 * frame.x + rng.normal(0, 0.5**0.5, 150)[frame.litter], rng


@pytest.mark.parametrize(
    "kind",
    ["binary", "counts", *(pytest.param(k, marks=pytest.mark.slow) for k in ("ordered", "trials"))],
)
def test_other_traits_find_the_simulated_truth(kind):
    frame, f, rng = litters()
    formula = "y ~ x + (1 | litter)"
    likelihood = None
    if kind == "binary":
        frame["y"] = np.where(f + rng.logistic(size=1800) > 0, "yes", "no")
    elif kind == "ordered":
        frame["y"] = pd.cut(
            f + rng.normal(size=1800), [-99, -0.5, 1, 99], labels=["low", "mid", "high"]
        )
    elif kind == "counts":
        frame["days"] = rng.uniform(1, 5, 1800)
        frame["y"] = rng.poisson(frame.days * np.exp(f))
        formula, likelihood = f"{formula} + offset(log(days))", "poisson"
    else:
        frame["y"] = rng.binomial(5, 1 / (1 + np.exp(-f)))
        formula, likelihood = "cbind(y, 5 - y) ~ x + (1 | litter)", "binomial"
    model = mixed.fit(formula, frame, likelihood=likelihood)
    assert model.status == jbrnn.Status.CONVERGED
    assert abs(model.variances["litter"] - 0.5) < 3 * model.variance_errors["litter"] < 0.4
    assert abs(model.fixed.estimate["x"] - 0.8) < 3.5 * model.fixed.error["x"] < 0.3
    predicted = model.predict(frame)
    if kind == "ordered":
        np.testing.assert_allclose(model.thresholds, [-0.8, 0.7], atol=0.2)
        np.testing.assert_allclose(
            predicted.mean(), frame.y.value_counts(normalize=True, sort=False), atol=0.01
        )
    else:
        assert model.fixed.estimate["(Intercept)"] == pytest.approx(0.3, abs=0.2)
        observed = {"binary": frame.y == "yes", "counts": frame.y}.get(kind)
        observed = frame.y / 5 if observed is None else observed
        assert predicted.mean() == pytest.approx(observed.mean(), rel=0.02)


# lme4 1.1-31's variances, fixed effects with their errors, and REML's log-likelihood.
LME4 = {
    "sleepstudy.rda": (
        "Reaction ~ Days + (1 + Days | Subject)",
        [612.10, 9.604, 9.604, 35.072, 654.94],
        [251.4051, 6.824597, 10.46729, 1.545790],
        -871.814136,
    ),
    "john.alpha.txt": (
        "yield ~ rep + (1 | gen) + (1 | rep:block)",
        [0.142902, 0.070218, 0.081617],
        [4.518250, 0.145114, 0.297846, 0.173799, -0.414046, 0.173799],
        -46.596910,
    ),
    "InstEval.rda": (
        "y ~ service + (1 | s) + (1 | d)",
        [0.10565, 0.27148, 1.38661],
        [3.283285, 0.018814, -0.091132, 0.013271],
        -118871.7916,
    ),
}


@pytest.mark.skipif("JBRNN_DATA" not in os.environ, reason="JBRNN_DATA names no folder of data")
@pytest.mark.parametrize("name", LME4)
def test_the_standard_examples_have_lme4s_results(name):
    formula, variances, fixed, log_likelihood = LME4[name]
    model = mixed.fit(formula, jbrnn.tables.read(f"{os.environ['JBRNN_DATA']}/mixed/{name}"))
    ours = np.concatenate([np.ravel(each) for each in model.variances.values()])
    np.testing.assert_allclose(ours, variances, rtol=1e-4)
    np.testing.assert_allclose(model.fixed.to_numpy().ravel(), fixed, rtol=1e-4)
    assert model.log_likelihood == pytest.approx(log_likelihood, abs=1e-3)


def test_large_fixed_effects_change_no_variance_or_are_refused():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=60), "g": np.arange(60) % 10})
    frame["y"] = rng.normal(size=10)[frame.g] + rng.normal(size=60)
    plain = mixed.fit("y ~ x + (1 | g)", frame)
    steep = mixed.fit("y ~ x + (1 | g)", frame.assign(y=frame.y + 1e3 * frame.x))
    assert steep.variances == pytest.approx(plain.variances, rel=2e-3)
    with pytest.raises(ValueError, match="too little to divide accurately"):
        mixed.fit("y ~ x + (1 | g)", frame.assign(y=frame.y + 1e5 * frame.x))
