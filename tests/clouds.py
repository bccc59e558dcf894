"""Points that the clustering tests share, and k-means's sums in plain NumPy."""

import jax
import numpy as np

from jbrnn import xcm

PLAIN = xcm.Options.plain()


def blobs(middles, rows, spread, seed=0):
    """Normal clouds of `rows` rows in all, and each row's cloud."""
    which = np.arange(rows) % len(middles)
    noise = np.random.default_rng(seed).standard_normal((rows, np.shape(middles)[1]))
    return np.asarray(middles, float)[which] + spread * noise, which


X, TRUTH = blobs([[0, 0], [10, 1], [3, 12], [14, 11]], rows=120, spread=1)
UNIFORM = np.random.default_rng(1).uniform(size=X.shape)
ONES = np.ones(len(X))


def cluster(x=X, k=4, seed=0, **settings):
    """Always passes weights, so that tests with and without them share one compilation."""
    return xcm.fit(jax.random.key(seed), x, k, **{"weights": np.ones(len(x))} | settings)


def squares(centers, x):
    x = np.asarray(x, float).reshape(len(x), -1)
    return ((x[:, None] - np.asarray(centers, float)[None]) ** 2).sum(axis=2)


def inertia(centers, x, weights=1):
    return np.sum(weights * squares(centers, x).min(axis=1))


def same_partition(a, b):
    pairs = set(zip(np.asarray(a).tolist(), np.asarray(b).tolist(), strict=True))
    return len(pairs) == len(np.unique(a)) == len(np.unique(b))


def assert_consistent(clusters, x, weights=1):
    """The labels are `predict`'s and the nearest, and the sums follow from them."""
    close = {"rtol": 100 * np.finfo(clusters.centers.dtype).eps}
    labels, distances = np.asarray(clusters.labels), squares(clusters.centers, x)
    own, weights = distances[np.arange(len(x)), labels], weights * np.ones(len(x))
    np.testing.assert_array_equal(labels, xcm.predict(clusters, x))
    np.testing.assert_allclose(own, distances.min(axis=1), **close)
    np.testing.assert_allclose(clusters.inertia, weights @ own, **close)
    sizes = np.bincount(labels, weights, len(clusters.centers))
    np.testing.assert_allclose(clusters.sizes, sizes, **close)
