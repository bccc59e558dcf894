import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbrnn.core import rows, scaling
from jbrnn.runtime import device


@pytest.mark.parametrize("chunk", [1, 4, 10, 22, 23, 100])
def test_chunks_count_every_row_once(chunk):
    x, y, weights = np.random.default_rng(0).uniform(size=(3, 23))
    data = rows.Rows(jnp.asarray(x[:, None]), jnp.asarray(y), jnp.asarray(weights))
    total = rows.total(lambda part: (part.weights * part.y) @ part.x, data, chunk=chunk)
    np.testing.assert_allclose(total, [np.sum(weights * x * y)])
    np.testing.assert_allclose(rows.each(lambda a: 2 * a[:, 0], data.x, chunk=chunk), 2 * x)


@pytest.mark.parametrize("chunk", [7, 1000])
def test_scalings_are_those_of_the_repeated_rows(monkeypatch, chunk):
    monkeypatch.setattr(device, "chunk_rows", lambda size: chunk)
    generator = np.random.default_rng(1)
    x, counts = generator.normal(5, 3, (30, 2)), generator.integers(0, 4, 30)
    repeated = np.repeat(x, counts, axis=0)
    x[counts == 0] = np.nan
    arguments = jnp.asarray(x), jnp.asarray(counts, float)
    np.testing.assert_allclose(scaling.standard(*arguments), [repeated.mean(0), repeated.std(0)])
    boxed = scaling.unit_range(*arguments).apply(jnp.asarray(repeated))
    np.testing.assert_allclose([boxed.min(0), boxed.max(0)], [[-1, -1], [1, 1]])


@pytest.mark.parametrize(("unit", "offset"), [(1e30, 0), (1e-30, 0), (1, 1e4)])
def test_float32_moments_survive_extreme_units(unit, offset):
    x = (np.random.default_rng(2).normal(size=(1000, 1)) * unit + offset).astype(np.float32)
    found = scaling.standard(jnp.asarray(x), jnp.ones(1000, jnp.float32))
    np.testing.assert_allclose(found.scale, x.astype(float).std(), rtol=1e-4)


def test_a_column_that_differs_by_rounding_is_constant():
    x = jnp.array([[0.3], [0.1 + 0.2], [0.3]])
    found = scaling.standard(x, jnp.ones(3))
    assert found.scale == 0
    assert not found.apply(x + 5).any()


@pytest.mark.parametrize("count", [100, 300])
def test_a_gpus_lanes_add_up_every_row_under_its_label(monkeypatch, count):
    monkeypatch.setattr(device, "on_cpu", lambda: False)
    generator, expected = np.random.default_rng(3), np.zeros((count, 4))
    values, labels = generator.normal(size=(1001, 4)), generator.integers(count, size=1001)
    np.add.at(expected, labels, values)
    found = jax.jit(lambda *a: rows.by_label(*a, count))(values, labels)
    np.testing.assert_allclose(found, expected, atol=1e-12)
