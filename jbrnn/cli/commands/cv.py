"""`jbrnn cv`"""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Annotated, TypeVar

import jax
import numpy as np
import typer

import jbrnn
from jbrnn.brnn.selection.folds import deal
from jbrnn.cli import flags, predictions, report, training, writing
from jbrnn.cli.flags import File, flag
from jbrnn.cli.predictions import Predictions
from jbrnn.cli.training import Training
from jbrnn.core.progress import Bar
from jbrnn.tables import identifiers, learning
from jbrnn.tables.encoder import Encoder

T = TypeVar("T")


@flags.grouped
def cv(
    data: flags.Inputs,
    targets: flags.TargetsFile = None,
    *,
    target: flags.Target = None,
    folds: Annotated[
        str, flag("How many random folds, or a column of folds.", metavar="N", show_default=True)
    ] = "10",
    out: Annotated[
        File, flag("Write the out-of-fold predictions, to a .csv.", metavar="FILE")
    ] = None,
    plot: flags.Plot = None,
    level: flags.Level = 0.95,
    seed: flags.Seed = 0,
    devices: flags.Devices = None,
    as_json: flags.Json = False,
    progress: flags.Progress = None,
    roles: flags.Roles,
    settings: flags.Settings,
    reading: flags.Reading,
) -> None:
    """Cross-validate: predict each row from a fit that left its fold out.

    \b
    jbrnn cv train.csv --target y --folds 5
    """
    outputs = {"--out": (out, writing.TABLES), "--plot": (plot, writing.PICTURES)}
    writing.check(outputs, [data, targets])
    training.check(settings, roles)
    predictions.check_level(level)
    count = training.device_count(devices)
    column = [] if folds.lstrip("-").isdecimal() else [folds]
    given = training.read(
        data, targets, reading.dialect, roles, settings, target or (), besides=column
    )
    rows, weights, told = given.rows, given.weights[given.rows], report.Report()
    whole = learning.learn(given.encoder, given.table, rows, weights)[0]  # Only for the report.
    told.data(given.table, whole, rows, given.found.how)
    labels, own = _from_column(given, folds) if column else _random(given, int(folds), seed)
    if len(own) - np.bincount(own).max() < 2:
        raise ValueError(f"Every fold must leave at least 2 of the {len(own)} rows to fit on.")
    encoders = [
        learning.from_rows(given.encoder, given.table, rows[own != fold], weights[own != fold])
        for fold in range(len(labels))
    ]
    left_out = functools.partial(_left_out, given, learning.union(encoders), settings, seed, level)
    parts, statuses, by_fold = [], [], {}
    with contextlib.suppress(KeyboardInterrupt), _bar(len(labels), progress) as show:
        results = _on_devices(lambda fold: left_out(encoders[fold], own, fold), len(labels), count)
        for fold, label in enumerate(labels):
            show(fold, f"fold {fold + 1} of {len(labels)}")
            part, status = next(results)
            parts.append(part)
            statuses.append(status)
            by_fold[label] = part.scores(weights[own == fold])
        show(len(labels), f"{len(labels)} folds")
    listed = {f"fold {label}": scores for label, scores in by_fold.items()}
    if len(by_fold) < len(labels):
        told.scores(listed, given.targets.names)
        stopped = f"Interrupted after {len(by_fold)} of {len(labels)} folds. No file was written."
        told.add(stopped, folds=by_fold)
        typer.echo(told.text(as_json))
        raise KeyboardInterrupt
    found = Predictions.joined(parts).at(np.argsort(np.argsort(own, kind="stable")))
    pooled = {"all": found.scores(weights)}
    told.scores(listed | pooled if len(labels) <= 20 else pooled, given.targets.names)
    told.add(_advice(statuses), **pooled, folds=by_fold, status=report.statuses(statuses))
    if out:
        names = identifiers.carried(given.table, given.encoder.identifiers, rows)
        which = {"fold": np.array(labels, object)[own]}
        writing.table(out, names, which | found.columns(given.targets))
    if plot:
        from jbrnn.cli import pictures

        pictures.of_predictions(plot, {"out of fold": found}, given.targets)
    told.wrote(predictions=out, picture=plot)
    typer.echo(told.text(as_json))


