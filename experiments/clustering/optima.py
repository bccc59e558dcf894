"""Gap to the best known value, and warm time, beside scikit-learn and bkmeans.

Each figure is the median over the seeds. The peers run only where JAX runs on the CPU.
"""

import argparse

import jax

from experiments import harness, timing
from experiments.clustering import trials
from jbrnn import xcm


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "cases", trials.ALL)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--seeds", type=harness.within(1, 1000), default=5)
    turns = "each method's fastest turn counts"
    parser.add_argument("--turns", type=harness.within(1, 100), default=1, help=turns)


def measure(run: harness.Run) -> None:
    seeds, options = run.seeds(run.flags.seeds), xcm.Options()
    for case in run.some(run.flags.cases):
        problem = trials.Problem.of(run, case, run.flags.dtype)
        first = timing.once(trials.fit, problem, options, seeds[0])[1]
        methods = {"jbrnn": trials.ours(problem, options)}
        if jax.default_backend() == "cpu":
            starts = {"scikit-learn": 10, "bkmeans": 1}
            methods |= {name: trials.peer(problem, name, count) for name, count in starts.items()}
        turns = [
            [trials.run(problem, method, seeds) for method in methods.values()]
            for _ in range(run.flags.turns)
        ]
        best = [min(runs, key=lambda a: a.medians()[1]) for runs in zip(*turns, strict=True)]
        row = {
            "Case": case,
            "Compile, s": first - best[0].seconds[0],
            "Worst, %": max(best[0].gaps),
        }
        for name, runs in zip(methods, best, strict=True):
            row[f"{name}, %"], row[f"{name}, s"] = runs.medians()
        run.record(f"Gap and time, {run.flags.dtype}", row)


if __name__ == "__main__":
    harness.main("clustering.optima")
