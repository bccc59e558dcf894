"""From a breeder's files and flags to one table of records, and the animals' matrices."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

import jbrnn
from jbrnn.cli.flags import Mixed, Roles
from jbrnn.genetics import herds, markers
from jbrnn.genetics.markers import Reference
from jbrnn.genetics.pedigrees import Parents
from jbrnn.tables import alignment, genotypes, identifiers, records, relatives, targets
from jbrnn.tables.encoder import ANIMAL, Encoder
from jbrnn.tables.genotypes import Genotypes, Marker
from jbrnn.tables.matching import Match
from jbrnn.tables.messages import listed, note
from jbrnn.tables.table import Dialect, Table

_FEWEST, _FEWEST_BINARY = 20, 100  # Columns of counts that make a plain table one of genotypes.


class Herd(NamedTuple):
    """What a model needs besides its encoder. The first two are saved with it."""

    source: Encoder  # Of the first table. With a reference, its inputs are the markers.
    reference: Reference | None
    matrices: Mapping[str, Array] = {}
    markers: Sequence[Marker] = ()
    facts: Mapping[str, Any] = {}  # For the report.


class Wanted(NamedTuple):
    """The flags, with every column by its name."""

    roles: Roles
    mixed: Mixed
    targets: Sequence[str]
    special: Sequence[str]  # The weights and the folds.
    terms: tuple[str, ...] | None  # Of the markers, unless they are inputs like any others.
    is_chosen: bool  # Whether a flag says what to do with the inputs.

    @property
    def used(self) -> set[str]:
        own = self.roles.id, self.roles.drop, self.mixed.fixed, self.mixed.random
        return {*self.targets, *self.special, *(name for names in own for name in names or ())}


class Joined(NamedTuple):
    table: Table
    wanted: Wanted
    animals: Sequence[str]  # Empty, where no term needs them.
    herd: Herd
    how: str


def as_genotypes(source: Table | Genotypes, wanted: Wanted) -> Genotypes | None:
    """A file of genotypes, or a table whose inputs are nearly all counts of alleles."""
    if isinstance(source, Genotypes):
        return source
    mixed, used = wanted.mixed, wanted.used
    is_asked = bool(mixed.changed() or (wanted.terms and wanted.is_chosen))
    fewest = 1 if mixed.has_relatives and wanted.is_chosen else _FEWEST
    if np.sum(~(abs(source.values[:50]) > 2).any(axis=0)) < fewest:
        return None
    free = [name for name in source.names if name not in used]
    ids = set(identifiers.find(source, used))
    names, offset, is_binary = genotypes.counted_in(
        source, free := [a for a in free if a not in ids]
    )
    if len(names) < max(_FEWEST_BINARY if is_binary and not is_asked else fewest, 0.9 * len(free)):
        return None
    if len(names) < len(free) and not mixed.has_effects:
        if wanted.terms and len(names) >= _FEWEST_BINARY:
            others = listed(sorted(set(free).difference(names)), 4)
            note(
                f"{source.path} looks like genotypes beside {others}. For a mixed model, name "
                "those in --fixed, --random or --drop."
            )
        return None
    return Genotypes.of_table(source, names, offset)


def filtered(found: Genotypes, wanted: Wanted, *, is_file: bool) -> tuple[Genotypes, Wanted]:
    """Without the markers that --drop, --maf and --call-rate leave out."""
    names, mixed, path = np.array(found.names), wanted.mixed, found.samples.path
    passing, dropped = found.passing(mixed.maf, mixed.call_rate), wanted.roles.drop or []
    if not passing.all():
        note(f"{path}: the filters leave out {np.sum(~passing):,} of {len(names):,} markers.")
    kept = found.keeping(passing & ~np.isin(names, dropped))
    if is_file:
        dropped = [name for name in dropped if name in found.samples.positions]
    else:
        dropped = [*dropped, *names[~passing].tolist()]
    wanted = wanted._replace(roles=dataclasses.replace(wanted.roles, drop=dropped))
    # A marker that is a target or a fixed effect has to be a column of numbers.
    is_needed = is_file and wanted.used.intersection(kept.names)
    return kept, wanted._replace(terms=None) if is_needed else wanted


def note_repeats(table: Table, rows: np.ndarray, encoder: Encoder) -> None:
    """Of repeated records, if no random effect stands for what an animal's records share."""
    numbers = table.column(ANIMAL)[rows]
    count = len(np.unique(numbers))
    pairs = (len({*zip(numbers, table.labels(name)[rows], strict=True)}) for name in encoder.levels)
    levels = (len(own) for own in encoder.levels.values())
    if (
        count < len(rows)
        and encoder.identifiers
        and (count, count) not in zip(pairs, levels, strict=True)
    ):
        note(
            f"Some animals have several records. --random {encoder.identifiers[-1]} adds a "
            "permanent effect of each, which would otherwise pass for genetic."
        )


