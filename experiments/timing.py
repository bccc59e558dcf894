"""Clocks that wait for the device, and processes in which nothing is compiled yet."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import jax


class Timed(NamedTuple):
    result: Any
    compiling: float  # What the first call took beyond a later one.
    seconds: float  # A later call's median.
    least: float


def once(function: Callable, *arguments: Any, **settings: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    result = jax.block_until_ready(function(*arguments, **settings))
    return result, time.perf_counter() - began


def warm(call: Callable[[], Any], repeats: int = 3, seconds: float = 0) -> Timed:
    """Calls once, and then `repeats` times and for at least `seconds`."""
    (result, first), times = once(call), []
    while len(times) < repeats or sum(times) < seconds:
        times.append(once(call)[1])
    return Timed(result, first - statistics.median(times), statistics.median(times), min(times))


def peak_memory(unit: float) -> float | None:
    """Returns the device's peak so far in units of this many bytes, or None if it is not known."""
    memory = jax.devices()[0].memory_stats() or {}
    if "peak_bytes_in_use" not in memory:
        return None
    return memory["peak_bytes_in_use"] / unit


def apart(function: Callable, *arguments: Any, **environment: object) -> Any:
    """Calls a function in a new process, with these environment variables."""
    variables = {name: str(value) for name, value in environment.items()}
    variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # This one may hold most of a GPU.
    with (
        mock.patch.dict(os.environ, variables),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function, *arguments).result()
