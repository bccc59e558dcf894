"""A mixed model in words and tables."""

import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from jbrnn.mixed import frames
from jbrnn.pipeline.formula.random_part import RESIDUAL, Key
from jbrnn.tables.messages import aligned, described, listed

_MOST_SHOWN = 24  # Fixed effects.
_AT_ZERO = 1e-3  # Of its error, a variance counts as 0.
_ROUNDING = 1e-15
_SINGULAR = 1e-4  # The least eigenvalue of correlations that count as regular.


def of(model: Any) -> str:
    """Returns the summary of a `MixedModel`."""
    design = model.design
    method = "REML" if design.reml else "maximum likelihood"
    log_likelihood = f"{model.log_likelihood:.3f}"
    equations = "solved exactly"
    if not model.exact:
        log_likelihood += f" (Monte Carlo error {model.log_likelihood_error:.2g})"
        equations = "solved by conjugate gradients, with Monte Carlo traces"
    counts = (f"{name} {len(frame):,}" for name, frame in model.random.items())
    lines = {
        "formula": model.formula,
        "likelihood": design.response.family * (not design.response.is_normal),
        "classes": ", ".join(map(str, design.response.classes or ())),
        "thresholds": ", ".join(f"{value:.4g}" for value in model.thresholds),
        "records": f"{design.records:,}",
        "levels": "; ".join(counts),
        "related": "; ".join(_related(design)),
        "equations": equations,
        "dropped": listed(model.dropped, 6),
        "log-likelihood": log_likelihood,
        "status": f"{model.status.name.lower().replace('_', ' ')}, after {model.epochs} rounds",
    }
    parts = [described(f"Mixed model, by {method}", lines), _variances(model), _fixed(model)]
    parts += [textwrap.fill(text, 88) for text in _advice(model)]
    return "\n\n".join(filter(None, parts))


def _related(design: Any) -> Iterator[str]:
    for term in design.random:
        if term.kinship is not None:
            names = " and ".join(grouping.name for grouping in term.groupings)
            genotyped = term.kinship.related.genotyped
            by_markers = f", {len(genotyped.animals):,} of them genotyped" if genotyped else ""
            yield f"{names}, among {len(term.kinship.animals):,} animals{by_markers}"


def _entries(model: Any, by_key: dict[Key, Any]) -> Iterator[tuple[Key, str, float]]:
    """Yields each variance and covariance once, with its term and its name."""
    design = model.design
    traits = design.response.traits
    for term in design.random:
        names = []
        for grouping in term.groupings:
            prefixes = frames.prefixes(model.coefficients[grouping.name], traits)
            names += [f"{grouping.name} {prefix}".strip() for prefix in prefixes]
        ends = len(traits) * np.cumsum([0, *term.blocks])
        blocks = np.searchsorted(ends, np.arange(len(names)), "right")
        for name, value in _of_matrix(by_key[term.key], names, blocks):
            yield term.key, name, value
    if RESIDUAL in by_key:
        by_site = by_key[RESIDUAL] if design.site else pd.Series([by_key[RESIDUAL]], [""])
        for site, matrix in by_site.items():
            prefixes = frames.prefixes([""], traits)
            names = [" ".join(f"{RESIDUAL} {site} {prefix}".split()) for prefix in prefixes]
            for name, value in _of_matrix(matrix, names, np.zeros(len(names))):
                yield RESIDUAL, name, value


def _of_matrix(matrix: Any, names: list[str], blocks: np.ndarray) -> Iterator[tuple[str, float]]:
    matrix = np.atleast_2d(matrix)
    yield from zip(names, np.diagonal(matrix), strict=True)
    for i, j in zip(*np.triu_indices(len(names), 1), strict=True):
        if blocks[i] == blocks[j]:
            yield f"{names[i]}, with {names[j]}", matrix[i, j]


def _variances(model: Any) -> str:
    columns = [model.variances, model.variance_errors, model.monte_carlo_errors]
    cells = [["variance", "estimate", "error", "Monte Carlo error, at most"][: 4 - model.exact]]
    for estimate, *errors in zip(*(_entries(model, each) for each in columns if each), strict=True):
        key, name, value = estimate
        shown = ["held" if key in model.design.held else f"{error:.3g}" for _, _, error in errors]
        largest = np.abs(np.asarray(model.variances[key]).tolist()).max()
        if abs(value) < _ROUNDING * largest and key in model.design.held:
            value = 0.0
        if value == 0 and errors[0][2] * _ROUNDING > largest:
            shown = ["not in the data" for _ in errors]
        cells.append([f"  {name}", f"{value:.5g}", *shown])
    return aligned(cells) if len(cells) > 1 else ""


def _fixed(model: Any) -> str:
    """The terms of very many levels come last, where the table is cut short."""
    frame = model.fixed
    if not len(frame):
        return ""
    variables = model.design.variables
    many = {name for term, _ in model.design.fixed.absorbed for name in term.names(variables)}
    shown = frame.iloc[np.argsort(frame.index.isin(many), kind="stable")[:_MOST_SHOWN]]
    cells = [["fixed effect", *(title.replace("_", " ") for title in frame.columns)]]
    cells += [[f"  {name}", *(f"{value:.5g}" for value in row)] for name, row in shown.iterrows()]
    more = f"\n  and {len(frame) - len(shown):,} more" * (len(frame) > len(shown))
    return aligned(cells) + more


def _is_singular(covariance: Any, errors: Any) -> bool:
    """Returns whether a term has a variance of 0, or correlations that are not regular."""
    matrix = np.atleast_2d(covariance)
    deviations = np.sqrt(np.diagonal(matrix))
    if np.any(deviations**2 <= _AT_ZERO * np.diagonal(np.atleast_2d(errors))):
        return True
    return np.linalg.eigvalsh(matrix / np.outer(deviations, deviations))[0] < _SINGULAR


def _advice(model: Any) -> Iterator[str]:
    singular = []
    for term in model.design.random:
        if term.key in model.design.held:
            continue
        if _is_singular(model.variances[term.key], model.variance_errors[term.key]):
            singular.append(" with ".join(grouping.name for grouping in term.groupings))
    if singular:
        yield (
            f"The fit is singular: {listed(singular)} has a variance of 0 or a correlation of 1 or "
            "-1. That is the maximum, but the errors of such estimates say little."
        )
    if model.status != model.status.CONVERGED:
        yield model.status.advice
