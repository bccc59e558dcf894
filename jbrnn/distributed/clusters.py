"""Clusters on several devices, or on a stream."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jbrnn.core import axes, checks
from jbrnn.core.checks import Data
from jbrnn.core.layout import Layout
from jbrnn.distributed import checkpoints
from jbrnn.distributed.processes import Devices, Processes, explaining_lost_processes
from jbrnn.distributed.reading import Reader
from jbrnn.distributed.runner import DistributedRunner, require_host
from jbrnn.distributed.sources import Piece, Stream
from jbrnn.runtime import device
from jbrnn.runtime import progress as host
from jbrnn.runtime.precision import full_precision
from jbrnn.runtime.progress import Progress
from jbrnn.xcm import Clusters, History, Options, arguments, driver, fitting, metrics
from jbrnn.xcm.arguments import Arguments
from jbrnn.xcm.lloyd import LloydState, Solution
from jbrnn.xcm.options import genetic_patience
from jbrnn.xcm.problem import State

_whole = full_precision(driver.whole)


def _under(prefix: str, names: str) -> list[Any]:
    return [prefix + name for name in names.split()]


_KEYS = State(  # The file format's key for each array.
    LloydState(
        Solution(*_under("descent/best/", "centers inertia")),
        *_under("descent/", "trial pace plain done steps"),
    ),
    History(*_under("history/", "epsilon tau gamma objective inertia evaluations")),
    *_under("", "rounds variance"),
)


class _Runner(DistributedRunner):
    def keyed(self, state: State) -> tuple[State, State]:
        return _KEYS, state

    def save(self, state: Any, *, last: bool) -> None:
        if isinstance(state, State):  # The search among minima is not kept.
            super().save(state, last=last)


@device.of_data
@explaining_lost_processes
def cluster(
    key: Array,
    x: Data | Stream,
    k: int,
    *,
    weights: Data | None = None,
    centers: Data | None = None,
    metric: str = "euclidean",
    options: Options = fitting.DEFAULTS,
    devices: Devices = None,
    over: str = "rows",
    checkpoint: checkpoints.Path = None,
    checkpoint_seconds: float = 60,
    progress: Progress = False,
) -> Clusters:
    """`xcm.fit` on several devices and hosts, or on a stream. The labels are of this host's rows.

    Args:
        x, weights: This host's rows, of any number: (n, d) and (n,). Or x is a `Stream` of both.
        key, k, centers, metric, options, progress: As in `xcm.fit`.
        devices: How many to use on each host, or which. The default is all.
        over: What the devices divide among them: the "rows", or the search's "starts" and their
            descendants. For starts, every host passes all rows.
        checkpoint: A file to keep the fit's state in, once the search among minima is done. If it
            exists, the fit goes on from it.
        checkpoint_seconds: How often to write it.

    Returns:
        `Clusters`, with centres (k, d) and this host's labels (n,).
    """
    require_host(key)
    processes = Processes.of(devices)
    key, k = processes.attempt(lambda: (checks.key(key), checks.whole_number("k", k)))
    processes.attempt(lambda: host.check(progress))
    runner = _Runner(
        processes, Piece(x, None, weights), over, "starts", checkpoint, checkpoint_seconds
    )
    sample, axis = runner.read(
        check=lambda x, weights: metrics.require_directions("x", x, weights, metric)
    )
    shard_rows = (
        1
        if runner.source.streamed
        else axis.rows // (len(processes.devices) if runner.by_rows else 1)
    )
    parsed = processes.attempt(
        lambda: arguments.parse(
            sample.x, k, sample.weights, centers, metric, options, axis, max(1, shard_rows)
        )
    )
    names, few = checks.column_names(sample.x), parsed.x
    shapes, dtype = {"x": few.shape[1:], "weights": ()}, checks.working_dtype(few)
    reader = Reader(
        runner.source, runner.lengths, Layout(names), shapes, dtype, checks.stored_dtype(few)
    )
    processes.require_same(lambda: {"use of progress": bool(progress)})
    rows = runner.place(reader, _identity(key, parsed, options))
    parsed = dataclasses.replace(parsed, **rows, workers=runner.workers)
    if checkpoint is None and not progress:
        found = runner.fetch(runner.call(_whole, key, parsed))
    else:
        found = driver.in_slices(key, parsed, runner, progress, runner.checkpoint.read(_KEYS))
    labels = runner.placement.own_rows(found.labels, runner.lengths[processes.rank])
    return dataclasses.replace(found, labels=labels, columns=names)


def _identity(key: Array, parsed: Arguments, given: Options) -> dict[str, Any]:
    """What decides the fit. A setting that the first checkpoints lack is None at its default."""
    later = {name: getattr(given, name) for name in ("search", "sample", "tolerance")}
    later["tolerance"] = None if given.tolerance is None else float(jax.device_get(given.tolerance))
    later["sample"], later["metric"] = given.sample and int(given.sample), parsed.metric
    options = checkpoints.numbers(parsed.options, besides=later)
    if given.patience is None:  # Those were all of the genetic search, whatever their shapes.
        options["patience"] = genetic_patience(axes.length(parsed.x, parsed.axis) * parsed.k)
    return {
        "method": "clusters",
        "key": checkpoints.digest(key),
        "dtype": checks.working_dtype(parsed.x).name,
        "k": parsed.k,
        "centers": checkpoints.digest(parsed.centers),
        "options": options,
    } | {name: None if value in ("auto", "euclidean") else value for name, value in later.items()}
