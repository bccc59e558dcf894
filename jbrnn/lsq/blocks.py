"""How the entries of a dict of parameters are cut into the nodes of a sparse matrix.

entry    One value of the dict. With an index, its arrays have a block for each position.
node     b numbers. A larger block takes several nodes, and zeros fill the last one up.
border   The entries that are not cut, since any row may read all of them.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core.trees import PyTree, Unravel
from jbrnn.lsq import index as indexing
from jbrnn.lsq.index import Index


class Entry(NamedTuple):
    """An entry that is cut into nodes.

    Attributes:
        block: The shapes of one block.
        blocks: How many blocks there are.
        first_node, nodes_each: The first block's first node, and how many nodes a block takes.
    """

    name: Hashable
    block: Unravel
    blocks: int
    first_node: int
    nodes_each: int


class Read(NamedTuple):
    """How a function gets an entry's blocks.

    Attributes:
        fixed: None where the index names them. Otherwise the function gets the entry whole, and
            reads only the blocks at these positions, as the anchor of a graph does.
    """

    entry: Entry
    fixed: tuple[int, ...] | None

    def positions(self, index: Index, n: int) -> Any:
        """Returns the blocks of each of n rows, (n, k)."""
        if self.fixed is None:
            return index[self.entry.name].reshape(n, -1)
        return np.broadcast_to(np.array(self.fixed, np.int32), (n, len(self.fixed)))


@dataclasses.dataclass(frozen=True)
class Cut:
    """The entries with their nodes of b numbers, and the shapes of those of the border."""

    entries: tuple[Entry, ...]
    b: int
    border: Unravel

    @classmethod
    def of(cls, start: PyTree, names: list[Hashable]) -> "Cut":
        """Cuts these entries. The nodes are the blocks of the entry that has the most of them."""
        blocks = {name: _shapes_of_a_block(start[name]) for name in names}
        counts = {name: indexing.blocks_in(name, start[name]) for name in names}
        b = blocks[max(names, key=counts.__getitem__)].size
        entries = []
        first_node = 0
        for name in names:
            nodes_each = -(-blocks[name].size // b)
            entries.append(Entry(name, blocks[name], counts[name], first_node, nodes_each))
            first_node += counts[name] * nodes_each
        border = Unravel.of({name: start[name] for name in start if name not in names})
        return cls(tuple(entries), b, border)

    @property
    def nodes(self) -> int:
        return sum(entry.blocks * entry.nodes_each for entry in self.entries)

    def flat_positions(self, unravel: Unravel) -> tuple[np.ndarray, np.ndarray]:
        """Returns where the numbers of the nodes and of the border are in the flat parameters."""
        m = unravel.size
        positions = unravel(np.arange(m, dtype=np.int32))  # type: ignore[arg-type]
        of_nodes = []
        for entry in self.entries:
            leaves = jax.tree.leaves(positions.pop(entry.name))
            by_block = np.hstack([leaf.reshape(entry.blocks, -1) for leaf in leaves])
            filling = entry.nodes_each * self.b - entry.block.size
            filled = np.pad(by_block, ((0, 0), (0, filling)), constant_values=m)
            of_nodes.append(filled.reshape(-1, self.b))
        of_border = [leaf.ravel() for leaf in jax.tree.leaves(dict(positions))]
        return np.concatenate(of_nodes), np.concatenate([np.zeros(0, np.int32), *of_border])


def nodes_of_rows(reads: tuple[Read, ...], index: Index, n: int) -> Any:
    """Returns the nodes that each row touches, (n, k), on the host if the index is there."""
    by_read = [np.zeros((n, 0), np.int32)]
    for read in reads:
        entry = read.entry
        firsts = entry.first_node + entry.nodes_each * read.positions(index, n)
        within = np.arange(entry.nodes_each, dtype=np.int32)
        by_read.append((firsts[:, :, None] + within[None, None]).reshape(n, -1))
    is_on_host = all(isinstance(nodes, np.ndarray) for nodes in by_read)
    return np.hstack(by_read) if is_on_host else jnp.hstack(by_read)


def for_a_row(params: PyTree, reads: tuple[Read, ...], index: Index, nodes: Array) -> PyTree:
    """Returns the parameters as a row's function gets them, with these nodes, (k, b)."""
    changes = {}
    for entry, fixed in reads:
        shape = index[entry.name].shape if fixed is None else (len(fixed),)
        values, nodes = jnp.split(nodes, [int(np.prod(shape)) * entry.nodes_each])
        blocks = entry.block(values.reshape(*shape, -1))
        if fixed is not None:
            blocks = _replaced(params[entry.name], np.array(fixed), blocks)
        changes[entry.name] = blocks
    of_border = {name: at for name, at in index.items() if name not in changes}
    return indexing.gathered(params, of_border) | changes


def _replaced(entry: PyTree, positions: np.ndarray, blocks: PyTree) -> PyTree:
    return jax.tree.map(lambda whole, new: whole.at[positions].set(new), entry, blocks)


def _shapes_of_a_block(entry: PyTree) -> Unravel:
    leaves, structure = jax.tree.flatten(entry)
    return Unravel(structure, tuple(leaf.shape[1:] for leaf in leaves))
