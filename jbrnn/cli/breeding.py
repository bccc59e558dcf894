"""What is reported of a mixed model: its variances, its effects and each animal's values."""

import pathlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jbrnn
from jbrnn import genetics
from jbrnn.cli import report, writing
from jbrnn.cli.flags import File
from jbrnn.cli.herds import Herd
from jbrnn.genetics import estimates, herds
from jbrnn.tables import alignment, learning
from jbrnn.tables.encoder import Encoder
from jbrnn.tables.targets import Targets

_MOST_SHOWN = 8  # Traits, and three times as many fixed effects. The JSON has all.


class Effects(NamedTuple):
    """Columns that say what each effect is of, and then arrays (effects, traits)."""

    names: dict[str, np.ndarray]
    mean: np.ndarray
    std: np.ndarray


def check(herd: Herd | None, *, ranking: File, effects: File = None) -> None:
    """Refuses, before the fit, a file that the model would have nothing for."""
    if ranking and not (herd and herd.matrices):
        raise ValueError(
            "--ranking needs genetic terms: genotypes without --neurons, --pedigree or "
            "--relationship."
        )
    if effects and herd and herd.reference and herds.ADDITIVE not in herd.matrices:
        raise ValueError("--effects are those of the additive term. Add linear to --kernel.")


def add_estimates(
    told: report.Report, model: jbrnn.Model, encoder: Encoder, traits: Sequence[str]
) -> None:
    """Adds to what the report has of the model."""
    facts: dict[str, Any] = {"variance_errors": model.variance_errors}
    if encoder.codes and estimates.has_liability(model):
        facts |= _variances(told, model, traits)
    if _genetic_terms(model) and model._noise_correlation is not None:
        found = genetics.correlations(model, _genetic_terms(model))
        facts |= {"genetic_correlations": found.value, "genetic_correlation_errors": found.error}
        lines = zip(traits[:_MOST_SHOWN], zip(*map(np.array, found), strict=True), strict=False)
        told.add(_table("genetic correlation", traits, dict(lines), ".3f"))
    if (own := learning.fixed_features(encoder)) and estimates.has_liability(model):
        names, mean, std = _of_inputs(model, encoder, own)
        each = list(zip(names["input"], zip(mean, std, strict=True), strict=True))
        facts["fixed"] = {name: {"effect": a.squeeze(), "sd": b.squeeze()} for name, (a, b) in each}
        told.add(_table("fixed effect (standard error)", traits, dict(each[: 3 * _MOST_SHOWN])))
    told.facts["model"] |= jax.tree.map(lambda a: a.tolist(), facts)


def _variances(told: report.Report, model: jbrnn.Model, traits: Sequence[str]) -> dict[str, Any]:
    """Shows them with any heritability, which it also gives."""

    def by_trait(matrices: Any) -> np.ndarray:
        return np.diagonal(np.reshape(np.array(matrices), (-1, len(traits), len(traits))).mean(0))

    errors = model.variance_errors or jax.tree.map(lambda a: np.nan * a, model.variances)
    lines = {name: (by_trait(a), by_trait(errors[name])) for name, a in model.variances.items()}
    shares, facts = {"heritability": _genetic_terms(model)}, dict[str, Any]()
    shares["additive_heritability"] = _additive_terms(model)
    for name, terms in shares.items():
        if terms:
            facts[name], facts[f"{name}_error"] = found = genetics.heritability(model, terms)
            lines[name.replace("_", " ")] = np.ravel(found.value), np.ravel(found.error)
    told.add(_table("variance (standard error)", traits, lines))
    return facts


def values(model: jbrnn.Model, count: int, traits: Sequence[str]) -> dict[str, np.ndarray]:
    """Columns with a row for each of the model's animals. The highest value has the rank 1."""
    if not (terms := _genetic_terms(model)) or not estimates.has_liability(model):
        return {}
    x = np.zeros((count, model.x_scaling.scale.shape[-1]))
    x[:, -1] = np.arange(count)
    value, _, reliability = (
        np.array(a).reshape(count, -1) for a in genetics.values(model, x, terms)
    )
    ranks = 1 + np.argsort(np.argsort(-value, axis=0, kind="stable"), axis=0)
    found = {"genetic_value": value, "reliability": reliability, "rank": ranks}
    if additive := _additive_terms(model):
        found["additive_value"] = np.array(genetics.values(model, x, additive).value).reshape(
            count, -1
        )
    return writing.by_target(found, traits)


def by_row(columns: Mapping[str, np.ndarray], x: np.ndarray) -> dict[str, np.ndarray]:
    """From those of `values` to the rows of x."""
    return {name: a[x[:, -1].astype(int)] for name, a in columns.items()}


def write_ranking(
    path: pathlib.Path, encoder: Encoder, animals: Sequence[str], columns: Mapping[str, np.ndarray]
) -> None:
    """The best of the first trait comes first."""
    if not columns:
        raise ValueError("--ranking: classes without an order have no best. See --order.")
    title = encoder.identifiers[-1] if encoder.identifiers else "row"
    order = np.argsort(next(a for name, a in columns.items() if name.endswith("rank")))
    writing.table(
        path, {title: np.array(animals, object)[order]}, {k: a[order] for k, a in columns.items()}
    )


def effects(model: jbrnn.Model, encoder: Encoder, herd: Herd | None) -> Effects:
    """Of the markers if they are terms, and else of the inputs."""
    if herd is None or herd.reference is None:
        return _of_inputs(model, encoder, range(len(encoder.sources) - len(encoder.codes)))
    names, alleles, chromosomes, positions = zip(*herd.markers, strict=True)
    columns = {"marker": np.array([*map(alignment.stem, names, alleles)], object)}
    if any(chromosomes):
        whole = np.array([int(a) if a == a else "" for a in positions], object)
        columns |= {"chromosome": np.array(chromosomes, object), "position": whole}
    if any(alleles):
        columns["allele"] = np.array([pair.partition("/")[0] for pair in alleles], object)
    return Effects(columns, *herds.marker_effects(model, herd.reference))


def write_effects(path: pathlib.Path, found: Effects, targets: Targets) -> None:
    """Classes in no order have an effect each."""
    traits = targets.classes if targets.classes and found.mean.shape[1] > 1 else targets.names
    writing.table(
        path, found.names, writing.by_target({"effect": found.mean, "sd": found.std}, traits)
    )


def _genetic_terms(model: jbrnn.Model) -> list[str]:
    return list(herds.matrices_of(model))


def _additive_terms(model: jbrnn.Model) -> list[str]:
    """The others, in a model with a Gaussian term."""
    terms = _genetic_terms(model)
    return [name for name in terms if name != herds.GAUSSIAN and herds.GAUSSIAN in terms]


def _of_inputs(model: jbrnn.Model, encoder: Encoder, features: Sequence[int]) -> Effects:
    own, names = np.array(features, int), np.array(encoder.features, object)
    mean, std = (np.array(a).reshape(len(names), -1)[own] for a in jbrnn.effects(model))
    return Effects({"input": names[own]}, mean, std)


def _table(title: str, traits: Sequence[str], lines: Mapping[str, Any], form: str = ".4g") -> str:
    def cell(value: float, error: float) -> str:
        return f"{value:{form}}" + (
            f" ({error:{'.2f' if 'f' in form else '.3g'}})" if error == error else ""
        )

    cells = [[title, *traits[:_MOST_SHOWN]]]
    for name, (own, errors) in lines.items():
        cells.append([f"  {name}", *map(cell, own[:_MOST_SHOWN], errors)])
    return report.aligned(cells)
