"""One epoch in each form, for every likelihood and prior, against dense matrices from `jacfwd`.

It runs operation by operation here, so that the cases share what is compiled.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats

import jbrnn
from jbrnn.brnn import arguments, start
from jbrnn.inference import laplace
from jbrnn.inference.no_latent import WholeFit
from jbrnn.inference.state import Hyperparameters, Point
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


class ByWeight(jbrnn.priors.Prior):
    def groups(self, params, layers):
        def own(path, a):
            return jbrnn.priors.Group(jax.tree_util.keystr(path), tuple(range(a.ndim)))

        return jax.tree.map_with_path(own, params)


DEEP = {"neurons": (3, 3)}
ADDITIVE = {"neurons": 3, "groups": {"a": [1], "b": [0, 1, 2]}}
MODELS = {
    "shared": DEEP | {"prior": "shared"},
    "layer": DEEP,
    "input": DEEP | {"prior": "input"},
    "labels": DEEP | {"prior": jbrnn.Layers(("a", "b", "a"), "c")},
    "by weight": DEEP | {"prior": ByWeight()},
    "groups": ADDITIVE | {"prior": "group"},
}


def log_probs(name, f, thresholds):
    if name == "ordinal":
        below = jnp.hstack([0 * f, special.ndtr(thresholds[None] - f), 0 * f + 1])
        return jnp.log(jnp.diff(below, axis=1))
    return jax.nn.log_softmax(jnp.hstack([0 * f, f]) if name == "bernoulli" else f)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def by_definition(name, network, unravel, data, theta, noise):
    """The log-likelihood, its gradient and each output's Fisher information, in all parameters."""
    (x, y, weights, *_), m = data, len(theta)
    free, std = jnp.concatenate([theta, noise.thresholds]), (2 * noise.beta.reshape(1, -1)) ** -0.5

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
    likelihood, y = OUTCOMES[name]
    for solver in ("primal", "dual"):
        settings = MODELS[model] | {"likelihood": likelihood, "weights": COUNTS, "solver": solver}
        fit, state = start.begin(arguments.parse(jax.random.key(0), X, y, **settings)[0])
        training = fit.setup.training
        params, (alpha, beta, occam, _), m = state.optimizer.params, state.hyper, training.mean.size
        alpha = alpha * np.linspace(0.5, 2, len(alpha))
        beta = beta * np.array([3.0, 7]) if beta.ndim else beta
        point = Point(params, Hyperparameters(alpha, beta, occam + 0.1))
        linearization, posterior, estimates = WholeFit(training).approximate(point)

        network, unravel = training.mean.function, training.mean.unravel
        noise = training.noise_at(point)
        dense = by_definition(name, network, unravel, training.rows, params[:m], noise)
        value, score, fishers, jacobian = map(np.array, dense)
        theta, a = np.array(params[:m]), np.array(training.partition.precision(alpha))
        inverse = np.linalg.inv(fishers.sum(axis=0)[:m, :m] + np.diag(a))
        log_evidence = value - a @ theta**2 / 2 + np.linalg.slogdet(inverse * a[None])[1] / 2
        precision = np.pad(a + 0.1, (0, len(score) - m))
        hessian, gradient = fishers.sum(0) + np.diag(precision), precision * params - score
        raw = network.linearize(unravel(params), training.rows.x)[1]
        totals, shares = (
            training.partition.totals,
            np.einsum("qab,ab->q", fishers[:, :m, :m], inverse),
        )
        for damping in jnp.array(0.3), jnp.linspace(0.1, 3, len(score)):
            step = np.linalg.solve(hessian + np.array(damping) * np.eye(len(score)), -gradient)
            solved = training.method.solver.solve(linearization, damping)
            np.testing.assert_allclose(solved, step, rtol=1e-8, atol=1e-10, err_msg=solver)
        for pair in [
            (linearization.gradient, gradient),
            (linearization.matvec(gradient), hessian @ gradient),
            (linearization.diagonal(), np.diag(hessian)),
            (estimates.log_evidence, log_evidence),
            (totals(posterior.effective), totals(1 - a * np.diag(inverse))),
            (laplace.gamma_by_beta(training, posterior), shares),
            (
                posterior.covariance.of_outputs(raw),
                jacobian @ inverse @ jacobian.transpose(0, 2, 1),
            ),
            (posterior.covariance.matvec(theta), inverse @ theta),
        ]:
            np.testing.assert_allclose(*pair, rtol=1e-8, atol=1e-10, err_msg=solver)