def join(
    source: Table | Genotypes, other: Table | None, wanted: Wanted, dialect: Dialect, header: Table
) -> Joined:
    """`source` is genotypes only if they are to be terms. `header` has its columns."""
    mixed, found = wanted.mixed, source if isinstance(source, Genotypes) else None
    x = _beside(source.samples if isinstance(source, Genotypes) else source, other, found)
    known = {
        cell
        for table in filter(None, (x, other))
        for name in table.names[:2]
        for cell in table.labels(name)
    }
    parents = relatives.pedigree(mixed.pedigree, dialect, known) if mixed.pedigree else None
    given = relatives.relationship(mixed.relationship, dialect) if mixed.relationship else None
    related = [*dict.fromkeys([*(given[0] if given else ()), *(parents or ())])]
    besides = [*wanted.targets, *wanted.special]
    names = records.names(x, other, wanted.roles.id or (), besides, set(related))
    own = Match(other or x, np.arange(len(other or x)), names.keys)
    effects = [*(mixed.fixed or ()), *(mixed.random or ())]
    chosen = targets.choose(
        own, wanted.targets, own_file=other is not None, besides=[*wanted.special, *effects]
    )
    files = [header.path] * bool(found or x.alleles or not related)
    files += [str(path) for path in (mixed.pedigree, mixed.relationship) if path]
    herd = records.join(x, other, names, found, related, files)
    table, found = herd.table, herd.genotypes
    recorded = np.unique(table.column(ANIMAL)[~table.gaps(chosen).all(axis=1)]).astype(int)
    for path, members in (mixed.pedigree, parents), (mixed.relationship, given and given[0]):
        if members:
            _check_members(str(path), set(members), herd.animals, recorded)
    layout = Encoder(
        header.names, header.named, found.names if found else _inputs(x, wanted, names, other)
    )
    layout = dataclasses.replace(
        layout, targets=chosen, identifiers=names.columns, missing=table.missing
    )
    reference, kernels, facts = None, dict[str, Array](), dict[str, Any]()
    if found and wanted.terms:
        reference, kernels, facts = _reference(found, herd.animals, recorded, wanted)
        means = (reference.center + found.offset).tolist()
        layout = dataclasses.replace(
            layout, alleles=found.alleles, means=means, impute=wanted.roles.impute is not False
        )
    matrices = herds.matrices(herd.animals, kernels, parents, given)
    kept = {*names.columns, *(mixed.fixed or ()), *(() if found else layout.inputs)}
    unused = [name for name in table.names if name not in kept]
    if (
        other is None
        and (idle := [a for a in unused[1:] if a not in {*wanted.used, *chosen}])
        and not x.alleles
    ):
        note(f"{table.path}: {listed(idle, 4)} are not in the model. See --fixed and --random.")
    ids = [*dict.fromkeys([*(identifiers.find(x) if x.alleles else ()), *names.columns])]
    roles = dataclasses.replace(wanted.roles, id=ids, drop=unused)
    if parents:
        facts |= {
            "in_pedigree": len(parents),
            "founders": list(parents.values()).count((None, None)),
        }
    facts |= {"animals": len(herd.animals), "recorded": len(recorded)}
    described = Herd(layout, reference, matrices, found.markers if found else (), facts)
    return Joined(
        table,
        wanted._replace(roles=roles, targets=chosen),
        herd.animals if matrices else (),
        described,
        names.how,
    )


def for_new(
    source: Table | Genotypes,
    other: Table | None,
    encoder: Encoder,
    herd: Herd,
    ids: Sequence[str],
    parents: Parents,
) -> tuple[Table, Sequence[str], Callable[[jbrnn.Model], jbrnn.Model] | None]:
    """New rows, their animals, and what makes the model take those."""
    terms = set(herd.matrices)
    found = _as_the_models(source, herd, needed=not encoder.identifiers)
    x = found.samples if found else source.table() if isinstance(source, Genotypes) else source
    if not found and not herd.reference and not (x.named and herd.source.named):
        x = alignment.aligned(x, herd.source)
    x = _beside(x, other, found)
    known = set() if found or not terms else {*encoder.animals, *parents}
    names = records.names(x, other, [*ids, *encoder.identifiers], encoder.targets, known)
    new = records.join(x, other, names, found, (), [x.path])
    by_name = terms & {herds.PEDIGREE, herds.RELATIONSHIP}
    members = {*encoder.animals, *parents}
    strangers = [name for name in new.animals if terms and name not in members]
    if strangers and not found:
        remedy = " Give its parents in --pedigree." * (herds.PEDIGREE in terms)
        raise ValueError(
            f"{x.path}: the animal {strangers[0]!r} is in none of the model's files.{remedy}"
        )
    if strangers and by_name:
        note(
            f"{x.path}: {listed(strangers, 3)} count as unrelated in the "
            f"{' and the '.join(sorted(by_name))}."
        )
    if new.genotypes and not encoder.impute:
        new.genotypes.require_calls()
    calls = new.genotypes.calls if new.genotypes else None
    prepare = functools.partial(
        herds.for_new, encoder.animals, herd.reference, new.animals, calls, parents
    )
    absent = [name for name in encoder.fixed if name not in new.table.positions]
    table = new.table.with_gaps_in(absent)
    if (gaps := table.gaps(encoder.fixed)).any():
        lacking = listed(np.array(encoder.fixed)[gaps.any(axis=0)])
        note(
            f"{gaps.any(axis=1).sum():,} rows have no record of {lacking}, and take the training "
            "rows' means."
        )
    return table, new.animals, prepare if terms else None


