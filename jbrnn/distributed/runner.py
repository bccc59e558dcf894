"""What both methods do around a fit: read the rows, agree among hosts, run, and keep the state."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from jbrnn.core import checks
from jbrnn.core.axes import Axis
from jbrnn.core.layout import Layout
from jbrnn.distributed import inspection
from jbrnn.distributed.checkpoints import Checkpoint
from jbrnn.distributed.inspection import Check
from jbrnn.distributed.processes import AXIS, Processes
from jbrnn.distributed.reading import Reader
from jbrnn.distributed.shards import Copies, Shards
from jbrnn.distributed.sources import Piece, Source
from jbrnn.distributed.streams import Batches
from jbrnn.runtime import compiling
from jbrnn.runtime.progress import Runner

T = TypeVar("T")


class Placement(Protocol):
    """Where the rows are during a fit: split over devices, whole on each, or in a stream."""

    def columns(self, reader: Reader) -> dict[str, Any]:
        """Handles on x, the weights and any y, for `call`."""

    def call(self, function: Callable[..., T], *arguments: Any, **static: Any) -> T:
        """Calls a function of one shard. Results that differ by shard are handles too."""

    def whole(self, tree: T) -> T:
        """Results as ordinary arrays, apart from any handles."""

    def own_rows(self, values: Any, length: int) -> Any:
        """This host's rows of a result that has one for each."""


class DistributedRunner(Runner):
    """`over` is "rows", or else `work`: then every device has all rows, and a share of that."""

    placement: Placement

    def __init__(
        self, processes: Processes, rows: Piece, over: str, work: str, *checkpoint: Any
    ) -> None:
        checks.choice("over", over, ("rows", work))
        self.processes, self.by_rows = processes, over == "rows"
        self.source = processes.attempt(lambda: Source(*rows, targets=work == "members"))
        processes.require_same(lambda: {"over": over, "use of a Stream": self.source.streamed})
        if self.source.streamed and not self.by_rows:
            raise ValueError(f'A stream is divided by rows. For over="{work}", pass arrays.')
        self.checkpoint = processes.attempt(lambda: Checkpoint(processes, *checkpoint))
        self.workers = None if self.by_rows else AXIS

    def read(
        self, layout: Layout | None = None, has_classes: bool = False, check: Check | None = None
    ) -> tuple[Piece, Axis]:
        """Checks all rows. Gives a few that stand in for them, and an axis with their number."""
        self.lengths, sample = inspection.inspect(
            self.source, self.processes, layout, has_classes, check
        )
        self.axis = Axis(AXIS, sum(self.lengths) if self.by_rows else self.lengths[0])
        return sample, self.axis

    def place(self, reader: Reader, settings: dict[str, Any]) -> dict[str, Any]:
        """The rows where they will be used, with their axis. `settings` is what else decides."""
        processes, kept = self.processes, self.checkpoint.path is not None
        processes.require_same(lambda: settings | {"use of a checkpoint": kept})
        if kept or not (self.by_rows or processes.alone):
            sums = processes.ask(reader.checksum)
            if not self.by_rows:
                processes.require_same(lambda: {"rows": sums[processes.rank]})
            total = sum(sums if self.by_rows else sums[:1]) % 2**64
            self.checkpoint.identity = settings | {"rows": f"{total:016x}"}
        if self.source.streamed:
            self.placement = Batches(processes, reader)
        else:
            self.placement = (Shards if self.by_rows else Copies)(processes)
        return self.placement.columns(reader) | {"axis": self.axis if self.by_rows else None}

    def call(self, function: Callable[..., T], *arguments: Any, **static: Any) -> T:
        return self.placement.call(function, *arguments, **static)

    def fetch(self, results: T) -> T:
        return self.placement.whole(results)

    def anywhere(self, ask: Callable[[], list[bool]]) -> list[bool]:
        return self.processes.anywhere(ask)

    def save(self, state: Any, *, last: bool) -> None:
        def write() -> None:
            self.checkpoint.write(lambda: self.keyed(self.fetch(state)), now=last)

        (self.processes.attempt if last else lambda work: work())(write)

    def keyed(self, state: Any) -> tuple[Any, Any]:
        """The checkpoint's keys, and the arrays that go under them, as two like trees."""
        raise NotImplementedError


def require_host(key: Any) -> None:
    if compiling.traced(key):
        raise ValueError(
            "jbrnn.distributed places the rows itself, so it cannot run under jit or vmap. There, "
            "call jbrnn.fit or xcm.fit in shard_map, with axis_name."
        )
