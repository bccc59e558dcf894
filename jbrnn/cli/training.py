"""From files and flags to rows to fit on, and to a fit."""

import dataclasses
import functools
import pathlib
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

import jbrnn
from jbrnn.cli.flags import KERNELS, Roles, Settings
from jbrnn.core import device
from jbrnn.core.checks import Named
from jbrnn.core.progress import Progress
from jbrnn.kernels import Kernel
from jbrnn.likelihoods import Likelihood
from jbrnn.tables import alignment, grouping, learning, matching, meaning, reading, targets
from jbrnn.tables.encoder import Encoder, Impute
from jbrnn.tables.matching import Match
from jbrnn.tables.messages import note
from jbrnn.tables.table import Dialect, Table
from jbrnn.tables.targets import Targets


class Training(NamedTuple):
    table: Table
    found: Match
    encoder: Encoder  # Unless a model is continued, it has learned nothing from the rows yet.
    targets: Targets
    likelihood: Likelihood | None  # None where a model is continued.
    y: np.ndarray  # For every row of the table, like the weights.
    weights: np.ndarray
    rows: np.ndarray  # Those to fit on.


def read(
    data: pathlib.Path,
    own_file: pathlib.Path | None,
    dialect: Dialect,
    roles: Roles,
    settings: Settings,
    named: Sequence[str],
    *,
    besides: Sequence[str] = (),
    earlier: tuple[Encoder, Targets] | None = None,
) -> Training:
    """`named` is --target, `besides` more columns that are no inputs, and `earlier` a model's."""
    counts = roles.weights or (earlier[0].weights if earlier else None)
    special = [*besides, *filter(None, [counts])]
    expected = [*named, *special, *(roles.id or ()), *(earlier[0].header if earlier else ())]
    dialect = dialect.with_missing(earlier[0].missing) if earlier else dialect
    table = reading.table(data, dialect, expected)
    table = alignment.aligned(table, earlier[0]) if earlier else table
    other = read_targets(own_file, dialect, expected, beside=table)
    found = matching.match(table, other, roles.id or (), [*named, *special])
    if earlier and not named and set(earlier[1].names) <= set(found.table.names):
        named = earlier[1].names
    names = targets.choose(found, named, own_file=own_file is not None, besides=special)
    if earlier and len(names) != len(earlier[1].names):
        raise ValueError(f"The model has {len(earlier[1].names)} targets, not {len(names)}.")
    wanted, likelihood = (
        (earlier[1], None)
        if earlier
        else targets.learn(found, names, settings.likelihood, settings.order, settings.nu)
    )
    y = wanted.read(found, names)
    known = targets.known_rows(y, found.table)
    if counts and not roles.weights and counts not in (*table.names, *found.table.names):
        note(f"{table.path} lacks the model's --weights, {counts!r}, so each row counts once.")
        counts = None
    counts = counts and _source(table, found, counts).find(counts, "--weights")
    weights = row_weights(table, found, counts, known)
    if len(rows := np.flatnonzero(known & (weights > 0))) < 2:
        raise ValueError(f"A fit needs 2 rows with a target, and {table.path} has {len(rows)}.")
    if earlier:
        encoder = earlier[0].with_impute(roles.impute)
    else:
        own = [table.find(name, "") for name in special if _source(table, found, name) is table]
        encoder = encoder_of(table, roles, [*own, *(() if own_file else names)], other)
        encoder = dataclasses.replace(
            encoder, targets=names, units={**encoder.units, **wanted.units}
        )
    encoder = dataclasses.replace(encoder, weights=counts)
    if wanted.classes is None and settings.likelihood == "auto" and len(np.unique(y[rows])) == 2:
        note("The target has two values. --likelihood classes gives probabilities.")
    return Training(table, found, encoder, wanted, likelihood, y, weights, rows)


