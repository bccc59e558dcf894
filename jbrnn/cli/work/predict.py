"""`jbrnn predict`"""

import dataclasses

import numpy as np

from jbrnn.cli import answers, assignments, conclusion
from jbrnn.cli.commands.predict import Predict
from jbrnn.cli.report import Report
from jbrnn.genetics.herds import has_pedigree
from jbrnn.pipeline import model_files, new_rows, scores
from jbrnn.pipeline.new_rows import NewRows
from jbrnn.pipeline.table_model import TableModel
from jbrnn.pipeline.training_files import Files
from jbrnn.storage.formulas import SavedAsFormula
from jbrnn.xcm import Clusters, blocks


def predict(args: Predict) -> None:
    fitted = model_files.load(args.model)
    if isinstance(fitted, SavedAsFormula):
        from jbrnn.cli.work import formula

        formula.predict(args, fitted)
        return
    fitted = dataclasses.replace(fitted, encoder=fitted.encoder.with_impute(args.impute))
    herd = None
    targets = None
    if isinstance(fitted, TableModel):
        herd = fitted.herd
        targets = fitted.targets
    if args.ranks.ranking:
        answers.ranked_term(args.ranks, fitted.encoder)
    if args.memberships and isinstance(fitted, TableModel):
        raise ValueError(f"--memberships is for clusters, and {args.model} holds none.")
    if args.pedigree and not (herd and has_pedigree(herd.matrices)):
        raise ValueError(f"--pedigree adds to a model's own pedigree, and {args.model} has none.")
    files = Files(args.data, args.targets, args.reading.dialect)
    ids = args.id or ()
    new = new_rows.read(files, fitted.encoder, herd, targets, ids=ids, pedigree=args.pedigree)
    report = Report()
    report.add(rows=len(new.rows.x))
    if isinstance(fitted, TableModel):
        columns = _predictions(args, fitted.changed(new.animals.change), new, report)
    else:
        columns = _labels(args, fitted.clusters, new)
    conclusion.of_predict(args, report, new.names, columns)


def _predictions(
    args: Predict, fitted: TableModel, new: NewRows, report: Report
) -> dict[str, np.ndarray]:
    predictions = fitted.predict(new.rows, args.level)
    values = answers.of_animals(fitted, new.animals, args.ranks)
    if args.ranks.ranking:
        answers.write_ranking(args.ranks, fitted, new.animals, values)
    by_set = {"test": scores.of(predictions)}
    report.sets(by_set, fitted.targets.names)
    if args.plot:
        from jbrnn.cli import pictures

        pictures.of_predictions(args.plot, {"test": predictions}, fitted.targets)
    columns = answers.of_rows(predictions, fitted.targets)
    return columns | answers.by_row(values, new.animals, new.rows.x)


def _labels(args: Predict, clusters: Clusters, new: NewRows) -> dict[str, np.ndarray]:
    x = new.rows.x
    assignments.require_directions(
        x, True, clusters.metric, lambda row: f"{args.data}, row {row + 1} of the data"
    )
    if args.memberships:
        assignments.require_room(len(x), len(clusters.centers))
        assignments.write_memberships(args.memberships, clusters, x, new.names)
    if args.plot:
        from jbrnn.cli import pictures

        pictures.of_clusters(args.plot, clusters, x)
    return {"cluster": blocks.labels(clusters, x)}
