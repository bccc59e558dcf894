"""`jbrnn cv`"""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
import typer

from jbrnn import Status
from jbrnn.cli import answers, devices, flags, translation, writing
from jbrnn.cli.commands.cv import Cv
from jbrnn.cli.report import Report, statuses
from jbrnn.pipeline import training_files
from jbrnn.pipeline.cross_validation import CrossValidation, Fit, Outcome
from jbrnn.pipeline.design import Design
from jbrnn.pipeline.folds import Folds
from jbrnn.pipeline.scores import Scores
from jbrnn.runtime import progress
from jbrnn.tables import identifiers

_MOST_SHOWN = 20  # Folds. The JSON has all.


def cv(args: Cv) -> None:
    device_count = devices.count(args.devices)
    column = None if args.folds.lstrip("-").isdecimal() else args.folds
    recipe = translation.recipe(args.settings)
    roles = translation.roles(args, folds=column)
    data = training_files.read(
        translation.files(args), roles, translation.breeding(args.mixed), recipe
    )
    design = Design.of(data, recipe)
    report = Report()
    report.training(design)
    if column:
        folds = Folds.of_column(design, column)
    else:
        folds = Folds.dealt(design, int(args.folds), args.seed)
    validation = CrossValidation(design, folds, args.seed, args.level)
    targets = data.targets

    fits = _fits(validation, device_count, flags.wanted_bar(args.progress))
    if len(fits) < len(validation):
        by_fold = validation.by_fold(fits)
        report.scores(_titled(by_fold), targets.names)
        stopped = f"Interrupted after {len(fits)} of {len(validation)} folds. No file was written."
        report.add(stopped, folds=by_fold)
        typer.echo(report.text(args.as_json))
        raise KeyboardInterrupt

    of_rows = validation.of_rows(fits)
    _show(report, of_rows, targets.names, "new animals" if design.encoder.animals else "")
    columns = answers.of_rows(of_rows.predictions, targets)
    if validation.hides_cells:
        of_cells = validation.of_cells(fits)
        _show(report, of_cells, targets.names, "other traits known")
        report.add(other_traits_known=of_cells.pooled | {"folds": of_cells.by_fold})
        with_others = {"predicted_with_others": of_cells.predictions.predicted}
        columns |= writing.by_target(with_others, targets.names)
    ends = statuses([fit.status for fit in fits[: len(folds.labels)]])
    report.add(_advice(fits), **of_rows.pooled, folds=of_rows.by_fold, status=ends)
    if args.out:
        names = identifiers.carried(data.table, design.encoder.identifiers, design.rows)
        labels = {"fold": np.array(folds.labels, object)[folds.by_row]}
        writing.table(args.out, names, labels | columns)
    if args.plot:
        from jbrnn.cli import pictures

        pictures.of_predictions(args.plot, {"out of fold": of_rows.predictions}, targets)
    report.wrote(predictions=args.out, picture=args.plot)
    typer.echo(report.text(args.as_json))


def _fits(validation: CrossValidation, device_count: int, is_watched: bool) -> list[Fit]:
    """Returns all fits, or those that were done before Ctrl-C."""
    fits: list[Fit] = []
    count = len(validation)
    bar: contextlib.AbstractContextManager = contextlib.nullcontext(lambda done, text: None)
    if is_watched:
        bar = progress.bar(count)
    with contextlib.suppress(KeyboardInterrupt), bar as show:
        show(0, f"0 of {count} folds")
        for fit in validation.fits(device_count):
            fits.append(fit)
            show(len(fits), f"{len(fits)} of {count} folds")
    return fits


def _show(report: Report, outcome: Outcome, traits: Sequence[str], title: str) -> None:
    folds = {}
    if len(outcome.by_fold) <= _MOST_SHOWN:
        folds = _titled(outcome.by_fold)
    report.scores(folds | outcome.pooled, traits, title)


def _titled(by_fold: Mapping[str, Scores]) -> dict[str, Scores]:
    return {f"fold {label}": scores for label, scores in by_fold.items()}


def _advice(fits: Sequence[Fit]) -> str:
    codes, counts = np.unique([fit.status for fit in fits], return_counts=True)
    return "\n".join(
        f"{count} of {counts.sum()} fits: {Status(code).advice}"
        for code, count in zip(codes, counts, strict=True)
        if code != Status.CONVERGED
    )
