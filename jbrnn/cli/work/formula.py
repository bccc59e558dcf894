"""`jbrnn fit --formula`, and `jbrnn predict` for its model."""

import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import typer

from jbrnn import Status, mixed, storage
from jbrnn.cli import answers, conclusion, flags, formula_files, formula_report, writing
from jbrnn.cli.commands.fit import Fit
from jbrnn.cli.commands.predict import Predict
from jbrnn.cli.interruption import INTERRUPTED
from jbrnn.cli.report import Report
from jbrnn.mixed import MixedModel
from jbrnn.pipeline import breeding_values, scores
from jbrnn.pipeline.breeding_values import Effects
from jbrnn.pipeline.formula import components, levels, syntax
from jbrnn.pipeline.formula.kinship import NamedGenotypes
from jbrnn.pipeline.predictions import Predictions
from jbrnn.storage import privacy
from jbrnn.tables import identifiers
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.encoding.targets import Targets
from jbrnn.tables.messages import note
from jbrnn.tables.table import Table

_READING = "reading"  # The note that says how the training file was read.


def fit(args: Fit) -> None:
    formula = syntax.parse(str(args.equation.formula))
    dialect = args.reading.dialect
    site = args.equation.residual_by
    columns = [*formula.columns, *filter(None, [site, args.roles.weights])]
    records = formula_files.table(args.targets or args.data, dialect, columns, {})
    formula_files.require_columns(records, columns)
    ids = [records.find(name, "id") for name in args.roles.id or ()]
    categorical = [records.find(name, "categorical") for name in args.roles.categorical or ()]
    as_levels = [*categorical, *formula_files.groupings_alone(formula), *filter(None, [site])]
    data = formula_files.frame(records, columns, as_levels)
    related, genotypes = _relatives(args, formula, data, ids)
    _check_terms(args, formula)
    test = None
    if args.test:
        test = formula_files.table(args.test, args.test_dialect, columns, {})

    model = mixed.fit(
        formula.text,
        data,
        **related,
        residual=site,
        variances=formula_files.variances(args.equation),
        likelihood=formula_files.likelihood(args.settings),
        weights=args.roles.weights,
        reml=args.equation.reml,
        exact=args.equation.exact,
        seed=args.seed,
        epochs=args.settings.epochs,
        progress=flags.wanted_bar(args.progress),
    )
    if model.status == Status.INTERRUPTED:
        typer.echo(f"Interrupted after {model.epochs} rounds. Nothing was written.", err=True)
        raise typer.Exit(INTERRUPTED)
    if args.out:
        reading = {"missing": list(dialect.missing or ()), "code_page": records.code_page}
        storage.save(args.out, model, notes={_READING: reading})

    report = Report()
    formula_report.add(report, model, records, _ranked(model, args.ranks), args.within or ())
    tables = {}
    if args.write or args.plot:
        tables["train"] = records
    if test:
        tables["test"] = test
    predicted = {name: _predicted(model, each, args.level) for name, each in tables.items()}
    by_set = {name: scores.of(each) for name, each in predicted.items()}
    report.sets(by_set, model.design.response.traits)
    _write_files(args, model, genotypes, predicted)
    if args.write:
        names = pd.concat([pd.DataFrame(_names(each, ids)) for each in tables.values()]).fillna("")
        sets = np.repeat(np.array(list(tables), object), list(map(len, tables.values())))
        of_rows = answers.of_rows(Predictions.joined(list(predicted.values())), _targets(model))
        writing.table(args.write, _columns(names), {"set": sets} | of_rows)
    training_data = None
    if args.out:
        training_data = privacy.training_data(model)
    conclusion.of_fit(args, report, training_data)


