"""float64 against mixed precision and against float32, in accuracy and in time."""

import argparse
import functools

import jax
import numpy as np

import jbrnn
from experiments import harness, speed
from experiments.ablations import variants

draw = variants.drawing("precision")
WAYS = {"float64": ("f8", False), "Mixed": ("f8", True), "float32": ("f4", False)}


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "--sets", variants.NEURONS)
    harness.choose(parser, "--cases", ["year-1000", "year-5000", "wheat", "made-up"])


def fit(dtype: str, mixed: bool, key, x, y, *, neurons: int, epochs: int = 1000) -> jbrnn.Model:
    options = jbrnn.Options(epochs=epochs, mixed_precision=mixed)
    return jbrnn.fit(key, x.astype(dtype), y.astype(dtype), neurons=neurons, options=options)


def measure(run: harness.Run) -> None:
    ways = dict(run.some(WAYS.items(), 2))
    for name in run.some(run.flags.sets):
        variants.held_out(run, name, {a: functools.partial(fit, *way) for a, way in ways.items()})
    for name in run.some(run.flags.cases):
        case = speed.CASES[name]
        x, y, *_ = run.table(case.table).first(run.size(case.rows, 30))
        epochs = case.cpu_epochs if jax.default_backend() == "cpu" else 1000
        settings, calls = {"neurons": run.size(case.neurons, 4), "epochs": epochs}, {}
        for title, (dtype, mixed) in ways.items():
            placed = jax.device_put([np.asarray(a, dtype) for a in (x, y)])
            calls[title] = functools.partial(fit, dtype, mixed, run.key(), *placed, **settings)
        variants.per_epoch(run, name, calls)
