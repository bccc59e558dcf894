"""New animals for a model of a herd: by their genotypes, their parents or their names."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

import jbrnn
from jbrnn.cli.herds import Herd
from jbrnn.genetics import herds, markers
from jbrnn.genetics.markers import Reference
from jbrnn.genetics.pedigrees import Parents
from jbrnn.tables import alignment, records
from jbrnn.tables.encoder import Encoder
from jbrnn.tables.genotypes import Genotypes, as_table
from jbrnn.tables.messages import listed, note
from jbrnn.tables.table import Table


def read(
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
    x = found.samples if found else as_table(source)
    if not found and not herd.reference and not (x.named and herd.source.named):
        x = alignment.aligned(x, herd.source)
    x = records.apart(x, other, has_inputs=not found)
    members = {*encoder.animals, *parents}
    known = set() if found or not terms else members
    names = records.names(x, other, [*ids, *encoder.identifiers], encoder.targets, known)
    new = records.join(x, other, names, found, (), [x.path])
    by_name = terms & {herds.PEDIGREE, herds.RELATIONSHIP}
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
    absent = [name for name in encoder.effects if name not in new.table.positions]
    table = new.table.with_gaps_in(absent)
    if (gaps := table.gaps(encoder.effects)).any():
        lacking = listed(np.array(encoder.effects)[gaps.any(axis=0)])
        note(
            f"{gaps.any(axis=1).sum():,} rows have no record of {lacking}, and take the training "
            "rows' means."
        )
    return table, new.animals, prepare if terms else None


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
        _check_frequencies(found, herd.reference, bool(source.alleles), bool(herd.source.alleles))
    return found


def _check_frequencies(
    found: Genotypes, reference: Reference, new_has_alleles: bool, old_has_alleles: bool
) -> None:
    """A plain table names no alleles, but a rare one that has become common was swapped."""
    (sums, called), path = markers.totals(found.calls), found.samples.path
    is_foreign = new_has_alleles or old_has_alleles
    old, new = reference.center - 1, sums / np.maximum(called, 1) - 1
    telling = (abs(old) > 0.3) & (called > 0)
    swapped = (
        telling
        & (old * new < 0)
        & (abs(new - old) > 4 * np.sqrt((1 - old**2) / np.maximum(called, 1)))
    )
    if swapped.sum() > max(1, 0.05 * telling.sum()):
        message = (
            f"{path} seems to count the other allele than the model does, at {swapped.sum():,} "
            f"markers or more, such as {found.names[swapped.argmax()]!r}. Use one format for both."
        )
        if is_foreign:
            raise ValueError(message)
        note(message)
    elif is_foreign:
        plain = "The model's training table" if new_has_alleles else path
        note(f"{plain} names no alleles, so each marker is taken to count the same one in both.")
