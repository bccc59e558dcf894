"""The entry point for `xcm.fit` on several devices or a stream, and the keys of its checkpoints."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jbrnn.core import axes, checks
from jbrnn.core.checks import Data
from jbrnn.core.layout import Layout
from jbrnn.distributed import checkpoints
from jbrnn.distributed.processes import Devices, Processes, explaining_lost_processes
from jbrnn.distributed.reader import Reader
from jbrnn.distributed.row_summaries import Expectations
from jbrnn.distributed.runner import DistributedRunner, require_host
from jbrnn.distributed.sources import Piece, Stream
from jbrnn.runtime import device
from jbrnn.runtime import progress as host
from jbrnn.runtime.precision import full_precision
from jbrnn.runtime.progress import Progress
from jbrnn.xcm import Clusters, History, Options, arguments, driver, entry_points, metrics
from jbrnn.xcm.arguments import Arguments
from jbrnn.xcm.lloyd import LloydState, Solution
from jbrnn.xcm.options import genetic_patience, without_mini_batches
from jbrnn.xcm.state import State

_whole_fit = full_precision(driver.whole)

_DESCENT = ("trial", "pace", "plain", "done", "steps")
_HISTORY = ("epsilon", "tau", "gamma", "objective", "inertia", "evaluations")


def _keys(prefix: str, *names: str) -> list[Any]:
    return [prefix + name for name in names]


_KEYS = State(  # A checkpoint's key for each array.
    LloydState(
        Solution(*_keys("descent/best/", "centers", "inertia")),
        *_keys("descent/", *_DESCENT),
    ),
    History(*_keys("history/", *_HISTORY)),
    *_keys("", "rounds", "variance"),
)


class _ClusterRunner(DistributedRunner):
    """The runner of `cluster`."""

    has_targets = False
    independent_fits = "starts"

    def keys_and_arrays(self, state: State) -> tuple[State, State]:
        return _KEYS, state

    def save(self, state: Any, *, last: bool) -> None:
        if isinstance(state, State):  # The search among minima is not kept.
            super().save(state, last=last)

    def rows_in_a_shard(self) -> int:
        """Returns at least how many rows a device works on at once."""
        if self.source.is_stream:  # The size of its batches is not yet chosen.
            return 1
        if self.splits_rows:
            return max(1, self.axis.rows // len(self.processes.devices))
        return self.axis.rows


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
    options: Options = entry_points.DEFAULTS,
    devices: Devices = None,
    over: str = "rows",
    checkpoint: checkpoints.Path = None,
    checkpoint_seconds: float = 60,
    progress: Progress = False,
) -> Clusters:
    """Runs `xcm.fit` on several devices and hosts, or on a stream.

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
    key = processes.attempt(lambda: checks.key(key))
    k = processes.attempt(lambda: checks.whole_number("k", k))
    processes.attempt(lambda: host.check(progress))
    runner = _ClusterRunner(
        processes, Piece(x, None, weights), over, checkpoint, checkpoint_seconds
    )

    # Each mini-batch would read a whole stream, and their search has other units than a checkpoint.
    if runner.source.is_stream or checkpoint is not None:
        options = without_mini_batches(options)

    def check_piece(x: Data, weights: Data | None) -> None:
        metrics.require_directions("x", x, weights, metric)

    representative = runner.check_rows(Expectations(check=check_piece))

    def parse() -> Arguments:
        x, _, weights = representative
        shard_rows = runner.rows_in_a_shard()
        return arguments.parse(x, k, weights, centers, metric, options, runner.axis, shard_rows)

    parsed = processes.attempt(parse)
    processes.require_same(lambda: {"use of progress": bool(progress)})

    names = checks.column_names(representative.x)
    reader = Reader(
        runner.source,
        runner.lengths,
        Layout(names),
        shapes={"x": parsed.x.shape[1:], "weights": ()},
        dtype=checks.working_dtype(parsed.x),
        x_dtype=checks.stored_dtype(parsed.x),
    )
    rows = runner.place_rows(reader, _identity(key, parsed, options))
    placed = dataclasses.replace(parsed, **rows, workers=runner.workers)

    if checkpoint is None and not progress:
        clusters = runner.fetch(runner.call(_whole_fit, key, placed))
    else:
        clusters = driver.in_slices(key, placed, runner, progress, runner.checkpoint.read(_KEYS))
    labels = runner.placement.local_rows(clusters.labels)
    return dataclasses.replace(clusters, labels=labels, columns=names)


def _identity(key: Array, parsed: Arguments, given: Options) -> dict[str, Any]:
    """Returns what decides a fit, besides its rows.

    An entry that a file lacks counts as None. So the entries that the first checkpoints did not
    have, from "search" on, are None at their defaults.
    """
    options = checkpoints.scalar_fields(parsed.options, besides=("search", "sample", "tolerance"))
    if given.patience is None:  # The first checkpoints were all of the genetic search.
        options["patience"] = genetic_patience(axes.length(parsed.x, parsed.axis) * parsed.k)
    entries = {
        "method": "clusters",
        "key": checkpoints.hash_of_arrays(key),
        "dtype": checks.working_dtype(parsed.x).name,
        "k": parsed.k,
        "centers": checkpoints.hash_of_arrays(parsed.centers),
        "options": options,
        "search": None,
        "sample": None,
        "tolerance": None,
        "metric": None,
    }
    if given.search != "auto":
        entries["search"] = given.search
    if given.sample is not None:
        entries["sample"] = int(given.sample)
    if given.tolerance is not None:
        entries["tolerance"] = float(jax.device_get(given.tolerance))
    if parsed.metric != "euclidean":
        entries["metric"] = parsed.metric
    return entries
