"""What each part of the search contributes: mean gap in percent, at equal time and from one start.

Every variant gets the time that the default takes. One with relocation spends it on rounds, and
one without on fresh keys, of which the best counts. Each cell shows the time really taken.
"""

import argparse
import dataclasses
import itertools

import numpy as np

from experiments import report
from experiments.clustering import trials
from experiments.clustering.trials import Method, Problem
from jbrnn.xcm import Options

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


def column(case: str, seeds: int) -> list[str]:
    problem = Problem.named(case)
    default = trials.run(problem, trials.ours(problem, Options()), range(seeds))
    budget = default.medians()[1]
    runs = [default] + [
        trials.run(problem, within(budget, problem, options), range(seeds))
        for options in AT_EQUAL_TIME.values()
    ]
    singles = [trials.peer(problem, "scikit-learn", 1)]
    singles += [trials.ours(problem, options) for options in FROM_ONE_START.values()]
    runs += [trials.run(problem, method, range(2 * seeds)) for method in singles]
    return [f"{np.mean(gaps):z.3f} ({np.median(seconds):.2g} s)" for gaps, seconds in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, help="twice as many for single starts")
    arguments = trials.parse_with_cases(parser, CASES)
    rows = zip(*(column(case, arguments.seeds) for case in arguments.cases), strict=True)
    tables = {
        "At equal time": ["Default", *AT_EQUAL_TIME],
        "From one start": ["scikit-learn", *FROM_ONE_START],
    }
    for title, names in tables.items():
        report.header(title, *(case.replace(":", ", k = ") for case in arguments.cases))
        for name, cells in zip(names, itertools.islice(rows, len(names)), strict=True):
            report.row(name, *cells)
        print()
    print(report.hardware())


if __name__ == "__main__":
    main()
