"""The sparse matrix W = [Z_1 ... Z_T, X] that takes the effects of all levels to the rows.

    grouping   The effects of one random term or of one fixed factor: k for each of L levels.
    node       One of those effects, for all q outputs. They are numbered by grouping, then by
               level, and last by coefficient.
    slot       A row's entry in W for one coefficient of one grouping. Each row has K in all.

Effects are (nodes, q, c) and values by row are (n, q, c), for any number c of columns.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import trees
from jbrnn.core.trees import pytree, static
from jbrnn.kernels.groupings import NO_EFFECT, Slot


@dataclasses.dataclass(frozen=True)
class Grouping:
    """Where a grouping lies.

    Attributes:
        term: The position of its kernel among the terms, or None for a fixed factor.
        levels: L. Some may only fill it up.
        first_node, first_slot: Its place among all nodes, and among a row's slots.
    """

    term: int | None
    slots: tuple[Slot, ...]
    levels: int
    first_node: int
    first_slot: int

    @property
    def width(self) -> int:
        """k"""
        return len(self.slots)

    @property
    def end_node(self) -> int:
        return self.first_node + self.levels * self.width

    @property
    def slot_numbers(self) -> range:
        return range(self.first_slot, self.first_slot + self.width)

    def of(self, effects: Array) -> Array:
        """Returns its own part of all effects, by level, (L, k q, c)."""
        by_node = effects[self.first_node : self.end_node]
        return by_node.reshape(self.levels, self.width * effects.shape[1], effects.shape[2])

    def pairs_of_nodes(self, first: Any, second: Any) -> tuple[Any, Any]:
        """Returns all k x k pairs of nodes for some pairs of levels, as two flat arrays."""
        coefficients = np.indices((self.width, self.width), np.int32).reshape(2, 1, -1)
        return (
            (self.first_node + self.width * first[:, None] + coefficients[0]).ravel(),
            (self.first_node + self.width * second[:, None] + coefficients[1]).ravel(),
        )


def joined(by_grouping: list[Array], q: int) -> Array:
    """Undoes `Grouping.of` for all groupings."""
    return jnp.concatenate([part.reshape(-1, q, part.shape[2]) for part in by_grouping])


class Design(NamedTuple):
    """W for some rows.

    Attributes:
        nodes, values: Each slot's, (K, n). A slot without an effect has the value 0.
        of_new_levels: Like `values`, for the slots whose level the fit does not know.
    """

    nodes: Array
    values: Array
    of_new_levels: Array

    def times(self, effects: Array) -> Array:
        """Returns W effects."""
        chex.assert_rank(effects, 3)
        slots = zip(self.nodes, self.values, strict=True)
        return trees.total(values[:, None, None] * effects[nodes] for nodes, values in slots)

    def add_transposed(self, effects: Array, by_row: Array) -> Array:
        """Returns effects + W' by_row."""
        for nodes, values in zip(self.nodes, self.values, strict=True):
            effects = effects.at[nodes].add(values[:, None, None] * by_row)
        return effects

    def slot_pairs(self) -> Iterator[tuple[int, int]]:
        """Yields each pair of slots once, and each slot with itself."""
        return itertools.combinations_with_replacement(range(len(self.nodes)), 2)

    def pairs(self) -> tuple[Array, Array]:
        """Returns the nodes of all `slot_pairs`, one pair of slots after the other."""
        first, second = np.array(list(self.slot_pairs())).T
        return self.nodes[first].ravel(), self.nodes[second].ravel()

    def pair_weights(self) -> Array:
        """Returns the products of their values, halved for a slot with itself, (pairs, n)."""
        halving = {True: 0.5, False: 1.0}
        return jnp.stack(
            [halving[a == b] * self.values[a] * self.values[b] for a, b in self.slot_pairs()]
        )

    def only(self, groupings: list[Grouping]) -> Self:
        """Returns the design with the slots of these groupings alone."""
        slots = np.array([slot for grouping in groupings for slot in grouping.slot_numbers])
        return trees.take(self, slots)


@pytree
class Layout:
    """All groupings: the random ones in the order of their terms, and then the fixed ones.

    Attributes:
        codes: For a grouping whose codes are any numbers, those of its levels in rising order.
            Otherwise None, and a code is its level's number.
    """

    groupings: tuple[Grouping, ...] = static()
    codes: tuple[Array | None, ...]

    @property
    def nodes(self) -> int:
        return self.groupings[-1].end_node

    def design(self, x: Any) -> Design:
        """Returns W for scaled rows, which may be the host's."""
        namespace = np if isinstance(x, np.ndarray) else jnp
        nodes = []
        values = []
        of_new_levels = []
        for grouping, codes in zip(self.groupings, self.codes, strict=True):
            for coefficient, slot in enumerate(grouping.slots):
                code = x[:, slot.level]
                value = namespace.ones_like(code)
                if slot.covariate is not None:
                    value = x[:, slot.covariate]
                if codes is None:
                    level = namespace.clip(code, 0, grouping.levels - 1).astype(np.int32)
                    is_known = level.astype(code.dtype) == code
                    value = namespace.where(code == NO_EFFECT, 0, value)
                else:
                    level = namespace.searchsorted(codes[:-1], code).astype(np.int32)
                    is_known = codes[level] == code
                nodes.append(grouping.first_node + grouping.width * level + coefficient)
                values.append(namespace.where(is_known, value, 0))
                of_new_levels.append(namespace.where(is_known, 0, value))
        return Design(*map(namespace.stack, (nodes, values, of_new_levels)))
