"""`jbrnn cv`"""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
import typer

import jbrnn
from jbrnn.brnn.selection.folds import deal
from jbrnn.cli import devices, fitting, flags, report, roles, training, writing
from jbrnn.cli.commands.cv import Cv
from jbrnn.cli.predictions import Predictions
from jbrnn.cli.training import Training
from jbrnn.core import cache, compiling, padding
from jbrnn.core.progress import Bar
from jbrnn.genetics.herds import matrices_of
from jbrnn.tables import distinct, identifiers, learning
from jbrnn.tables.encoder import ANIMAL, Encoder

T = TypeVar("T")


def cv(args: Cv) -> None:
    count = devices.count(args.devices)
    column = [] if args.folds.lstrip("-").isdecimal() else [args.folds]
    given = training.read(args, besides=column)
    rows, weights, told = given.rows, given.weights[given.rows], report.Report()
    whole, x = learning.learn(given.encoder, given.table, rows, weights)
    told.data(given.table, whole, rows, given.found.how, given.herd)
    if column:
        labels, by_row = _from_column(given, args.folds)
    else:
        labels, by_row = _random(given, x, int(args.folds), args.seed)
    if len(by_row) - np.bincount(by_row).max() < 2:
        raise ValueError(f"Every fold must leave at least 2 of the {len(by_row)} rows to fit on.")
    encoders = [
        learning.from_rows(
            given.encoder, given.table, rows[by_row != fold], weights[by_row != fold]
        )
        for fold in range(len(labels))
    ]
    left_out = functools.partial(
        _left_out, given, learning.union(encoders), args.settings, args.seed, args.level
    )
    k, traits = len(labels), given.targets.names
    by_cell = _by_cell(by_row, k, len(traits)) if whole.codes and len(traits) > 1 else None
    hidden = functools.partial(
        _cells_left_out, given, whole, x, args.settings, args.seed, args.level, by_cell
    )
    fits = k if by_cell is None else 2 * k
    parts, statuses = list[Predictions](), []
    with contextlib.suppress(KeyboardInterrupt), _bar(fits, args.progress) as show:
        results = _on_devices(
            lambda i: left_out(encoders[i], by_row, i) if i < k else hidden(i - k), fits, count
        )
        for fold in range(fits):
            show(fold, f"fold {fold + 1} of {fits}")
            part, status = next(results)
            parts.append(part)
            statuses.append(status)
        show(fits, f"{fits} folds")
    by_fold = {labels[i]: part.scores(weights[by_row == i]) for i, part in enumerate(parts[:k])}
    listed = {f"fold {label}": scores for label, scores in by_fold.items()}
    if len(parts) < fits:
        told.scores(listed, given.targets.names)
        stopped = f"Interrupted after {len(parts)} of {fits} folds. No file was written."
        told.add(stopped, folds=by_fold)
        typer.echo(told.text(args.as_json))
        raise KeyboardInterrupt
    predictions = Predictions.joined(parts[:k]).at(np.argsort(np.argsort(by_row, kind="stable")))
    pooled = {"all": predictions.scores(weights)}
    pooled |= {"mean": _mean(by_fold)} if whole.codes else {}
    told.scores(listed | pooled if k <= 20 else pooled, traits, "new animals" * bool(whole.animals))
    columns = predictions.columns(given.targets)
    if by_cell is not None:
        known = _other_traits_known(told, given, parts[k:], by_cell, labels)
        columns |= writing.by_target({"predicted_with_others": known.predicted}, traits)
    told.add(_advice(statuses), **pooled, folds=by_fold, status=report.statuses(statuses[:k]))
    if args.out:
        names = identifiers.carried(given.table, given.encoder.identifiers, rows)
        which = {"fold": np.array(labels, object)[by_row]}
        writing.table(args.out, names, which | columns)
    if args.plot:
        from jbrnn.cli import pictures

        pictures.of_predictions(args.plot, {"out of fold": predictions}, given.targets)
    told.wrote(predictions=args.out, picture=args.plot)
    typer.echo(told.text(args.as_json))


def _on_devices(work: Callable[[int], T], folds: int, count: int) -> Iterator[T]:
    """Each fold's result in order. Folds have their own encoders, so each device has a thread."""
    if count == 1:
        yield from map(work, range(folds))
        return

    def on_own(fold: int) -> T:
        own = jax.local_devices()[fold % count]
        with jax.enable_x64(), cache.enabled(), jax.default_device(own):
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
    train = np.pad(train, (0, spare), "edge")
    raw = encoder.raw(given.table, rows)
    x = learning.widened(encoder.with_means(raw[train], counts).finished(raw), encoder, shared)
    x[:, list(learning.dependent(shared, x[train]))] = 0  # Levels that this fold cannot tell apart.
    model = fitting.fit(given, shared, x[train], rows[train], counts, settings, seed, False)
    noise = None if given.noise is None else given.noise[rows[test]]
    learned = shared.with_means(x[train], counts).with_spreads(x[train])
    gaps = learned.gaps(given.table, rows[test])
    predictions = Predictions.of(model, learned, x[test], gaps, given.y[rows[test]], level, noise)
    if shared.animals and (shared.fixed or shared.levels) and not model.classes:
        full = padding.padded(x[test], sizes.max())
        values = np.array(jbrnn.genetics.values(model, full, list(matrices_of(model))).value)
        predictions = predictions._replace(
            genetic=values[: len(test)].reshape(predictions.predicted.shape)
        )
    return predictions, np.array(model.status)


