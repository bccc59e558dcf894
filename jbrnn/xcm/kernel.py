"""The value and gradient as one Pallas kernel, for Hopper GPUs.

XLA writes each Newton step's n x k values to memory. Here a tile of them stays in registers from
the distances to the gradient. `smooth.py` has the plain version, the reference and the fallback.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import device
from jbrnn.xcm import roots
from jbrnn.xcm.points import Points
from jbrnn.xcm.roots import Smoothing

_ROWS = 64  # In a tile.
_NOWHERE = 1e18  # Where the centres that fill up a tile lie. Its square is still finite.


def suits(centers: Array, points: Points) -> bool:
    """Whether the kernel runs here and wins. With larger tiles it runs out of registers."""
    width, d = _width(len(centers)), centers.shape[1]
    sharded = any(
        jax.typeof(a).manual_axis_type.varying for a in (centers, points.x, points.weights)
    )
    fits = centers.dtype == jnp.float32 and width <= 128 and width * d <= 512
    return device.on_hopper() and fits and not sharded


def value_and_gradient(centers: Array, points: Points, smoothing: Smoothing) -> tuple[Array, Array]:
    from jax.experimental.pallas import mosaic_gpu  # Slow to import, and only a GPU needs it.

    (k, d), n = centers.shape, len(points.x)
    tiles, width = -(-n // _ROWS), _width(k)
    run = mosaic_gpu.kernel(
        functools.partial(_tile, mosaic_gpu),
        out_type=jax.ShapeDtypeStruct((tiles, d + 1, width), centers.dtype),
        grid=(tiles,),
        grid_names=("tile",),
        compiler_params=mosaic_gpu.CompilerParams(approx_math=True),
    )
    # Each input costs a launch to prepare, so the lengths ride as a last row of the centres.
    padded = jnp.pad(centers.T, ((0, 0), (0, width - k)), constant_values=_NOWHERE)
    sums = run(
        jnp.vstack([padded, jnp.pad(jnp.stack(smoothing), (0, width - 3))]),
        jnp.pad(jnp.vstack([points.x.T, points.weights]), ((0, 0), (0, tiles * _ROWS - n))),
    ).sum(axis=0)
    return sums[d].sum(), sums[:d, :k].T


def _width(k: int) -> int:
    return -(-k // 32) * 32


def _tile(gpu: Any, centers: Any, points: Any, sums: Any) -> None:
    """Writes each centre's share, in one tile of rows, of the gradient and then of the value."""
    d, width, tile = centers.shape[0] - 1, centers.shape[1], lax.axis_index("tile")
    smoothing, layout = Smoothing(*(centers[d, i] for i in range(3))), gpu.Layout.WGMMA
    here, tau2 = jax.ds(tile * _ROWS, _ROWS), smoothing.tau * smoothing.tau

    def load(reference: Any, axis: int = 0) -> Array:
        index = [()] if jax.__version_info__ < (0, 11) else []
        return gpu.load(reference, *index, layout=layout.reduce(1 - axis), optimized=False)

    def across(values: Array, axis: int = 0) -> Array:
        return gpu.layout_cast(lax.broadcast_in_dim(values, (_ROWS, width), (axis,)), layout)

    offsets = [
        across(load(centers.at[a], 1), 1) - across(load(points.at[a, here])) for a in range(d)
    ]
    squares = sum((offset * offset for offset in offsets), smoothing.gamma * smoothing.gamma)
    inverse = lax.rsqrt(squares)
    least = jnp.min(squares * inverse, axis=1)
    gaps = squares * inverse - across(least)

    def phi(u: Array) -> tuple[Array, Array]:
        """`roots.phi` by `rsqrt` alone, which is one instruction where a division is many."""
        y = across(u) - gaps
        slant = lax.rsqrt(y * y + tau2)
        tail = lax.rsqrt((y * y + tau2) * slant + abs(y))
        value = jnp.maximum(y, 0.0) + tau2 / 2 * tail * tail
        return value, value * slant

    u = roots.newton(lambda u: jax.tree.map(lambda a: a.sum(axis=1), phi(u)), 0 * least, smoothing)
    z, slope = least + u, phi(u)[1]
    shares = slope * across(load(points.at[d, here]) * z / slope.sum(axis=1))
    for a, offset in enumerate(offsets):
        sums[tile, a] = jnp.sum(2 * shares * inverse * offset, axis=0)
    sums[tile, d] = jnp.sum(shares * across(z), axis=0)
