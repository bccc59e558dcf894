"""The problems, their best known values, and how a method is timed and scored on one."""

import functools
import importlib.util
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np
from scipy.cluster.vq import vq

from experiments import data, harness, timing
from jbrnn import xcm
from jbrnn.runtime.precision import full_precision

_KS = (5, 10, 15, 20, 25, 30)

# The lowest sums of squares known to us: published, or found by HG-means or by smoothing.
BEST = {
    "pcb3038": dict(
        zip(
            (*_KS, 100),
            (1.198193e9, 5.602512e8, 3.560408e8, 2.6681e8, 2.144630e8, 1.755386e8, 4.769533e7),
            strict=True,
        )
    ),
    "d15112": dict(
        zip(
            _KS,
            (1.327066e11, 6.449006e10, 4.313626e10, 3.217716e10, 2.530007e10, 2.092565e10),
            strict=True,
        )
    ),
    "pla85900": dict(
        zip(
            _KS,
            (1.339687e15, 6.829415e14, 4.602938e14, 3.498109e14, 2.822155e14, 2.355799e14),
            strict=True,
        )
    ),
    "pendigit": {10: 4.930151e7, 25: 2.998673e7},
    "letter": {10: 8.575031e5, 25: 6.195634e5},
}
ALL = [f"{name}:{k}" for name, values in BEST.items() for k in values]
HARDEST = ["pcb3038:30", "pcb3038:100", "d15112:30", "pla85900:30", "pendigit:25", "letter:25"]

Method = Callable[[int], np.ndarray]  # From a seed to centres.


class Problem(NamedTuple):
    x: np.ndarray
    k: int
    best: float

    @classmethod
    def named(cls, case: str, dtype: str = "float32") -> "Problem":
        """From a name such as "pcb3038:30". float32 holds every coordinate exactly."""
        name, k = case.split(":")
        return cls(data.points(name).astype(dtype), int(k), BEST[name][int(k)])

    @classmethod
    def of(cls, run: harness.Run, case: str, dtype: str = "float32") -> "Problem":
        """A quick run gets clouds so tight that they are the best clusters."""
        if not run.quick:
            return cls.named(case, dtype)
        x, labels = data.clouds(200, 2, 3, spread=0.01)
        best = inertia([x[labels == label].mean(axis=0) for label in range(3)], x)
        return cls(x.astype(dtype), 3, best)

    def gap(self, centers: np.ndarray) -> float:
        """The inertia's excess over the best known, in percent. Recomputed in float64."""
        return 100 * (inertia(centers, self.x) / self.best - 1)


class Runs(NamedTuple):
    gaps: list[float]
    seconds: list[float]

    def medians(self) -> tuple[float, float]:
        return float(np.median(self.gaps)), float(np.median(self.seconds))


def inertia(centers: np.ndarray, x: np.ndarray) -> float:
    return float(np.sum(vq(x.astype(float), np.asarray(centers, float))[1] ** 2))


def run(problem: Problem, method: Method, seeds: Iterable[int]) -> Runs:
    results = [timing.once(method, seed) for seed in seeds]
    return Runs([problem.gap(centers) for centers, _ in results], [s for _, s in results])


def fit(problem: Problem, options: xcm.Options, seed: int) -> xcm.Clusters:
    """From a host array, as the peers start, so the checks and the transfer are timed too."""
    return xcm.fit(jax.random.key(seed), problem.x, problem.k, options=options)


def ours(problem: Problem, options: xcm.Options) -> Method:
    """Compiled already."""
    jax.block_until_ready(fit(problem, options, 0))
    return lambda seed: np.asarray(fit(problem, options, seed).centers)


def peer(problem: Problem, name: str, starts: int) -> Method:
    """scikit-learn's KMeans or bkmeans, with one thread or with all, whichever is faster here."""
    from bkmeans import BKMeans
    from sklearn.cluster import KMeans
    from threadpoolctl import ThreadpoolController

    estimator, pools = {"scikit-learn": KMeans, "bkmeans": BKMeans}[name], ThreadpoolController()

    def centers(threads: int | None, starts: int, seed: int) -> np.ndarray:
        with pools.limit(limits=threads, user_api="openmp"):
            model = estimator(n_clusters=problem.k, n_init=starts, random_state=seed)
            return model.fit(problem.x).cluster_centers_

    threads = min((1, None) * 2, key=lambda threads: timing.once(centers, threads, 1, 0)[1])
    return functools.partial(centers, threads, starts)


def has_ott() -> bool:
    return importlib.util.find_spec("ott") is not None


def ott(problem: Problem, starts: int) -> Method:
    """OTT's k-means, which runs its k-means++ starts together on JAX's device. Compiled already.

    The rows are centred for it, and its products are exact, or it would lose to rounding.
    """
    from ott.tools.k_means import k_means

    @jax.jit
    @full_precision
    def centers(key: jax.Array, x: jax.Array) -> jax.Array:
        middle = x.mean(axis=0)
        return middle + k_means(x - middle, problem.k, n_init=starts, rng=key).centroids

    def method(seed: int) -> np.ndarray:
        return np.asarray(centers(jax.random.key(seed), problem.x))

    method(0)
    return method
