"""New animals for a model of a herd: by their genotypes, their parents or their names."""

import functools
import itertools
import pathlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jbrnn.brnn import Model
from jbrnn.core import packed_calls
from jbrnn.genetics import candidates, herds, pedigrees
from jbrnn.genetics.markers import Reference
from jbrnn.genetics.pedigrees import Parents
from jbrnn.pipeline.herds import Herd
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.encoding import alignment, alleles, matching, records
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.genotypes import Coding, Genotypes, as_table, missing_code, review_coding
from jbrnn.tables.io import relatives
from jbrnn.tables.messages import listed, note, setting
from jbrnn.tables.table import Table


class NewAnimals(NamedTuple):
    """The animals of new rows.

    Attributes:
        numbers: What each is in the rows' last feature.
        change: What makes a model take them, if it does not as it is.
    """

    names: Sequence[str] = ()
    numbers: np.ndarray = np.zeros(0, int)
    change: Callable[[Model], Model] | None = None

    @classmethod
    def of_model(cls, encoder: Encoder) -> "NewAnimals":
        """Returns a model's own animals."""
        return cls(encoder.animals, np.arange(len(encoder.animals)))


def parents_in(
    path: pathlib.Path | None, dialect: Dialect, encoder: Encoder, herd: Herd
) -> Parents:
    """Reads any pedigree that adds to the model's own."""
    if path is None:
        return {}
    known = set(encoder.animals)
    parents = relatives.pedigree(path, dialect, known, by_family=_is_by_family(herd))
    pedigrees.require_known_names(known, parents)
    return parents


def join(
    source: Table | Genotypes,
    other: Table | None,
    encoder: Encoder,
    herd: Herd,
    ids: Sequence[str],
    parents: Parents,
) -> tuple[Table, NewAnimals]:
    """Returns one table of the new rows, which numbers their animals in turn, and those animals."""
    terms = set(herd.matrices)
    genotypes = _as_trained(source, herd, are_needed=not encoder.identifiers)
    x = genotypes.samples if genotypes else as_table(source)
    if not genotypes and not herd.reference and not (x.named and herd.source.named):
        x = alignment.aligned(x, herd.source)
    x = records.apart(x, other, has_inputs=not genotypes)
    members = {*encoder.animals, *parents}
    names = records.names(
        x,
        other,
        [*ids, *encoder.identifiers],
        encoder.targets,
        members if terms and not genotypes else set(),
        by_family=_is_by_family(herd) or matching.has_twins(x),
    )
    table, animals, genotypes = records.join(x, other, names, genotypes, (), [x.path])
    strangers = [name for name in animals if terms and name not in members]
    if strangers and not genotypes:
        message = f"{x.path}: the animal {strangers[0]!r} is in none of the model's files."
        if herds.has_pedigree(herd.matrices):
            message += f" Give its parents in {setting('pedigree')}."
        raise ValueError(message)
    by_name = sorted(terms & {herds.PEDIGREE, herds.RELATIONSHIP})
    if strangers and by_name:
        where = " and the ".join(by_name)
        note(f"{x.path}: {listed(strangers, 3)} count as unrelated in the {where}.")
    if genotypes and not encoder.impute:
        genotypes.require_calls()
    calls = genotypes.calls if genotypes else None
    table = _with_effects(table, encoder)
    if herds.are_operators(herd.matrices):
        return table, _in_pedigree(animals, calls, parents, encoder, herd)
    change = functools.partial(
        candidates.by_matrices, encoder.animals, herd.reference, animals, calls, parents
    )
    return table, NewAnimals(animals, np.arange(len(animals)), change if terms else None)


