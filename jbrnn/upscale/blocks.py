"""A pixel's neighbourhood: the block that gives its class, and the taps that its filters read.

Arrays here have rows and columns as their last two axes, with a margin around the pixels of
interest. Results leave the margin out.
"""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Offset: TypeAlias = tuple[int, int]

BLOCK = tuple(itertools.product((-1, 0, 1), (-1, 0, 1, 2)))  # From the class's lowest bit.
CLASSES = 2 ** len(BLOCK)
WINDOWS = (3, 5, 7)

# Keys' kernel with a = -0.5, twice as wide.
_CUBIC = np.array([-3, -9, 29, 111, 111, 29, -9, -3]) / 256
HALVING_MARGIN = len(_CUBIC) // 2 - 1


def taps(window: int | None) -> tuple[Offset, ...]:
    """Returns the offsets that a filter reads: the block or the window, less the pixel itself."""
    offsets: Iterable[Offset] = BLOCK
    if window is not None:
        side = range(-(window // 2), window // 2 + 1)
        offsets = itertools.product(side, side)
    return tuple(offset for offset in offsets if offset != (0, 0))


def margin(window: int | None) -> int:
    """Returns how far the block and the taps reach beyond a pixel."""
    return max(max(offset) for offset in BLOCK + taps(window))


def margin_before_halving(window: int | None) -> int:
    """Returns the margin that a large image needs, for its half to have the `margin`."""
    return 2 * margin(window) + HALVING_MARGIN


def at(padded: Array, offset: Offset, margin: int) -> Array:
    """Returns each pixel's neighbour at this offset."""
    height, width = padded.shape[-2:]
    down, right = offset
    rows = slice(margin + down, height - margin + down)
    columns = slice(margin + right, width - margin + right)
    return padded[..., rows, columns]


def differences(padded: Array, offsets: tuple[Offset, ...], margin: int) -> list[Array]:
    """Returns, for each offset, the neighbours' values less the pixels' own."""
    center = at(padded, (0, 0), margin)
    return [at(padded, offset, margin) - center for offset in offsets]


def classes(luminance: Array, margin: int) -> Array:
    """Computes each pixel's class, which has a bit for each value of the block above its mean.

    The comparison multiplies the value and does not divide the sum, so whole numbers stay exact.
    """
    block = differences(luminance, BLOCK, margin)
    total = functools.reduce(operator.add, block)
    bits = [(len(block) * value > total).astype(jnp.int32) << i for i, value in enumerate(block)]
    return functools.reduce(operator.add, bits)


def halved(padded: Array) -> Array:
    """Halves by antialiased bicubic resampling, which uses up a margin of `HALVING_MARGIN`."""
    for axis in -2, -1:
        length = padded.shape[axis] - len(_CUBIC) + 1
        terms = [
            float(weight) * lax.slice_in_dim(padded, i, i + length, stride=2, axis=axis)
            for i, weight in enumerate(_CUBIC)
        ]
        padded = functools.reduce(operator.add, terms)
    return padded
