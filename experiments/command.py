"""The command's costs: reading large tables, and starting with and without its cache."""

import argparse
import os
import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np

from experiments import data, report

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


def reading(folder: pathlib.Path, sizes: list[int]) -> None:
    report.header("Table", "MB", "Rows x columns", "Seconds", "Peak memory added, GB")
    for kind in ("numbers", "with text and decimal commas", "genotypes"):
        header, *rows = lines(kind)
        for size in sizes:
            with open(path := folder / "table.csv", "w") as file:
                file.write(header)
                while file.tell() < size * 1e6:
                    file.writelines(rows)
            found = subprocess.check_output([sys.executable, "-c", READ, path])
            n, p, seconds, memory = map(float, found.split())
            megabytes = round(path.stat().st_size / 1e6)
            report.row(kind, megabytes, f"{n:,.0f} x {p:,.0f}", f"{seconds:.1f}", f"{memory:.2f}")


def starting(folder: pathlib.Path) -> None:
    x, y, _ = data.uci("concrete")
    np.savetxt(folder / "concrete.csv", np.column_stack([x, y]), delimiter=",")
    np.save(folder / "points.npy", data.points("pcb3038"))
    environment = os.environ | {"XDG_CACHE_HOME": str(folder)}
    report.header("Command", "First run, s", "Later runs, s")
    for line in (
        "--version",
        "fit concrete.csv --target last --out model.npz",
        "predict model.npz concrete.csv --out p.csv",
        "cv concrete.csv --target last",
        "cluster points.npy -k 25",
    ):
        seconds, command = [], [sys.executable, "-m", "jbrnn.cli", *line.split()]
        for _ in range(3):
            began = time.perf_counter()
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
            seconds.append(time.perf_counter() - began)
        report.row(f"`{line}`", f"{seconds[0]:.1f}", f"{min(seconds[1:]):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="*", type=int, default=[50, 500], help="in MB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        starting(pathlib.Path(folder))
        print()
        reading(pathlib.Path(folder), arguments.sizes)
    print(f"\n{report.hardware()}")


if __name__ == "__main__":
    main()
