"""Results as Markdown tables, under the hardware that they were measured on."""

import os
import pathlib
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax


def hardware() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return f"{device.device_kind}, JAX {jax.__version__}"
    info = pathlib.Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return f"{os.cpu_count()} cores of {next(names, platform.machine())}, JAX {jax.__version__}"


def timed(call: Callable[[], Any], repeats: int) -> tuple[Any, float, float]:
    """The result, the seconds that a first call takes extra, and a later call's median seconds."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    warm = statistics.median(times[1:])
    return result, times[0] - warm, warm


def figures(value: float) -> str:
    """Three significant figures, never with an exponent."""
    return f"{float(f'{value:.3g}'):,g}"


def header(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells: object) -> None:
    print("| " + " | ".join("" if cell is None else str(cell) for cell in cells) + " |", flush=True)
