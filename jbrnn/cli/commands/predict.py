"""`jbrnn predict`"""

import pathlib
from typing import Annotated

import numpy as np
import typer

import jbrnn
from jbrnn.cli import assignments, breeding, flags, predictions, saved, scoring, writing
from jbrnn.cli.flags import File, flag
from jbrnn.cli.predictions import Predictions
from jbrnn.cli.report import Report
from jbrnn.genetics.herds import PEDIGREE
from jbrnn.tables import relatives


@flags.grouped
def predict(
    model: Annotated[pathlib.Path, typer.Argument(help="What fit, cluster or jbrnn.save wrote.")],
    data: flags.Inputs,
    targets: flags.TargetsFile = None,
    *,
    out: Annotated[File, flag("Write to a .csv, not to the screen.", metavar="FILE")] = None,
    id: Annotated[flags.Many, flag("A column to carry to the output.", metavar="COLUMN")] = None,
    pedigree: Annotated[
        File, flag("The parents of animals that the model lacks.", metavar="FILE")
    ] = None,
    ranking: flags.Ranking = None,
    memberships: flags.Memberships = None,
    impute: flags.Impute = None,
    plot: flags.Plot = None,
    level: flags.Level = 0.95,
    as_json: flags.Json = False,
    reading: flags.Reading,
) -> None:
    """Predict new rows from a saved model, and score it if they have targets.

    \b
    jbrnn predict model.npz new.csv --out predictions.csv
    """
    outputs = {"--out": (out, writing.TABLES), "--plot": (plot, writing.PICTURES)}
    outputs["--ranking"] = ranking, writing.TABLES
    outputs["--memberships"] = memberships, writing.TABLES
    writing.check(outputs, [model, data, targets, pedigree])
    predictions.check_level(level)
    loaded, report = saved.load(model), Report()
    encoder, herd, wanted = loaded.encoder.with_impute(impute), loaded.herd, loaded.targets
    breeding.check(herd, ranking=ranking)
    if memberships and isinstance(loaded.model, jbrnn.Model):
        raise ValueError(f"--memberships is for clusters, and {model} holds none.")
    if pedigree and not (herd and PEDIGREE in herd.matrices):
        raise ValueError(f"--pedigree adds to a model's own pedigree, and {model} has none.")
    parents = (
        relatives.pedigree(pedigree, reading.dialect, set(encoder.animals)) if pedigree else None
    )
    rows = scoring.read(data, targets, reading.dialect, encoder, herd, wanted, id, parents)
    result = rows.taken_by(loaded.model)
    report.add(rows=len(rows.x))
    if plot:
        from jbrnn.cli import pictures
    if isinstance(result, jbrnn.Model):
        assert wanted is not None
        found = Predictions.of(result, encoder, rows.x, rows.y, level, rows.noise)
        values = breeding.values(result, len(rows.animals), wanted.names)
        columns = found.columns(wanted) | breeding.by_row(values, rows.x)
        if ranking:
            breeding.write_ranking(ranking, encoder, rows.animals, values)
        report.scores({"test": found.scores()}, wanted.names)
        report.add(test=found.scores())
        if plot:
            pictures.of_predictions(plot, {"test": found}, wanted)
    else:
        assignments.require_directions(
            rows.x, True, result.metric, lambda row: f"{data}, row {row + 1} of the data"
        )
        columns = {"cluster": np.array(jbrnn.xcm.predict(result, rows.x))}
        if memberships:
            assignments.require_room(len(rows.x), len(result.centers))
            assignments.write_memberships(memberships, result, rows.x, rows.names)
        if plot:
            pictures.of_clusters(plot, result, rows.x)
    if as_json and not out:
        names = {name: values.tolist() for name, values in rows.names.items()}
        report.add(identifiers=names, predictions={n: a.tolist() for n, a in columns.items()})
    else:
        writing.table(out, rows.names, columns)
    report.wrote(predictions=out, ranking=ranking, memberships=memberships, picture=plot)
    if text := report.text(as_json):
        typer.echo(text, err=not (out or as_json))
