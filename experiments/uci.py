"""The five UCI regression sets on their 20 standard splits, beside scikit-learn.

Every set gets the same candidates, and `select` chooses among them on each split's training rows.
"""

import argparse
import collections
import time

import numpy as np
import scipy.stats

import jbrnn
from experiments import data, harness, learners, scores

PEERS = {
    "process": learners.process,
    "perceptron": learners.perceptron,
    "boosting": learners.boosting,
}
CANDIDATES = {
    "wide": {"neurons": 24, "activation": "gelu"},
    "deep": {"neurons": (16, 16), "options": jbrnn.Options(patience=60)},
    "loose": {"neurons": (12, 12), "options": jbrnn.Options(patience=60, occam=0)},
}


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "--sets", data.UCI)
    harness.choose(parser, "--methods", ["select", "fit", *PEERS])
    parser.add_argument("--splits", type=harness.within(2, 20), default=20)


def score(run: harness.Run, name: str, method: str) -> None:
    errors, densities, covered, seconds = [], [], [], []
    chosen = collections.Counter()
    for index, (x, y, new, truth) in enumerate(list(run.table(name).parts())[: run.flags.splits]):
        key, began = run.key(index), time.perf_counter()
        if method in PEERS:
            mean, std = PEERS[method](x, y, new)
            if std is not None:
                normal = scipy.stats.norm(mean, std)
                densities.append(normal.logpdf(truth).mean())
                covered.append(scores.coverage(truth, *normal.interval(0.95)))
        else:
            if method == "fit":
                model = jbrnn.fit(key, x, y)
            else:
                members = run.size(8 if len(y) < 2000 else 4, 1)
                candidates = run.size(CANDIDATES.values(), [4])
                model, left_out = jbrnn.select(
                    key, x, y, candidates=candidates, by="loo", members=members
                )
                chosen[list(CANDIDATES)[np.nanargmin(left_out)]] += 1
            p = jbrnn.predictive(model, new)
            mean, density, low, high = np.array([p.mean, p.log_prob(truth), *p.interval(0.95)])
            densities.append(density.mean())
            covered.append(scores.coverage(truth, low, high))
        errors.append(scores.rmse(truth, mean))
        seconds.append(time.perf_counter() - began)
    row = {
        "Set": name,
        "Method": method,
        "RMSE": np.mean(errors),
        "Its standard error": scipy.stats.sem(errors),
        "Log-likelihood": np.mean(densities) if densities else None,
        "95% intervals cover": np.mean(covered) if covered else None,
        "Seconds a split": np.median(seconds),
        "Chosen": ", ".join(f"{choice} {count}" for choice, count in chosen.most_common()),
    }
    run.record("UCI", row | {"By split": errors})


def measure(run: harness.Run) -> None:
    for name in run.some(run.flags.sets):
        for method in run.some(run.flags.methods, 3):
            score(run, name, method)


if __name__ == "__main__":
    harness.main("uci")