def predict(args: Predict, model: Any) -> None:
    if args.memberships:
        raise ValueError(f"{args.model} holds a formula's model, which has no --memberships.")
    if args.targets or (model.markers and formula_files.holds_genotypes(args.data, args.reading)):
        raise ValueError(
            f"{args.model} holds a formula's model, which predicts from one table and takes no new "
            "genotypes. Fit again with the candidates among the genotyped, who need no records."
        )
    design = model.design
    reading = storage.notes(args.model).get(_READING, {})
    dialect = args.reading.dialect.with_missing(reading.get("missing", ()))
    dialect = dialect.with_code_page(reading.get("code_page"))
    labels = {
        name: levels.as_text(each)[:5000].tolist() for name, each in design.variables.levels.items()
    }
    table = formula_files.table(args.data, dialect, design.formula.columns, labels)
    if args.pedigree:
        model = model.with_more_animals(_more_animals(args.pedigree, dialect, model))
    predictions = _predicted(model, table, args.level)
    gaps = np.isnan(predictions.predicted).reshape(len(table), -1).all(axis=1)
    if gaps.any():
        note(f"{gaps.sum():,} rows have a gap in a fixed effect, and so no prediction.")

    report = Report()
    report.add(rows=len(table))
    by_set = {"test": scores.of(predictions)}
    report.sets(by_set, design.response.traits)
    ids = [table.find(name, "id") for name in args.id or ()]
    related = [term.groupings[0].name for term in design.random if term.kinship is not None]
    names = _names(table, ids or [name for name in related if name in table.positions])
    columns = answers.of_rows(predictions, _targets(model))
    if args.ranks.ranking:
        _write_ranking(model, args.ranks)
    if args.plot:
        from jbrnn.cli import pictures

        pictures.of_predictions(args.plot, {"test": predictions}, _targets(model))
    conclusion.of_predict(args, report, names, columns)


def _relatives(
    args: Fit, formula: syntax.Formula, data: pd.DataFrame, ids: Sequence[str]
) -> tuple[dict[str, Any], NamedGenotypes | None]:
    """Returns the arguments `pedigree` and `genotypes`, and those genotypes."""
    given: dict[str, Any] = {}
    groupings = formula_files.groupings_alone(formula)
    if args.targets:
        given["genotypes"] = formula_files.genotypes(args, groupings)
    elif args.mixed.maf or args.mixed.call_rate:
        raise ValueError("--maf and --call-rate are for genotypes, which come before the records.")
    if args.mixed.pedigree:
        known = [label for name in groupings for label in data[name].cat.categories]
        given["pedigree"] = formula_files.pedigree(args.mixed.pedigree, args.reading.dialect, known)
    if not given:
        return {}, None
    if "pedigree" in given:
        animals = given["pedigree"].animal
    else:
        animals = given["genotypes"].animals
    key = formula_files.related_term(formula, data, animals, ids)
    return {name: {key: each} for name, each in given.items()}, given.get("genotypes")


def _check_terms(args: Fit, formula: syntax.Formula) -> None:
    """Refuses, before the fit, a flag for a random term that the formula lacks."""
    names = [syntax.name_of(bar.grouping) for bar in formula.bars]
    named = {"--ranking-of": filter(None, [args.ranks.ranking_of]), "--within": args.within or ()}
    for flag, given in named.items():
        for name in set(given).difference(names):
            raise ValueError(f"{flag}: the formula has no random term of {name!r}.")
    if not names and (args.ranks.ranking or args.values):
        raise ValueError("--ranking and --values need a random term, such as (1 | variety).")


def _more_animals(path: pathlib.Path, dialect: Dialect, model: MixedModel) -> Any:
    term = next((term for term in model.design.random if term.kinship is not None), None)
    if term is None or term.kinship is None:
        raise ValueError("--pedigree adds to a model's own pedigree, and this one has none.")
    known = levels.as_text(term.kinship.animals).tolist()
    return {term.key: formula_files.pedigree(path, dialect, known)}


