"""The value and gradient as one Pallas kernel, for Hopper GPUs.

XLA writes each Newton step's n x k values to memory. Here a tile of them stays in registers from
the distances to the gradient. `smooth.py` has the pure JAX reference and fallback.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.runtime import device
from jbrnn.xcm import nearest_kernel, smoothed_distance
from jbrnn.xcm.points import Points
from jbrnn.xcm.smoothed_distance import Smoothing

_TILE_ROWS = 64
_PADDING = 1e18  # The coordinate of the centres that pad a tile. Its square is still finite.


def is_preferred(centers: Array, points: Points) -> bool:
    """Returns whether the kernel runs here and is faster. Larger tiles spill registers."""
    k, d = centers.shape
    width = _padded_width(k)
    sharded = any(
        jax.typeof(a).manual_axis_type.varying for a in (centers, points.x, points.weights)
    )
    fits = centers.dtype == jnp.float32 and width <= 128 and width * d <= 512
    return device.on_hopper() and fits and not sharded


def value_and_gradient(centers: Array, points: Points, smoothing: Smoothing) -> tuple[Array, Array]:
    """Returns what `smooth.closed_form` does."""
    _, mosaic_gpu = nearest_kernel.pallas_modules()
    k, d = centers.shape
    n = len(points.x)
    tiles = -(-n // _TILE_ROWS)
    width = _padded_width(k)
    run = mosaic_gpu.kernel(
        functools.partial(_tile, mosaic_gpu),
        out_type=jax.ShapeDtypeStruct((tiles, d + 1, width), centers.dtype),
        grid=(tiles,),
        grid_names=("tile",),
        compiler_params=mosaic_gpu.CompilerParams(approx_math=True),
    )
    # Each input costs a launch to prepare, so the smoothing is packed in with the centres.
    padded = jnp.pad(centers.T, ((0, 0), (0, width - k)), constant_values=_PADDING)
    packed_centers = jnp.vstack([padded, jnp.pad(jnp.stack(smoothing), (0, width - 3))])
    packed_points = jnp.vstack([points.x.T, points.weights])
    packed_points = jnp.pad(packed_points, ((0, 0), (0, tiles * _TILE_ROWS - n)))
    sums = run(packed_centers, packed_points).sum(axis=0)
    return sums[d].sum(), sums[:d, :k].T


def _padded_width(k: int) -> int:
    return -(-k // 32) * 32


def _tile(gpu: Any, centers: Any, points: Any, sums: Any) -> None:
    """Writes each centre's contribution to the gradient and the value, for one tile of rows."""
    d = centers.shape[0] - 1
    width = centers.shape[1]
    tile = lax.axis_index("tile")
    smoothing = Smoothing(*(centers[d, i] for i in range(3)))
    tile_rows = jax.ds(tile * _TILE_ROWS, _TILE_ROWS)
    tau2 = smoothing.tau * smoothing.tau

    def load(reference: Any, axis: int = 0) -> Array:
        return nearest_kernel.load(gpu, reference, axis)

    def broadcast(values: Array, axis: int = 0) -> Array:
        return nearest_kernel.broadcast(gpu, values, (_TILE_ROWS, width), axis)

    offsets = [
        broadcast(load(centers.at[a], 1), 1) - broadcast(load(points.at[a, tile_rows]))
        for a in range(d)
    ]
    squares = sum((offset * offset for offset in offsets), smoothing.gamma * smoothing.gamma)
    inverse_theta = lax.rsqrt(squares)
    min_theta = jnp.min(squares * inverse_theta, axis=1)
    gaps = squares * inverse_theta - broadcast(min_theta)

    def phi(u: Array) -> tuple[Array, Array]:
        """Computes phi by `rsqrt` alone, which is one instruction where a division is many."""
        y = broadcast(u) - gaps
        inverse_length = lax.rsqrt(y * y + tau2)
        tail = lax.rsqrt((y * y + tau2) * inverse_length + abs(y))
        value = jnp.maximum(y, 0.0) + tau2 / 2 * tail * tail
        return value, value * inverse_length

    def left_side(u: Array) -> tuple[Array, Array]:
        values, derivatives = phi(u)
        return values.sum(axis=1), derivatives.sum(axis=1)

    u = smoothed_distance.newton(left_side, 0 * min_theta, smoothing)
    z = min_theta + u
    _, dphi = phi(u)
    contributions = dphi * broadcast(load(points.at[d, tile_rows]) * z / dphi.sum(axis=1))
    for a, offset in enumerate(offsets):
        sums[tile, a] = jnp.sum(2 * contributions * inverse_theta * offset, axis=0)
    sums[tile, d] = jnp.sum(contributions * broadcast(z), axis=0)
