"""What is reported of a mixed model: its variances, its correlations and its fixed effects."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jbrnn import Model, genetics
from jbrnn.cli.report import Report
from jbrnn.genetics.estimates import has_liability
from jbrnn.pipeline import architecture, breeding_values
from jbrnn.pipeline.breeding_values import genetic_terms
from jbrnn.pipeline.table_model import TableModel
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.messages import aligned, listed

_MOST_SHOWN = 8  # Traits, and three times as many fixed effects. The JSON has all.


def left_out(within: Sequence[str], ranked: str | None, encoder: Encoder) -> list[str]:
    """Returns the terms of --within, beside the random effect that is `ranked` or the animals."""
    others = [name for name in encoder.levels if encoder.animals or name != ranked]
    for name in within:
        if name not in others:
            known = listed(others) or "none"
            raise ValueError(f"--within: {name!r} is not among the other random effects: {known}.")
    return list(map(architecture.term_of, within))


def add(report: Report, fitted: TableModel, ranked: str | None, within: Sequence[str]) -> None:
    """Adds to what the report has of the model. The heritability is the animals' or `ranked`'s."""
    traits = fitted.targets.names
    model = fitted.model
    facts: dict[str, Any] = {"variance_errors": model.variance_errors}
    if model.latent is not None and model.latent.monte_carlo_share:
        share = model.latent.monte_carlo_share
        facts["monte_carlo_errors"] = jax.tree.map(
            lambda each: share * np.array(each), model.variance_errors
        )
    if fitted.encoder.is_mixed and has_liability(model):
        facts |= _variances(report, fitted, ranked, within)
    facts |= _correlations(report, fitted.additive or fitted.model, traits)
    if (fitted.encoder.fixed_features or fitted.encoder.absorbed) and has_liability(model):
        facts |= _fixed_effects(report, fitted, traits)
    report.facts["model"] |= jax.tree.map(lambda values: values.tolist(), facts)


def _variances(
    report: Report, fitted: TableModel, ranked: str | None, within: Sequence[str]
) -> dict[str, Any]:
    """Shows the variances with the heritabilities, and returns the facts that the model lacks."""
    traits = fitted.targets.names

    def by_trait(matrices: Any) -> np.ndarray:
        return np.diagonal(np.reshape(np.array(matrices), (-1, len(traits), len(traits))).mean(0))

    def show(title: str, model: Model, share: str) -> dict[str, Any]:
        errors = model.variance_errors or jax.tree.map(lambda each: np.nan * each, model.variances)
        lines = {
            name: (by_trait(variance), by_trait(errors[name]))
            for name, variance in model.variances.items()
        }
        if genetic_terms(model):
            value, error = genetics.total_heritability(model, genetic_terms(model), within=within)
            facts = {share: value, f"{share}_error": error}
            lines[share.replace("_", " ")] = np.ravel(value), np.ravel(error)
        else:
            assert ranked is not None
            facts = _heritabilities_of_trial(fitted, ranked, within)
            of_means = np.ravel(facts["heritability_of_means"])
            of_record = np.ravel(facts["heritability"]), np.ravel(facts["heritability_error"])
            lines[f"heritability of {ranked}"] = of_record
            lines["the same, of its means"] = of_means, np.nan * of_means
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


def _heritabilities_of_trial(
    fitted: TableModel, column: str, within: Sequence[str]
) -> dict[str, Any]:
    """What the inputs explain counts as fixed effects do, and so is no part of the whole."""
    of_levels = set(map(architecture.term_of, fitted.encoder.levels))
    of_inputs = [name for name in fitted.model.terms.by_name() if name not in of_levels]
    term = architecture.term_of(column)
    value, error = genetics.total_heritability(fitted.model, term, within=[*within, *of_inputs])
    of_means = breeding_values.heritability_of_means(fitted, column).squeeze()
    return {"heritability": value, "heritability_error": error, "heritability_of_means": of_means}


def _correlations(report: Report, model: Model, traits: Sequence[str]) -> dict[str, Any]:
    if not genetic_terms(model) or model.noise_correlation is None:
        return {}
    values, errors = map(np.array, genetics.correlations(model, genetic_terms(model)))
    lines = {trait: (values[i], errors[i]) for i, trait in enumerate(traits[:_MOST_SHOWN])}
    report.add(_table("genetic correlation", traits, lines, (".3f", ".2f")))
    return {"genetic_correlations": values, "genetic_correlation_errors": errors}


def _fixed_effects(report: Report, fitted: TableModel, traits: Sequence[str]) -> dict[str, Any]:
    effects = breeding_values.of_fixed_effects(fitted)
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
