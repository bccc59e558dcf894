"""`jbrnn cluster`"""

import dataclasses
import re
from typing import Annotated

import typer

from jbrnn.cli import checks, flags
from jbrnn.cli.flags import File, flag

METRICS = ("euclidean", "cosine")

_MOST_KS = 100  # Each k is compiled anew.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cluster(flags.Command):
    """Find the k centres with the least sum of squared distances to a table's rows.

    \b
    jbrnn cluster points.tsp -k 25 --out labels.csv
    jbrnn cluster embeddings.npy -k 64,256,1024 --metric cosine --quick --plot k.png
    """

    data: flags.Inputs
    k: Annotated[
        str,
        flag(
            "How many clusters. 2-10 or 8,16,32 compares several.", "-k", "--clusters", metavar="K"
        ),
    ]
    out: Annotated[File, flag("Write each row's cluster, from 0, to a .csv.", metavar="FILE")] = (
        None
    )
    centers: Annotated[File, flag("Write the centres, to a .csv.", metavar="FILE")] = None
    memberships: flags.Memberships = None
    model: Annotated[File, flag("Save the clusters for predict, to a .npz.", metavar="FILE")] = None
    metric: Annotated[
        str, flag("euclidean, or cosine to cluster directions.", metavar="NAME", show_default=True)
    ] = "euclidean"
    standardize: Annotated[
        bool, flag("Give every column the same spread, if their units differ.", "--standardize")
    ] = False
    quick: Annotated[bool, flag("Search only about as long as k-means does.", "--quick")] = False
    starts: Annotated[
        int,
        flag(
            "How many starts to search a small problem from.", min=1, metavar="N", show_default=True
        ),
    ] = 8
    plot: flags.Plot = None
    seed: flags.Seed = 0
    devices: flags.Devices = None
    progress: flags.Progress = None
    as_json: flags.Json = False
    roles: flags.InputRoles
    reading: flags.Reading

    @property
    def ks(self) -> list[int]:
        """The numbers of clusters, from text such as 5, or 2-10, or 4,8,16, or a mix of those."""
        ks: set[int] = set()
        for part in self.k.split(","):
            match = re.fullmatch(r"\s*\+?(\d{1,9})\s*(?:(?:-|\.\.|:)\s*(\d{1,9})\s*)?", part)
            low, high = map(int, match.groups(match[1])) if match else (0, 0)
            if not 1 <= low <= high:
                problem = f"{self.k!r} is not like 5, or 2-10, or 4,8,16, with numbers from 1 up."
                raise typer.BadParameter(problem, param_hint="-k")
            ks.update(range(low, min(high, low + _MOST_KS) + 1))
        if len(ks) > _MOST_KS:
            problem = f"it can have at most {_MOST_KS} values. List a few, as in 16,32,64."
            raise typer.BadParameter(problem, param_hint="-k")
        return sorted(ks)

    def check(self) -> None:
        _ = self.ks
        checks.choice("--metric", self.metric, METRICS)
        if self.quick and self.starts != Cluster.starts:
            raise ValueError("--quick has one start. Leave out --starts, or --quick.")
        outputs = {
            "--out": (self.out, checks.TABLES),
            "--centers": (self.centers, checks.TABLES),
            "--memberships": (self.memberships, checks.TABLES),
            "--model": (self.model, checks.MODELS),
            "--plot": (self.plot, checks.PICTURES),
        }
        checks.outputs(outputs, [self.data])
        checks.tables(self.reading, self.data)
