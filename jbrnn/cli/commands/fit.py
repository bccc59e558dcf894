"""`jbrnn fit`"""

import dataclasses
from typing import Annotated

from jbrnn.cli import checks, flags
from jbrnn.cli.flags import File, flag
from jbrnn.tables.dialect import Dialect


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fit(flags.Fitting):
    """Fit a model to a table. Rows without a target are predicted, not trained on.

    \b
    jbrnn fit train.csv --target y --test test.csv --out model.npz
    jbrnn fit X.csv y.csv --neurons 4
    jbrnn fit genotypes.bed traits.csv --target yield --fixed herd --ranking best.csv
    jbrnn fit trial.csv --formula "yield ~ rep + (1 | variety)" --ranking best.csv
    """

    test: Annotated[File, flag("A table to score the model on.", metavar="FILE")] = None
    test_targets: Annotated[File, flag("Its targets, if they are apart.", metavar="FILE")] = None
    test_sheet: Annotated[str | None, flag("Its sheet, in a workbook.", metavar="NAME")] = None
    out: Annotated[File, flag("Save the model, to a .npz.", metavar="FILE")] = None
    write: Annotated[
        File, flag("Write every row's prediction, to a .csv.", "--predictions", metavar="FILE")
    ] = None
    equation: flags.Formula
    ranks: flags.Ranks
    values: Annotated[
        File, flag("Write every level of every random term, to a .csv.", metavar="FILE")
    ] = None
    within: Annotated[
        flags.Many, flag("A random term that the heritability leaves out.", metavar="COLUMN")
    ] = None
    effects: Annotated[
        File, flag("Write each marker's or input's effect, to a .csv.", metavar="FILE")
    ] = None
    resume: Annotated[File, flag("Go on from a saved model.", metavar="FILE")] = None
    plot: flags.Plot = None
    level: flags.Level = 0.95
    seed: flags.Seed = 0
    devices: flags.Devices = None
    as_json: flags.Json = False
    progress: flags.Progress = None

    @property
    def test_dialect(self) -> Dialect:
        """How the test table is written: like the training table, but for any sheet of its own."""
        sheet = self.test_sheet or self.reading.sheet
        return dataclasses.replace(self.reading.dialect, sheet=sheet)

    def check(self) -> None:
        tables = *self.tables, self.test, self.test_targets
        outputs = {
            "--out": (self.out, checks.MODELS),
            "--predictions": (self.write, checks.TABLES),
            "--ranking": (self.ranks.ranking, checks.TABLES),
            "--values": (self.values, checks.TABLES),
            "--effects": (self.effects, checks.TABLES),
            "--plot": (self.plot, checks.PICTURES),
        }
        checks.outputs(outputs, tables)
        if self.equation.formula is not None:
            others = {"--target": self.target, "--resume": self.resume, "--devices": self.devices}
            others |= {"--test-targets": self.test_targets}
            checks.formula(self.equation, self.settings, self.roles, self.mixed, others)
        elif self.equation.changed():
            raise ValueError(f"{self.equation.changed()[0]} goes with --formula.")
        else:
            checks.model(self.settings, self.roles, self.mixed, resumed=self.resume is not None)
        checks.level(self.level)
        if (self.test_targets or self.test_sheet) and not self.test:
            raise ValueError("--test-targets and --test-sheet go with --test.")
        checks.files(self.resume)
        checks.tables(self.reading, *tables)
