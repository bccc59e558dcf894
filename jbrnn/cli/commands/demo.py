"""`jbrnn demo`"""

import dataclasses
import os
from typing import Annotated

from jbrnn.cli import checks, flags
from jbrnn.cli.flags import File, flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class Demo(flags.Command):
    """Fit a simulated piston, compare with gradient boosting, and draw the result."""

    plot: Annotated[
        File,
        flag("Where to draw: a .png, .svg or .pdf. By default a new file here.", metavar="FILE"),
    ] = None
    seed: Annotated[
        int,
        flag(
            "Picks the pistons and the noise.", metavar="N", min=0, max=2**32 - 1, show_default=True
        ),
    ] = 0

    def check(self) -> None:
        checks.outputs({"--plot": (self.plot, checks.PICTURES)}, ())
        if self.plot is None and not os.access(os.curdir, os.W_OK):
            raise ValueError(
                "The demo's picture may not be written in this folder. Run it in another, or name "
                "a file with --plot."
            )