def _beside(x: Table, other: Table | None, found: Genotypes | None) -> Table:
    """Two tables without headers would both have a column1."""
    if other is None or x.named or other.named:
        return x
    if not found:
        raise ValueError(f"For a mixed model, {x.path} or {other.path} needs a header.")
    return dataclasses.replace(
        x,
        names=tuple(f"id{j + 1}" for j in range(len(x.names))),
        places=x.places and (lambda row, name: f"{x.path}, {x.unit} {x.line(row)}"),
    )


def _inputs(x: Table, wanted: Wanted, names: records.Names, other: Table | None) -> list[str]:
    """Beside a pedigree, a table of records has other traits, which must not become inputs."""
    if other is None and not wanted.is_chosen:
        return []
    apart = {*wanted.used, *names.columns, *identifiers.find(x, wanted.used)}
    return [name for name in x.names if name not in apart]


def _reference(
    found: Genotypes, animals: Sequence[str], recorded: np.ndarray, wanted: Wanted
) -> tuple[Reference, dict[str, Array], dict[str, Any]]:
    base = np.isin(np.arange(found.calls.shape[1]), recorded)
    if wanted.roles.impute is False:
        found.require_calls()
    reference, kernels = Reference.of(
        found.calls, base if base.sum() > 1 else base | True, found.names, found.offset
    )
    missing = int(len(found.calls) * base.sum() - markers.totals(found.calls, base)[1].sum())
    gaps = sum(
        np.count_nonzero(block == markers.MISSING, axis=0)
        for block in np.array_split(found.calls, 1 + len(found.calls) // 2048)
    )
    if len(sparse := np.flatnonzero(2 * gaps > len(found.calls))):
        names = listed((animals[i] for i in sparse.tolist()), 4)
        note(f"{found.samples.path}: {names} lack over half of their calls, which take the mean.")
    facts = {"genotyped": len(base), "missing_calls": missing}
    return reference, {name: kernels[name] for name in wanted.terms or ()}, facts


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


def _as_the_models(source: Table | Genotypes, herd: Herd, *, needed: bool) -> Genotypes | None:
    """With the model's markers and alleles. Unless they are `needed`, a table may have none."""
    if herd.reference is None:
        return None
    wanted = herd.source.markers
    if isinstance(source, Genotypes) and not herd.source.named:
        source = source.table()
    if isinstance(source, Table):
        if not (source.named and herd.source.named):
            source = alignment.aligned(source, herd.source)
        stems = {alignment.stem(*pair) for pair in wanted.items()}
        if not (names := [name for name in source.names if name in wanted or name in stems]):
            if needed:
                alignment.marker_places(source.path, (), None, wanted)
            return None
        source = Genotypes.of_table(source, names, herd.reference.offset)
    found = alignment.with_markers(source, wanted)
    if not (source.alleles and herd.source.alleles):
        _check_frequencies(
            found, herd.reference, is_foreign=bool(source.alleles or herd.source.alleles)
        )
    return found


def _check_frequencies(found: Genotypes, reference: Reference, *, is_foreign: bool) -> None:
    """A plain table names no alleles, but a rare one that has become common was swapped."""
    (sums, called), path = markers.totals(found.calls), found.samples.path
    old, new = reference.center - 1, sums / np.maximum(called, 1) - 1
    telling = (abs(old) > 0.3) & (called > 0)
    swapped = (
        telling
        & (old * new < 0)
        & (abs(new - old) > 4 * np.sqrt((1 - old**2) / np.maximum(called, 1)))
    )
    if swapped.sum() > max(1, 0.05 * telling.sum()):
        message = f"{path} seems to count the other allele than the model does, at {swapped.sum():,} markers or more, such as {found.names[swapped.argmax()]!r}. Use one format for both files."
        if is_foreign:
            raise ValueError(message)
        note(message)
    elif is_foreign:
        note(
            f"{path}: a plain table names no alleles, so each marker is taken to count the same "
            "one."
        )
