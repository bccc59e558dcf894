"""A pixel's neighbourhood: the block that gives its class, and the taps that its filters read.

Arrays here have rows and columns as their last two axes, with a margin around the pixels of
interest. Results leave the margin out.
"""

import itertools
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
    """The block or the window, without the pixel itself."""
    if window is None:
        return tuple(filter(any, BLOCK))
    side = range(-(window // 2), window // 2 + 1)
    return tuple(filter(any, itertools.product(side, side)))


def margin(window: int | None) -> int:
    return max(max(tap) for tap in BLOCK + taps(window))


def at(padded: Array, offset: Offset, margin: int) -> Array:
    """Each pixel's neighbour at this offset."""
    (height, width), (row, column) = padded.shape[-2:], offset
    return padded[
        ..., margin + row : height - margin + row, margin + column : width - margin + column
    ]


def differences(padded: Array, offsets: tuple[Offset, ...], margin: int) -> list[Array]:
    center = at(padded, (0, 0), margin)
    return [at(padded, offset, margin) - center for offset in offsets]


def classes(luminance: Array, margin: int) -> Array:
    """A bit for each value of the block that is above its mean. Whole numbers compare exactly."""
    block = differences(luminance, BLOCK, margin)
    total = sum(block[1:], block[0])
    bits = [(len(block) * value > total).astype(jnp.int32) << i for i, value in enumerate(block)]
    return sum(bits[1:], bits[0])


def halved(padded: Array) -> Array:
    """Antialiased bicubic resampling, which uses up a margin of `HALVING_MARGIN`."""
    for axis in -2, -1:
        length = padded.shape[axis] - len(_CUBIC) + 1
        terms = [
            float(weight) * lax.slice_in_dim(padded, i, i + length, 2, axis)
            for i, weight in enumerate(_CUBIC)
        ]
        padded = sum(terms[1:], terms[0])
    return padded
