"""What is reported of a formula's fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jbrnn.cli.report import Report
from jbrnn.mixed import MixedModel
from jbrnn.pipeline.formula.random_part import Key
from jbrnn.tables.messages import aligned
from jbrnn.tables.table import Table


def add(
    report: Report, model: MixedModel, records: Table, ranked: str | None, within: Sequence[str]
) -> None:
    """Adds the data and the model, with the heritability of the grouping that is `ranked`."""
    design = model.design
    data = {"rows": len(records), "fitted": design.records, "targets": design.response.traits}
    text = f"{records.path}: {len(records):,} rows, {design.records:,} of them fitted"
    if records.code_page:
        data["encoding"] = records.code_page
        text += f", read as {records.code_page}"
    report.add(text, data=data)

    estimates = model.fixed.filter(regex="estimate$").to_numpy()
    errors = model.fixed.filter(regex="error$").to_numpy()
    facts = {
        "formula": model.formula,
        "status": model.status.name.lower(),
        "epochs": model.epochs,
        "exact": model.exact,
        "log_likelihood": model.log_likelihood,
        "log_likelihood_error": model.log_likelihood_error,
        "coefficients": model.coefficients,
        "variances": _plain(model.variances),
        "variance_errors": _plain(model.variance_errors),
        "monte_carlo_errors": _plain(model.monte_carlo_errors or {}) or None,
        "fixed": {
            name: {"effect": estimate.squeeze().tolist(), "sd": error.squeeze().tolist()}
            for name, estimate, error in zip(model.fixed.index, estimates, errors, strict=True)
        },
        "dropped": model.dropped,
        "classes": design.response.classes,
        "thresholds": model.thresholds.tolist(),
    }
    report.add(model.summary(), model=facts)
    if ranked is not None and not design.response.is_count:
        _add_heritability(report, model, ranked, within)


def _add_heritability(report: Report, model: MixedModel, name: str, within: Sequence[str]) -> None:
    value, error = model.heritability(name, within=within)
    facts = {"heritability": value, "heritability_error": error}
    shown = [
        f"{each:.4g} ({sd:.3g})" for each, sd in zip(np.ravel(value), np.ravel(error), strict=True)
    ]
    if within:
        of_record = f"  of a record, within {' and '.join(within)}"
    else:
        of_record = "  of a record"
    cells = [[f"heritability of {name}", *model.design.response.traits], [of_record, *shown]]
    if model.has_heritability_of_means(name):
        facts["heritability_of_means"] = model.heritability_of_means(name)
        cells.append(
            [
                "  of its means",
                *(f"{each:.4g}" for each in np.ravel(facts["heritability_of_means"])),
            ]
        )
    report.add(aligned(cells))
    report.facts["model"] |= {title: np.asarray(each).tolist() for title, each in facts.items()}


def _plain(by_key: Mapping[Key, Any]) -> dict[str, Any]:
    """Returns variances as JSON holds them. Correlated groupings are joined by a comma."""

    def plain(value: Any) -> Any:
        if isinstance(value, pd.Series):
            return {str(site): plain(each) for site, each in value.items()}
        return np.asarray(value).tolist()

    return {key if isinstance(key, str) else ",".join(key): plain(by_key[key]) for key in by_key}
