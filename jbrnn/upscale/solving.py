"""From normal equations to filters, each shrunk towards the filter of all blocks.

With a class's A = X'X and B = X'Y, the global filter G and an average block's A0, its filters are

    W = G + (A + s A0)^-1 (B - A G)

as if it had s more blocks, of average content, that G fits exactly. s is the value with which each
fold's filters do best on the other fold.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core import device, linalg, status
from jbrnn.core.status import Status
from jbrnn.upscale import blocks, equations
from jbrnn.upscale.equations import Equations
from jbrnn.upscale.filters import Filters

_CANDIDATES = 4.0 ** np.arange(8, -1, -1)  # From the largest, which a tie goes to.
_RIDGE = 1e-5  # Keeps drawings, whose blocks span few directions, solvable in float32.


class _Global(NamedTuple):
    weights: Array  # G
    block: Array  # A0


def solve(sums: Equations, shrinkage: Array | None, window: int | None) -> Filters:
    folds = equations.with_upside_down(sums, window)
    products, counts = (a.sum(axis=0) for a in folds)
    common = _global(products.sum(axis=0), counts.sum(), window)
    if shrinkage is None:
        shrinkage = _cross_validated(folds.products, common)
    a, pulls = _around(products, common)
    changes = _changes(a, pulls, shrinkage * common.block)

    unit = jnp.vstack([common.weights, -jnp.eye(4, dtype=a.dtype)])
    error = jnp.sum(unit * (products.sum(axis=0) @ unit)) - _gain(a, pulls, changes)
    outcome = status.first(
        [
            (~jnp.isfinite(products).all(), Status.NONFINITE_INPUT),
            (~jnp.isfinite(error) | ~(shrinkage >= 0), Status.NUMERICAL_FAILURE),
            (jnp.trace(a.sum(axis=0)) == 0, Status.NO_DETAIL),
        ],
        otherwise=Status.CONVERGED,
    )
    return Filters(
        weights=equations.both_halves(common.weights[None] + changes),
        counts=equations.both_halves(counts),
        shrinkage=shrinkage,
        rmse=jnp.sqrt(jnp.maximum(error, 0) / jnp.maximum(4 * counts.sum(), 1)),
        status=outcome,
        window=window,
    )


def _global(products: Array, count: Array, window: int | None) -> _Global:
    """Least squares over all blocks. Where they leave it open, it is bilinear interpolation."""
    taps = np.array(blocks.taps(window))
    centers = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]]) / 4
    bilinear = (1 - abs(taps[:, None] - centers[None])).clip(0).prod(axis=2).astype(products.dtype)
    count = jnp.maximum(count, 1)
    a, b = products[:-4, :-4] / count, products[:-4, -4:] / count
    size = jnp.where(jnp.trace(a) == 0, 1, jnp.trace(a))
    ridge = jnp.broadcast_to(size * (1 / count + _RIDGE / len(a)), len(a))
    return _Global(bilinear + linalg.solve(a, ridge, b - a @ bilinear), a + jnp.diag(ridge))


def _around(products: Array, common: _Global) -> tuple[Array, Array]:
    """Each class's A and B - A G."""
    a = products[..., :-4, :-4]
    return a, products[..., :-4, -4:] - jnp.tensordot(a, common.weights, 1)


def _changes(a: Array, pulls: Array, prior: Array) -> Array:
    """Each class's W - G, or 0 where that cannot be solved for."""

    def one(a: Array, pull: Array) -> Array:
        change = linalg.solve(a + prior, linalg.jitter(jnp.diagonal(a)), pull)
        return jnp.where(jnp.isfinite(change).all(), change, 0)

    return device.batch(one, a, pulls)


def _gain(a: Array, pulls: Array, changes: Array) -> Array:
    """How much lower the squared error is than the global filter's."""
    return jnp.sum(changes * (2 * pulls - a @ changes))


def _cross_validated(products: Array, common: _Global) -> Array:
    """The top of a parabola through the best candidate and its neighbours."""
    a, pulls = _around(products, common)

    def held_out(shrinkage: Array) -> Array:
        changes = _changes(jnp.concatenate(a), jnp.concatenate(pulls), shrinkage * common.block)
        return _gain(a, pulls, changes.reshape(pulls.shape)[::-1])

    candidates = jnp.asarray(_CANDIDATES, products.dtype)
    gains = lax.map(held_out, candidates)
    best = jnp.argmax(gains)
    before, top, after = lax.dynamic_slice_in_dim(jnp.pad(gains, 1, "reflect"), best, 3)
    bend = 2 * top - before - after
    return candidates[best] * 4 ** jnp.where(bend > 0, (before - after) / (2 * bend), 0)
