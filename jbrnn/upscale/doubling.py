"""Doubling an image with trained filters, and halving it as the training does."""

import math

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core import checks, rows
from jbrnn.core.checks import Data
from jbrnn.runtime import compiling, device
from jbrnn.upscale import blocks, images
from jbrnn.upscale.filters import Filters

_STRIP_PIXELS = 4096  # The pixels whose filters a CPU's cache holds at once.


@device.of_data
def apply(filters: Filters, image: Data, *, average: bool = False) -> Array:
    """Doubles an image's height and width. Every colour gets the filters of the luminance's class.

    Args:
        filters: The result of `upscale.fit`.
        image: (height, width), or (height, width, channels) for grey, grey and alpha, RGB or RGBA.
        average: Whether to average over the image's four rotations (a self-ensemble). It is more
            accurate, for four times the work.

    Returns:
        The image, (2 height, 2 width) or (2 height, 2 width, channels). uint8 and uint16 come back
        rounded, in their own dtype. Anything else comes back as floats, clipped to 0 to 1 if the
        image is within that, or else to 0 to 255 or its own wider range.

    >>> from jbrnn.upscale import fit
    >>> image = np.random.default_rng(0).integers(256, size=(16, 16), dtype=np.uint8)
    >>> large = apply(fit([image]), image)
    >>> large.shape, large.dtype.name
    ((32, 32), 'uint8')
    """
    if not isinstance(filters, Filters):
        kind = type(filters).__name__
        raise ValueError(f"filters must be the result of upscale.fit, not a {kind}.")
    checks.single(filters.status, "filters")
    checks.switch("average", average)
    image = images.checked("image", image)
    copies = 10 + 8 * average  # The working memory, in images of the size given.
    device.require_memory(
        copies * image.size * checks.working_dtype(image, filters.weights).itemsize,
        f"Doubling an image of shape {image.shape}",
        "Double it in parts that overlap by 8 pixels.",
    )
    return _apply(filters.weights, images.placed(image), filters.window, bool(average))


@device.of_data
def halve(image: Data) -> Array:
    """Halves an image by antialiased bicubic resampling, as `fit` does. Odd sides lose a pixel.

    Args:
        image: (height, width) or (height, width, channels), with at least 2 x 2 pixels.

    Returns:
        The image, (height // 2, width // 2) or (height // 2, width // 2, channels), with the dtype
        and range that `apply` would give it.

    >>> halve(np.tile(np.uint8([0, 0, 0, 0, 200, 200, 200, 200]), (2, 1))).tolist()
    [[0, 13, 187, 202]]
    """
    image = images.checked("image", image)
    if min(image.shape[:2]) < 2:
        raise ValueError(f"image must have at least 2 x 2 pixels, not shape {image.shape}.")
    return _halve(images.placed(image))


@compiling.program("window", "average")
def _apply(weights: Array, image: Array, window: int | None, average: bool) -> Array:
    if jnp.issubdtype(image.dtype, jnp.floating):
        dtype = checks.working_dtype(image)
    else:
        dtype = checks.working_dtype(weights)
    weights = weights.astype(dtype)
    colours, alpha = images.split(_planes(image, dtype))

    def double(planes: Array) -> Array:
        total = _double(weights, planes, window)
        if not average:
            return total
        for turns in 1, 2, 3:
            rotated = _double(weights, jnp.rot90(planes, turns, (1, 2)), window)
            total += jnp.rot90(rotated, -turns, (1, 2))
        return total / 4

    if alpha is None:
        return _like(image, double(colours))
    filled = _fill_transparent(colours, alpha, 2 * blocks.margin(window))
    return _like(image, jnp.concatenate([double(filled), double(alpha[None])]))


