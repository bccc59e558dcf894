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
    """Returns the next width that the tensor cores take: 16, 32 or a multiple of 64."""
    if d <= 16:
        return 16
    if d <= 32:
        return 32
    return -(-d // 64) * 64


def nearest(
    x: Array, x_norms: Array, columns: Array, column_norms: Array, count: int
) -> tuple[Array, Array]:
    """Returns the indices and values of each row's least `x_norms + x @ columns + column_norms`.

    Both are (count, n). x (n, d) and the columns (d, k) are float16, and padded to whole tiles.
    """
    pallas, gpu = pallas_modules()
    n, d = x.shape
    tiles = columns.shape[1] // TILE
    if d > 128:  # Wide rows pass through shared memory in slices, like the centres.
        width = 64
        slots = min(3, tiles * d // width)
        row_slots = slots
    else:  # Narrow rows stay there.
        width = d
        slots = min(2, tiles)
        row_slots = 1
        if count > 1:  # Three blocks then share a multiprocessor, which hides the longer search.
            slots = 1
    swizzle = min(128, 2 * width)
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
    """Loads a vector, laid out to run along this axis of a tile."""
    return gpu.load(reference, layout=gpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def broadcast(gpu: Any, values: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Repeats a vector that runs along this axis, to fill a tile."""
    return gpu.layout_cast(lax.broadcast_in_dim(values, shape, (axis,)), gpu.Layout.WGMMA)


def _block(pallas: Any, gpu: Any, *references: Any) -> None:
    """Searches all centres for one block of rows. A step is one slice of one tile of centres."""
    x, x_norms, columns, column_norms, labels, squares, *scratch = references
    x_slots, column_slots, x_ready, columns_ready = scratch
    slots, width, _ = column_slots.shape
    shape = TILE, TILE
    tiles = columns.shape[1] // TILE
    slices = x.shape[1] // width
    is_sliced = slices > 1
    block_rows = jax.ds(lax.axis_index("block") * TILE, TILE)

    def fetch(step: Array, slot: Array | int) -> None:
        part = jax.ds(lax.rem(step, jnp.int32(slices)) * width, width)
        tile = columns.at[part, jax.ds(lax.div(step, jnp.int32(slices)) * TILE, TILE)]
        gpu.copy_gmem_to_smem(tile, column_slots.at[slot], columns_ready.at[slot])
        if is_sliced:
            gpu.copy_gmem_to_smem(x.at[block_rows, part], x_slots.at[slot], x_ready.at[slot])

    def multiply(accumulator: Any, step: Array) -> None:
        slot = lax.rem(step, jnp.int32(slots))
        gpu.barrier_wait(columns_ready.at[slot])
        if is_sliced:
            gpu.barrier_wait(x_ready.at[slot])
            x_slot = x_slots.at[slot]
        else:
            x_slot = x_slots.at[0]
        gpu.wgmma(accumulator, x_slot, column_slots.at[slot])
        gpu.wgmma_wait(0)
        pallas.when(step + slots < tiles * slices)(lambda: fetch(step + slots, slot))

    def search(tile: Array, best: list[Minimum]) -> list[Minimum]:
        def product(accumulator: Any) -> None:
            if not is_sliced:
                return multiply(accumulator, tile)
            first = tile * slices
            last = (tile + 1) * slices
            return lax.fori_loop(first, last, lambda step, _: multiply(accumulator, step), None)

        norms = load(gpu, column_norms.at[jax.ds(tile * TILE, TILE)], 1)
        norms = broadcast(gpu, norms, shape, 1) + broadcast(gpu, row_norms, shape, 0)
        return _merged(gpu, best, pallas.run_state(product)(gpu.ACC.init(norms)), tile * TILE)

    if not is_sliced:
        gpu.copy_gmem_to_smem(x.at[block_rows], x_slots.at[0], x_ready.at[0])
    for slot in range(slots):
        fetch(jnp.int32(slot), slot)
    row_norms = load(gpu, x_norms.at[block_rows], 0)
    if not is_sliced:
        gpu.barrier_wait(x_ready.at[0])
    none = gpu.layout_cast(jnp.full(TILE, _LARGEST, jnp.int32), gpu.Layout.WGMMA.reduce(1))
    best = lax.fori_loop(jnp.int32(0), jnp.int32(tiles), search, [(none, none)] * labels.shape[0])
    for rank, (bits, label) in enumerate(best):
        labels[rank, block_rows] = label
        squares[rank, block_rows] = lax.bitcast_convert_type(bits & -TILE, jnp.float32)


def _merged(gpu: Any, best: list[Minimum], squares: Array, offset: Array) -> list[Minimum]:
    """Inserts a tile's least squares among the running minima, packed as in `packed_argmin`."""
    index = gpu.broadcasted_iota(jnp.int32, squares.shape, 1, layout=gpu.Layout.WGMMA)
    packed = lax.bitcast_convert_type(squares, jnp.int32) & -TILE | index
    best = list(best)
    for rank in range(len(best)):
        least = packed.min(axis=1)
        is_taken = packed == broadcast(gpu, least, squares.shape, 0)
        packed = jnp.where(is_taken, jnp.int32(_LARGEST), packed)
        candidate: Minimum = least, offset + (least & TILE - 1)
        for place in range(rank, len(best)):
            is_better = candidate[0] < best[place][0]
            pairs = list(zip(candidate, best[place], strict=True))
            best[place] = tuple(jnp.where(is_better, new, old) for new, old in pairs)
            candidate = tuple(jnp.where(is_better, old, new) for new, old in pairs)
    return best
