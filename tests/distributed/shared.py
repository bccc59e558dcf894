"""Rows that no number of devices divides, and the fits on one device that others must equal."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jbrnn
from jbrnn import xcm
from tests.cases import sample

KEY = jax.random.key(0)
X, Y = sample(rows=49)  # In 8 shards of 7 rows, the last is all padding.
SETTINGS = {"neurons": 3, "options": jbrnn.Options(epochs=12)}
GRADES = np.array(["low", "mid", "high"])[np.digitize(Y, [0, 0.7])]
BRIEF = xcm.Options(starts=2, stages=1, rounds=2, iterations=12)
LLOYD = xcm.Options(starts=2, stages=0, relocation=False, iterations=12)

CURVE = jbrnn.Network(
    init=lambda key, x: {"a": jax.random.normal(key, (x.shape[1], 2), x.dtype), "b": jnp.ones(2)},
    apply=lambda params, x: jnp.sin(x @ params["a"]) @ params["b"],
)


def devices(count):
    """A machine with one GPU runs the same programs on that."""
    return jax.devices()[:count]


@functools.cache
def alone():
    return jbrnn.fit(KEY, X, Y, **SETTINGS)


@functools.cache
def clusters_alone():
    return xcm.fit(KEY, X, 4, options=BRIEF)


def assert_same(found, expected, tolerance=1e-7):
    """Every array of two results, and everything else about them."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        assert a.dtype == b.dtype, path
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=str(path))
