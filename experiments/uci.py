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


def measure(name: str, method: str, splits: int) -> None:
    """Prints one method's row for one set."""
    table, scores, seconds, sizes = data.uci(name), [], [], collections.Counter()
    for seed, (train, test) in enumerate(table.splits()[:splits]):
        x, y, new, truth = table.x[train], table.y[train], table.x[test], table.y[test]
        began = time.perf_counter()
        mean, std = PEERS[method](x, y, new)
        normal = scipy.stats.norm(mean, np.nan if std is None else std)
        density, (low, high) = normal.logpdf(truth), normal.interval(0.95)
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
    )
