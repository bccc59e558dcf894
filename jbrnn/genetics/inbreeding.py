"""The generations and the inbreeding of a numbered pedigree, on the host.

`parents` has each animal's sire and dam, (N, 2), with N for an unknown one. An animal's coefficient
of inbreeding F is half of its parents' relationship, and its Mendelian variance is

    D = 1 - (1 + F_sire) / 4 - (1 + F_dam) / 4,

without the part of a parent that is unknown. The relationships of a few sires with all their mates
come from Colleau's (2002) two sweeps, which visit only the ancestors of those animals.
"""

import numpy as np

MOST_GENERATIONS = 2000

_SIRES_AT_ONCE = 32
_LEAST_MENDELIAN = 1e-6  # Lines that were selfed for long have all but none.


def generations(parents: np.ndarray) -> np.ndarray:
    """Returns each animal's longest line of ancestors, or -1 if that exceeds the limit."""
    size = len(parents)
    depths = np.full(size, -1)
    is_placed = np.arange(size + 1) == size
    waiting = np.arange(size)
    for depth in range(MOST_GENERATIONS):
        is_ready = is_placed[parents[waiting, 0]] & is_placed[parents[waiting, 1]]
        if not is_ready.any():
            break
        depths[waiting[is_ready]] = depth
        is_placed[waiting[is_ready]] = True
        waiting = waiting[~is_ready]
    return depths


def coefficients(parents: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """Returns each animal's F, given its generation."""
    size = len(parents)
    oldest_first = np.argsort(depths, kind="stable")
    ranks = np.full(size + 1, size)
    ranks[oldest_first] = np.arange(size)
    in_order = _coefficients_in_order(ranks[parents[oldest_first]], depths[oldest_first])
    return in_order[ranks[:size]]


def mendelian_variances(parents: np.ndarray, inbreeding: np.ndarray) -> np.ndarray:
    """Returns D for any rows of parents."""
    return _mendelian(np.append(inbreeding, -1)[parents])


def _coefficients_in_order(parents: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """Takes the sires by generation, since a sire's relationships need only his ancestors' D."""
    size = len(parents)
    if len(np.unique(parents[:, 1])) < len(np.unique(parents[:, 0])):
        parents = parents[:, ::-1]  # The work grows with the number of sires.
    inbreeding = np.append(np.zeros(size), -1)
    offspring = np.flatnonzero((parents < size).all(axis=1))
    offspring = offspring[np.argsort(parents[offspring, 0], kind="stable")]
    sires, starts = np.unique(parents[offspring, 0], return_index=True)
    starts = np.append(starts, len(offspring))
    workspace = _Workspace(parents, depths)
    first = 0
    while first < len(sires):
        next_depths = depths[sires[first : first + _SIRES_AT_ONCE]]
        end = first + int(np.sum(next_depths == next_depths[0]))
        born = offspring[starts[first] : starts[end]]
        mates = parents[born]
        inbreeding[born] = workspace.relationships(mates[:, 0], mates[:, 1], inbreeding) / 2
        first = end
    return inbreeding[:size]


class _Workspace:
    """Arrays over all animals, of which each batch of sires touches only its own part."""

    def __init__(self, parents: np.ndarray, depths: np.ndarray) -> None:
        self._parents = parents
        self._depths = depths
        self._is_seen = np.arange(len(parents) + 1) == len(parents)
        self._places = np.full(len(parents) + 1, -1)

    def relationships(
        self, sires: np.ndarray, dams: np.ndarray, inbreeding: np.ndarray
    ) -> np.ndarray:
        """Returns A[sire, dam] for each pair. The animals are numbered from the oldest."""
        distinct, columns = np.unique(sires, return_inverse=True)
        of_sires = _ancestry(self._parents, distinct, self._is_seen)
        of_both = _ancestry(self._parents, np.concatenate([distinct, dams]), self._is_seen)
        places = self._places
        places[of_both] = np.arange(len(of_both))
        values = np.zeros((len(of_both) + 1, len(distinct)))  # The last row is an unknown parent's.
        values[places[distinct], np.arange(len(distinct))] = 1

        # With A = T D T', the first sweep applies T' from the youngest up, and then D.
        for cohort in reversed(self._by_generation(of_sires)):
            halves = values[places[cohort]] / 2
            np.add.at(values, places[self._parents[cohort, 0]], halves)
            np.add.at(values, places[self._parents[cohort, 1]], halves)
        values[places[of_sires]] *= _mendelian(inbreeding[self._parents[of_sires]])[:, None]
        values[-1] = 0

        # The second applies T, from the oldest down.
        start = 0
        for cohort in self._by_generation(of_both):
            inherited = values[places[self._parents[cohort, 0]]]
            inherited += values[places[self._parents[cohort, 1]]]
            inherited /= 2
            values[start : start + len(cohort)] += inherited
            start += len(cohort)
        return values[places[dams], columns]

    def _by_generation(self, animals: np.ndarray) -> list[np.ndarray]:
        return np.split(animals, np.flatnonzero(np.diff(self._depths[animals])) + 1)


def _ancestry(parents: np.ndarray, animals: np.ndarray, is_seen: np.ndarray) -> np.ndarray:
    """Returns these animals and all their ancestors, each once and in rising order.

    `is_seen` is working memory, (N + 1,). It marks only the unknown parent, before and after.
    """
    reached = [animals[:0]]
    while len(animals):
        animals = np.sort(animals[~is_seen[animals]])
        animals = animals[np.diff(animals, prepend=-1) != 0]
        is_seen[animals] = True
        reached.append(animals)
        animals = parents[animals].ravel()
    ancestry = np.sort(np.concatenate(reached))
    is_seen[ancestry] = False
    return ancestry


def _mendelian(of_parents: np.ndarray) -> np.ndarray:
    """Returns D from the parents' F, which is -1 for an unknown one."""
    return np.maximum(0.5 - of_parents.sum(axis=1) / 4, _LEAST_MENDELIAN)
