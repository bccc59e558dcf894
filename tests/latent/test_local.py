"""The local form's algebra, against dense formulas in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbrnn import kernels
from jbrnn.core import groups
from jbrnn.core.rows import Rows
from jbrnn.kernels.terms import Terms
from jbrnn.latent import Local, checked_rows
from jbrnn.latent.block_tree import BlockTree
from jbrnn.likelihoods.sites import Marginals, Sites
from jbrnn.linalg import tiled

N, Q = 61, 2
RNG = np.random.default_rng(0)
X, NEW = RNG.uniform(-2, 2, (N, 2)), RNG.uniform(-2, 2, (9, 2))
PRECISION = RNG.uniform(5, 50, (N, Q)) * (np.arange(N) % 10 > 0)[:, None]
COLUMNS = RNG.normal(size=(N, Q, 2))
KERNEL = kernels.Matern52(length=0.8)
VARIANCES = np.array([0.7, 2.0])
TERMS = Terms(kernels=(KERNEL,), names=("k",), variances=VARIANCES[None]).on_device(np.dtype(float))


def matern(a, b):
    s = np.sqrt(5) * np.linalg.norm(a[:, None] - b[None], axis=2) / 0.8
    return (1 + s + s**2 / 3) * np.exp(-s)


@functools.cache
def factorized(exact):
    """Returns the form, what its factorization gives, and its posterior."""

    @jax.jit
    def run():
        precision = jnp.asarray(PRECISION)
        data = Rows(jnp.asarray(X), precision, jnp.sign(precision[:, 0]))
        sites = Sites(precision, precision * COLUMNS[:, :, 1], jnp.zeros(N))
        form = Local(block=16, inducing=6, exact=exact).prepared(TERMS, data, data)
        factorization = form.factorize(TERMS, sites, data)
        solved, leverages = factorization.solve(COLUMNS), factorization.leverages()
        variances = jnp.where(precision > 0, leverages / precision, 1)
        marginals = Marginals(factorization.fitted(solved[:, :, 1]), variances)
        final = factorization.final_posterior(TERMS, data.x, jnp.asarray(COLUMNS), marginals, 0)
        return form, (solved, factorization.log_det(), leverages), final

    return run()


def partially_independent(form, x):
    """Returns the form's kernel between the training rows and then the rows x."""
    block = np.zeros(form.tree.members.size, int)
    block[np.array(form.tree.members)] = np.arange(len(form.tree.members))[:, None]
    block = np.r_[block[:N], form.tree.block_of(TERMS.coordinates(jnp.asarray(x)))]
    both, z = np.r_[X, x], np.array(form.z)
    explained = matern(both, z) @ np.linalg.solve(matern(z, z), matern(z, both))
    return np.where(block[:, None] == block[None], matern(both, both), explained)


def inverse(covariance, precision):
    scale = np.sqrt(precision)
    whitened = np.eye(N) + scale[:, None] * covariance[:N, :N] * scale[None]
    return scale[:, None] * np.linalg.inv(whitened) * scale[None], np.linalg.slogdet(whitened)[1]


def test_the_factorization_is_that_of_the_partially_independent_covariance():
    form, (solved, log_det, leverages), _ = factorized(False)
    log_dets = []
    for j in range(Q):
        covariance = VARIANCES[j] * partially_independent(form, NEW)[:N, :N]
        of_v, of_output = inverse(covariance, PRECISION[:, j])
        log_dets.append(of_output)
        np.testing.assert_allclose(solved[:, j], of_v @ COLUMNS[:, j], atol=1e-6)
        np.testing.assert_allclose(leverages[:, j], np.diag(covariance @ of_v), atol=1e-7)
    assert log_det == pytest.approx(sum(log_dets), abs=1e-5)


def test_new_rows_have_the_posterior_of_that_covariance():
    form, _, final = factorized(False)
    at, between = jax.jit(lambda x: (final.latent.at(x), final.latent.between(x)))(NEW)
    for j in range(Q):
        covariance = VARIANCES[j] * partially_independent(form, NEW)
        of_v, _ = inverse(covariance, PRECISION[:, j])
        cross = covariance[N:, :N]
        expected = covariance[N:, N:] - cross @ of_v @ cross.T
        np.testing.assert_allclose(at.mean[:, j], cross @ of_v @ COLUMNS[:, j, 1], atol=1e-6)
        np.testing.assert_allclose(
            at.jacobian[:, j, 0], -cross @ of_v @ COLUMNS[:, j, 0], atol=1e-6
        )
        np.testing.assert_allclose(at.covariance[:, j, j], np.diag(expected), atol=1e-7)
        np.testing.assert_allclose(between[:, j, :, j], expected, atol=1e-7)


