"""The passes over many rows, on a CPU's path and a GPU's, each against plain NumPy.

On a Hopper GPU, the GPU's path runs the kernel.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from scipy.spatial.distance import cdist

from jbrnn.core import trees
from jbrnn.distributed import jaxprs
from jbrnn.runtime import device
from jbrnn.xcm import bounds, labelling, products, smooth, sums
from jbrnn.xcm.points import Points
from jbrnn.xcm.scaled import ScaledPoints
from jbrnn.xcm.scaling import Scaler
from jbrnn.xcm.smoothed_distance import Smoothing
from tests.xcm.marks import needs_pallas_kernels


@pytest.fixture(params=["CPU's path", "GPU's path"])
def path(request, monkeypatch):
    monkeypatch.setattr(device, "on_cpu", lambda: request.param == "CPU's path")
    monkeypatch.setattr(device, "chunk_rows", lambda _: 128)


def normal(seed, *shape):
    return (np.random.default_rng(seed).normal(size=shape) / shape[-1] ** 0.5).astype(np.float32)


def scaled(x, weights=None, needs_exact=None):
    data = Points(x, jnp.ones(len(x), x.dtype) if weights is None else weights, needs_exact)
    return ScaledPoints(data=data, scaler=Scaler.identity(x)).halved()


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize(
    ("d", "k"), [(1, 200), (5, 3), (24, 129), (64, 300), (121, 700), (200, 130), (4096, 20)]
)
def test_the_few_nearest_centres_at_any_width(d, k):
    x, centers = normal(0, 300, d), normal(1, k, d)
    with jax.default_matmul_precision("highest"):
        found = jax.jit(lambda x: [scaled(x).nearest(centers, count) for count in (1, 3)])(x)
    true = cdist(x, centers, "sqeuclidean")
    for labels, squares in found:
        least, labels = np.sort(true)[:, : len(labels)], np.column_stack(labels)
        np.testing.assert_allclose(np.column_stack(squares), least, rtol=2e-3, atol=2e-3)
        np.testing.assert_allclose(np.take_along_axis(true, labels, 1), least, rtol=2e-3, atol=2e-3)
        assert (np.diff(np.sort(labels)) > 0).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [3, 70_000])
def test_sums_by_sorting(dtype, count):
    """Two labels a row, most of them 0, of rows that differ in size by label."""
    generator = np.random.default_rng(count)
    labels = (count * generator.random((2, 3001)) ** 8).astype(np.int32)
    labels[1, 0], weights = count - 1, generator.random((2, 3001)).astype(dtype)
    x = normal(0, 3001, 5).astype(np.float16)
    weights *= np.where(labels % 2, 1e-12, 1).astype(dtype)
    expected, sizes = np.zeros((count, 6)), np.zeros((count, 1))
    for own, shares in zip(labels, weights.astype(float), strict=True):
        np.add.at(expected, own, shares[:, None] * np.column_stack([np.ones(3001), x]))
        np.add.at(sizes, own, shares[:, None])
    found = np.array(sums.by_sorting(x, [*weights], [*labels], count))
    assert (abs(found - expected) <= 10 * np.finfo(dtype).eps * sizes).all()


def test_sums_by_sorting_have_derivatives():
    x, labels = normal(0, 50, 3), np.arange(50, dtype=np.int32) % 4
    tangent = jax.jvp(lambda x: sums.by_sorting(x, [np.ones(50, "f")], [labels], 4), (x,), (x,))[1]
    np.testing.assert_allclose(tangent[:, 1:], np.eye(4)[:, labels] @ x, atol=1e-5)


def hard_labels(case):
    """Centres and rows that a product in low precision cannot sort out."""
    centers, x = normal(1, 140, 40), normal(0, 500, 40)
    if case == "near ties":
        return centers[np.arange(140) % 10] + 1e-5 * centers, x
    if case == "repeats":
        return centers[np.arange(140) % 7], x
    if case == "far groups":
        return centers + 1e4 * (np.arange(140)[:, None] % 2), x + 1e4 * (
            np.arange(500)[:, None] % 2
        )
    if case == "outliers":
        centers[0], x[:5] = 1e9, x[:5] * 1e4
    return (1e-20 * centers, 1e-20 * x) if case == "tiny" else (centers, x)


@pytest.mark.usefixtures("path")
def test_labels_are_exact_where_the_product_is_not():
    label = jax.jit(lambda *both: labelling.labels(*both, "euclidean"))
    for case in ("plain", "near ties", "repeats", "far groups", "outliers", "tiny"):
        centers, x = (a.astype(np.float32) for a in hard_labels(case))
        with jax.default_matmul_precision("highest"):
            found, true = np.array(label(centers, x)), cdist(x, centers, "sqeuclidean")
        np.testing.assert_allclose(true[np.arange(500), found], true.min(1), 4e-7, err_msg=case)
        assert case != "repeats" or found.max() < 7


@pytest.mark.usefixtures("path")
def test_small_clusters_far_apart_get_exact_distances_and_sums():
    centers, x = (a.astype(np.float32) / 1e4 for a in hard_labels("far groups"))
    stats = jax.jit(lambda x, exact: scaled(x, None, exact).with_stats(lambda of: of(centers)))
    true = cdist(x, centers, "sqeuclidean")
    np.testing.assert_allclose(stats(x, True).inertia, true.min(axis=1).sum(), rtol=1e-4)
    np.testing.assert_array_equal(stats(x, True).sizes, np.bincount(true.argmin(1), None, 140))
    assert abs(float(stats(x, False).inertia) / true.min(axis=1).sum() - 1) > 0.1


def test_smoothing_over_neighbours_is_the_objective_of_each_rows_two_centres():
    x, centers, weights = (
        a.astype(float) for a in (normal(0, 30, 3), normal(1, 6, 3), normal(2, 30))
    )
    weights, smoothing = abs(weights), Smoothing(*np.array([0.2, 0.05, 0.01]))
    pairs = np.argsort(cdist(x, centers))[:, :2]

    def by_definition(centers):
        def of_row(pair, row, weight):
            return smooth.reference(centers[pair], Points(row[None], weight[None]), smoothing)

        return jax.vmap(of_row)(pairs, x, weights).sum()

    found = jax.jit(lambda x: smooth.over_neighbors(centers, scaled(x, weights), smoothing))(x)
    expected = jax.jit(jax.value_and_grad(by_definition))(centers)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-8), found, expected)


def test_bounds_skip_rows_and_change_nothing(monkeypatch):
    monkeypatch.setattr(device, "on_cpu", lambda: True)
    x, centers = normal(0, 3000, 6).astype(float), normal(1, 40, 6).astype(float)
    points, step = scaled(jnp.asarray(x)), jax.jit(bounds.cluster_stats)
    kept = bounds.Bounds.none(centers, points.weights)
    for _ in range(25):
        stats, kept = step(points, centers, kept)
        true = cdist(x, centers)
        np.testing.assert_array_equal(kept.labels, true.argmin(axis=1))
        np.testing.assert_allclose(stats.inertia, np.sum(true.min(axis=1) ** 2))
        slack, centers = (
            np.sort(true)[:, 1] - np.array(kept.lower),
            centers + np.array(stats.shifts),
        )
        assert slack.min() > -1e-9
    assert np.mean(slack > 1e-9) > 0.5  # A row that was searched again has none.


@needs_pallas_kernels
@pytest.mark.parametrize(("d", "count"), [(8, 1), (121, 2), (700, 4)])
def test_the_kernel_lowers_without_a_gpu(monkeypatch, d, count):
    """For a batch of problems on each shard of the rows."""
    monkeypatch.setattr(device, "on_hopper", lambda: True)

    def labels(x):
        return products.nearest_in_half(x[:200], products.Halved.of(x), len(x), count).labels[0]

    spec = PartitionSpec(None, "rows")
    mapped = jax.shard_map(
        jax.vmap(labels), mesh=Mesh(jax.devices()[:2], "rows"), in_specs=spec, out_specs=spec
    )
    traced = jax.jit(mapped).trace(jax.ShapeDtypeStruct((3, 1000, d), np.float32))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@needs_pallas_kernels
def test_a_stream_takes_the_kernel_for_work_on_one_batch(monkeypatch):
    monkeypatch.setattr(device, "on_hopper", lambda: True)

    def total(x):
        found = products.nearest_in_half(x[:9], products.Halved.of(x), len(x), 1)
        return jax.lax.psum(found.squares[0].sum(), "rows")

    program, _ = jaxprs.trace(total, jax.ShapeDtypeStruct((50, 8), np.float32), axis=("rows", 2))
    assert {each.kind for each in program.equations} - {"free"} == {"plain", "sum"}


def test_a_function_without_types_gets_its_own_shard():
    spec, devices = PartitionSpec("rows"), jax.devices()[:2]
    mapped = jax.shard_map(
        lambda x: trees.per_shard(jnp.cumsum, x),
        mesh=Mesh(devices, "rows"),
        in_specs=spec,
        out_specs=spec,
    )
    expected = np.arange(6).reshape(len(devices), -1).cumsum(axis=1).ravel()
    np.testing.assert_array_equal(jax.jit(mapped)(np.arange(6)), expected)
