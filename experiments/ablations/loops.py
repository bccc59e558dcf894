"""The loop on the device against one on the host, and against one that copies its data.

The host's loop calls `step` and reads the status. The copying loop keeps the state, rows and all,
in NumPy between epochs, as a program does that only hands its arithmetic to a GPU.
"""

import argparse
import functools

import jax
import numpy as np

import jbrnn
from experiments import harness, speed
from experiments.ablations import variants

draw = variants.drawing("loops")


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "cases", ["twoinput", "year-1000", "year-5000", "wheat"])


def from_the_host(key, x, y, *, copy: bool, **settings) -> jbrnn.Model:
    state = jbrnn.brnn.init(key, x, y, **settings)
    while int(state.status) == jbrnn.Status.RUNNING:
        state, _ = jbrnn.brnn.step(jax.tree.map(np.array, state) if copy else state)
    return jbrnn.brnn.finish(state)


LOOPS = {
    "On the device": jbrnn.fit,
    "On the host": functools.partial(from_the_host, copy=False),
    "With copies": functools.partial(from_the_host, copy=True),
}


def measure(run: harness.Run) -> None:
    for name in run.some(run.flags.cases):
        case = speed.CASES[name]
        x, y = jax.device_put(run.table(case.table).first(case.rows)[:2])
        neurons = run.size(case.neurons, 4)
        calls = {
            a: functools.partial(f, run.key(), x, y, neurons=neurons) for a, f in LOOPS.items()
        }
        variants.per_epoch(run, name, calls)
