"""`jbrnn fit`"""

import dataclasses
import functools
import itertools
import pathlib

import numpy as np
import typer

import jbrnn
from jbrnn.cli import (
    INTERRUPTED,
    breeding,
    devices,
    fitting,
    flags,
    saved,
    scoring,
    training,
    writing,
)
from jbrnn.cli.commands.fit import Fit
from jbrnn.cli.flags import File
from jbrnn.cli.herds import Herd
from jbrnn.cli.predictions import Predictions
from jbrnn.cli.report import Report, privately
from jbrnn.cli.saved import Saved
from jbrnn.tables import identifiers, learning
from jbrnn.tables.messages import note
from jbrnn.tables.paths import located
from jbrnn.tables.targets import Targets


def fit(args: Fit) -> None:
    count = devices.count(args.devices)
    if count > 1 and args.settings.preset:
        raise ValueError("R's brnn runs on one device. Leave out --devices or --preset.")
    earlier = _resumed(args.resume) if args.resume else None
    given = training.read(args, earlier=earlier)
    table, rows, weights, report = given.table, given.rows, given.weights[given.rows], Report()
    encoder, herd, traits = given.encoder, given.herd, given.targets.names
    breeding.check(herd, ranking=args.ranking)
    if args.resume:
        x = encoder.encode(table, rows)
    else:
        encoder, x = learning.learn(encoder, table, rows, weights)
    report.data(table, encoder, rows, given.found.how, herd)

    def own(rows: np.ndarray, x: np.ndarray) -> scoring.Rows:
        names = identifiers.carried(table, encoder.identifiers, rows)
        noise = None if given.noise is None else given.noise[rows]
        gaps = encoder.gaps(table, rows)
        return scoring.Rows(x, gaps, given.y[rows], names, encoder.animals, noise=noise)

    # Everything is read before the fit, so that a mistake in it costs no time.
    sets, rest = {"train": own(rows, x)}, np.setdiff1d(np.arange(len(table)), rows)
    if len(rest) and args.write:
        # An animal without a record has no fixed effects either, and takes their means.
        sets["new"] = own(rest, encoder.with_impute(True if herd else None).encode(table, rest))
    if args.test:
        beside = args.targets if _has_records(given) else None
        dialect = dataclasses.replace(
            args.reading.dialect, sheet=args.test_sheet or args.reading.sheet
        )
        sets["test"] = scoring.read(
            args.test, args.test_targets, dialect, encoder, herd, given.targets, records=beside
        )
        (file, part), (first, its_part) = located(args.test), located(args.data)
        if file.samefile(first) and part == its_part and not (args.test_sheet or args.test_targets):
            note("--test is the training table. For another sheet of it, pass --test-sheet.")

    watch = flags.wanted_bar(args.progress) or (lambda epochs, evidence: None)
    run = functools.partial(
        fitting.fit,
        encoder=encoder,
        x=x,
        rows=rows,
        weights=weights,
        settings=args.settings,
        seed=args.seed,
        progress=watch,
        devices=count,
    )
    model = run(given, start=earlier and earlier.model)
    additive = None
    if herd and herd.additive_matrices and _has_ended(model):
        additive = run(_for_gblup(given, herd, model))
    if not _has_ended(additive or model):
        _keep(Saved(model, encoder, herd), args.out, args.resume)
    holds = saved.save(args.out, Saved(model, encoder, herd, additive)) if args.out else None
    models = {name: part.taken_by(model) for name, part in sets.items()}
    found = {
        name: Predictions.of(models[name], encoder, *part[:3], args.level, part.noise)
        for name, part in sets.items()
    }
    if args.write and (empty := np.isnan(y := given.y[rows])).any():
        found["train"] = found["train"].with_cells(
            empty, Predictions.imputed(model, x, y, ~empty, weights, args.level)
        )
    scores = {"train": found["train"].scores(weights)}
    if args.test:
        scores["test"] = found["test"].scores()
    report.model(model)
    breeding.add_estimates(report, model, additive, encoder, traits)
    report.scores(scores, traits)
    report.add("", **scores)
    values = {}
    if args.write or args.ranking:
        values = breeding.values(model, additive, len(encoder.animals), traits)
    if args.ranking:
        breeding.write_ranking(args.ranking, encoder, encoder.animals, values)
    if args.write:
        by_set = dict.fromkeys(sets, values)
        if args.test:
            test = sets["test"]
            for_test = additive and test.taken_by(additive)
            by_set["test"] = breeding.values(models["test"], for_test, len(test.animals), traits)
        _write(args.write, sets, found, by_set, given.targets, np.argsort(np.r_[rows, rest]))
    elif (np.isnan(given.y).any() and not args.ranking) or (args.test and not scores["test"]):
        report.add("Some rows have no target. --predictions writes what the model says of them.")
    has_genome = args.plot and herd and herd.reference
    each = (
        breeding.effects(additive or model, encoder, herd) if args.effects or has_genome else None
    )
    if args.effects and each:
        breeding.write_effects(args.effects, each, given.targets)
    if args.plot:
        from jbrnn.cli import pictures

        shown = {name: part for name, part in found.items() if name != "new"}
        if encoder.codes:
            pictures.of_mixed_model(
                args.plot, model, each if has_genome else None, shown, given.targets
            )
        else:
            pictures.of_fit(args.plot, model, x, encoder, shown, given.targets)
    report.wrote(
        model=args.out,
        predictions=args.write,
        ranking=args.ranking,
        effects=args.effects,
        picture=args.plot,
    )
    if args.out:
        report.private(args.out, holds)
    typer.echo(report.text(args.as_json))


