"""The order in which the nodes of a sparse symmetric matrix are eliminated, found on the host.

    node     A block of unknowns. Two nodes are neighbours if their block of the matrix is not 0.
    pivot    A node that is eliminated by itself. That makes all its neighbours neighbours (fill).
    stage    Pivots of which no two are neighbours, so that they are eliminated together.
    rest     The nodes that remain. Their matrix is dense.

Each stage takes an independent set among the nodes of low degree, as multiple minimum degree does
(Liu, 1985). The stages end where a dense factorization becomes the quicker way to go on. Each pivot
then moves to the earliest stage that it can have, which is its height in the elimination tree.
"""

from typing import NamedTuple

import numpy as np

from jbrnn.runtime import device

_MOST_DEGREE = 512
_LOW_DEGREE = 0.5  # The quantile up to which a degree is low.
_LEAST_PROGRESS = 0.004  # The share of all nodes that makes a stage worth its cost.
_SELECTION_ROUNDS = 6
_MOST_REST = 40_000  # A larger dense matrix has about 2^31 entries.
_BYTES_PER_ENTRY = 80  # Of the dense rest, with all that is computed from it.
_BYTES_PER_UPDATE = 120  # On the host, while the pattern is made.


class Budget(NamedTuple):
    """The most nodes in the rest, and the most blocks that all pivots together may update."""

    rest: int
    updates: int

    @classmethod
    def of_memory(cls, block_size: int) -> "Budget":
        """Returns the most that the default device and the host can hold."""
        entries = (device.memory() or 2**34) // _BYTES_PER_ENTRY
        updates = (device.host_memory() or 2**34) // _BYTES_PER_UPDATE
        return cls(min(int(entries**0.5), _MOST_REST) // block_size, min(updates, 2**30))


class Tradeoff(NamedTuple):
    """Where a dense factorization becomes the quicker way. The defaults suit single numbers.

    Attributes:
        small_rest: So few nodes are factorized densely at once.
        degree_share: The share of all nodes that a pivot may have as its neighbours. For single
            numbers, a sparse operation costs some hundred dense ones.
        small_stage: The last stages join the rest while they have at most so many pivots.
    """

    small_rest: int = 192
    degree_share: float = 0.1
    small_stage: int = 0


_FOR_NUMBERS = Tradeoff()


class Order(NamedTuple):
    """An elimination order.

    Attributes:
        ranks: Each node's place in it, (nodes,). The pivots come first.
        stage_ends: How many pivots there are up to the end of each stage.
        rows, columns: The ranks of the factor's blocks below the pivots, sorted by column and row.
    """

    ranks: np.ndarray
    stage_ends: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    @property
    def pivots(self) -> int:
        return int(self.stage_ends.max(initial=0))


def find(
    size: int,
    first: np.ndarray,
    second: np.ndarray,
    kept: np.ndarray,
    budget: Budget,
    tradeoff: Tradeoff = _FOR_NUMBERS,
) -> Order | None:
    """Returns an order for so many nodes, or None if the budget allows none.

    Args:
        first, second: Pairs of neighbours, in any order and with any repeats.
        kept: Nodes that stay in the rest. They may be neighbours without being listed.
    """
    is_pair = first != second
    first = first[is_pair].astype(np.int64)
    second = second[is_pair].astype(np.int64)
    edges = _distinct(np.concatenate([first * size + second, second * size + first]))
    may_pivot = np.ones(size, bool)
    may_pivot[kept] = False
    tie_breakers = np.random.default_rng(0).random(size)

    heights = np.zeros(size, np.int64)
    is_eliminated = np.zeros(size, bool)
    below_pivots = [edges[:0]]
    remaining = size
    updates = 0
    while remaining > tradeoff.small_rest and may_pivot.any():
        nodes, neighbours = np.divmod(edges, size)
        degrees = np.bincount(nodes, minlength=size)
        highest = _highest_degree(degrees[may_pivot], tradeoff.degree_share * remaining)
        is_candidate = may_pivot & (degrees <= highest)
        is_pivot = _independent_set(is_candidate, degrees + tie_breakers, nodes, neighbours)
        pivots = np.flatnonzero(is_pivot)
        if len(pivots) < _LEAST_PROGRESS * remaining:
            break
        updates += int(np.sum(degrees[pivots] * (degrees[pivots] + 1) // 2))
        if updates > budget.updates:
            return None

        is_below = is_pivot[nodes]
        left, right = pairs_within(degrees[pivots], with_itself=False)
        left = neighbours[is_below][left]
        right = neighbours[is_below][right]
        untouched = edges[~is_below & ~is_pivot[neighbours]]
        np.maximum.at(heights, neighbours[is_below], heights[nodes[is_below]] + 1)
        is_eliminated[pivots] = True
        below_pivots.append(edges[is_below])
        edges = _distinct(np.concatenate([untouched, left * size + right, right * size + left]))
        may_pivot[pivots] = False
        remaining -= len(pivots)
    if remaining > budget.rest:
        return None
    stages = [np.flatnonzero(is_eliminated & (heights == h)) for h in np.unique(heights)]
    stages = [stage for stage in stages if len(stage)]
    while stages and len(stages[-1]) <= min(tradeoff.small_stage, budget.rest - remaining):
        remaining += len(stages.pop())
    return _in_ranks(size, stages, np.concatenate(below_pivots))


def pairs_within(sizes: np.ndarray, *, with_itself: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns each pair of positions, the later one first, within consecutive runs of these sizes.

    >>> [each.tolist() for each in pairs_within(np.array([2, 3]), with_itself=False)]
    [[1, 3, 4, 4], [0, 2, 2, 3]]
    """
    run_starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
    positions = np.arange(len(run_starts))
    partners = positions - run_starts + with_itself
    later = np.repeat(positions, partners)
    offsets = run_starts - (np.cumsum(partners) - partners)
    return later, np.arange(len(later)) + np.repeat(offsets, partners)


def _highest_degree(degrees: np.ndarray, most: float) -> float:
    """Returns the highest degree that a pivot of the next stage may have."""
    low = float(np.quantile(degrees, _LOW_DEGREE))
    return min(low, most, _MOST_DEGREE)


def _independent_set(
    is_candidate: np.ndarray, priorities: np.ndarray, nodes: np.ndarray, neighbours: np.ndarray
) -> np.ndarray:
    """Returns candidates of which no two are neighbours, by Luby's (1986) rounds.

    In each round, those are chosen that have a lower priority than all their undecided neighbours.
    """
    is_undecided = is_candidate.copy()
    is_chosen = np.zeros_like(is_candidate)
    for _ in range(_SELECTION_ROUNDS):
        is_open = is_undecided[nodes] & is_undecided[neighbours]
        nodes = nodes[is_open]
        neighbours = neighbours[is_open]
        has_won = is_undecided.copy()
        has_won[nodes[priorities[neighbours] <= priorities[nodes]]] = False
        is_chosen |= has_won
        is_undecided &= ~has_won
        is_undecided[neighbours[has_won[nodes]]] = False
    return is_chosen


def _in_ranks(size: int, stages: list[np.ndarray], edges: np.ndarray) -> Order:
    """Returns the order of these stages, whose pivots had these edges when they were eliminated."""
    pivots = np.concatenate([np.zeros(0, int), *stages])
    is_rest = np.ones(size, bool)
    is_rest[pivots] = False
    ranks = np.empty(size, np.int64)
    ranks[np.concatenate([pivots, np.flatnonzero(is_rest)])] = np.arange(size)
    nodes, neighbours = np.divmod(edges[~is_rest[edges // size]], size)
    columns, rows = np.divmod(np.sort(ranks[nodes] * size + ranks[neighbours]), size)
    return Order(ranks, np.cumsum([len(stage) for stage in stages], dtype=int), rows, columns)


def _distinct(keys: np.ndarray) -> np.ndarray:
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) != 0]