def read_targets(
    path: pathlib.Path | None, dialect: Dialect, expected: Sequence[str], beside: Table
) -> Table | None:
    """Beside PLINK's genotypes, -9 is a gap in a table that is laid out as PLINK's are."""
    if path is None:
        return None
    table = reading.table(path, dialect, expected)
    if not beside.alleles or not (table.values == -9).any():
        return table
    if table.named and "IID" not in table.names:
        note(f"{path}: -9 is taken as a number. For a gap, --missing=-9.")
        return table
    note(f"{path}: -9 is taken as a gap, as in PLINK.")
    return reading.table(path, dialect.with_missing(["-9"]), expected)


def encoder_of(
    table: Table, roles: Roles, others: Sequence[str], beside: Table | None = None
) -> Encoder:
    def named(given: Sequence[str] | None, flag: str) -> list[str]:
        split = (part for one in given or () for part in _parts(table, one))
        return [table.find(name, flag) for name in split]

    ids = [
        name
        for name in roles.id or ()
        if name in table.positions or not beside or name not in beside.positions
    ]
    ids, categorical = named(ids, "--id"), named(roles.categorical, "--categorical")
    others = [*others, *named(roles.drop, "--drop")]
    impute: Impute = "auto" if roles.impute is None else roles.impute
    return learning.kinds(table, named=ids, others=others, categorical=categorical, impute=impute)


def row_weights(table: Table, found: Match, name: str | None, needed: np.ndarray) -> np.ndarray:
    if name is None:
        return np.ones(len(table))
    source = beside_or_own(table, found, name)
    name = source.table.find(name, "--weights")
    weights = source.spread(meaning.finite_numbers(source.table, name))
    if (bad := ~(weights >= 0) & needed).any():
        place = source.table.place(source.rows[bad.argmax()], name)
        raise ValueError(f"{place}: a weight counts its row, so it cannot be negative or missing.")
    return np.nan_to_num(weights)


def beside_or_own(table: Table, found: Match, name: str) -> Match:
    """Where a column that is neither input nor target is: the targets' table, or the inputs'."""
    return Match(table, np.arange(len(table))) if _source(table, found, name) is table else found


def fit(
    data: Training,
    encoder: Encoder,
    x: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    settings: Settings,
    seed: int,
    progress: Progress,
    start: jbrnn.Model | None = None,
    devices: int = 1,
) -> jbrnn.Model:
    """Fits x, which holds these rows' features. Devices share any members, or else the rows."""
    key, named, y = jax.random.key(seed), Named(x, encoder.features), data.y[rows]
    outcome: Named | np.ndarray = (
        y[:, 0] if y.shape[1] == 1 else Named(y, tuple(data.targets.names))
    )
    if data.targets.classes:
        labels = np.array(start.classes) if start else data.targets.labels
        outcome = labels[y[:, 0].astype(int)]
    if settings.preset:
        return _as_in_r(key, named, outcome, data.likelihood, settings, progress)
    patience = settings.patience or jbrnn.Options.patience
    members = settings.members if start is None else np.size(start.status)
    over = "members" if members >= devices else "rows"
    shared = functools.partial(jbrnn.distributed.fit, devices=devices, over=over)
    sizes, kernel = _sizes(settings.neurons), None if start else _kernel(settings)
    network: dict = {"neurons": sizes, "inducing": _inducing(settings.inducing)}
    if kernel is not None:
        network |= grouping.automatic_model(encoder) if kernel == "auto" else {"kernel": kernel}
    elif start is None:
        network |= grouping.automatic(encoder, sizes, len(rows))
    return (shared if devices > 1 else jbrnn.fit)(
        key,
        named,
        outcome,
        activation=settings.activation,
        likelihood=data.likelihood,
        prior=settings.prior and settings.prior.value,
        weights=weights,
        members=settings.members,
        start=start,
        options=jbrnn.Options(epochs=settings.epochs, patience=patience),
        progress=progress,
        **network,
    )


