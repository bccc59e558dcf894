"""A tree that cuts rows into blocks of equal size, and finds the block of any new row.

Each node cuts its rows at the median of their leading principal direction, in the kernel's own
coordinates. The nodes are numbered level by level, so that node i has the children 2 i + 1 and
2 i + 2. Rows that do not count are shared out evenly, so that every block gets as many that do.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import numerics, trees

_SAMPLE = 128  # So many of a node's rows give its direction,
_POWER_STEPS = 8  # in so many steps of the power method.


def depth_for(n: int, block: int) -> int:
    """Returns the depth at which n rows fall into blocks of about this size."""
    return max(0, round(math.log2(n / block)))


class BlockTree(NamedTuple):
    """The tree, with B blocks of b rows.

    Attributes:
        directions, medians: Each inner node's, (B - 1, k) and (B - 1,).
        members: Each block's rows, (B, b). A number beyond the last row stands for no row.
    """

    directions: Array
    medians: Array
    members: Array

    @classmethod
    def of(cls, points: Array, is_counted: Array, block: int) -> "BlockTree":
        """Returns the tree of some rows' coordinates, (n, k), with blocks of about this size."""
        n, k = points.shape
        depth = depth_for(n, block)
        blocks = 2**depth
        places = blocks * -(-n // blocks)
        is_counted = jnp.pad(is_counted, (0, places - n))
        positions = jnp.arange(places, dtype=jnp.int32)
        most_nodes = jnp.arange(blocks // 2, dtype=jnp.int32)
        fractions = (jnp.arange(_SAMPLE, dtype=jnp.float32) + 0.5) / _SAMPLE

        def cut_level(level: Array, tree: "BlockTree") -> "BlockTree":
            order = tree.members
            nodes = 1 << level
            size = places >> level
            starts = jnp.minimum(most_nodes, nodes - 1) * size
            within = fractions * size.astype(fractions.dtype)
            sampled = order[starts[:, None] + within.astype(jnp.int32)[None]]
            directions = _leading_directions(
                points[jnp.minimum(sampled, n - 1)], is_counted[sampled]
            )

            node_of_place = positions // size
            node_of_row = jnp.zeros_like(order).at[order].set(node_of_place)[:n]
            projections = jnp.sum(points * directions[node_of_row], axis=1)
            keys = _with_idle_rows_at_both_ends(
                projections[jnp.minimum(order, n - 1)], is_counted[order]
            )
            _, keys, order = lax.sort((node_of_place, keys, order), num_keys=2)
            middles = starts + size // 2
            medians = jnp.nan_to_num(keys[middles - 1] / 2 + keys[middles] / 2)

            # Beyond this level's nodes, these write what the next levels replace.
            numbers = nodes - 1 + most_nodes
            return BlockTree(
                directions=tree.directions.at[numbers].set(directions),
                medians=tree.medians.at[numbers].set(medians),
                members=order,
            )

        uncut = cls(
            directions=jnp.zeros_like(points, shape=(blocks - 1, k)),
            medians=jnp.zeros_like(points, shape=blocks - 1),
            members=positions,
        )
        tree = trees.varying_like(uncut, (points, is_counted))
        if depth:
            tree = lax.fori_loop(jnp.int32(0), jnp.int32(depth), cut_level, tree)
        return tree._replace(members=tree.members.reshape(blocks, -1))

    def block_of(self, points: Array) -> Array:
        """Returns the block that each row falls into, (n,)."""
        inner_nodes = len(self.medians)

        def descend(_: Array, nodes: Array) -> Array:
            projections = jnp.sum(points * self.directions[nodes], axis=1)
            return 2 * nodes + 1 + (projections > self.medians[nodes]).astype(nodes.dtype)

        nodes = trees.varying_like(jnp.zeros(len(points), jnp.int32), (points, self))
        if inner_nodes:
            nodes = lax.fori_loop(0, inner_nodes.bit_length(), descend, nodes)
        return nodes - inner_nodes


def _leading_directions(samples: Array, is_counted: Array) -> Array:
    """Returns the first principal direction of each sample of points, (samples, count, k)."""
    samples = jnp.where(is_counted[:, :, None], samples, 0)
    counts = jnp.maximum(is_counted.astype(samples.dtype).sum(axis=1), 1)
    means = samples.sum(axis=1) / counts[:, None]
    deviations = jnp.where(is_counted[:, :, None], samples - means[:, None], 0)

    def improve(_: Array, directions: Array) -> Array:
        scores = jnp.sum(deviations * directions[:, None], axis=2)
        images = jnp.sum(deviations * scores[:, :, None], axis=1)
        return numerics.safe_divide(images, jnp.linalg.norm(images, axis=1, keepdims=True))

    farthest = jnp.sum(deviations**2, axis=2).argmax(axis=1)
    first = jnp.take_along_axis(deviations, farthest[:, None, None], axis=1)[:, 0]
    return lax.fori_loop(0, _POWER_STEPS, improve, first)


def _with_idle_rows_at_both_ends(keys: Array, is_counted: Array) -> Array:
    """Returns sort keys by which the rows that do not count go first and last in turn."""
    goes_first = jnp.cumsum(~is_counted, dtype=jnp.int32) % 2 == 1
    return jnp.where(is_counted, keys, jnp.where(goes_first, -jnp.inf, jnp.inf))