def test_the_exact_mean_has_the_exact_kernels_mean_evidence_and_marginals():
    _, (solved, log_det, _), final = factorized(True)
    mean = jax.jit(final.latent.mean)(NEW)
    twice_the_loss = 0
    for j in range(Q):
        covariance = VARIANCES[j] * matern(X, X)
        of_v, of_output = inverse(covariance, PRECISION[:, j])
        weights = of_v @ COLUMNS[:, j, 1]
        twice_the_loss += COLUMNS[:, j, 1] @ weights + of_output
        np.testing.assert_allclose(mean[:, j], VARIANCES[j] * matern(NEW, X) @ weights, atol=1e-9)
        variances = np.diag(covariance - covariance @ of_v @ covariance)
        counts = PRECISION[:, j] > 0
        np.testing.assert_allclose(final.marginals.variance[counts, j], variances[counts], 1e-8)
        np.testing.assert_allclose(final.marginals.mean[counts, j], (covariance @ weights)[counts])
    of_blocks = np.vdot(COLUMNS[:, :, 1], solved[:, :, 1]) + log_det
    np.testing.assert_allclose(final.log_evidence_gain, (of_blocks - twice_the_loss) / 2, 1e-8)


def test_a_solve_by_tiles_that_overlap_is_numpys():
    a = np.random.default_rng(1).normal(size=(1027, 5))
    size = tiled.tile_size(len(a))

    def tile_at(row, column):
        left, right = (jax.lax.dynamic_slice_in_dim(a, start, size) for start in (row, column))
        return left @ right.T

    solution = jax.jit(lambda: tiled.solve(tile_at, jnp.sum(a**2, axis=1), a[:, :2], last=7))()
    matrix = np.eye(len(a)) + a @ a.T
    np.testing.assert_allclose(solution.solved, np.linalg.solve(matrix, a[:, :2]), atol=1e-10)
    np.testing.assert_allclose(solution.last_diagonal, np.diag(np.linalg.inv(matrix))[-7:])
    assert solution.log_det == pytest.approx(np.linalg.slogdet(matrix)[1])


def test_blocks_share_the_rows_that_count_evenly_and_find_them_again():
    points = np.random.default_rng(2).normal(size=(1000, 3)) * [5, 1, 0.01]
    is_counted = np.arange(1000) >= 600
    points[~is_counted] = 0
    tree = jax.jit(BlockTree.of, static_argnums=2)(points, is_counted, 64)
    members = np.array(tree.members)
    assert sorted(members.ravel()) == list(range(members.size))
    counts = np.pad(is_counted, (0, 8))[members]
    assert set(counts.sum(axis=1)) <= {24, 25, 26}
    blocks = np.broadcast_to(np.arange(16)[:, None], members.shape)
    np.testing.assert_array_equal(jax.jit(tree.block_of)(points[members[counts]]), blocks[counts])
    assert abs(tree.directions[0, 0]) > 0.99


def test_rows_get_their_own_groups_result_however_they_are_spread():
    function = jax.jit(lambda of, values: groups.each(lambda g, v: v + 1000 * g, of, 7, values))
    rng, values = np.random.default_rng(3), np.arange(100, dtype="i4")
    for chances in np.eye(7)[3], np.full(7, 1 / 7), *rng.dirichlet(np.full(7, 0.3), 20):
        of = rng.choice(7, 100, p=chances).astype("i4")
        np.testing.assert_array_equal(function(of, values), values + 1000 * of)


def test_the_rows_that_are_held_out_are_among_those_that_are_checked():
    is_counted = np.arange(9000) % 3 > 0
    checked, held_out = jax.jit(lambda a: [checked_rows.among(a, k) for k in (1, 2)])(is_counted)
    assert (checked.sum(), held_out.sum()) == (2048, 1024)
    assert np.all((held_out <= checked) & (checked <= is_counted))