@compiling.program()
def _halve(image: Array) -> Array:
    height, width = (side // 2 * 2 for side in image.shape[:2])
    planes = _planes(image, checks.working_dtype(image))[:, :height, :width]
    return _like(image, blocks.halved(_mirror_pad(planes, blocks.HALVING_MARGIN)))


def _double(weights: Array, planes: Array, window: int | None) -> Array:
    """Replaces each pixel by four, from (channels, h, w) to (channels, 2 h, 2 w).

    Without the barriers XLA fuses the look-up of the filters with the interleaving of the four
    outputs, which takes up to three times as long on a GPU. There the channels share one look-up
    only if they are separate arrays. A CPU takes a strip of rows at a time.
    """
    chex.assert_shape(weights, (blocks.CLASSES, len(blocks.taps(window)), 4))
    channels, height, width = planes.shape
    margin = blocks.margin(window)
    padded = lax.optimization_barrier(_mirror_pad(planes, margin))
    if device.on_cpu():
        strip_height = math.ceil(_STRIP_PIXELS / width)
        channel_groups = 1
    else:
        strip_height = height
        channel_groups = channels

    def filtered(strip: Array, filters: Array) -> Array:
        """Computes the outputs, (channels, rows, w, 4), by filters of shape (rows, w, taps, 4)."""
        outputs = blocks.at(strip, (0, 0), margin)[..., None]
        for i, tap in enumerate(blocks.differences(strip, blocks.taps(window), margin)):
            outputs += tap[..., None] * filters[None, :, :, i]
        return outputs

    def of_rows(numbers: Array) -> Array:
        """Computes the outputs of consecutive rows, (rows, channels, w, 4)."""
        strip = lax.dynamic_slice_in_dim(padded, numbers[0], len(numbers) + 2 * margin, axis=1)
        classes = lax.optimization_barrier(blocks.classes(images.luminance(strip), margin))
        filters = weights.at[classes].get(mode="promise_in_bounds", wrap_negative_indices=False)
        outputs = [filtered(group, filters) for group in jnp.split(strip, channel_groups)]
        return jnp.concatenate(lax.optimization_barrier(outputs)).swapaxes(0, 1)

    outputs = rows.each(of_rows, jnp.arange(height, dtype=jnp.int32), chunk=strip_height)
    interleaved = outputs.reshape(height, channels, width, 2, 2).transpose(1, 0, 3, 2, 4)
    return interleaved.reshape(channels, 2 * height, 2 * width)


def _fill_transparent(colours: Array, alpha: Array, radius: int) -> Array:
    """Gives transparent pixels the mean colour of the visible ones nearby, or theirs would show."""

    def box_sum(planes: Array) -> Array:
        side = 2 * radius + 1
        by_column = lax.reduce_window(planes, 0.0, lax.add, (1, side, 1), (1, 1, 1), "SAME")
        return lax.reduce_window(by_column, 0.0, lax.add, (1, 1, side), (1, 1, 1), "SAME")

    alpha = jnp.maximum(alpha, 0)[None]
    total_alpha = box_sum(alpha)
    is_filled = (alpha == 0) & (total_alpha > 0)
    mean_colours = box_sum(alpha * colours) / jnp.where(is_filled, total_alpha, 1)
    return jnp.where(is_filled, mean_colours, colours)


def _mirror_pad(planes: Array, margin: int) -> Array:
    return jnp.pad(planes, ((0, 0), (margin, margin), (margin, margin)), "symmetric")


def _planes(image: Array, dtype: np.dtype) -> Array:
    """Returns the image with its channels first, (channels, height, width)."""
    return jnp.moveaxis(jnp.atleast_3d(image), 2, 0).astype(dtype)


def _like(image: Array, planes: Array) -> Array:
    """Returns planes in the layout, range and dtype of an image."""
    if image.ndim == 2:
        result = planes[0]
    else:
        result = jnp.moveaxis(planes, 0, 2)
    if image.dtype in images.PEAKS:
        return jnp.round(result).clip(0, images.PEAKS[image.dtype]).astype(image.dtype)
    finite = jnp.nan_to_num(image.astype(result.dtype))
    lowest = finite.min(initial=0)
    highest = jnp.where(finite.max() > 1, finite.max(initial=255), 1)
    return result.clip(lowest, highest)
