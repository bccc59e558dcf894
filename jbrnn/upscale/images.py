"""What counts as an image: its shape, its range, its luminance and its alpha channel."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jbrnn.core import checks
from jbrnn.core.checks import Data, Values

PEAKS = {np.dtype("uint8"): 255, np.dtype("uint16"): 65535}  # Any other dtype's is 255.
MAX_CHANNELS = 4

_MODES = ("L", "LA", "RGB", "RGBA", "I", "F")  # Pillow's whose arrays hold intensities.


def checked(name: str, image: Data, *, stacked: bool = False) -> Values:
    """Returns an image as an array, or with `stacked` several along a first axis, or raises."""
    if isinstance(image, str | bytes) or hasattr(image, "__fspath__"):
        raise ValueError(f"{name} must be an array, not a path. Read it with PIL.Image.open.")
    if hasattr(image, "getbands") and image.mode.split(";")[0] not in _MODES:
        raise ValueError(f'{name} has mode {image.mode}. Pass {name}.convert("RGB"), or "RGBA".')
    image = checks.as_numbers(name, image)
    shape = image.shape
    if stacked:
        shape = shape[1:]
    if len(shape) not in (2, 3) or image.size == 0 or shape[2:] > (MAX_CHANNELS,):
        raise ValueError(
            f"{name} must have shape (height, width) or (height, width, channels), with at least "
            f"one pixel and 1 to 4 channels: grey, grey and alpha, RGB or RGBA. It has {shape}."
        )
    if isinstance(image, np.ndarray):
        image = image.astype(image.dtype.newbyteorder("="), copy=False)
        if image.dtype.kind == "f":
            checks.check_finite(name, image, None, "Fill it in.")
    return image


def placed(image: Values) -> Array:
    """Returns the image on the device. Only uint8 and uint16 are not converted to floats."""
    if isinstance(image, np.ndarray) and image.dtype in PEAKS:
        return jax.device_put(image)
    return checks.place(image, checks.working_dtype(image))


def split(planes: Any) -> tuple[Any, Any]:
    """Returns the colours, and the alpha channel or None, from channels along the first axis."""
    has_alpha = len(planes) % 2 == 0
    if has_alpha:
        return planes[:-1], planes[-1]
    return planes, None


def luminance(colours: Any) -> Any:
    """Computes 1,000 times BT.601's luminance, which float32 holds exactly for an 8-bit image."""
    if len(colours) == 1:
        return 1000 * colours[0]
    red, green, blue = colours
    return 299 * red + 587 * green + 114 * blue
