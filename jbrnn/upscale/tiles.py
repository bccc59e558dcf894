"""Training images of any size, as batches of one shape. Each batch is a step of the training.

The host tiles its own images, so that one compilation serves them all. The same arithmetic tiles
JAX arrays on the device.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jbrnn.upscale import blocks, images

SIDE = 32  # Of a tile, in pixels of the halved image.
BATCH = 64

_CELL = 8  # The side of a square of the checkerboard whose two colours are the folds.


class Tiles(NamedTuple):
    luminance: Any  # Of the large image, from 0 to 255, with the margin that the blocks need.
    folds: Any  # (tiles, SIDE, SIDE): 0 or 1, or 2 for a block that is outside or transparent.


def locations(shape: tuple[int, ...], first: int = 0) -> np.ndarray:
    """For each tile of a stack of images: its image's first pixel, height, width, top and left."""
    count, height, width = shape[:3]
    starts = first + height * width * np.arange(count)
    corners = (np.arange(0, side // 2, SIDE) for side in (height, width))
    return np.stack(np.meshgrid(starts, height, width, *corners), axis=-1).reshape(-1, 5)


def extract(pixels: Any, locations: Any, window: int | None, dtype: np.dtype) -> Tiles:
    """Tiles out of concatenated images, (pixels, channels). An odd side loses a pixel."""
    xp = pixels.__array_namespace__()
    start, height, width, top, left = (locations[:, i, None, None] for i in range(5))
    border = 2 * blocks.margin(window) + blocks.HALVING_MARGIN
    span = np.arange(-border, 2 * SIDE + border, dtype=np.int32)

    def mirrored(index: Any, side: Any) -> Any:
        period = side // 2 * 4
        return xp.minimum(index % period, period - 1 - index % period)

    rows = mirrored(2 * top + span[None, :, None], height)
    columns = mirrored(2 * left + span[None, None], width)
    planes = xp.moveaxis(xp.take(pixels, start + rows * width + columns, axis=0), -1, 0)
    colours, alpha = images.split(planes.astype(dtype))
    luminance = images.luminance(colours) * (255 / images.PEAKS.get(pixels.dtype, 255) / 1000)

    span = np.arange(SIDE, dtype=np.int32)
    rows, columns = top + span[None, :, None], left + span[None, None]
    counted = (rows < height // 2) & (columns < width // 2)
    if alpha is not None:
        counted &= alpha[:, border:-border:2, border:-border:2] != 0
    return Tiles(luminance, xp.where(counted, (rows // _CELL + columns // _CELL) % 2, 2))


def batches(stacks: Iterable[np.ndarray], window: int | None, dtype: np.dtype) -> Iterator[Tiles]:
    """Full batches from host images, (count, height, width, channels), holding one at a time."""
    pending, room = [], BATCH
    for image in (image for stack in stacks for image in stack):
        pixels = np.ascontiguousarray(image).reshape(-1, image.shape[2])
        remaining = locations((1, *image.shape))
        while len(remaining):
            taken, remaining = remaining[:room], remaining[room:]
            pending.append(extract(pixels, taken, window, dtype))
            if not (room := room - len(taken)):
                yield _concatenated(pending, dtype)
                pending, room = [], BATCH
    if pending:
        padding = extract(np.zeros((4, 1)), padded(locations((0, 0, 0)), room), window, dtype)
        yield _concatenated([*pending, padding], dtype)


def padded(locations: np.ndarray, count: int) -> np.ndarray:
    """Padded to `count` with tiles that lie outside any image."""
    return np.vstack([locations, np.tile([0, 2, 2, 1, 1], (count - len(locations), 1))])


def _concatenated(parts: list[Tiles], dtype: np.dtype) -> Tiles:
    luminance, folds = zip(*parts, strict=True)
    return Tiles(np.concatenate(luminance, dtype=dtype), np.concatenate(folds, dtype=np.int32))
