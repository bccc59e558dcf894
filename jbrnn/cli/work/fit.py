"""`jbrnn fit`"""

import dataclasses
import itertools
import pathlib
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import numpy as np
import typer

from jbrnn import Status
from jbrnn.cli import answers, checks, conclusion, devices, estimates, flags, translation, writing
from jbrnn.cli.commands.fit import Fit
from jbrnn.cli.flags import File
from jbrnn.cli.interruption import INTERRUPTED
from jbrnn.cli.report import Report, privately
from jbrnn.pipeline import breeding_values, model_files, new_rows, scores, training_files
from jbrnn.pipeline.dataset import Dataset
from jbrnn.pipeline.design import Design
from jbrnn.pipeline.new_animals import NewAnimals
from jbrnn.pipeline.new_rows import NewRows
from jbrnn.pipeline.predictions import Predictions
from jbrnn.pipeline.table_model import TableModel
from jbrnn.pipeline.training_files import Files
from jbrnn.storage.formulas import SavedAsFormula
from jbrnn.tables import identifiers
from jbrnn.tables.io.paths import located
from jbrnn.tables.messages import note


class _Predicted(NamedTuple):
    """A set of rows, with the model that takes their animals, and its predictions."""

    new: NewRows
    fitted: TableModel
    predictions: Predictions


def fit(args: Fit) -> None:
    if args.equation.formula is not None:
        from jbrnn.cli.work import formula

        formula.fit(args)
        return
    device_count = devices.count(args.devices)
    if device_count > 1 and args.settings.preset:
        raise ValueError("R's brnn runs on one device. Leave out --devices or --preset.")
    earlier = _resumed(args.resume) if args.resume else None
    recipe = translation.recipe(args.settings)
    breeding = translation.breeding(args.mixed, ranks=args.ranks.ranking is not None)
    data = training_files.read(
        translation.files(args), translation.roles(args), breeding, recipe, earlier
    )
    ranked = None
    if data.encoder.is_mixed or args.ranks.ranking or args.values or args.within:
        ranked = answers.ranked_term(args.ranks, data.encoder)
    within = estimates.left_out(args.within or (), ranked, data.encoder)
    design = Design.of(data, recipe)
    report = Report()
    report.training(design)
    sets = _sets(args, design)  # All is read before the fit, so that a mistake costs no time.

    # A listener that shows nothing still lets Ctrl-C end the fit and keep it.
    progress = flags.wanted_bar(args.progress) or (lambda epochs, evidence: None)
    running: dict = {"seed": args.seed, "progress": progress, "devices": device_count}
    fitted = TableModel.fit(design, start=earlier.model if earlier else None, **running)
    fitted = fitted.with_gblup(design, **running)
    if Status.NUMERICAL_FAILURE in fitted.statuses:
        raise ValueError("The fit failed: its objective is not finite. Look for extreme values.")
    if not fitted.has_ended:
        _keep(dataclasses.replace(fitted, additive=None), args.out, args.resume)
    training_data = model_files.save(args.out, fitted) if args.out else None

    predicted = {name: _predicted(fitted, new, args.level) for name, new in sets.items()}
    by_set = {"train": scores.of(predicted["train"].predictions, data.weights[design.rows])}
    if args.test:
        by_set["test"] = scores.of(predicted["test"].predictions)
    report.model(fitted.model)
    estimates.add(report, fitted, ranked, within)
    report.sets(by_set, fitted.targets.names)
    has_unscored = (np.isnan(data.y).any() and not args.ranks.ranking) or not all(by_set.values())
    if has_unscored and not args.write:
        report.add("Some rows have no target. --predictions writes what the model says of them.")
    _write_files(args, design, fitted, predicted)
    conclusion.of_fit(args, report, training_data)


def _resumed(path: pathlib.Path) -> TableModel:
    earlier = model_files.load(path)
    if not isinstance(earlier, TableModel):
        kind = "a formula's model" if isinstance(earlier, SavedAsFormula) else "clusters"
        raise ValueError(f"--resume: {path} holds {kind}, not a network.")
    return earlier


def _sets(args: Fit, design: Design) -> dict[str, NewRows]:
    """Returns the training rows, the table's others if they are written, and any test rows."""
    data = design.data
    encoder = design.encoder

    def names(rows: np.ndarray) -> dict[str, np.ndarray]:
        return identifiers.carried(data.table, encoder.identifiers, rows)

    animals = NewAnimals.of_model(encoder)
    sets = {"train": NewRows(design.training_rows(), names(design.rows), animals)}
    others = _untrained_rows(design)
    if len(others) and args.write:
        sets["new"] = NewRows(design.other_rows(others), names(others), animals)
    if not args.test:
        return sets
    sets["test"] = new_rows.read(
        Files(args.test, args.test_targets, args.test_dialect),
        encoder,
        data.herd,
        data.targets,
        training_records=args.targets if _names_genotyped_animals(data) else None,
    )
    test_file, test_part = located(args.test)
    file, part = located(args.data)
    if (
        test_file.samefile(file)
        and test_part == part
        and not (args.test_sheet or args.test_targets)
    ):
        note("--test is the training table. For another sheet of it, pass --test-sheet.")
    return sets


