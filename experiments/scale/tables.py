"""Large made-up tables, in files."""

import concurrent.futures
import pathlib

import numpy as np

INPUTS = 90
_BLOCK = 100_000


def write(folder: str, gigabytes: float) -> None:
    """x.npy of about this size, with 25 overlapping clouds in float32, and a noisy y.npy."""
    rows = max(1, round(gigabytes * 1e9 / (4 * INPUTS * _BLOCK))) * _BLOCK
    x, y = (
        np.lib.format.open_memmap(pathlib.Path(folder, name), "w+", np.float32, shape)
        for name, shape in (("x.npy", (rows, INPUTS)), ("y.npy", (rows,)))
    )
    middles = np.random.default_rng(0).normal(size=(25, INPUTS)).astype(np.float32)

    def fill(start: int) -> None:
        generator, here = np.random.default_rng(1 + start), slice(start, start + _BLOCK)
        block = 4 * generator.random((_BLOCK, INPUTS), np.float32) - 2
        x[here] = block = block + middles[generator.integers(25, size=_BLOCK)]
        y[here] = np.sin(block[:, 0]) + np.tanh(block[:, 1]) + 0.1 * generator.normal(size=_BLOCK)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, rows, _BLOCK)))


def mapped(folder: str) -> list[np.ndarray]:
    return [np.load(pathlib.Path(folder, name), mmap_mode="r") for name in ("x.npy", "y.npy")]
