"""From a breeder's tables to one table of records, and the animals' matrices."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbrnn.core import packed_calls
from jbrnn.genetics import herds
from jbrnn.genetics.markers import Reference
from jbrnn.genetics.pedigrees import Parents
from jbrnn.pipeline.roles import Breeding, Roles
from jbrnn.tables import identifiers
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.encoding import matching, records, targets
from jbrnn.tables.encoding.encoder import ANIMAL, Encoder
from jbrnn.tables.encoding.matching import Match
from jbrnn.tables.genotypes import Genotypes, Marker
from jbrnn.tables.io import relatives
from jbrnn.tables.io.relatives import Relationship
from jbrnn.tables.messages import listed, note, setting
from jbrnn.tables.table import Table


class Herd(NamedTuple):
    """What a model needs besides its encoder. The first two are saved with it.

    Attributes:
        source: Describes the first table. With a reference, its inputs are the markers.
        reference: The genotyped animals.
        matrices: Each genetic term's, for all animals.
        markers: With their places, for the effects.
        facts: Counts, for the report.
        additive_matrices: GBLUP's, if `matrices` has a Gaussian term.
        is_single_step: Whether a pedigree carries the markers to other animals.
    """

    source: Encoder
    reference: Reference | None
    matrices: Mapping[str, Any] = {}
    markers: Sequence[Marker] = ()
    facts: Mapping[str, Any] = {}
    additive_matrices: Mapping[str, Any] = {}
    is_single_step: bool = False


class Request(NamedTuple):
    """What has been asked for, with every column by its name.

    Attributes:
        roles, breeding: As the user gave them, or as a model to be continued had them.
        terms: Those of the markers, or None if they are inputs like any others.
        is_chosen: Whether the user has said what to do with the inputs.
    """

    roles: Roles
    breeding: Breeding
    terms: tuple[str, ...] | None
    is_chosen: bool


class Joined(NamedTuple):
    records: Match  # Its table has the inputs too.
    roles: Roles
    animals: Sequence[str] = ()  # Empty, where no term needs them.
    herd: Herd | None = None


def join(
    source: Table | Genotypes, other: Table | None, request: Request, dialect: Dialect, first: Table
) -> Joined:
    """Joins the records to their animals' inputs, genotypes and relatives.

    Args:
        source: The first table. It is genotypes only if they are to be terms.
        other: The records, if they are in a table of their own.
        request, dialect: What has been asked for, and how the tables are written.
        first: The first table with all of its columns, in at least one row.
    """
    roles = request.roles
    breeding = request.breeding
    genotypes = source if isinstance(source, Genotypes) else None
    x = source.samples if isinstance(source, Genotypes) else source
    x = records.apart(x, other, has_inputs=not genotypes)
    by_family = matching.has_twins(x)
    parents, relationship = _relatives(breeding, dialect, [x, other or x], by_family)
    related = list(
        dict.fromkeys([*(relationship.animals if relationship else ()), *(parents or ())])
    )
    by_family |= records.are_named_by_family(x, set(related))
    besides = [*roles.targets, *roles.auxiliary]
    names = records.names(x, other, roles.identifiers, besides, set(related), by_family=by_family)
    traits = targets.choose(
        Match.of(other or x, names.keys),
        roles.targets,
        own_file=other is not None,
        besides=[*roles.auxiliary, *roles.fixed, *roles.random],
    )

    files = [first.path] if genotypes or x.alleles or not related else []
    files += [str(path) for path in (breeding.pedigree, breeding.relationship) if path]
    table, animals, genotypes = records.join(x, other, names, genotypes, related, files)
    recorded = np.unique(table.column(ANIMAL)[~table.gaps(traits).all(axis=1)]).astype(int)
    if parents:
        _check_members(str(breeding.pedigree), set(parents), animals, recorded)
    if relationship:
        _check_members(str(breeding.relationship), set(relationship.animals), animals, recorded)

    inputs = genotypes.names if genotypes else _inputs(x, other, names, request)
    layout = Encoder(first.names, first.named, inputs, names.columns, traits, missing=table.missing)
    herd = Herd(layout, None, facts={"animals": len(animals), "recorded": len(recorded)})
    if genotypes and request.terms:
        is_large = parents and herds.is_large(len(animals), genotypes.calls.shape[1])
        if is_large and not request.is_chosen:  # Each term would be one more set of equations.
            request = request._replace(terms=(herds.ADDITIVE,))
        herd = _with_markers(herd, genotypes, animals, recorded, request)
    if parents:
        founders = list(parents.values()).count((None, None))
        herd = herd._replace(
            facts={**herd.facts, "in_pedigree": len(parents), "founders": founders}
        )
    matrices = herds.matrices(animals, herd.matrices, parents, relationship)
    herd = _with_matrices(herd, matrices, request.terms or ())

    kept = {*names.columns, *roles.fixed, *(() if genotypes else inputs)}
    unused = [name for name in table.names if name not in kept]
    idle = [name for name in unused if name not in {ANIMAL, *roles.used, *traits}]
    if idle and other is None and not x.alleles:
        remedy = f"See {setting('fixed')} and {setting('random')}."
        note(f"{table.path}: {listed(idle, 4)} are not in the model. {remedy}")
    naming = list(dict.fromkeys([*(identifiers.find(x) if x.alleles else ()), *names.columns]))
    roles = dataclasses.replace(roles, targets=traits, identifiers=naming, dropped=unused)
    return Joined(Match.of(table, (), names.how), roles, animals if herd.matrices else (), herd)


def permanent_effect(table: Table, rows: np.ndarray, roles: Roles) -> list[str]:
    """Returns the animals' column, if it has to be a random effect that the user has not named.

    What an animal's repeated records share would otherwise pass for genetic.
    """
    numbers = table.column(ANIMAL)[rows]
    count = len(np.unique(numbers))

    def names_the_animals(name: str) -> bool:
        labels = table.labels(name)[rows]
        return len(set(labels)) == count == len({*zip(numbers, labels, strict=True)})

    if count == len(rows) or any(map(names_the_animals, roles.random)):
        return []
    columns = [name for name in roles.identifiers if name in table.positions]
    name = next(filter(names_the_animals, reversed(columns)), None)
    if name is None:
        raise ValueError(
            f"{table.path}: animals have several records, and so a permanent effect each. Name a "
            f"column that tells all animals apart in {setting('random')}."
        )
    note(f"Animals have several records, so the term {name!r} gives each a permanent effect.")
    return [name]


def _relatives(
    breeding: Breeding, dialect: Dialect, tables: Sequence[Table], by_family: bool
) -> tuple[Parents | None, Relationship | None]:
    known = {cell for table in tables for name in table.names[:2] for cell in table.labels(name)}
    parents = relationship = None
    if breeding.pedigree:
        parents = relatives.pedigree(breeding.pedigree, dialect, known, by_family=by_family)
    if breeding.relationship:
        relationship = relatives.relationship(breeding.relationship, dialect)
    return parents, relationship


def _inputs(x: Table, other: Table | None, names: records.Names, request: Request) -> list[str]:
    """Beside a pedigree, a table of records has other traits, which must not become inputs."""
    if other is None and not request.is_chosen:
        return []
    used = request.roles.used
    left_out = {*used, *names.columns, *identifiers.find(x, used)}
    return [name for name in x.names if name not in left_out]


def _with_markers(
    herd: Herd, genotypes: Genotypes, animals: Sequence[str], recorded: np.ndarray, request: Request
) -> Herd:
    """Returns the herd with the markers' terms, for the genotyped animals alone."""
    impute = request.roles.impute is not False
    if not impute:
        genotypes.require_calls()
    # These have no mean, on which a new animal's call could be centred.
    is_uncalled = genotypes.calls.min(axis=1) == packed_calls.MISSING
    genotypes = genotypes.without(is_uncalled, "that have no call", ())
    count, n = genotypes.calls.shape
    gaps = packed_calls.gaps(genotypes.calls)
    sparse = listed(itertools.compress(animals, 2 * gaps > count), 4)
    if sparse:
        path = genotypes.samples.path
        note(f"{path}: {sparse} lack over half of their calls, which take the mean.")
    # The single-step method ties the mean of all genotyped animals to their pedigree.
    is_single_step = bool(request.breeding.pedigree) and n < len(animals)
    base = np.isin(np.arange(n), recorded)
    if is_single_step or base.sum() < 2:
        base = np.ones(n, bool)
    offset, scale, _ = genotypes.coding
    reference, kernels = Reference.of(genotypes.calls, base, genotypes.names, offset, scale)
    source = dataclasses.replace(
        herd.source,
        inputs=genotypes.names,
        alleles=genotypes.alleles,
        means=(offset + scale * reference.center).tolist(),
        impute=impute,
    )
    return Herd(
        source,
        reference,
        matrices={name: kernels[name] for name in (herds.ADDITIVE, *(request.terms or ()))},
        markers=genotypes.markers,
        facts={**herd.facts, "genotyped": n, "missing_calls": int(gaps[base].sum())},
        is_single_step=is_single_step,
    )


def _with_matrices(herd: Herd, matrices: Mapping[str, Any], terms: Sequence[str]) -> Herd:
    """Returns the herd with the terms that were asked for, and with GBLUP's if those are others."""
    if herds.GAUSSIAN not in matrices:
        return herd._replace(matrices=matrices)
    unwanted = {herds.ADDITIVE}.difference(terms)
    return herd._replace(
        matrices={name: each for name, each in matrices.items() if name not in unwanted},
        additive_matrices={name: each for name, each in matrices.items() if name != herds.GAUSSIAN},
    )


def _check_members(
    path: str, members: set[str], animals: Sequence[str], recorded: np.ndarray
) -> None:
    if len(recorded) and not any(animals[i] in members for i in recorded):
        examples = listed([animals[i] for i in recorded[:3]])
        raise ValueError(f"{path} has none of the animals with records, such as {examples}.")
    absent = [name for name in animals if name not in members]
    if absent:
        note(
            f"{path} lacks {len(absent):,} of the animals, {listed(absent, 3)}, and so says "
            "nothing of their kin."
        )
