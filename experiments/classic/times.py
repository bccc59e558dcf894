"""A whole fit's time on 100 to 1,000 year rows with 1, 2 and 4 neurons, beside R's brnn.

Each method stops by its own rule. Times are warm, and the median over the seeds. R has whichever
of one OpenBLAS thread and all is faster for it, and runs only where JAX runs on the CPU.
"""

import argparse
import functools
import os

import jax
import numpy as np

import jbrnn
from experiments import harness, peers, plots, timing

METHODS = {"fit": jbrnn.fit, "compat.brnn": jbrnn.compat.brnn}


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "--rows", ["100", "200", "400", "600", "800", "1000"])
    harness.choose(parser, "--neurons", ["1", "2", "4"])
    harness.choose(parser, "--methods", [*METHODS, "R"])
    parser.add_argument("--seeds", type=harness.within(1, 1000), default=3)


def in_r(x: np.ndarray, y: np.ndarray, neurons: int, seeds: int) -> tuple[np.ndarray, np.ndarray]:
    fit = functools.partial(peers.r_brnn, x, y, x[:2], neurons=neurons)
    threads = min(1, os.cpu_count(), key=lambda n: fit(epochs=10, seeds=2, threads=n).seconds.min())
    return fit(seeds=seeds, threads=threads)[:2]


def measure(run: harness.Run) -> None:
    seeds, table = run.seeds(run.flags.seeds), run.table("year")
    for neurons in run.size(map(int, run.flags.neurons), [4]):
        for rows in run.size(map(int, run.flags.rows), [30, 60]):
            x, y, *_ = table.first(rows)
            for method in run.some(run.flags.methods):
                if method in METHODS:
                    fit = functools.partial(METHODS[method], x=x, y=y, neurons=neurons)
                    fits = [timing.once(fit, jax.random.key(a)) for a in (seeds[0], *seeds)][1:]
                    seconds, epochs = [each for _, each in fits], [a.epochs for a, _ in fits]
                elif peers.has_r() and jax.default_backend() == "cpu":
                    seconds, epochs = in_r(x, y, neurons, len(seeds))
                else:
                    continue
                row = {"Neurons": neurons, "Rows": rows, "Method": method}
                row |= {"Whole fit, s": np.median(seconds), "Epochs": np.median(epochs)}
                run.record("Whole fits", row)


def draw(tables, folder) -> None:
    path, rows = folder / "whole-fits.png", tables["Whole fits"]
    plots.curves(path, rows, panel="Neurons", line="Method", x="Rows", y="Whole fit, s")
