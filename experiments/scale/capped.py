"""Streams under a memory cap.

Each fit has a process of its own, on the CPU. The cap is Linux's limit on a process's data, which
leaves out the pages of a mapped file.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures.process import BrokenProcessPool

import jax

import jbrnn
from experiments import data, harness, timing
from jbrnn import distributed

X64 = False
_COMPILING = ("backend_compile_duration", "jaxpr_to_mlir_module_duration")


def fit(method: str, folder: str, cap: float, streamed: bool, seed: int) -> dict[str, float | str]:
    """The seconds of a fit, less its compilation, and its error."""
    resource.setrlimit(resource.RLIMIT_DATA, (int(cap * 1e9),) * 2)
    key, (x, y) = jax.random.key(seed), data.mapped_large(folder)

    def error() -> float:
        if method == "25 clusters":
            found = distributed.cluster(key, distributed.Stream(x) if streamed else x, 25)
            return float(found.inertia) / len(x)
        rows = [distributed.Stream(x, y)] if streamed else [x, y]
        return float(distributed.fit(key, *rows, neurons=2, options=jbrnn.Options(epochs=5)).rmse)

    compiling = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * event.endswith(_COMPILING))
    )
    try:
        began, found = time.perf_counter(), error()
    except (MemoryError, ValueError, RuntimeError) as failure:
        return {"Failure": f"{type(failure).__name__}: {str(failure)[:33]}"}
    return {"s": time.perf_counter() - began - sum(compiling), "Error": found}


def flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cap", nargs="?", type=float, default=1.6, help="in GB")


def measure(run: harness.Run) -> None:
    cap = run.size(run.flags.cap, 64)
    for size in run.size([0.4 * cap, 4 * cap], [0.0005]):
        with tempfile.TemporaryDirectory() as folder:
            data.write_large(folder, size)
            for method in run.some(["2 neurons", "25 clusters"]):
                for streamed in (True, False) if size > cap else (True,):
                    given = method, folder, cap, streamed, run.seeds(1)[0]
                    try:
                        found = timing.apart(fit, *given, JAX_PLATFORMS="cpu")
                    except BrokenProcessPool:
                        found = {"Failure": "the process died"}
                    row = {"Fit": method, "Data, GB": size, "Streamed": streamed}
                    run.record("On the CPU", row | dict.fromkeys(["s", "Error", "Failure"]) | found)


if __name__ == "__main__":
    harness.main("scale.capped")
