"""`jbrnn.mixed.fit`"""

from collections.abc import Mapping
from typing import Any

from jbrnn.core.status import Status
from jbrnn.likelihoods import Likelihood
from jbrnn.mixed.model import MixedModel, running
from jbrnn.pipeline.formula import components, fitting, markers
from jbrnn.pipeline.formula.random_part import Key
from jbrnn.runtime.progress import Progress
from jbrnn.tables.messages import note, setting


def fit(
    formula: str,
    data: Any,
    *,
    pedigree: Mapping[Key, Any] | None = None,
    genotypes: Mapping[Key, Any] | None = None,
    residual: str | None = None,
    variances: Mapping[Key, Any] | None = None,
    likelihood: Likelihood | str | None = None,
    weights: str | None = None,
    reml: bool = True,
    exact: bool | None = None,
    seed: int = 0,
    epochs: int = 1000,
    progress: Progress = False,
) -> MixedModel:
    """Fits a mixed model by REML, on Henderson's sparse equations and in float64.

    Args:
        formula: In lme4's syntax, such as "milk ~ herd + (1 | animal) + (1 + days | sire)".
            `cbind(milk, fat)` on the left gives several traits, which may have gaps.
        data: A data frame, or a dict of columns. Only the columns that are named count. Text and
            categories are factors, and a row with a gap on the right side is left out.
        pedigree: For a grouping, a frame of animal, sire and dam, with 0 or a gap for an unknown
            parent. The key ("animal", "dam") makes those two groupings correlated.
        genotypes: For a grouping, a frame of allele counts from 0 to 2, indexed by animal. Beside
            a pedigree this is the single-step method.
        residual: A column whose levels each have a residual variance.
        variances: Those to hold, by grouping and for the "residual", in y's squared units. Slopes
            and several traits have a matrix, and the sites a dict.
        likelihood: "gaussian", "binomial", "ordinal", "poisson" or "negative-binomial". By default
            numbers are normal, two classes are binomial, and ordered categories are ordinal.
        weights: A column that divides each record's residual variance. For other likelihoods it
            says how many times the record counts.
        reml: False gives maximum likelihood, which can compare models with other fixed effects.
        exact: True always factorizes the equations, and False always takes conjugate gradients and
            Monte Carlo traces. By default the fit is exact where that is quick.
        seed: Picks the Monte Carlo draws.
        epochs: The most rounds.
        progress: As in `jbrnn.fit`.

    Returns:
        A `MixedModel`.

    Raises:
        ValueError: For an unknown column, a formula that is not supported, and a term that the data
            cannot identify.

    >>> plots = {"line": list("aabbccdd"), "y": [1.0, 2, 3, 5, 6, 7, 4, 6]}
    >>> model = fit("y ~ 1 + (1 | line)", plots)
    >>> round(model.variances["line"], 3), round(model.variances["residual"], 3)
    (3.792, 1.25)
    >>> model.ranking("line").index.tolist()
    ['c', 'd', 'b', 'a']
    """
    request = fitting.Request(pedigree, genotypes, residual, variances, likelihood, weights, reml)
    with running():
        problem = fitting.problem_of(formula, data, request)
        model = fitting.fit(problem, exact, seed, epochs, progress)
        status = Status(int(model.status))
        if status not in (
            Status.CONVERGED,
            Status.NO_SIGNAL,
            Status.EPOCH_LIMIT,
            Status.INTERRUPTED,
        ):
            raise ValueError(
                "The fit failed: its likelihood is not finite. Look for extreme values, and for a "
                "term that fits the response exactly."
            )
        components.require_resolved(problem.design, model)
        if status != Status.INTERRUPTED and int(model.epochs) >= epochs:
            note(
                f"The variances had not settled after {epochs:,} rounds. Simplify the model, or "
                f"raise {setting('epochs')}."
            )
        return MixedModel(problem.design, model, markers.tables(problem.design, model), seed)