def _untrained_rows(design: Design) -> np.ndarray:
    return np.setdiff1d(np.arange(len(design.data.table)), design.rows)


def _names_genotyped_animals(data: Dataset) -> bool:
    """Returns whether the table of targets does, and so may serve the test's animals too."""
    has_alleles = data.table.alleles or (data.herd and data.herd.source.alleles)
    return bool(has_alleles and data.records and data.records.how not in ("", "position"))


def _keep(fitted: TableModel, out: File, resume: File) -> NoReturn:
    """Saves an interrupted fit. It replaces no file but the one that it went on from."""
    path = out or pathlib.Path("model.npz")
    if not out or (out.exists() and not (resume and out.samefile(resume))):
        path = checks.free_name(path.with_name(f"{path.stem}.interrupted.npz"))
    training_data = model_files.save(path, fitted)
    if training_data:
        note(privately(path, training_data))
    typer.echo(
        f"Interrupted after {fitted.model.epochs.max()} epochs. The fit so far is in {path}, and "
        f"--resume {path} goes on from it. Nothing else was written.",
        err=True,
    )
    raise typer.Exit(INTERRUPTED)


def _predicted(fitted: TableModel, new: NewRows, level: float) -> _Predicted:
    fitted = fitted.changed(new.animals.change)
    return _Predicted(new, fitted, fitted.predict(new.rows, level))


def _write_files(
    args: Fit, design: Design, fitted: TableModel, predicted: Mapping[str, _Predicted]
) -> None:
    encoder = fitted.encoder
    animals = NewAnimals.of_model(encoder)
    values = {}
    if args.write or args.ranks.ranking:
        values = answers.of_animals(fitted, animals, args.ranks)
    if args.ranks.ranking:
        answers.write_ranking(args.ranks, fitted, animals, values)
    if args.values:
        answers.write_values(args.values, fitted, args.ranks)
    if args.write:
        _write_predictions(args, design, predicted, values)
    has_genome = bool(fitted.herd and fitted.herd.reference)
    effects = None
    if args.effects or (args.plot and has_genome):
        effects = breeding_values.effects(fitted)
    if args.effects and effects:
        answers.write_effects(args.effects, effects, fitted.targets)
    if not args.plot:
        return
    from jbrnn.cli import pictures

    shown = {name: each.predictions for name, each in predicted.items() if name != "new"}
    if encoder.is_mixed:
        along_the_genome = effects if has_genome else None
        pictures.of_mixed_model(
            args.plot, fitted.model.variances, along_the_genome, shown, fitted.targets
        )
    else:
        x = predicted["train"].new.rows.x
        pictures.of_fit(args.plot, fitted.model, x, encoder, shown, fitted.targets)


def _write_predictions(
    args: Fit, design: Design, predicted: Mapping[str, _Predicted], values: Mapping[str, np.ndarray]
) -> None:
    """Writes the training table's rows in their own order, and then the test table's."""
    parts = []
    genetic = []
    for name, (new, fitted, predictions) in predicted.items():
        is_empty = np.isnan(new.rows.y)
        if name == "train" and is_empty.any():  # The row's other traits tell of an empty cell.
            weights = design.data.weights[design.rows]
            imputed = fitted.impute(new.rows, ~is_empty, weights, args.level)
            predictions = predictions.with_cells(is_empty, imputed)
        parts.append(predictions)
        of_animals = values
        if name == "test":
            of_animals = answers.of_animals(fitted, new.animals, args.ranks)
        genetic.append(answers.by_row(of_animals, new.animals, new.rows.x))
    sizes = [len(part.observed) for part in parts]
    order = np.argsort(np.r_[design.rows, _untrained_rows(design)])
    order = np.r_[order, np.arange(len(order), sum(sizes))]

    def stacked(columns: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """A set of rows that lacks a column has empty cells in it."""
        blanks = [np.full(size, "", object) for size in sizes]
        pairs = list(zip(columns, blanks, strict=True))
        return {
            title: np.concatenate([each.get(title, blank) for each, blank in pairs])[order]
            for title in dict.fromkeys(itertools.chain(*columns))
        }

    names = stacked([each.new.names for each in predicted.values()])
    sets = {"set": np.repeat(np.array(list(predicted), object), sizes)[order]}
    columns = answers.of_rows(Predictions.joined(parts).at(order), design.data.targets)
    writing.table(args.write, names, sets | columns | stacked(genetic))
