"""The files and the flags of --formula, as `jbrnn.mixed` takes them."""

import math
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jbrnn import likelihoods
from jbrnn.cli import flags
from jbrnn.cli.commands.fit import Fit
from jbrnn.pipeline import markers
from jbrnn.pipeline.formula import kinship, levels, syntax, variables
from jbrnn.pipeline.formula.kinship import NamedGenotypes
from jbrnn.pipeline.formula.random_part import RESIDUAL, Key
from jbrnn.pipeline.formula.syntax import Formula
from jbrnn.pipeline.roles import Breeding, Roles
from jbrnn.tables import identifiers, meaning
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.encoding import matching
from jbrnn.tables.genotypes import Genotypes, as_table
from jbrnn.tables.io import reading, relatives, to_pandas
from jbrnn.tables.messages import listed
from jbrnn.tables.table import Table, note_look_alikes


def table(
    path: pathlib.Path,
    dialect: Dialect,
    columns: Sequence[str],
    labels: Mapping[str, Sequence[str]],
) -> Table:
    """Reads records, in which a model's `labels` stay text."""
    return reading.keeping_labels(lambda each: reading.table(path, each, columns), dialect, labels)


def frame(records: Table, columns: Sequence[str], as_levels: Sequence[str]) -> pd.DataFrame:
    """Returns those of these columns that the table has. Only they are looked into."""
    present = [name for name in dict.fromkeys(columns) if name in records.positions]
    of_levels = [name for name in present if name in as_levels]
    others = [name for name in present if name not in as_levels]
    result = pd.DataFrame(index=pd.RangeIndex(len(records)))
    if others:
        result = to_pandas.frame_of(records.some(others, np.arange(len(records))), ())
    for name in present:
        if name in of_levels or meaning.of(records, name).is_category:
            result[name] = _levels(records, name)
    return result


def require_columns(records: Table, columns: Sequence[str]) -> None:
    for name in columns:
        if name not in records.positions:
            raise ValueError(f"{records.path} {variables.lack_of(name, records.names)}")


def groupings_alone(formula: Formula) -> list[str]:
    """Returns the columns that are groupings, and nothing else."""
    others = {name for each in (*formula.predictors, *formula.responses) for name in each.columns}
    named = (syntax.column_of(variable.node) for variable in formula.groupings)
    return [name for name in named if name is not None and name not in others]


def pedigree(path: pathlib.Path, dialect: Dialect, known: Sequence[str]) -> pd.DataFrame:
    parents = relatives.pedigree(path, dialect, set(known))
    sires, dams = zip(*parents.values(), strict=True)
    return pd.DataFrame({"animal": list(parents), "sire": sires, "dam": dams}, dtype=object)


def holds_genotypes(path: pathlib.Path, how: flags.Reading) -> bool:
    return isinstance(reading.source(path, how.dialect, ()), Genotypes)


def genotypes(args: Fit, groupings: Sequence[str]) -> NamedGenotypes:
    """Reads the first of two files. A column with a grouping's name names its animals."""
    source = reading.source(args.data, args.reading.dialect, ())
    first = as_table(source, rows=1)
    naming = [name for name in ("IID", *groupings) if name in first.positions]
    breeding = Breeding(maf=args.mixed.maf, call_rate=args.mixed.call_rate, ranks=True)
    whole: Any = source
    if not isinstance(source, Genotypes):
        terms = tuple(markers.TERMS.values())
        whole = markers.in_table(
            source, Roles(identifiers=naming), breeding, terms, is_chosen=True, has_records=True
        )
    if whole is None:
        raise ValueError(
            f"--formula takes one table with all of its columns, after any genotypes. {args.data} "
            "holds none."
        )
    samples = whole.samples
    naming = naming or identifiers.find(samples)
    if not naming:
        raise ValueError(f"{args.data} has no column with the animals' names.")
    names = matching.names_of(samples, naming[:1])
    return NamedGenotypes(names, markers.filtered(whole, Roles(), breeding))


def related_term(formula: Formula, data: pd.DataFrame, animals: Any, ids: Sequence[str]) -> Key:
    """Returns the grouping whose levels are these animals, or all that --id names."""
    names = [
        name for bar in formula.bars if len(bar.grouping) == 1 for name in bar.grouping[0].columns
    ]
    named = [name for name in ids if name in names]
    if named:
        return named[0] if len(named) == 1 else tuple(named)
    _, known = levels.coded(pd.Series(animals, dtype=object))
    candidates = []
    for name in dict.fromkeys(names):
        _, distinct = levels.coded(data[name])
        distinct = distinct[~kinship.is_unknown(distinct)]
        if np.mean(levels.positions(known, distinct) >= 0) > 0.5:
            candidates.append(name)
    by_name = [name for name in candidates if relatives.is_title_of_animals(name)]
    if len(by_name) == 1 and not any(map(relatives.is_title_of_dams, candidates)):
        return by_name[0]
    if candidates and all(data[name].equals(data[candidates[0]]) for name in candidates):
        return candidates[0]
    if candidates:
        raise ValueError(
            f"The levels of {listed(candidates)} could each be the related animals. Name the term "
            "with --id, or for an animal and its dam pass --id twice."
        )
    raise ValueError(
        f"No random term of the formula has animals such as {listed(known[:3])}. Add one like "
        "(1 | animal), and name it with --id."
    )


def likelihood(settings: flags.Settings) -> Any:
    if settings.order is not None:
        return likelihoods.Ordinal(labels=tuple(settings.order.split(",")))
    return None if settings.likelihood == "auto" else settings.likelihood.value


def variances(equation: flags.Formula) -> dict[Key, Any]:
    """Returns the held variances. A matrix is written row by row, and a site as residual:site."""
    held: dict[Key, Any] = {}
    for name, numbers in equation.held.items():
        size = math.isqrt(len(numbers))
        value: Any = np.reshape(numbers, (size, size)) if size**2 == len(numbers) else numbers
        if equation.residual_by and name.startswith(f"{RESIDUAL}:"):
            held[RESIDUAL] = {**held.get(RESIDUAL, {}), name.partition(":")[2]: value}
        else:
            held[tuple(name.split(",")) if "," in name else name] = value
    return held


def _levels(records: Table, name: str) -> pd.Categorical:
    """Returns a column's labels. Where all are numbers, they come in the numbers' order."""
    labels = pd.Series(records.labels(name), dtype=object)
    distinct = labels[labels != ""].unique()
    note_look_alikes(records, name, distinct[:2000])
    numbers = pd.to_numeric(distinct, errors="coerce")
    order = np.argsort(distinct if np.isnan(numbers).any() else numbers, kind="stable")
    return pd.Categorical(labels.mask(labels == ""), distinct[order])
