"""A fit composes with JAX's transforms, stays on the device, and compiles once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jbrnn
from tests.cases import LINEAR, NEW, X, Y, compilations, error, fit, python, sample


def test_jit_gives_the_same_fit():
    inside = jax.jit(lambda x, y, options: fit(x, y, options=options))(X, Y, jbrnn.Options())
    np.testing.assert_allclose(jbrnn.predict(inside, NEW), jbrnn.predict(fit(), NEW), atol=1e-5)


def test_vmap_gives_each_members_own_fit_and_status():
    ys = np.stack([Y, -2 * Y[::-1], np.full(100, np.nan)])
    models = jax.vmap(lambda y: fit(y=y))(ys)
    predictions = jax.vmap(lambda model: jbrnn.predictive(model, NEW))(models)
    for member in (0, 1):
        alone = fit(y=ys[member])
        assert (models.epochs[member], models.status[member]) == (alone.epochs, alone.status)
        np.testing.assert_allclose(predictions.mean[member], jbrnn.predict(alone, NEW), atol=1e-4)
    assert models.status[2] == jbrnn.Status.NONFINITE_INPUT
    with pytest.raises(ValueError, match=r"batch of models.*jax\.vmap"):
        jbrnn.predict(models, NEW)


def test_vmap_over_large_factorizations_does_not_hang():
    """Batched LAPACK calls of this size deadlock JAX 0.10 on a CPU, so it gets its own process."""
    result = python("""
import jax, jbrnn
from tests.cases import sample
x, y = sample(rows=160, inputs=40)
def both(key):
    options = jbrnn.Options(epochs=10)
    fits = (jbrnn.fit(key, x, y, solver=s, options=options) for s in ("primal", "dual"))
    return [model.epochs for model in fits]
print(sum(jax.jit(jax.vmap(both))(jax.random.split(jax.random.key(0), 16))).sum())
""")
    assert result.stdout.strip() == "320", result.stderr


@pytest.mark.parametrize("settings", [{}, {"neurons": None, "network": LINEAR}])
def test_devices_fit_their_own_targets_under_shard_map(settings):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "traits")
    x, ys = X.astype("float32"), np.stack([Y, X[:, 2] + Y]).astype("float32")[: mesh.size]
    short = jbrnn.Options(epochs=4)

    def evidence(y):
        return fit(x, y, options=short, **settings).log_evidence

    spec = PartitionSpec("traits")
    each = jax.shard_map(lambda y: evidence(y[0])[None], mesh=mesh, in_specs=spec, out_specs=spec)
    np.testing.assert_allclose(jax.jit(each)(ys), [evidence(y) for y in ys], rtol=1e-3)


def test_pmap_runs_a_fit_on_each_device():
    keys = jax.random.split(jax.random.key(0), min(2, jax.local_device_count()))
    models = jax.device_get(jax.pmap(lambda key: jbrnn.fit(key, X, Y, neurons=4))(keys))
    expected = [jbrnn.fit(key, X, Y, neurons=4).log_evidence for key in keys]
    np.testing.assert_allclose(models.log_evidence, expected, atol=1e-3)


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_nothing_is_transferred_unasked(place):
    key, (x, y, weights) = jax.random.key(0), map(place, (X, Y, np.ones(100)))
    with jax.transfer_guard("disallow"):
        model = jbrnn.fit(key, x, y, neurons=4, weights=weights)
        p = jbrnn.predictive(model, x)
        jbrnn.predict(model, x), p.interval(0.9), p.log_prob(y), jbrnn.summary(model)
        jbrnn.brnn.objective(model.params, x, y, alpha=1.0, beta=1.0)
        jbrnn.brnn.step(jbrnn.brnn.init(key, x, y, neurons=4))
        jbrnn.compat.coef(jbrnn.compat.brnn(key, x, y))
    assert error(model) < 0.12


def test_a_fit_is_one_loop_with_no_callback():
    (call,) = (e for e in jax.make_jaxpr(fit)(X, Y).eqns if e.params.get("name") == "fit")
    steps = [e.primitive.name for e in call.params["jaxpr"].eqns]
    assert steps.count("while") == 1
    assert "callback" not in str(call)


@pytest.mark.usefixtures("programs_stay")
def test_other_values_do_not_compile_again():
    def work(seed, options, mu):
        x, y = sample(seed, rows=37)
        model = jbrnn.fit(keys[seed], x, y, options=options)
        jbrnn.predictive(model, x).interval(0.5 + seed / 10)
        jbrnn.compat.brnn(keys[seed], x, y, mu=mu, change=mu / 10)

    keys = list(jax.random.split(jax.random.key(0)))
    with compilations() as first:
        work(0, jbrnn.Options(), 0.005)
    with compilations() as second:
        work(1, jbrnn.Options(tolerance=0, patience=5, warmup=2, occam=0.5, hold=True), 1)
    assert len(first) >= 3
    assert not second


def test_without_x64_everything_is_float32():
    with jax.enable_x64(False):
        model = fit()
        assert jbrnn.predictive(model, NEW).std.dtype == model.beta.dtype == np.float32
        assert error(model) < 0.12
        assert not jax.config.jax_enable_x64
