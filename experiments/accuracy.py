"""Held-out accuracy with default settings, beside ridge regression and R's brnn where installed.

The "occam=0" column leaves out the term that holds the output weights' scale.
"""

import argparse
import collections
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jbrnn
from experiments import harness, peers
from experiments.scores import correlation, coverage, rmse


class Case(NamedTuple):
    tables: list[str]
    score: Callable[[np.ndarray, np.ndarray], float]  # Averaged over all splits of all tables.
    neurons: int | None = None


CASES = {
    "wheat": Case(["wheat", "wheat-1", "wheat-2", "wheat-3"], correlation),
    "jersey": Case(["jersey"], rmse),
    "mice": Case(["mice"], correlation),
    "year-2": Case(["year"], rmse, neurons=2),
    "year-8": Case(["year"], rmse, neurons=8),
    "yacht": Case(["yacht"], rmse),
    "energy": Case(["energy"], rmse),
    "concrete": Case(["concrete"], rmse),
}


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "cases", [*CASES, "twoinput"])
    limit = "run R on networks of up to this many weights"
    parser.add_argument("--r-limit", type=int, default=1000, help=limit)


def compare(run: harness.Run, name: str) -> None:
    case, predictions, truths, fits = CASES[name], collections.defaultdict(list), [], []
    parts = itertools.chain(*(run.table(table).parts() for table in run.some(case.tables)))
    for index, (x, y, new, truth) in enumerate(parts):
        fit = functools.partial(jbrnn.fit, run.key(index), x, y, neurons=case.neurons)
        p, (neurons,) = jbrnn.predictive(model := fit(), new), model.neurons
        fits.append((jbrnn.Status(int(model.status)), int(model.epochs), p.interval(0.95)))
        truths.append(truth)
        predictions["fit"].append(p.mean)
        predictions["occam=0"].append(jbrnn.predict(fit(options=jbrnn.Options(occam=0)), new))
        predictions["Ridge"].append(peers.ridge(x, y, new))
        predictions["Ridge, raw x"].append(peers.ridge(x, y, new, scaled=False))
        # As many neurons as `fit` has, or R's own default of 2 where that would take too long.
        allowed = [size for size in (neurons, 2) if size * (x.shape[1] + 2) <= run.flags.r_limit]
        if with_r := allowed and peers.has_r():
            predictions["R"].append(peers.r_brnn(x, y, new, neurons=allowed[0]).predictions[0])
    statuses, epochs, intervals = zip(*fits, strict=True)
    row = {"Case": f"{name}: {case.score.__name__}", "Neurons": neurons}
    for method, found in predictions.items():
        row[method] = np.mean(list(map(case.score, truths, map(np.asarray, found))))
    row |= {
        "R": row.get("R"),
        "R's neurons": allowed[0] if with_r else None,
        "95% intervals cover": coverage(np.concatenate(truths), *np.hstack(intervals)),
        "Median epochs": np.median(epochs),
        "Converged": f"{statuses.count(jbrnn.Status.CONVERGED)} of {len(statuses)}",
    }
    run.record("Held out", row)


def gamma_spread(run: harness.Run, neurons: int = 10) -> None:
    """R and the preset draw different random numbers, so it is their spreads that should agree."""
    (x, y, *_), seeds = run.table("twoinput"), run.seeds(300)
    fits = (jbrnn.compat.brnn(jax.random.key(seed), x, y, neurons=neurons) for seed in seeds)
    gammas = {"compat.brnn": np.array([model.gamma for model in fits])}
    if peers.has_r():
        gammas["R"] = peers.r_brnn(x, y, x[:2], neurons=neurons, seeds=len(seeds)).gamma
    for count, (name, gamma) in itertools.product((20, len(seeds)), gammas.items()):
        row = {"Method": name, "Seeds": len(gamma[:count]), "Mean": gamma[:count].mean()}
        levels = {"Lowest": 0, "5%": 5, "95%": 95, "Highest": 100}
        row |= {title: np.percentile(gamma[:count], level) for title, level in levels.items()}
        run.record("twoinput: gamma", row)


def measure(run: harness.Run) -> None:
    for name in run.some(name for name in run.flags.cases if name in CASES):
        compare(run, name)
    if "twoinput" in run.flags.cases:
        gamma_spread(run)


if __name__ == "__main__":
    harness.main("accuracy")
