"""Streams under a memory cap: python -m experiments.scale.capped [the cap in GB].

Each fit has a process of its own, on the CPU. The cap is Linux's limit on a process's data, which
leaves out the pages of a mapped file.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import jax

import jbrnn
from experiments import report
from experiments.scale import tables
from jbrnn import distributed

_COMPILING = ("backend_compile_duration", "jaxpr_to_mlir_module_duration")


def fit(method: str, folder: str, cap: float, streamed: bool) -> str:
    """The seconds of a fit, less its compilation."""
    resource.setrlimit(resource.RLIMIT_DATA, (int(cap * 1e9),) * 2)
    key, (x, y) = jax.random.key(0), tables.mapped(folder)

    def run():
        if method == "25 clusters":
            found = distributed.cluster(key, distributed.Stream(x) if streamed else x, 25)
            return f"mean square {found.inertia / len(x):.2f}"
        rows = [distributed.Stream(x, y)] if streamed else [x, y]
        found = distributed.fit(key, *rows, neurons=2, options=jbrnn.Options(epochs=5))
        return f"RMSE {found.rmse:.3f}"

    compiling = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * event.endswith(_COMPILING))
    )
    try:
        began, result = time.perf_counter(), run()
    except (MemoryError, ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {str(error)[:33]}"
    return f"{time.perf_counter() - began - sum(compiling):.1f} s, {result}"


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            return "the process died"


def main(cap: float = 1.6) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    print(f"{apart(report.hardware)}, a cap of {cap} GB\n")
    report.header("Fit", "Data, GB", "Streamed", "In memory")
    for size in (0.4 * cap, 4 * cap):
        with tempfile.TemporaryDirectory() as folder:
            tables.write(folder, size)
            for method in ("2 neurons", "25 clusters"):
                shared = method, folder, cap
                unstreamed = apart(fit, *shared, False) if size > cap else None
                report.row(method, f"{size:.1f}", apart(fit, *shared, True), unstreamed)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