def check(settings: Settings, roles: Roles, *, resumed: bool = False) -> None:
    """Refuses flags that contradict each other, before any file is read."""
    _sizes(settings.neurons), _inducing(settings.inducing)
    if (kernel := _kernel(settings)) is None and settings.inducing:
        raise ValueError("--inducing goes with a kernel. Pass --kernel too.")
    if (
        isinstance(kernel, dict)
        and not settings.neurons
        and (settings.activation or settings.prior)
    ):
        raise ValueError("--activation and --prior are a network's. Pass --neurons too.")
    if settings.nu != Settings.nu and settings.likelihood != "student":
        raise ValueError("--nu goes with --likelihood student.")
    if resumed:
        given = settings.changed({"epochs", "patience", "prior", "inducing"})
        if given := given + [f"--{n}" for n in ("drop", "categorical") if getattr(roles, n)]:
            raise ValueError(f"--resume keeps the model as it was set up. Leave out {given[0]}.")
    if settings.preset:
        given = settings.changed({"preset", "neurons", "epochs", "likelihood", "order"})
        given = [name for name in given if name != "--kernel" or kernel]
        if given := given + ["--weights"] * bool(roles.weights):
            raise ValueError(f"R's brnn has nothing like {given[0]}. Leave out that or --preset.")


def device_count(wanted: str | None) -> int:
    """Checks --devices."""
    if wanted is None:
        return 1
    present = jax.local_device_count()
    if wanted == "all":
        return present
    if not wanted.isdecimal() or not 1 <= int(wanted) <= present:
        cpu = " On a CPU, JAX_NUM_CPU_DEVICES sets that." * device.on_cpu()
        raise ValueError(
            f"--devices must be all, or from 1 to the {present} that JAX sees, not {wanted!r}.{cpu}"
        )
    return int(wanted)


def wanted_bar(progress: bool | None) -> bool:
    return sys.stderr.isatty() if progress is None else progress


def _as_in_r(
    key: jax.Array,
    x: Named,
    y: Named | np.ndarray,
    likelihood: Likelihood | None,
    settings: Settings,
    progress: Progress,
) -> jbrnn.Model:
    sizes = _sizes(settings.neurons or "2")
    ordered = isinstance(likelihood, jbrnn.likelihoods.Ordinal)
    plain = likelihood == jbrnn.likelihoods.Gaussian() and not isinstance(y, Named)
    if sizes is None or len(sizes) != 1 or not (plain or ordered):
        raise ValueError("--preset r fits one hidden layer to one number, or to ordered classes.")
    shared: dict = {"neurons": sizes[0], "epochs": settings.epochs, "progress": progress}
    if isinstance(likelihood, jbrnn.likelihoods.Ordinal):
        return jbrnn.compat.brnn_ordinal(key, x, y, likelihood=likelihood, **shared)
    return jbrnn.compat.brnn(key, x, y, **shared)


def _kernel(settings: Settings) -> dict[str, Kernel] | str | None:
    if settings.kernel is None:
        described = settings.neurons, settings.activation, settings.prior, settings.preset
        return None if any(described) else "auto"
    if (given := settings.kernel.strip().lower()) in ("auto", "none"):
        return None if given == "none" else given
    if not set(names := re.split(r" *[,+] *", given)) <= set(KERNELS):
        raise ValueError(
            f"--kernel must be auto, none, or some of {','.join(KERNELS)}, not {settings.kernel!r}."
        )
    return {name: KERNELS[name] for name in names}


def _inducing(given: str | None) -> int | bool | str:
    if given in (None, "all"):
        return "auto" if given is None else False
    if not re.fullmatch(r"[1-9]\d*", given or ""):
        raise ValueError(f"--inducing must be a number of rows, or all, not {given!r}.")
    return int(given or "")


def _sizes(neurons: str | None) -> tuple[int, ...] | None:
    if neurons is None or neurons == "0":
        return () if neurons else None
    if not re.fullmatch(r"[1-9]\d*( ?, ?[1-9]\d*)*", neurons):
        raise ValueError(f"--neurons must be like 4, or 8,8, or 0 for none, not {neurons!r}.")
    return tuple(map(int, neurons.split(",")))


def _parts(table: Table, given: str) -> list[str]:
    return [given] if given in table.positions else [name.strip() for name in given.split(",")]


def _source(table: Table, found: Match, name: str) -> Table:
    return found.table if name in found.table.positions else table
