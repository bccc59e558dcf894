"""Each row's nearest centre, exactly, at about the speed of a product in low precision.

The product names a few candidates, which are compared by their differences from the row. A bound on
the product's error then shows that no other centre is nearer. The few rows where it does not are
compared with every centre.
"""

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import rows
from jbrnn.runtime import device
from jbrnn.xcm import metrics, products
from jbrnn.xcm.points import (
    LOW_DIMENSION,
    chunk_size,
    exact_chunk_size,
    nearest,
    packed_least,
    squared_distances,
)
from jbrnn.xcm.scaling import power_of_two, prescale_of

MAX_DIRECT = 2048  # Up to this many centres x columns, differences alone are as fast.
_HALF_CANDIDATES = 3


def labels(centers: Array, x: Array, metric: str) -> Array:
    """Returns the labels (n,) of rows in any units, as `metrics.stored` gives them.

    Ties go to the first centre, and an unusable row gets k.
    """
    k, d = centers.shape
    prescale = prescale_of(centers)
    centers = lax.stop_gradient(centers * prescale)
    x = lax.stop_gradient(x)
    usable = metrics.usable(x, metric) & jnp.isfinite(centers).all()

    def prescaled(part: Array) -> Array:
        return metrics.read(part, centers.dtype, metric) * prescale

    def by_differences(part: Array) -> Array:
        return nearest(centers, prescaled(part))

    if d <= LOW_DIMENSION or k * d <= MAX_DIRECT or k <= 2 * _HALF_CANDIDATES:
        return jnp.where(usable, rows.each(by_differences, x, chunk=chunk_size(centers)), k)

    # The origin is a median, since a far centre would drag a mean away from all the rows.
    origin = jnp.median(centers[:: max(1, k // 15)], axis=0, keepdims=True)

    def by_product(part: Array) -> tuple[Array, Array]:
        return _by_product(centers, prescaled(part), origin)

    def redo(indices: Array) -> Array:
        return by_differences(lax.optimization_barrier(x[indices]))

    if device.on_cpu():
        chunk = chunk_size(centers)
    else:
        chunk = max(1024, 2**27 // d)
    likely, doubtful = rows.each(by_product, x, chunk=chunk)
    certain = rows.redone(likely, doubtful & usable, redo, min(256, exact_chunk_size(centers)))
    return jnp.where(usable, certain, k)


def _by_product(centers: Array, x: Array, origin: Array) -> tuple[Array, Array]:
    """Returns the best of each row's candidates, and whether another centre could be as near."""
    k, d = centers.shape
    extent = jnp.sqrt(jnp.sum((centers - origin) ** 2, axis=1).max())
    scale = 1024 * power_of_two(extent, extent)  # It uses float16's range, with room for the rows.
    near_centers = (centers - origin) * scale
    near_x = (x - origin) * scale
    if device.on_cpu():
        shortlist = packed_least(squared_distances(near_centers, near_x), 2)
        norms = jnp.sum(near_x**2, axis=1)
        stored = jnp.finfo(centers.dtype)
        added = stored
    else:
        halved = products.Halved.of(near_x)
        shortlist = products.nearest_in_half(near_centers, halved, len(x), _HALF_CANDIDATES + 1)
        norms = halved.norms[: len(x)].astype(x.dtype)
        stored = jnp.finfo(jnp.float16)
        added = jnp.finfo(jnp.float32)
    candidates = jnp.stack(shortlist.labels[:-1])

    def squares_to(labels: Array) -> Array:
        nearby = centers.at[labels].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.sum((x - nearby) ** 2, axis=1)

    # Fused into one reduction, the candidates take a GPU three times as long as in a loop.
    squares = lax.map(squares_to, candidates)
    best = squares.min(axis=0)

    # This is the most that the product could have given for a centre as near as the best one.
    distance = scale * jnp.sqrt(best)
    lengths = 2 * jnp.sqrt(norms) + distance  # Of the row and that centre together.
    rounding = 0.51 * float(stored.eps) * lengths + d**0.5 * float(stored.smallest_subnormal)
    most = (distance + rounding) ** 2 + (d + 8) * float(added.eps) * lengths**2
    certain = (shortlist.squares[-1] > most) & (norms < 0.9 * products.LIMIT**2)
    return jnp.where(squares == best[None], candidates, k - 1).min(axis=0), ~certain
