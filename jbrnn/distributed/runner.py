"""What networks and clusters both do around a fit on several devices or on a stream.

An entry point takes four steps with a `DistributedRunner`:

1. `check_rows` reads every host's rows once, and returns a few that represent them.
2. The method checks its arguments against those rows, as it would against the whole table.
3. `place_rows` puts the rows where they will be used, and returns handles on them.
4. The method's own driver runs its programs through `call`, and keeps its state through `save`.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from jbrnn.core import checks
from jbrnn.core.axes import Axis
from jbrnn.distributed import row_summaries
from jbrnn.distributed.checkpoints import Checkpoint, Path
from jbrnn.distributed.processes import AXIS, Processes
from jbrnn.distributed.reader import Reader
from jbrnn.distributed.row_summaries import Expectations
from jbrnn.distributed.shards import Copies, Shards
from jbrnn.distributed.sources import Piece, Source
from jbrnn.distributed.streams import Batches
from jbrnn.runtime import compiling
from jbrnn.runtime.progress import Runner

T = TypeVar("T")


class Placement(Protocol):
    """Where the rows are during a fit: split over the devices, whole on each, or in a stream.

    A *handle* stands for an array that has an entry for each row, wherever those entries are.
    """

    def columns(self) -> dict[str, Any]:
        """Returns handles on x, the weights and any y, by those names."""

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function of one shard. Results that differ between shards are handles too."""

    def fetch(self, results: T) -> T:
        """Returns the results of `call` as ordinary arrays, apart from any handles."""

    def local_rows(self, values: Any) -> Any:
        """Returns this host's rows of a handle, without any padding."""


class DistributedRunner(Runner):
    """Runs a method's programs where its rows are. Each method has a subclass.

    Attributes:
        splits_rows: Whether the devices divide the rows among them. Otherwise each has all rows,
            and they divide the method's independent fits.
        workers: The name of the axis that those fits are divided over, if they are.
        lengths: Each host's number of rows, once they have been checked.
        axis: The axis of the shards, with the number of rows in the whole table.
    """

    has_targets: bool  # Whether the method needs a y.
    independent_fits: str  # The value of `over` that divides the fits and not the rows.

    lengths: list[int]
    axis: Axis
    placement: Placement

    def __init__(
        self, processes: Processes, rows: Piece, over: str, path: Path, checkpoint_seconds: float
    ) -> None:
        checks.choice("over", over, ("rows", self.independent_fits))
        self.processes = processes
        self.splits_rows = over == "rows"
        self.source = processes.attempt(lambda: Source(rows, has_targets=self.has_targets))
        processes.require_same(lambda: {"over": over, "use of a Stream": self.source.is_stream})
        self.workers = None
        if not self.splits_rows:
            if self.source.is_stream:
                raise ValueError(f'A stream is divided by rows. For over="{over}", pass arrays.')
            self.workers = AXIS
        self.checkpoint = processes.attempt(lambda: Checkpoint(processes, path, checkpoint_seconds))

    def check_rows(self, expected: Expectations) -> Piece:
        """Checks the rows of all hosts, and returns a few that represent them."""
        self.lengths, representative = row_summaries.check_all_rows(
            self.source, self.processes, expected
        )
        self.axis = Axis(AXIS, self._of_whole_table(self.lengths))
        return representative

    def place_rows(self, reader: Reader, identity: dict[str, Any]) -> dict[str, Any]:
        """Places the rows, and returns a handle on each of their arrays, and their "axis".

        Args:
            identity: Whatever else decides the fit, as JSON. All hosts must agree on it.
        """
        self._identify_fit(reader, identity)
        if self.source.is_stream:
            self.placement = Batches(self.processes, reader)
        elif self.splits_rows:
            self.placement = Shards(self.processes, reader)
        else:
            self.placement = Copies(self.processes, reader)
        axis = None
        if self.splits_rows:
            axis = self.axis
        return self.placement.columns() | {"axis": axis}

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return self.placement.call(function, *arguments)

    def fetch(self, results: T) -> T:
        return self.placement.fetch(results)

    def anywhere(self, ask: Callable[[], list[bool]]) -> list[bool]:
        return self.processes.anywhere(ask)

    def save(self, state: Any, *, last: bool) -> None:
        def write() -> None:
            self.checkpoint.write(lambda: self.keys_and_arrays(self.fetch(state)), now=last)

        if last:
            self.processes.attempt(write)
        else:
            write()  # This is called within `anywhere`, which tells all hosts of a failure.

    def keys_and_arrays(self, state: Any) -> tuple[Any, Any]:
        """Returns a state's keys in a checkpoint and its arrays, as trees of one structure."""
        raise NotImplementedError

    def _identify_fit(self, reader: Reader, identity: dict[str, Any]) -> None:
        """Checks that all hosts run the same fit, and tells the checkpoint which one that is."""
        processes = self.processes
        has_checkpoint = self.checkpoint.path is not None
        processes.require_same(lambda: identity | {"use of a checkpoint": has_checkpoint})
        hosts_need_same_rows = not self.splits_rows and not processes.is_alone
        if not has_checkpoint and not hosts_need_same_rows:
            return
        checksums = processes.ask(reader.checksum)
        if hosts_need_same_rows:
            processes.require_same(lambda: {"rows": checksums[processes.rank]})
        checksum = self._of_whole_table(checksums) % 2**64
        self.checkpoint.identity = identity | {"rows": f"{checksum:016x}"}

    def _of_whole_table(self, by_host: list[int]) -> int:
        """Returns a sum over all rows, from each host's sum over the rows that it has."""
        if self.splits_rows:
            return sum(by_host)
        return by_host[0]


def require_host(key: Any) -> None:
    """Raises if the caller is under a JAX transform."""
    if compiling.traced(key):
        raise ValueError(
            "jbrnn.distributed places the rows itself, so it cannot run under jit or vmap. There, "
            "call jbrnn.fit or xcm.fit in shard_map, with axis_name."
        )
