"""What each part of the search contributes, at equal time and from one start.

Every variant gets the time that the default takes. One with relocation spends it on rounds, and
one without on fresh keys, of which the best counts. Each row has the time really taken.
"""

import argparse
import dataclasses

import numpy as np

from experiments import harness
from experiments.clustering import trials
from experiments.clustering.trials import Method, Problem
from jbrnn.xcm import Options

X64 = False
CASES = ["pcb3038:30", "pla85900:30", "pendigit:25", "letter:25"]
LLOYD = Options.plain(stages=0, lloyd=True)
AT_EQUAL_TIME = {
    "No smoothing": Options(stages=0),
    "One start": Options(starts=1),
    "No relocation": Options(relocation=False),
    "No Lloyd's steps": Options(lloyd=False),
    "No sketch": Options(sketch=False),
    "Plain XCM, repeated": Options.plain(),
    "Lloyd's steps alone, repeated": LLOYD,
}
FROM_ONE_START = {
    "Lloyd's steps with momentum": LLOYD,
    "Plain XCM": Options.plain(),
    "Plain XCM, then Lloyd's steps": Options.plain(lloyd=True),
}


def within(budget: float, problem: Problem, options: Options) -> Method:
    """The variant, with as much effort as fits in `budget` seconds."""

    def seconds(options: Options) -> float:
        return trials.run(problem, trials.ours(problem, options), range(3)).medians()[1]

    def with_rounds(rounds: int) -> Options:
        return dataclasses.replace(options, rounds=rounds, patience=10**6)

    if options.relocation:
        least, rounds = seconds(with_rounds(0)), 2
        for _ in range(2):  # Later rounds cost less than the first, so aim twice.
            if least < budget:
                each = max(seconds(with_rounds(rounds)) - least, budget / 50) / rounds
                rounds = max(1, round((budget - least) / each))
        return trials.ours(problem, with_rounds(rounds if least < budget else 0))

    def best(seed: int) -> np.ndarray:
        fits = (trials.fit(problem, options, 1000 * seed + i) for i in range(repeats))
        return min(fits, key=lambda fit: float(fit.inertia)).centers

    repeats = max(1, round(budget / seconds(options)))
    return best


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "cases", trials.ALL, CASES)
    twice = "twice as many for single starts"
    parser.add_argument("--seeds", type=harness.within(1, 500), default=10, help=twice)


def compare(run: harness.Run, case: str) -> None:
    problem = Problem.of(run, case)

    def record(title: str, name: str, method: Method, seeds: int) -> float:
        gaps, seconds = trials.run(problem, method, run.seeds(seeds))
        row = {"Case": case, "Variant": name, "Mean gap, %": np.mean(gaps), "s": np.median(seconds)}
        run.record(title, row)
        return row["s"]

    seeds = run.flags.seeds
    budget = record("At equal time", "Default", trials.ours(problem, Options()), seeds)
    for name, options in run.size(
        AT_EQUAL_TIME, {"Default again": Options(), "Lloyd": LLOYD}
    ).items():
        record("At equal time", name, within(budget, problem, options), seeds)
    record("From one start", "scikit-learn", trials.peer(problem, "scikit-learn", 1), 2 * seeds)
    for name, options in run.some(FROM_ONE_START.items()):
        record("From one start", name, trials.ours(problem, options), 2 * seeds)


def measure(run: harness.Run) -> None:
    for case in run.some(run.flags.cases):
        compare(run, case)


if __name__ == "__main__":
    harness.main("clustering.ablation")
