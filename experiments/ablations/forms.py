"""The primal form against the dual, across n rows and m parameters.

The rows are made up, the network has 4 neurons, and each fit runs 10 epochs.
"""

import argparse
import functools

import jax

import jbrnn
from experiments import data, harness, plots, timing

SIZES = ["100", "300", "1000", "3000"]


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "--rows", SIZES)
    harness.choose(parser, "--parameters", SIZES)


def measure(run: harness.Run) -> None:
    options = run.size(jbrnn.Options(epochs=10), jbrnn.Options())
    shapes = [(int(n), int(m) // 4 - 2) for m in run.flags.parameters for n in run.flags.rows]
    for n, inputs in run.size(shapes, [(60, 2)]):
        x, y = jax.device_put(data.made_up(n, inputs)[:2])
        for solver in "primal", "dual":
            settings = {"neurons": 4, "solver": solver, "options": options}
            fit = functools.partial(jbrnn.fit, run.key(), x, y, **settings)
            model, _, seconds, _ = timing.warm(fit, 1, run.size(0.2, 0))
            row = {"Parameters": 4 * (inputs + 2) + 1, "Rows": n, "Form": solver}
            row["ms an epoch"] = 1e3 * seconds / int(model.epochs)
            run.record("Forms", row | {"Log evidence": model.log_evidence})


def draw(tables, folder) -> None:
    path, rows = folder / "forms.png", tables["Forms"]
    plots.curves(path, rows, panel="Parameters", line="Form", x="Rows", y="ms an epoch")
