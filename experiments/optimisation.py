"""Bayesian optimisation by expected improvement, beside scikit-learn's Gaussian process.

Each method starts from the same random points, and chooses among the same kind of candidates: half
anywhere in the box, and half near the best point so far. The rows that are still to come have
weight 0, so jbrnn compiles once for each function. Regret is the best value less the minimum.
"""

import argparse
import functools
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import jbrnn
from experiments import harness

_RATES = [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8]]
_RATES += [[17, 8, 0.05, 10, 0.1, 14]]
_PLACES = [[1312, 1696, 5569, 124, 8283, 5886], [2329, 4135, 8307, 3736, 1004, 9991]]
_PLACES += [[2348, 1451, 3522, 2883, 3047, 6650], [4047, 8828, 8732, 5743, 1091, 381]]


def branin(x: np.ndarray) -> np.ndarray:
    a, b = 15 * x[:, 0] - 5, 15 * x[:, 1]
    valley = b - 5.1 / (4 * np.pi**2) * a**2 + 5 / np.pi * a - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def hartmann(x: np.ndarray) -> np.ndarray:
    distances = np.sum(np.array(_RATES) * (x[:, None] - 1e-4 * np.array(_PLACES)) ** 2, axis=2)
    return -np.exp(-distances) @ [1, 1.2, 3, 3.2]


class Function(NamedTuple):
    values: Callable[[np.ndarray], np.ndarray]  # On the unit box.
    inputs: int
    minimum: float
    first: int
    budget: int


FUNCTIONS = {
    "branin": Function(branin, 2, 0.39788736, 5, 40),
    "hartmann": Function(hartmann, 6, -3.32236801, 10, 80),
}


def by_jbrnn(x: np.ndarray, y: np.ndarray, n: int, candidates: np.ndarray, noise=None) -> tuple:
    key, weights = jax.random.key(n), np.arange(len(x)) < n
    model = jbrnn.fit(key, x, y, weights=weights, kernel="auto", noise=noise)
    f = jbrnn.predictive(model, candidates, noise=False)
    return np.asarray(f.mean), np.asarray(f.std)


def by_sklearn(x: np.ndarray, y: np.ndarray, n: int, candidates: np.ndarray) -> tuple:
    kernel = kernels.ConstantKernel() * kernels.Matern(
        np.full(x.shape[1], 0.5), (0.01, 100), nu=2.5
    )
    model = GaussianProcessRegressor(kernel, alpha=1e-8, normalize_y=True, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        return model.fit(x[:n], y[:n]).predict(candidates, return_std=True)


def at_random(x: np.ndarray, y: np.ndarray, n: int, candidates: np.ndarray) -> tuple:
    return np.zeros(len(candidates)), np.arange(len(candidates), 0.0, -1)


METHODS = {"jbrnn": by_jbrnn, "Gaussian process": by_sklearn, "random search": at_random}
METHODS["jbrnn, noise=0"] = functools.partial(by_jbrnn, noise=0)


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "functions", FUNCTIONS)
    harness.choose(parser, "--methods", METHODS)
    parser.add_argument("--seeds", type=harness.within(1, 1000), default=10)


def regret(function: Function, method: Callable, seed: int) -> float:
    generator = np.random.default_rng(seed)
    y = function.values(x := generator.uniform(size=(function.budget, function.inputs)))
    for n in range(function.first, function.budget):
        anywhere = generator.uniform(size=(1000, function.inputs))
        steps = generator.normal(size=anywhere.shape) * np.geomspace(0.002, 0.3, 1000)[:, None]
        candidates = np.r_[anywhere, np.clip(x[y[:n].argmin()] + steps, 0, 1)]
        mean, std = method(x, y, n, candidates)
        z = (y[:n].min() - mean) / np.maximum(std, 1e-12)
        x[n] = candidates[np.argmax(std * (z * stats.norm.cdf(z) + stats.norm.pdf(z)))]
        y[n] = function.values(x[n : n + 1])[0]
    return y.min() - function.minimum


def measure(run: harness.Run) -> None:
    compiled = []

    def listen(event: str, seconds: float, **_: object) -> None:
        compiled.extend([seconds] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    for name in run.some(run.flags.functions):
        function = FUNCTIONS[name]._replace(**run.size({}, {"budget": 7}))
        for method in run.some(run.flags.methods, 3):
            regret(function._replace(first=function.budget - 1), METHODS[method], 0)
            compiled.clear()
            began, seeds = time.perf_counter(), run.seeds(run.flags.seeds)
            regrets = [regret(function, METHODS[method], seed) for seed in seeds]
            each = (time.perf_counter() - began) / len(seeds) / (function.budget - function.first)
            row = {"Function": name, "Method": method, "Median regret": np.median(regrets)}
            row |= {"Worst": max(regrets), "ms a point": 1e3 * each, "regrets": regrets}
            run.record("Regret", row | {"Compilations after the first point": len(compiled)})
    jax.monitoring.unregister_event_duration_listener(listen)
