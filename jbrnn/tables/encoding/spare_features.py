"""Features that are always 0, which give similar tables one shape and so one compilation.

Two samples of a table differ in their rare categories, as its folds do. So where a category is
rare, the features are filled up to a round number, just as the rows are.

A column whose features form a term of their own must keep their positions too. Such a column is a
block, with spare features of its own, and the blocks come first. All other indicators are one pool.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jbrnn.tables.encoding.encoder import Encoder

MANY = 30  # A column with more categories than this is a block.

_RARE = 5  # A category of fewer distinct rows than this may be absent from a fold.


class Widths(NamedTuple):
    """How many features each block has, and the pool, with the spare ones."""

    blocks: dict[str, int]
    pool: int

    @classmethod
    def of(cls, encoder: Encoder) -> "Widths":
        blocks = {name: _width(encoder, name) for name in encoder.categories}
        blocks = {name: n for name, n in blocks.items() if n > MANY or name in encoder.fixed}
        others = len(encoder.numeric) + sum(blocks.values()) + len(encoder.codes)
        return cls(blocks, len(encoder.sources) - others)


def with_blocks_first(encoder: Encoder, like: Widths | None = None) -> Encoder:
    """Returns the encoder with its categories in that order. `like` may name more blocks."""
    blocks = {*Widths.of(encoder).blocks, *(like.blocks if like else ())}
    names = sorted(encoder.categories, key=lambda name: name not in blocks)
    return dataclasses.replace(encoder, categories={n: encoder.categories[n] for n in names})


def rounded(encoder: Encoder, raw: np.ndarray) -> Widths:
    """Returns the widths for an encoder whose distinct training rows have these features."""
    widths = Widths.of(encoder)

    def has_rare(name: str) -> bool:
        indicators = raw[:, encoder.positions[name][: len(encoder.categories[name])]]
        return bool(np.any(np.sum(indicators == 1, axis=0) < _RARE))

    uncertain = {
        name for name in encoder.categories if name not in encoder.fixed and has_rare(name)
    }
    blocks = {name: _round(n) if name in uncertain else n for name, n in widths.blocks.items()}
    pool = _round(widths.pool) if uncertain.difference(blocks) else widths.pool
    # A fit treats a table that is about as wide as it is long in another way.
    is_narrow = 2 * (len(encoder.numeric) + pool) <= len(raw)
    return Widths(blocks, pool if is_narrow else widths.pool)


def filled_up(encoder: Encoder, raw: np.ndarray, widths: Widths) -> tuple[Encoder, np.ndarray]:
    """Returns an encoder of at least these widths, and the same rows' features for it."""
    blocks = [name for name in widths.blocks if name in encoder.categories]
    lacking = {name: widths.blocks[name] - _width(encoder, name) for name in blocks}
    spare = {name: count for name, count in lacking.items() if count > 0}
    wider = dataclasses.replace(encoder, spare_categories=spare)
    wider = dataclasses.replace(wider, spare=max(0, widths.pool - Widths.of(wider).pool))
    if len(wider.sources) == len(encoder.sources):
        return encoder, raw
    features = np.zeros((len(raw), len(wider.sources)))
    features[:, [not source.is_spare for source in wider.sources]] = raw
    return wider, features


def _width(encoder: Encoder, name: str) -> int:
    """Returns how many features stand for a column's categories, spare ones included."""
    indicated = max(0, len(encoder.categories[name]) - (name in encoder.fixed))
    return indicated + encoder.spare_categories.get(name, 0)


def _round(width: int) -> int:
    """Returns 16 or 32 up to MANY, and beyond it a multiple of 32 or up to a quarter more."""
    step = 16 if width <= MANY else max(32, 2 ** (width.bit_length() - 3))
    return max(-(-width // step) * step, 64 if width > MANY else 0)
