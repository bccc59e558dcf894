"""Each row's few nearest centres as one Pallas kernel, for Hopper GPUs.

A block of rows is multiplied with one tile of centres after another on the tensor cores, while the
next tiles are on their way. Only the running minima leave the registers. `products.py` has the
plain XLA form.
"""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

TILE = 128  # Rows, and centres. Their distances take half of a thread's registers.
_LARGEST = 2**31 - 1

Minimum: TypeAlias = tuple[Array, ...]  # Each row's packed squared distance, and its label.


def pallas_modules() -> tuple[Any, Any]:
    """Returns Pallas and its part for GPUs, which are slow to import."""
    from jax.experimental import pallas
    from jax.experimental.pallas import mosaic_gpu

    return pallas, mosaic_gpu


def padded_width(d: int) -> int:
    """The tensor cores take rows of 16 or 32 values, or of a multiple of 64."""
    return 16 if d <= 16 else 32 if d <= 32 else -(-d // 64) * 64


def nearest(
    x: Array, x_norms: Array, columns: Array, column_norms: Array, count: int
) -> tuple[Array, Array]:
    """The indices and values of each row's least `x_norms + x @ columns + column_norms`.

    Both are (count, n). x (n, d) and the columns (d, k) are float16, and padded to whole tiles.
    """
    pallas, gpu = pallas_modules()
    (n, d), k = x.shape, columns.shape[1]
    # Narrow rows stay in shared memory. Wide ones pass through it in slices, like the centres.
    width = d if d <= 128 else 64
    # With one slot, three blocks share a multiprocessor, which hides a longer search for minima.
    slots = min(3 if width < d else 2 if count == 1 else 1, k // TILE * d // width)
    row_slots, swizzle = slots if width < d else 1, min(128, 2 * width)
    layout = gpu.TilingTransform((8, swizzle // 2)), gpu.SwizzleTransform(swizzle)
    return gpu.kernel(
        functools.partial(_block, pallas, gpu),
        out_type=[jax.ShapeDtypeStruct((count, n), kind) for kind in (jnp.int32, jnp.float32)],
        scratch_types=[
            gpu.SMEM((row_slots, TILE, width), x.dtype, transforms=layout),
            gpu.SMEM((slots, width, TILE), x.dtype, transforms=layout),
            gpu.Barrier(num_barriers=row_slots),
            gpu.Barrier(num_barriers=slots),
        ],
        grid=(n // TILE,),
        grid_names=("block",),
        compiler_params=gpu.CompilerParams(lowering_semantics=gpu.LoweringSemantics.Warpgroup),
    )(x, x_norms, columns, column_norms)


def load(gpu: Any, reference: Any, axis: int) -> Array:
    """A vector, laid out to run along this axis of a tile."""
    return gpu.load(reference, layout=gpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def broadcast(gpu: Any, values: Array, shape: tuple[int, ...], axis: int) -> Array:
    return gpu.layout_cast(lax.broadcast_in_dim(values, shape, (axis,)), gpu.Layout.WGMMA)


def _block(pallas: Any, gpu: Any, *references: Any) -> None:
    x, x_norms, columns, column_norms, labels, squares, *scratch = references
    x_slots, column_slots, x_ready, columns_ready = scratch
    (slots, width, _), shape = column_slots.shape, (TILE, TILE)
    tiles, slices = columns.shape[1] // TILE, x.shape[1] // width
    own, sliced = jax.ds(lax.axis_index("block") * TILE, TILE), width < x.shape[1]

    def fetch(step: Array, slot: Array | int) -> None:
        part = jax.ds(lax.rem(step, jnp.int32(slices)) * width, width)
        tile = columns.at[part, jax.ds(lax.div(step, jnp.int32(slices)) * TILE, TILE)]
        gpu.copy_gmem_to_smem(tile, column_slots.at[slot], columns_ready.at[slot])
        if sliced:
            gpu.copy_gmem_to_smem(x.at[own, part], x_slots.at[slot], x_ready.at[slot])

    def multiply(accumulator: Any, step: Array) -> None:
        slot = lax.rem(step, jnp.int32(slots))
        gpu.barrier_wait(columns_ready.at[slot])
        if sliced:
            gpu.barrier_wait(x_ready.at[slot])
        gpu.wgmma(accumulator, x_slots.at[slot if sliced else 0], column_slots.at[slot])
        gpu.wgmma_wait(0)
        pallas.when(step + slots < tiles * slices)(lambda: fetch(step + slots, slot))

    def search(tile: Array, best: list[Minimum]) -> list[Minimum]:
        def product(accumulator: Any) -> None:
            if not sliced:
                return multiply(accumulator, tile)
            first, last = tile * slices, (tile + 1) * slices
            return lax.fori_loop(first, last, lambda step, _: multiply(accumulator, step), None)

        norms = load(gpu, column_norms.at[jax.ds(tile * TILE, TILE)], 1)
        norms = broadcast(gpu, norms, shape, 1) + broadcast(gpu, own_norms, shape, 0)
        return _merged(gpu, best, pallas.run_state(product)(gpu.ACC.init(norms)), tile * TILE)

    if not sliced:
        gpu.copy_gmem_to_smem(x.at[own], x_slots.at[0], x_ready.at[0])
    for slot in range(slots):
        fetch(jnp.int32(slot), slot)
    own_norms = load(gpu, x_norms.at[own], 0)
    if not sliced:
        gpu.barrier_wait(x_ready.at[0])
    none = gpu.layout_cast(jnp.full(TILE, _LARGEST, jnp.int32), gpu.Layout.WGMMA.reduce(1))
    found = lax.fori_loop(jnp.int32(0), jnp.int32(tiles), search, [(none, none)] * labels.shape[0])
    for rank, (bits, label) in enumerate(found):
        labels[rank, own] = label
        squares[rank, own] = lax.bitcast_convert_type(bits & -TILE, jnp.float32)


def _merged(gpu: Any, best: list[Minimum], squares: Array, offset: Array) -> list[Minimum]:
    """The running minima and their labels, after a tile. See `points.packed_argmin`."""
    index = gpu.broadcasted_iota(jnp.int32, squares.shape, 1, layout=gpu.Layout.WGMMA)
    packed, best = lax.bitcast_convert_type(squares, jnp.int32) & -TILE | index, [*best]
    for rank in range(len(best)):
        least = packed.min(axis=1)
        packed = jnp.where(
            packed == broadcast(gpu, least, squares.shape, 0), jnp.int32(_LARGEST), packed
        )
        found: Minimum = least, offset + (least & TILE - 1)
        for place in range(rank, len(best)):
            better, pairs = found[0] < best[place][0], [*zip(found, best[place], strict=True)]
            best[place] = tuple(jnp.where(better, new, old) for new, old in pairs)
            found = tuple(jnp.where(better, old, new) for new, old in pairs)
    return best
