"""The mini-batch search, against plain NumPy, known groups and scikit-learn's k-means."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from jbrnn import Status, distributed, xcm
from jbrnn.core.axes import Axis
from jbrnn.runtime import device
from jbrnn.xcm import arguments, mini_batch, sums
from jbrnn.xcm.points import Points
from jbrnn.xcm.scaled import ScaledPoints
from jbrnn.xcm.scaling import Scaler
from tests.clouds import assert_consistent, blobs, cluster, same_partition

KEY = jax.random.key(0)
QUICK = xcm.Options.quick()
N = 33_000  # A sketch holds up to 32,768 rows whole.
K = 20
MIDDLES = 3 * np.random.default_rng(0).normal(size=(K, 6))
X, GROUPS = blobs(MIDDLES, rows=N, spread=0.1)
X = X.astype(np.float32)


def fit(x, seed=0, **settings):
    """Fits of one shape and dtype share their compilation."""
    return cluster(x.astype(np.float32), K, seed, options=QUICK, **settings)


def unscaled(x, weights, axis=None):
    return ScaledPoints(data=Points(x, weights, axis=axis), scaler=Scaler.identity(x))


@pytest.mark.parametrize(
    ("x", "k", "changes", "centers", "search"),
    [
        (X, K, {}, None, "mini-batch"),
        (X[:32_768], K, {}, None, "split-merge"),
        (X[:, :3], K, {}, None, "split-merge"),
        (X, 129, {}, None, "split-merge"),
        (X, K, {}, MIDDLES, "split-merge"),
        (X, K, {"stages": 1}, None, "split-merge"),
        (X, K, {"sketch": False}, None, "split-merge"),
        (X, K, {"relocation": False}, None, "split-merge"),
    ],
)
def test_mini_batches_run_where_a_sketch_would_be_a_sample(x, k, changes, centers, search):
    parsed = arguments.parse(x, k, None, centers, "euclidean", xcm.Options.quick(**changes), None)
    assert parsed.options.search == search


def test_every_batch_stands_for_the_whole_table():
    """The rows have a trend and a period, and a third of them have weight 0."""
    index = np.arange(8192)
    x = np.column_stack([index / 8192, index % 8 == 0, index % 2]).astype(float)
    weights = (index % 3).astype(float)
    draw = jax.jit(mini_batch.draw_batches, static_argnums=(2, 3))
    indices, drawn_weights = map(np.array, draw(KEY, unscaled(x, weights), 8, 1024))
    assert weights[indices].min() > 0
    np.testing.assert_allclose(drawn_weights.sum(axis=1), weights.sum(), rtol=0.04)
    means = np.einsum("bn,bnd->bd", drawn_weights, x[indices]) / weights.sum()
    np.testing.assert_allclose(means, np.tile(np.average(x, 0, weights), (8, 1)), atol=0.04)
    assert len(np.unique(indices)) > 0.85 * np.count_nonzero(weights)


def test_steps_keep_moving_averages_of_the_batches(monkeypatch):
    monkeypatch.setattr(device, "on_cpu", lambda: True)
    generator = np.random.default_rng(1)
    x = generator.normal(size=(300, 5))
    batches = mini_batch.Batches(generator.integers(300, size=(3, 40)), generator.random((3, 40)))
    first = np.vstack([x[:3], np.full(5, 100)])  # The last never gets a row.
    schedule = mini_batch.Schedule(steps=5, last_rate=0.1)
    descend = jax.jit(functools.partial(mini_batch.descend, first_batch=1, schedule=schedule))
    ours = descend(first, unscaled(x, np.ones(300)), batches)

    centers = first.copy()
    sizes = np.zeros(4)
    for step in range(5):
        rate = 0.1 + 0.9 * np.cos(np.pi * step / 10) ** 2
        batch = x[batches.indices[(1 + step) % 3]]
        members = np.eye(4)[:, cdist(batch, centers).argmin(1)] * batches.weights[(1 + step) % 3]
        sizes = (1 - rate) * sizes + rate * members.sum(axis=1)
        row_weights = 2 * 300 / 40 / (1 + np.sum(centers**2, axis=1))
        pulls = members @ batch - members.sum(axis=1)[:, None] * centers
        centers += rate * pulls / (sizes + mini_batch._INERT_ROWS * row_weights)[:, None]
    np.testing.assert_allclose(ours[0], centers, rtol=1e-10)
    np.testing.assert_allclose(ours[1], sizes, rtol=1e-10)


@pytest.mark.parametrize("count", [7, 600], ids=["by a product", "by a scatter"])
def test_rough_sums_keep_the_means_of_light_and_heavy_clusters(count):
    generator = np.random.default_rng(count)
    x = generator.normal(size=(4096, 16)).astype(np.float16)
    labels = (np.arange(4096) % count).astype(np.int32)
    weights = (generator.integers(3, size=4096) * np.where(labels % 2, 1e-7, 1)).astype("f")
    norms = np.sum(x.astype("f") ** 2, axis=1)
    ours = np.array(jax.jit(sums.roughly, static_argnums=4)(x, norms, weights, labels, count))
    members = np.eye(count)[:, labels] * weights
    expected = members @ np.column_stack([np.ones(4096), x])
    assert (abs(ours - expected) <= 2e-3 * expected[:, :1]).all()


@pytest.mark.parametrize("order", [np.arange(N), np.argsort(GROUPS)], ids=["periodic", "sorted"])
def test_every_group_gets_a_centre(order):
    for seed in range(3):
        clusters = fit(X[order], seed)
        assert same_partition(clusters.labels, GROUPS[order])
    assert clusters.status == Status.CONVERGED
    assert_consistent(clusters, X[order])
    jax.tree.map(np.testing.assert_array_equal, clusters, fit(X[order], seed))


def test_overlapping_groups_end_below_k_means():
    x, _ = blobs(np.random.default_rng(2).normal(size=(30, 6)), rows=N, spread=0.3)
    ours = [fit(x, seed).inertia for seed in range(3)]
    theirs = [KMeans(K, random_state=seed).fit(x).inertia_ for seed in range(3)]
    assert np.mean(ours) < np.mean(theirs)


def test_weights_count_and_rows_of_weight_0_may_hold_anything():
    weights = np.arange(N) // K % 3 * 100.0 ** (GROUPS % 2)
    clusters = fit(np.where(weights[:, None] > 0, X, np.nan), weights=weights)
    assert same_partition(clusters.labels[weights > 0], GROUPS[weights > 0])
    members = np.eye(K)[:, GROUPS] * weights
    means = members @ X / members.sum(axis=1, keepdims=True)
    assert cdist(means, clusters.centers).min(axis=1).max() < 1e-5


@pytest.mark.parametrize("count", [K, K + 1, 3 * K])
def test_few_rows_count(count):
    clusters = fit(X, weights=1.0 * (np.arange(N) >= N - count))
    assert clusters.status == Status.CONVERGED
    assert same_partition(clusters.labels[-count:], GROUPS[-count:])


@pytest.mark.parametrize("distinct", [1, 7])
def test_fewer_distinct_rows_than_clusters(distinct):
    clusters = fit(X[np.arange(N) % distinct])
    assert (clusters.status, clusters.inertia) == (Status.FEW_DISTINCT_ROWS, 0)


def test_a_small_far_cluster_is_kept():
    groups = np.where(GROUPS == 0, 1, GROUPS)
    groups[1000:1003] = 0
    x = X - MIDDLES[GROUPS] + MIDDLES[groups] + 100 * (groups[:, None] == 0)
    assert same_partition(fit(x).labels, groups)


def test_offsets_and_far_groups_leave_the_labels():
    for x in (X + 1e4, X * 1e-15, X + 1e4 * (GROUPS[:, None] < 9)):
        assert same_partition(fit(x).labels, GROUPS)


def test_bad_values_on_the_device_end_in_a_status():
    x = X.copy()
    x[3, 1] = np.inf
    assert fit(jnp.asarray(x)).status == Status.NONFINITE_INPUT
    assert fit(jnp.asarray(X), weights=jnp.zeros(N)).status == Status.BAD_WEIGHTS


def test_cosines_under_vmap_on_a_gpus_path(monkeypatch):
    monkeypatch.setattr(device, "on_cpu", lambda: False)
    monkeypatch.setattr(device, "memory", lambda: 2**36)
    lengths = np.random.default_rng(3).uniform(1, 100, (N, 1))
    tables = np.stack([X * lengths, -X[::-1]]).astype(np.float16)
    batch = jax.vmap(lambda x: xcm.fit(KEY, x, K, metric="cosine", options=QUICK))(tables)
    for x, centers, inertia in zip(tables, batch.centers, batch.inertia, strict=True):
        unit = normalize(x.astype(float))
        np.testing.assert_allclose(inertia, cdist(unit, centers, "sqeuclidean").min(1).sum(), 1e-4)
    assert same_partition(batch.labels[0], GROUPS)
    assert same_partition(batch.labels[1], GROUPS[::-1])


def test_shards_draw_the_batches_of_the_whole_table():
    """The second of the three shards has no row that counts."""
    generator = np.random.default_rng(4)
    x = generator.normal(size=(3, 100, 2))
    weights = generator.random((3, 100)) * np.array([[1], [0], [5]])

    def draw(x, weights, axis):
        return mini_batch.draw_batches(KEY, unscaled(x, weights, axis), 4, 16)

    whole = jax.jit(draw)(x.reshape(300, 2), weights.ravel(), None)
    on_shards = jax.jit(jax.vmap(draw, (0, 0, None), axis_name="rows"))
    indices, drawn_weights = map(np.array, on_shards(x, weights, Axis("rows", 300)))
    np.testing.assert_array_equal(np.count_nonzero(drawn_weights, axis=0), 1)
    np.testing.assert_array_equal(100 * drawn_weights.argmax(axis=0) + indices[0], whole.indices)
    np.testing.assert_allclose(drawn_weights.sum(axis=0), whole.weights)


def test_sorted_rows_split_over_devices():
    order = np.argsort(GROUPS)
    clusters = distributed.cluster(KEY, X[order], K, options=QUICK, devices=jax.devices()[:2])
    assert same_partition(clusters.labels, GROUPS[order])
    np.testing.assert_allclose(clusters.inertia, fit(X).inertia, rtol=1e-5)


def test_streams_and_checkpoints_search_on_a_sketch(monkeypatch, tmp_path):
    class Parsed(Exception):
        pass

    def parse(x, k, weights, centers, metric, options, *_):
        raise Parsed(options.search)

    monkeypatch.setattr(arguments, "parse", parse)
    for x, checkpoint in (distributed.Stream(X), None), (X, tmp_path / "fit.npz"):
        with pytest.raises(Parsed, match="split-merge"):
            distributed.cluster(KEY, x, K, options=QUICK, checkpoint=checkpoint)
