import gc

import jax
import jaxlib
import numpy as np
import pytest

from jbrnn.runtime import compiling, device, tuning
from jbrnn.runtime.tuning import Option
from tests.cases import compilations

ONE = np.ones(())


def doubling(**limits):
    option = Option(device.platform(), "no_such_option", 1, **limits)
    return compiling.Program(lambda x: 2 * x, (option,))


def test_an_option_that_xla_lacks_is_dropped_with_one_warning(monkeypatch):
    monkeypatch.setattr(tuning, "_unknown", set())
    assert doubling(until=jax.__version_info__[:2])(ONE) == doubling(since=(99,))(ONE) == 2
    assert jax.jit(lambda: doubling()(ONE))() == jax.grad(doubling())(ONE) == 2
    with pytest.warns(UserWarning, match="lacks the compiler option no_such_option"):
        assert doubling()(ONE) == 2
    assert doubling()(ONE) == 2


@pytest.mark.parametrize("name", ["NETWORKS", "CLUSTERS", "BRIEF", "ONCE"])
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_this_xla_knows_every_option(name, platform, optimized):
    """Any backend refuses an unknown name, so a CPU vouches for a GPU's options too."""
    chosen = tuning.options(getattr(tuning, name), platform)
    assert jax.jit(lambda x: 2 * x, compiler_options=chosen)(ONE) == 2


def test_a_large_sum_that_is_fused_with_the_next_step_is_right():
    """These are the shapes of expectation propagation on 1,000 rows."""

    def joint(y, log_probs, log_weights):
        return (y[None] * -log_probs).sum(axis=2) + log_weights[:, None]

    rng = np.random.default_rng(0)
    arrays = [rng.random(shape, np.float32) for shape in [(1000, 2), (129, 1000, 2), 129]]
    np.testing.assert_allclose(compiling.Program(joint)(*arrays), joint(*arrays), atol=1e-5)


def test_the_compiler_that_gets_such_sums_wrong_is_refused_on_a_cpu(monkeypatch):
    monkeypatch.setattr(jaxlib, "__version__", "0.10.2")
    monkeypatch.setattr(device, "platform", lambda: "cpu")
    with pytest.raises(ValueError, match=r"JAX 0\.10\.2 .* pip install"):
        compiling.Program(lambda x: 2 * x)(ONE)


@pytest.mark.skipif(not compiling._MOST_MAPS.exists(), reason="Only Linux limits memory maps.")
def test_programs_are_released_before_the_memory_maps_run_out(monkeypatch, tmp_path):
    cleared, limit = [], tmp_path / "max_map_count"
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    monkeypatch.setattr(compiling, "_MOST_MAPS", limit)
    monkeypatch.setattr(compiling, "_loaded", {"a call": None})
    double = compiling.program()(lambda x: 2 * x)
    limit.write_text("1000000000")
    compiling._are_maps_scarce.cache_clear()
    double(np.ones(2))
    limit.write_text(str(compiling._MAPS.read_text().count("\n")))
    compiling._are_maps_scarce.cache_clear()
    with compilations() as seen:
        double(np.ones(2))
    assert not seen + cleared
    assert double(np.ones(3)).tolist() == [2, 2, 2]
    assert cleared
    assert not compiling._loaded


def test_a_key_is_jaxs_own():
    for seed in (0, 7, 2**32 - 1):
        assert compiling.key(seed) == jax.random.key(seed)


def test_a_setting_is_sent_once_and_keeps_its_sign_and_dtype(monkeypatch):
    inverse, x = compiling.Program(lambda x, a: x / a, tuning.ONCE), jax.device_put(ONE)
    assert [inverse(x, np.float64(a)) for a in (0.0, -0.0, 4)] == [np.inf, -np.inf, 0.25]
    with jax.enable_x64(False):
        assert inverse(np.float32(1), np.float64(4)).dtype == np.float32
    sent, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda a: sent.append(type(a)) or put(a))
    assert [inverse(x, np.float64(a)) for a in (4, 1.6, 1.6, 4)] == [0.25, 0.625, 0.625, 0.25]
    assert sent.count(np.ndarray) == 1


def test_a_program_outlives_the_deletion_of_its_settings():
    """Some people free a GPU by deleting all of `jax.live_arrays()`."""
    before, double = jax.live_arrays(), compiling.Program(lambda a: 2 * a, tuning.ONCE)
    assert double(np.float64(1.234)) == 2.468
    new = [a for a in jax.live_arrays() if not any(a is old for old in before)]
    assert new
    for each in new:
        each.delete()
    assert double(np.float64(1.234)) == 2.468


def test_a_call_under_jit_is_traced_whatever_it_holds():
    for held in ((), ONE, jax.random.key(0), jax.device_put(ONE)):
        assert not compiling.traced(held)
        assert jax.jit(lambda held=held: compiling.traced(held))()


def test_settings_reach_several_devices_under_the_transfer_guard():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")
    x = jax.device_put(np.arange(4.0), jax.NamedSharding(mesh, jax.P("rows")))
    times = device.of_data(compiling.Program(lambda x, a: a * x, tuning.ONCE))
    with jax.transfer_guard("disallow"):
        found = times(x, np.float64(3))
    assert found.tolist() == [0, 3, 6, 9]


def test_a_static_argument_may_be_a_numpy_scalar():
    """As a grid search over an array of names gives."""
    program = compiling.Program(
        lambda x, name, n: x * len(name) * int(n), tuning.ONCE, ["name", "n"]
    )
    assert program(ONE, np.str_("cosine"), n=np.int64(2)) == 12


@pytest.mark.parametrize("position", [None, 1])
@pytest.mark.usefixtures("programs_stay")
def test_programs_that_were_prepared_are_not_compiled_again(position):
    """The second one is prepared from the shapes of the first one's results, on any device."""
    holder = None if position is None else jax.devices("cpu")[position]
    x = jax.device_put(np.arange(3.0), holder)
    first = compiling.Program(lambda x: (2 * x, 1.0), tuning.ONCE)
    second = compiling.Program(lambda x, a, b: x + a + b, tuning.ONCE)
    with compilations() as seen, jax.default_device(holder):
        second.prepare(*first.prepare(x), np.float64(3))
        assert second(*first(x), np.float64(3)).tolist() == [4, 6, 8]
        assert first.prepare(x) is None
    assert len(seen) == 2


def test_garbage_is_collected_again_after_a_trace_that_fails():
    def failing(x):
        assert not gc.isenabled()
        raise ValueError("No.")

    with pytest.raises(ValueError, match="No"):
        compiling.Program(failing).prepare(ONE)
    assert gc.isenabled()