def _in_pedigree(
    animals: Sequence[str], calls: np.ndarray | None, parents: Parents, encoder: Encoder, herd: Herd
) -> NewAnimals:
    """Numbers the animals after the model's own, whose pedigree grows by any that it lacks."""
    everyone = list(dict.fromkeys([*encoder.animals, *parents, *animals]))
    places = {name: i for i, name in enumerate(everyone)}
    numbers = np.array([places[name] for name in animals])
    genotypes = None
    if calls is not None and herd.reference is not None:
        is_new = numbers >= herd.reference.calls.shape[1]
        if is_new.any():
            genotypes = candidates.MoreGenotypes.of(
                herd.reference, numbers[is_new], calls[:, is_new]
            )
    if genotypes is None and len(everyone) == len(encoder.animals):
        return NewAnimals(animals, numbers)
    more = pedigrees.numbered(everyone, parents)[len(encoder.animals) :]
    return NewAnimals(
        animals, numbers, functools.partial(candidates.by_operators, everyone, more, genotypes)
    )


def _is_by_family(herd: Herd) -> bool:
    return tuple(herd.source.identifiers) == matching.FAMILY_AND_ANIMAL


def _with_effects(table: Table, encoder: Encoder) -> Table:
    """Returns the table with a column for each fixed effect, and notes the gaps in those."""
    table = table.with_gaps_in([name for name in encoder.effects if name not in table.positions])
    is_empty = table.gaps(encoder.effects)
    if is_empty.any():
        lacking = listed(np.array(encoder.effects)[is_empty.any(axis=0)])
        count = is_empty.any(axis=1).sum()
        note(f"{count:,} rows have no record of {lacking}, and take the training rows' means.")
    return table


def _as_trained(source: Table | Genotypes, herd: Herd, *, are_needed: bool) -> Genotypes | None:
    """Returns the model's markers, counting its alleles. A table of names alone has none."""
    reference = herd.reference
    if reference is None:
        return None
    wanted = herd.source.markers
    if isinstance(source, Genotypes) and not herd.source.named:
        source = source.table()
    if isinstance(source, Table):
        if not (source.named and herd.source.named):
            source = alignment.aligned(source, herd.source)
        spellings = {*wanted, *itertools.starmap(alleles.stem, wanted.items())}
        names = [name for name in source.names if name in spellings]
        if not names and are_needed:
            alleles.positions_of(source.path, (), None, wanted)  # It refuses the table.
        if not names:
            return None
        if source.alleles:
            coding = Coding()
        else:
            coding = Coding(reference.offset, reference.scale)
        if coding.scale == 1:
            coding = coding._replace(missing=missing_code(source, names))
            review_coding(source.path, coding)
        source = Genotypes.of_table(source, names, coding)
    genotypes = alleles.as_trained(source, alleles.Counted(wanted, reference.center.tolist()))
    if not (source.alleles and herd.source.alleles):
        _check_frequencies(genotypes, reference, bool(source.alleles), bool(herd.source.alleles))
    return genotypes


def _check_frequencies(
    genotypes: Genotypes, reference: Reference, new_has_alleles: bool, old_has_alleles: bool
) -> None:
    """A plain table names no alleles, but a rare one that has become common was swapped."""
    path = genotypes.samples.path
    sums, called = packed_calls.totals(genotypes.calls)
    count = np.maximum(called, 1)
    old = reference.center - 1
    new = sums / count - 1
    is_telling = (abs(old) > 0.3) & (called > 0)
    is_far = abs(new - old) > 4 * np.sqrt((1 - old**2) / count)
    is_swapped = is_telling & (old * new < 0) & is_far
    formats_differ = new_has_alleles or old_has_alleles
    if is_swapped.sum() > max(1, 0.05 * is_telling.sum()):
        example = genotypes.names[is_swapped.argmax()]
        message = (
            f"{path} seems to count the other allele than the model does, at {is_swapped.sum():,} "
            f"markers or more, such as {example!r}. Use one format for both."
        )
        if formats_differ:
            raise ValueError(message)
        note(message)
    elif formats_differ:
        plain = "The model's training table" if new_has_alleles else path
        note(f"{plain} names no alleles, so each marker is taken to count the same one in both.")
