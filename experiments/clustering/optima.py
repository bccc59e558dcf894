"""Gap to the best known value, and warm time, beside scikit-learn and bkmeans.

Each figure is the median over the seeds. The peers run only where JAX runs on the CPU.
"""

import argparse

import jax

from experiments import report
from experiments.clustering import trials
from jbrnn import xcm


def compare(case: str, dtype: str, seeds: range) -> None:
    problem, options = trials.Problem.named(case, dtype), xcm.Options()
    first = trials.timed(trials.fit, problem, options, 0)[1]
    runs = trials.run(problem, trials.ours(problem, options), seeds)
    gap, seconds = runs.medians()
    cells = [
        f"{gap:.3f} ({max(runs.gaps):.3f})",
        f"{seconds:.3f}",
        f"{first - runs.seconds[0]:.0f}",
    ]
    if jax.default_backend() == "cpu":
        for name, starts in (("scikit-learn", 10), ("bkmeans", 1)):
            their_gap, theirs = trials.run(
                problem, trials.peer(problem, name, starts), seeds
            ).medians()
            cells += [f"{their_gap:.3f}", f"{theirs:.3f}"]
        cells.append(f"{seconds / theirs:.1f}")
    report.row(*case.split(":"), *(cell.replace("-0.000", "0.000") for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=trials.ALL, help="such as pcb3038:30")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(trials.ALL):
        parser.error(f"unknown cases: {', '.join(unknown)}. Choose from {', '.join(trials.ALL)}.")
    jax.config.update("jax_enable_x64", arguments.dtype == "float64")
    peers = ["scikit-learn, %", "s", "bkmeans, %", "s", "Time / bkmeans's"]
    ours = ["Data", "k", "Gap, % (worst)", "s", "Compile, s"]
    report.header(*ours, *(peers if jax.default_backend() == "cpu" else []))
    for case in arguments.cases:
        compare(case, arguments.dtype, range(arguments.seeds))
    print(f"\n{report.hardware()}, {arguments.dtype}")


if __name__ == "__main__":
    main()