def _predicted(model: MixedModel, table: Table, level: float) -> Predictions:
    design = model.design
    formula = design.formula
    needed = [name for each in formula.predictors + formula.groupings for name in each.columns]
    formula_files.require_columns(table, needed)
    as_levels = [
        *design.variables.levels,
        *formula_files.groupings_alone(formula),
        str(design.site),
    ]
    columns = [*formula.columns, *filter(None, [design.site, design.weights])]
    data = formula_files.frame(table, columns, as_levels)
    fitted = model.fitted()
    predictions = fitted.predictions(fitted.design.rows(data), level)
    is_predicted = ~np.isnan(predictions.predicted)
    return predictions._replace(observed=np.where(is_predicted, fitted.observed(data), np.nan))


def _names(table: Table, ids: Sequence[str]) -> dict[str, np.ndarray]:
    return identifiers.carried(table, ids or identifiers.find(table), np.arange(len(table)))


def _targets(model: MixedModel) -> Targets:
    response = model.design.response
    classes = None if response.classes is None else list(map(str, response.classes))
    return Targets(response.traits, classes)


def _ranked(model: MixedModel, ranks: flags.Ranks) -> str | None:
    """Returns the grouping of --ranking-of, or else the related one, or else the first."""
    if ranks.ranking_of is not None:
        return components.place_of(model.design, ranks.ranking_of).grouping.name
    terms = sorted(model.design.random, key=lambda term: term.kinship is None)
    return terms[0].groupings[0].name if terms else None


def _write_ranking(model: MixedModel, ranks: flags.Ranks) -> None:
    name = _ranked(model, ranks)
    if name is None:
        raise ValueError("--ranking needs a random term, and this model has none.")
    ranking = model.ranking(name, lowest_first=ranks.lowest_first)
    writing.table(ranks.ranking, {name: ranking.index.to_numpy(object)}, _columns(ranking))


def _write_files(
    args: Fit,
    model: MixedModel,
    genotypes: NamedGenotypes | None,
    predicted: dict[str, Predictions],
) -> None:
    if args.ranks.ranking:
        _write_ranking(model, args.ranks)
    if args.values:
        lowest_first = args.ranks.lowest_first
        by_term = {name: model.ranking(name, lowest_first=lowest_first) for name in model.random}
        values = pd.concat(by_term, names=["term", "level"]).reset_index()
        writing.table(args.values, _columns(values.astype({"level": object})))
    effects = None
    if args.effects or (args.plot and genotypes):
        effects = _effects(model, genotypes)
    if args.effects and effects:
        answers.write_effects(args.effects, effects, Targets(model.design.response.traits))
    if args.plot:
        from jbrnn.cli import pictures

        variances = {name: each for name, each in model.variances.items() if isinstance(name, str)}
        if model.design.site is not None:
            variances |= {
                f"residual {site}": each for site, each in variances.pop("residual").items()
            }
        along_the_genome = effects if genotypes else None
        pictures.of_mixed_model(args.plot, variances, along_the_genome, predicted, _targets(model))


def _effects(model: MixedModel, genotypes: NamedGenotypes | None) -> Effects:
    """Returns the markers' effects, or without genotypes the fixed ones."""

    def by_trait(frame: pd.DataFrame, title: str) -> np.ndarray:
        return frame.filter(regex=f"(^|_){title}$").to_numpy()

    if genotypes is None:
        names = {"input": model.fixed.index.to_numpy(object)}
        return Effects(names, by_trait(model.fixed, "estimate"), by_trait(model.fixed, "error"))
    (frame,) = model.markers.values()
    effect, sd, z, p = (by_trait(frame, title) for title in ("effect", "sd", "z", "p"))
    breeding_values.note_any_lack_of_tests(sd)
    scale = genotypes.genotypes.coding.scale
    names = breeding_values.marker_columns(genotypes.genotypes.markers)
    return Effects(names, effect / scale, sd / scale, z, p)


def _columns(frame: pd.DataFrame) -> dict[str, np.ndarray]:
    """Returns a frame's columns as `writing.table` takes them."""
    return {
        str(title): column.to_numpy(None if column.dtype.kind in "iuf" else object)
        for title, column in frame.items()
    }
