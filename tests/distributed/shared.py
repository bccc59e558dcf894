"""Rows that no number of devices divides, and the fits on one device that others must equal."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

import jbrnn
from jbrnn import xcm
from tests.cases import sample

KEY = jax.random.key(0)
X, Y = sample(rows=49)  # In 8 shards of 7 rows, the last is all padding.
SETTINGS = {"neurons": 3, "options": jbrnn.Options(epochs=12)}
GRADES = np.array(["low", "mid", "high"])[np.digitize(Y, [0, 0.7])]
BRIEF = xcm.Options(starts=2, stages=1, rounds=2, iterations=12)
LLOYD = xcm.Options(starts=2, stages=0, relocation=False, iterations=12)
ROWS, WHOLE = PartitionSpec("rows"), PartitionSpec()

CURVE = jbrnn.Network(
    init=lambda key, x: {"a": jax.random.normal(key, (x.shape[1], 2), x.dtype), "b": jnp.ones(2)},
    apply=lambda params, x: jnp.sin(x @ params["a"]) @ params["b"],
)


def devices(count):
    """A machine with one GPU runs the same programs on that."""
    return jax.devices()[:count]


def padded(*arrays):
    """56 rows, with NaN in those of weight 0, and then the weights."""
    filled = [np.concatenate([a, np.full((7, *a.shape[1:]), np.nan)]) for a in arrays]
    return *filled, np.repeat([1.0, 0.0], [49, 7])


def on_shards(how, function, *arrays, count=8):
    """Each shard's result. Under shard_map, JAX proves that there is only one."""
    if how == "shard_map":
        mesh = Mesh(devices(count), "rows")
        return [
            jax.jit(jax.shard_map(function, mesh=mesh, in_specs=ROWS, out_specs=WHOLE))(*arrays)
        ]
    count = len(devices(count)) if how == "pmap" else count
    mapped = getattr(jax, how)(function, axis_name="rows")
    shards = [a.reshape(count, -1, *a.shape[1:]) for a in arrays]
    actual = jax.device_get((mapped if how == "pmap" else jax.jit(mapped))(*shards))
    return [jax.tree.map(lambda a, i=i: a[i], actual) for i in range(count)]


@functools.cache
def alone():
    return jbrnn.fit(KEY, X, Y, **SETTINGS)


@functools.cache
def clusters_alone():
    return xcm.fit(KEY, X, 4, options=BRIEF)


def assert_same(actual, expected, tolerance=1e-7):
    """Every array of two results, and everything else about them."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert a.dtype == b.dtype, path
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=str(path))
