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
from jbrnn.upscale import blocks, normal_equations
from jbrnn.upscale.filters import Filters
from jbrnn.upscale.normal_equations import Equations

_CANDIDATES = 4.0 ** np.arange(8, -1, -1)  # From the largest, which a tie goes to.
_RIDGE = 1e-5  # Keeps drawings, whose blocks span few directions, solvable in float32.


class _GlobalFilter(NamedTuple):
    """The filters G of all blocks together, (taps, 4), and an average block's A0, (taps, taps)."""

    weights: Array
    mean_gram: Array


class _ResidualEquations(NamedTuple):
    """The normal equations for each class's correction W - G.

    Attributes:
        gram: A, (..., taps, taps).
        rhs: B - A G, (..., taps, 4).
    """

    gram: Array
    rhs: Array

    @classmethod
    def of(cls, products: Array, pooled: _GlobalFilter) -> "_ResidualEquations":
        gram, cross = _gram_and_cross(products)
        return cls(gram, cross - jnp.tensordot(gram, pooled.weights, 1))

    def solve(self, penalty: Array) -> Array:
        """Computes each class's W - G under the penalty s A0, or 0 where that is not finite."""

        def of_class(gram: Array, rhs: Array) -> Array:
            correction = linalg.solve(gram + penalty, linalg.jitter(jnp.diagonal(gram)), rhs)
            return jnp.where(jnp.isfinite(correction).all(), correction, 0)

        gram = self.gram.reshape(-1, *self.gram.shape[-2:])
        rhs = self.rhs.reshape(-1, *self.rhs.shape[-2:])
        return device.batch(of_class, gram, rhs).reshape(self.rhs.shape)

    def error_reduction(self, corrections: Array) -> Array:
        """Computes how far these corrections lower the squared error, from the global filter's."""
        return jnp.sum(corrections * (2 * self.rhs - self.gram @ corrections))


def solve(sums: Equations, shrinkage: Array | None, window: int | None) -> Filters:
    """Computes the filters of all classes. A `shrinkage` s of None is cross-validated."""
    by_fold = normal_equations.with_vertical_flips(sums, window)
    products = by_fold.products.sum(axis=0)
    counts = by_fold.counts.sum(axis=0)
    pooled_products = products.sum(axis=0)
    pooled = _global_filter(pooled_products, counts.sum(), window)
    if shrinkage is None:
        shrinkage = _cross_validated(by_fold.products, pooled)
    equations = _ResidualEquations.of(products, pooled)
    corrections = equations.solve(shrinkage * pooled.mean_gram)

    # A block's taps and targets, times this matrix, are the global filter's four errors.
    to_errors = jnp.vstack([pooled.weights, -jnp.eye(4, dtype=products.dtype)])
    global_error = jnp.sum(to_errors * (pooled_products @ to_errors))
    squared_error = global_error - equations.error_reduction(corrections)
    cases: list[status.Case] = [
        (~jnp.isfinite(products).all(), Status.NONFINITE_INPUT),
        (~jnp.isfinite(squared_error) | ~(shrinkage >= 0), Status.NUMERICAL_FAILURE),
        (jnp.trace(equations.gram.sum(axis=0)) == 0, Status.NO_DETAIL),
    ]
    return Filters(
        weights=normal_equations.with_negatives(pooled.weights[None] + corrections),
        counts=normal_equations.with_negatives(counts),
        shrinkage=shrinkage,
        rmse=jnp.sqrt(jnp.maximum(squared_error, 0) / jnp.maximum(4 * counts.sum(), 1)),
        status=status.first(cases, otherwise=Status.CONVERGED),
        window=window,
    )


def _gram_and_cross(products: Array) -> tuple[Array, Array]:
    """Returns A = X'X and B = X'Y, from the products of the taps X and the four targets Y."""
    return products[..., :-4, :-4], products[..., :-4, -4:]


def _global_filter(products: Array, count: Array, window: int | None) -> _GlobalFilter:
    """Computes least squares over all blocks, with a slight ridge towards bilinear interpolation.

    So where the images do not determine the filter, it interpolates.
    """
    count = jnp.maximum(count, 1)
    gram, cross = _gram_and_cross(products / count)
    trace = jnp.where(jnp.trace(gram) == 0, 1, jnp.trace(gram))
    ridge = jnp.broadcast_to(trace * (1 / count + _RIDGE / len(gram)), len(gram))
    bilinear = _bilinear(window).astype(products.dtype)
    correction = linalg.solve(gram, ridge, cross - gram @ bilinear)
    return _GlobalFilter(bilinear + correction, gram + jnp.diag(ridge))


def _bilinear(window: int | None) -> np.ndarray:
    """Returns the filters of bilinear interpolation, (taps, 4)."""
    taps = np.array(blocks.taps(window))
    targets = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]]) / 4  # From the pixel's centre.
    distances = abs(taps[:, None] - targets[None])
    return np.maximum(1 - distances, 0).prod(axis=2)


def _cross_validated(products_by_fold: Array, pooled: _GlobalFilter) -> Array:
    """Computes the shrinkage whose filters from each fold do best on the other.

    That is the vertex of a parabola through the best candidate and its neighbours, in logarithms.
    """
    equations = _ResidualEquations.of(products_by_fold, pooled)

    def held_out_reduction(shrinkage: Array) -> Array:
        corrections_by_fold = equations.solve(shrinkage * pooled.mean_gram)
        return equations.error_reduction(corrections_by_fold[::-1])

    candidates = jnp.asarray(_CANDIDATES, products_by_fold.dtype)
    reductions = lax.map(held_out_reduction, candidates)
    best = jnp.argmax(reductions)
    before, top, after = lax.dynamic_slice_in_dim(jnp.pad(reductions, 1, "reflect"), best, 3)
    curvature = 2 * top - before - after
    vertex = jnp.where(curvature > 0, (before - after) / (2 * curvature), 0)
    return candidates[best] * 4**vertex
