"""Plain XCM's time and objective, one value and gradient, and a fit of very many rows.

Run it on a CPU and on a GPU to compare them: the starts are the same on both.
"""

import argparse
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from experiments import data, harness, timing
from experiments.clustering import trials
from jbrnn import Status, xcm
from jbrnn.runtime.precision import full_precision
from jbrnn.xcm import smooth
from jbrnn.xcm.points import Points
from jbrnn.xcm.smoothed_distance import Smoothing

X64 = False
PLAIN = [f"{name}:{k}" for name in ("pcb3038", "d15112", "pla85900") for k in (5, 15, 30)]


def plain(run: harness.Run) -> None:
    for case in run.some(run.flags.cases):
        host, k, _ = trials.Problem.of(run, case)
        start = host[np.random.default_rng(run.seeds(1)[0]).choice(len(host), k, replace=False)]
        x, start = jax.device_put((host, start))
        fit = functools.partial(
            xcm.fit, run.key(), x, k, centers=start, options=xcm.Options.plain()
        )
        found, _, _, seconds = timing.warm(fit)
        row = {"Case": case, "s": seconds, "Evaluations": found.history.evaluations.sum()}
        run.record("Plain XCM", row | {"Last objective": found.history.objective[-1]})


def gradient(run: harness.Run) -> None:
    """Each is timed inside a compiled loop of descent steps, which hides Python's dispatch."""
    x, k, _ = trials.Problem.of(run, "pla85900:30", "float64")
    x = jnp.float32((x - x.mean(axis=0)) / np.sqrt(x.var(axis=0).sum()))
    steps = 5 if jax.default_backend() == "cpu" else 200

    def public(centers: jax.Array, x: jax.Array, tau: jax.Array) -> jax.Array:
        return xcm.objective(centers, x, tau=tau)

    def by_xla(centers: jax.Array, x: jax.Array, tau: jax.Array) -> tuple[jax.Array, jax.Array]:
        points, lengths = Points(x, jnp.ones(len(x))), Smoothing(4 * tau, tau, tau / 100)
        return smooth.closed_form(centers, points, lengths)

    def descent(both: Callable) -> Callable:
        def loop(centers: jax.Array, *rest: jax.Array) -> tuple[jax.Array, jax.Array]:
            def step(centers: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
                value, slope = both(centers, *rest)
                return centers - 1e-6 * slope, value

            return lax.scan(step, centers, length=steps, unroll=run.size(5, 1))

        return jax.jit(full_precision(loop))

    start, tau = x[np.random.default_rng(0).choice(len(x), k)], jnp.float32(0.02)
    ways = {"value_and_grad(xcm.objective)": jax.value_and_grad(public), "Plain JAX": by_xla}
    for name, both in ways.items():
        seconds = timing.warm(functools.partial(descent(both), start, x, tau), 5).seconds
        run.record("One value and gradient", {"Way": name, "Microseconds": 1e6 * seconds / steps})


def large(run: harness.Run) -> None:
    """300 overlapping normal clouds in 16 dimensions, and k = 100."""
    on_cpu = jax.default_backend() == "cpu"
    n, d, k = run.size((500_000 if on_cpu else 10_000_000, 16, 100), (200, 2, 3))
    host, _ = data.clouds(n, d, 300)
    fit = functools.partial(xcm.fit, run.key(), jax.device_put(host), k)
    ways = {"Default": xcm.Options(), "One start": xcm.Options(starts=1, relocation=False)}
    ways["Split-merge"] = xcm.Options(search="split-merge")
    for name, options in run.some(ways.items()):
        found, compiling, seconds, _ = timing.warm(functools.partial(fit, options=options), 1)
        row = {"Method": name, "s": seconds, "Inertia per row": found.inertia / n}
        row |= {"Compile, s": compiling, "Status": Status(int(found.status)).name}
        run.record(f"{n:,} rows", row | {"Device's peak so far, GB": timing.peak_memory(1e9)})
    if on_cpu:
        from sklearn.cluster import KMeans

        model, seconds = timing.once(KMeans(k, random_state=run.seeds(1)[0]).fit, host)
        error = trials.inertia(model.cluster_centers_, host) / n
        row = {"Method": "scikit-learn, one start", "s": seconds, "Inertia per row": error}
        run.record(f"{n:,} rows", row)


def wide(run: harness.Run) -> None:
    """100,000 rows of 90 columns in 25 clouds, which is the slowest kind to compile."""
    n, d, k = run.size((100_000, 90, 25), (200, 2, 3))
    x = jax.device_put(data.clouds(n, d, k)[0])
    found = timing.warm(functools.partial(xcm.fit, run.key(), x, k), 1)
    run.record(f"{d} columns", {"s": found.seconds, "Compile, s": found.compiling})


def searches(run: harness.Run) -> None:
    """Both searches on many narrow rows in few clusters, where "auto" takes the genetic one."""
    tables = {"Clouds": (data.clouds(*run.size((10**6, 16), (200, 2)), 300)[0], run.size(100, 3))}
    if not run.quick:
        tables["Patches"] = data.patches(10**6, 5), 50
    for name, (host, k) in tables.items():
        x = jax.device_put(host)
        for search in run.some(("genetic", "split-merge")):
            fit = functools.partial(xcm.fit, x=x, k=k, options=xcm.Options(search=search))
            jax.block_until_ready(fit(run.key()))
            runs = [timing.once(fit, jax.random.key(seed)) for seed in run.seeds(5)]
            row = {"Table": name, "Search": search, "s": np.median([s for _, s in runs])}
            errors = [found.inertia / len(x) for found, _ in runs]
            run.record("Searches", row | {"Inertia per row": np.median(errors)})


PARTS = {part.__name__: part for part in (plain, gradient, large, wide, searches)}


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "parts", PARTS)
    harness.choose(parser, "--cases", trials.ALL, PLAIN)


def measure(run: harness.Run) -> None:
    for name in run.flags.parts:
        PARTS[name](run)


if __name__ == "__main__":
    harness.main("clustering.speed")
