"""No few rows may take the draws of a sample from all the others."""

import jax
import numpy as np

from jbrnn import xcm

ROWS = 40_000
QUICK = xcm.Options.quick()


def blobs(count):
    """Returns far-apart groups of unit variance in 8 dimensions, and each row's group."""
    generator = np.random.default_rng(0)
    labels = generator.integers(count, size=ROWS)
    middles = generator.normal(0, 10, (count, 8))
    return middles[labels] + generator.normal(size=(ROWS, 8)), labels


def inertia_of(x, labels, weights):
    total = 0
    for label in np.unique(labels):
        rows, masses = x[labels == label], weights[labels == label]
        total += masses @ np.sum((rows - np.average(rows, 0, masses)) ** 2, axis=1)
    return total


def median_inertia(x, weights):
    keys = map(jax.random.key, range(3))
    x, weights = x.astype("f4"), weights.astype("f4")
    return np.median([xcm.fit(key, x, 20, weights=weights, options=QUICK).inertia for key in keys])


def test_a_wild_row_does_not_hide_small_far_clusters():
    x, labels = blobs(10)
    labels[:27] = 10 + np.arange(27) // 3
    x[:27] = np.random.default_rng(1).normal(0, 100, (9, 8)).repeat(3, axis=0)
    x[100], labels[100] = 1e6, 19
    weights = np.ones(ROWS)
    assert median_inertia(x, weights) < 1.01 * inertia_of(x, labels, weights)


def test_a_few_vast_weights_do_not_hide_the_other_rows():
    x, labels = blobs(20)
    weights = np.ones(ROWS)
    weights[np.unique(labels, return_index=True)[1][:5]] = 1e9
    assert median_inertia(x, weights) < 1.01 * inertia_of(x, labels, weights)