def _by_cell(own: np.ndarray, count: int, traits: int) -> np.ndarray:
    """Each cell's fold. A row's traits lie in different folds, spread as far as they can be."""
    step = -(-count // traits)
    step = step if len({step * j % count for j in range(traits)}) == min(traits, count) else 1
    return (own[:, None] + step * np.arange(traits)[None]) % count


def _cells_left_out(
    given: Training,
    encoder: Encoder,
    x: np.ndarray,
    settings: flags.Settings,
    seed: int,
    level: float,
    folds: np.ndarray | None,
    fold: int,
) -> tuple[Predictions, np.ndarray]:
    """Predictions for all rows, whose targets are gaps outside this fold's cells."""
    y, weights, hidden = given.y[given.rows], given.weights[given.rows], folds == fold
    seen = ~np.isnan(y) & ~hidden
    x = x.copy()
    x[:, list(learning.dependent(encoder, x[seen.any(axis=1)]))] = 0
    model = fitting.fit(
        given, encoder, x, given.rows, weights, settings, seed, False, hidden=hidden
    )
    found = Predictions.imputed(model, x, y, seen, weights, level)
    return found._replace(observed=np.where(hidden, y, np.nan)), np.array(model.status)


def _other_traits_known(
    told: report.Report,
    given: Training,
    parts: list[Predictions],
    folds: np.ndarray,
    labels: list[str],
) -> Predictions:
    """Reports those fits' scores, and gives each cell's prediction."""
    weights, found = given.weights[given.rows], parts[0]._replace(observed=given.y[given.rows])
    for fold, part in enumerate(parts):
        found = found.with_cells(folds == fold, part)
    by_fold = {label: part.scores(weights) for label, part in zip(labels, parts, strict=True)}
    pooled = {"all": found.scores(weights), "mean": _mean(by_fold)}
    listed = {f"fold {label}": scores for label, scores in by_fold.items() if len(labels) <= 20}
    told.scores(listed | pooled, given.targets.names, "other traits known")
    told.add(other_traits_known=pooled | {"folds": by_fold})
    return found


def _mean(by_fold: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Each score's mean over the folds that have it, and the sum of their rows."""
    each, found = [scores for scores in by_fold.values() if scores], {}
    for key in each[0]:
        values = np.array(np.broadcast_arrays(*(scores[key] for scores in each)))
        total, count = np.nansum(values, axis=0), np.sum(~np.isnan(values), axis=0)
        found[key] = (total if key == "rows" else total / np.where(count, count, np.nan)).tolist()
    return found


@contextlib.contextmanager
def _bar(count: int, progress: bool | None) -> Iterator[Callable[[int, str], None]]:
    if not flags.wanted_bar(progress):
        yield lambda done, text: None
        return
    with contextlib.closing(Bar(count)) as bar:
        yield bar.show


def _random(given: Training, x: np.ndarray, count: int, seed: int) -> tuple[list[str], np.ndarray]:
    """The folds that `jbrnn.cross_validate` deals with this seed.

    An animal's records share one, and so do a row's copies.
    """
    if given.encoder.animals:
        units, what = given.table.column(ANIMAL)[given.rows], "animals"
    else:
        units, what = distinct.originals(x, given.y[given.rows]), "distinct rows"
    _, firsts, by_row = np.unique(units, return_index=True, return_inverse=True)
    if not 2 <= count <= len(firsts):
        raise ValueError(f"--folds must be from 2 to the {len(firsts):,} {what}, not {count}.")
    strata = np.nan_to_num(given.y[given.rows[firsts], 0]) * bool(given.targets.classes)
    spare = padding.size(len(strata), 1) - len(strata)  # They are dealt last, and change nothing.
    strata = np.pad(abs(strata), (0, spare), constant_values=np.inf)
    dealt = deal(compiling.key(seed), strata, count)
    return [str(i + 1) for i in range(count)], np.array(dealt)[by_row]


def _from_column(given: Training, name: str) -> tuple[list[str], np.ndarray]:
    table, places, *_ = roles.beside_or_own(given.table, given.found, name)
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
