"""A clustering under JAX's transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jbrnn import xcm
from tests.cases import python
from tests.clouds import ONES, TRUTH, UNIFORM, X, cluster, same_partition

KEY = jax.random.key(0)


def test_nothing_moves_implicitly_between_host_and_device():
    wide = np.tile(X, 3)  # The host then reads whether the clusters need exact distances.
    with jax.transfer_guard("disallow"):
        of_wide = xcm.fit(KEY, wide, 4, options=xcm.Options.quick())
        clusters = xcm.fit(KEY, X, 4, weights=ONES)
        labels = xcm.predict(clusters, X)
        value = xcm.objective(clusters.centers, X, tau=1e-9)
    assert same_partition(labels, TRUTH)
    assert same_partition(of_wide.labels, TRUTH)
    np.testing.assert_allclose(value, clusters.inertia)


def test_jit_and_vmap_over_keys_data_and_settings():
    def fit(key, x, patience):
        clusters = xcm.fit(key, x, 4, options=xcm.Options(patience=patience))
        return clusters, xcm.predict(clusters, x)

    tables, patience = np.stack([X, UNIFORM]), jnp.array([3, 20])
    batch, labels = jax.jit(jax.vmap(fit))(jax.random.split(KEY), tables, patience)
    np.testing.assert_allclose(batch.inertia, [cluster(x).inertia for x in tables])
    np.testing.assert_array_equal(labels, batch.labels)
    assert batch.rounds[0] == 3 < batch.rounds[1]
    with pytest.raises(ValueError, match=r"batch.*jax\.vmap"):
        xcm.predict(batch, X)


def test_shard_map_runs_one_fit_on_each_device():
    devices = jax.devices()[:2]
    x = np.resize(X, (300, 2)).astype(np.float32)  # Enough rows for a sketch.

    def fit(keys):
        clusters = xcm.fit(keys[0], x, 4)
        gradient = jax.grad(xcm.objective)(clusters.centers, x, tau=1e-4)
        return clusters.labels[None], gradient[None]

    mesh, spec = jax.sharding.Mesh(devices, ("keys",)), PartitionSpec("keys")
    mapped = jax.jit(jax.shard_map(fit, mesh=mesh, in_specs=spec, out_specs=spec))
    labels, gradients = mapped(jax.random.split(KEY, len(devices)))
    assert all(same_partition(each, np.resize(TRUTH, 300)) for each in np.asarray(labels))
    np.testing.assert_allclose(gradients, 0, atol=0.05)


def test_a_sweep_of_settings_compiles_once():
    cluster()
    with jax.no_tracing():
        options = xcm.Options(smoothing=2, tau_factor=0.3, iterations=50, rounds=2, patience=5)
        assert cluster(options=options).rounds == 2


@pytest.mark.usefixtures("programs_stay")
def test_a_first_call_compiles_each_part_once_and_ends_where_one_program_does(caplog):
    """The parts are compiled ahead of their calls, and JAX must find them again."""
    x = jax.device_put(UNIFORM[:50], jax.devices()[-1])
    options = xcm.Options(starts=1, stages=0, rounds=3)
    jax.config.update("jax_log_compiles", True)  # The context would not reach other threads.
    try:
        parts = xcm.fit(KEY, x, 3, options=options)
    finally:
        jax.config.update("jax_log_compiles", False)
    for part in ("_set_up", "start", "_relocate", "_descend", "finish"):
        assert caplog.text.count(f"Finished XLA compilation of jit({part})") == 1
    whole = jax.jit(lambda x: xcm.fit(KEY, x, 3, options=options))(x)
    np.testing.assert_allclose(parts.centers, whole.centers, rtol=1e-12)
    assert parts.centers.devices() == x.devices()


def test_the_same_key_gives_the_same_result():
    jax.tree.map(np.testing.assert_array_equal, cluster(UNIFORM), cluster(UNIFORM))


def test_memory_does_not_grow_as_rows_times_clusters():
    n, k = 2_000_000, 500
    fit = jax.jit(lambda key, x: xcm.fit(key, x, k, options=xcm.Options(starts=2)))
    compiled = fit.lower(KEY, jax.ShapeDtypeStruct((n, 5), np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * n * k / 4


def test_without_x64_a_lost_offset_is_an_error_and_the_rest_works():
    result = python("""
import jax, numpy as np, pytest
from jbrnn import xcm
from tests.clouds import PLAIN, TRUTH, X, cluster, same_partition
clusters = cluster(X + 1e5, options=PLAIN)
assert clusters.centers.dtype == np.float32 and same_partition(clusters.labels, TRUTH)
with pytest.raises(ValueError, match="x64"):
    cluster(X + 1e9)
""")
    assert result.returncode == 0, result.stderr
