"""Draws gap against time, and the clusters themselves.

The measurements are kept in the output folder, one file for each kind of device, and the plot
shows all that it finds there. So run it on both devices, with one folder, to compare them.
"""

import argparse
import json
import pathlib

import jax
import numpy as np
from matplotlib.figure import Figure

from experiments import report
from experiments.clustering import trials
from jbrnn import xcm

FLOOR = 1e-3  # Smaller gaps are drawn here.


def measure(case: str, seeds: range) -> dict[str, list[tuple[float, float]]]:
    """Each method's median gap and time at rising effort."""
    problem, where = trials.Problem.named(case), jax.default_backend().upper()
    efforts = [*(xcm.Options(rounds=rounds) for rounds in (0, 2, 6, 15)), xcm.Options()]
    methods = {f"jbrnn, {where}": [trials.ours(problem, options) for options in efforts]}
    if where == "CPU":
        for name, efforts in (("scikit-learn", (1, 4, 16)), ("bkmeans", (1, 3))):
            methods[name] = [trials.peer(problem, name, starts) for starts in efforts]
    return {
        name: [trials.run(problem, method, seeds).medians() for method in curve]
        for name, curve in methods.items()
    }


def gap_against_time(folder: pathlib.Path) -> None:
    results = [json.loads(path.read_text()) for path in sorted(folder.glob("gaps-*.json"))]
    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, case in zip(figure.subplots(2, 3, sharey=True).flat, trials.HARDEST, strict=True):
        for result in results:
            for name, curve in result["curves"][case].items():
                gaps, seconds = np.transpose(curve)
                style = "o-" if name.startswith("jbrnn") else "s--"
                axes.loglog(seconds, np.maximum(gaps, FLOOR), style, markersize=4, label=name)
        axes.set(title=case.replace(":", ", k = "), xlim=(0.004, 12))
        axes.grid(alpha=0.3)
    figure.supxlabel("Warm time, s")
    figure.supylabel(f"Gap to the best known value, % (cut off at {FLOOR})")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(folder / "gap-against-time.png", dpi=90)


def clusters(folder: pathlib.Path) -> None:
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    cases = ["pcb3038:30", "d15112:30", "pla85900:30"]
    for axes, case in zip(figure.subplots(1, 3, width_ratios=(3, 3.1, 4.6)), cases, strict=True):
        problem = trials.Problem.named(case)
        found = trials.fit(problem, xcm.Options(), 0)
        size, colors = 12_000 / len(problem.x) + 0.3, _colors(np.asarray(found.centers))
        axes.scatter(*problem.x.T, s=size, c=colors[found.labels], cmap="tab10", vmax=9, lw=0)
        axes.scatter(*found.centers.T, s=25, c="black", marker="+")
        axes.set(title=case.replace(":", ", k = "), aspect="equal", xticks=[], yticks=[])
    figure.savefig(folder / "clusters.png", dpi=90)


def _colors(centers: np.ndarray) -> np.ndarray:
    """One of ten colours for each cluster: the one whose nearest use so far is farthest away."""
    colors = np.full(len(centers), -1)
    for index, center in enumerate(centers):
        distances = np.linalg.norm(centers - center, axis=1)
        colors[index] = np.argmax([distances[colors == c].min(initial=np.inf) for c in range(10)])
    return colors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("results"))
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    curves = {case: measure(case, range(arguments.seeds)) for case in trials.HARDEST}
    result = json.dumps({"hardware": report.hardware(), "curves": curves})
    (arguments.out / f"gaps-{jax.default_backend()}.json").write_text(result)
    gap_against_time(arguments.out)
    clusters(arguments.out)


if __name__ == "__main__":
    main()
