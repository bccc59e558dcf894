"""The search's parts, each against a direct computation."""

import jax
import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, ward

from jbrnn.runtime import device
from jbrnn.xcm import exponents, merging, sketch
from jbrnn.xcm.points import Points
from jbrnn.xcm.scaled import ScaledPoints
from jbrnn.xcm.scaling import Scaler
from tests.clouds import blobs, inertia, squares

RANDOM = np.random.default_rng(0)
CLOUD = Points(RANDOM.normal(size=(20_000, 2)), RANDOM.integers(3, size=20_000) * 1.0)
CENTERS = RANDOM.normal(size=(9, 2))


@pytest.mark.parametrize("on_cpu", [True, False], ids=["CPU's path", "GPU's path"])
@pytest.mark.parametrize(("d", "k"), [(2, 5), (7, 300)])
def test_cluster_statistics_in_chunks(monkeypatch, on_cpu, d, k):
    monkeypatch.setattr(device, "on_cpu", lambda: on_cpu)
    monkeypatch.setattr(device, "chunk_rows", lambda _: 128)
    generator = np.random.default_rng(k)
    x, weights = generator.normal(size=(1001, d)), generator.random(1001)
    centers = generator.normal(size=(k, d))
    found = jax.jit(lambda own: own.with_stats(lambda of: of(centers)))(Points(x, weights))
    own = weights[:, None] * np.eye(k)[squares(centers, x).argmin(axis=1)]
    np.testing.assert_allclose(found.sizes, own.sum(axis=0))
    np.testing.assert_allclose(found.inertia, inertia(centers, x, weights))
    moments = own.T @ x - own.sum(axis=0)[:, None] * centers
    np.testing.assert_allclose(found.sizes[:, None] * found.shifts, moments, atol=1e-10)


@pytest.mark.parametrize("merge", [merging.merge, merging.merge_neighbors])
def test_merging_is_wards_method(merge):
    x, _ = blobs(10 * np.random.default_rng(1).normal(size=(10, 3)), rows=20, spread=1)
    labels = fcluster(ward(x), 10, "maxclust")
    expected = [x[labels == label].mean(axis=0) for label in np.unique(labels)]
    merged = jax.jit(merge, static_argnums=2)(x, np.ones(20), 10)
    np.testing.assert_allclose(squares(merged, expected).min(axis=1), 0, atol=1e-20)


def test_cells_keep_the_inertia_up_to_a_constant():
    cells = jax.jit(sketch.kd_cells, static_argnums=1)(CLOUD, 12)
    np.testing.assert_allclose(cells.weights @ cells.x, CLOUD.weights @ CLOUD.x)
    within = inertia([[0, 0]], *CLOUD[:2]) - inertia([[0, 0]], *cells[:2])
    assert 0 < within < 0.01 * inertia(CENTERS, *CLOUD[:2])
    assert inertia(CENTERS, *cells[:2]) + within == pytest.approx(
        inertia(CENTERS, *CLOUD[:2]), rel=1e-3
    )


def test_a_sample_keeps_the_inertia_on_average():
    draw = jax.jit(sketch.importance_sample, static_argnums=2)
    cloud = ScaledPoints(data=CLOUD, scaler=Scaler.identity(CLOUD.x))
    samples = [draw(jax.random.key(seed), cloud, 1000).data for seed in range(40)]
    mean = np.mean([inertia(CENTERS, *sample[:2]) for sample in samples])
    assert mean == pytest.approx(inertia(CENTERS, *CLOUD[:2]), rel=0.02)
    assert not np.isin(samples[0].x, CLOUD.x[CLOUD.weights == 0]).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exponents_are_numpys(dtype):
    info = np.finfo(dtype)
    values = np.array([info.tiny, 0.3, 0.5, 1, 1.999, 2, 1e30, info.max / 4], dtype)
    found = exponents.of(values)
    np.testing.assert_array_equal(found, np.frexp(values)[1])
    np.testing.assert_array_equal(exponents.power(found, dtype), np.ldexp(dtype(1), found))
