"""Mistakes in a command line that are refused before JAX is imported."""

import itertools
import os
import pathlib
from collections.abc import Collection, Iterable, Mapping

from jbrnn.cli.flags import ACTIVATIONS, File, Formula, Mixed, Reading, Roles, Settings
from jbrnn.tables.io import paths

TABLES = (".csv", ".tsv", ".txt", "")
PICTURES = (".png", ".svg", ".pdf")
MODELS = (".npz",)


def files(*given: File) -> None:
    """Raises the system's own error for a file that is not there."""
    for path in filter(None, given):
        path.stat()


def tables(reading: Reading, *given: File) -> None:
    reading.dialect.check()
    for path in filter(None, given):
        paths.require(path)


def outputs(
    wanted: Mapping[str, tuple[File, tuple[str, ...]]],
    inputs: Iterable[File],
    remedy: str = "Choose another name.",
) -> None:
    """Refuses a file that could not be written or would destroy data."""
    taken = {_identity(paths.located(path)[0]): "an input" for path in inputs if path}
    for flag, (path, endings) in wanted.items():
        if path is None:
            continue
        target = pathlib.Path(os.path.realpath(path))
        other = taken.get(_identity(path))
        if other:
            raise ValueError(f"{flag}: {path} is also {other}. {remedy}")
        if path.is_dir():
            raise ValueError(f"{flag}: {path} is a folder.")
        if not target.parent.is_dir():
            raise ValueError(f"{flag}: {path} is in a folder that does not exist.")
        if path.suffix.lower() not in endings:
            raise ValueError(f"{flag}: {path} must end in {' or '.join(filter(None, endings))}.")
        if not os.access(target if target.exists() else target.parent, os.W_OK):
            raise ValueError(f"{flag}: {path} may not be written.")
        taken[_identity(path)] = flag


def free_name(path: pathlib.Path) -> pathlib.Path:
    """Returns this name, or if something has it, the first such name with a number from 2 up."""
    numbered = (path.with_stem(f"{path.stem}{number}") for number in itertools.count(2))
    return next(itertools.filterfalse(os.path.lexists, itertools.chain([path], numbered)))


def model(settings: Settings, roles: Roles, mixed: Mixed, *, resumed: bool = False) -> None:
    """Refuses flags that contradict each other."""
    _ = settings.sizes, settings.inducing_rows
    kernel = settings.term_names
    if kernel is None and settings.inducing and not mixed.has_effects:
        raise ValueError("--inducing goes with a kernel. Pass --kernel too.")
    if (
        isinstance(kernel, list)
        and not settings.neurons
        and (settings.activation or settings.prior)
    ):
        raise ValueError("--activation and --prior are a network's. Pass --neurons too.")
    if settings.nu != Settings.nu and settings.likelihood != "student":
        raise ValueError("--nu goes with --likelihood student.")
    if (
        roles.exposure
        and not resumed
        and settings.likelihood not in ("poisson", "negative-binomial")
    ):
        raise ValueError("--exposure goes with --likelihood poisson or negative-binomial.")
    if roles.noise and (settings.likelihood not in ("auto", "gaussian") or settings.order):
        raise ValueError("--noise holds the variances of normal noise. Leave out --likelihood.")
    if resumed:
        given = settings.changed({"epochs", "patience", "prior", "inducing"})
        given += [flag for flag in mixed.changed() if flag in ("--fixed", "--random")]
        given += _given(roles, "drop", "categorical", "exposure")
        if given:
            raise ValueError(f"--resume keeps the model as it was set up. Leave out {given[0]}.")
    if settings.preset:
        given = settings.changed({"preset", "neurons", "epochs", "likelihood", "order"})
        given = [name for name in given if name != "--kernel" or kernel]
        given += [flag for flag in mixed.changed() if flag not in ("--maf", "--call-rate")]
        given += _given(roles, "weights", "noise")
        if given:
            raise ValueError(f"R's brnn has nothing like {given[0]}. Leave out that or --preset.")
    if settings.activation is not None:
        choice("activation", settings.activation, ACTIVATIONS)


def formula(
    equation: Formula, settings: Settings, roles: Roles, mixed: Mixed, others: Mapping[str, object]
) -> None:
    """Refuses flags that say what a formula says, or that it has no use for."""
    _ = equation.held
    given = settings.changed({"likelihood", "order", "epochs"})
    given += [flag for flag in mixed.changed() if flag in ("--fixed", "--random", "--relationship")]
    given += _given(roles, "drop", "exposure", "noise")
    given += [flag for flag, value in others.items() if value]
    if roles.impute is not None:
        given.append("--impute")
    if given:
        raise ValueError(f"--formula says the whole model, and takes no {given[0]}. Leave it out.")
    if settings.order is not None and settings.likelihood not in ("auto", "ordinal"):
        raise ValueError("--order is for ordered classes. Leave out --likelihood.")


def level(share: float) -> None:
    if not 0 < share < 1:
        raise ValueError(f"--level must be between 0 and 1, such as 0.95, not {share:g}.")


def choice(name: str, value: str, allowed: Collection[str]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")


def _given(roles: Roles, *names: str) -> list[str]:
    """Returns the flags of those among these roles that a column has been given."""
    return [f"--{name}" for name in names if getattr(roles, name)]


def _identity(path: pathlib.Path) -> object:
    """Returns what all names of a file share, also where a file system ignores their case."""
    status = path.stat() if os.path.exists(path) else None
    if status and status.st_ino:
        return status.st_dev, status.st_ino
    return os.path.realpath(path)
