"""Each form's factorization against the dense formula for V = K + T^-1, without a fit."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import block_diag

from jbrnn import kernels, latent
from jbrnn.core.rows import Rows
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods.sites import CorrelatedSites, Sites
from jbrnn.linalg.low_rank import LowRank
from tests.markov import Markov

N, Q = 12, 2
RNG = np.random.default_rng(0)
TIMES = RNG.normal(size=(N, 1))
TWICE = np.repeat(TIMES[: N // 2], 2, axis=0)
WEIGHTS = np.r_[RNG.uniform(0.5, 2, N - 1), 0]
Y = RNG.normal(size=(N, Q))
WITH_GAPS = np.where(np.arange(N * Q).reshape(N, Q) % 5 == 1, np.nan, Y)
BETA = np.array([2.0, 0.7])
CORRELATION = np.array([[1, -0.4], [-0.4, 1]])
COLUMNS = RNG.normal(size=(N, Q, 3)) * np.sign(WEIGHTS)[:, None, None]
NEW = np.array([[-0.3], [2.0]])

ROUGH = kernels.Laplace(0.8)
TWO = ROUGH + kernels.Linear()
INDUCING = latent.Inducing(5, N)

# By name: the form, its kernels, x, y, and whether the outputs are correlated.
CASES = {
    "absent": (latent.Absent(), ROUGH, TIMES, WITH_GAPS, False),
    "dense": (latent.Dense(), TWO, TIMES, WITH_GAPS, False),
    "repeated": (latent.Repeated(latent.Dense(), 7), TWO, TWICE, WITH_GAPS, False),
    "traits": (latent.Traits(19), TWO, TIMES, WITH_GAPS, True),
    "repeated traits": (latent.Repeated(latent.Traits(), 7), TWO, TWICE, WITH_GAPS, True),
    "kronecker": (latent.Kronecker(), kernels.Linear(), TIMES, Y, True),
    "inducing": (INDUCING, ROUGH, TIMES, WITH_GAPS, False),
    "the manual's": (Markov(), ROUGH, TIMES, WITH_GAPS, False),
}
EXACT = [name for name in CASES if name not in ("absent", "inducing")]


def covariance(terms, a, b):
    """K between two sets of rows, with the outputs of one row as neighbours."""
    matrices = [kernel(a, b) for kernel in terms.kernels]
    return sum(map(jnp.kron, matrices, terms.covariances))


class Case:
    """A factorization, and the dense K and T that it stands for."""

    def __init__(self, name):
        form, kernel, x, y, are_correlated = CASES[name]
        terms = jax.tree.map(jnp.asarray, Terms.of(kernel, 1, None))
        count = len(terms.kernels)
        terms = dataclasses.replace(terms, variances=jnp.array([[1.5, 0.4], [0.3, 0.9]][:count]))
        self.data = data = Rows(jnp.array(x), jnp.array(y), jnp.array(WEIGHTS))
        correlation = CORRELATION if are_correlated else np.eye(Q)
        noise = correlation / np.sqrt(np.outer(2 * BETA, 2 * BETA))
        masks = [np.outer(seen, seen) for seen in ~np.isnan(y)]
        blocks = [w * np.linalg.pinv(noise * mask) for w, mask in zip(WEIGHTS, masks, strict=True)]
        self.precision = block_diag(*blocks)
        if are_correlated:
            correlations = jnp.array([[[1, r], [r, 1]] for r in (0.6, -0.2)][:count])
            terms = dataclasses.replace(terms, correlations=correlations, rank=Q)
            sites = CorrelatedSites.of(jnp.array(correlation), jnp.array(BETA), data)
        else:
            diagonal = jnp.diag(self.precision).reshape(N, Q)
            sites = Sites(diagonal, diagonal * np.nan_to_num(y), jnp.zeros(N))
        self.terms = terms
        self.form = jax.jit(type(form).prepared)(form, terms, data, data)
        self.factorization = jax.jit(type(self.form).factorize)(self.form, terms, sites, data)
        self.prior = np.array(covariance(terms, x, x)) * (name != "absent")
        if name == "inducing":
            z = self.form.basis.z
            cross = covariance(terms, x, z)
            self.prior = np.array(cross @ np.linalg.solve(covariance(terms, z, z), cross.T))
        self.widened = np.eye(N * Q) + self.precision @ self.prior
        self.inverse = np.linalg.solve(self.widened, self.precision)


case_of = functools.cache(Case)


def close(ours, dense):
    np.testing.assert_allclose(np.reshape(ours, np.shape(dense)), dense, 1e-7, 1e-8)


@pytest.mark.parametrize("name", CASES)
def test_solves_determinants_and_leverages(name):
    case = case_of(name)

    @jax.jit
    def ours(factorization, columns):
        solved = factorization.solve(columns)
        whitened = factorization.whiten(columns).reshape(-1, 3)
        return solved, whitened.T @ whitened, factorization.log_det(), factorization.leverages()

    solved, gram, log_det, leverages = ours(case.factorization, COLUMNS)
    columns = COLUMNS.reshape(-1, 3)
    close(solved, case.inverse @ columns)
    close(gram, columns.T @ case.inverse @ columns)
    close(log_det, np.linalg.slogdet(case.widened)[1])
    by_cell = np.diag(case.prior @ case.inverse).reshape(N, Q)
    if leverages.ndim == 3:  # A block's trace does not depend on the square root of T.
        close(np.trace(leverages, axis1=1, axis2=2), by_cell.sum(axis=1))
    else:
        close(leverages, by_cell)


@pytest.mark.parametrize("name", [*EXACT, "inducing"])
def test_products_with_the_prior_covariance(name):
    case = case_of(name)
    product = jax.jit(type(case.form).multiply)(case.form, case.terms, COLUMNS, case.data)
    dense = (case.prior @ COLUMNS.reshape(-1, 3)).reshape(COLUMNS.shape)
    close(product[WEIGHTS > 0], dense[WEIGHTS > 0])


@pytest.mark.parametrize("name", EXACT)
def test_traces_are_the_gradient_of_the_dense_formula(name):
    case = case_of(name)
    terms = case.terms
    x = case.data.x
    columns = COLUMNS.reshape(-1, 3)
    projection = case.inverse - columns @ columns.T

    def trace(covariances, logs):
        matrices = [kernel(x, x) for kernel in terms.with_parameters(logs).kernels]
        return jnp.sum(projection * sum(map(jnp.kron, matrices, covariances)))

    @jax.jit
    def ours(form, factorization):
        correction = LowRank(left=jnp.array(COLUMNS), right=jnp.array(COLUMNS))
        return factorization.trace_with(form.derivatives(terms, case.data), correction)

    by_term, by_parameter = jax.jit(jax.grad(trace, (0, 1)))(
        terms.covariances, terms.flat_parameters()
    )
    traces = ours(case.form, case.factorization)
    close(traces.by_term, by_term if terms.rank else np.diagonal(by_term, axis1=1, axis2=2))
    close(traces.by_parameter, by_parameter)


@pytest.mark.parametrize("name", EXACT)
def test_the_posterior_at_new_rows(name):
    case = case_of(name)

    @jax.jit
    def ours(factorization, new):
        solved = factorization.solve(jnp.array(COLUMNS))
        posterior = factorization.posterior(case.terms, case.data.x, solved[:, :, 0], solved)
        return posterior.at(new), posterior.between(new)

    by_row, between = ours(case.factorization, NEW)
    cross = np.array(covariance(case.terms, NEW, case.data.x))
    dense = covariance(case.terms, NEW, NEW) - cross @ case.inverse @ cross.T
    close(by_row.mean, cross @ case.inverse @ COLUMNS[:, :, 0].ravel())
    close(between, dense)
    close(by_row.covariance, np.einsum("iaib->iab", dense.reshape(2, Q, 2, Q)))
