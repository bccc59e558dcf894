"""Awkward input to a clustering."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jbrnn import Status, xcm
from jbrnn.runtime import device
from tests.clouds import (
    ONES,
    PLAIN,
    TRUTH,
    UNIFORM,
    X,
    assert_consistent,
    blobs,
    cluster,
    same_partition,
)


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        *[(np.float32, 1, 1e5), (np.float32, 1e-15, 0), (np.float32, 1e16, 0)],
        *[(np.float64, 1, 1e9), (np.float64, 1e-150, 0), (np.float64, 1e150, 0)],
    ],
)
def test_units_and_offsets_leave_the_labels(dtype, scale, offset):
    x = (X * scale + offset).astype(dtype)
    clusters = cluster(x)
    assert clusters.status == Status.CONVERGED
    assert same_partition(clusters.labels, TRUTH)
    assert_consistent(clusters, x)


def test_an_inertia_that_overflows_is_reported():
    clusters = cluster((X * 1e30).astype(np.float32))
    assert clusters.status == Status.NUMERICAL_FAILURE
    assert same_partition(clusters.labels, TRUTH)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(8))
def test_labels_and_inertia_agree_on_rough_data(dtype, seed):
    """Ties on a lattice, heavy tails, offsets and uneven weights, in turn and together."""
    generator = np.random.default_rng(seed)
    x = generator.standard_cauchy(X.shape) if seed & 1 else generator.normal(size=X.shape)
    x = ((x.round() if seed & 2 else x) + (1e4 if seed & 4 else 0)).astype(dtype)
    weights = generator.integers(4, size=len(x)) ** 4.0
    clusters = cluster(x, weights=weights)
    assert clusters.status == Status.CONVERGED
    assert_consistent(clusters, x, weights)


def test_one_cluster_is_the_mean():
    clusters = cluster(k=1)
    np.testing.assert_allclose(clusters.centers[0], X.mean(axis=0))
    np.testing.assert_allclose(clusters.inertia, len(X) * X.var(axis=0).sum())


@pytest.mark.parametrize("shape", [(1, 1), (30, 6)])
def test_as_many_clusters_as_rows(shape):
    x = np.random.default_rng(0).normal(size=shape)
    clusters = cluster(x, len(x))
    assert (clusters.status, clusters.inertia) == (Status.CONVERGED, 0)
    np.testing.assert_array_equal(clusters.centers[clusters.labels], x)


@pytest.mark.slow
def test_a_thousand_dimensions_with_outliers_in_float32():
    x, which = blobs(0.5 * np.random.default_rng(1).normal(size=(5, 1000)), rows=200, spread=1)
    x[:2], which[:2] = 999_999, 5
    clusters = cluster(x.astype(np.float32), 6)
    assert same_partition(clusters.labels, which)
    assert_consistent(clusters, x.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("distinct", [X[:3], X[:1], 1e9 * X[:1], [[0, 0]], [[0, 0], [0.1, 0.3]]])
def test_fewer_distinct_rows_than_clusters(distinct, dtype):
    x = np.resize(distinct, X.shape).astype(dtype)
    clusters = cluster(x, weights=np.arange(len(x)) % 7)
    assert (clusters.status, clusters.inertia) == (Status.FEW_DISTINCT_ROWS, 0)
    assert np.isfinite(clusters.centers).all()


@pytest.mark.usefixtures("optimized")
def test_codes_for_missing_values_do_not_mislead_the_search_in_float32():
    """Each kind of code is best served the same way, however large it is."""
    x, _ = blobs(3 * np.random.default_rng(1).normal(size=(20, 8)), rows=1000, spread=1)
    for where, small, large in [(np.s_[0], 999, 999_999_999), (np.s_[:100, 0], -99, -99_999)]:
        mild, wild = (cluster(changed(x, where, code).astype("f"), 25) for code in (small, large))
        assert wild.inertia == pytest.approx(float(mild.inertia), rel=0.005)


def test_the_four_points():
    clusters = xcm.fit(jax.random.key(3), [(0, 1), (1, 3), (6, 0), (8, 0)], 2)
    assert sorted(clusters.centers.tolist()) == [[0.5, 2], [7, 0]]
    assert clusters.inertia == 4.5


@pytest.mark.parametrize("options", [PLAIN, xcm.Options()], ids=["plain", "default"])
def test_weights_repeat_rows_and_zero_leaves_them_out(options):
    """Plain XCM ends wherever its start leads, so this shows the start to be the same too."""
    counts, x = np.resize([2, 0, 1], len(X)), UNIFORM.copy()
    x[counts == 0] = np.resize([np.nan, 1e300, -np.inf, 5], (40, 2))
    for seed in range(4):
        weighted = cluster(x, seed=seed, weights=counts, options=options)
        repeated = cluster(np.repeat(UNIFORM, counts, axis=0), seed=seed, options=options)
        np.testing.assert_allclose(weighted.inertia, repeated.inertia, rtol=1e-9)
        np.testing.assert_allclose(weighted.history.tau, repeated.history.tau, rtol=1e-9)
        assert same_partition(np.repeat(weighted.labels, counts), repeated.labels)


def test_weights_may_be_shares():
    shares = cluster(weights=ONES / len(X))
    np.testing.assert_allclose(shares.inertia, cluster().inertia / len(X))


def test_named_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=["east", "north"])
    clusters = cluster(frame)
    np.testing.assert_array_equal(xcm.predict(clusters, frame[["north", "east"]]), clusters.labels)
    centers = pd.DataFrame(np.array(clusters.centers), columns=frame.columns)[["north", "east"]]
    np.testing.assert_allclose(xcm.objective(centers, frame, tau=1e-9), clusters.inertia)
    assert xcm.predict(clusters, X[:0]).shape == (0,)


def changed(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("x", "weights", "status"),
    [
        (changed(X, (3, 1), np.nan), ONES, Status.NONFINITE_INPUT),
        (changed(X, (3, 1), np.inf), ONES, Status.NONFINITE_INPUT),
        (X, changed(ONES, 2, -1), Status.BAD_WEIGHTS),
        (X, changed(ONES, 2, np.nan), Status.BAD_WEIGHTS),
        (X, 0 * ONES, Status.BAD_WEIGHTS),
    ],
)
def test_bad_values_on_the_device_end_in_a_status(x, weights, status):
    clusters = cluster(jnp.asarray(x), weights=jnp.asarray(weights))
    assert clusters.status == status
    assert np.isnan(clusters.inertia)
    assert (clusters.labels == 4).all()


def test_a_row_that_is_not_finite_gets_no_cluster():
    bad = changed(X, (0, 1), np.nan)
    assert xcm.predict(cluster(), jnp.asarray(bad))[0] == 4
    with pytest.raises(ValueError, match="NaN at row 0, column 1"):
        xcm.predict(cluster(), bad)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 121}, r"k is 121 and x has shape \(120, 2\)"),
        ({"k": 0}, "k must be a Python integer"),
        ({"k": 2.0}, "k must be a Python integer"),
        ({"x": np.zeros(70_000), "k": 70_000}, "k can be at most 65,536"),
        ({"x": X[:0]}, "not be empty"),
        ({"x": X[:, :, None]}, r"shape \(n, d\)"),
        ({"x": changed(X, (3, 1), np.nan)}, "NaN at row 3, column 1"),
        ({"weights": -ONES}, "weights are counts"),
        ({"weights": 0 * ONES}, "add up to 0"),
        ({"weights": ONES[1:]}, "one a row"),
        ({"centers": X[:3]}, r"centers must have shape \(4, 2\)"),
        ({"centers": changed(X[:4], 1, np.inf)}, "centers holds infinity at row 1"),
        ({"options": {"starts": 2}}, "jbrnn.xcm.Options"),
        ({"options": xcm.Options(starts=0)}, "starts must be"),
        ({"options": xcm.Options(tau_factor=2)}, "tau_factor must be"),
        ({"options": xcm.Options(smoothing=0)}, "smoothing must be"),
        ({"options": xcm.Options(rounds=1.5)}, "rounds must be"),
        ({"options": xcm.Options(lloyd=5)}, "True or False"),
        ({"options": xcm.Options.plain(stages=0)}, "nothing would move"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        cluster(**arguments)


def test_a_problem_too_large_for_the_device_is_refused(monkeypatch):
    monkeypatch.setattr(device, "memory", lambda: 10**9)
    with pytest.raises(ValueError, match=r"5,000 clusters.*GB.*split-merge"):
        cluster(np.zeros(6000), 5000, options=xcm.Options(search="genetic"))
    with pytest.raises(ValueError, match=r"5,000 clusters.*GB.*fewer rows or clusters"):
        cluster(np.zeros((6000, 2000)), 5000)
