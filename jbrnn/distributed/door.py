"""What both methods do before a fit: read the rows, agree among hosts, and find a place to run."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from jbrnn.brnn.model import Layout
from jbrnn.core import checks, compiling
from jbrnn.core.axes import Axis
from jbrnn.distributed import survey
from jbrnn.distributed.checkpoints import Checkpoint
from jbrnn.distributed.reading import Reader
from jbrnn.distributed.shards import Copies, Shards
from jbrnn.distributed.sources import Piece, Source
from jbrnn.distributed.streams import Batches
from jbrnn.distributed.team import AXIS, Team

T = TypeVar("T")


class Place(Protocol):
    """Where the rows are during a fit: split over devices, whole on each, or in a stream."""

    def columns(self, reader: Reader) -> dict[str, Any]:
        """Handles on x, the weights and any y, for `call`."""

    def call(self, function: Callable[..., T], *arguments: Any, **static: Any) -> T:
        """Calls a function of one shard. Results that differ by shard are handles too."""

    def whole(self, tree: T) -> T:
        """Results as ordinary arrays, apart from any handles."""

    def own_rows(self, values: Any, length: int) -> Any:
        """This host's rows of a result that has one for each."""


class Door:
    """`over` is "rows", or else `work`: then every device has all rows, and a share of that."""

    def __init__(self, team: Team, rows: Piece, *, over: str, work: str, targets: bool) -> None:
        checks.choice("over", over, ("rows", work))
        self.team, self.by_rows = team, over == "rows"
        self.source = team.attempt(lambda: Source(*rows, targets=targets))
        team.require_same(lambda: {"over": over, "use of a Stream": self.source.streamed})
        if self.source.streamed and not self.by_rows:
            raise ValueError(f'A stream is divided by rows. For over="{work}", pass arrays.')

    def read(self, layout: Layout | None = None, *, classed: bool = False) -> tuple[Piece, Axis]:
        """Checks all rows. Gives a few that stand in for them, and an axis with their number."""
        self.lengths, stand_in = survey.survey(self.source, self.team, layout, classed)
        return stand_in, self._axis

    def enter(
        self, reader: Reader, settings: dict[str, Any], checkpoint: Checkpoint
    ) -> tuple[Place, dict[str, Any]]:
        """A place, and the rows there with their axis. `settings` is what else decides the fit."""
        team, kept = self.team, checkpoint.path is not None
        team.require_same(lambda: settings | {"use of a checkpoint": kept})
        if kept or not (self.by_rows or team.alone):
            sums = team.ask(reader.checksum)
            if not self.by_rows:
                team.require_same(lambda: {"rows": sums[team.rank]})
            total = sum(sums if self.by_rows else sums[:1]) % 2**64
            checkpoint.identity = settings | {"rows": f"{total:016x}"}
        if not self.by_rows:
            return Copies(team), Copies(team).columns(reader) | {"axis": None}
        place = Batches(team, reader) if self.source.streamed else Shards(team)
        return place, place.columns(reader) | {"axis": self._axis}

    @property
    def workers(self) -> str | None:
        return None if self.by_rows else AXIS

    @property
    def _axis(self) -> Axis:
        return Axis(AXIS, sum(self.lengths) if self.by_rows else self.lengths[0])


def require_host(key: Any) -> None:
    if compiling.traced(key):
        raise ValueError(
            "jbrnn.distributed places the rows itself, so it cannot run under jit or vmap. There, "
            "call jbrnn.fit or xcm.fit in shard_map, with axis_name."
        )
