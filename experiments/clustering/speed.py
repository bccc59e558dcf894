"""Plain XCM's time and objective, one value and gradient, and a fit of very many rows.

Run it on a CPU and on a GPU to compare them: the starts are the same on both.
"""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from experiments import data, report
from experiments.clustering import trials
from jbrnn import Status, xcm
from jbrnn.core.linalg import full_precision
from jbrnn.xcm import smooth
from jbrnn.xcm.points import Points
from jbrnn.xcm.roots import Smoothing


def warm(function: Callable, *arguments: object, repeats: int = 3) -> tuple[object, float]:
    runs = [trials.timed(function, *arguments) for _ in range(1 + repeats)]
    return runs[0][0], min(seconds for _, seconds in runs[1:])


def plain() -> None:
    report.header("Data", "k", "s", "Evaluations", "Last objective")
    for name in ("pcb3038", "d15112", "pla85900"):
        x = jax.device_put(data.points(name).astype(np.float32))
        for k in (5, 15, 30):
            start = x[np.random.default_rng(0).choice(len(x), k, replace=False)]
            settings = {"centers": start, "options": xcm.Options.plain()}
            key = jax.random.key(0)
            found, seconds = warm(jax.tree_util.Partial(xcm.fit, **settings), key, x, k)
            history = found.history
            objective = f"{history.objective[-1]:.6g}"
            report.row(name, k, f"{seconds:.3g}", history.evaluations.sum(), objective)


def gradient() -> None:
    """Each is timed inside a compiled loop of descent steps, which hides Python's dispatch."""
    x = data.points("pla85900")
    x = jnp.float32((x - x.mean(axis=0)) / np.sqrt(x.var(axis=0).sum()))
    steps = 5 if jax.default_backend() == "cpu" else 200

    def public(centers: jax.Array, x: jax.Array, tau: jax.Array) -> jax.Array:
        return xcm.objective(centers, x, tau=tau)

    def by_xla(centers: jax.Array, x: jax.Array, tau: jax.Array) -> tuple[jax.Array, jax.Array]:
        points, lengths = Points(x, jnp.ones(len(x))), Smoothing(4 * tau, tau, tau / 100)
        return smooth.by_formula(centers, points, lengths)

    def descent(both: Callable) -> Callable:
        def run(centers: jax.Array, *rest: jax.Array) -> tuple[jax.Array, jax.Array]:
            def step(centers: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
                value, slope = both(centers, *rest)
                return centers - 1e-6 * slope, value

            return lax.scan(step, centers, length=steps, unroll=5)

        return jax.jit(full_precision(run))

    report.header("One value and gradient: pla85900, k = 30, float32", "Microseconds")
    start, tau = x[np.random.default_rng(0).choice(len(x), 30)], jnp.float32(0.02)
    ways = {"`value_and_grad(xcm.objective)`": jax.value_and_grad(public), "Plain JAX": by_xla}
    for name, both in ways.items():
        report.row(name, f"{1e6 * warm(descent(both), start, x, tau)[1] / steps:,.1f}")


def large() -> None:
    """300 overlapping normal clouds in 16 dimensions, and k = 100."""
    on_cpu = jax.default_backend() == "cpu"
    n, generator = 500_000 if on_cpu else 10_000_000, np.random.default_rng(0)
    middles = generator.standard_normal((300, 16), np.float32)
    host = middles[generator.integers(300, size=n)] + generator.standard_normal((n, 16), np.float32)
    x, key = jax.device_put(host), jax.random.key(0)
    report.header(f"{n:,} x 16, k = 100", "s", "Inertia per row", "Status", "Working memory, GB")
    ways = {"Default": xcm.Options(), "One start": xcm.Options(starts=1, relocation=False)}
    for name, options in (ways if on_cpu else ways | {"Plain XCM": xcm.Options.plain()}).items():
        fit = jax.jit(lambda key, x, options: xcm.fit(key, x, 100, options=options))
        compiled = fit.lower(key, x, options).compile()
        found, seconds = trials.timed(compiled, key, x, options)
        memory = f"{compiled.memory_analysis().temp_size_in_bytes / 1e9:.2f}"
        status = Status(int(found.status)).name
        report.row(name, f"{seconds:.3g}", f"{found.inertia / n:.4f}", status, memory)
    if on_cpu:
        from sklearn.cluster import KMeans

        model, seconds = trials.timed(KMeans(100, random_state=0).fit, host)
        error = trials.inertia(model.cluster_centers_, host) / n
        report.row("scikit-learn, one start", f"{seconds:.3g}", f"{error:.4f}", None, None)


def main() -> None:
    parts = {part.__name__: part for part in (plain, gradient, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    for name in arguments.parts:
        parts[name]()
        print()
    print(report.hardware())


if __name__ == "__main__":
    main()
