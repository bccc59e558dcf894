"""The sparse form in `jbrnn.fit`, against the dense one."""

import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbrnn
from jbrnn import genetics, kernels, latent, likelihoods
from jbrnn.auto.counting import Counting
from jbrnn.core.rows import Rows
from tests.mixed import populations

KEY = jax.random.key(0)


@functools.cache
def herd():
    """Returns x of the animal, its herd and a covariate, two traits, and both kinds of A."""
    pedigree, records, _ = populations.herd(300)
    trios = pedigree.animal, pedigree.sire, pedigree.dam
    x = np.c_[records.animal - 1, records.herd.str[1:].astype(int), records.age]
    y = records[["milk", "fat"]].to_numpy()
    return x, y, genetics.relationships(*trios)[1], genetics.pedigree(*trios)[1]


def fitted(y, form=None, *, is_dense=False, **settings):
    x, _, related, matrix = herd()
    of_animal = kernels.Given(matrix, column=0) if is_dense else kernels.Related(related, column=0)
    terms = {"animal": of_animal, "herd": kernels.Factor(column=1)}
    return jbrnn.fit(KEY, x, y, kernel=terms, fixed=[2], form=form, **settings)


@functools.cache
def both():
    return fitted(herd()[1][:, 0]), fitted(herd()[1][:, 0], is_dense=True)


def new_rows():
    """Animals in other herds than their own, and in two that the fit has not seen."""
    rng = np.random.default_rng(0)
    return np.c_[
        rng.integers(300, size=12), [*rng.integers(8, size=9), 90, 90, 91], rng.normal(size=12)
    ]


def assert_close(first, second, tolerance=1e-5):
    compare = functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
    jax.tree.map(compare, jax.tree.leaves(first), jax.tree.leaves(second))


def results(model):
    predicted = jbrnn.predictive(model, new_rows())
    return model.variances, model.variance_errors, model.log_evidence, predicted.mean, predicted.std


def test_it_is_the_dense_fit_with_all_that_is_read_off_it():
    sparse, dense = both()
    assert "sparse equations, solved exactly" in jbrnn.summary(sparse)
    assert sparse.latent.factorization.elimination.pattern.steps
    assert_close(results(sparse), results(dense))
    for read in (
        lambda model: genetics.values(model, new_rows(), "animal"),
        lambda model: jbrnn.components(model, new_rows()),
        jbrnn.effects,
    ):
        assert_close(read(sparse), read(dense))


def test_joint_covariances_draws_and_more_rows_are_the_dense_forms():
    sparse, dense = both()
    x = new_rows()
    covariances = [
        jbrnn.predictive(model, x, noise=False).covariance() for model in (sparse, dense)
    ]
    assert_close(*covariances)
    draws = jbrnn.draw(KEY, sparse, x, count=4000)
    np.testing.assert_allclose(np.cov(draws.T), covariances[1], atol=0.08 * covariances[1].max())
    conditioned = [jbrnn.condition(model, x[:10], np.arange(10.0)) for model in (sparse, dense)]
    assert_close(*(jbrnn.predict(model, x) for model in conditioned))


def test_a_saved_model_holds_no_matrix_and_predicts_the_same():
    sparse, _ = both()
    file = io.BytesIO()
    jbrnn.save(file, sparse)
    assert len(file.getvalue()) < 8 * 300**2 / 4
    assert_close(results(jbrnn.load(io.BytesIO(file.getvalue()))), results(sparse), 1e-10)


@pytest.mark.slow
def test_correlated_traits_with_gaps_are_the_dense_forms():
    y = herd()[1]
    fits = [fitted(y, observed=~np.isnan(y), is_dense=is_dense) for is_dense in (False, True)]
    assert_close(*map(results, fits), 2e-3)


