"""One epoch in each form, for every likelihood and prior, against dense matrices from `jacfwd`.

The phases run operation by operation here, so that the cases share what is compiled.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats

import jbrnn
from jbrnn.brnn import arguments, phases, program
from jbrnn.likelihoods import Bernoulli, Categorical, Gaussian, Ordinal, StudentT
from tests.cases import sample

X, Y = sample(rows=14)
COUNTS = np.arange(14.0) % 3
TWO, THREE = np.column_stack([Y, X[:, 2]]), np.digitize(Y, [0, 0.8])
OUTCOMES = {
    "gaussian": (Gaussian(), Y),
    "gaussians": (Gaussian(), TWO),
    "student": (StudentT(3), TWO),
    "bernoulli": (Bernoulli(), Y > 0),
    "categorical": (Categorical(3), THREE),
    "ordinal": (Ordinal(3), THREE),
}
DEEP = {"neurons": (3, 3)}
ADDITIVE = {"neurons": 3, "groups": {"a": [1], "b": [0, 1, 2]}}
MODELS = {
    "shared": DEEP | {"prior": "shared"},
    "layer": DEEP,
    "input": DEEP | {"prior": "input"},
    "labels": DEEP | {"prior": jbrnn.Layers(("a", "b", "a"), "c")},
    "groups": ADDITIVE | {"prior": "group"},
}


def log_probs(name, f, cuts):
    if name == "ordinal":
        below = jnp.hstack([0 * f, special.ndtr(cuts[None] - f), 0 * f + 1])
        return jnp.log(jnp.diff(below, axis=1))
    return jax.nn.log_softmax(jnp.hstack([0 * f, f]) if name == "bernoulli" else f)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def by_definition(name, network, unravel, data, theta, noise):
    """The log-likelihood, its gradient and each output's Fisher information, in theta and cuts."""
    (x, y, weights, _), m = data, len(theta)
    free, std = jnp.concatenate([theta, noise.cuts]), (2 * noise.beta.reshape(1, -1)) ** -0.5

    def outputs(free):
        return network.apply(unravel(free[:m]), x)

    def logs(free):
        return log_probs(name, outputs(free), free[m:])

    def log_likelihood(free):
        if name == "student":
            return weights @ stats.t.logpdf(y, 3, outputs(free), std).sum(axis=1)
        if "gaussian" in name:
            return weights @ stats.norm.logpdf(y, outputs(free), std).sum(axis=1)
        return weights @ (y * logs(free)).sum(axis=1)

    if name == "student" or "gaussian" in name:
        j, each = jax.jacfwd(outputs)(free), (4 / 6 if name == "student" else 1) / std[0] ** 2
        fisher = jnp.einsum("n,q,nqa,nqb->qab", weights, each, j, j)
    else:
        j = jax.jacfwd(logs)(free)
        fisher = jnp.einsum("n,nk,nka,nkb->ab", weights, jnp.exp(logs(free)), j, j)[None]
    return *jax.value_and_grad(log_likelihood)(free), fisher, jax.jacfwd(outputs)(free)[..., :m]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", OUTCOMES)
def test_both_forms_give_the_dense_equations(name, model):
    (likelihood, y), key, mu = OUTCOMES[name], jax.random.key(0), 0.3
    for solver in ("primal", "dual"):
        settings = MODELS[model] | {"likelihood": likelihood, "weights": COUNTS, "solver": solver}
        job = arguments.job(key, X, y, **settings)
        problem, recipe, now = program.begin(key, job.given, job.plan)
        (theta, alpha, noise, _), spec = now.point, problem.spec
        alpha = alpha * np.linspace(0.5, 2, len(alpha))
        noise = noise._replace(beta=noise.beta * np.array([3.0, 7])) if noise.beta.ndim else noise
        now = now._replace(point=now.point._replace(alpha=alpha, noise=noise))
        survey = phases.linearize(problem, recipe, now)
        step = phases.propose(now, survey, jnp.array(mu))

        found = by_definition(name, spec.network, spec.unravel, problem.data, theta, noise)
        value, score, fishers, jacobian = map(np.array, found)
        theta, a, m = np.array(theta), np.array(spec.prior.precision(alpha)), len(theta)
        inverse = np.linalg.inv(fishers.sum(axis=0)[:m, :m] + np.diag(a))
        evidence = value - a @ theta**2 / 2 + np.linalg.slogdet(inverse * a[None])[1] / 2
        stepping = np.pad(a + survey.pull, (0, len(score) - m))
        descent = score - stepping * np.pad(theta, (0, len(score) - m))
        covariance = survey.curvature.posterior(a).covariance
        raw = spec.network.linearize(spec.unravel(theta), problem.data.x)[1]
        for pair in [
            (np.hstack(step), np.linalg.solve(fishers.sum(0) + np.diag(stepping + mu), descent)),
            (survey.log_evidence, evidence),
            (survey.gammas, spec.prior.totals(1 - a * np.diag(inverse))),
            (survey.by_output, np.einsum("qab,ab->q", fishers[:, :m, :m], inverse)),
            (covariance.of_outputs(raw), jacobian @ inverse @ jacobian.transpose(0, 2, 1)),
            (covariance.times(theta), inverse @ theta),
        ]:
            np.testing.assert_allclose(*pair, rtol=1e-8, atol=1e-10, err_msg=solver)
