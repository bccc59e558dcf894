"""Fixed points that stand for a normal distribution."""

import statistics

import jax.numpy as jnp
import numpy as np
from jax import Array


def about(mean: Array, root: Array, count: int) -> tuple[Array, Array]:
    """Points (i, n, q) and their shares (i,), for each row's mean and covariance root root'."""
    points, shares = (jnp.asarray(a, mean.dtype) for a in standard(mean.shape[1], count))
    return mean[None] + jnp.einsum("nab,ib->ina", root, points), shares


def equally_likely(count: int) -> np.ndarray:
    """Quantiles of a standard normal, stretched to have its variance."""
    levels = _quantiles(count)
    return levels / levels.std()


def standard(q: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """About `count` points and their shares, for a standard normal in q dimensions.

    One dimension takes an even grid, and never needs over 129. More take a Latin hypercube in
    mirrored pairs, corrected to have the exact covariance, for which it needs 4 q points.
    """
    if q == 1:
        grid = np.linspace(-6.4, 6.4, min(count, 128) + 1)
        return grid[:, None], np.exp(-(grid**2) / 2) / np.exp(-(grid**2) / 2).sum()
    half = max(count // 2, 2 * q)
    points = np.random.default_rng(0).permuted(np.tile(_quantiles(half), (q, 1)), axis=1)
    points = np.linalg.solve(np.linalg.cholesky(points @ points.T / half), points).T
    return np.vstack([points, -points]), np.full(2 * half, 0.5 / half)


def _quantiles(count: int) -> np.ndarray:
    return np.array([statistics.NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)])
