"""The host's part of a sparse fit: the entries to cut into nodes, and the elimination order."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jbrnn.core.trees import PyTree, Unravel
from jbrnn.linalg import elimination_order
from jbrnn.linalg.elimination_order import Budget, Tradeoff
from jbrnn.linalg.sparsity import Pattern
from jbrnn.lm.sparse import Structure
from jbrnn.lsq import blocks
from jbrnn.lsq.blocks import Cut, Read
from jbrnn.lsq.index import Index
from jbrnn.lsq.problem import Sparsity
from jbrnn.runtime import compiling, device

_MOST_FIXED = 16  # The blocks that a function may read from an entry that it gets whole.
_MOST_DENSE = 1000  # The numbers with an index that may have to join the border.
_COPIES = 6  # Of the Jacobian and of the rows' products, that a fit holds at once.


class RowSet(NamedTuple):
    """What the plan needs of one function.

    Attributes:
        name, label: What a message calls the function and its index.
        index: That of the rows of all shards, where it is not traced.
        rows, shard_rows: How many rows all shards have, and this one.
        residuals: How many each row has.
        reads: For each entry that it gets whole, the blocks that it reads, or None for all.
    """

    name: str
    label: str
    index: Index  # type: ignore[assignment]
    rows: int
    shard_rows: int
    residuals: int
    reads: dict[Hashable, tuple[int, ...] | None]


def plan(start: PyTree, sets: Sequence[RowSet]) -> Sparsity | None:
    """Returns the sparsity, or None where the parameters are few and none of them can be cut."""
    names = _entries_to_cut(start, sets)
    if not names:
        return None
    cut = Cut.of(start, names)
    reads = tuple(_reads(cut, row_set) for row_set in sets)
    coupling = []
    for row_set, its_reads in zip(sets, reads, strict=True):
        k = _nodes_in_a_row(its_reads, row_set.index)
        _require_memory_for_rows(row_set, k, cut)
        if k > 1:
            coupling.append(_Coupling.of(its_reads, row_set))
    key = cut, Unravel.of(start), tuple(coupling), device.default()
    structure = _structure(*key) if compiling.traced() else _placed_structure(*key)
    return Sparsity(structure=structure, cut=cut, reads=reads)


def _entries_to_cut(start: PyTree, sets: Sequence[RowSet]) -> list[Hashable]:
    """Returns the entries with an index, without those that have to join the border.

    A traced index hides the pattern. Then only one entry can be cut, of which each row must read a
    single block, so that its matrix is block diagonal whatever the index is.
    """
    sizes = {name: Unravel.of(start[name]).size for name in start}
    names = [name for name in start if sizes[name] and any(name in each.index for each in sets)]
    causes = {}
    for row_set in sets:
        for name, fixed in row_set.reads.items():
            if fixed is None or len(fixed) > _MOST_FIXED:
                causes[name] = (
                    f"{row_set.name} reads params[{name!r}] by more than a few constant slices, "
                    "which would make its matrix dense. Give it a row for each block or pair that "
                    f"it reads, and name those in {row_set.label}[{name!r}]."
                )
    sparse = [name for name in names if name not in causes]
    traced = [
        f"{row_set.label}[{name!r}]"
        for row_set in sets
        for name in sparse
        if isinstance(row_set.index.get(name), jax.core.Tracer)
    ]
    if traced:
        single = [name for name in sparse if all(_count(each, name) <= 1 for each in sets)]
        largest = max(single, key=sizes.__getitem__, default=None)
        cause = (
            f"{traced[0]} is traced, so its pattern cannot be analysed. Pass the index as NumPy "
            "arrays from outside the jit, vmap, pmap or shard_map. With axis_name, pass that of "
            "all shards' rows, in their order."
        )
        causes |= {name: cause for name in sparse if name != largest}
    dense = [name for name in names if name in causes]
    if sum(sizes[name] for name in dense) > _MOST_DENSE:
        raise ValueError(causes[max(dense, key=sizes.__getitem__)])
    return [name for name in names if name not in causes]


def _count(row_set: RowSet, name: Hashable) -> int:
    """Returns how many blocks of an entry a row reads."""
    if name in row_set.index:
        return int(np.prod(row_set.index[name].shape[1:]))
    return len(row_set.reads[name] or ())


def _reads(cut: Cut, row_set: RowSet) -> tuple[Read, ...]:
    read = [entry for entry in cut.entries if _count(row_set, entry.name)]
    return tuple(Read(entry, row_set.reads.get(entry.name)) for entry in read)


def _nodes_in_a_row(reads: tuple[Read, ...], index: Index) -> int:
    return sum(
        entry.nodes_each * (len(fixed) if fixed else int(np.prod(index[entry.name].shape[1:])))
        for entry, fixed in reads
    )


def _require_memory_for_rows(row_set: RowSet, k: int, cut: Cut) -> None:
    """Refuses rows whose Jacobian, or whose products between nodes, cannot be held."""
    s = cut.border.size
    of_a_row = row_set.residuals * (k * cut.b + s) + k * (k + 1) // 2 * (cut.b**2 + 2)
    numbers = row_set.shard_rows * of_a_row + (cut.nodes * cut.b + s) * s
    device.require_memory(
        8 * _COPIES * numbers,
        f"{row_set.name}, for {row_set.rows:,} rows of {k * cut.b + s:,} parameters each,",
        'Let each row read fewer parameters, or use solver="iterative", which gives no errors.',
    )


@dataclasses.dataclass(frozen=True)
class _Coupling:
    """The blocks that the rows of one function tie together, in a form that can be a key."""

    reads: tuple[Read, ...]
    rows: int
    index: tuple[tuple[Hashable, bytes], ...]

    @classmethod
    def of(cls, reads: tuple[Read, ...], row_set: RowSet) -> "_Coupling":
        names = [entry.name for entry, fixed in reads if fixed is None]
        index = tuple((name, row_set.index[name].tobytes()) for name in names)
        return cls(reads, row_set.rows, index)

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each pair of nodes that share a row."""
        index: Index = {name: np.frombuffer(positions, np.int32) for name, positions in self.index}
        nodes = blocks.nodes_of_rows(self.reads, index, self.rows)
        later, earlier = np.tril_indices(nodes.shape[1], -1)
        return nodes[:, later].ravel(), nodes[:, earlier].ravel()


