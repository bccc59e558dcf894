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
from jbrnn.xcm import nearest_kernel, roots
from jbrnn.xcm.points import Points
from jbrnn.xcm.roots import Smoothing

_TILE_ROWS = 64
_PADDING = 1e18  # The coordinate of the centres that pad a tile. Its square is still finite.


def is_preferred(centers: Array, points: Points) -> bool:
    """Whether the kernel runs here and is faster. Larger tiles spill registers."""
    width, d = _padded_width(len(centers)), centers.shape[1]
    sharded = any(
        jax.typeof(a).manual_axis_type.varying for a in (centers, points.x, points.weights)
    )
    fits = centers.dtype == jnp.float32 and width <= 128 and width * d <= 512
    return device.on_hopper() and fits and not sharded


def value_and_gradient(centers: Array, points: Points, smoothing: Smoothing) -> tuple[Array, Array]:
    _, mosaic_gpu = nearest_kernel.pallas_modules()
    (k, d), n = centers.shape, len(points.x)
    tiles, width = -(-n // _TILE_ROWS), _padded_width(k)
    run = mosaic_gpu.kernel(
        functools.partial(_tile, mosaic_gpu),
        out_type=jax.ShapeDtypeStruct((tiles, d + 1, width), centers.dtype),
        grid=(tiles,),
        grid_names=("tile",),
        compiler_params=mosaic_gpu.CompilerParams(approx_math=True),
    )
    # Each input costs a launch to prepare, so the smoothing is packed in with the centres.
    padded = jnp.pad(centers.T, ((0, 0), (0, width - k)), constant_values=_PADDING)
    sums = run(
        jnp.vstack([padded, jnp.pad(jnp.stack(smoothing), (0, width - 3))]),
        jnp.pad(jnp.vstack([points.x.T, points.weights]), ((0, 0), (0, tiles * _TILE_ROWS - n))),
    ).sum(axis=0)
    return sums[d].sum(), sums[:d, :k].T


def _padded_width(k: int) -> int:
    return -(-k // 32) * 32


def _tile(gpu: Any, centers: Any, points: Any, sums: Any) -> None:
    """Writes each centre's contribution to the gradient and the value, for one tile of rows."""
    d, width, tile = centers.shape[0] - 1, centers.shape[1], lax.axis_index("tile")
    smoothing = Smoothing(*(centers[d, i] for i in range(3)))
    tile_rows, tau2 = jax.ds(tile * _TILE_ROWS, _TILE_ROWS), smoothing.tau * smoothing.tau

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
        """`roots.phi` by `rsqrt` alone, which is one instruction where a division is many."""
        y = broadcast(u) - gaps
        inverse_length = lax.rsqrt(y * y + tau2)
        tail = lax.rsqrt((y * y + tau2) * inverse_length + abs(y))
        value = jnp.maximum(y, 0.0) + tau2 / 2 * tail * tail
        return value, value * inverse_length

    u = roots.newton(
        lambda u: jax.tree.map(lambda a: a.sum(axis=1), phi(u)), 0 * min_theta, smoothing
    )
    z, slope = min_theta + u, phi(u)[1]
    contributions = slope * broadcast(load(points.at[d, tile_rows]) * z / slope.sum(axis=1))
    for a, offset in enumerate(offsets):
        sums[tile, a] = jnp.sum(2 * contributions * inverse_theta * offset, axis=0)
    sums[tile, d] = jnp.sum(contributions * broadcast(z), axis=0)