@pytest.mark.parametrize(
    "likelihood",
    [likelihoods.Bernoulli(), pytest.param(likelihoods.Poisson(), marks=pytest.mark.slow)],
    ids=str,
)
def test_classes_and_counts_are_the_dense_forms(likelihood):
    milk = herd()[1][:, 0]
    y = (milk > np.median(milk)).astype(int)
    if isinstance(likelihood, likelihoods.Poisson):
        y = np.random.default_rng(0).poisson(np.exp((milk - milk.mean()) / 2))
    fits = [fitted(y, likelihood=likelihood, is_dense=is_dense) for is_dense in (False, True)]
    assert_close(*map(results, fits), 1e-3)
    with pytest.raises(ValueError, match="Monte Carlo traces cannot serve a"):
        fitted(y, latent.Sparse(exact=False), likelihood=likelihood)


def test_monte_carlo_is_within_the_errors_that_it_states():
    exact, _ = both()
    sampled = fitted(herd()[1][:, 0], latent.Sparse(exact=False))
    assert "Monte Carlo      errors of at most animal" in jbrnn.summary(sampled)
    for name, variance in exact.variances.items():
        assert abs(sampled.variances[name] - variance) < 3 * sampled.variance_errors[name] / 4
    assert sampled.log_evidence == pytest.approx(exact.log_evidence, abs=3)
    ours, theirs = (jbrnn.predictive(model, new_rows()) for model in (sampled, exact))
    np.testing.assert_allclose(ours.mean, theirs.mean, atol=0.1)
    np.testing.assert_allclose(ours.std, theirs.std, rtol=0.08)


def test_factors_of_many_levels_take_it_by_themselves_in_float32():
    """A balanced one-way layout has REML's variances in closed form."""
    rng = np.random.default_rng(0)
    y = (rng.normal(size=(1500, 1)) + 0.5 * rng.normal(size=(1500, 4))).astype("f4")
    codes = np.repeat(7.5 * np.arange(1500, dtype="f4") - 1, 4)  # Any numbers, -1 among them.
    model = jbrnn.fit(KEY, jnp.asarray(codes), y.ravel(), kernel=kernels.Factor(column=0))
    assert "sparse equations" in jbrnn.summary(model)
    within = y.var(axis=1, ddof=1).mean()
    expected = {"kernel": y.mean(axis=1).var(ddof=1) - within / 4, "noise": within}
    assert_close(model.variances, expected, 2e-3)
    shrinkage = expected["kernel"] / (expected["kernel"] + within / 4)
    predicted = y.mean() + shrinkage * np.array([y[0].mean() - y.mean(), 0])
    assert_close(jbrnn.predict(model, np.array([-1, 0.25], "f4")), predicted, 2e-3)


@pytest.mark.slow
def test_the_derivative_through_the_fit_is_the_dense_forms():
    def variance(y, is_dense):
        return fitted(y, is_dense=is_dense).variances["animal"]

    y = jnp.asarray(herd()[1][:, 0])
    assert_close(*(jax.grad(variance)(y, is_dense) for is_dense in (False, True)), 1e-4)


def test_it_refuses_other_kernels_and_rows_that_it_cannot_see():
    x, y, *_ = herd()
    with pytest.raises(ValueError, match="takes only Related terms, and Factor"):
        jbrnn.fit(KEY, x, y[:, 0], kernel=kernels.Matern52(), form=latent.Sparse())
    settings = {"kernel": kernels.Factor(column=1), "form": latent.Sparse()}
    with pytest.raises(ValueError, match="looks at the levels on the host"):
        jax.jit(lambda x: jbrnn.fit(KEY, x, y[:, 0], **settings))(x)
    with pytest.raises(ValueError, match=r"Related takes what jbrnn\.genetics\.relationships"):
        jbrnn.fit(KEY, x, y[:, 0], kernel=kernels.Related(np.eye(300), column=0))


def test_counting_the_repeats_in_a_long_table_compares_only_a_sample_in_pairs():
    n = 100_000
    column = jax.ShapeDtypeStruct((n, 1), float)
    data = Rows(column, column, jax.ShapeDtypeStruct((n,), float))
    counting = jax.jit(lambda data: Counting.of(data, n, are_classes=False))
    assert counting.lower(data).compile().memory_analysis().temp_size_in_bytes < 4e9
