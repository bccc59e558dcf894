"""Training: checks the images, and feeds them to the compiled steps."""

import collections
import itertools
import math
import numbers
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core import axes, checks, trees
from jbrnn.core.axes import Axis
from jbrnn.core.checks import Data, Values
from jbrnn.runtime import compiling, device
from jbrnn.upscale import blocks, normal_equations, tiles
from jbrnn.upscale.filters import Filters
from jbrnn.upscale.images import MAX_CHANNELS, checked
from jbrnn.upscale.normal_equations import Equations
from jbrnn.upscale.shrinkage import solve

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
    window = _checked_window(window)
    axis = axes.named(axis_name, 1)
    if shrinkage is not None:
        checks.within("shrinkage", shrinkage, 0)
    stacks = _stacks(images)
    first = next(stacks, None)
    if first is None:
        raise ValueError("images must hold an image of at least 2 x 2 pixels.")
    dtype = checks.working_dtype(first)
    sums = _normal_equations(itertools.chain([first], stacks), window, dtype)
    if shrinkage is not None:
        shrinkage = checks.place(shrinkage, dtype)
    return _solve(sums, shrinkage, axis, window)


def _checked_window(window: int | None) -> int | None:
    if window is None:
        return None
    if not isinstance(window, numbers.Integral) or window not in blocks.WINDOWS:
        raise ValueError(
            f"window must be one of {blocks.WINDOWS}, or None for the 4 x 3 block, not {window!r}."
        )
    return int(window)


def _stacks(images: Iterable[Data] | Data) -> Iterator[Values]:
    """Yields checked stacks, (count, height, width, channels). A single image is a stack of one.

    Images that are too small to be halved are left out.
    """
    for name, image, is_stack in _named(images):
        image = checked(name, image, stacked=is_stack)
        shape = image.shape
        if not is_stack:
            shape = (1, *shape)
        count, height, width = shape[:3]
        if min(height, width) >= 2:
            yield image.reshape(count, height, width, -1)


def _named(images: Any) -> Iterator[tuple[str, Data, bool]]:
    """Yields each image or stack with its name for messages, and whether it is a stack.

    An array with three axes is one image if its last axis is short enough to hold channels.
    """
    shape = getattr(images, "shape", None)
    if shape is not None:
        yield "images", images, len(shape) > 3 or shape[2:] > (MAX_CHANNELS,)
    elif isinstance(images, str | bytes) or not isinstance(images, Iterable):
        yield "images", images, False
    else:
        for i, image in enumerate(images):
            yield f"images[{i}]", image, False


def _normal_equations(stacks: Iterable[Any], window: int | None, dtype: np.dtype) -> Equations:
    """Adds up the equations of all stacks. Each is cut into tiles where it lies."""
    sums = _empty(window, dtype)
    for are_on_device, run in itertools.groupby(stacks, lambda stack: isinstance(stack, Array)):
        if are_on_device:
            for group in _groups(run):
                sums = _add_stacks(sums, group, window)
        else:
            for batch in tiles.batches(run, window, dtype):
                # Waiting for the step before keeps batches from piling up on the device.
                sums = _add_batch(jax.block_until_ready(sums), jax.device_put(batch), window)
    return sums


def _groups(stacks: Iterable[Array]) -> Iterator[list[Array]]:
    """Yields lists of stacks whose pixels can be concatenated, a bounded amount at a time."""
    buffers: dict[tuple, list[Array]] = collections.defaultdict(list)
    for stack in stacks:
        pixel_format = (stack.dtype, stack.shape[3])
        buffer = buffers[pixel_format]
        buffer.append(stack)
        if len(buffer) == _BUFFER_IMAGES or sum(each.size for each in buffer) >= _BUFFER_PIXELS:
            yield buffers.pop(pixel_format)
    yield from buffers.values()


_empty = compiling.program("window", "dtype")(normal_equations.empty)


@compiling.program("window", donate=["sums"])
def _add_batch(sums: Equations, batch: tiles.Tiles, window: int | None) -> Equations:
    return normal_equations.add(sums, batch, window)


@compiling.program("window", donate=["sums"])
def _add_stacks(sums: Equations, stacks: list[Array], window: int | None) -> Equations:
    """Adds JAX arrays to the equations, in a loop over batches that are cut out on the device."""
    locations = jnp.asarray(_locations_by_batch([stack.shape for stack in stacks]), jnp.int32)
    pixels = jnp.concatenate([stack.reshape(-1, stack.shape[3]) for stack in stacks])

    def step(sums: Equations, locations: Array) -> tuple[Equations, None]:
        batch = tiles.extract(pixels, locations, window, sums.counts.dtype)
        return _add_batch(sums, batch, window), None

    sums, _ = lax.scan(step, trees.varying_like(sums, pixels), locations)
    return sums


def _locations_by_batch(shapes: list[tuple[int, ...]]) -> np.ndarray:
    """Returns the locations of the stacks' tiles in batches of equal size, (batches, tiles, 5)."""
    sizes = [math.prod(shape[:3]) for shape in shapes]
    if sum(sizes) >= 2**31:
        raise ValueError("A JAX array of images can hold 2^31 pixels. Pass the images in a list.")
    first_pixels = np.cumsum([0, *sizes[:-1]])
    locations = np.vstack(list(map(tiles.locations, shapes, first_pixels)))
    batches = math.ceil(len(locations) / tiles.BATCH)
    padding = tiles.nowhere(-len(locations) % batches)
    return np.vstack([locations, padding]).reshape(batches, -1, 5)


@compiling.program("window")
def _solve(
    sums: Equations, shrinkage: Array | None, axis: Axis | None, window: int | None
) -> Filters:
    if shrinkage is not None:
        shrinkage = axes.first(shrinkage.astype(sums.counts.dtype), axis)
    return solve(axes.add(sums, axis), shrinkage, window)
