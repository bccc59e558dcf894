"""What a likelihood that gives only a density gets as its standard deviation and intervals."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy import special, stats

import jbrnn
from jbrnn.likelihoods import Likelihood
from jbrnn.likelihoods.noise import Noise
from jbrnn.likelihoods.predictive.compound import Compound


def likelihood(log_prob, mean):
    methods = {
        "log_prob": lambda self, y, f, noise: log_prob(y, f),
        "mean": lambda self, f, noise: mean(f),
    }
    return type("Mine", (Likelihood,), methods)()


def poisson(y, f):
    return y * f - jnp.exp(f) - special.gammaln(y + 1)


def inflated(y, f):
    return jnp.log(0.3 * (y == 0).astype(y.dtype) + 0.7 * jnp.exp(poisson(y, f)))


def inflated_peer(f):
    counts = np.arange(400)
    masses = 0.3 * (counts == 0) + 0.7 * scipy.stats.poisson.pmf(counts, np.exp(f))
    return scipy.stats.rv_discrete(values=(counts, masses))


# The log density, the mean and SciPy's distribution.
CASES = {
    "Laplace": (
        lambda y, f: stats.laplace.logpdf(y, 50 + f, 0.01),
        lambda f: 50 + f,
        lambda f: scipy.stats.laplace(50 + f, 0.01),
    ),
    "t": (lambda y, f: stats.t.logpdf(y, 3, f), lambda f: f, lambda f: scipy.stats.t(3, f)),
    "log-normal": (
        lambda y, f: stats.norm.logpdf(jnp.log(y), f) - jnp.log(y),
        lambda f: jnp.exp(f + 0.5),
        lambda f: scipy.stats.lognorm(1, scale=np.exp(f)),
    ),
    "exponential, with values below 0": (
        lambda y, f: -f - y * jnp.exp(-f),
        jnp.exp,
        lambda f: scipy.stats.expon(scale=np.exp(f)),
    ),
    "beta": (
        lambda y, f: stats.beta.logpdf(y, jnp.exp(f), 3),
        lambda f: 1 / (1 + 3 * jnp.exp(-f)),
        lambda f: scipy.stats.beta(np.exp(f), 3),
    ),
    "Poisson": (poisson, jnp.exp, lambda f: scipy.stats.poisson(np.exp(f))),
    "zero-inflated": (inflated, lambda f: 0.7 * jnp.exp(f), inflated_peer),
    "Bernoulli": (
        lambda y, f: y * f - jax.nn.softplus(f),
        jax.nn.sigmoid,
        lambda f: scipy.stats.bernoulli(scipy.special.expit(f)),
    ),
    "normal, without its constant": (
        lambda y, f: -2 * (y - f) ** 2,
        lambda f: f,
        lambda f: scipy.stats.norm(f, 0.5),
    ),
}
OUTPUTS = np.array([-1.0, 0.7, 4.0])


def compound(own_likelihood, outputs, std=0.0):
    means = outputs.reshape(-1, 1, 1)
    factors = jnp.full_like(means[..., None], std)
    return Compound.of(own_likelihood, 1, means, factors, jnp.ones_like(means[:, 0]))


def summary(own_likelihood, outputs, std=0.0):
    distribution = compound(own_likelihood, outputs, std)
    ends = distribution.central_quantiles(jnp.asarray(0.05, outputs.dtype))
    return jnp.hstack([distribution.std, *ends])


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "f8") for name in CASES), ("beta", "f4"), ("zero-inflated", "f4")]
)
def test_the_deviation_and_the_intervals_are_scipys(name, dtype):
    log_prob, mean, peer = CASES[name]
    own_likelihood = likelihood(log_prob, mean)
    ours = np.array(jax.jit(lambda f: summary(own_likelihood, f))(OUTPUTS.astype(dtype)))
    for (std, *ends), distribution in zip(ours, map(peer, OUTPUTS), strict=True):
        assert std == pytest.approx(distribution.std(), rel=3e-3)
        np.testing.assert_allclose(ends, distribution.interval(0.9), rtol=0, atol=3e-3 * std)
        assert distribution.support()[0] <= ends[0]


def test_an_uncertain_output_widens_them_and_they_have_derivatives():
    """A log-normal whose location is normal is a wider log-normal, and e^f times a constant."""
    own_likelihood = likelihood(*CASES["log-normal"][:2])

    def with_itself(f):
        return (summary(own_likelihood, f, std=0.5)[0],) * 2

    jacobian, values = jax.jit(jax.jacrev(with_itself, has_aux=True))(np.array([0.7]))
    peer = scipy.stats.lognorm(np.hypot(1, 0.5), scale=np.exp(0.7))
    np.testing.assert_allclose(values, [peer.std(), *peer.interval(0.9)], rtol=2e-3)
    np.testing.assert_allclose(np.ravel(jacobian), values, rtol=1e-6)


def test_what_the_density_does_not_give_is_refused_by_the_name_of_the_method():
    f = np.array([0.7])
    noise = Noise(np.ones(()), np.zeros(0))
    without_constant = likelihood(lambda y, f: y * f - jnp.exp(f), jnp.exp)
    assert jax.jit(without_constant.std)(f, noise) == pytest.approx(np.exp(0.35))
    with pytest.raises(ValueError, match=r"Mine the method cdf\(self"):
        without_constant.cdf(f, f, noise)
    of_all_columns = likelihood(lambda y, f: stats.laplace.logpdf(y, f).sum(), lambda f: f)
    with pytest.raises(ValueError, match=r"Mine the method std\(self"):
        of_all_columns.std(np.ones(2), noise)


@jbrnn.storage.register
class Cauchy(Likelihood):
    def log_prob(self, y, f, noise):
        return stats.cauchy.logpdf(y, f)

    def mean(self, f, noise):
        return f


class CauchyWithStd(Cauchy):
    def std(self, f, noise):
        return jnp.full_like(f, jnp.inf)


def test_a_model_without_a_deviation_still_loads_and_predicts():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (60, 1))
    y = 5 * x[:, 0] + rng.standard_cauchy(60)
    model = jbrnn.fit(jax.random.key(0), x, y, neurons=(), likelihood=Cauchy())
    jbrnn.save(file := io.BytesIO(), model)
    # Files of every release hold the Cramer-Rao bound, here from a curvature of 2.
    recorded = np.load(io.BytesIO(file.getvalue()))["likelihood_probe"][:, -1]
    np.testing.assert_allclose(recorded, 0.5**0.5, rtol=1e-5)
    model = jbrnn.load(io.BytesIO(file.getvalue()))
    np.testing.assert_allclose(jbrnn.predict(model, x), 5 * x[:, 0], atol=1)
    with pytest.raises(ValueError, match=r"tails too long.*std\(self"):
        jbrnn.predictive(model, x)
    with pytest.raises(ValueError, match="tails too long"):
        jbrnn.leave_one_out(model, x, y)


def test_an_infinite_deviation_leaves_the_intervals_finite():
    ours = jax.jit(lambda f: summary(CauchyWithStd(), f))(np.array([0.7]))
    np.testing.assert_allclose(ours[0], [np.inf, *scipy.stats.cauchy(0.7).interval(0.9)], 3e-3)
