"""With `axis_name`, every shard gets what one device makes of all rows."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jbrnn
from experiments.scale.model import exchanges
from jbrnn import xcm
from jbrnn.core import axes, rows
from tests.cases import LINEAR
from tests.distributed.shared import (
    KEY,
    ROWS,
    SETTINGS,
    WHOLE,
    X,
    Y,
    alone,
    assert_same,
    devices,
    on_shards,
    padded,
)

MAPS = ["shard_map", "pmap", "vmap"]


@pytest.mark.parametrize(("how", "count"), [("shard_map", 8), ("pmap", 4), ("vmap", 56)])
def test_every_shard_has_the_model_of_all_rows_from_the_first_key(how, count):
    def fit(x, y, weights):
        key = jax.random.key(jax.lax.axis_index("rows"))
        return jbrnn.fit(key, x, y, weights=weights, axis_name="rows", **SETTINGS)

    for model in on_shards(how, fit, *padded(X, Y), count=count):
        assert_same(model, alone())


def test_a_fault_in_one_shard_is_every_shards_status():
    fit = functools.partial(jbrnn.brnn.init, KEY, axis_name="rows", **SETTINGS)
    y = np.where(np.arange(49) == 30, np.nan, Y)
    statuses = on_shards("vmap", lambda x, y: fit(x, y).status, X, y, count=7)
    assert statuses == [jbrnn.Status.NONFINITE_INPUT] * 7


@pytest.mark.parametrize("how", MAPS)
def test_the_objectives_and_their_derivatives_are_those_of_all_rows(how):
    def derivatives(x, y, weights, axis_name="rows"):
        shared = {"weights": weights, "axis_name": axis_name}

        def network(params):
            return jbrnn.brnn.objective(params, x, y, alpha=0.3, beta=2, **shared)

        def clusters(centers):
            return xcm.objective(centers, x, tau=0.1, **shared)

        bend = jax.grad(lambda centers: jnp.sum(jax.grad(clusters)(centers) ** 2))
        return jax.value_and_grad(network)(params), jax.value_and_grad(clusters)(X[:3]), bend(X[:3])

    params = jax.device_get(alone().params)
    expected = jax.jit(functools.partial(derivatives, axis_name=None))(X, Y, np.ones(49))
    for actual in on_shards(how, derivatives, *padded(X, Y), count=4):
        assert_same(actual, expected, 1e-10)


def test_a_split_fit_has_the_derivative_of_a_ridge_regression():
    """With alpha and beta held, the weights are linear in y, apart from its scaling."""

    def weight(x, y, axis_name=None):
        options = jbrnn.Options(epochs=12, hold=True)
        return jbrnn.fit(KEY, x, y, network=LINEAR, options=options, axis_name=axis_name).params[0]

    def by_formula(x, y):
        x, y = ((a - a.mean(axis=0, keepdims=True)) / a.std(axis=0, keepdims=True) for a in (x, y))
        return jnp.linalg.solve(x.T @ x + 0.5 * jnp.eye(3), x.T @ y)[0]

    inside = jax.grad(functools.partial(weight, axis_name="rows"), 1)
    mapped = jax.shard_map(inside, mesh=Mesh(devices(4), "rows"), in_specs=ROWS, out_specs=ROWS)
    actual, expected = (jax.jit(f)(X[:48], Y[:48]) for f in (mapped, jax.grad(by_formula, 1)))
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_a_clustering_without_sketches_is_global():
    options = xcm.Options(starts=2, stages=1, rounds=2, sketch=False)

    def fit(x, weights):
        return xcm.fit(KEY, x, 4, weights=weights, options=options, axis_name="rows")

    expected, shards = xcm.fit(KEY, X, 4, options=options), on_shards("vmap", fit, *padded(X))
    np.testing.assert_array_equal(np.ravel([each.labels for each in shards])[:49], expected.labels)
    for each in shards:
        assert_same((each.centers, each.history), (expected.centers, expected.history))


def test_a_tall_fit_exchanges_nothing_as_long_as_its_rows():
    mesh = Mesh(jax.devices("cpu"), "rows")
    fit = functools.partial(jbrnn.fit, axis_name="rows", **SETTINGS)
    mapped = jax.shard_map(fit, mesh=mesh, in_specs=(WHOLE, ROWS, ROWS), out_specs=WHOLE)
    x, y = (jax.ShapeDtypeStruct(shape, float) for shape in ((80_000, 3), (80_000,)))
    with jax.default_device(mesh.devices[0]):
        text = jax.jit(mapped).lower(jax.random.key(0), x, y).compile().as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", text)
    results = re.findall(r"= (.*) all-reduce\(", text)
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]+)\]", result)]
    *others, sample = sorted({np.prod([*map(int, shape.split(","))]) for shape in shapes})
    assert sample == 256 * 5  # The rows whose residuals are compared, once at the end.
    assert 16 < max(others) < 2 * 17**2


def test_an_epoch_exchanges_its_sums_once_and_a_trial_its_loss_and_error():
    trace = functools.partial(jax.make_jaxpr, axis_env=[("rows", 8)])
    begin = functools.partial(jbrnn.brnn.init, KEY, axis_name="rows", **SETTINGS)
    state = trace(begin, return_shape=True)(X, Y)[1]
    m = 3 * (3 + 2) + 1
    # On a GPU the trial stands twice in the program: the first is before the loop over them.
    trials = [8 * 2] * (1 if jax.default_backend() == "cpu" else 2)
    assert exchanges(trace(jbrnn.brnn.step)(state).jaxpr) == [8 * ((m + 1) ** 2 + 2), *trials]


def test_drawing_and_gathering_rows_across_shards():
    generator = np.random.default_rng(0)
    mass, levels = generator.integers(3, size=49) * 1.0, generator.random(200)
    mass[7:14] = 0

    def work(x, mass):
        axis = axes.named("rows", len(x))
        whole = rows.gather(rows.Rows(x, mass, mass, axis))
        return rows.at_quantiles(x, mass, levels, axis), rows.at_largest(x, mass, axis), whole.x

    drawn, largest, gathered = on_shards("vmap", work, X, mass, count=7)[3]
    repeated = np.repeat(X, mass.astype(int), axis=0)
    np.testing.assert_array_equal(drawn, repeated[(levels * len(repeated)).astype(int)])
    np.testing.assert_array_equal(largest, X[mass.argmax()])
    np.testing.assert_array_equal(gathered[: np.count_nonzero(mass)], X[mass > 0])
    assert not gathered[np.count_nonzero(mass) :].any()


def test_an_axis_must_exist_and_folds_take_none():
    with pytest.raises(ValueError, match="no pmap, shard_map or vmap"):
        jbrnn.fit(KEY, X, Y, axis_name="rows")
    with pytest.raises(ValueError, match="no pmap, shard_map or vmap"):
        xcm.fit(KEY, X, 2, axis_name="rows")
    folds = functools.partial(jbrnn.cross_validate, KEY, folds=2, axis_name="rows")
    with pytest.raises(ValueError, match=r"distributed\.cross_validate"):
        on_shards("vmap", folds, X, Y, count=7)
