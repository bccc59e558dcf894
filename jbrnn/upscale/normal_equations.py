"""The normal equations of each class, added up over batches of tiles.

Data augmentation gives every block 16 forms: four rotations, each also flipped vertically, and each
of those as a negative. Only the rotations are computed. A flipped block has its original's products
in another order. A negative has the same products and the opposite bits, so only the lower half of
the classes is kept.
"""

from typing import NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.upscale import blocks, segment_products
from jbrnn.upscale.tiles import SIDE, Tiles

HALF = blocks.CLASSES // 2


class Equations(NamedTuple):
    """The normal equations of each of the two folds and each class in the lower half.

    Attributes:
        products: The sum of z z', where z is a block's taps and then its four targets, all less the
            pixel's own value, (2, HALF, taps + 4, taps + 4).
        counts: How many blocks that sum is over, (2, HALF).
    """

    products: Array
    counts: Array


def empty(window: int | None, dtype: np.dtype) -> Equations:
    """Returns the equations of no blocks."""
    size = len(blocks.taps(window)) + 4
    return Equations(jnp.zeros((2, HALF, size, size), dtype), jnp.zeros((2, HALF), dtype))


def add(sums: Equations, tiles: Tiles, window: int | None) -> Equations:
    """Adds the blocks of these tiles, each in its four rotations."""
    chex.assert_shape(tiles.folds, (len(tiles.luminance), SIDE, SIDE))
    margin = blocks.margin(window)
    border = blocks.margin_before_halving(window)
    small = _in_four_rotations(blocks.halved(tiles.luminance))
    large = _in_four_rotations(blocks.at(tiles.luminance, (0, 0), border))
    folds = _in_four_rotations(tiles.folds)

    center = blocks.at(small, (0, 0), margin)
    taps = blocks.differences(small, blocks.taps(window), margin)
    targets = [large[:, row::2, column::2] - center for row in (0, 1) for column in (0, 1)]
    values = jnp.stack(taps + targets, axis=-1)

    # A label numbers the pairs of a fold and a class. Blocks that are left out get the one after.
    classes = _in_lower_half(blocks.classes(small, margin))
    labels = jnp.minimum(folds * HALF + classes, 2 * HALF)
    size = values.shape[-1]
    products, counts = segment_products.add_products(
        sums.products.reshape(-1, size, size), values.reshape(-1, size), labels.ravel()
    )
    return Equations(
        products=products.reshape(sums.products.shape),
        counts=sums.counts + counts.reshape(2, HALF).astype(values.dtype),
    )


def with_vertical_flips(sums: Equations, window: int | None) -> Equations:
    """Adds the equations of the same blocks upside down.

    A flip swaps the four bits of the block's top row with those of its bottom row. It also swaps
    each tap with its mirror image, and the upper two targets with the lower two.
    """
    classes = jnp.arange(HALF)
    flipped_classes = _in_lower_half((classes & 0x00F) << 8 | classes & 0x0F0 | classes >> 8)
    taps = blocks.taps(window)
    flipped_taps = [taps.index((-row, column)) for row, column in taps]
    flipped_targets = [len(taps) + i for i in (2, 3, 0, 1)]
    order = np.array(flipped_taps + flipped_targets)
    flipped_products = sums.products[
        :, flipped_classes[:, None, None], order[None, :, None], order[None, None]
    ]
    return Equations(
        products=sums.products + flipped_products,
        counts=sums.counts + sums.counts[:, flipped_classes],
    )


def with_negatives(lower_half: Array) -> Array:
    """Returns values for all classes, from those of the lower half."""
    return jnp.concatenate([lower_half, lower_half[::-1]])


def _in_lower_half(classes: Array) -> Array:
    """Returns each class or its negative, whichever is lower."""
    return jnp.minimum(classes, blocks.CLASSES - 1 - classes)


def _in_four_rotations(squares: Array) -> Array:
    return jnp.concatenate([jnp.rot90(squares, turns, (1, 2)) for turns in range(4)])
