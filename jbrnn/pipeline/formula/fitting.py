"""From a formula and a data frame to its design and the engine's model."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jbrnn import brnn
from jbrnn.brnn import Model, Options
from jbrnn.core import checks, padding
from jbrnn.latent.sparse import DRAWS, Sparse
from jbrnn.pipeline.formula import held, identification, levels, random_part, syntax, variables
from jbrnn.pipeline.formula.design import Design, Rows, weights_in
from jbrnn.pipeline.formula.fixed_part import FixedPart
from jbrnn.pipeline.formula.identification import Slots
from jbrnn.pipeline.formula.kinship import Kinship
from jbrnn.pipeline.formula.random_part import RESIDUAL, Key, RandomTerm
from jbrnn.pipeline.formula.response import BINOMIAL, Response
from jbrnn.pipeline.formula.syntax import Formula
from jbrnn.pipeline.formula.variables import Variables
from jbrnn.runtime import compiling
from jbrnn.runtime.progress import Progress
from jbrnn.tables.messages import listed, note, setting

_MOST_SITES = 500
_FEWEST_IN_A_SITE = 3
_MOST_ENTRIES = 600  # Of all covariances that are learned.
_MOST_PADDED_ROWS = 20_000


class Request(NamedTuple):
    """The arguments of `jbrnn.mixed.fit` that say what the model is."""

    pedigree: Any = None
    genotypes: Any = None
    residual: str | None = None
    variances: Any = None
    likelihood: Any = None
    weights: str | None = None
    reml: bool = True


class Problem(NamedTuple):
    """What is fitted.

    Attributes:
        y: The responses, (n, q), with NaN for gaps.
        copies: How many times each row counts.
        held: The covariances that were given.
    """

    design: Design
    x: np.ndarray
    y: np.ndarray
    copies: np.ndarray
    held: dict[Key, np.ndarray]


def problem_of(text: str, data: Any, request: Request) -> Problem:
    """Checks and encodes all that a fit needs."""
    formula = syntax.parse(text)
    checks.switch("reml", request.reml)
    for argument in ("residual", "weights"):
        if not isinstance(getattr(request, argument), str | None):
            raise ValueError(f"{argument} must be the name of a column of the data.")
    pedigrees = _by_key(request.pedigree, "pedigree", formula)
    genotypes = _by_key(request.genotypes, "genotypes", formula)
    besides = [name for name in (request.residual, request.weights) if name is not None]
    frame = variables.only(variables.as_frame(data, "The data"), [*formula.columns, *besides])
    keys = _keys_of_kinships(pedigrees, genotypes)
    frame = _records(formula, frame, request, [name for key in keys for name in key[1:]])
    response = Response.of(formula, request.likelihood, frame)
    _require_support(formula, response, request)

    learned = Variables()
    y = response.read(formula, learned, frame)
    factors = [each.name for each in formula.predictors if variables.is_factor(each, frame)]
    fixed, entries, estimable = FixedPart.of(
        formula.fixed, factors, learned, frame, reml=request.reml
    )
    kinships = {key: Kinship.of(pedigrees.get(key), genotypes.get(of)) for key, of in keys.items()}
    coded = random_part.terms_of(formula.bars, kinships, factors, learned, frame)
    terms = tuple(term for term, _ in coded)
    site_levels, site_counts = _sites(frame, request.residual)
    given = held.covariances(request.variances, terms, response, site_levels)
    design = Design(
        formula=formula,
        response=response,
        variables=learned,
        fixed=fixed,
        random=terms,
        site=request.residual,
        weights=request.weights,
        site_levels=site_levels,
        site_counts=site_counts,
        records=len(frame),
        held=tuple(given),
        reml=request.reml,
    )
    rows = design.encoded(frame, entries, [codes for _, codes in coded])
    copies = np.ones(len(frame))
    if request.weights is not None and not response.is_normal:
        copies = weights_in(frame, request.weights)
    _require_identified(design, frame, coded, _noise(design, rows, y, copies), estimable.residuals)
    y = y - rows.offsets[:, None]
    if response.is_normal and RESIDUAL not in given:
        _require_noise(design, y, estimable.residuals)
    if len(formula.responses) > len(response.traits):  # Successes and failures are two rows.
        classes = np.repeat([1.0, 0.0], len(y))[:, None]
        return Problem(design, np.vstack([rows.x] * 2), classes, (copies * y.T).ravel(), given)
    return Problem(design, rows.x, y, copies, given)


def fit(problem: Problem, exact: bool | None, seed: int, epochs: int, progress: Progress) -> Model:
    """Runs the engine. A Monte Carlo fit leaves the effects' errors for later."""
    design, x, y, copies, given = problem
    if exact is not None:
        checks.switch("exact", exact)
    n = len(x)
    if n < _MOST_PADDED_ROWS:
        n = padding.size(n, 1)
    y = padding.padded(y, n)
    learns_nothing = len(given) == len(design.random) + design.response.is_normal
    settings: dict[str, Any] = {}
    if np.isnan(y).any():
        settings["observed"] = ~np.isnan(y)
    if y.shape[1] == 1:
        y = y[:, 0].astype(float if design.response.classes is None else int)
    return brnn.fit(
        compiling.key(checks.whole_number("seed", seed, least=0)),
        padding.padded(x, n),
        y,
        kernel=design.kernels(given),
        fixed=list(range(len(design.fixed.basis))),
        intercept=design.fixed.has_intercept,
        form=Sparse(exact, draws=1 if learns_nothing else DRAWS, has_errors=False),
        likelihood=design.response.likelihood(exposure=x.shape[1] - 1),
        weights=np.pad(copies, (0, n - len(copies))),
        rank=0,
        solver="primal",
        options=Options(epochs=epochs, patience=epochs, warmup=0),
        progress=progress,
        **settings,
    )


