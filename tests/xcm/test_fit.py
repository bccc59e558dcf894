"""What a fit finds, against proven optima and exact methods, and what each setting does."""

import dataclasses
import itertools

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris

from jbrnn import Status, xcm
from jbrnn.runtime import cache
from tests.clouds import (
    PLAIN,
    TRUTH,
    UNIFORM,
    X,
    assert_consistent,
    blobs,
    cluster,
    inertia,
    same_partition,
)

IRIS = [152.348, 78.851, 57.228, 46.446, 39.040, 34.298, 29.989, 27.786, 25.834]


@pytest.mark.parametrize(
    ("k", "optimum"),
    [
        pytest.param(k, optimum, marks=() if k in (3, 6, 10) else pytest.mark.slow)
        for k, optimum in enumerate(IRIS, start=2)
    ],
)
def test_iris_reaches_its_proven_optimum(k, optimum):
    x = load_iris().data.astype(np.float32 if k % 2 else np.float64)
    fits = [cluster(x, k, seed) for seed in range(20)]
    assert sum(abs(float(fit.inertia) - optimum) < 6e-4 for fit in fits) >= (18 if k == 10 else 20)
    clusters = fits[0]
    assert clusters.status == Status.CONVERGED
    assert clusters.centers.dtype == x.dtype
    assert_consistent(clusters, x)


def test_one_dimension_reaches_the_optimum_of_dynamic_programming():
    x = np.sort(np.random.default_rng(0).exponential(size=100))
    best = {0: 0.0}  # The least inertia of the first j rows, with one more cluster each pass.
    for _ in range(7):
        best = {
            j: min(cost + (j - i) * x[i:j].var() for i, cost in best.items() if i < j)
            for j in range(min(best) + 1, 101)
        }
    clusters = cluster(x, 7)
    assert clusters.centers.shape == (7, 1)
    assert float(clusters.inertia) == pytest.approx(best[100])
    assert_consistent(clusters, x)


@pytest.mark.usefixtures("optimized")
def test_a_grid_of_tight_blobs_gets_one_centre_each_on_every_seed():
    x, which = blobs(list(itertools.product(range(5), repeat=2)), rows=1000, spread=0.05)
    assert all(same_partition(cluster(x, 25, seed).labels, which) for seed in range(30))


def test_a_small_cached_fit_turns_to_exact_distances_where_products_would_blur_its_clusters():
    means = 30 * np.random.default_rng(0).standard_normal((8, 5))
    x, which = blobs(means, rows=200, spread=1)
    x[which < 4] += 1e11
    with cache.enabled():
        clusters = cluster(x, 8, options=xcm.Options(stages=0, relocation=False))
    assert same_partition(clusters.labels, which)


def test_centres_are_the_means_of_their_rows():
    weights = np.random.default_rng(0).uniform(0.1, 3, len(X))
    clusters = cluster(UNIFORM, weights=weights)
    for label, center in enumerate(clusters.centers):
        own = np.asarray(clusters.labels) == label
        np.testing.assert_allclose(center, np.average(UNIFORM[own], 0, weights[own]), rtol=1e-12)


@pytest.mark.parametrize(("rows", "d"), [(20_000, 2), (40_000, 5)])
def test_a_sketch_keeps_a_small_far_cluster(rows, d):
    """It must also end as low as k-means does from the true centres."""
    means = 4 * np.random.default_rng(0).standard_normal((7, d))
    x, _ = blobs(means, rows, spread=1)
    x[1000:1003] += 300
    clusters = cluster(x, 8)
    peer = KMeans(8, init=np.vstack([means, x[1000]]), tol=0).fit(x)
    assert clusters.sizes.min() == 3
    assert clusters.inertia < peer.inertia_ * (1 + 1e-5)
    assert_consistent(clusters, x)


def test_plain_xcm_reports_its_stages():
    options = dataclasses.replace(PLAIN, epsilon_factor=0.25, tau_factor=0.2, gamma_factor=1)
    clusters = cluster(options=options)
    history = clusters.history
    assert same_partition(clusters.labels, TRUTH)
    assert (clusters.status, clusters.rounds) == (Status.CONVERGED, 0)
    for values, factor in zip(history[:3], (0.25, 0.2, 1), strict=True):
        np.testing.assert_allclose(values, float(values[0]) * factor ** np.arange(5))
    last = {name: getattr(history, name)[-1] for name in ("epsilon", "tau", "gamma")}
    np.testing.assert_allclose(history.objective[-1], xcm.objective(clusters.centers, X, **last))
    np.testing.assert_allclose(history.inertia[-1], clusters.inertia)
    np.testing.assert_allclose(clusters.inertia, cluster().inertia, rtol=1e-4)
    assert_consistent(clusters, X)


def test_the_smoothing_follows_the_datas_scale_and_its_setting():
    tau = cluster(options=PLAIN).history.tau
    np.testing.assert_allclose(cluster(1e6 * X, options=PLAIN).history.tau, 1e6 * tau)
    np.testing.assert_allclose(cluster(options=xcm.Options.plain(smoothing=3)).history.tau, 3 * tau)


def test_smoothing_beats_lloyds_steps_from_the_same_starts():
    x = np.random.default_rng(0).uniform(size=(3000, 2))
    starts = [x[30 * i : 30 * i + 30] for i in range(8)]
    ours = [cluster(x, 30, centers=start, options=PLAIN).inertia for start in starts]
    theirs = [KMeans(30, init=start, tol=0).fit(x).inertia_ for start in starts]
    assert np.mean(ours) < 0.99 * np.mean(theirs)


@pytest.mark.usefixtures("optimized")
@pytest.mark.slow
def test_a_thousand_centres_are_not_pushed_away():
    x = np.random.default_rng(0).uniform(size=(4000, 2)).astype(np.float32)
    clusters = cluster(x, 1000, options=PLAIN)
    assert clusters.status == Status.CONVERGED
    assert clusters.inertia < 1.05 * KMeans(1000, random_state=0).fit(x).inertia_


@pytest.mark.parametrize("lloyd", [True, False])
def test_relocation_escapes_where_a_start_is_stuck(lloyd):
    stuck = np.array([[-0.5, 0], [0.5, 0], [10, 1], [8.5, 11.5]])
    alone = xcm.Options(starts=1, lloyd=lloyd, rounds=0)
    assert cluster(centers=stuck, options=alone).inertia > 0.9 * inertia(stuck, X) > 1000
    free = cluster(centers=stuck, options=dataclasses.replace(alone, rounds=10))
    assert same_partition(free.labels, TRUTH)
    assert free.rounds == 10


def test_the_result_is_never_worse_than_the_initial_centres():
    best = cluster(UNIFORM)
    hasty = xcm.Options(starts=1, rounds=0, smoothing=20)
    assert cluster(UNIFORM, centers=best.centers, options=hasty).inertia <= best.inertia + 1e-12


def test_a_centre_without_rows_is_moved_by_lloyds_steps_and_otherwise_reported():
    lost = np.array([[0, 0], [10, 1], [8, 11], [1e6, 1e6]])
    assert cluster(centers=lost, options=PLAIN).status == Status.EMPTY_CLUSTER
    lloyd = cluster(centers=lost, options=xcm.Options.plain(stages=0, lloyd=True))
    assert same_partition(lloyd.labels, TRUTH)
    assert lloyd.history.tau.shape == (0,)


def test_the_limit_on_iterations_is_reported():
    clusters = cluster(UNIFORM, options=xcm.Options.plain(iterations=1))
    assert clusters.status == Status.ITERATION_LIMIT
    assert_consistent(clusters, UNIFORM)
