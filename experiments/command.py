"""The command's costs: reading large tables, and starting with and without its cache."""

import argparse
import functools
import os
import pathlib
import subprocess
import sys
import tempfile

import numpy as np

from experiments import harness, timing
from experiments.clustering import trials

LINES = [
    "--version",
    "fit concrete.csv --target last --out model.npz",
    "predict model.npz concrete.csv --out p.csv",
    "cv concrete.csv --target last",
    "cluster points.npy -k 25",
]
READ = """
import resource, sys, time
from jbrnn.cli import tables
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
before, began = peak(), time.perf_counter()
table = tables.read(sys.argv[1], tables.Dialect())
print(*table.values.shape, time.perf_counter() - began, peak() - before)
"""


def lines(kind: str) -> list[str]:
    """A header, and some MB of rows to repeat."""
    generator = np.random.default_rng(0)
    if kind == "genotypes":
        rows = generator.integers(0, 3, (50, 50_000)).astype(str).tolist()
    else:
        rows = [[f"{a:.6f}" for a in row] for row in generator.normal(size=(20_000, 20))]
    if kind == "with text and decimal commas":
        rows = [
            [f"site {i % 7}", *(a.replace(".", ",") for a in row)] for i, row in enumerate(rows)
        ]
    header, sep = [f"x{j}" for j in range(len(rows[0]))], ";" if "commas" in kind else ","
    return [sep.join(row) + "\n" for row in [header, *rows]]


def reading(run: harness.Run, folder: pathlib.Path) -> None:
    for kind in run.some(["numbers", "with text and decimal commas", "genotypes"]):
        header, *rows = lines(kind)
        for size in run.size(run.flags.sizes, [1]):
            with open(path := folder / "table.csv", "w") as file:
                file.write(header)
                while file.tell() < size * 1e6:
                    file.writelines(rows)
            found = subprocess.check_output([sys.executable, "-c", READ, path])
            n, p, seconds, memory = map(float, found.split())
            row = {
                "Table": kind,
                "MB": path.stat().st_size / 1e6,
                "Rows": int(n),
                "Columns": int(p),
            }
            run.record("Reading", row | {"Seconds": seconds, "Peak memory added, GB": memory})


def starting(run: harness.Run, folder: pathlib.Path) -> None:
    x, y, *_ = run.table("concrete")
    np.savetxt(folder / "concrete.csv", np.column_stack([x, y]), delimiter=",")
    np.save(folder / "points.npy", trials.Problem.of(run, "pcb3038:25", "float64").x)
    start = functools.partial(
        subprocess.run,
        cwd=folder,
        env=os.environ | {"XDG_CACHE_HOME": str(folder)},
        check=True,
        capture_output=True,
    )
    for line in run.some(LINES):
        command = [sys.executable, "-m", "jbrnn.cli", *line.split()]
        _, compiling, seconds, least = timing.warm(
            functools.partial(start, command), run.size(2, 1)
        )
        row = {"Command": line, "First run, s": compiling + seconds, "Later runs, s": least}
        run.record("Starting", row)


def flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sizes", nargs="*", type=int, default=[50, 500], help="in MB")


def measure(run: harness.Run) -> None:
    with tempfile.TemporaryDirectory() as folder:
        starting(run, pathlib.Path(folder))
        reading(run, pathlib.Path(folder))


if __name__ == "__main__":
    harness.main("command")
