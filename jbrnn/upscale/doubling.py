"""Doubling an image with trained filters, and halving it as the training does."""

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
    device.require_memory(
        image.size * (10 + 8 * average) * checks.working_dtype(image, filters.weights).itemsize,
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
    floating = jnp.issubdtype(image.dtype, jnp.floating)
    weights = weights.astype(checks.working_dtype(image if floating else weights))
    colours, alpha = images.split(_planes(image, weights.dtype))

    def double(planes: Array) -> Array:
        rotations = range(4 if average else 1)
        rotated = (_double(weights, jnp.rot90(planes, k, (1, 2)), window) for k in rotations)
        back = [jnp.rot90(large, -k, (1, 2)) for k, large in enumerate(rotated)]
        return sum(back[1:], back[0]) / len(rotations)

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
    """(channels, h, w) to (channels, 2 h, 2 w).

    Without the barriers XLA fuses the look-up with the interleaving of the four outputs, which
    takes up to three times as long on a GPU. There the channels share one look-up only if they are
    separate arrays.
    """
    (channels, height, width), margin = planes.shape, blocks.margin(window)
    padded = lax.optimization_barrier(_mirror_pad(planes, margin))

    def filtered(part: Array, selected: Array) -> Array:
        large = blocks.at(part, (0, 0), margin)[..., None]
        for i, tap in enumerate(blocks.differences(part, blocks.taps(window), margin)):
            large += tap[..., None] * selected[None, :, :, i]
        return large

    def strip(indices: Array) -> Array:
        part = lax.dynamic_slice_in_dim(padded, indices[0], len(indices) + 2 * margin, axis=1)
        classes = lax.optimization_barrier(blocks.classes(images.luminance(part), margin))
        selected = weights.at[classes].get(mode="promise_in_bounds", wrap_negative_indices=False)
        groups = jnp.split(part, 1 if device.on_cpu() else channels)
        large = lax.optimization_barrier([filtered(group, selected) for group in groups])
        return jnp.concatenate(large).swapaxes(0, 1)

    chunk = -(-_STRIP_PIXELS // width) if device.on_cpu() else height
    large = rows.each(strip, jnp.arange(height, dtype=jnp.int32), chunk=chunk)
    large = large.reshape(height, channels, width, 2, 2).transpose(1, 0, 3, 2, 4)
    return large.reshape(channels, 2 * height, 2 * width)


def _fill_transparent(colours: Array, alpha: Array, radius: int) -> Array:
    """Gives transparent pixels the colour of the visible ones nearby, or theirs would show."""

    def box_sum(planes: Array) -> Array:
        for sides in (1, 2 * radius + 1, 1), (1, 1, 2 * radius + 1):
            planes = lax.reduce_window(planes, 0.0, lax.add, sides, (1, 1, 1), "SAME")
        return planes

    alpha = jnp.maximum(alpha, 0)[None]
    total_alpha = box_sum(alpha)
    hidden = (alpha == 0) & (total_alpha > 0)
    return jnp.where(hidden, box_sum(alpha * colours) / jnp.where(hidden, total_alpha, 1), colours)


def _mirror_pad(planes: Array, margin: int) -> Array:
    return jnp.pad(planes, ((0, 0), (margin, margin), (margin, margin)), "symmetric")


def _planes(image: Array, dtype: np.dtype) -> Array:
    return jnp.moveaxis(jnp.atleast_3d(image), 2, 0).astype(dtype)


def _like(image: Array, planes: Array) -> Array:
    """Planes in the layout, range and dtype of an image."""
    result = planes[0] if image.ndim == 2 else jnp.moveaxis(planes, 0, 2)
    if image.dtype in images.PEAKS:
        return jnp.round(result).clip(0, images.PEAKS[image.dtype]).astype(image.dtype)
    clean = jnp.nan_to_num(image.astype(result.dtype))
    return result.clip(clean.min(initial=0), jnp.where(clean.max() > 1, clean.max(initial=255), 1))
