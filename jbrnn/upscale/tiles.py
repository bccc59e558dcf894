"""Training images of any size, as batches of one shape. Each batch is a step of the training.

The host tiles its own images, so that one compilation serves them all. The same arithmetic tiles
JAX arrays on the device.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jbrnn.upscale import blocks, images

SIDE = 32  # Of a tile, in pixels of the halved image.
BATCH = 64  # Tiles.
LEFT_OUT = 2  # In place of a fold, for a block that is outside its image or transparent.

_CELL = 8  # The side of a square of the checkerboard whose two colours are the folds.
_NOWHERE = (0, 2, 2, 1, 1)  # The location of a tile that lies beyond an image of 2 x 2 pixels.


class Tiles(NamedTuple):
    """Square pieces of the training images, in arrays of NumPy or of JAX.

    Attributes:
        luminance: That of the large image, from 0 to 255, with the margin that the blocks need.
        folds: For each pixel of the halved image 0, 1 or `LEFT_OUT`, (tiles, SIDE, SIDE).
    """

    luminance: Any
    folds: Any


def locations(shape: tuple[int, ...], first_pixel: int = 0) -> np.ndarray:
    """Returns where each tile of a stack of images lies, (tiles, 5).

    A location is the number of its image's first pixel, that image's height and width, and the
    tile's top and left in the halved image.

    Args:
        shape: The stack's, which starts with (count, height, width).
        first_pixel: The number of the stack's first pixel, among those of other stacks.
    """
    count, height, width = shape[:3]
    starts = first_pixel + height * width * np.arange(count)
    tops = np.arange(0, height // 2, SIDE)
    lefts = np.arange(0, width // 2, SIDE)
    return np.stack(np.meshgrid(starts, height, width, tops, lefts), axis=-1).reshape(-1, 5)


def nowhere(count: int) -> np.ndarray:
    """Returns the locations of tiles whose blocks are all left out, to fill up a batch."""
    return np.tile(_NOWHERE, (count, 1))


def extract(pixels: Any, locations: Any, window: int | None, dtype: np.dtype) -> Tiles:
    """Cuts tiles out of concatenated images, (pixels, channels). An odd side loses a pixel."""
    xp = pixels.__array_namespace__()
    start, height, width, top, left = (locations[:, i, None, None] for i in range(5))

    def mirrored(index: Any, side: Any) -> Any:
        """Reflects positions beyond an image's borders back into it."""
        period = side // 2 * 4
        return xp.minimum(index % period, period - 1 - index % period)

    border = blocks.margin_before_halving(window)
    span = np.arange(-border, 2 * SIDE + border, dtype=np.int32)
    rows = mirrored(2 * top + span[None, :, None], height)
    columns = mirrored(2 * left + span[None, None], width)
    planes = xp.moveaxis(xp.take(pixels, start + rows * width + columns, axis=0), -1, 0)
    colours, alpha = images.split(planes.astype(dtype))
    peak = images.PEAKS.get(pixels.dtype, 255)
    luminance = images.luminance(colours) * (255 / peak / 1000)

    halved_span = np.arange(SIDE, dtype=np.int32)
    halved_rows = top + halved_span[None, :, None]
    halved_columns = left + halved_span[None, None]
    is_counted = (halved_rows < height // 2) & (halved_columns < width // 2)
    if alpha is not None:
        is_counted &= alpha[:, border:-border:2, border:-border:2] != 0
    checkerboard = (halved_rows // _CELL + halved_columns // _CELL) % 2
    return Tiles(luminance, xp.where(is_counted, checkerboard, LEFT_OUT))


def batches(stacks: Iterable[np.ndarray], window: int | None, dtype: np.dtype) -> Iterator[Tiles]:
    """Yields full batches from host images, (count, height, width, channels).

    It holds on to only one image at a time.
    """
    pending = []
    free_places = BATCH
    for image in itertools.chain.from_iterable(stacks):
        pixels = np.ascontiguousarray(image).reshape(-1, image.shape[2])
        remaining = locations((1, *image.shape))
        while len(remaining):
            taken, remaining = np.split(remaining, [free_places])
            pending.append(extract(pixels, taken, window, dtype))
            free_places -= len(taken)
            if free_places == 0:
                yield _concatenated(pending, dtype)
                pending = []
                free_places = BATCH
    if pending:
        pending.append(extract(np.zeros((4, 1)), nowhere(free_places), window, dtype))
        yield _concatenated(pending, dtype)


def _concatenated(parts: list[Tiles], dtype: np.dtype) -> Tiles:
    return Tiles(
        luminance=np.concatenate([part.luminance for part in parts], dtype=dtype),
        folds=np.concatenate([part.folds for part in parts], dtype=np.int32),
    )
