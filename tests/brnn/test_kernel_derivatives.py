"""Derivatives through kernel fits, against finite differences and the dense formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbrnn
from jbrnn import kernels, likelihoods
from tests.cases import NEW, sample, truth
from tests.markov import Markov
from tests.parts import Projection

KEY = jax.random.key(0)
RNG = np.random.default_rng(3)
X, Y = sample(rows=60)
LIABILITY = truth(X) + RNG.normal(0, 0.6, 60)
WEIGHTS = RNG.uniform(0.6, 1.2, 60)
DX, DY, DW = RNG.normal(0, 0.3, X.shape), RNG.normal(size=60), RNG.normal(size=60)
HOLD = jbrnn.Options(hold=True)
TWO = np.c_[Y, Y * X[:, 2] + LIABILITY]
CODED = np.c_[X[:, :2], np.arange(60) % 5]


def results(model, new=NEW[:2]):
    f = jbrnn.predictive(model, new, noise=False)
    variances = [jnp.ravel(variance) for variance in model.variances.values()]
    return jnp.concatenate([f.mean.ravel(), f.std.ravel(), model.log_evidence[None], *variances])


def along(y, settings):
    """Returns the results as a function of a step in x, y, the weights and any held field."""

    def of_step(step, tolerance):
        targets = y + step * DY.reshape(60, *[1] * (y.ndim - 1)) if y.dtype.kind == "f" else y
        options = jbrnn.Options(tolerance=tolerance)
        weights = WEIGHTS + step * DW
        x = X + step * DX
        return results(
            jbrnn.fit(KEY, x, targets, weights=weights, options=options, **settings(step))
        )

    return of_step


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def with_likelihood(likelihood):
    return lambda step: {"kernel": kernels.Matern52(), "likelihood": likelihood}


def three_terms(step):
    """The linear term ends at its least variance."""
    season = kernels.Periodic(2.1 + step, hold="period", columns=[0])
    rest = kernels.Matern32(ard=True, columns=[1, 2])
    return {"kernel": {"a": season, "b": rest, "c": kernels.Linear(columns=[2])}}


@pytest.mark.parametrize(
    ("y", "settings"),
    [
        (Y, three_terms),
        (LIABILITY > 0.3, with_likelihood(likelihoods.Bernoulli())),
        slow(np.digitize(LIABILITY, [0, 0.7]), with_likelihood(likelihoods.Categorical(3))),
        slow(np.digitize(LIABILITY, [0, 0.7]), with_likelihood(likelihoods.Ordinal(3))),
        slow(RNG.poisson(np.exp(1 + truth(X))), with_likelihood(likelihoods.Poisson())),
        slow(RNG.poisson(np.exp(1 + LIABILITY)), with_likelihood(likelihoods.NegativeBinomial())),
        slow(Y, with_likelihood(likelihoods.StudentT())),
        slow(TWO, lambda step: {"kernel": kernels.Matern52(), "fixed": [2]}),
        slow(Y, lambda step: {"kernel": kernels.Gaussian(), "noise": 0.02 + step}),
        slow(Y, lambda step: {"kernel": kernels.Gaussian(), "standardize": "robust"}),
    ],
)
def test_they_are_the_finite_differences_of_whole_fits(y, settings):
    function = along(y, settings)
    values = jax.jit(function)
    derivatives = jax.jit(jax.jacrev(function))
    expected = (values(1e-5, 1e-11) - values(-1e-5, 1e-11)) / 2e-5
    np.testing.assert_allclose(derivatives(0.0, 1e-11), expected, 1e-3, 1e-4)
    by_default = derivatives(0.0, jbrnn.Options().tolerance)
    np.testing.assert_allclose(by_default[:5], expected[:5], 1e-2, 1e-2)


def test_a_variance_at_its_upper_bound_leaves_the_other_hyperparameters_at_their_best():
    at_bound = 0
    for seed in range(8):
        y = X[:, 0] + np.random.default_rng(seed).normal(0, 0.03, 60)
        model = jbrnn.fit(KEY, X, y, kernel=kernels.Matern52())
        at_bound += bool(model.variances["kernel"] > 9999 * y.var())
        kernel = model.kernel["kernel"]
        scaled = model.x_scaling.apply(X), model.y_scaling.apply(y)
        constant = 1e6 * kernels.Gaussian(1e9)
        shorter, fitted, longer = (
            jbrnn.log_evidence(
                kernel.with_length_times(c) + constant, *scaled, noise=0.5 / model.beta
            )
            for c in (0.97, 1, 1.03)
        )
        assert fitted > max(shorter, longer)
    assert at_bound > 2


def test_a_held_fit_has_the_dense_formulas_first_and_second_derivatives():
    def by_fit(x, y, variance, length, noise):
        kernel = variance * kernels.Gaussian(length)
        settings = {"beta": 1 / (2 * noise), "standardize": False, "options": HOLD}
        model = jbrnn.fit(KEY, x, y, kernel=kernel, intercept=False, **settings)
        return results(model)[:5]

    def by_formula(x, y, variance, length, noise):
        def k(a, b):
            return variance * jnp.exp(-jnp.sum((a[:, None] - b[None]) ** 2, 2) / (2 * length**2))

        covariance = k(x, x) + noise * jnp.eye(60)
        cross = k(x, NEW[:2])
        solved = jnp.linalg.solve(covariance, cross)
        evidence = jax.scipy.stats.multivariate_normal.logpdf(y, 0 * y, covariance)
        return jnp.r_[y @ solved, jnp.sqrt(variance - jnp.sum(cross * solved, 0)), evidence]

    def two_orders(function):
        gradient = jax.grad(lambda point: function(*point) @ jnp.arange(1.0, 6))
        return jax.jvp(gradient, [(X, Y, 1.5, 0.7, 0.02)], [(DX, DY, 1.0, 1.0, 0.1)])

    actual, expected = (jax.jit(two_orders, static_argnums=0)(f) for f in (by_fit, by_formula))
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, 1e-6, 1e-6)


def test_in_float32_under_pmap_and_vmap_the_influences_add_up_to_one_or_are_not_a_number():
    """Adding a constant to y adds it to the prediction. A row of weight 0 may hold anything."""
    x = np.float32(np.r_[X[:-1], [[np.nan] * 3]])
    weights = np.float32(np.arange(60) < 59)

    def prediction(y, tolerance):
        options = jbrnn.Options(epochs=15, tolerance=tolerance)
        model = jbrnn.fit(KEY, x, y, weights=weights, kernel=kernels.Matern52(), options=options)
        return jbrnn.predict(model, x[:1])[0]

    ys = np.float32([[Y, Y]])
    influences, unfinished = jax.pmap(jax.vmap(jax.grad(prediction)))(ys, np.float32([[1e-3, 0]]))[
        0
    ]
    assert influences.dtype == np.float32
    assert influences.sum() == pytest.approx(1, abs=2e-3)
    assert influences[0] > 0.1
    assert influences[-1] == 0
    assert np.isnan(unfinished[:-1]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "settings", "again"),
    [
        (X, {"kernel": kernels.Matern52(), "neurons": 2}, {"options": HOLD}),
        (X, {"kernel": kernels.Deep(neurons=3, features=2)}, {"options": HOLD}),
        (X[:, 0], {"kernel": kernels.Laplace(), "form": Markov()}, {"form": Markov()}),
        (CODED, {"kernel": kernels.Factor(column=2), "fixed": [0, 1]}, {}),
    ],
)
def test_a_fit_that_goes_on_from_a_model_has_them(x, settings, again):
    y = Y + np.sin(CODED[:, 2])
    model = jbrnn.fit(KEY, x, y, **settings)
    again = {"options": jbrnn.Options(tolerance=1e-11)} | again

    def function(step):
        return results(jbrnn.fit(KEY, x, y + step * DY, start=model, **again), x[:2])

    expected = (jax.jit(function)(1e-3) - jax.jit(function)(-1e-3)) / 2e-3
    np.testing.assert_allclose(jax.jit(jax.jacrev(function))(0.0), expected, 1e-2, 1e-3)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kernel": "auto"}, "terms of your own choice"),
        ({"kernel": kernels.Matern52(), "inducing": 20}, "inducing=False"),
        ({"kernel": kernels.Matern52(), "neurons": 2}, "hold=True"),
        ({"kernel": kernels.Matern52(), "validation": (X, TWO)}, "without validation"),
        ({"kernel": kernels.Deep()}, "hold those fields"),
        ({"kernel": Projection(np.ones((3, 20)))}, "over 32 numbers"),
        ({"kernel": kernels.Linear()}, "rank=0"),
    ],
)
def test_where_there_is_none_it_raises(settings, words):
    with pytest.raises(ValueError, match=words):
        jax.grad(lambda y: jbrnn.fit(KEY, X, y, **settings).log_evidence)(TWO)