def _for_gblup(given: training.Training, herd: Herd, model: jbrnn.Model) -> training.Training:
    """Returns the same records and likelihood, with the additive terms alone."""
    likelihood = model._likelihood
    if model.classes:
        likelihood = likelihood.replace(labels=model.classes)
    herd = herd._replace(matrices=herd.additive_matrices)
    return given._replace(herd=herd, likelihood=given.likelihood or likelihood)


def _has_ended(model: jbrnn.Model) -> bool:
    """Returns False for a fit that was interrupted, and raises for one that failed."""
    if jbrnn.Status.NUMERICAL_FAILURE in np.array(model.status):
        raise ValueError("The fit failed: its objective is not finite. Look for extreme values.")
    return jbrnn.Status.INTERRUPTED not in np.array(model.status)


def _resumed(path: pathlib.Path) -> Saved:
    if not isinstance((found := saved.load(path)).model, jbrnn.Model):
        raise ValueError(f"--resume: {path} holds clusters, not a network.")
    return found


def _has_records(given: training.Training) -> bool:
    """Whether the table of targets names genotyped animals, and so may serve those of --test."""
    has_alleles = given.herd.source.alleles if given.herd else None
    return bool(has_alleles or given.table.alleles) and given.found.how not in ("", "position")


def _keep(kept: Saved, out: File, resume: File) -> None:
    """Saves an interrupted fit. It replaces no file but the one that it went on from."""
    path = out or pathlib.Path("model.npz")
    if not out or (out.exists() and not (resume and out.samefile(resume))):
        marks = (f"interrupted{i if i > 1 else ''}" for i in itertools.count(1))
        names = (path.with_name(f"{path.stem}.{mark}.npz") for mark in marks)
        path = next(name for name in names if not name.exists())
    if holds := saved.save(path, kept):
        note(privately(path, holds))
    typer.echo(
        f"Interrupted after {kept.model.epochs.max()} epochs. The fit so far is in {path}, and "
        f"--resume {path} goes on from it. Nothing else was written.",
        err=True,
    )
    raise typer.Exit(INTERRUPTED)


def _write(
    path: pathlib.Path,
    sets: dict[str, scoring.Rows],
    found: dict[str, Predictions],
    values: dict[str, dict[str, np.ndarray]],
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
    each = [breeding.by_row(values[name], part.x) for name, part in sets.items()]
    genetic = {name: np.concatenate([own[name] for own in each])[order] for name in each[0]}
    writing.table(path, names, which | answers.columns(targets) | genetic)
