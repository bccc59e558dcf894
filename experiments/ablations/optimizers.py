"""Levenberg-Marquardt against Adam and plain backpropagation, at equal time and at ten times that.

All have the same network and start, and see all rows in each step. The first-order methods minimise
the squared error with no prior. Adam is shown at whichever of its rates does best on the test rows.
"""

import functools

import numpy as np
import optax

import jbrnn
from experiments import harness, plots, scores, timing
from experiments.ablations import variants
from jbrnn import baselines

flags = variants.flags
RATES = (0.001, 0.01, 0.1)


def scored(run: harness.Run, parts: list, fit, predict) -> dict[str, float]:
    """The mean errors, and a warm fit's median epochs and time."""
    found = []
    fit(run.key(), *parts[0][:2])
    for index, (x, y, new, truth) in enumerate(parts):
        model, seconds = timing.once(fit, run.key(index), x, y)
        errors = (scores.rmse(b, np.asarray(predict(model, a))) for a, b in ((x, y), (new, truth)))
        found.append((*errors, model.epochs, seconds))
    train, test, epochs, seconds = np.array(found, float).T
    row = {"Test RMSE": test.mean(), "Training RMSE": train.mean()}
    return row | {"Epochs": np.median(epochs), "s": np.median(seconds)}


def compare(run: harness.Run, name: str) -> None:
    parts, neurons = list(run.table(name).parts())[:5], run.size(variants.NEURONS[name], 4)
    network = variants.as_network(neurons)
    ours = scored(run, parts, functools.partial(jbrnn.fit, neurons=neurons), jbrnn.predict)
    run.record("Optimizers", {"Set": name, "Method": "Levenberg-Marquardt", "Time": 1} | ours)
    methods = {"Adam": [optax.adam(rate) for rate in RATES], "Backpropagation": [None]}
    for method, optimizers in run.some(methods.items()):
        descend = functools.partial(baselines.backprop, network=network, tolerance=0)
        probe = functools.partial(descend, run.key(), *parts[0][:2], optimizer=optimizers[0])
        each = timing.warm(functools.partial(probe, epochs=1000)).seconds / 1000
        for times in run.some([1, 10]):
            epochs = run.size(round(times * ours["s"] / each), 1000)
            fits = (functools.partial(descend, optimizer=a, epochs=epochs) for a in optimizers)
            rows = [scored(run, parts, fit, baselines.predict) for fit in run.some(fits)]
            best = min(rows, key=lambda row: np.nan_to_num(row["Test RMSE"], nan=np.inf))
            run.record("Optimizers", {"Set": name, "Method": method, "Time": times} | best)


def measure(run: harness.Run) -> None:
    for name in run.some(run.flags.sets):
        compare(run, name)


def draw(tables, folder) -> None:
    rows = [row | {"Bar": f"{row['Method']}, {row['Time']} x"} for row in tables["Optimizers"]]
    plots.bars(folder / "optimizers.png", rows, panel="Set", bar="Bar", value="Test RMSE")
