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
_OF_ONE_VALUE = "genetic_value", "reliability", "rank"


class Effects(NamedTuple):
    """Columns that say what each effect is of, and then arrays (effects, traits)."""

    names: dict[str, np.ndarray]
    mean: np.ndarray
    std: np.ndarray


class _Ranked(NamedTuple):
    """The sum of some terms, (animals, traits). The highest value has the rank 1."""

    value: np.ndarray
    reliability: np.ndarray
    rank: np.ndarray


def check(herd: Herd | None, *, ranking: File) -> None:
    """Refuses, before the fit, a file that the model would have nothing for."""
    if ranking and not (herd and herd.matrices):
        raise ValueError(
            "--ranking needs genetic terms: genotypes without --neurons, --pedigree or "
            "--relationship."
        )


def add_estimates(
    told: report.Report,
    model: jbrnn.Model,
    additive: jbrnn.Model | None,
    encoder: Encoder,
    traits: Sequence[str],
) -> None:
    """Adds to what the report has of the model. `additive` is GBLUP, if the model is not."""
    facts: dict[str, Any] = {"variance_errors": model.variance_errors}
    if encoder.codes and estimates.has_liability(model):
        facts |= _variances(told, model, additive, traits)
    breeding = additive or model
    if _genetic_terms(breeding) and breeding._noise_correlation is not None:
        correlations = genetics.correlations(breeding, _genetic_terms(breeding))
        facts |= {
            "genetic_correlations": correlations.value,
            "genetic_correlation_errors": correlations.error,
        }
        lines = zip(
            traits[:_MOST_SHOWN], zip(*map(np.array, correlations), strict=True), strict=False
        )
        told.add(_table("genetic correlation", traits, dict(lines), ".3f"))
    if (own := learning.fixed_features(encoder)) and estimates.has_liability(model):
        names, mean, std = _of_inputs(model, encoder, own)
        each = list(zip(names["input"], zip(mean, std, strict=True), strict=True))
        facts["fixed"] = {name: {"effect": a.squeeze(), "sd": b.squeeze()} for name, (a, b) in each}
        told.add(_table("fixed effect (standard error)", traits, dict(each[: 3 * _MOST_SHOWN])))
    told.facts["model"] |= jax.tree.map(lambda a: a.tolist(), facts)


def _variances(
    told: report.Report, model: jbrnn.Model, additive: jbrnn.Model | None, traits: Sequence[str]
) -> dict[str, Any]:
    """Shows the variances with any heritabilities, and returns the facts that the model lacks."""

    def by_trait(matrices: Any) -> np.ndarray:
        return np.diagonal(np.reshape(np.array(matrices), (-1, len(traits), len(traits))).mean(0))

    def show(title: str, fitted: jbrnn.Model, share: str) -> dict[str, Any]:
        errors = fitted.variance_errors or jax.tree.map(lambda a: np.nan * a, fitted.variances)
        lines = {k: (by_trait(a), by_trait(errors[k])) for k, a in fitted.variances.items()}
        facts = {}
        if terms := _genetic_terms(fitted):
            value, error = genetics.total_heritability(fitted, terms)
            facts = {share: value, f"{share}_error": error}
            lines[share.replace("_", " ")] = np.ravel(value), np.ravel(error)
        told.add(_table(title, traits, lines))
        return facts

    if additive is None:
        return show("variance (standard error)", model, "heritability")
    facts = show("variance (standard error)", model, "total_heritability")
    facts |= show("without the Gaussian term", additive, "heritability")
    return facts | {
        "additive_heritability": facts["heritability"],
        "additive_heritability_error": facts["heritability_error"],
        "additive_variances": additive.variances,
        "additive_variance_errors": additive.variance_errors,
    }


def values(
    model: jbrnn.Model, additive: jbrnn.Model | None, count: int, traits: Sequence[str]
) -> dict[str, np.ndarray]:
    """Returns columns with a row for each of the model's animals.

    `reliability` and `rank` are of the breeding value, which is what an animal passes on.
    """
    if not (terms := _genetic_terms(model)) or not estimates.has_liability(model):
        return {}
    total = _ranked(model, terms, count)
    breeding = additive or model
    passed_on = [name for name in _genetic_terms(breeding) if name != herds.GAUSSIAN]
    if herds.GAUSSIAN not in terms or not passed_on:
        return writing.by_target(dict(zip(_OF_ONE_VALUE, total, strict=True)), traits)
    narrow = _ranked(breeding, passed_on, count)
    columns = {
        "genetic_value": total.value,
        "reliability": narrow.reliability,
        "rank": narrow.rank,
        "additive_value": narrow.value,
        "total_reliability": total.reliability,
        "total_rank": total.rank,
    }
    return writing.by_target(columns, traits)


def _ranked(model: jbrnn.Model, terms: Sequence[str], count: int) -> _Ranked:
    x = np.zeros((count, model.x_scaling.scale.shape[-1]))
    x[:, -1] = np.arange(count)
    value, _, reliability = (
        np.array(a).reshape(count, -1) for a in genetics.values(model, x, terms)
    )
    rank = 1 + np.argsort(np.argsort(-value, axis=0, kind="stable"), axis=0)
    return _Ranked(value, reliability, rank)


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
