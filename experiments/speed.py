"""Time per epoch, compile time and peak memory in float64, beside R's brnn where installed.

A time per epoch is a whole warm fit, with its scaling and its final posterior, divided by its
epochs. Each measurement has a fresh process. On a CPU, jbrnn and R take turns, each with one
OpenBLAS thread and with all, and each one's best time counts.
"""

import argparse
import json
import os
import pathlib
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jbrnn
from experiments import data, peers, report


class Case(NamedTuple):
    load: Callable[[], data.Table]
    neurons: int
    rows: int | None = None
    r_epochs: int = 0  # 0 where R's matrices are too large to try.
    cpu_epochs: int = 1000


CASES = {
    "twoinput": Case(data.twoinput, 10, r_epochs=1000),
    "year-1000": Case(data.year, 4, rows=1000, r_epochs=50),
    "year-5000": Case(data.year, 8, rows=5000, r_epochs=20),
    "jersey": Case(data.jersey, 2, r_epochs=50),
    "wheat": Case(data.wheat, 2, r_epochs=10),
    "mice": Case(data.mice, 4, cpu_epochs=20),
    "made-up": Case(lambda: data.made_up(463_715, 90), 8, cpu_epochs=4),
}


def measure(case: Case, folder: pathlib.Path) -> dict[str, float | str]:
    """Runs in a process of its own, so that nothing is compiled or allocated yet."""
    jax.config.update("jax_enable_x64", True)
    host = np.load(folder / "x.npy"), np.load(folder / "y.npy")
    key, (x, y) = jax.random.key(0), jax.device_put(host)
    on_cpu = jax.default_backend() == "cpu"
    options = jbrnn.Options(epochs=case.cpu_epochs) if on_cpu else jbrnn.Options()
    result = _time(lambda: jbrnn.fit(key, x, y, neurons=case.neurons, options=options))
    result |= {"memory": _peak_bytes() / 1e9, "hardware": report.hardware()}
    if case.r_epochs and on_cpu:
        settings = {"neurons": case.neurons, "epochs": case.r_epochs}
        result["preset"] = _time(lambda: jbrnn.compat.brnn(key, x, y, **settings))["epoch"]
    return result


def _time(fit: Callable[[], jbrnn.Model]) -> dict[str, float]:
    """Times a first call, then repeats it for about two seconds."""
    seconds = []
    while len(seconds) < 2 or sum(seconds[1:]) < 2:
        began = time.perf_counter()
        epochs = int(jax.block_until_ready(fit()).epochs)
        seconds.append(time.perf_counter() - began)
    warm, first = min(seconds[1:]), seconds[0] - np.median(seconds[1:])
    return {"epoch": 1e3 * warm / epochs, "fit": warm, "epochs": epochs, "compile": first}


def _peak_bytes() -> int:
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    if sys.platform == "linux":  # There, getrusage would count the parent's peak too.
        return 1024 * int(
            pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
        )
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _in_fresh_process(name: str, folder: str, threads: int) -> dict:
    command = [sys.executable, "-m", "experiments.speed", name, "--measure", folder]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": str(threads)}
    return json.loads(subprocess.check_output(command, env=environment))


def compare(name: str, rounds: int) -> str:
    """Prints one case's row, and returns the hardware."""
    case = CASES[name]
    x, y = (values[: case.rows] for values in case.load()[:2])
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        np.save(pathlib.Path(folder, "x.npy"), x)
        np.save(pathlib.Path(folder, "y.npy"), y)
        for threads in [1, os.cpu_count()] * rounds:
            ours.append(_in_fresh_process(name, folder, threads) | {"threads": threads})
            if "preset" not in ours[-1]:  # On a GPU, or beyond R, there is no race to repeat.
                break
            if peers.has_r():
                settings = {"neurons": case.neurons, "epochs": case.r_epochs, "threads": threads}
                fits = peers.r_brnn(x, y, x[:2], seeds=2, **settings)
                theirs.append(min(1e3 * fits.seconds / fits.epochs))
    best, r = min(ours, key=lambda run: run["epoch"]), min(theirs, default=None)
    threaded = min((run["epoch"] for run in ours if run["threads"] > 1), default=None)
    preset = min((run["preset"] for run in ours if "preset" in run), default=None)
    report.row(
        f"{name}: {len(x):,} x {x.shape[1]:,}, {case.neurons}",
        *(ms and report.figures(ms) for ms in (best["epoch"], threaded, preset, r)),
        r and f"{r / best['epoch']:.1f}",
        f"{best['fit']:.3g} ({best['epochs']})",
        f"{np.median([run['compile'] for run in ours]):.1f}",
        f"{max(run['memory'] for run in ours):.2f}",
    )
    return best["hardware"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=2, help="turns at each thread setting")
    parser.add_argument("--measure", type=pathlib.Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    if arguments.measure:
        print(json.dumps(measure(CASES[arguments.cases[0]], arguments.measure)))
        return
    report.header(
        "Rows x inputs, neurons",
        *("`fit`, ms", "All threads, ms", "`compat.brnn`, ms", "R, ms", "R / `fit`"),
        *("Whole fit, s (epochs)", "Compile, s", "Peak, GB"),
    )
    hardware = [compare(name, arguments.rounds) for name in arguments.cases]
    print(f"\n{hardware[0]}")


if __name__ == "__main__":
    main()
