"""The flags that commands share, in groups."""

import dataclasses
import enum
import functools
import pathlib
import re
import shlex
import sys
from typing import Annotated, Any

import typer

from jbrnn.pipeline import roles as pipeline_roles
from jbrnn.tables.dialect import Dialect


class Command:
    """A dataclass of a command's flags and groups of flags. Its docstring is the help."""

    def check(self) -> None:
        """Refuses what can be seen to be wrong without reading a file."""


def flag(help: str, *names: str, metavar: str = "", show_default: bool = False, **more: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=show_default, **more)


_reading = functools.partial(flag, rich_help_panel="Reading files")
_columns = functools.partial(flag, rich_help_panel="Columns", metavar="COLUMN")
_mixed = functools.partial(flag, rich_help_panel="A mixed model", metavar="COLUMN")
_model = functools.partial(flag, rich_help_panel="The model")

ACTIVATIONS = ("tanh", "sigmoid", "relu", "softplus", "elu", "gelu", "silu", "sin")
KERNELS = ("linear", "gaussian", "matern52", "laplace")

File = pathlib.Path | None
Many = list[str] | None
Seed = Annotated[
    int, flag("Picks the random start.", metavar="N", min=0, max=2**32 - 1, show_default=True)
]
Json = Annotated[bool, flag("Print the report as JSON.", "--json")]
Plot = Annotated[File, flag("Draw the result, to a .png, .svg or .pdf.", metavar="FILE")]
Level = Annotated[
    float, flag("The share of outcomes that an interval holds.", metavar="P", show_default=True)
]
Progress = Annotated[
    bool | None,
    flag("Draw a progress bar. A terminal gets one by default.", "--progress/--no-progress"),
]
Memberships = Annotated[
    File, flag("Write each row's share in each cluster, to a .csv.", metavar="FILE")
]
Devices = Annotated[str | None, flag("Share the work among this many GPUs, or all.", metavar="N")]
Impute = Annotated[
    bool | None,
    _columns(
        "Fill gaps with plain means, or refuse them. By default common gaps are also marked.",
        "--impute/--no-impute",
        metavar="",
    ),
]
Inputs = Annotated[
    pathlib.Path,
    typer.Argument(
        help=(
            "A table: text, .xlsx, .parquet, .arff, .RData, .mat, .npy or .tsp. "
            "Or genotypes: .bed, .raw, .vcf or HapMap."
        )
    ),
]
TargetsFile = Annotated[
    File, typer.Argument(help="The targets, if they are in a table of their own.")
]


@dataclasses.dataclass(frozen=True)
class Reading:
    sep: Annotated[
        str | None, _reading("The separator: a character, tab, space or none.", metavar="CHAR")
    ] = None
    decimal: Annotated[str | None, _reading("The decimal mark: . or ,", metavar="CHAR")] = None
    header: Annotated[
        bool | None, _reading("Whether a line names the columns.", "--header/--no-header")
    ] = None
    skip: Annotated[int, _reading("Lines to skip at the top.", min=0, metavar="N")] = 0
    encoding: Annotated[
        str | None, _reading("The text's, if it is guessed wrongly.", metavar="NAME")
    ] = None
    sheet: Annotated[
        str | None, _reading("A workbook's sheet, or objects of R or MATLAB.", metavar="NAME")
    ] = None
    missing: Annotated[Many, _reading("A mark for gaps, such as -999.", metavar="TEXT")] = None
    dates: Annotated[
        str | None, _reading("The order in 01/02/2021: dmy, mdy or ymd.", metavar="ORDER")
    ] = None

    @property
    def dialect(self) -> Dialect:
        return Dialect(**dataclasses.asdict(self))


@dataclasses.dataclass(frozen=True)
class InputRoles:
    id: Annotated[Many, _columns("Names the rows: no input, but carried to the output.")] = None
    drop: Annotated[Many, _columns("To leave out.")] = None
    categorical: Annotated[Many, _columns("Holds categories, though they are numbers.")] = None
    weights: Annotated[str | None, _columns("Says how many times each row counts.")] = None
    impute: Impute = None

    @property
    def of_inputs(self) -> pipeline_roles.Roles:
        """These flags, as the pipeline takes them."""
        return pipeline_roles.Roles(
            identifiers=self.id or (),
            dropped=self.drop or (),
            categorical=self.categorical or (),
            weights=self.weights,
            impute=self.impute,
        )


