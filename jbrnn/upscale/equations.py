"""The normal equations of each class, added up over batches of tiles.

Data augmentation gives every block 16 forms: four rotations, each also flipped vertically, and each
of those as a negative. Only the rotations are computed. A flipped block has its original's products
in another order. A negative has the same products and the opposite bits, so only the lower half of
the classes is kept.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.upscale import blocks, grouping
from jbrnn.upscale.tiles import Tiles

HALF = blocks.CLASSES // 2


class Equations(NamedTuple):
    """For each fold and class, the sum of z z', where z is a block's taps and then its targets."""

    products: Array  # (2, HALF, taps + 4, taps + 4)
    counts: Array  # (2, HALF)


def empty(window: int | None, dtype: np.dtype) -> Equations:
    size = len(blocks.taps(window)) + 4
    return Equations(jnp.zeros((2, HALF, size, size), dtype), jnp.zeros((2, HALF), dtype))


def add(sums: Equations, tiles: Tiles, window: int | None) -> Equations:
    margin, border = blocks.margin(window), 2 * blocks.margin(window) + blocks.HALVING_MARGIN
    upright = blocks.halved(tiles.luminance), blocks.at(tiles.luminance, (0, 0), border), tiles[1]
    small, large, folds = (
        jnp.concatenate([jnp.rot90(a, k, (1, 2)) for k in range(4)]) for a in upright
    )
    center = blocks.at(small, (0, 0), margin)
    targets = [large[:, row::2, column::2] - center for row in (0, 1) for column in (0, 1)]
    values = jnp.stack(blocks.differences(small, blocks.taps(window), margin) + targets, axis=-1)
    labels = jnp.minimum(folds * HALF + _canonical_class(blocks.classes(small, margin)), 2 * HALF)
    size = values.shape[-1]
    products, counts = grouping.add_products(
        sums.products.reshape(-1, size, size), values.reshape(-1, size), labels.ravel()
    )
    counts = sums.counts + counts.reshape(2, HALF).astype(values.dtype)
    return Equations(products.reshape(sums.products.shape), counts)


def with_vertical_flips(sums: Equations, window: int | None) -> Equations:
    taps, classes = blocks.taps(window), jnp.arange(HALF)
    partners = _canonical_class((classes & 0x00F) << 8 | classes & 0x0F0 | classes >> 8)
    mirrors = [taps.index((-row, column)) for row, column in taps]
    order = np.array(mirrors + [len(taps) + i for i in (2, 3, 0, 1)])
    flipped = sums.products[:, partners[:, None, None], order[None, :, None], order[None, None]]
    return Equations(sums.products + flipped, sums.counts + sums.counts[:, partners])


def with_negatives(lower: Array) -> Array:
    return jnp.concatenate([lower, lower[::-1]])


def _canonical_class(classes: Array) -> Array:
    return jnp.minimum(classes, blocks.CLASSES - 1 - classes)
