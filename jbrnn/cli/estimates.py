"""What is reported of a mixed model: its variances, its correlations and its fixed effects."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jbrnn import Model, genetics
from jbrnn.cli.report import Report
from jbrnn.tables.messages import aligned
from jbrnn.genetics.estimates import has_liability
from jbrnn.pipeline import breeding_values
from jbrnn.pipeline.breeding_values import genetic_terms
from jbrnn.pipeline.table_model import TableModel

_MOST_SHOWN = 8  # Traits, and three times as many fixed effects. The JSON has all.


def add(report: Report, fitted: TableModel) -> None:
    """Adds to what the report has of the model."""
    traits = fitted.targets.names
    facts: dict[str, Any] = {"variance_errors": fitted.model.variance_errors}
    if fitted.encoder.codes and has_liability(fitted.model):
        facts |= _variances(report, fitted, traits)
    facts |= _correlations(report, fitted.additive or fitted.model, traits)
    if fitted.encoder.fixed_features and has_liability(fitted.model):
        facts |= _fixed_effects(report, fitted, traits)
    report.facts["model"] |= jax.tree.map(lambda values: values.tolist(), facts)


def _variances(report: Report, fitted: TableModel, traits: Sequence[str]) -> dict[str, Any]:
    """Shows the variances with any heritabilities, and returns the facts that the model lacks."""

    def by_trait(matrices: Any) -> np.ndarray:
        return np.diagonal(np.reshape(np.array(matrices), (-1, len(traits), len(traits))).mean(0))

    def show(title: str, model: Model, share: str) -> dict[str, Any]:
        errors = model.variance_errors or jax.tree.map(lambda each: np.nan * each, model.variances)
        lines = {
            name: (by_trait(variance), by_trait(errors[name]))
            for name, variance in model.variances.items()
        }
        facts = {}
        if genetic_terms(model):
            value, error = genetics.total_heritability(model, genetic_terms(model))
            facts = {share: value, f"{share}_error": error}
            lines[share.replace("_", " ")] = np.ravel(value), np.ravel(error)
        report.add(_table(title, traits, lines))
        return facts

    if fitted.additive is None:
        return show("variance (standard error)", fitted.model, "heritability")
    facts = show("variance (standard error)", fitted.model, "total_heritability")
    facts |= show("without the Gaussian term", fitted.additive, "heritability")
    return facts | {
        "additive_heritability": facts["heritability"],
        "additive_heritability_error": facts["heritability_error"],
        "additive_variances": fitted.additive.variances,
        "additive_variance_errors": fitted.additive.variance_errors,
    }


def _correlations(report: Report, model: Model, traits: Sequence[str]) -> dict[str, Any]:
    if not genetic_terms(model) or model.noise_correlation is None:
        return {}
    values, errors = map(np.array, genetics.correlations(model, genetic_terms(model)))
    lines = {trait: (values[i], errors[i]) for i, trait in enumerate(traits[:_MOST_SHOWN])}
    report.add(_table("genetic correlation", traits, lines, (".3f", ".2f")))
    return {"genetic_correlations": values, "genetic_correlation_errors": errors}


def _fixed_effects(report: Report, fitted: TableModel, traits: Sequence[str]) -> dict[str, Any]:
    effects = breeding_values.of_features(fitted, fitted.encoder.fixed_features)
    lines = {
        name: (effects.mean[i], effects.std[i]) for i, name in enumerate(effects.names["input"])
    }
    shown = dict(list(lines.items())[: 3 * _MOST_SHOWN])
    report.add(_table("fixed effect (standard error)", traits, shown))
    by_name = {
        name: {"effect": mean.squeeze(), "sd": sd.squeeze()} for name, (mean, sd) in lines.items()
    }
    return {"fixed": by_name}


def _table(
    title: str,
    traits: Sequence[str],
    lines: Mapping[str, Any],
    formats: tuple[str, str] = (".4g", ".3g"),
) -> str:
    """Lays out a value and its error for each trait, on a line for each name."""

    def cell(value: float, error: float) -> str:
        text = format(value, formats[0])
        return text if np.isnan(error) else f"{text} ({error:{formats[1]}})"

    cells = [[title, *traits[:_MOST_SHOWN]]]
    for name, (values, errors) in lines.items():
        cells.append([f"  {name}", *map(cell, values[:_MOST_SHOWN], errors)])
    return aligned(cells)