@dataclasses.dataclass(frozen=True)
class Roles(InputRoles):
    """With those that go with a target."""

    exposure: Annotated[str | None, _columns("What counts are in proportion to, such as time.")] = (
        None
    )
    noise: Annotated[Many, _columns("Holds a target's known variances. One for each target.")] = (
        None
    )


Pedigree = Annotated[File, _mixed("A table of animal, sire and dam.", metavar="FILE")]


@dataclasses.dataclass(frozen=True)
class Ranks:
    ranking: Annotated[
        File, _mixed("Write the animals or a term's levels, best first, to a .csv.", metavar="FILE")
    ] = None
    ranking_of: Annotated[
        str | None, _mixed("The random term to rank. By default it is the animals, or the first.")
    ] = None
    lowest_first: Annotated[bool, _mixed("A low value is best.", "--lowest-first", metavar="")] = (
        False
    )


@dataclasses.dataclass(frozen=True)
class Formula:
    formula: Annotated[
        str | None,
        _mixed('The whole model, such as "y ~ herd + (1 | animal)", as in lme4.', metavar="TEXT"),
    ] = None
    residual_by: Annotated[str | None, _mixed("Each of its levels has a residual variance.")] = None
    variance: Annotated[
        Many, _mixed("Holds a term's variance, as in animal=20 or residual=40.", metavar="TERM=V")
    ] = None
    reml: Annotated[
        bool, _mixed("REML, or maximum likelihood.", "--reml/--no-reml", metavar="")
    ] = True
    exact: Annotated[
        bool | None,
        _mixed(
            "Factorize the equations, or take Monte Carlo traces.", "--exact/--no-exact", metavar=""
        ),
    ] = None

    @property
    def held(self) -> dict[str, list[float]]:
        """Each term's numbers in --variance."""
        held = {}
        for entry in self.variance or ():
            name, _, numbers = entry.rpartition("=")
            try:
                held[name.strip()] = [float(number) for number in numbers.split(",")]
            except ValueError:
                name = ""
            if not name:
                raise ValueError(f"--variance must be like animal=20, not {entry!r}.")
        return held

    def changed(self) -> list[str]:
        """The flags that were given."""
        fields = (
            each for each in dataclasses.fields(self) if getattr(self, each.name) != each.default
        )
        return [spelling(each.name, getattr(self, each.name) is not False) for each in fields]


@dataclasses.dataclass(frozen=True)
class Mixed:
    fixed: Annotated[Many, _mixed("Has a fixed effect: a slope, or one for each category.")] = None
    random: Annotated[Many, _mixed("Has a random effect for each of its levels.")] = None
    pedigree: Pedigree = None
    relationship: Annotated[
        File, _mixed("A square matrix with the animals' names.", metavar="FILE")
    ] = None
    maf: Annotated[
        float,
        _mixed("The least frequency of a marker's rarer allele.", metavar="P", min=0, max=0.5),
    ] = 0
    call_rate: Annotated[
        float,
        _mixed("The least share of animals with a call, for a marker.", metavar="P", min=0, max=1),
    ] = 0

    @property
    def has_relatives(self) -> bool:
        return bool(self.pedigree or self.relationship)

    @property
    def has_effects(self) -> bool:
        return bool(self.fixed or self.random or self.has_relatives)

    def changed(self) -> list[str]:
        """The flags that were given."""
        return [f"--{name.replace('_', '-')}" for name, value in vars(self).items() if value]


class Likelihood(enum.StrEnum):
    auto = enum.auto()
    gaussian = enum.auto()
    student = enum.auto()
    classes = enum.auto()
    ordinal = enum.auto()
    poisson = enum.auto()
    negative_binomial = "negative-binomial"
    heteroscedastic = enum.auto()


class Prior(enum.StrEnum):
    layer = enum.auto()
    shared = enum.auto()
    input = enum.auto()


class Preset(enum.StrEnum):
    r = enum.auto()


