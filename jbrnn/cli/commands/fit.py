"""`jbrnn fit`"""

import dataclasses
import itertools
import pathlib
from typing import Annotated

import numpy as np
import typer

import jbrnn
from jbrnn.cli import INTERRUPTED, flags, predictions, saved, scoring, training, writing
from jbrnn.cli.flags import File, flag
from jbrnn.cli.predictions import Predictions
from jbrnn.cli.report import Report
from jbrnn.tables import identifiers, learning
from jbrnn.tables.encoder import Encoder
from jbrnn.tables.messages import note
from jbrnn.tables.reading import located
from jbrnn.tables.targets import Targets


@flags.grouped
def fit(
    data: flags.Inputs,
    targets: flags.TargetsFile = None,
    *,
    target: flags.Target = None,
    test: Annotated[File, flag("A table to score the model on.", metavar="FILE")] = None,
    test_targets: Annotated[File, flag("Its targets, if they are apart.", metavar="FILE")] = None,
    test_sheet: Annotated[str | None, flag("Its sheet, in a workbook.", metavar="NAME")] = None,
    out: Annotated[File, flag("Save the model, to a .npz.", metavar="FILE")] = None,
    write: Annotated[
        File, flag("Write every row's prediction, to a .csv.", "--predictions", metavar="FILE")
    ] = None,
    resume: Annotated[File, flag("Go on from a saved model.", metavar="FILE")] = None,
    plot: flags.Plot = None,
    level: flags.Level = 0.95,
    seed: flags.Seed = 0,
    devices: flags.Devices = None,
    as_json: flags.Json = False,
    progress: flags.Progress = None,
    roles: flags.Roles,
    settings: flags.Settings,
    reading: flags.Reading,
) -> None:
    """Fit a model to a table. Rows without a target are predicted, not trained on.

    \b
    jbrnn fit train.csv --target y --test test.csv --out model.npz
    jbrnn fit X.csv y.csv --neurons 4
    jbrnn fit genotypes.bed traits.csv --target yield --predictions values.csv
    """
    outputs = {"--out": (out, writing.MODELS), "--predictions": (write, writing.TABLES)}
    picture = {"--plot": (plot, writing.PICTURES)}
    writing.check(outputs | picture, [data, targets, test, test_targets])
    training.check(settings, roles, resumed=resume is not None)
    predictions.check_level(level)
    if (count := training.device_count(devices)) > 1 and settings.preset:
        raise ValueError("R's brnn runs on one device. Leave out --devices or --preset.")
    if (test_targets or test_sheet) and not test:
        raise ValueError("--test-targets and --test-sheet go with --test.")
    start, earlier = _resumed(resume) if resume else (None, None)
    given = training.read(
        data, targets, reading.dialect, roles, settings, target or (), earlier=earlier
    )
    table, rows, weights, report = given.table, given.rows, given.weights[given.rows], Report()
    encoder = given.encoder
    if resume:
        x = encoder.encode(table, rows)
    else:
        encoder, x = learning.learn(encoder, table, rows, weights)
    report.data(table, encoder, rows, given.found.how)

    def own(rows: np.ndarray, x: np.ndarray) -> scoring.Rows:
        return scoring.Rows(x, given.y[rows], identifiers.carried(table, encoder.identifiers, rows))

    # Everything is read before the fit, so that a mistake in it costs no time.
    sets, rest = {"train": own(rows, x)}, np.setdiff1d(np.arange(len(table)), rows)
    if len(rest) and write:
        sets["new"] = own(rest, encoder.encode(table, rest))
    if test:
        beside = test_targets or (targets if given.found.keys and table.alleles else None)
        dialect = dataclasses.replace(reading.dialect, sheet=test_sheet or reading.sheet)
        sets["test"] = scoring.read(test, beside, dialect, encoder, given.targets)
        (file, part), (first, its_part) = located(test), located(data)
        if file.samefile(first) and part == its_part and not (test_sheet or test_targets):
            note("--test is the training table. For another sheet of it, pass --test-sheet.")

    watch = training.wanted_bar(progress) or (lambda epochs, evidence: None)
    model = training.fit(given, encoder, x, rows, weights, settings, seed, watch, start, count)
    if jbrnn.Status.INTERRUPTED in np.array(model.status):
        _keep(model, encoder, out, resume)
    if jbrnn.Status.NUMERICAL_FAILURE in np.array(model.status):
        raise ValueError("The fit failed: its objective is not finite. Look for extreme values.")
    if out:
        saved.save(out, model, encoder)
    found = {
        name: Predictions.of(model, encoder, part.x, part.y, level) for name, part in sets.items()
    }
    scores = {"train": found["train"].scores(weights)}
    if test:
        scores["test"] = found["test"].scores()
    report.model(model)
    report.scores(scores, given.targets.names)
    report.add("", **scores)
    if write:
        _write(write, sets, found, given.targets, np.argsort(np.r_[rows, rest]))
    elif np.isnan(given.y).any() or (test and not scores["test"]):
        report.add("Some rows have no target. --predictions writes what the model says of them.")
    if plot:
        from jbrnn.cli import pictures

        shown = {name: part for name, part in found.items() if name != "new"}
        pictures.of_fit(plot, model, x, encoder, shown, given.targets)
    report.wrote(model=out, predictions=write, picture=plot)
    typer.echo(report.text(as_json))


def _resumed(path: pathlib.Path) -> tuple[jbrnn.Model, tuple[Encoder, Targets]]:
    model, encoder = saved.load(path)
    if not isinstance(model, jbrnn.Model):
        raise ValueError(f"--resume: {path} holds clusters, not a network.")
    return model, (encoder, Targets.of(model, encoder))


def _keep(model: jbrnn.Model, encoder: Encoder, out: File, resume: File) -> None:
    """Saves an interrupted fit. It replaces no file but the one that it went on from."""
    path = out or pathlib.Path("model.npz")
    if not out or (out.exists() and not (resume and out.samefile(resume))):
        marks = (f"interrupted{i if i > 1 else ''}" for i in itertools.count(1))
        names = (path.with_name(f"{path.stem}.{mark}.npz") for mark in marks)
        path = next(name for name in names if not name.exists())
    saved.save(path, model, encoder)
    typer.echo(
        f"Interrupted after {model.epochs.max()} epochs. The fit so far is in {path}, and "
        f"--resume {path} goes on from it. Nothing else was written.",
        err=True,
    )
    raise typer.Exit(INTERRUPTED)


def _write(
    path: pathlib.Path,
    sets: dict[str, scoring.Rows],
    found: dict[str, Predictions],
    targets: Targets,
    order: np.ndarray,
) -> None:
    """The training table's rows in their own order, and then the test table's."""
    sizes = [len(part.x) for part in sets.values()]
    order = np.r_[order, np.arange(len(order), sum(sizes))]
    names = {
        name: np.concatenate(
            [part.names.get(name, np.full(len(part.x), "", object)) for part in sets.values()]
        )[order]
        for name in dict.fromkeys(name for part in sets.values() for name in part.names)
    }
    which = {"set": np.repeat(np.array(list(sets), object), sizes)[order]}
    answers = Predictions.joined(list(found.values())).at(order)
    writing.table(path, names, which | answers.columns(targets))
