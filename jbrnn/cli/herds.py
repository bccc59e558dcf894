"""From a breeder's files and flags to one table of records, and the animals' matrices."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jbrnn.cli.columns import Wanted
from jbrnn.cli.flags import Mixed
from jbrnn.genetics import herds, markers
from jbrnn.genetics.markers import Reference
from jbrnn.genetics.pedigrees import Parents
from jbrnn.tables import identifiers, records, relatives, targets
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.encoder import ANIMAL, Encoder
from jbrnn.tables.genotypes import Genotypes, Marker
from jbrnn.tables.matching import Match
from jbrnn.tables.messages import listed, note
from jbrnn.tables.table import Table


class Herd(NamedTuple):
    """What a model needs besides its encoder. The first two are saved with it."""

    source: Encoder  # Of the first table. With a reference, its inputs are the markers.
    reference: Reference | None
    matrices: Mapping[str, Array] = {}
    markers: Sequence[Marker] = ()
    facts: Mapping[str, Any] = {}  # For the report.
    additive_matrices: Mapping[str, Array] = {}  # GBLUP's, if `matrices` has a Gaussian term.
    is_single_step: bool = False  # Whether a pedigree carries the markers to other animals.


class Joined(NamedTuple):
    table: Table
    wanted: Wanted
    animals: Sequence[str]  # Empty, where no term needs them.
    herd: Herd
    how: str


def join(
    source: Table | Genotypes, other: Table | None, wanted: Wanted, dialect: Dialect, header: Table
) -> Joined:
    """`source` is genotypes only if they are to be terms. `header` has its columns."""
    mixed, found = wanted.mixed, source if isinstance(source, Genotypes) else None
    x = source.samples if isinstance(source, Genotypes) else source
    x = records.apart(x, other, has_inputs=not found)
    parents, given = _relatives(mixed, dialect, [x, other or x])
    related = list(dict.fromkeys([*(given[0] if given else ()), *(parents or ())]))
    besides = [*wanted.targets, *wanted.special]
    names = records.names(x, other, wanted.roles.id or (), besides, set(related))
    own = Match(other or x, np.arange(len(other or x)), names.keys)
    effects = [*wanted.special, *(mixed.fixed or ()), *(mixed.random or ())]
    traits = targets.choose(own, wanted.targets, own_file=other is not None, besides=effects)

    files = [header.path] * bool(found or x.alleles or not related)
    files += [str(path) for path in (mixed.pedigree, mixed.relationship) if path]
    table, animals, found = records.join(x, other, names, found, related, files)
    recorded = np.unique(table.column(ANIMAL)[~table.gaps(traits).all(axis=1)]).astype(int)
    for path, members in (mixed.pedigree, parents), (mixed.relationship, given and given[0]):
        if members:
            _check_members(str(path), set(members), animals, recorded)

    inputs = found.names if found else _inputs(x, wanted, names, other)
    layout = Encoder(
        header.names, header.named, inputs, names.columns, traits, missing=table.missing
    )
    herd = Herd(layout, None, facts={"animals": len(animals), "recorded": len(recorded)})
    if found and wanted.terms:
        herd = _with_markers(herd, found, animals, recorded, wanted)
    if parents:
        founders = list(parents.values()).count((None, None))
        herd = herd._replace(
            facts={**herd.facts, "in_pedigree": len(parents), "founders": founders}
        )
    herd = _with_matrices(herd, herds.matrices(animals, herd.matrices, parents, given), wanted)

    kept = {*names.columns, *(mixed.fixed or ()), *(() if found else inputs)}
    unused, used = [name for name in table.names if name not in kept], {*wanted.used, *traits}
    if other is None and not x.alleles and (idle := [a for a in unused[1:] if a not in used]):
        note(f"{table.path}: {listed(idle, 4)} are not in the model. See --fixed and --random.")
    ids = list(dict.fromkeys([*(identifiers.find(x) if x.alleles else ()), *names.columns]))
    roles = dataclasses.replace(wanted.roles, id=ids, drop=unused)
    wanted = wanted._replace(roles=roles, targets=traits)
    return Joined(table, wanted, animals if herd.matrices else (), herd, names.how)


def permanent_effect(table: Table, rows: np.ndarray, wanted: Wanted) -> list[str]:
    """Returns the animals' column, if it has to be a random effect that no flag names.

    What an animal's repeated records share would otherwise pass for genetic.
    """
    numbers = table.column(ANIMAL)[rows]
    count = len(np.unique(numbers))

    def names_the_animals(name: str) -> bool:
        labels = table.labels(name)[rows]
        return len(set(labels)) == count == len({*zip(numbers, labels, strict=True)})

    if count == len(rows) or any(map(names_the_animals, wanted.mixed.random or ())):
        return []
    columns = [name for name in wanted.roles.id or () if name in table.positions]
    name = next(filter(names_the_animals, reversed(columns)), None)
    if name is None:
        raise ValueError(
            f"{table.path}: animals have several records, and so a permanent effect each. Name a "
            "column that tells all animals apart in --random."
        )
    note(f"Animals have several records, so the term {name!r} gives each a permanent effect.")
    return [name]


def _relatives(
    mixed: Mixed, dialect: Dialect, tables: Sequence[Table]
) -> tuple[Parents | None, tuple[list[str], np.ndarray] | None]:
    known = {cell for table in tables for name in table.names[:2] for cell in table.labels(name)}
    parents = relatives.pedigree(mixed.pedigree, dialect, known) if mixed.pedigree else None
    given = relatives.relationship(mixed.relationship, dialect) if mixed.relationship else None
    return parents, given


def _inputs(x: Table, wanted: Wanted, names: records.Names, other: Table | None) -> list[str]:
    """Beside a pedigree, a table of records has other traits, which must not become inputs."""
    if other is None and not wanted.is_chosen:
        return []
    apart = {*wanted.used, *names.columns, *identifiers.find(x, wanted.used)}
    return [name for name in x.names if name not in apart]


def _with_markers(
    herd: Herd, found: Genotypes, animals: Sequence[str], recorded: np.ndarray, wanted: Wanted
) -> Herd:
    """With the markers' terms, for the genotyped animals alone."""
    impute = wanted.roles.impute is not False
    if not impute:
        found.require_calls()
    # These have no mean, on which a new animal's call could be centred.
    found = found.without(found.calls.min(axis=1) == markers.MISSING, "that have no call", ())
    (p, n), gaps = found.calls.shape, markers.gaps(found.calls)
    if sparse := listed(itertools.compress(animals, 2 * gaps > p), 4):
        note(f"{found.samples.path}: {sparse} lack over half of their calls, which take the mean.")
    is_recorded = np.isin(np.arange(n), recorded)
    # The single-step method ties the mean of all genotyped animals to their pedigree.
    is_single_step = bool(wanted.mixed.pedigree) and n < len(animals)
    base = np.ones(n, bool) if is_single_step or is_recorded.sum() < 2 else is_recorded
    reference, kernels = Reference.of(found.calls, base, found.names, found.offset)
    means = (reference.center + found.offset).tolist()
    return Herd(
        dataclasses.replace(
            herd.source, inputs=found.names, alleles=found.alleles, means=means, impute=impute
        ),
        reference,
        {name: kernels[name] for name in (herds.ADDITIVE, *(wanted.terms or ()))},
        found.markers,
        {**herd.facts, "genotyped": n, "missing_calls": int(gaps[base].sum())},
        is_single_step=is_single_step,
    )


def _with_matrices(herd: Herd, matrices: Mapping[str, Array], wanted: Wanted) -> Herd:
    """Returns the herd with the terms that were asked for, and with GBLUP's if those are others."""
    if herds.GAUSSIAN not in matrices:
        return herd._replace(matrices=matrices)
    unwanted = {herds.ADDITIVE}.difference(wanted.terms or ())
    return herd._replace(
        matrices={name: a for name, a in matrices.items() if name not in unwanted},
        additive_matrices={name: a for name, a in matrices.items() if name != herds.GAUSSIAN},
    )


def _check_members(
    path: str, members: set[str], animals: Sequence[str], recorded: np.ndarray
) -> None:
    if len(recorded) and not any(animals[i] in members for i in recorded):
        examples = listed([animals[i] for i in recorded[:3]])
        raise ValueError(f"{path} has none of the animals with records, such as {examples}.")
    if absent := [name for name in animals if name not in members]:
        note(
            f"{path} lacks {len(absent):,} of the animals, {listed(absent, 3)}, and so says "
            "nothing of their kin."
        )