def _on_devices(work: Callable[[int], T], folds: int, count: int) -> Iterator[T]:
    """Each fold's result in order. Folds have their own encoders, so each device has a thread."""
    if count == 1:
        yield from map(work, range(folds))
        return

    def on_own(fold: int) -> T:
        with jax.enable_x64(), jax.default_device(jax.local_devices()[fold % count]):
            return work(fold)

    threads = [concurrent.futures.ThreadPoolExecutor(1) for _ in range(count)]
    try:
        waiting = [threads[fold % count].submit(on_own, fold) for fold in range(folds)]
        yield from (each.result() for each in waiting)
    finally:
        for thread in threads:
            thread.shutdown(wait=False, cancel_futures=True)


def _left_out(
    given: Training,
    shared: Encoder,
    settings: flags.Settings,
    seed: int,
    level: float,
    encoder: Encoder,
    own: np.ndarray,
    fold: int,
) -> tuple[Predictions, np.ndarray]:
    """A fold's predictions and its fit's status. Its encoder has seen only the other folds."""
    rows, sizes = given.rows, np.bincount(own)
    train, test = np.flatnonzero(own != fold), np.flatnonzero(own == fold)
    # Rows of weight 0 give all folds one shape, and so one compilation. R has no weights.
    spare = 0 if settings.preset else len(test) - sizes.min()
    counts = np.pad(given.weights[rows[train]], (0, spare))
    train, full = np.pad(train, (0, spare), "edge"), np.resize(test, sizes.max())
    raw = encoder.raw(given.table, rows)
    x = learning.widened(encoder.with_means(raw[train], counts).finished(raw), encoder, shared)
    model = training.fit(given, shared, x[train], rows[train], counts, settings, seed, False)
    found = Predictions.of(
        model, shared.with_means(x[train], counts), x[full], given.y[rows[full]], level
    )
    return found.at(np.arange(len(test))), np.array(model.status)


@contextlib.contextmanager
def _bar(count: int, progress: bool | None) -> Iterator[Callable[[int, str], None]]:
    if not training.wanted_bar(progress):
        yield lambda done, text: None
        return
    with contextlib.closing(Bar(count)) as bar:
        yield bar.show


def _random(given: Training, count: int, seed: int) -> tuple[list[str], np.ndarray]:
    """The folds that `jbrnn.cross_validate` deals with this seed."""
    if not 2 <= count <= len(given.rows):
        raise ValueError(f"--folds must be from 2 to the {len(given.rows):,} rows, not {count}.")
    strata = given.y[given.rows, 0] * bool(given.targets.classes)
    own = jax.jit(deal, static_argnums=2)(jax.random.key(seed), abs(strata), count)
    return [str(i + 1) for i in range(count)], np.array(own)


def _from_column(given: Training, name: str) -> tuple[list[str], np.ndarray]:
    table, places, *_ = training.beside_or_own(given.table, given.found, name)
    name, places = table.find(name, "--folds"), places[given.rows]
    if ((cells := table.labels(name)[places]) == "").any():
        raise ValueError(f"{table.place(places[np.argmax(cells == '')], name)} names no fold.")
    labels = sorted(set(cells), key=lambda label: (len(label), label))
    positions = {label: i for i, label in enumerate(labels)}
    return labels, np.array([positions[cell] for cell in cells])


def _advice(statuses: list[np.ndarray]) -> str:
    codes, counts = np.unique(statuses, return_counts=True)
    return "\n".join(
        f"{count} of {np.size(statuses)} fits: {jbrnn.Status(code).advice}"
        for code, count in zip(codes, counts, strict=True)
        if code != jbrnn.Status.CONVERGED
    )
