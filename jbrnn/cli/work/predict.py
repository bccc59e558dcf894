"""`jbrnn predict`"""

import typer

import jbrnn
from jbrnn.cli import breeding, saved, scoring, writing
from jbrnn.cli.commands.predict import Predict
from jbrnn.cli.predictions import Predictions
from jbrnn.cli.report import Report
from jbrnn.genetics.herds import PEDIGREE
from jbrnn.tables import relatives


def predict(args: Predict) -> None:
    loaded, report = saved.load(args.model), Report()
    encoder, herd, wanted = loaded.encoder.with_impute(args.impute), loaded.herd, loaded.targets
    breeding.check(herd, ranking=args.ranking)
    if args.memberships and isinstance(loaded.model, jbrnn.Model):
        raise ValueError(f"--memberships is for clusters, and {args.model} holds none.")
    if args.pedigree and not (herd and PEDIGREE in herd.matrices):
        raise ValueError(f"--pedigree adds to a model's own pedigree, and {args.model} has none.")
    parents = (
        relatives.pedigree(args.pedigree, args.reading.dialect, set(encoder.animals))
        if args.pedigree
        else None
    )
    rows = scoring.read(
        args.data, args.targets, args.reading.dialect, encoder, herd, wanted, args.id, parents
    )
    result = rows.taken_by(loaded.model)
    report.add(rows=len(rows.x))
    if args.plot:
        from jbrnn.cli import pictures
    if isinstance(result, jbrnn.Model):
        assert wanted is not None
        predictions = Predictions.of(
            result, encoder, rows.x, rows.gaps, rows.y, args.level, rows.noise
        )
        additive = loaded.additive and rows.taken_by(loaded.additive)
        values = breeding.values(result, additive, len(rows.animals), wanted.names)
        columns = predictions.columns(wanted) | breeding.by_row(values, rows.x)
        if args.ranking:
            breeding.write_ranking(args.ranking, encoder, rows.animals, values)
        report.scores({"test": predictions.scores()}, wanted.names)
        report.add(test=predictions.scores())
        if args.plot:
            pictures.of_predictions(args.plot, {"test": predictions}, wanted)
    else:
        from jbrnn.cli import assignments

        assignments.require_directions(
            rows.x, True, result.metric, lambda row: f"{args.data}, row {row + 1} of the data"
        )
        columns = {"cluster": jbrnn.xcm.blocks.labels(result, rows.x)}
        if args.memberships:
            assignments.require_room(len(rows.x), len(result.centers))
            assignments.write_memberships(args.memberships, result, rows.x, rows.names)
        if args.plot:
            pictures.of_clusters(args.plot, result, rows.x)
    if args.as_json and not args.out:
        names = {name: values.tolist() for name, values in rows.names.items()}
        report.add(identifiers=names, predictions={n: a.tolist() for n, a in columns.items()})
    else:
        writing.table(args.out, rows.names, columns)
    report.wrote(
        predictions=args.out, ranking=args.ranking, memberships=args.memberships, picture=args.plot
    )
    if text := report.text(args.as_json):
        typer.echo(text, err=not (args.out or args.as_json))
