"""`jbrnn predict`"""

import dataclasses
import pathlib
from typing import Annotated

import typer

from jbrnn.cli import checks, flags
from jbrnn.cli.flags import File, flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predict(flags.Command):
    """Predict new rows from a saved model, and score it if they have targets.

    \b
    jbrnn predict model.npz new.csv --out predictions.csv
    """

    model: Annotated[pathlib.Path, typer.Argument(help="What fit, cluster or jbrnn.save wrote.")]
    data: flags.Inputs
    targets: flags.TargetsFile = None
    out: Annotated[File, flag("Write to a .csv, not to the screen.", metavar="FILE")] = None
    id: Annotated[flags.Many, flag("A column to carry to the output.", metavar="COLUMN")] = None
    pedigree: Annotated[
        File, flag("The parents of animals that the model lacks.", metavar="FILE")
    ] = None
    ranks: flags.Ranks
    memberships: flags.Memberships = None
    impute: flags.Impute = None
    plot: flags.Plot = None
    level: flags.Level = 0.95
    as_json: flags.Json = False
    reading: flags.Reading

    def check(self) -> None:
        tables = self.pedigree, self.data, self.targets
        outputs = {
            "--out": (self.out, checks.TABLES),
            "--plot": (self.plot, checks.PICTURES),
            "--ranking": (self.ranks.ranking, checks.TABLES),
            "--memberships": (self.memberships, checks.TABLES),
        }
        checks.outputs(outputs, [self.model, *tables])
        checks.level(self.level)
        checks.files(self.model)
        checks.tables(self.reading, *tables)
