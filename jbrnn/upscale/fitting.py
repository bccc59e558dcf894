"""Training: checks the images, and feeds them to the compiled steps."""

import collections
import itertools
import numbers
from collections.abc import Hashable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core import axes, checks, trees
from jbrnn.core.axes import Axis
from jbrnn.core.checks import Data, Values
from jbrnn.runtime import compiling, device
from jbrnn.upscale import blocks, equations, solving, tiles
from jbrnn.upscale.equations import Equations
from jbrnn.upscale.filters import Filters
from jbrnn.upscale.images import MAX_CHANNELS, checked

_BUFFER_PIXELS = 2**24  # JAX arrays are buffered up to this many, to share a program.
_BUFFER_IMAGES = 256


@device.of_data
def fit(
    images: Iterable[Data] | Data,
    *,
    window: int | None = None,
    shrinkage: float | Array | None = None,
    axis_name: Hashable | None = None,
) -> Filters:
    """Learns the filters that best restore these images' luminance from their halves.

    Args:
        images: Sharp, large images of any sizes, each (height, width) or (height, width, channels):
            a list, an array with a leading axis, or a generator. Values run from 0 to 255, or to
            65,535 in uint16. They are read once, and not kept.
        window: 3, 5 or 7, for square filters of that side in place of the 4 x 3 block.
        shrinkage: The strength of each class's regularization towards the global filter, counted in
            average blocks. By default it is cross-validated. 0 is plain least squares, and infinity
            gives every class the global filter.
        axis_name: The axis of a `pmap`, `shard_map` or `vmap` that the images are split over.
            Every shard gets the filters of all.

    Returns:
        `Filters`, with `weights` (4096, taps, 4). There are 11 taps, or window^2 - 1.

    Raises:
        ValueError: For a wrong shape or option, and for bad values in host arrays. Bad values in
            JAX arrays end in `status` instead.

    >>> image = np.random.default_rng(0).integers(256, size=(16, 16), dtype=np.uint8)
    >>> fit([image]).weights.shape
    (4096, 11, 4)
    """
    if window is not None and not (
        isinstance(window, numbers.Integral) and window in blocks.WINDOWS
    ):
        raise ValueError(
            f"window must be one of {blocks.WINDOWS}, or None for the 4 x 3 block, not {window!r}."
        )
    window, axis, stacks = window and int(window), axes.named(axis_name, 1), _stacks(images)
    if shrinkage is not None:
        checks.within("shrinkage", shrinkage, 0)
    if (first := next(stacks, None)) is None:
        raise ValueError("images must hold an image of at least 2 x 2 pixels.")
    dtype = checks.working_dtype(first)
    sums, stacks = _empty(window, dtype), itertools.chain([first], stacks)
    for on_device, run in itertools.groupby(stacks, lambda stack: isinstance(stack, Array)):
        if on_device:
            for group in _groups(run):
                sums = _add_stacks(sums, group, window)
            continue
        for batch in tiles.batches(run, window, dtype):  # type: ignore[arg-type]
            # Waiting for the step before keeps batches from piling up on the device.
            sums = _add(jax.block_until_ready(sums), jax.device_put(batch), window)
    return _solve(sums, None if shrinkage is None else checks.place(shrinkage, dtype), axis, window)


def _stacks(images: Iterable[Data] | Data) -> Iterator[Values]:
    """Checked images, several at a time where they come so. The host's are (n, h, w, channels)."""
    shape = getattr(images, "shape", None)
    if isinstance(images, str | bytes) or not isinstance(images, Iterable) or shape is not None:
        stacked = shape is not None and (len(shape) > 3 or shape[2:] > (MAX_CHANNELS,))
        named = [("images", images, stacked)]
    else:
        named = ((f"images[{i}]", image, False) for i, image in enumerate(images))  # type: ignore[assignment]
    for name, image, stacked in named:
        image = checked(name, image, stacked=stacked)
        height, width, *channels = image.shape[stacked:]
        if min(height, width) >= 2:
            yield image.reshape(-1, height, width, *channels or [1])


def _groups(stacks: Iterable[Values]) -> Iterator[list[Values]]:
    """JAX arrays that can be concatenated, a bounded amount at a time."""
    buffers: dict[tuple, list[Values]] = collections.defaultdict(list)
    for stack in stacks:
        buffer = buffers[kind := (stack.dtype, stack.shape[3])]
        buffer.append(stack)
        if len(buffer) == _BUFFER_IMAGES or sum(a.size for a in buffer) >= _BUFFER_PIXELS:
            yield buffers.pop(kind)
    yield from buffers.values()


_empty = compiling.program("window", "dtype")(equations.empty)


@compiling.program("window", donate=["sums"])
def _add(sums: Equations, batch: tiles.Tiles, window: int | None) -> Equations:
    return equations.add(sums, batch, window)


@compiling.program("window", donate=["sums"])
def _add_stacks(sums: Equations, stacks: list[Array], window: int | None) -> Equations:
    ends = np.cumsum([0, *(stack.size // stack.shape[3] for stack in stacks)])
    if ends[-1] >= 2**31:
        raise ValueError("A JAX array of images can hold 2^31 pixels. Pass the images in a list.")
    pixels = jnp.concatenate([stack.reshape(-1, stack.shape[3]) for stack in stacks])
    locations = np.vstack(
        [tiles.locations(a.shape, end) for a, end in zip(stacks, ends, strict=False)]
    )
    steps = -(-len(locations) // tiles.BATCH)
    locations = tiles.padded(locations, steps * -(-len(locations) // steps)).reshape(steps, -1, 5)

    def step(sums: Equations, locations: Array) -> tuple[Equations, None]:
        return _add(sums, tiles.extract(pixels, locations, window, sums.counts.dtype), window), None

    return lax.scan(step, trees.varying_like(sums, pixels), jnp.asarray(locations, jnp.int32))[0]


@compiling.program("window")
def _solve(
    sums: Equations, shrinkage: Array | None, axis: Axis | None, window: int | None
) -> Filters:
    if shrinkage is not None:
        shrinkage = axes.first(shrinkage.astype(sums.counts.dtype), axis)
    return solving.solve(axes.add(sums, axis), shrinkage, window)
