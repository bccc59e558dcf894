"""Clusters on several devices, or on a stream."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jbrnn.brnn.model import Layout
from jbrnn.core import checks, device, progress
from jbrnn.core.checks import Data
from jbrnn.core.linalg import full_precision
from jbrnn.core.progress import Report
from jbrnn.distributed import checkpoints
from jbrnn.distributed.processes import Devices, Processes, explaining_lost_processes
from jbrnn.distributed.reading import Reader
from jbrnn.distributed.runner import DistributedRunner, require_host
from jbrnn.distributed.sources import Piece, Stream
from jbrnn.xcm import Clusters, History, Options, fitting, program
from jbrnn.xcm.lloyd import LloydState, Solution
from jbrnn.xcm.program import Problem, State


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


@device.of_data
@explaining_lost_processes
def cluster(
    key: Array,
    x: Data | Stream,
    k: int,
    *,
    weights: Data | None = None,
    centers: Data | None = None,
    options: Options = fitting.DEFAULTS,
    devices: Devices = None,
    over: str = "rows",
    checkpoint: checkpoints.Path = None,
    checkpoint_seconds: float = 60,
) -> Clusters:
    """`xcm.fit` on several devices and hosts, or on a stream. The labels are of this host's rows.

    Args:
        x, weights: This host's rows, of any number: (n, d) and (n,). Or x is a `Stream` of both.
        key, k, centers, options: As in `xcm.fit`.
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
    runner = _Runner(
        processes, Piece(x, None, weights), over, "starts", checkpoint, checkpoint_seconds
    )
    sample, axis = runner.read()
    names, (few, _) = checks.column_names(sample.x), checks.points(sample.x, sample.weights)
    given, options = processes.attempt(
        lambda: fitting.check_arguments(few, axis, names, k, centers, options)
    )

    shapes, dtype = {"x": few.shape[1:], "weights": ()}, checks.working_dtype(few)
    identity = {
        "method": "clusters",
        "key": checkpoints.digest(key),
        "dtype": dtype.name,
        "k": k,
        "centers": checkpoints.digest(given),
        "options": checkpoints.numbers(options),
    }
    rows = runner.place(
        Reader(runner.source, runner.lengths, Layout(names), shapes, dtype), identity
    )
    arguments = rows["x"], rows["weights"], rows["axis"], given, options
    if checkpoint is None:
        found = runner.call(_fit, key, *arguments, k=k, workers=runner.workers)
    else:
        problem, limit = runner.call(_problem, *arguments), int(jax.device_get(options.iterations))
        state = runner.checkpoint.read(_KEYS)
        state = state or runner.call(_search, key, problem, k=k, workers=runner.workers)
        state, _ = progress.in_slices(_advance, problem, state, limit, runner)
        found = runner.call(_finish, problem, state)
    found = runner.fetch(found)
    labels = runner.placement.own_rows(found.labels, runner.lengths[processes.rank])
    return dataclasses.replace(found, labels=labels, columns=names)


@full_precision
def _fit(key: Array, *arguments: Any, k: int, workers: str | None) -> Clusters:
    return program.run(key, *fitting.cast_arguments(*arguments), k=k, workers=workers)


@full_precision
def _problem(*arguments: Any) -> Problem:
    return program.make_problem(*fitting.cast_arguments(*arguments))


@full_precision
def _advance(problem: Problem, state: State, until: Array) -> tuple[State, Report]:
    state = program.advance(problem, state, until)
    best, *_, done, steps = state.descent
    return state, Report(~done & problem.options.lloyd, steps, best.inertia)


_search, _finish = full_precision(program.search), full_precision(program.finish)