@functools.lru_cache(2)
def _placed_structure(*key: Any) -> Structure:
    """Keeps a structure on the device, for further fits with the same index."""
    return jax.device_put(_structure(*key))


@functools.lru_cache(2)
def _structure(
    cut: Cut, unravel: Unravel, coupling: tuple[_Coupling, ...], on: jax.Device
) -> Structure:
    """Finds the elimination order that suits a device. The arrays are the host's."""
    none = np.zeros(0, np.int32)
    pairs = [(none, none), *(each.pairs() for each in coupling)]
    first, second = map(np.concatenate, zip(*pairs, strict=True))
    budget = Budget.of_memory(cut.b)
    order = elimination_order.find(cut.nodes, first, second, none, budget, _tradeoff(cut.b))
    if order is None:
        raise ValueError(
            f"The index ties the {unravel.size:,} parameters so closely together that their "
            f"elimination does not fit in memory: it needs a dense matrix of over "
            f"{budget.rest * cut.b:,} rows, or over {budget.updates:,} updates. Use "
            f'solver="iterative", which gives no errors.{device.share_of_memory()}'
        )
    of_nodes, of_border = cut.flat_positions(unravel)
    places = np.argsort(np.concatenate([of_nodes.ravel(), of_border]), kind="stable")
    arrays: Any = of_nodes, of_border, places[: unravel.size].astype(np.int32)
    return Structure(Pattern.of(order, cut.b), *arrays)


def _tradeoff(b: int) -> Tradeoff:
    """A sparse operation on larger nodes is nearer the speed of a dense one.

    On a GPU a stage takes as long as a hundred columns of a dense factorization.
    """
    small_stage = 0 if device.on_cpu() else 100 // b
    return Tradeoff(small_rest=0, degree_share=min(0.1 * b, 0.5), small_stage=small_stage)
