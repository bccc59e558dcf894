"""How `fit` and `predict` end, for a formula's model as for any other."""

from collections.abc import Mapping

import numpy as np
import typer

from jbrnn.cli import writing
from jbrnn.cli.commands.fit import Fit
from jbrnn.cli.commands.predict import Predict
from jbrnn.cli.report import Report


def of_fit(args: Fit, report: Report, training_data: str | None) -> None:
    """Prints the report, with the files written and what a saved model holds of its data."""
    report.wrote(
        model=args.out,
        predictions=args.write,
        ranking=args.ranks.ranking,
        values=args.values,
        effects=args.effects,
        picture=args.plot,
    )
    if args.out:
        report.private(args.out, training_data)
    typer.echo(report.text(args.as_json))


def of_predict(
    args: Predict,
    report: Report,
    names: Mapping[str, np.ndarray],
    columns: Mapping[str, np.ndarray],
) -> None:
    """Writes the rows' names and their predictions, and prints the report.

    Without `--out` they go into the JSON, or else to standard output, and the report then goes to
    standard error.
    """
    if args.as_json and not args.out:
        report.add(
            identifiers={name: values.tolist() for name, values in names.items()},
            predictions={name: values.tolist() for name, values in columns.items()},
        )
    else:
        writing.table(args.out, names, columns)
    report.wrote(
        predictions=args.out,
        ranking=args.ranks.ranking,
        memberships=args.memberships,
        picture=args.plot,
    )
    text = report.text(args.as_json)
    if text:
        typer.echo(text, err=not (args.out or args.as_json))
