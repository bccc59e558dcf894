"""Gap against time beside k-means on the same device, and pictures of the clusters.

The plot shows all runs in the output folder, so run it on both devices to compare them. On a GPU
the peer is OTT's k-means, where ott-jax is installed.
"""

import argparse
import pathlib

import jax
import numpy as np

from experiments import harness, plots, results
from experiments.clustering import trials
from jbrnn import xcm
from jbrnn.plot.points import colours_apart

X64 = False
FLOOR = 1e-3  # Smaller gaps are drawn here.
DRAWN = ["pcb3038:30", "d15112:30", "pla85900:30"]


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "cases", trials.ALL, trials.HARDEST)
    parser.add_argument("--seeds", type=harness.within(1, 1000), default=5)


def measure(run: harness.Run) -> None:
    on_cpu = jax.default_backend() == "cpu"
    for case in run.some(run.flags.cases):
        problem = trials.Problem.of(run, case)
        methods = {
            ("jbrnn", rounds): trials.ours(problem, xcm.Options(rounds=rounds))
            for rounds in (0, 2, 6, 15, xcm.Options().rounds)
        }
        if on_cpu:
            for name, efforts in ("scikit-learn", (1, 4, 16)), ("bkmeans", (1, 3)):
                methods |= {(name, n): trials.peer(problem, name, n) for n in run.some(efforts)}
        elif trials.has_ott():
            methods |= {("OTT", n): trials.ott(problem, n) for n in run.some((1, 10, 100))}
        for (name, effort), method in methods.items():
            gap, seconds = trials.run(problem, method, run.seeds(run.flags.seeds)).medians()
            row = {"Case": case, "Method": name, "Rounds or starts": effort}
            run.record("Curves", row | {"Gap, %": gap, "Warm time, s": seconds})
        if on_cpu and case in DRAWN:
            found = trials.fit(problem, xcm.Options(), run.seeds(1)[0])
            picture = {"x": problem.x, "centers": found.centers, "labels": found.labels}
            run.record("Clusters", {"Case": case} | picture)


def draw(tables: results.Tables, folder: pathlib.Path) -> None:
    rows = [row | {"Gap, %": max(row["Gap, %"], FLOOR)} for row in tables["Curves"]]
    path = folder / "gap-against-time.png"
    axes = {"x": "Warm time, s", "y": "Gap, %", "along": "Rounds or starts"}
    plots.curves(path, rows, panel="Case", line="Method", **axes)
    if drawn := {row["Case"]: row for row in tables.get("Clusters", [])}:
        with plots.panels(folder / "clusters.png", len(drawn)) as grid:
            for axes, (case, row) in zip(grid, drawn.items(), strict=True):
                x, centers = np.array(row["x"]), np.array(row["centers"])
                size, colors = 12_000 / len(x) + 0.3, colours_apart(centers)[row["labels"]]
                axes.scatter(*x.T, s=size, c=colors, cmap="tab10", vmax=9, lw=0)
                axes.scatter(*centers.T, s=25, c="black", marker="+")
                axes.set(title=case.replace(":", ", k = "), aspect="equal", xticks=[], yticks=[])


if __name__ == "__main__":
    harness.main("clustering.pictures")
