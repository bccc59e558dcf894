"""From normal equations to filters, each shrunk towards the filter of all blocks.

With a class's A = X'X and B = X'Y, the global filter G and an average block's A0, its filters are

    W = G + (A + s A0)^-1 (B - A G)

as if it had s more blocks, of average content, that G fits exactly. This is ridge regression
towards G, and its regularization strength s is chosen by two-fold cross-validation.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn import linalg
from jbrnn.core import status
from jbrnn.core.status import Status
from jbrnn.runtime import device
from jbrnn.upscale import blocks, equations
from jbrnn.upscale.equations import Equations
from jbrnn.upscale.filters import Filters

_CANDIDATES = 4.0 ** np.arange(8, -1, -1)  # From the largest, which a tie goes to.
_RIDGE = 1e-5  # Keeps drawings, whose blocks span few directions, solvable in float32.


class _GlobalFilter(NamedTuple):
    weights: Array  # G
    mean_gram: Array  # A0


def solve(sums: Equations, shrinkage: Array | None, window: int | None) -> Filters:
    folds = equations.with_vertical_flips(sums, window)
    products, counts = (a.sum(axis=0) for a in folds)
    pooled = _global_filter(products.sum(axis=0), counts.sum(), window)
    if shrinkage is None:
        shrinkage = _cross_validated(folds.products, pooled)
    a, rhs = _residual_equations(products, pooled)
    corrections = _corrections(a, rhs, shrinkage * pooled.mean_gram)

    residual_map = jnp.vstack([pooled.weights, -jnp.eye(4, dtype=a.dtype)])
    global_error = jnp.sum(residual_map * (products.sum(axis=0) @ residual_map))
    error = global_error - _error_reduction(a, rhs, corrections)
    outcome = status.first(
        [
            (~jnp.isfinite(products).all(), Status.NONFINITE_INPUT),
            (~jnp.isfinite(error) | ~(shrinkage >= 0), Status.NUMERICAL_FAILURE),
            (jnp.trace(a.sum(axis=0)) == 0, Status.NO_DETAIL),
        ],
        otherwise=Status.CONVERGED,
    )
    return Filters(
        weights=equations.with_negatives(pooled.weights[None] + corrections),
        counts=equations.with_negatives(counts),
        shrinkage=shrinkage,
        rmse=jnp.sqrt(jnp.maximum(error, 0) / jnp.maximum(4 * counts.sum(), 1)),
        status=outcome,
        window=window,
    )


def _global_filter(products: Array, count: Array, window: int | None) -> _GlobalFilter:
    """Least squares over all blocks. Where it is underdetermined, it is bilinear interpolation."""
    taps = np.array(blocks.taps(window))
    centers = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]]) / 4
    bilinear = (1 - abs(taps[:, None] - centers[None])).clip(0).prod(axis=2).astype(products.dtype)
    count = jnp.maximum(count, 1)
    a, b = products[:-4, :-4] / count, products[:-4, -4:] / count
    size = jnp.where(jnp.trace(a) == 0, 1, jnp.trace(a))
    ridge = jnp.broadcast_to(size * (1 / count + _RIDGE / len(a)), len(a))
    return _GlobalFilter(bilinear + linalg.solve(a, ridge, b - a @ bilinear), a + jnp.diag(ridge))


def _residual_equations(products: Array, pooled: _GlobalFilter) -> tuple[Array, Array]:
    """Each class's A and B - A G."""
    a = products[..., :-4, :-4]
    return a, products[..., :-4, -4:] - jnp.tensordot(a, pooled.weights, 1)


def _corrections(a: Array, rhs: Array, prior: Array) -> Array:
    """Each class's W - G, or 0 where that cannot be solved for."""

    def one(a: Array, rhs: Array) -> Array:
        correction = linalg.solve(a + prior, linalg.jitter(jnp.diagonal(a)), rhs)
        return jnp.where(jnp.isfinite(correction).all(), correction, 0)

    return device.batch(one, a, rhs)


def _error_reduction(a: Array, rhs: Array, corrections: Array) -> Array:
    """How much lower the squared error is than the global filter's."""
    return jnp.sum(corrections * (2 * rhs - a @ corrections))


def _cross_validated(products: Array, pooled: _GlobalFilter) -> Array:
    """The vertex of a parabola through the best candidate and its neighbours."""
    a, rhs = _residual_equations(products, pooled)

    def held_out(shrinkage: Array) -> Array:
        corrections = _corrections(
            jnp.concatenate(a), jnp.concatenate(rhs), shrinkage * pooled.mean_gram
        )
        return _error_reduction(a, rhs, corrections.reshape(rhs.shape)[::-1])

    candidates = jnp.asarray(_CANDIDATES, products.dtype)
    reductions = lax.map(held_out, candidates)
    best = jnp.argmax(reductions)
    before, top, after = lax.dynamic_slice_in_dim(jnp.pad(reductions, 1, "reflect"), best, 3)
    curvature = 2 * top - before - after
    return candidates[best] * 4 ** jnp.where(curvature > 0, (before - after) / (2 * curvature), 0)
