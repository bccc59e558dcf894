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
    """Checks an image, or several along a first axis."""
    if isinstance(image, str | bytes) or hasattr(image, "__fspath__"):
        raise ValueError(f"{name} must be an array, not a path. Read it with PIL.Image.open.")
    if hasattr(image, "getbands") and image.mode.split(";")[0] not in _MODES:
        raise ValueError(f'{name} has mode {image.mode}. Pass {name}.convert("RGB"), or "RGBA".')
    image = checks.as_numbers(name, image)
    shape = image.shape[stacked:]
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
    if isinstance(image, np.ndarray) and image.dtype in PEAKS:
        return jax.device_put(image)
    return checks.place(image, checks.working_dtype(image))


def split(planes: Any) -> tuple[Any, Any]:
    """Channels, on the first axis, as the colours and the alpha channel or None."""
    return (planes, None) if len(planes) % 2 else (planes[:-1], planes[-1])


def luminance(colours: Any) -> Any:
    """A thousand times BT.601's, so that float32 holds an 8-bit image's exactly."""
    if len(colours) == 1:
        return 1000 * colours[0]
    return 299 * colours[0] + 587 * colours[1] + 114 * colours[2]