@dataclasses.dataclass(frozen=True)
class Settings:
    neurons: Annotated[
        str | None,
        _model("Such as 4, or 8,8 for two layers, or 0 for a linear model.", metavar="SIZES"),
    ] = None
    activation: Annotated[
        str | None, _model(f"One of {', '.join(ACTIVATIONS)}.", metavar="NAME")
    ] = None
    kernel: Annotated[
        str | None,
        _model(
            "auto (the default, unless a flag describes the network), none, or terms such as "
            f"linear,gaussian (the default for genotypes) from {', '.join(KERNELS)}.",
            metavar="NAMES",
        ),
    ] = None
    inducing: Annotated[
        str | None,
        _model("How many rows stand for all in a kernel, or all for the exact one.", metavar="N"),
    ] = None
    rank: Annotated[
        int | None,
        _model(
            "The common factors between several targets of a kernel, or 0 for independent ones.",
            min=0,
            metavar="N",
        ),
    ] = None
    likelihood: Annotated[
        Likelihood,
        _model(
            "gaussian (the default for numbers), student (for outliers), heteroscedastic (for "
            "noise that varies), poisson or negative-binomial (for counts), classes (the default "
            "for text) or ordinal.",
            metavar="NAME",
        ),
    ] = Likelihood.auto
    order: Annotated[
        str | None, _model("Ordered classes from the lowest, as in low,mid,high.", metavar="LIST")
    ] = None
    nu: Annotated[
        float, _model("student's degrees of freedom.", metavar="N", show_default=True)
    ] = 4
    prior: Annotated[
        Prior | None,
        _model(
            "A penalty by layer (the default), shared, or by input, which ranks them.",
            metavar="NAME",
        ),
    ] = None
    members: Annotated[int, _model("How many fits to average.", min=1, metavar="N")] = 1
    epochs: Annotated[int, _model("The most to run.", min=1, metavar="N", show_default=True)] = 1000
    patience: Annotated[
        int | None, _model("Stop after this many epochs without progress.", min=1, metavar="N")
    ] = None
    preset: Annotated[
        Preset | None, _model("r takes the steps of R's brnn.", metavar="r", case_sensitive=False)
    ] = None

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """Of the hidden layers."""
        if self.neurons is None or self.neurons == "0":
            return () if self.neurons else None
        if not re.fullmatch(r"[1-9]\d*( ?, ?[1-9]\d*)*", self.neurons):
            raise ValueError(
                f"--neurons must be like 4, or 8,8, or 0 for none, not {self.neurons!r}."
            )
        return tuple(map(int, self.neurons.split(",")))

    @property
    def inducing_rows(self) -> int | bool | str:
        """--inducing, as `jbrnn.fit` takes it."""
        if self.inducing is None or self.inducing == "all":
            return "auto" if self.inducing is None else False
        if not re.fullmatch(r"[1-9]\d*", self.inducing):
            raise ValueError(f"--inducing must be a number of rows, or all, not {self.inducing!r}.")
        return int(self.inducing)

    @property
    def term_names(self) -> list[str] | str | None:
        """What --kernel means for ordinary inputs."""
        if self.kernel is None:
            described = self.neurons, self.activation, self.prior, self.preset
            return None if any(described) else "auto"
        given = self.kernel.strip().lower()
        if given in ("auto", "none"):
            return None if given == "none" else given
        names = re.split(r" *[,+] *", given)
        if not set(names) <= set(KERNELS):
            raise ValueError(
                f"--kernel must be auto, none, or some of {','.join(KERNELS)}, not {self.kernel!r}."
            )
        return names

    def changed(self, besides: set[str]) -> list[str]:
        """The flags that were given."""
        fields = (field for field in dataclasses.fields(self) if field.name not in besides)
        return [f"--{field.name}" for field in fields if getattr(self, field.name) != field.default]


Target = Annotated[
    Many, _columns("To predict: a name, a position from 1, or last. Repeat it for several.")
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fitting(Command):
    """What the commands that fit a model share."""

    data: Inputs
    targets: TargetsFile = None
    target: Target = None
    roles: Roles
    mixed: Mixed
    settings: Settings
    reading: Reading

    @property
    def tables(self) -> tuple[File, ...]:
        return self.data, self.targets, self.mixed.pedigree, self.mixed.relationship


def wanted_bar(progress: bool | None) -> bool:
    return sys.stderr.isatty() if progress is None else progress


def spelling(name: str, value: str | int | bool | None) -> str:
    """Returns a setting as its flag, for the messages of the layers under the command."""
    flag = {"variances": "variance"}.get(name, name).replace("_", "-")
    if value is False:
        return f"--no-{flag}"
    if value is None or value is True:
        return f"--{flag}"
    # A value that begins with a dash would be taken for another flag.
    return f"--{flag}{'=' if str(value).startswith('-') else ' '}{shlex.quote(str(value))}"