def _by_key(given: Any, argument: str, formula: Formula) -> dict[tuple[str, ...], Any]:
    if given is None:
        return {}
    return random_part.keys_of(given, argument, formula.bars)


def _keys_of_kinships(pedigrees: dict, genotypes: dict) -> dict[tuple[str, ...], Any]:
    """Returns each related term's key, with that of its genotypes or None."""
    keys: dict[tuple[str, ...], Any] = dict.fromkeys(pedigrees)
    for key in genotypes:
        holders = [each for each in pedigrees if set(key) & set(each)]
        if holders and (not set(key) <= set(holders[0]) or keys[holders[0]]):
            raise ValueError("genotypes must have the same keys as the pedigree.")
        keys[holders[0] if holders else key] = key
    return keys


def _records(
    formula: Formula, frame: pd.DataFrame, request: Request, may_be_empty: list[str]
) -> pd.DataFrame:
    """Returns the rows to fit on, with a note on those that have a response and are left out."""
    is_filled = frame.notna()
    by_trait = [is_filled[variable.columns].all(axis=1) for variable in formula.responses]
    has_response = np.any(by_trait, axis=0)
    if request.weights is not None:
        has_response &= weights_in(frame, request.weights) != 0
    optional = [each for each in formula.groupings if each.name in may_be_empty]
    variables = [*formula.predictors, *(each for each in formula.groupings if each not in optional)]
    needed = [name for variable in variables for name in variable.columns]
    needed = list(dict.fromkeys([*needed, *filter(None, [request.residual, request.weights])]))
    is_kept = has_response & is_filled[needed].all(axis=1).to_numpy()
    lacking = [name for name in needed if not is_filled[name][has_response].all()]
    for variable, is_there in zip(formula.responses, by_trait, strict=True):
        if np.sum(is_there & is_kept) < 2:
            gaps = f" and no gap in {listed(lacking)}" * bool(lacking)
            raise ValueError(f"A fit needs 2 rows or more with a value of {variable.name}{gaps}.")
    if lacking:
        note(
            f"Left out {np.sum(has_response & ~is_kept):,} records with a gap in {listed(lacking)}."
        )
    return frame if is_kept.all() else frame[is_kept]


def _require_support(formula: Formula, response: Response, request: Request) -> None:
    if response.is_normal:
        return
    if request.residual is not None:
        raise ValueError(f"A {response.family} trait has no residual variance to give each site.")
    if formula.offsets and not response.is_count:
        raise ValueError(f"An offset is for numbers and counts, not for a {response.family} trait.")


def _sites(frame: pd.DataFrame, column: str | None) -> tuple[pd.Index, np.ndarray]:
    if column is None:
        return pd.Index([RESIDUAL]), np.array([len(frame)])
    codes, sites = levels.coded(frame[column])
    if len(sites) > _MOST_SITES:
        raise ValueError(
            f"{column!r} has {len(sites):,} levels, and at most {_MOST_SITES} can each have a "
            f"residual variance. Merge them into classes, or see {setting('weights')}."
        )
    return sites, np.bincount(codes)


def _noise(design: Design, rows: Rows, y: np.ndarray, copies: np.ndarray) -> np.ndarray | None:
    """Returns each row's share of a noise that is learned, or that classes hide in their scale."""
    if design.response.is_normal:
        return None if RESIDUAL in design.held else 1 / rows.weights
    has_trials = design.response.family == BINOMIAL and y.shape[1] == 2 and np.nanmax(y.sum(1)) > 1
    if design.response.classes is None or has_trials or copies.max() > 1:
        return None
    return np.ones(len(y))


def _require_identified(
    design: Design,
    frame: pd.DataFrame,
    coded: list[tuple[RandomTerm, list[np.ndarray]]],
    noise: np.ndarray | None,
    residuals: Any,
) -> None:
    q = len(design.response.traits)
    learned = []
    sizes = [q] * len(design.site_counts) * (RESIDUAL not in design.held)
    for term, codes in coded:
        if term.key not in design.held:
            by_slot = [[each] * g.width for g, each in zip(term.groupings, codes, strict=True)]
            covariates = [g.covariates(design.variables, frame).T for g in term.groupings]
            learned.append(
                Slots(term, [*itertools.chain(*by_slot)], [*itertools.chain(*covariates)])
            )
            sizes += [q * size for size in term.blocks]
    entries = sum(size * (size + 1) // 2 for size in sizes)
    if entries > _MOST_ENTRIES:
        raise ValueError(
            f"The model has {entries:,} variances and covariances, and at most {_MOST_ENTRIES} can "
            "be learned. Use fewer traits, coefficients or sites."
        )
    is_rare = design.site_counts < _FEWEST_IN_A_SITE
    if design.site is not None and RESIDUAL not in design.held and is_rare.any():
        raise ValueError(
            f"The data cannot identify the residual variance of "
            f"{listed(design.site_levels[is_rare], 3)} in {design.site!r}, with fewer than "
            f"{_FEWEST_IN_A_SITE} records. Merge it with another."
        )
    identification.require(learned, noise, residuals)


def _require_noise(design: Design, y: np.ndarray, residuals: Any) -> None:
    """Refuses a trait that has no variance to divide."""
    for name, values in zip(design.response.traits, y.T, strict=True):
        is_exact = np.nanmin(values) == np.nanmax(values)
        if not is_exact and not np.isnan(values).any():
            centred = values - values.mean() * design.fixed.has_intercept
            is_exact = np.linalg.norm(residuals(centred[:, None])) < 1e-9 * np.linalg.norm(centred)
        if is_exact:
            raise ValueError(
                f"{name} is constant, or follows exactly from the fixed effects, so it has no "
                "variance to estimate."
            )
