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
from experiments import data, peers, report

Method = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def correlation(y: np.ndarray, predicted: np.ndarray) -> float:
    return np.corrcoef(y, predicted)[0, 1]


def rmse(y: np.ndarray, predicted: np.ndarray) -> float:
    return np.sqrt(np.mean((y - predicted) ** 2))


def in_sd(table: data.Table) -> data.Table:
    return table._replace(y=table.y / table.y.std())


class Case(NamedTuple):
    load: Callable[[], list[data.Table]]
    score: Callable[[np.ndarray, np.ndarray], float]  # Averaged over all splits of all tables.
    neurons: int | None = None


CASES = {
    "wheat": Case(lambda: [data.wheat(environment) for environment in range(4)], correlation),
    "jersey": Case(lambda: [in_sd(data.jersey())], rmse),
    "mice": Case(lambda: [data.mice()], correlation),
    "year-2": Case(lambda: [data.year()], rmse, neurons=2),
    "year-8": Case(lambda: [data.year()], rmse, neurons=8),
    "yacht": Case(lambda: [data.uci("yacht")], rmse),
    "energy": Case(lambda: [data.uci("energy")], rmse),
    "concrete": Case(lambda: [data.uci("concrete")], rmse),
}


def held_out(tables: list[data.Table], method: Method) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each split, the test rows' targets and their predictions."""
    return [
        (table.y[test], method(table.x[train], table.y[train], table.x[test]))
        for table in tables
        for train, test in table.splits()
    ]


def compare(name: str, r_limit: int) -> None:
    case, statuses, epochs, sizes = CASES[name], collections.Counter(), [], set()

    seeds = itertools.count()  # Each split has its own start, the same with and without occam.

    def default(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
        model = jbrnn.fit(jax.random.key(len(epochs)), x, y, neurons=case.neurons)
        statuses[jbrnn.Status(int(model.status)).name.lower().replace("_", " ")] += 1
        epochs.append(int(model.epochs))
        sizes.add(model.neurons[0])
        p = jbrnn.predictive(model, new)
        return np.array([p.mean, *p.interval(0.95)])

    def plain(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
        options = jbrnn.Options(occam=0)
        model = jbrnn.fit(jax.random.key(next(seeds)), x, y, neurons=case.neurons, options=options)
        return np.asarray(jbrnn.predict(model, new))

    def r_neurons() -> int:
        """As many as `fit` has, or R's own default of 2 where that would take it too long."""
        return max(sizes) if max(sizes) * (inputs + 2) <= r_limit else 2

    def r_brnn(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
        return peers.r_brnn(x, y, new, neurons=r_neurons()).predictions[0]

    def score(method: Method) -> str:
        return f"{np.mean([case.score(*split) for split in held_out(tables, method)]):.3f}"

    tables = case.load()
    inputs = tables[0].x.shape[1]
    results = held_out(tables, default)
    covered = np.concatenate([(low <= y) & (y <= high) for y, (_, low, high) in results])
    with_r = peers.has_r() and r_neurons() * (inputs + 2) <= r_limit
    report.row(
        f"{name}: {'RMSE' if case.score is rmse else 'correlation'}",
        f"{np.mean([case.score(y, p[0]) for y, p in results]):.3f} ({max(sizes)})",
        score(plain),
        score(peers.ridge),
        score(functools.partial(peers.ridge, scaled=False)),
        f"{score(r_brnn)} ({r_neurons()})" if with_r else None,
        f"{covered.mean():.1%}",
        f"{np.median(epochs):.0f}",
        ", ".join(f"{count} {status}" for status, count in statuses.items()),
    )


def gamma_spread(seeds: int = 300, neurons: int = 10) -> None:
    """R and the preset draw different random numbers, so it is their spreads that should agree."""
    x, y, _ = data.twoinput()
    fits = (jbrnn.compat.brnn(jax.random.key(i), x, y, neurons=neurons) for i in range(seeds))
    gammas = {"`compat.brnn`": np.array([model.gamma for model in fits])}
    if peers.has_r():
        gammas["R"] = peers.r_brnn(x, y, x[:2], neurons=neurons, seeds=seeds).gamma
    report.header("twoinput: gamma", "Seeds", "Lowest", "5%", "Mean", "95%", "Highest")
    for count, (name, gamma) in itertools.product((20, seeds), gammas.items()):
        figures = np.insert(np.percentile(gamma[:count], [0, 5, 95, 100]), 2, gamma[:count].mean())
        report.row(name, count, *(f"{value:.1f}" for value in figures))


def main() -> None:
    names = [*CASES, "twoinput"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=names, help=", ".join(names))
    parser.add_argument(
        "--r-limit", type=int, default=1000, help="run R on networks of up to this many weights"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(names):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    jax.config.update("jax_enable_x64", True)
    if held := [name for name in arguments.cases if name in CASES]:
        methods = "`fit` (neurons)", "`occam=0`", "Ridge", "Ridge, raw x", "R (neurons)"
        report.header("Case", *methods, "95% intervals cover", "Median epochs", "Fits")
        for name in held:
            compare(name, arguments.r_limit)
        print()
    if "twoinput" in arguments.cases:
        gamma_spread()
    print(f"\n{report.hardware()}")


if __name__ == "__main__":
    main()
