"""Made-up images, and the upscaling written out in NumPy, a block at a time."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy import ndimage

from jbrnn import upscale


def scene(seed, height=96, width=80):
    """Soft shapes with sharp edges, and a little noise."""
    rng = np.random.default_rng(seed)
    first, second = ndimage.gaussian_filter(rng.normal(size=(2, height, width)), (0, 4, 4))
    shades = 128 + 60 * np.tanh(6 * first / first.std()) + 15 * second / second.std()
    return (shades + rng.normal(size=shades.shape)).clip(0, 255)


TRAINING = [scene(0), scene(1, 71, 133), scene(2, 7, 5)]


@functools.cache
def filters(window=None):
    return upscale.fit(TRAINING, window=window)


def resized(image, height, width):
    found = Image.fromarray(image.astype("f4")).resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(found, float)


def blocks(small, window=None):
    """Each pixel's class, and its taps less its own value."""
    around = sliding_window_view(np.pad(small, 3, "symmetric"), (7, 7))
    around = (around - small[..., None, None]).reshape(-1, 7, 7)
    block = around[:, 2:5, 2:6].reshape(-1, 12)
    classes = (block > block.mean(axis=1, keepdims=True)) @ 2 ** np.arange(12)
    if window is None:
        return classes, np.delete(block, 5, axis=1)
    square = slice(3 - window // 2, 4 + window // 2)
    return classes, np.delete(around[:, square, square].reshape(len(block), -1), window**2 // 2, 1)


def doubled(weights, small, window=None, luminance=None):
    classes = blocks(small if luminance is None else luminance)[0]
    changes = np.einsum("nt,nto->no", blocks(small, window)[1], np.asarray(weights)[classes])
    large = small[..., None, None] + changes.reshape(*small.shape, 2, 2)
    return large.swapaxes(1, 2).reshape(2 * len(small), -1).clip(0, 255)


def examples(images, window=None):
    """The classes, taps and targets of all 16 forms of each image."""
    found = []
    for image in images:
        large = image[: len(image) // 2 * 2, : image.shape[1] // 2 * 2]
        forms = [np.rot90(a, turn) for a in (large, large[::-1]) for turn in range(4)]
        for form in *forms, *(255 - a for a in forms):
            kernel = np.array([-3, -9, 29, 111, 111, 29, -9, -3]) / 256
            around = sliding_window_view(np.pad(form, 3, "symmetric"), (8, 8))[::2, ::2]
            small = around @ kernel @ kernel
            targets = form.reshape(len(small), 2, -1, 2).swapaxes(1, 2) - small[..., None, None]
            found.append((*blocks(small, window), targets.reshape(-1, 4)))
    return [np.concatenate(parts) for parts in zip(*found, strict=True)]
