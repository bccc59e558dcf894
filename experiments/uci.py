"""The five UCI regression sets on their 20 standard splits, beside scikit-learn.

Every set gets the same candidates, and `select` chooses among them on each split's training rows.
"""

import argparse
import collections
import time

import jax
import numpy as np
import scipy.stats

import jbrnn
from experiments import data, learners, report

SETS = ["yacht", "energy", "concrete", "kin8nm", "power-plant"]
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


def measure(name: str, method: str, splits: int) -> None:
    """Prints one method's row for one set."""
    table, scores, seconds, chosen = data.uci(name), [], [], collections.Counter()
    for seed, (train, test) in enumerate(table.splits()[:splits]):
        x, y, new, truth = table.x[train], table.y[train], table.x[test], table.y[test]
        key, began = jax.random.key(seed), time.perf_counter()
        if method in PEERS:
            mean, std = PEERS[method](x, y, new)
            normal = scipy.stats.norm(mean, np.nan if std is None else std)
            density, (low, high) = normal.logpdf(truth), normal.interval(0.95)
        else:
            if method == "fit":
                model = jbrnn.fit(key, x, y)
            else:
                members = 8 if len(y) < 2000 else 4
                model, errors = jbrnn.select(
                    key, x, y, candidates=CANDIDATES.values(), by="loo", members=members
                )
                chosen[list(CANDIDATES)[np.nanargmin(errors)]] += 1
            p = jbrnn.predictive(model, new)
            mean, density, low, high = np.array([p.mean, p.log_prob(truth), *p.interval(0.95)])
        seconds.append(time.perf_counter() - began)
        covered = np.mean((low <= truth) & (truth <= high))
        scores.append((np.sqrt(np.mean((truth - mean) ** 2)), np.mean(density), covered))
    means, errors = np.mean(scores, axis=0), scipy.stats.sem(scores, axis=0)
    report.row(
        name,
        method,
        f"{means[0]:#.3g} ± {errors[0]:.2g}",
        *((f"{means[1]:.2f}", f"{means[2]:.1%}") if np.isfinite(means[1]) else (None, None)),
        f"{np.median(seconds):.2g}",
        ", ".join(f"{choice} {count}" for choice, count in chosen.most_common()),
    )


def main() -> None:
    methods = ["select", "fit", *PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--methods", nargs="+", default=methods, choices=methods)
    parser.add_argument("--splits", type=int, default=20, choices=range(2, 21), metavar="2..20")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    scores = "RMSE", "Log-likelihood", "95% intervals cover"
    report.header("Set", "Method", *scores, "Seconds a split", "Chosen")
    for name in arguments.sets:
        for method in arguments.methods:
            measure(name, method, arguments.splits)
    print(f"\n{report.hardware()}")


if __name__ == "__main__":
    main()
