"""Gap to the best known value, and warm time, beside scikit-learn and bkmeans.

Each figure is the median over the seeds. The peers run only where JAX runs on the CPU.
"""

import argparse

import jax

from experiments import report
from experiments.clustering import trials
from jbrnn import xcm


def compare(case: str, dtype: str, seeds: range, turns: int) -> None:
    problem, options = trials.Problem.named(case, dtype), xcm.Options()
    first = trials.timed(trials.fit, problem, options, 0)[1]
    methods = [trials.ours(problem, options)]
    if jax.default_backend() == "cpu":
        methods += [trials.peer(problem, "scikit-learn", 10), trials.peer(problem, "bkmeans", 1)]
    rounds = [[trials.run(problem, method, seeds) for method in methods] for _ in range(turns)]
    ours, *peers = (
        min(runs, key=lambda run: run.medians()[1]) for runs in zip(*rounds, strict=True)
    )
    gap, seconds = ours.medians()
    cells = [
        f"{gap:z.3f} ({max(ours.gaps):z.3f})",
        f"{seconds:.3f}",
        f"{first - ours.seconds[0]:.0f}",
    ]
    cells += [f"{value:z.3f}" for peer in peers for value in peer.medians()]
    cells += [f"{seconds / peer.medians()[1]:.1f}" for peer in peers[-1:]]
    report.row(*case.split(":"), *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--turns", type=int, default=1, help="each method's fastest turn counts")
    arguments = trials.parse_with_cases(parser, trials.ALL)
    jax.config.update("jax_enable_x64", arguments.dtype == "float64")
    peers = ["scikit-learn, %", "s", "bkmeans, %", "s", "Time / bkmeans's"]
    ours = ["Data", "k", "Gap, % (worst)", "s", "Compile, s"]
    report.header(*ours, *(peers if jax.default_backend() == "cpu" else []))
    for case in arguments.cases:
        compare(case, arguments.dtype, range(arguments.seeds), arguments.turns)
    print(f"\n{report.hardware()}, {arguments.dtype}")


if __name__ == "__main__":
    main()
