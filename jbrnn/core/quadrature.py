"""Fixed points that stand for a normal distribution."""

import statistics

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array


def about(mean: Array, factors: Array, count: int) -> tuple[Array, Array]:
    """Returns about `count` nodes, (i, n, q), and their weights, (i,).

    Args:
        mean, factors: Each row's mean, (n, q), and a factor L of its covariance L L', (n, q, q).
    """
    chex.assert_shape(factors, (*mean.shape, mean.shape[1]))
    points, weights = (jnp.asarray(a, mean.dtype) for a in standard(mean.shape[1], count))
    return mean[None] + jnp.einsum("nab,ib->ina", factors, points), weights


def equally_likely(count: int) -> np.ndarray:
    """Returns quantiles of a standard normal, stretched to have its variance."""
    levels = _quantiles(count)
    return levels / levels.std()


def standard(q: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns about `count` nodes and their weights, for a standard normal in q dimensions.

    One dimension takes an even grid, and never needs over 129. More take a Latin hypercube in
    mirrored pairs, corrected to have the exact covariance, for which it needs 4 q points.
    """
    if q == 1:
        grid = np.linspace(-6.4, 6.4, min(count, 128) + 1)
        densities = np.exp(-(grid**2) / 2)
        return grid[:, None], densities / densities.sum()
    pairs = max(count // 2, 2 * q)
    points = np.random.default_rng(0).permuted(np.tile(_quantiles(pairs), (q, 1)), axis=1)
    points = np.linalg.solve(np.linalg.cholesky(points @ points.T / pairs), points).T
    return np.vstack([points, -points]), np.full(2 * pairs, 0.5 / pairs)


def _quantiles(count: int) -> np.ndarray:
    return np.array([statistics.NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)])
